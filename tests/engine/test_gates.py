"""What holds an attempt back: `concurrency`, `rate` and `RetryAfter`."""

import os
import threading

import pytest

import aion_actors as aion
from aion_actors import events
from tests.engine.helpers import double, failure_of, running
from tests.engine.test_config import project_fixture  # noqa: F401
from tests.support import PATIENCE_SECONDS, wait_for, wait_for_event


@aion.workflow
async def probe(ctx):
    return await ctx.run(double, 1)


def settle(engine):
    """With one activity thread, whatever had been let through has run when this returns."""
    engine.start(probe).result()


def fan_out(activity, count):
    @aion.workflow
    async def many(ctx):
        return await ctx.map(activity, range(count))

    return many


@pytest.mark.parametrize("hibernate_after", [0, 60])
def test_concurrency_caps_attempts_across_a_restart(open_engine, gate, hibernate_after):
    @aion.activity(concurrency=2)
    def hold(number):
        gate.wait(number)
        return number

    for total in (2, 4):
        engine = open_engine(fan_out(hold, 6), probe, hibernate_after=hibernate_after)
        run = engine.start("many", id="one")
        gate.reached(total)
        settle(engine)
        assert sorted(gate.arrivals[total - 2 :]) == [0, 1]
    gate.open()
    assert run.result() == list(range(6))


def test_runs_share_a_cap_and_a_cancelled_attempt_keeps_its_place_until_it_returns(
    open_engine, gate
):
    @aion.activity(concurrency=1)
    def hold():
        gate.wait(aion.current_activity().workflow_id)

    engine = open_engine(running(hold), probe)
    runs = [engine.start("single", id=name) for name in "abc"]
    for run in runs:
        wait_for_event(run, events.ActivityStarted)
    gate.reached()
    runs[1].terminate()
    runs[0].terminate()
    settle(engine)
    assert gate.arrivals == ["a"]
    gate.open()
    runs[2].result()
    assert gate.arrivals == ["a", "c"]


def test_waiting_for_a_place_is_no_part_of_a_timeout(open_engine, clock):
    turns, began = threading.Semaphore(0), []

    @aion.activity(concurrency=1, timeout=10, heartbeat=10)
    def step(number):
        began.append(number)
        return turns.acquire(timeout=PATIENCE_SECONDS)

    run = open_engine(fan_out(step, 3), clock=clock).start("many")
    for count in (1, 2, 3):
        wait_for(lambda count=count: len(began) == count)
        clock.advance(9)
        turns.release()
    assert (run.result(), began) == ([True] * 3, [0, 1, 2])


def test_a_failed_commit_neither_loses_a_place_nor_repeats_an_attempt(open_watched, gate):
    engine, store = open_watched(fan_out(aion.activity(gate.wait, concurrency=1), 3))
    run = engine.start("many")
    gate.reached()
    with store.broken():
        gate.open()
        wait_for(lambda: store.failures)
    assert (run.result(), gate.arrivals) == ([None] * 3, [0, 1, 2])


@pytest.mark.parametrize("hibernate_after", [0, 600])
def test_rate_lets_so_many_start_in_each_period(open_engine, clock, hibernate_after):
    stamp = aion.activity(lambda _: clock.monotonic(), name="stamp", rate="2/1m")
    options = {"clock": clock, "activity_threads": 1, "hibernate_after": hibernate_after}
    engine = open_engine(fan_out(stamp, 5), probe, **options)
    run = engine.start("many")
    for done in (2, 4):
        wait_for_event(run, events.ActivityCompleted, done)
        clock.advance(59)
        settle(engine)
        clock.advance(1)
    assert run.result() == [0, 0, 60, 60, 120]


def test_attempts_that_wait_on_a_rate_wait_out_its_period_after_a_restart(open_engine, clock):
    once = aion.activity(lambda _: aion.current_activity().attempt, name="once", rate="2/h")
    run = open_engine(fan_out(once, 4), clock=clock).start("many", id="one")
    wait_for_event(run, events.ActivityCompleted, 2)
    engine = open_engine(fan_out(once, 4), clock=clock)
    wait_for(lambda: engine.queues.get("activity:once").running == 0)
    wait_for(lambda: engine.queues.get("activity:once").depth == 2)
    clock.advance("1h")
    assert engine.get("one").result() == [1] * 4


@pytest.mark.parametrize(
    "options",
    [{"rate": rate} for rate in (5, "5", "0/s", "-1/s", "1.5/s", "5/0s", "5/", "5/soon")]
    + [{"concurrency": count} for count in (0, 1.5, True, "2")]
    + [{"heartbeat": -1}, {"heartbeat": "often"}, {"executor": 7}, {"queue_timeout": "1m"}]
    + [{"queue_timeout": 0, "queue": "mail"}],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(aion.InvalidValue, match=next(iter(options))):
        double.options(**options)


def throttled(delay, **options):
    @aion.activity(**options)
    def ask():
        if aion.current_activity().attempt == 1:
            raise aion.RetryAfter(delay)
        return "served"

    return running(ask)


def test_retry_after_sets_the_delay_whatever_the_policy_says(open_engine, clock):
    workflow = throttled("2h", retry=aion.Retry(2, max_delay=1, on=KeyError))
    run = open_engine(workflow, clock=clock).start("single", id="one")
    failed = wait_for_event(run, events.ActivityAttemptFailed)
    assert failed.due_microseconds - failed.recorded_microseconds == 7200e6
    run = open_engine(workflow, clock=clock).get("one")
    clock.advance("2h")
    assert run.result() == "served"


@pytest.mark.parametrize(
    ("delay", "retry", "kind"),
    [(0, None, "RetryAfter"), (0, aion.Retry(1), "RetryAfter")]
    + [(delay, aion.Retry(2), "InvalidValue") for delay in ("soon", None)],
)
def test_retry_after_needs_an_attempt_left_and_a_duration(open_engine, delay, retry, kind):
    assert failure_of(open_engine(throttled(delay, retry=retry)).start("single")).type == kind


def test_retry_after_waits_a_year_at_most(open_engine, clock):
    run = open_engine(throttled("9000d", retry=aion.Retry(2)), clock=clock).start("single")
    wait_for_event(run, events.ActivityAttemptFailed)
    clock.advance("365d")
    assert run.result(PATIENCE_SECONDS) == "served"


def test_the_config_file_sets_a_heartbeat_timeout(project, clock):
    run = project.open('[activities.slow]\nheartbeat = "5s"', clock=clock).start("call", "slow")
    wait_for(lambda: project.app.log)
    clock.advance(5)
    assert "no heartbeat for 5 s" in failure_of(run).message
    project.app.release.set()


@pytest.mark.parametrize("limit", ["concurrency = 1", 'rate = "1/m"'])
def test_the_config_file_holds_attempts_back(project, clock, limit):
    engine = project.open(f"[activities.slow]\n{limit}", clock=clock)
    runs = [engine.start("call", "slow") for _ in range(2)]
    wait_for(lambda: project.app.log)
    failure_of(engine.start("call", "bare"))
    assert len(project.app.log) == 1
    project.app.release.set()
    clock.advance(60)
    assert [run.result() for run in runs] == [None, None]


def test_the_config_file_moves_an_activity_to_a_process(project):
    code = "import os\n@aion.activity\ndef parent():\n    return os.getppid()"
    engine = project.open('[activities.parent]\nexecutor = "Process"', code)
    assert engine.start("call", "parent").result() == os.getpid()


@pytest.mark.parametrize(
    "line", ['heartbeat = "x"', 'executor = "proces"', "concurrency = 0", 'rate = "fast"']
)
def test_a_bad_config_value_is_refused_by_its_key(project, line):
    with pytest.raises(aion.ConfigError, match=f"activities.slow.{line.split()[0]}"):
        project.open(f"[activities.slow]\n{line}")
