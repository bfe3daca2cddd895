"""Children outlive continue-as-new, at a cost that does not grow with their number."""

import io
from pathlib import Path

import pytest

import aion_actors as aion
from aion_actors import events
from aion_actors.history import rows
from tests.engine.helpers import scheduler_calls
from tests.support import PATIENCE_SECONDS, wait_for

# Exported by release 7a3e5ae, after "parent" had been told to spawn "a" and then "b".
FORMAT_1 = Path(__file__).with_name("format_1_children.jsonl")


@aion.workflow
async def kid(ctx):
    return await ctx.receive("end")


@aion.workflow
async def parent(ctx):
    """Each run obeys one order: to spawn an id under a policy, to end, or to fail."""
    order = await ctx.receive("order")
    if order == "end":
        return
    if order == "fail":
        await ctx.run(check)
    else:
        ctx.spawn(kid, id=order[0], on_parent_close=order[1])
    ctx.continue_as_new()


is_broken = [True]


@aion.activity
def check():
    if is_broken[0]:
        raise aion.Failure("broken")


def spawn(engine, id, policy="cancel"):
    engine.get("parent").signal("order", [id, policy])
    wait_for(lambda: engine.get("parent").describe().pending_signals == 0)
    return engine.get(id)


def wait_for_statuses(engine, **statuses):
    wait_for(lambda: {id: engine.get(id).status() for id in statuses} == statuses)


def test_the_last_of_many_rollovers_costs_what_an_early_one_does(open_watched):
    engine, store = open_watched(parent, kid)
    run = engine.start(parent, id="parent")

    def cost(ids):
        store.commits.clear()
        calls = scheduler_calls(engine, lambda: [spawn(engine, f"kid-{id:03}") for id in ids])
        chunks = [each.events for commit in store.commits for each in commit.appends]
        changed = [row or b"" for commit in store.commits for row in commit.rows.values()]
        return calls, sum(map(len, chunks + changed))

    early = cost(range(20))
    for id in range(20, 300):
        run.signal("order", [f"kid-{id:03}", "cancel"])
    spawn(engine, "kid-300")
    late = cost(range(301, 321))
    assert late[0] < 1.5 * early[0] and late[1] < 1.2 * early[1]
    run.terminate()
    wait_for(lambda: engine.count(kid, status="cancelled") == 321)


def test_children_that_have_ended_do_not_pile_up(open_watched):
    engine, store = open_watched(parent, kid)
    engine.start(parent, id="parent")
    for id in range(40):
        spawn(engine, f"kid-{id}").terminate()
    assert len(store.keys(rows.owned_key(store.head("parent").stream, rows.CHILD))) <= 2


def test_a_policy_does_not_pass_to_a_later_child_with_the_same_id(open_engine):
    engine = open_engine(parent, kid)
    run = engine.start(parent, id="parent")
    first = spawn(engine, "a", "terminate")
    first.terminate()
    first.delete()
    spawn(engine, "a", "abandon")
    spawn(engine, "b")
    run.signal("order", "end")
    wait_for_statuses(engine, b="cancelled")
    assert engine.get("a").status() == "running"


@pytest.mark.parametrize("continues", [False, True])
@pytest.mark.parametrize("is_format_1", [False, True])
def test_inherited_children_are_exported_stopped_and_retried(open_engine, is_format_1, continues):
    with aion.Engine(":memory:", [parent, kid]) as first:
        if is_format_1:
            first.import_histories(FORMAT_1)
            started = first.get("parent").history()[0]
            assert isinstance(started, events.WorkflowStarted) and len(started.children) == 2
        else:
            first.start(parent, id="parent")
            spawn(first, "a")
            spawn(first, "b", "terminate")
        if continues:
            spawn(first, "c", "abandon")
        first.export_histories(exported := io.StringIO())
    engine = open_engine(parent, kid)
    engine.import_histories(io.StringIO(exported.getvalue()))
    run, is_broken[0] = engine.get("parent"), True
    run.signal("order", "fail")
    with pytest.raises(aion.WorkflowFailed):
        run.result(PATIENCE_SECONDS)
    wait_for_statuses(engine, a="cancelled", b="terminated")
    is_broken[0] = False
    run.retry()
    wait_for_statuses(engine, a="running", b="running")
    run.signal("order", "end")
    wait_for_statuses(engine, parent="completed", a="cancelled", b="terminated")
