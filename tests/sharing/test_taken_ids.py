"""A start that loses its id to another process takes its batch with it, and must strand no run."""

import pytest

import aion_actors as aion
from aion_actors import events
from tests.engine.helpers import echo, running
from tests.support import PATIENCE_SECONDS, wait_for_event

pytestmark = pytest.mark.lmdb_only("runs of different shards change in different commits")


@aion.workflow
async def spawner(ctx, id):
    ctx.spawn(echo, 1, id=id)


@aion.workflow
async def slow_spawner(ctx, id):
    """Its timer is committed alone, since the turn that follows gives way many times."""
    await ctx.sleep(1)
    for _ in range(20_000):
        await ctx.wait_until(lambda: True)
    await ctx.spawn(spawner, f"{id}'s child", id=id)


def take_ids_first(engine, client, calls):
    """Have the client start one id of `calls` just before each commit of the engine's would."""

    def take(commit):
        for each in commit.appends:
            if each.workflow_id in calls:
                client.start(*calls.pop(each.workflow_id), id=each.workflow_id)
                break
        return False

    engine.watched.fails = take


def test_a_run_of_one_such_batch_goes_on_though_the_next_is_lost_without_it(site, clock):
    engine = site.engine([echo, spawner, slow_spawner], clock=clock)
    calls = {"one": (spawner, "one's child"), "one's child": (echo, 1)}
    run = engine.start(slow_spawner, "one")
    wait_for_event(run, events.TimerStarted)
    take_ids_first(engine, site.client(), calls)
    clock.advance(1)
    run.result(PATIENCE_SECONDS)
    assert not calls


def test_an_attempt_that_such_a_batch_was_to_start_is_started(site, clock):
    @aion.activity(retry=aion.Retry(2, initial=2, jitter=0))
    def flaky():
        return 1 / (aion.current_activity().attempt - 1)

    workflow = running(flaky)
    engine = site.engine([echo, spawner, slow_spawner, workflow], clock=clock, max_resident=1)
    run = engine.start(workflow)
    wait_for_event(run, events.ActivityAttemptFailed)
    # The retry begins while this has the only slot, and so gets its code in the batch that is lost.
    wait_for_event(engine.start(slow_spawner, "one"), events.TimerStarted)
    calls = {"one": (spawner, "one's child")}
    take_ids_first(engine, site.client(), calls)
    clock.advance(2)
    assert run.result(PATIENCE_SECONDS) == 1
    assert not calls
