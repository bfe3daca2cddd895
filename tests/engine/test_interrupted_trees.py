"""Durable trees that a retry or a cancel finds in the middle of a stop."""

import contextlib

import aion_actors as aion
from aion_actors import events
from tests.engine.helpers import waiter
from tests.support import events_of, wait_for, wait_for_event


@aion.workflow
async def lingers(ctx):
    with contextlib.suppress(aion.Cancelled):
        await ctx.receive("go")
    await ctx.receive("leave")


@aion.workflow
async def adopts(ctx, is_first=True):
    children = [aion.Child("slow", lingers, shutdown="infinity"), aion.Child("quick", waiter)]
    tree = ctx.task(ctx.supervise(aion.Supervisor(children, max_restarts=0)))
    if is_first:
        await ctx.receive("continue")
        ctx.continue_as_new(False)
    await tree


def test_a_tree_that_its_parents_end_is_stopping_is_started_afresh(open_engine):
    engine = open_engine(adopts, lingers, waiter)
    wait_for_event(engine.start(adopts, id="a"), events.ChildWorkflowRunning)
    wait_for_event(engine.get("a:supervisor"), events.ChildWorkflowRunning, 2)
    first_run, slow = engine.get("a").run_id, engine.get("a.slow")
    engine.get("a").signal("continue")
    wait_for(lambda: engine.get("a").run_id != first_run)
    wait_for_event(run := engine.get("a"), events.ChildWorkflowRunning)
    run.terminate()
    wait_for_event(slow, events.WorkflowCancelRequested)

    run.retry(from_seq=run.history()[-1].seq)
    assert not events_of(engine.get("a:supervisor"), events.WorkflowRetried)
    slow.signal("leave")
    wait_for(lambda: engine.get("a.slow").run_id != slow.run_id)
    wait_for(lambda: engine.get("a.quick").status() == "running")
    assert run.status() == "running"


@aion.workflow
async def gives_up(ctx):
    slow = aion.Child("slow", lingers, shutdown="infinity")
    children = [aion.Child("first", waiter), slow, aion.Child("last", waiter)]
    await ctx.supervise(aion.Supervisor(children, max_restarts=0))


def test_a_cancel_does_not_cut_short_the_stop_of_a_tree_that_is_giving_up(open_engine):
    engine = open_engine(gives_up, lingers, waiter)
    wait_for_event(run := engine.start(gives_up, id="a"), events.ChildWorkflowRunning)
    wait_for_event(supervisor := engine.get("a:supervisor"), events.ChildWorkflowRunning, 3)
    engine.get("a.last").terminate()
    wait_for_event(slow := engine.get("a.slow"), events.WorkflowCancelRequested)

    run.cancel()
    wait_for_event(supervisor, events.WorkflowCancelRequested)
    slow.signal("leave")
    wait_for(lambda: run.status() == "cancelled")
    assert (slow.status(), engine.get("a.first").status()) == ("completed", "cancelled")
