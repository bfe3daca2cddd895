import asyncio

import pytest

import aion_actors as aion
from aion_actors import events
from tests.engine.desk import desk_fixture, ending, parked, start_engine_fixture  # noqa: F401
from tests.engine.helpers import echo, waiter
from tests.support import events_of, kinds, wait_for, wait_for_event


@aion.workflow
async def tidy(ctx):
    try:
        await ctx.receive("go")
    finally:
        await ctx.receive("tidied")


def test_clean_up_awaits_through_a_second_cancel_and_a_restart(start_engine):
    run = start_engine(tidy).start(tidy, id="a")
    run.cancel("first")
    parked(run, "signal", "tidied").cancel("second")
    run = start_engine(tidy).get("a")
    run.cancel("third")
    assert (run.status(), run.describe().cancel_requested) == ("running", True)
    run.signal("tidied")
    assert (ending(run).status, run.describe().reason) == ("cancelled", "first")
    run.cancel()
    assert len(events_of(run, events.WorkflowCancelRequested)) == 1


def test_a_run_that_catches_its_cancel_completes(start_engine, desk):
    @aion.workflow
    async def stubborn(ctx):
        try:
            await ctx.run(desk.step, "slow")
        except aion.Cancelled as cancelled:
            return await ctx.run(desk.step, str(cancelled))

    slow = desk.hold("slow")
    run = start_engine(stubborn).start(stubborn)
    slow.reached()
    run.cancel("why")
    assert run.result() == "why"
    assert "ActivityCancelled" in kinds(run)


def test_bad_cancels_are_refused(open_engine):
    run = open_engine(waiter).start(waiter)
    for reason in (5, "x" * 10_001):
        with pytest.raises(aion.InvalidValue):
            run.cancel(reason)
    run.signal("go")
    run.result()
    with pytest.raises(aion.NotRunning):
        run.cancel()


def test_a_cancel_whose_commit_failed_can_be_sent_again(open_watched):
    engine, store = open_watched(waiter)
    run = parked(engine.start(waiter), "signal", "go")
    with store.broken(), pytest.raises(aion.StoreError):
        run.cancel("lost")
    assert not run.describe().cancel_requested
    run.cancel("kept")
    assert "kept" in str(ending(run))


def test_a_cancel_keeps_its_reason_while_a_timed_out_task_cleans_up(open_engine, clock):
    @aion.workflow
    async def outer(ctx):
        async with ctx.timeout(5):
            await ctx.task(tidy_up(ctx))

    async def tidy_up(ctx):
        try:
            await ctx.receive("go")
        finally:
            await ctx.receive("tidied")

    run = parked(open_engine(outer, clock=clock).start(outer), "signal", "go")
    clock.advance(6)
    parked(run, "signal", "tidied").cancel("why")
    assert (ending(run).status, run.describe().reason) == ("cancelled", "why")


def test_a_cancelled_childs_handle_raises_and_a_join_waits_for_its_clean_up(start_engine):
    @aion.workflow
    async def parent(ctx):
        child = ctx.spawn(tidy, id="child")
        seen = [child.cancel(), child.cancel()]
        try:
            await child
        except aion.Cancelled:
            seen.append("raised")
        try:
            await ctx.join(child.id)
        except aion.ChildFailed as failure:
            return [*seen, str(failure.status)]

    wait_for_event(start_engine(parent, tidy).start(parent, id="a"), events.ChildWorkflowJoined)
    engine = start_engine(parent, tidy)
    engine.get("child").signal("tidied")
    assert engine.get("a").result() == [True, False, "raised", "cancelled"]


def test_cancelling_a_refused_spawn_spares_the_run_that_has_the_id(open_engine):
    @aion.workflow
    async def parent(ctx):
        ctx.spawn(echo, 1, id="taken").cancel()

    engine = open_engine(parent, echo, waiter)
    stranger = engine.start(waiter, id="taken")
    engine.start(parent).result()
    assert not stranger.describe().cancel_requested


@pytest.mark.parametrize("end", ["return", "cancel", "terminate", "time out"])
def test_each_policy_applies_however_the_parent_ends(start_engine, clock, end):
    @aion.workflow(run_timeout="1h")
    async def parent(ctx):
        for policy in ("cancel", "terminate", "abandon"):
            ctx.spawn(waiter, id=policy, on_parent_close=policy)
        await ctx.receive("go")

    parked(start_engine(parent, waiter, clock=clock).start(parent, id="a"), "signal", "go")
    engine = start_engine(parent, waiter, clock=clock)
    run = engine.get("a")
    ends = {"return": lambda: run.signal("go"), "time out": lambda: clock.advance(3601)}
    (ends.get(end) or getattr(run, end))()
    assert "cancelled: its parent 'a' ended" in str(ending(engine.get("cancel")))
    assert ending(engine.get("terminate")).status == "terminated"
    engine.get("abandon").signal("go", 1)
    assert engine.get("abandon").result() == 1


@pytest.mark.parametrize(
    ("policy", "status"), [("cancel", "cancelled"), ("terminate", "terminated")]
)
@pytest.mark.lmdb_only("only within a shard could a policy recurse")
def test_a_policy_runs_down_a_chain_deeper_than_the_stack(open_engine, policy, status):
    @aion.workflow
    async def link(ctx, left):
        if left:
            await ctx.spawn(link, left - 1, id=f"n{left - 1}", on_parent_close=policy)
        await ctx.receive("go")

    engine = open_engine(link)
    engine.start(link, 1200, id="top")
    wait_for(lambda: engine.count() == 1201)
    engine = open_engine(link)
    engine.get("top").terminate()
    assert ending(engine.get("n0")).status == status
    assert engine.count(status="running") == 0


def test_an_unknown_policy_is_refused(open_engine):
    @aion.workflow
    async def parent(ctx):
        with pytest.raises(aion.InvalidValue, match="on_parent_close"):
            ctx.spawn(parent, on_parent_close="keep")

    assert open_engine(parent).start(parent).result() is None


def test_a_run_timeout_passes_during_downtime_and_runs_no_code(start_engine, clock):
    run = start_engine(tidy, clock=clock).start(tidy, id="a", run_timeout="1h")
    parked(run, "signal", "go")
    start_engine(clock=clock).close()
    clock.advance(3601)
    run = start_engine(tidy, clock=clock).get("a")
    with pytest.raises(aion.NotRunning):
        run.signal("go")
    assert ending(run).status == "timed_out"
    assert kinds(run) == ["WorkflowStarted", "WorkflowTimedOut"]


def test_a_childs_run_timeout_reaches_its_parent(start_engine, clock):
    @aion.workflow(run_timeout=10)
    async def slow(ctx):
        await ctx.receive("go")

    @aion.workflow
    async def parent(ctx):
        await ctx.spawn(slow, id="child")

    run = parked(start_engine(parent, slow, clock=clock).start(parent), "child", "child")
    clock.advance(11)
    failure = ending(run).failure
    assert (type(failure), failure.status) == (aion.ChildFailed, "timed_out")


@pytest.mark.parametrize("bad", ["soon", float("nan"), True])
def test_a_bad_run_timeout_is_refused(open_engine, bad):
    with pytest.raises(aion.InvalidValue):
        open_engine(waiter).start(waiter, run_timeout=bad)


def test_the_verbs_work_from_asyncio(open_engine):
    async def main(engine):
        run = await engine.aio.start(waiter)
        await run.pause()
        await run.cancel("enough")
        assert (await run.describe()).status == "paused"
        await run.resume()
        with pytest.raises(aion.WorkflowFailed, match="enough"):
            await run.result()
        (request,) = [e for e in await run.history() if type(e) is events.WorkflowCancelRequested]
        await run.retry(from_seq=request.seq)
        await run.signal("go", 7)
        return await run.result()

    assert asyncio.run(main(open_engine(waiter))) == 7
