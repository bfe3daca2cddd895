"""Replay compares the whole arguments of every kind of step."""

import dataclasses
import io
import json
import os
import subprocess
import sys
import uuid
from collections import namedtuple
from decimal import Decimal

import attrs
import pydantic
import pytest

import aion_actors as aion
from aion_actors import events
from aion_actors.testing import replay
from tests.engine.deploys import problem_of, stall_of
from tests.engine.helpers import echo
from tests.support import PATIENCE_SECONDS, wait_for_event

pytestmark = pytest.mark.lmdb_only


@aion.activity
def take(value=None, other=None):
    return "taken"


class Box(aion.Entity):
    async def handle_call(self, ctx, message):
        return "boxed"


async def undo(ctx, value):
    try:
        async with ctx.saga() as saga:
            saga.undo(take, value)
            raise aion.Failure("no")
    except aion.Failure:
        pass


STEPS = {
    "activity": lambda ctx, value: ctx.run(take, value),
    "undo": undo,
    "child": lambda ctx, value: ctx.spawn(echo, value),
    "signal": lambda ctx, value: ctx.signal("one", "noise", value),
    "message": lambda ctx, value: ctx.entity(Box, 1).call(value),
}


def taking(step, *args):
    @aion.workflow
    async def flow(ctx):
        await step(ctx, *args)
        await ctx.receive("go", timeout="1d")
        return "done"

    return flow


@pytest.fixture
def redeploy(open_engine):
    """Parks a run of the code before, and wakes it under the code after."""

    def redeploy(before, after):
        run = open_engine(before, echo, Box).start(before, id="one")
        wait_for_event(run, events.TimerStarted)
        run = open_engine(after, echo, Box).get("one")
        run.signal("go")
        return run

    return redeploy


def record(name="Item", /, **defaults):
    """A dataclass with the field `n`, and others with those defaults."""
    fields = [(key, object, value) for key, value in defaults.items()]
    return dataclasses.make_dataclass(name, ["n", *fields], frozen=True)


Item = record()


@pytest.mark.parametrize("step", STEPS)
def test_a_changed_value_stalls_with_its_path_and_goes_on_once_put_back(
    redeploy, open_engine, location, step
):
    before, after = (taking(STEPS[step], {"lines": [Item(Decimal(n))]}) for n in (100, 200))
    words = "['lines'][0].n = Decimal('100'), but the code gave Decimal('200')"
    assert words in stall_of(redeploy(before, after))
    assert words in problem_of(location, after, echo, Box)
    assert open_engine(before, echo, Box).get("one").result() == "done"


@pytest.mark.parametrize("step", STEPS)
def test_a_class_may_gain_a_defaulted_field_in_any_step(redeploy, step):
    before, after = (taking(STEPS[step], [cls(1)]) for cls in (Item, record(note="")))
    assert redeploy(before, after).result() == "done"


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        (0.5, 1.5, "argument 'value' = 0.5, but the code gave 1.5"),
        (1, True, "= 1, but the code gave True"),
        (None, "a", "= None, but the code gave 'a'"),
        ([1, 2], [2, 1], "'value'[0] = 1, but the code gave 2"),
        ([1], [1, 2], "no argument 'value'[1], but the code gave 2"),
        ({"a": 1}, {"b": 1}, "'value'['a'] = 1, but the code gave nothing"),
        ({Item(1)}, {Item(2)}, "'value'{Item(n=1)} = a member, but the code gave nothing"),
        (Item(1), record("Other")(1), "= Item(n=1), but the code gave Other(n=1)"),
        (Item(1), record(off=0)(1, 20), "'value'.off = 0, but the code gave 20"),
        (record(off=0)(1), Item(1), "'value'.off = 0, but the code gave nothing"),
        ("x" * 500 + "a", "x" * 500 + "b", "'value'[500:570] = 'a', but the code gave 'b'"),
        (2**20_000, 2**20_001, "<an int of 20,001 bits>"),
    ],
    ids=lambda each: type(each).__name__,
)
def test_any_difference_in_a_value_is_named(redeploy, before, after, words):
    step = STEPS["activity"]
    assert words in stall_of(redeploy(taking(step, before), taking(step, after)))


def model(**fields):
    return pydantic.create_model("Item", n=(int, ...), **fields)


def with_attrs(**fields):
    return attrs.make_class("Item", {"n": attrs.field(), **fields})


DERIVED = attrs.field(default=attrs.Factory(lambda self: self.n * 2, takes_self=True))
Noted = record(note="")
Unique = record(id=dataclasses.field(default_factory=uuid.uuid4))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"a": 1, "b": {2: 3, 4: 5}}, {"b": {4: 5, 2: 3}, "a": 1}),
        (float("nan"), -float("nan")),
        (Decimal("1.0"), Decimal("1.00")),
        ({Item(1), Item(2)}, {Noted(2), Noted(1)}),
        ({Item(1): Item(Item(2))}, {Noted(1): Noted(Noted(2))}),
        (namedtuple("Item", "n")(1), namedtuple("Item", "n note", defaults=[""])(1)),
        (model()(n=1), model(tags=(list[str], pydantic.Field(default_factory=list)))(n=1)),
        (Item(Item(1)), Unique(Unique(1))),
        ([with_attrs()(n) for n in (1, 2)], [with_attrs(twice=DERIVED)(n) for n in (1, 2)]),
    ],
)
def test_the_same_value_in_another_form_is_no_difference(redeploy, before, after):
    step = STEPS["activity"]
    assert redeploy(taking(step, before), taking(step, after)).result() == "done"


@pytest.mark.parametrize(
    "after",
    [
        lambda ctx: ctx.run(take, value=1),
        lambda ctx: ctx.run(take, 1, None),
        lambda ctx: ctx.run(take, other=None, value=1),
    ],
)
def test_a_keyword_or_a_default_that_is_spelt_out_is_no_difference(redeploy, after):
    assert redeploy(taking(lambda ctx: ctx.run(take, 1)), taking(after)).result() == "done"


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        (lambda ctx: ctx.run(take, 1), lambda ctx: ctx.run(take, other=1), "'value' = 1"),
        (lambda ctx: ctx.run(take, 1), lambda ctx: ctx.run(take, 1, 2), "'other' = None"),
        (
            lambda ctx: ctx.entity(Box, 1).call(0),
            lambda ctx: ctx.entity(Box, "1").call(0),
            "the key = 1, but the code gave '1'",
        ),
        (
            lambda ctx: ctx.spawn(echo, 1),
            lambda ctx: ctx.spawn(echo, 1, on_parent_close="abandon"),
            "on_parent_close = 'cancel', but the code gave 'abandon'",
        ),
    ],
)
def test_all_that_a_step_is_given_is_compared(redeploy, before, after, words):
    assert words in stall_of(redeploy(taking(before), taking(after)))


def test_a_secret_that_differs_is_not_shown(redeploy):
    login = pydantic.create_model("Login", password=(pydantic.SecretStr, ...))
    before, after = (taking(STEPS["activity"], login(password=p)) for p in ("hunter2", "hunter3"))
    reason = stall_of(redeploy(before, after))
    assert "'value'.password" in reason
    assert "hunter" not in reason


def test_the_arguments_of_continue_as_new_are_compared(open_engine):
    def continuing(price):
        @aion.workflow
        async def flow(ctx, prices):
            if not prices:
                ctx.continue_as_new([price])

        return flow

    run = open_engine(flow := continuing(1.5)).start(flow, [])
    run.result()
    assert replay(run, [flow]) == 2
    with pytest.raises(aion.NonDeterminism, match=r"'prices'\[0\] = 1.5, but the code gave 2.5"):
        replay(run, [continuing(2.5)])


@pytest.mark.parametrize(
    ("fee", "limit", "words"),
    [
        (1, 100, "the result = 60, but the code gave 61"),
        (0, 50, "failed = False, but the code gave True"),
    ],
)
def test_an_entity_does_not_rewrite_what_it_has_told_a_caller(open_engine, fee, limit, words):
    def account(fee, limit):
        class Account(aion.Entity):
            async def handle_call(self, ctx, amount):
                if amount > limit:
                    raise aion.Failure("too much")
                self.state = (self.state or 0) + amount + fee
                return self.state

        return Account

    before, after = account(0, 100), account(fee, limit)
    assert open_engine(before).entity(before, 1).call(60) == 60
    with pytest.raises(aion.WorkflowStalled, match=words):
        open_engine(after).entity(after, 1).call(1)


@pytest.mark.parametrize(("cents", "fits"), [(5, True), (6, False)])
def test_a_history_that_names_no_parameters_is_compared_by_place(open_engine, cents, fits):
    before = taking(lambda ctx: ctx.run(take, 1, 5))
    engine, exported = open_engine(before), io.StringIO()
    wait_for_event(engine.start(before, id="one"), events.TimerStarted)
    engine.export_histories(exported)
    lines = list(map(json.loads, exported.getvalue().splitlines()))
    (scheduled,) = (line for line in lines if line.get("event") == "ActivityScheduled")
    assert scheduled["input"].pop("names") == ["value", "other"]
    after = taking(lambda ctx: ctx.run(take, 1, other=cents))
    with aion.Engine(":memory:", [after]) as other:
        other.import_histories(io.StringIO("".join(json.dumps(line) + "\n" for line in lines)))
        (run := other.get("one")).signal("go")
        assert run.result() == "done" if fits else "'other' = 5" in stall_of(run)


SET_LOOP = """
import dataclasses, sys
import aion_actors as aion

@dataclasses.dataclass
class Item:
    name: str

@aion.activity
def upper(item: Item) -> str:
    return item.name.upper()

@aion.workflow
async def flow(ctx):
    out = {name: await ctx.run(upper, Item(name)) for name in set("abcdefgh")}
    ctx.on_query("out", lambda: out)
    await ctx.receive("go", timeout="1d")
    return out

with aion.Engine("s.aion", [flow]) as engine:
    run = engine.start(flow, id="one")
    while not any(isinstance(each, aion.events.TimerStarted) for each in run.history()):
        pass
    if sys.argv[1] == "2":
        run.signal("go")
        print(run.result())
"""


@pytest.mark.slow
def test_a_loop_over_a_set_stalls_rather_than_mix_up_results(tmp_path):
    for seed in "12":
        done = subprocess.run(
            [sys.executable, "-c", SET_LOOP, seed],
            cwd=tmp_path,
            env=os.environ | {"PYTHONHASHSEED": seed},
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
        )
    assert done.stdout == ""
    assert "with argument 'item'.name = " in done.stderr
