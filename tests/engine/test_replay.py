import importlib
import sys
from datetime import UTC, datetime

import pytest

import aion_actors as aion
from aion_actors import events
from tests.engine.helpers import Collector, deadline, double, scheduler_calls, waiter
from tests.support import events_of, kinds, wait_for, wait_for_event

charge = aion.activity(lambda: "charged", name="charge")
ship = aion.activity(lambda: "shipped", name="ship")


@aion.workflow(name="order")
async def original(ctx):
    steps = [await ctx.run(charge), await ctx.run(ship)]
    return [*steps, await ctx.receive("go")]


@aion.workflow(name="order")
async def commented(ctx):
    # Only this differs.
    steps = [await ctx.run(charge), await ctx.run(ship)]
    return [*steps, await ctx.receive("go")]


@aion.workflow(name="order")
async def swapped(ctx):
    steps = [await ctx.run(ship), await ctx.run(charge)]
    return [*steps, await ctx.receive("go")]


@aion.workflow(name="order")
async def shortened(ctx):
    return [await ctx.run(charge), await ctx.receive("go")]


@aion.workflow(name="order")
async def lengthened(ctx):
    steps = [await ctx.run(charge), await ctx.run(ship), await ctx.sleep(1)]
    return [*steps, await ctx.receive("go")]


@pytest.fixture
def wake_with(open_engine):
    """Parks the run "one" of the original code, then wakes it on an engine with other code."""

    def wake_with(*workflows):
        run = open_engine(original).start(original, id="one")
        wait_for_event(run, events.ActivityCompleted, 2)
        with pytest.raises(aion.UnknownQuery):
            run.query("waits for the turn")
        run = open_engine(*workflows).get("one")
        run.signal("go", "went")
        return run

    return wake_with


@pytest.mark.parametrize(
    ("changed", "problem"),
    [
        (swapped, "history has activity 'charge', but the code took activity 'ship'"),
        (shortened, "history has activity 'ship', but the code is waiting"),
        (lengthened, "history has a wait, but the code took a timer"),
    ],
)
def test_changed_steps_stall_a_run_until_the_old_code_is_back(
    wake_with, open_engine, changed, problem
):
    run = wake_with(changed)
    with pytest.raises(aion.WorkflowStalled, match=problem) as caught:
        run.result()
    assert f"{__file__}:" in caught.value.reason
    with pytest.raises(aion.WorkflowStalled):
        run.query("any")
    run = open_engine(original).get("one")
    assert run.result() == ["charged", "shipped", "went"]
    assert len(events_of(run, events.ActivityStarted)) == 2


def test_a_mismatch_names_the_line_and_the_run_can_be_terminated(wake_with):
    run = wake_with(swapped)
    line = swapped.__wrapped__.__code__.co_firstlineno + 2
    with pytest.raises(aion.WorkflowStalled, match=rf"test_replay\.py:{line} in swapped"):
        run.result()
    run.terminate()
    assert run.status() == "terminated"


def test_a_changed_comment_does_not_stall_a_run(wake_with):
    assert wake_with(commented).result() == ["charged", "shipped", "went"]


def test_runs_of_a_type_that_is_not_loaded_are_reported_and_kept(wake_with, open_engine, caplog):
    run = wake_with()
    assert "'order' version 1 is not loaded, and has 1 running run(s)" in caplog.text
    with pytest.raises(aion.WorkflowStalled, match="not loaded"):
        run.result()
    assert open_engine().get("one").status() == "stalled"
    assert open_engine(original).get("one").result() == ["charged", "shipped", "went"]


def test_a_crashed_turn_is_discarded_and_arrivals_pile_up_for_the_fix(open_engine, caplog):
    broken = True

    @aion.workflow
    async def relay(ctx):
        for _ in range(3):
            item = await ctx.receive("item")
            ctx.log.warning("relaying %s", item)
            sent = ctx.signal("sink", "add", item)
            assert not (broken and item == 2), "a bug"
            await sent

    engine = open_engine(relay, Collector)
    sink, run = engine.start(Collector, id="sink"), engine.start(relay, id="relay")
    for item in (1, 2, 3):
        run.signal("item", item)
    with pytest.raises(aion.WorkflowStalled, match="a bug") as caught:
        run.result()
    assert "in relay" in caught.value.traceback
    assert sink.query("seen") == [1]
    broken = False
    engine = open_engine(relay, Collector)
    engine.get("relay").result()
    assert engine.get("sink").query("seen") == [1, 2, 3]
    assert caplog.text.count("relaying 1") == 1


def test_replay_sees_what_the_live_run_saw_and_writes_nothing(open_watched, clock):
    @aion.workflow
    async def observer(ctx):
        seen = []
        ctx.on_query("seen", lambda: seen)
        while True:
            pair = await ctx.receive("tick")
            seen.append((pair, ctx.now(), ctx.uuid(), ctx.random.random()))

    engine, _ = open_watched(observer, clock=clock)
    run = engine.start(observer, id="one")
    for number in range(3):
        clock.advance(1)
        run.signal("tick", (number, {number}))
    live = run.query("seen")
    arrivals = events_of(run, events.SignalReceived)
    assert [each[:2] for each in live] == [(each.payload, each.recorded_at) for each in arrivals]
    engine, store = open_watched(observer)
    assert engine.get("one").query("seen") == live
    assert not store.commits


def test_times_never_decrease_in_a_stream_when_the_clock_goes_back_a_little(open_engine, clock):
    open_engine(waiter, clock=clock).start(waiter, id="one")
    earlier = aion.ManualClock(datetime(2029, 12, 31, 23, 59, 30, tzinfo=UTC))
    run = open_engine(waiter, clock=earlier).get("one")
    run.signal("go")
    run.result()
    assert {event.recorded_at for event in run.history()} == {datetime(2030, 1, 1, tzinfo=UTC)}


@pytest.mark.parametrize(("seconds", "expected"), [(59, "signal"), (60, "late signal")])
def test_history_order_settles_a_race_that_the_code_sees_only_later(
    open_engine, clock, seconds, expected
):
    run = open_engine(deadline, clock=clock).start(deadline, 60, id="one")
    wait_for_event(run, events.TimerStarted)
    run = open_engine(clock=clock).get("one")
    clock.advance(seconds)
    run.signal("go", "signal")
    clock.advance(60)
    wait_for_event(run, events.TimerFired)
    assert open_engine(deadline, clock=clock).get("one").result() == expected


def test_changing_a_result_changes_neither_history_nor_the_activitys_own_value(open_engine):
    shared = [1]
    fetch = aion.activity(lambda: shared)

    @aion.workflow
    async def mutate(ctx):
        items = await ctx.run(fetch)
        items.append(2)
        return items + await ctx.receive("go")

    run = open_engine(mutate).start(mutate, id="one")
    assert wait_for_event(run, events.ActivityCompleted).result == [1]
    run = open_engine(mutate).get("one")
    run.signal("go", [3])
    assert (run.result(), shared) == ([1, 2, 3], [1])


MODELS = """
import dataclasses, pydantic, aion_actors as aion

@dataclasses.dataclass
class Order:
    item: str
    {field}

class Receipt(pydantic.BaseModel):
    cents: int
    {field}

@aion.activity
def pay(order: Order) -> Receipt:
    return Receipt(cents=5)

@aion.workflow
async def buy(ctx, order: Order) -> tuple[Order, Receipt]:
    receipt = await ctx.run(pay, order)
    await ctx.receive("go")
    return order, receipt
"""


def test_classes_can_move_and_gain_a_defaulted_field(open_engine, tmp_path, monkeypatch):
    (tmp_path / "shop_before.py").write_text(MODELS.format(field=""))
    (tmp_path / "shop_after.py").write_text(MODELS.format(field="note: str = 'new'"))
    monkeypatch.syspath_prepend(tmp_path)
    before = importlib.import_module("shop_before")
    run = open_engine(before.buy).start(before.buy, before.Order("tea"), id="one")
    wait_for_event(run, events.ActivityCompleted)
    del sys.modules["shop_before"]

    run = open_engine().get("one")
    assert run.history()[0].args == ({"item": "tea"},)
    assert events_of(run, events.ActivityCompleted)[0].result == {"cents": 5}

    after = importlib.import_module("shop_after")
    run = open_engine(after.buy).get("one")
    run.signal("go")
    assert run.result() == (after.Order("tea", "new"), after.Receipt(cents=5, note="new"))
    del sys.modules["shop_after"]


@aion.workflow
async def lengthy(ctx, sends):
    """Three events for each send."""
    for number in range(sends):
        await ctx.signal(ctx.workflow_id, "tick", number)
        await ctx.receive("tick")
    ctx.on_query("ready", lambda: True)
    await ctx.run(double, 1)
    await ctx.receive("go")


def park_lengthy(open_watched, sends):
    engine, store = open_watched(lengthy)
    run = engine.start(lengthy, sends, id=str(sends))

    def ready():
        try:
            return run.query("ready", timeout=None)
        except aion.UnknownQuery:
            return False

    wait_for(ready)
    wait_for_event(run, events.ActivityCompleted)
    return sum(len(append.events) for commit in store.commits for append in commit.appends)


@pytest.mark.lmdb_only("slow over a connection")
def test_replay_takes_work_in_proportion_to_history(open_watched):
    def calls_to_replay(sends):
        park_lengthy(open_watched, sends)
        engine, _ = open_watched(lengthy)
        run = engine.get(str(sends))
        return scheduler_calls(engine, lambda: run.query("ready", timeout=None))

    short = calls_to_replay(500)
    assert 3 * short < calls_to_replay(2000) < 4.2 * short


@pytest.mark.lmdb_only("slow over a connection")
def test_other_processes_run_while_a_long_history_is_read_once_and_replayed(open_watched):
    written = park_lengthy(open_watched, 33_334)
    engine, store = open_watched(lengthy)
    run, glimpses = engine.get("33334"), []

    async def bystander(ctx):
        while True:
            await ctx.sleep(0)
            if run.pid is not None:
                glimpses.append(store.bytes_read)

    pid = engine.runtime.spawn(bystander)
    assert run.query("ready", timeout=None)
    engine.runtime.exit(pid, "kill")
    assert written <= store.bytes_read < 1.1 * written
    while_reading = [read for read in glimpses if read < store.bytes_read]
    assert len(set(while_reading)) > 10
    assert len(glimpses) - len(while_reading) > 10
    assert len(kinds(run)) > 100_000


def test_a_wake_costs_the_same_however_many_runs_branches_and_events_there_are(open_engine, clock):
    @aion.workflow
    async def crowded(ctx, size):
        ctx.on_query("ready", lambda: True)
        for number in range(size):
            ctx.task(ctx.receive(f"never {number}", timeout="1d"))
        while True:
            await ctx.receive("wake")

    engine = open_engine(crowded, clock=clock)

    def calls_to_wake(size):
        run = engine.start_many(crowded, [0] * size + [size])[-1]
        assert run.query("ready")
        return scheduler_calls(engine, lambda: [run.signal("wake") for _ in range(20)])

    few = calls_to_wake(1)
    assert calls_to_wake(1000) < 1.5 * few
