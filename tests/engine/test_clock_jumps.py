"""A clock that is far out for a moment, and then right again."""

import contextlib
import sys
from datetime import timedelta

import pytest
import tenacity

import aion_actors as aion
from aion_actors import events
from aion_actors.history import rows
from aion_actors.host import feed
from aion_actors.protocol.encoding import write_answer
from aion_actors.stores.contract import Commit
from aion_actors.stores.opening import open_store
from tests.engine.helpers import echo, waiter
from tests.engine.test_schedules import HOUR, START, Timetable
from tests.engine.test_schedules_time import SteppingClock
from tests.support import PATIENCE_SECONDS, wait_for, wait_for_event

YEAR = 365 * 1440
"""In minutes, as the clock takes its steps."""


@pytest.fixture
def clock():
    return SteppingClock()


@pytest.fixture
def table(open_engine, clock):
    return Timetable(open_engine, clock)


@pytest.fixture
def open_retaining(location, clock, tmp_path, monkeypatch):
    """Opens an engine that keeps ended runs for an hour. Calling it again is a restart."""
    monkeypatch.setattr("sys.path", [*sys.path])
    config = tmp_path / "aion.toml"
    config.write_text(
        f'store = "{location}"\nmodules = ["{__name__}"]\n[workflows.default]\nretention = "1h"'
    )
    with contextlib.ExitStack() as stack:
        yield (
            lambda: (
                stack.close() or stack.enter_context(aion.Engine.from_config(config, clock=clock))
            )
        )


@contextlib.contextmanager
def out_by(minutes, clock):
    clock.step(minutes)
    yield
    clock.step(-minutes)


@aion.workflow
async def done(ctx):
    pass


@aion.workflow
async def rounds(ctx, count):
    """Each run takes two signals."""
    await ctx.receive("go")
    await ctx.receive("go")
    if count > 1:
        ctx.continue_as_new(count - 1)
    return ctx.now()


@pytest.mark.parametrize("restarts", [False, True])
def test_new_runs_start_and_are_listed_by_the_present_clock(open_engine, clock, restarts):
    engine = open_engine(waiter, clock=clock)
    before = engine.start(waiter)
    with out_by(YEAR, clock):
        ahead = engine.start(waiter)
    if restarts:
        engine = open_engine(waiter, clock=clock)
    # At the very same reading of the clock as the first.
    same = engine.start(waiter)
    clock.advance("1m")
    later = engine.start(waiter)

    def listed(**filters):
        return [run.id for run in engine.list(**filters)]

    assert listed(limit=2) == [ahead.id, later.id]
    assert listed(started_after=START + HOUR) == [ahead.id]
    assert sorted(listed(started_before=START + HOUR)) == sorted([before.id, same.id, later.id])
    assert before.run_id != same.run_id
    assert later.history()[0].recorded_at == START + timedelta(minutes=1)


@pytest.mark.parametrize("restarts", [False, True])
def test_a_run_that_saw_the_jump_keeps_its_time_and_sleeps_by_the_clock(
    open_engine, clock, restarts
):
    @aion.workflow
    async def napping(ctx):
        await ctx.receive("go")
        seen = ctx.now()
        await ctx.receive("go")
        await ctx.sleep("1h")
        return seen, ctx.now()

    engine = open_engine(napping, clock=clock)
    run = engine.start(napping, id="nap")
    with out_by(YEAR, clock):
        run.signal("go")
    run.signal("go")
    assert wait_for_event(run, events.TimerStarted).due_at == START + HOUR
    if restarts:
        run = open_engine(napping, clock=clock).get("nap")
    clock.advance("1h")
    assert run.result(timeout=PATIENCE_SECONDS) == (START + timedelta(minutes=YEAR),) * 2


def test_the_next_run_of_an_id_has_the_present_time_and_timeout(open_engine, clock):
    engine = open_engine(rounds, clock=clock)
    run = engine.start(rounds, 2, id="a", run_timeout="400d")
    with out_by(YEAR, clock):
        run.signal("go")
    run.signal("go")
    wait_for(lambda: engine.get("a").run_id != run.run_id)
    assert engine.get("a").history()[0].recorded_at == START
    clock.advance("400d")
    wait_for(lambda: engine.get("a").status() == "timed_out")


def test_a_retried_timeout_has_its_whole_time_though_it_was_set_behind_the_history(
    open_engine, clock
):
    @aion.workflow
    async def patient(ctx):
        await ctx.receive("go")
        await ctx.receive("answer", timeout=30)

    run = open_engine(patient, clock=clock).start(patient)
    clock.step(-1)
    run.signal("go")
    wait_for_event(run, events.TimerStarted)
    clock.advance(30)
    wait_for(lambda: run.status() == "failed")
    (wait,) = (each for each in run.retry().describe().waiting_for if each.due_at)
    assert wait.due_at == START


def test_a_retry_policy_counts_time_by_the_present_clock(open_engine, clock):
    policy = tenacity.Retrying(stop=tenacity.stop_after_delay(3600), wait=tenacity.wait_fixed(2400))

    @aion.activity(retry=policy)
    def failing():
        raise ConnectionError

    @aion.workflow
    async def trying(ctx):
        await ctx.receive("go")
        await ctx.receive("go")
        await ctx.run(failing)

    run = open_engine(trying, clock=clock).start(trying)
    with out_by(YEAR, clock):
        run.signal("go")
    run.signal("go")
    wait_for_event(run, events.ActivityAttemptFailed)
    clock.advance("2h")
    wait_for(lambda: run.status() == "failed")


@pytest.mark.parametrize("restarts", [False, True])
def test_retention_follows_the_present_clock(open_retaining, clock, restarts):
    def ids():
        clock.advance("1m")
        return {run.id for run in engine.list()}

    engine = open_retaining()
    seen = engine.start(rounds, 2, id="seen")
    with out_by(YEAR, clock):
        engine.start(done, id="ahead").result()
        seen.signal("go")
        seen.signal("go")
        wait_for(lambda: engine.get("seen").run_id != seen.run_id)
    if restarts:
        engine = open_retaining()
    engine.start(done, id="later").result()
    engine.get("seen").signal("go")
    engine.get("seen").signal("go")
    engine.get("seen").result()
    assert ids() == {"ahead", "seen", "later"}
    clock.advance("1h")
    wait_for(lambda: ids() == {"ahead"})


def test_retention_believes_a_jump_only_once_it_has_lasted(open_retaining, clock):
    def is_gone(id):
        clock.advance("1m")
        return id not in {run.id for run in engine.list()}

    engine = open_retaining()
    engine.start(done, id="older").result()
    clock.advance("50m")
    engine.start(done, id="newer").result()
    clock.step(YEAR)
    clock.advance("10m")
    wait_for(lambda: "older" not in {run.id for run in engine.list()})
    assert not is_gone("newer")
    engine.start(done, id="ahead").result()
    clock.advance("2h")
    wait_for(lambda: is_gone("ahead"))


def test_an_earlier_run_that_ended_in_the_jump_expires_before_later_ones(open_retaining, clock):
    engine = open_retaining()
    run, run_ids = engine.start(rounds, 3, id="a"), []
    for minutes in (YEAR, 0):
        with out_by(minutes, clock):
            run_ids.append(engine.get("a").run_id)
            run.signal("go")
            run.signal("go")
            wait_for(lambda: engine.get("a").run_id != run_ids[-1])

    def is_gone(run_id):
        clock.advance("1m")
        with contextlib.suppress(aion.WorkflowNotFound):
            engine.get("a", run_id).history()
            return False
        return True

    clock.advance("1h")
    wait_for(lambda: is_gone(run_ids[1]))
    assert is_gone(run_ids[0])


def test_a_history_that_spans_the_jump_is_exported_and_imported(table, clock, tmp_path):
    table.create(waiter)
    run = table.engine.start(waiter, id="a")
    with out_by(YEAR, clock):
        run.signal("other")
    run.signal("other")
    table.engine.export_histories(tmp_path / "all.jsonl")
    with aion.Engine(":memory:", [waiter], clock=clock) as other:
        other.import_histories(tmp_path / "all.jsonl")
        assert other.get("a").history() == run.history()
        wait_for(lambda: clock.advance("1s") or other.schedules.list()[0].next_at == START + HOUR)


def test_an_answer_is_not_swept_up_because_the_clock_is_ahead(open_engine, location, clock):
    engine = open_engine(waiter, clock=clock)
    engine.start(waiter, id="a")
    key = rows.ANSWERS + b"of a caller who is about to read it"
    with contextlib.closing(open_store(location)) as store:
        store.commit(Commit(rows={key: write_answer(clock.wall_microseconds(), None, None)}))
        with out_by(YEAR, clock), aion.Client(location, clock=clock) as client:
            # The first answer that an engine gives is followed by a sweep.
            client.get("a").pause()
            client.get("a").resume()
        assert rows.read_row(store, key) is not None


def test_an_engine_that_started_in_the_jump_knows_that_later_callers_are_waiting(
    open_engine, location, clock, caplog
):
    with out_by(YEAR, clock):
        engine = open_engine(done, clock=clock)
    engine.start(done, id="a").result()
    with aion.Client(location, clock=clock) as client, pytest.raises(aion.RetryRefused):
        client.get("a").retry()
    engine.close()
    assert "queued" not in caplog.text


def tail(run_id, seq, time, event=None):
    event = event or events.TimerFired(1)
    event.workflow_id = "id"
    event.run_id, event.seq, event.recorded_microseconds = run_id, seq, time
    return [event]


def test_feeds_are_merged_in_the_order_of_each_runs_events():
    merged = feed._in_order([tail("a", 1, 900), tail("a", 2, 1), tail("b", 1, 2), tail("a", 3, 3)])
    assert [event.seq for (event,) in merged if event.run_id == "a"] == [1, 2, 3]


def test_feeds_put_a_run_after_the_one_that_it_continues():
    continuing = tail("first", 2, 901) + tail("second", 3, 901)
    merged = feed._in_order([tail("second", 4, 1), continuing, tail("first", 1, 900)])
    assert [event.seq for each in merged for event in each] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    "beginning",
    [
        events.WorkflowStarted("echo", 1, "second", b"", b"", None),
        events.WorkflowRetried("second", (), ()),
    ],
    ids=["restart", "retry"],
)
def test_feeds_put_a_run_after_the_one_that_had_ended_before_it(beginning):
    tails = [tail("second", 3, 2), tail("second", 2, 1, beginning), tail("first", 1, 900)]
    assert [event.seq for (event,) in feed._in_order(tails)] == [1, 2, 3]


def await_next_at(table, hours):
    """The engine reads the clock again within a second."""
    wait_for(
        lambda: table.advance("1s") or table.schedules.list()[0].next_at == START + hours * HOUR
    )


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("timing", [{"cron": "@hourly"}, {"every": "1h"}], ids=["cron", "every"])
@pytest.mark.parametrize(
    ("catch_up", "overlap"), [("one", "allow"), ("skip", "allow"), ("all", "skip")]
)
def test_a_schedule_goes_on_from_the_present(table, clock, timing, catch_up, overlap, restarts):
    table.create(waiter, **timing, catch_up=catch_up, overlap=overlap)
    table.advance()
    with out_by(YEAR + 30, clock):
        table.advance("1s")
        if restarts:
            table.engine.close()
    if restarts:
        table.restart()
    await_next_at(table, 2)
    for _ in range(2):
        table.finish_last()
        table.advance()
    assert table.started() == ([1, 365 * 24 + 1, 2, 3] if catch_up == "one" else [1, 2, 3])


def test_a_schedule_made_during_the_jump_goes_on_from_the_present(table, clock):
    with out_by(YEAR, clock):
        table.create(echo, 0, every="1h")
    await_next_at(table, 1)
    table.advance()
    assert table.started() == [1]


def test_ticks_that_were_made_up_for_long_before_their_time_fall_again(table, clock):
    table.create(waiter, cron="@hourly", catch_up="all", overlap="allow")
    with out_by(10 * 60, clock):
        table.advance("1s")
    await_next_at(table, 1)
    table.advance(times=11)
    assert table.started() == [*range(1, 11), *range(1, 7), 11]
    assert len({run.id for run in table.runs()}) == 17


def test_a_short_jump_is_noticed_after_many_longer_stops(table, clock):
    table.create(echo, 0, cron="@hourly", overlap="allow")
    for _ in range(9):
        table.down_for("10h")
    with out_by(180, clock):
        table.advance("1s")
    await_next_at(table, 91)
    table.advance(times=4)
    assert table.started()[9:] == [93, 91, 92, 94]


@pytest.mark.parametrize("catch_up", ["all", "one"])
def test_a_clock_that_is_far_behind_for_a_moment_repeats_no_tick(table, clock, catch_up):
    table.create(echo, 0, cron="@hourly", catch_up=catch_up, overlap="allow")
    table.advance(times=2)
    with out_by(-YEAR, clock):
        await_next_at(table, 3 - 365 * 24)
    await_next_at(table, 3)
    table.advance()
    assert (table.started(), table.skipped()) == ([1, 2, 3], [])


def test_a_clock_that_is_far_behind_for_a_moment_loses_no_missed_tick(table, clock):
    table.create(waiter, cron="@hourly", catch_up="all")
    table.down_for("3h")
    with out_by(-YEAR, clock):
        await_next_at(table, 4 - 365 * 24)
    await_next_at(table, 4)
    for _ in range(3):
        table.finish_last()
    assert table.started() == [1, 2, 3]
