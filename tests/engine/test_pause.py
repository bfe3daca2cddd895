from datetime import timedelta

import pytest

import aion_actors as aion
from aion_actors import events
from tests.engine.desk import desk_fixture, ending, parked, start_engine_fixture, waits  # noqa: F401
from tests.engine.helpers import Collector, running, waiter
from tests.support import kinds, wait_for_event


def test_a_paused_run_records_signals_and_answers_as_it_stood(start_engine):
    run = start_engine(Collector).start(Collector, id="a")
    run.signal("add", 1)
    assert run.query("seen") == [1]
    run.pause()
    run.pause()
    run.signal("add", 2)
    run = start_engine(Collector).get("a")
    run.signal("add")
    assert (run.status(), run.query("seen"), run.describe().pending_signals) == ("paused", [1], 2)
    run.resume()
    assert run.result() == [1, 2]
    assert kinds(run).count("WorkflowPaused") == 1
    for verb in (run.pause, run.resume):
        with pytest.raises(aion.NotRunning):
            verb()


def test_a_paused_run_records_a_result_and_takes_no_step(start_engine, desk):
    @aion.workflow
    async def two(ctx):
        return [await ctx.run(desk.step, name) for name in "ab"]

    first, run = desk.hold("a"), start_engine(two).start(two)
    first.reached()
    run.pause()
    first.open()
    wait_for_event(run, events.ActivityCompleted)
    assert (waits(run), desk.calls) == ([], ["a"])
    run.resume()
    assert (run.result(), desk.calls) == (["a", "b"], ["a", "b"])


@pytest.mark.parametrize("restart", [False, True])
def test_an_attempt_that_falls_due_in_a_pause_waits_for_the_resume(start_engine, clock, restart):
    attempts = []

    @aion.activity(retry=aion.Retry(attempts=2, initial=10, jitter=False))
    def flaky():
        attempts.append(aion.current_activity().attempt)
        return 1 / (len(attempts) - 1)

    single = running(flaky)
    run = start_engine(single, clock=clock).start(single, id="a")
    failed = wait_for_event(run, events.ActivityAttemptFailed)
    (wait,) = run.describe().waiting_for
    assert (wait.name, wait.attempt, wait.due_at) == ("flaky", 1, failed.due_at)
    assert "ZeroDivisionError" in wait.last_failure
    run.pause()
    clock.advance(11)
    wait_for_event(run, events.ActivityStarted, 2)
    if restart:
        run = start_engine(single, clock=clock).get("a")
    assert (waits(run), attempts) == ([("activity", "flaky")], [1])
    run.resume()
    assert (run.result(), attempts) == (1, [1, 2])


def test_a_run_timeout_ends_a_paused_run(start_engine, clock):
    run = start_engine(waiter, clock=clock).start(waiter, run_timeout=5)
    run.pause()
    clock.advance(6)
    assert ending(run).status == "timed_out"


def test_a_pause_or_resume_whose_commit_failed_changes_nothing(open_watched):
    engine, store = open_watched(waiter)
    run = parked(engine.start(waiter), "signal", "go")
    for verb, before in [(run.pause, "running"), (run.resume, "paused")]:
        with store.broken(), pytest.raises(aion.StoreError):
            verb()
        assert run.status() == before
        verb()
    run.signal("go", 1)
    assert run.result() == 1


def test_describe_says_what_a_run_waits_for_and_since_when(start_engine, clock, desk):
    @aion.workflow
    async def busy(ctx):
        ctx.timer(1).cancel()
        await ctx.receive("begin")
        await ctx.gather(
            ctx.run(desk.step, "slow"),
            ctx.timer("1h", name="nap"),
            ctx.spawn(waiter, id="child"),
            ctx.receive("go", timeout="2h"),
            ctx.wait_until(lambda: False),
        )

    desk.hold("slow")
    run = start_engine(busy, waiter, clock=clock).start(busy, id="a", attributes={"n": 1})
    clock.advance(60)
    run.signal("begin")
    parked(run, "signal", "go")
    clock.advance(60)
    run = start_engine(busy, waiter, clock=clock).get("a")
    found, began = run.describe(), run.started_at + timedelta(seconds=60)
    assert (found.id, found.run_id, found.workflow_type) == ("a", run.run_id, "busy")
    assert (found.version, found.since, found.attributes) == (1, run.started_at, {"n": 1})
    assert [(wait.kind, wait.name, wait.due_at) for wait in found.waiting_for] == [
        ("activity", "step", None),
        ("timer", "nap", began + timedelta(hours=1)),
        ("child", "child", None),
        ("timeout", None, began + timedelta(hours=2)),
        ("signal", "go", None),
        ("condition", None, None),
    ]
    assert {wait.since for wait in found.waiting_for} == {began}
    run.terminate("enough")
    found = run.describe()
    assert (found.status, found.reason, found.waiting_for) == ("terminated", "enough", [])
