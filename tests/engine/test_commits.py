import asyncio
import itertools

import pytest

import aion_actors as aion
from aion_actors import events
from aion_actors.history import rows
from tests.engine.helpers import Collector, deadline, double, running, waiter
from tests.support import await_delivery, events_of, kinds, wait_for, wait_for_event


def test_nothing_leaves_before_its_commit(open_watched, threads):
    calls = []
    workflow = running(aion.activity(lambda: calls.append(1)))
    engine, store = open_watched(workflow)
    with store.held() as gate:
        starting = threads.submit(engine.start, workflow, id="one")
        gate.reached()
        with pytest.raises(aion.WorkflowNotFound):
            engine.get("one")
        assert not starting.done()
        assert not calls
    starting.result().result()
    assert calls == [1]


def test_a_result_waits_for_its_commit(open_watched, threads):
    engine, store = open_watched(waiter)
    run = engine.start(waiter)
    with store.held() as gate:
        result = threads.submit(run.result)
        signalled = threads.submit(run.signal, "go", 1)
        gate.reached()
        assert (run.status(), result.done(), signalled.done()) == ("running", False, False)
    assert result.result() == 1


def test_a_failed_commit_fails_its_callers_and_leaves_no_trace(open_watched, caplog):
    calls = []
    workflow = running(aion.activity(lambda: calls.append(1)))
    engine, store = open_watched(workflow, Collector)
    run = engine.start(Collector)
    run.signal("add", "kept")
    with store.broken():
        for call in (
            lambda: engine.start(workflow, id="lost"),
            lambda: run.signal("add", "lost"),
            run.terminate,
        ):
            with pytest.raises(aion.StoreError, match=r"nothing was recorded.*disk is full"):
                call()
    assert run.query("seen") == ["kept"]
    run.signal("add")
    assert run.result() == ["kept"]
    with pytest.raises(aion.WorkflowNotFound):
        engine.get("lost")
    assert not calls
    assert caplog.text.count("The store failed") == 1


def test_a_result_whose_record_was_lost_is_recorded_later_without_running_again(open_watched, gate):
    workflow = running(aion.activity(lambda: gate.wait() or "once"))
    engine, store = open_watched(workflow)
    run = engine.start(workflow)
    gate.reached()
    with store.broken():
        gate.open()
        wait_for(lambda: store.failures >= 2)
        assert run.status() == "running"
    assert run.result() == "once"
    assert len(gate.arrivals) == len(events_of(run, events.ActivityCompleted)) == 1


def test_a_terminate_that_was_lost_does_not_cancel_the_attempt(open_watched, gate):
    workflow = running(aion.activity(lambda: gate.wait() or aion.current_activity().cancelled))
    engine, store = open_watched(workflow)
    run = engine.start(workflow)
    gate.reached()
    with store.broken(), pytest.raises(aion.StoreError):
        run.terminate()
    gate.open()
    assert run.result() is False
    assert len(gate.arrivals) == 1


@pytest.mark.parametrize("max_resident", [1, 100])
@pytest.mark.parametrize("period", [2, 3, 5])
def test_every_step_happens_once_however_commits_fail(open_watched, clock, period, max_resident):
    calls = []

    @aion.activity(retry=aion.Retry(2, initial=0))
    def step(number):
        calls.append((number, aion.current_activity().attempt))
        return number / (aion.current_activity().attempt - 1)

    @aion.workflow
    async def child(ctx, number):
        await ctx.sleep(1)
        await ctx.signal("parent", "progress", number)
        return await ctx.run(step, number)

    @aion.workflow
    async def parent(ctx):
        results = await ctx.map(child, range(6), limit=3)
        return results, sorted([await ctx.receive("progress") for _ in results])

    engine, store = open_watched(parent, child, clock=clock, max_resident=max_resident)
    count = itertools.count(1)
    store.fails = lambda commit: next(count) % period == 0
    run = engine.start(parent, id="parent")
    wait_for(lambda: run.status() != "running" or clock.advance(2))
    assert run.result() == (list(range(6)), list(range(6)))
    assert sorted(calls) == [(number, attempt) for number in range(6) for attempt in (1, 2)]
    assert len(events_of(run, events.SignalReceived)) == 6
    assert store.failures
    assert not store.keys(rows.TIMERS, rows.WORK, rows.JOINERS)


def test_a_signal_does_not_beat_a_deadline_that_passed_while_the_store_failed(open_watched, clock):
    engine, store = open_watched(deadline, clock=clock)
    run = engine.start(deadline, 60)
    wait_for_event(run, events.TimerStarted)
    with store.broken():
        clock.advance(60)
        wait_for(lambda: store.failures)
        with pytest.raises(aion.StoreError):
            run.signal("go", "lost")
    run.signal("go", "signal")
    assert run.result() == "late signal"


@pytest.mark.lmdb_only("runs of different shards change in different commits")
def test_a_turn_commits_with_what_it_writes_to_other_streams(open_watched):
    @aion.workflow
    async def parent(ctx):
        child = ctx.spawn(waiter, id="child")
        await ctx.receive("next")
        await child.signal("other")
        return await child

    engine, store = open_watched(parent, waiter)
    run = engine.start(parent, id="parent")
    wait_for_event(run, events.ChildWorkflowStarted)
    child = engine.get("child")
    run.signal("next")
    wait_for_event(run, events.SignalDelivered)
    child.signal("go")
    run.result()
    engine.close()

    def commit_of(each, kind):
        seq = histories[each.id].index(kind) + 1
        return next(
            index
            for index, commit in enumerate(store.commits)
            for append in commit.appends
            if append.workflow_id == each.id and append.last_seq >= seq
        )

    reopened, _ = open_watched()
    histories = {id: kinds(reopened.get(id)) for id in ("parent", "child")}
    assert commit_of(run, "ChildWorkflowStarted") == commit_of(child, "WorkflowStarted")
    assert commit_of(run, "SignalSent") == commit_of(child, "SignalReceived")
    assert commit_of(run, "ChildWorkflowCompleted") == commit_of(child, "WorkflowCompleted")


def test_a_signal_sent_the_moment_start_returns_finds_the_run(open_engine, threads):
    engine = open_engine(waiter)

    def start_and_signal(number):
        engine.start(waiter, id=str(number))
        engine.get(str(number)).signal("go", number)
        return engine.get(str(number)).result()

    assert list(threads.map(start_and_signal, range(100))) == list(range(100))


@pytest.mark.parametrize("ending", ["return", "terminate", "terminate asleep"])
def test_an_ended_run_leaves_no_timer_work_or_joiner_row(open_watched, gate, ending):
    hold = aion.activity(lambda: gate.wait())
    backs_off = aion.activity(lambda: 1 / 0, retry=aion.Retry(2, initial="1h", max_delay="1h"))

    @aion.workflow
    async def untidy(ctx):
        ctx.timer("1d"), ctx.run(hold), ctx.run(backs_off), ctx.join("joined")
        await ctx.run(double, 1)
        async with ctx.timeout("2d"):
            await ctx.receive("go", timeout="3d")

    engine, store = open_watched(untidy, waiter)
    engine.start(waiter, id="joined")
    run = engine.start(untidy, id="one")
    wait_for(lambda: len(store.keys(rows.TIMERS)) == 4)
    if ending == "terminate asleep":
        engine, store = open_watched()
        run = engine.get("one")
    run.signal("go") if ending == "return" else run.terminate()
    engine.get("joined").terminate()
    wait_for(lambda: run.status().ended)
    assert not store.keys(rows.TIMERS, rows.WORK, rows.JOINERS)
    assert len(store.keys(rows.INDEX)) == 2


def test_a_spawn_that_found_its_id_running_leaves_no_joiner_row(open_watched):
    @aion.workflow
    async def attaches(ctx):
        ctx.spawn(waiter, id="running")
        await ctx.receive("go")

    engine, store = open_watched(attaches, waiter)
    other = engine.start(waiter, id="running")
    run = engine.start(attaches)
    wait_for(lambda: store.keys(rows.JOINERS))
    run.signal("go")
    run.result()
    await_delivery(engine)
    assert other.status() == "running"
    assert not store.keys(rows.JOINERS)


def test_a_commit_that_lands_but_reports_failure_records_its_result_once(open_watched, gate, clock):
    hold = aion.activity(lambda: gate.wait() or "once")

    @aion.workflow
    async def two_steps(ctx):
        return await ctx.run(hold), await ctx.receive("go")

    engine, store = open_watched(two_steps, clock=clock)
    run = engine.start(two_steps)
    gate.reached()
    store.fails = lambda commit: not store.failures and not store.real.commit(commit)
    gate.open()
    wait_for(lambda: store.failures)
    run.signal("answered only after the failure has been dealt with")
    clock.advance(5)
    run.signal("committed with whatever the engine records again")
    run.signal("go", 1)
    assert run.result() == ("once", 1)
    assert len(gate.arrivals) == len(events_of(run, events.ActivityCompleted)) == 1


def test_a_call_is_not_refused_for_a_commit_that_began_before_it(open_watched):
    engine, store = open_watched(deadline)
    run = engine.start(deadline, 3600)
    wait_for_event(run, events.TimerStarted)
    store.fails = lambda commit: not store.failures

    async def signal_twice():
        handle = await engine.aio.get(run.id)
        with store.held() as gate:
            first = asyncio.create_task(handle.signal("go", "lost"))
            await asyncio.to_thread(gate.reached)
            second = asyncio.create_task(handle.signal("go", "kept"))
            await asyncio.sleep(0)
        return await asyncio.gather(first, second, return_exceptions=True)

    first, second = asyncio.run(signal_twice())
    assert (type(first), second, run.result()) == (aion.StoreError, None, "kept")


def test_one_damaged_record_holds_up_no_other_run(open_watched, clock, caplog):
    engine, store = open_watched(deadline, clock=clock, hibernate_after=0)
    for run in (engine.start(deadline, 1, id="damaged"), engine.start(deadline, 2, id="sound")):
        wait_for_event(run, events.TimerStarted)
    damaged = engine.get("damaged")
    wait_for(lambda: damaged.pid is None)
    head = store.real.head
    store.head = lambda id: head(id)._replace(summary=b"\xc1") if id == "damaged" else head(id)
    clock.advance(2)
    with pytest.raises(aion.StoreDamaged):
        damaged.signal("go")
    engine.get("sound").signal("go", "signal")
    assert engine.get("sound").result() == "late signal"
    assert "Workflow 'damaged' cannot go on" in caplog.text


def test_a_child_whose_drawn_id_is_taken_attaches_to_that_run(open_engine):
    @aion.workflow
    async def twins(ctx):
        first = ctx.spawn(waiter)
        await ctx.receive("again")
        return first.id, await ctx.spawn(waiter)

    with (engine := open_engine(twins, waiter)):
        parent = engine.start(twins, id="parent")
        first_id = wait_for_event(parent, events.ChildWorkflowStarted).child_id
        engine.start(waiter, id=first_id.removesuffix("1") + "2").signal("go", "the stranger's")
    parent = open_engine(twins, waiter).get("parent")
    parent.signal("again")
    assert parent.result() == (first_id, "the stranger's")
