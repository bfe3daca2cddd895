"""A duration worked out as ``due - now`` is negative once the moment has passed."""

from datetime import timedelta

import pytest

import aion_actors as aion
from tests.workflow.stage import attempt, relay

PAST = [timedelta(seconds=-5), -5, "-5s"]


@pytest.mark.parametrize("past", PAST, ids=repr)
def test_a_workflows_wait_that_is_already_over_ends_at_once(live, past):
    async def body(ctx):
        async def in_a_scope():
            async with ctx.timeout(past):
                await ctx.receive("never")

        waits = (ctx.sleep(past), ctx.timer(past), ctx.receive("never", timeout=past), in_a_scope())
        return [await attempt(each) for each in waits]

    assert live.start(body).result() == [None, None, "TimeoutError", "TimeoutError"]


def test_a_receive_that_is_already_over_still_takes_a_signal_that_waits(live):
    async def body(ctx):
        due = ctx.now() - timedelta(hours=1)
        await ctx.signal(ctx.workflow_id, "go", "early")
        return await ctx.receive("go", timeout=due - ctx.now())

    assert live.start(body).result() == "early"


def test_a_callers_wait_that_is_already_over_times_out(open_engine):
    engine = open_engine(relay)
    with pytest.raises(TimeoutError):
        engine.start(relay).result(timeout=-1)
    with pytest.raises(aion.WorkflowFailed, match="timed out"):
        engine.start(relay, run_timeout=timedelta(seconds=-1)).result()


def test_a_processs_wait_that_is_already_over_ends_at_once(runtime):
    async def late(ctx):
        await ctx.sleep(-1)
        ctx.send_after(-1, ctx.pid, "due")
        return await ctx.receive(), await attempt(ctx.receive(timeout=-1))

    assert runtime.join(runtime.spawn(late)) == ("due", "TimeoutError")
