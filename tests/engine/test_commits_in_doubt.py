"""A commit can report failure and have reached the disk even so."""

import pytest

import aion_actors as aion
from aion_actors import events
from aion_actors.history import rows
from tests.engine.helpers import Approval, lands_but_fails
from tests.support import events_of, wait_for, wait_for_event


def test_those_who_wait_are_told_the_outcomes_that_it_held(open_watched, threads):
    engine, store = open_watched(Approval)
    run = engine.start(Approval)
    update, result = threads.submit(run.update, "ask"), threads.submit(run.result)
    wait_for_event(run, events.UpdateRequested)
    for signal, kind, waiter in [
        ("approve", events.UpdateCompleted, update),
        ("end", events.WorkflowCompleted, result),
    ]:
        lands_but_fails(store, kind)
        with pytest.raises(aion.StoreError):
            run.signal(signal, signal)
        assert waiter.result(30) == signal


def test_an_attempt_of_a_run_that_it_closed_does_not_answer_the_next_run(open_watched, gate):
    attempts = []

    @aion.activity
    def stale():
        attempts.append(aion.current_activity())
        gate.wait()
        return "the first run's"

    @aion.workflow
    async def twice(ctx, first):
        if first:
            ctx.run(stale)
            await ctx.receive("again")
            ctx.continue_as_new(False)
        return await ctx.race(ctx.sleep("1h"), ctx.receive("end"))

    engine, store = open_watched(twice)
    run = engine.start(twice, True)
    gate.reached()
    lands_but_fails(store, events.WorkflowContinuedAsNew)
    with pytest.raises(aion.StoreError):
        run.signal("again")
    wait_for(lambda: attempts[0].cancelled)
    gate.open()
    run.signal("end", "ended")
    assert run.result() == (1, "ended")
    assert not events_of(engine.get(run.id), events.ActivityCompleted)


def test_an_activity_that_it_cancelled_leaves_no_heartbeat(open_watched, gate):
    @aion.activity
    def beats():
        aion.current_activity().heartbeat("half way")
        gate.wait()

    @aion.workflow
    async def beating(ctx):
        await ctx.race(ctx.run(beats), ctx.receive("stop"))
        await ctx.sleep(0.2)

    engine, store = open_watched(beating)
    run = engine.start(beating)
    wait_for(lambda: store.keys(rows.OWNED))
    lands_but_fails(store, events.ActivityCancelled)
    with pytest.raises(aion.StoreError):
        run.signal("stop")
    run.result()
    assert not store.keys(rows.OWNED)
