"""A query that changes the workflow's state fails, and leaves the run as it was."""

import collections
import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import PurePath

import pytest

import aion_actors as aion
from tests.support import PATIENCE_SECONDS


@dataclass(slots=True)
class Line:
    tags: list[str] = field(default_factory=list)


class Plain:
    def __init__(self):
        self.count = 0


CHANGES = {
    "items": lambda cart: cart.items.sort(),
    "total": lambda cart: setattr(cart, "total", 7),
    "new": lambda cart: setattr(cart, "new", 1),
    "lines": lambda cart: cart.lines["a"][0].tags.append("x"),
    "counts": lambda cart: cart.counts["missing"],
    "plain": lambda cart: setattr(cart.plain, "count", 1),
    "large": lambda cart: cart.large.pop(),
}


class Cart(aion.Workflow):
    async def run(self, ctx):
        self.items, self.total, self.lines = [3, 1, 2], 0, {"a": (Line(),)}
        self.counts, self.plain = collections.defaultdict(int), Plain()
        self.large, self.path = list(range(100_000)), PurePath("a", "b")
        await ctx.receive("go")
        return self.look()

    @aion.query
    def look(self):
        state = (self.items, self.total, self.lines, dict(self.counts), vars(self.plain))
        return repr((state, sorted(vars(self)), len(self.large), str(self.path)))

    @aion.query
    def change(self, name, then_raise=False):
        CHANGES[name](self)
        if then_raise:
            raise KeyError(name)


@pytest.mark.parametrize("name", CHANGES)
def test_a_query_that_changes_an_attribute_fails_and_the_run_is_put_right(open_engine, name):
    run = open_engine(Cart).start(Cart)
    before = run.query("look")
    with pytest.raises(aion.QueryFailed, match=rf"query 'change' changed self\.{name}\b"):
        run.query("change", name)
    assert run.query("look") == before
    with pytest.raises(aion.QueryFailed, match="KeyError"):
        run.query("change", name, True)
    run.signal("go")
    assert run.result(PATIENCE_SECONDS) == before


def test_queries_that_wait_together_do_not_see_the_change(open_engine):
    run = open_engine(Cart).start(Cart)
    run.signal("go")
    before = run.result(PATIENCE_SECONDS)
    with ThreadPoolExecutor(8) as threads:
        ask = functools.partial(
            threads.submit, run.query, allow_ended=True, timeout=PATIENCE_SECONDS
        )
        asked = [(ask("change", "items"), ask("look")) for _ in range(4)]
    for change, look in asked:
        assert (type(change.exception()), look.result()) == (aion.QueryFailed, before)


def test_a_handler_may_not_change_what_it_closes_over(stage):
    async def body(ctx):
        items, count = [2, 1], 0

        def bump():
            nonlocal count
            count += 1

        ctx.on_query("sort", lambda: items.sort())
        ctx.on_query("pop", items.pop)
        ctx.on_query("bump", lambda: bump())
        await ctx.receive("go")
        return items, count

    stage.start(body)
    for name in ("sort", "pop", "bump"):
        with pytest.raises(aion.QueryFailed, match="may only read"):
            stage.query(name)
    stage.signal("go")
    assert stage.result() == ([2, 1], 0)


def test_an_entitys_query_may_not_change_its_state(open_engine):
    class Shelf(aion.Entity):
        state: list[int]

        async def init(self, ctx):
            self.state = [2, 1]

        async def handle_call(self, ctx, _):
            return self.state

        @aion.query
        def smallest(self):
            self.state.sort()
            return self.state[0]

    shelf = open_engine(Shelf).entity(Shelf, "top")
    shelf.call(None)
    with pytest.raises(aion.QueryFailed, match=r"changed self\.state"):
        shelf.query("smallest")
    assert shelf.call(None) == [2, 1]
