"""No run sees what another has done to a class attribute or a default argument."""

import abc
import collections
import dataclasses
import functools
import logging
import threading
from typing import ClassVar
from unittest import mock

import httpx
import pydantic
import pytest

import aion_actors as aion
from aion_actors.core import starts
from aion_actors.model.calls import pack_call
from aion_actors.testing import VirtualEngine


@dataclasses.dataclass
class Record:
    items: list = dataclasses.field(default_factory=list)


class Model(pydantic.BaseModel):
    items: list = []


class Plain:
    def __init__(self):
        self.items = []


class Collector(Plain):
    def __call__(self):
        return self.items


class Payments:
    def __init__(self):
        self.charged = []

    @aion.activity
    def charge(self, cents: int) -> int:
        self.charged.append(cents)
        return len(self.charged)


class Limiter:
    def __init__(self):
        self.lock, self.taken = threading.Lock(), []


@dataclasses.dataclass(frozen=True)
class Plan:
    items: object


FREE, WITH_A_LIST = Plan(()), Plan([])
GOLD = Plain()
DEFAULTS = {"items": []}


def results(workflow, *inputs):
    with VirtualEngine([workflow]) as engine:
        return [engine.start(workflow, each).result() for each in inputs]


@pytest.mark.parametrize(
    ("value", "items_of"),
    [
        ([], lambda value: value),
        (DEFAULTS, lambda value: value["items"]),
        (([],), lambda value: value[0]),
        (collections.deque(), lambda value: value),
        (collections.defaultdict(list), lambda value: value["any"]),
        (Record(), lambda value: value.items),
        (Model(), lambda value: value.items),
        (WITH_A_LIST, lambda value: value.items),
        (Plain(), lambda value: value.items),
        (Collector(), lambda value: value()),
        ({"lock": threading.Lock(), "items": []}, lambda value: value["items"]),
        ({GOLD: []}, lambda value: value[GOLD]),
    ],
)
def test_each_run_has_its_own_copy_of_a_class_attribute(value, items_of):
    class Cart(aion.Workflow):
        content = value

        async def run(self, ctx, item):
            items_of(self.content).append(item)
            await ctx.sleep("1d")
            return list(items_of(self.content))

    assert results(Cart, "tea", "jam") == [["tea"], ["jam"]]


def test_inherited_attributes_are_copied_before_init_and_overridden_ones_are_not_used():
    class Mixin(abc.ABC):  # noqa: B024
        items: ClassVar = ["bag"]
        same = items
        limit: ClassVar = []

    class Cart(Mixin, aion.Workflow):
        limit = 3

        def __init__(self):
            self.items.append("receipt")

        async def run(self, ctx, item):
            self.same.append(item)
            return self.items, self.limit

    assert results(Cart, "tea", "jam")[1] == (["bag", "receipt", "jam"], 3)
    assert Mixin.items == ["bag"]


def test_a_replay_begins_with_a_fresh_copy(open_engine):
    class Cart(aion.Workflow):
        items: list[str] = []  # noqa: RUF012

        async def run(self, ctx):
            self.items.append("tea")
            ctx.on_query("items", lambda: self.items)
            await ctx.receive("pay")

    assert open_engine(Cart).start(Cart, id="cart").query("items") == ["tea"]
    assert open_engine(Cart).get("cart").query("items") == ["tea"]


def test_an_object_whose_methods_are_activities_is_shared():
    class Checkout(aion.Workflow):
        payments = Payments()
        by_region: ClassVar = {"eu": payments}

        async def run(self, ctx, cents):
            await ctx.run(self.payments.charge, cents)
            return await ctx.run(self.by_region["eu"].charge, cents)

    assert results(Checkout, 5, 7) == [2, 4]
    assert Checkout.payments.charged == [5, 5, 7, 7]


def test_services_and_sentinels_are_shared():
    with httpx.Client(trust_env=False) as client:
        services = [client, Limiter(), threading.Lock(), logging.getLogger("shop"), mock.Mock()]
        services += [GOLD, FREE, object(), logging, aion.Status.RUNNING]

        class User(aion.Workflow):
            first, every = client, services

            async def run(self, ctx, _):
                pairs = zip([self.first, *self.every], [client, *services], strict=True)
                return [own is shared for own, shared in pairs]

        assert results(User, None) == [[True] * 11]


def test_each_entity_begins_with_its_own_copy_of_the_state_on_the_class(open_engine):
    class Inbox(aion.Entity):
        state: list[str] = []  # noqa: RUF012

        async def handle_call(self, ctx, message: str):
            self.state.append(message)
            return self.state

    engine = open_engine(Inbox)
    assert engine.entity(Inbox, "ann").call("a") == ["a"]
    assert engine.entity(Inbox, "bob").call("b") == ["b"]
    assert open_engine(Inbox).entity(Inbox, "ann").call("c") == ["a", "c"]


def test_an_entity_whose_history_began_with_none_keeps_that_start(open_engine, monkeypatch):
    class Seat(aion.Entity):
        state: int | None = 5

        async def handle_call(self, ctx, message):
            self.state = (self.state or 0) + 1
            return self.state

    with monkeypatch.context() as earlier:  # The input that format 1 stored.
        earlier.setattr(starts, "pack_call", lambda args, _: pack_call((args[0], None), {}))
        assert open_engine(Seat).entity(Seat, "old").call("take") == 1
    engine = open_engine(Seat)
    assert [engine.entity(Seat, key).call("take") for key in ("old", "new")] == [2, 6]


def test_an_iterator_that_cannot_be_copied_is_refused():
    class Invoice(aion.Workflow):
        numbers = (number for number in range(9))

        async def run(self, ctx, _):
            return next(self.numbers)

    with aion.Engine(":memory:", [Invoice]) as engine:
        run = engine.start(Invoice, None)
        with pytest.raises(aion.WorkflowStalled, match="cannot be copied"):
            run.result(30)


def passed_on(function):
    @functools.wraps(function)
    async def wrapper(*args, **kwargs):
        return await function(*args, **kwargs)

    return wrapper


async def collect(ctx, item, limit=3, items=[], *, seen={}):  # noqa: B006
    items.append(item)
    seen[item] = limit
    return items, seen


@pytest.mark.parametrize("function", [collect, passed_on(collect)], ids=["plain", "decorated"])
def test_each_run_has_its_own_default_arguments(function):
    direct = aion.workflow(function)

    @aion.workflow
    async def inline(ctx, item):
        return await direct(ctx, item)

    for workflow in (direct, inline):
        assert results(workflow, "tea", "jam")[1] == (["jam"], {"jam": 3})


def test_the_default_arguments_of_methods_last_for_one_run():
    class Cart(aion.Workflow):
        async def run(self, ctx, item, items=[]):  # noqa: B006
            items.append(item)
            await ctx.receive("pay")
            return items

        @aion.update
        async def add(self, ctx, item, items=[]):  # noqa: B006
            items.append(item)
            return items

    class Inbox(aion.Entity):
        async def handle_call(self, ctx, message, seen=[]):  # noqa: B006
            seen.append(message)
            return seen

    with VirtualEngine([Cart, Inbox]) as engine:
        for item in ("tea", "jam"):
            run = engine.start(Cart, item)
            assert run.update("add", 1) == [1]
            assert run.update("add", 2) == [1, 2]
            assert run.update("add", 3, [0]) == [0, 3]
            run.signal("pay")
            assert run.result() == [item]
            assert engine.entity(Inbox, item).call(item) == [item]
