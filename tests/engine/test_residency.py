import asyncio
import gc

import pytest

import aion_actors as aion
from aion_actors import events
from tests.engine.helpers import Collector, deadline, double, echo, hibernate, running, waiter
from tests.support import kinds, wait_for, wait_for_event


@pytest.mark.parametrize("max_resident", [1, 2])
def test_many_runs_share_a_few_processes(open_engine, clock, max_resident):
    resident, counts, calls = set(), [], []
    note = aion.activity(lambda number: calls.append(number) or number)

    @aion.workflow
    async def leaf(ctx, number):
        resident.add(ctx)
        counts.append(len(resident))
        try:
            return await ctx.run(note, number) + await ctx.run(double, number)
        finally:
            resident.discard(ctx)

    @aion.workflow
    async def fan_out(ctx, first):
        return sum(await ctx.map(leaf, range(first, first + 10), limit=4))

    engine = open_engine(fan_out, leaf, clock=clock, max_resident=max_resident)
    runs = engine.start_many(fan_out, range(0, 50, 10))
    assert sum(run.result() for run in runs) == 3 * sum(range(50))
    assert sorted(calls) == list(range(50))
    assert max(counts) <= max_resident


def test_runs_that_take_turns_in_memory_keep_their_state(open_engine):
    engine = open_engine(Collector, max_resident=1)
    runs = [engine.start(Collector) for _ in range(3)]
    for number in range(9):
        runs[number % 3].signal("add", number)
    assert [run.query("seen") for run in runs] == [[0, 3, 6], [1, 4, 7], [2, 5, 8]]
    assert [run.pid is not None for run in runs] == [False, False, True]


def test_a_run_of_endless_short_activities_does_not_keep_others_out(open_engine):
    @aion.workflow
    async def poller(ctx):
        while True:
            await ctx.run(double, 1)

    engine = open_engine(poller, echo, max_resident=1)
    engine.start(poller)
    assert engine.start(echo, "admitted").result(timeout=30) == "admitted"


def test_an_idle_run_hibernates_and_a_query_or_signal_wakes_it(open_engine, clock):
    run = open_engine(Collector, clock=clock, hibernate_after=5).start(Collector)
    run.signal("add", 1)
    clock.advance(4)
    first = run.pid
    assert run.query("seen") == [1]
    assert run.pid == first is not None
    before = run.history()
    hibernate(run, clock)
    assert run.query("seen") == [1]
    assert run.pid not in (None, first)
    assert run.history() == before
    hibernate(run, clock)
    run.signal("add")
    assert run.result() == [1]


def test_hibernating_at_once_loses_nothing(open_engine):
    run = open_engine(Collector, hibernate_after=0).start(Collector)
    for number in range(3):
        run.signal("add", number)
        wait_for(lambda: run.pid is None)
    assert run.query("seen") == [0, 1, 2]


def test_an_attempt_goes_on_while_its_run_hibernates(open_engine, clock, gate):
    workflow = running(aion.activity(lambda: gate.wait() or "done"))
    run = open_engine(workflow, clock=clock, hibernate_after=1).start(workflow)
    gate.reached()
    hibernate(run, clock)
    with pytest.raises(aion.UnknownQuery):
        run.query("wakes it")
    hibernate(run, clock)
    gate.open()
    assert run.result() == "done"
    assert len(gate.arrivals) == 1


def test_dropping_a_run_does_not_carry_out_its_finally_block(open_engine, clock, caplog):
    refunds = []
    refund = aion.activity(lambda: refunds.append(1))

    @aion.workflow
    async def order(ctx):
        ctx.on_query("ready", lambda: True)
        try:
            await ctx.receive("go")
        finally:
            ctx.log.warning("refunding")
            await ctx.run(refund)

    run = open_engine(order, clock=clock, hibernate_after=1).start(order, id="one")
    assert run.query("ready")
    hibernate(run, clock)
    gc.collect()
    assert run.query("ready")
    run = open_engine(order).get("one")
    gc.collect()
    assert kinds(run) == ["WorkflowStarted"]
    assert run.query("ready")
    run.terminate()
    assert kinds(run) == ["WorkflowStarted", "WorkflowTerminated"]
    assert not refunds
    assert not caplog.records


def test_a_loop_that_swallows_everything_hangs_nothing(open_engine, clock, caplog):
    @aion.workflow
    async def stubborn(ctx):
        while True:
            try:
                return await ctx.receive("go")
            except BaseException:
                continue

    run = open_engine(stubborn, clock=clock, hibernate_after=1).start(stubborn, id="one")
    hibernate(run, clock)
    gc.collect()
    run.signal("wakes it")
    run = open_engine(stubborn).get("one")
    run.signal("go", 1)
    assert run.result() == 1
    assert all("'wakes it' unhandled" in message for message in caplog.messages)


def test_start_up_replays_only_runs_with_work_to_do(open_engine, gate):
    begun = []
    hold = aion.activity(lambda: gate.wait())
    backs_off = aion.activity(lambda: 1 / 0, retry=aion.Retry(2, initial="1h", max_delay="1h"))

    @aion.workflow
    async def doing(ctx, what):
        begun.append(what)
        steps = {
            "signal": lambda: ctx.receive("go"),
            "timer": lambda: ctx.sleep("1d"),
            "child": lambda: ctx.spawn(waiter),
            "backoff": lambda: ctx.run(backs_off),
            "activity": lambda: ctx.run(hold),
        }
        await steps[what]()

    engine = open_engine(doing, waiter)
    runs = engine.start_many(doing, ["signal", "timer", "child", "backoff", "activity"])
    wait_for_event(runs[3], events.ActivityAttemptFailed)
    gate.reached()
    begun.clear()
    engine = open_engine(doing, waiter)
    gate.open()
    engine.get(runs[4].id).result()
    assert begun == ["activity"]


def test_overdue_timers_are_recorded_before_a_signal_sent_after_downtime(
    open_engine, clock, monkeypatch
):
    monkeypatch.setattr("aion_actors.core.timers._TIMERS_PER_COMMIT", 2)
    runs = open_engine(deadline, clock=clock).start_many(deadline, [*range(1, 61), 9999])
    wait_for_event(runs[-1], events.TimerStarted)
    open_engine(clock=clock).close()
    clock.advance(60)
    engine = open_engine(deadline, clock=clock)

    async def signal_all():
        found = [await engine.aio.get(run.id) for run in runs]
        await asyncio.gather(*(run.signal("go", "signal") for run in reversed(found)))
        return [await run.result() for run in found]

    assert asyncio.run(signal_all()) == ["late signal"] * 60 + ["signal"]


def test_a_signal_does_not_beat_a_deadline_that_passes_while_the_engine_closes(
    open_engine, clock, gate, threads
):
    hold = running(aion.activity(lambda: gate.wait()))
    engine = open_engine(deadline, hold, clock=clock, shutdown_grace=60)
    run = engine.start(deadline, 5, id="one")
    engine.start(hold)
    gate.reached()
    threads.submit(engine.close)
    # Nothing public tells that closing has begun.
    wait_for(lambda: engine._node.workers.drained)
    clock.advance(5)
    run.signal("go", "signal")
    gate.open()
    assert open_engine(deadline, hold, clock=clock).get("one").result() == "late signal"


def test_a_flood_of_starts_leaves_most_runs_that_were_in_memory_there(open_engine):
    engine = open_engine(deadline, max_resident=400)
    settled = engine.start_many(deadline, [3600] * 400)
    wait_for_event(settled[-1], events.TimerStarted)
    wait_for_event(engine.start_many(deadline, [3600] * 1000)[-1], events.TimerStarted)
    assert sum(run.pid is not None for run in settled) > 200
