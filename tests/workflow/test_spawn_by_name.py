from dataclasses import dataclass

import pytest

import aion_actors as aion
from aion_actors.testing import VirtualEngine
from tests.support import events_of


@dataclass
class Box:
    size: int


@aion.workflow
async def grow(ctx, box: Box) -> Box:
    return Box(box.size + 1)


@aion.workflow("grow", version=2)
async def grow_more(ctx, box: Box, by: int = 10) -> Box:
    return Box(box.size + by)


@aion.workflow
async def parent(ctx, name):
    first = await ctx.spawn(name, {"size": 1})
    await ctx.receive("go")
    return [first.size, *(each.size for each in await ctx.map(name, [Box(5)]))]


class Account(aion.Entity):
    async def handle_cast(self, ctx, message): ...


def test_a_name_stands_for_the_routed_version_and_its_types():
    with VirtualEngine([parent, grow]) as engine:
        run = engine.start(parent, "grow")
        engine.restart([parent, grow, grow_more])
        run.signal("go")
        assert run.result() == [2, 15]
        assert [each.version for each in events_of(run, aion.events.ChildWorkflowStarted)] == [1, 2]


def test_an_unknown_name_stalls_the_run_until_it_is_loaded():
    with VirtualEngine([parent]) as engine:
        run = engine.start(parent, "grow")
        run.signal("go")
        with pytest.raises(aion.WorkflowStalled, match="'grow' is not loaded"):
            run.result()
        engine.restart([parent, grow])
        assert run.result() == [2, 6]


@pytest.mark.parametrize(
    ("name", "cause"), [("Account", "is an entity"), ("aion.supervisor", "only ctx.supervise")]
)
def test_a_name_that_cannot_be_spawned_is_refused(name, cause):
    with (
        VirtualEngine([parent, Account]) as engine,
        pytest.raises(aion.WorkflowStalled, match=cause),
    ):
        engine.start(parent, name).result()
