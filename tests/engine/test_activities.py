import asyncio
import contextlib
import socket
import sys
import threading
import uuid

import pytest
import tenacity

import aion_actors as aion
from aion_actors import events
from tests.engine.helpers import Declined, double, echo, failure_of, hibernate, running
from tests.support import events_of, kinds, wait_for, wait_for_event


@pytest.fixture(params=["def", "async def"])
def define(request):
    """Makes an activity of each kind from a function that does not block."""

    def define(function, **options):
        async def on_loop():
            return function()

        body = function if request.param == "def" else on_loop
        return aion.activity(body, name=function.__name__, **options)

    return define


@pytest.fixture
def start(open_engine):
    """Starts the run "one" of a workflow that runs the activity."""

    def start(activity, **options):
        return open_engine(running(activity), **options).start("single", id="one")

    return start


class Flaky:
    """Raises until its attempt numbered `works_at`, and remembers each attempt."""

    __name__ = "flaky"

    def __init__(self, works_at, error=OSError):
        self.works_at, self.error = works_at, error
        self.attempts, self.keys = [], set()

    def __call__(self):
        current = aion.current_activity()
        self.attempts.append(current.attempt)
        self.keys.add(current.idempotency_key)
        if current.attempt < self.works_at:
            raise self.error(current.attempt)
        return "done"


@pytest.mark.parametrize(
    "retry", [aion.Retry(3, initial=0), tenacity.Retrying(stop=tenacity.stop_after_attempt(3))]
)
def test_attempts_are_numbered_and_share_one_idempotency_key(start, define, retry):
    flaky = Flaky(works_at=3)
    assert start(define(flaky, retry=retry)).result() == "done"
    assert flaky.attempts == [1, 2, 3]
    assert len(flaky.keys) == 1


def test_no_two_steps_share_an_idempotency_key(open_engine):
    key = aion.activity(lambda: aion.current_activity().idempotency_key)

    @aion.workflow
    async def twice(ctx, _):
        return await ctx.gather(ctx.run(key), ctx.run(key))

    runs = open_engine(twice).start_many(twice, [0, 0])
    assert len({uuid.UUID(each) for run in runs for each in run.result()}) == 4


@pytest.mark.parametrize(
    ("retry", "attempts"),
    [(None, 1), (aion.Retry(2, initial=0), 2), (aion.Retry(2, initial=0, on=KeyError), 1)],
)
def test_the_last_error_arrives_as_activity_failed(start, define, retry, attempts):
    flaky = Flaky(works_at=9)
    failure = failure_of(start(define(flaky, retry=retry)))
    assert type(failure) is aion.ActivityFailed
    assert (failure.activity, failure.type, failure.message) == ("flaky", "OSError", str(attempts))
    assert "raise self.error" in failure.traceback
    assert len(flaky.attempts) == attempts


def test_a_failure_is_never_retried(start, define):
    flaky = Flaky(works_at=2, error=Declined)
    failure = failure_of(start(define(flaky, retry=aion.Retry(5, initial=0))))
    assert (type(failure), failure.code, flaky.attempts) == (Declined, 1, [1])


@pytest.mark.parametrize(
    "error", [SystemExit, KeyboardInterrupt, asyncio.CancelledError, GeneratorExit, aion.Cancelled]
)
def test_an_exit_fails_that_activity_and_no_other(open_engine, define, error):
    workflow = running(define(Flaky(works_at=2, error=error)))
    engine = open_engine(workflow, activity_threads=1)
    for _ in range(2):
        assert failure_of(engine.start(workflow)).type == error.__name__


@pytest.mark.parametrize("text", ["\udcff", "x" * 100_000], ids=["surrogate", "long"])
def test_an_error_with_an_awkward_message_is_still_recorded(start, text):
    run = start(aion.activity(lambda: sys.exit(text)), max_value_bytes=2000)
    assert isinstance(failure_of(run), aion.ActivityFailed)


def test_a_tenacity_policy_can_reject_results(start):
    retry = tenacity.Retrying(retry=tenacity.retry_if_result(lambda number: number < 3))
    assert start(aion.activity(lambda: aion.current_activity().attempt, retry=retry)).result() == 3


def test_a_policy_that_raises_fails_the_activity(start):
    retry = tenacity.Retrying(wait=lambda state: 1 / 0)
    run = start(aion.activity(Flaky(works_at=2), retry=retry))
    assert failure_of(run).type == "ZeroDivisionError"


@pytest.mark.parametrize("kind", ["large", "socket"])
def test_a_result_that_cannot_be_stored_fails_once_by_name(start, define, kind):
    calls = []
    with socket.socket() as unstorable:

        def fetch():
            calls.append(1)
            return b"x" * 20_000 if kind == "large" else unstorable

        run = start(define(fetch, retry=aion.Retry(5, initial=0)), max_value_bytes=10_000)
        failure = failure_of(run)
    assert "'fetch'" in str(failure)
    assert "cannot be stored" in failure.message
    assert calls == [1]


@pytest.mark.parametrize("interruption", ["none", "restart", "hibernation"])
def test_backoff_is_recorded_and_outlives_the_process(open_engine, clock, interruption):
    flaky = Flaky(works_at=3)
    workflow = running(aion.activity(flaky, retry=aion.Retry(3, "1h", 2, "1d", jitter=False)))
    options = {"clock": clock, "hibernate_after": 1 if interruption == "hibernation" else "1w"}
    run = open_engine(workflow, **options).start(workflow, id="one")
    for attempt, seconds in [(1, 3600), (2, 7200)]:
        failed = wait_for_event(run, events.ActivityAttemptFailed, attempt)
        assert (failed.due_at - failed.recorded_at).total_seconds() == pytest.approx(seconds)
        if interruption == "restart":
            run = open_engine(workflow, **options).get("one")
        elif interruption == "hibernation":
            hibernate(run, clock)
        run.signal("wakes it early")
        assert len(events_of(run, events.ActivityStarted)) == attempt
        clock.advance(seconds)
    assert run.result() == "done"
    assert (flaky.attempts, len(flaky.keys)) == ([1, 2, 3], 1)


def test_a_hung_thread_times_out_frees_its_place_and_has_its_result_dropped(start, clock, gate):
    @aion.activity(timeout=30, retry=aion.Retry(3, initial=0, on=KeyError))
    def hang():
        current = aion.current_activity()
        if current.attempt < 3:
            gate.wait((current, threading.current_thread()))
            return "late"
        gate.open()
        for _, thread in gate.arrivals:
            thread.join()
        return "third"

    run = start(hang, clock=clock, activity_threads=1)
    for count in (1, 2):
        gate.reached(count)
        clock.advance(30)
    assert run.result() == "third"
    assert [current.cancelled for current, _ in gate.arrivals] == [True, True]
    assert len(events_of(run, events.ActivityCompleted)) == 1


def test_an_async_attempt_that_times_out_is_cancelled_and_its_result_dropped(start, clock):
    stages = []

    @aion.activity(timeout=30)
    async def hang():
        stages.append("began")
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        stages.append("cancelled")
        return "late"

    run = start(hang, clock=clock)
    wait_for(lambda: stages)
    clock.advance(30)
    assert failure_of(run).type == "TimeoutError"
    wait_for(lambda: "cancelled" in stages)


def test_activity_threads_caps_attempts_and_queueing_is_no_part_of_a_timeout(
    open_engine, clock, gate
):
    hold, quick = aion.activity(lambda: gate.wait()), double.options(timeout=1)

    @aion.workflow
    async def crowd(ctx):
        return await ctx.gather(ctx.run(hold), ctx.run(hold), ctx.run(quick, 2), ctx.sleep(60))

    run = open_engine(crowd, clock=clock, activity_threads=2).start(crowd)
    gate.reached(2)
    clock.advance(60)
    wait_for_event(run, events.TimerFired)
    assert "ActivityCompleted" not in kinds(run)
    gate.open()
    assert run.result() == (None, None, 4, None)


def test_an_attempt_cut_off_by_a_stop_runs_again_without_counting(open_engine, start, gate):
    hold = aion.activity(lambda: gate.wait(aion.current_activity()))
    start(hold)
    gate.reached()
    run = open_engine(running(hold)).get("one")
    gate.reached(2)
    first, second = gate.arrivals
    assert (first.cancelled, second.cancelled) == (True, False)
    assert (second.attempt, second.idempotency_key) == (1, first.idempotency_key)
    gate.open()
    run.result()
    assert len(events_of(run, events.ActivityCompleted)) == 1


def test_closing_lets_a_running_attempt_finish_and_starts_no_other(open_engine, gate, threads):
    hold = aion.activity(lambda number: gate.wait(number) or number)

    @aion.workflow
    async def steps(ctx):
        return [await ctx.run(hold, 1), await ctx.run(hold, 2)]

    engine = open_engine(steps, shutdown_grace=60)
    engine.start(steps, id="one")
    gate.reached()
    closing = threads.submit(engine.close)
    # Nothing public tells that closing has begun.
    wait_for(lambda: engine._node.workers.drained)
    gate.open()
    closing.result()
    assert gate.arrivals == [1]
    assert open_engine(steps).get("one").result() == [1, 2]
    assert gate.arrivals == [1, 2]


@pytest.mark.parametrize("how", ["cancel", "terminate"])
def test_an_attempt_learns_that_it_is_no_longer_wanted(open_engine, gate, how):
    hold = aion.activity(lambda: gate.wait(aion.current_activity()))

    @aion.workflow
    async def impatient(ctx):
        await ctx.race(ctx.run(hold), ctx.receive("cancel"))
        await ctx.receive("never")

    run = open_engine(impatient).start(impatient, id="one")
    gate.reached()
    (current,) = gate.arrivals
    assert (current.workflow_id, current.cancelled, current.deps) == ("one", False, None)
    run.signal("cancel") if how == "cancel" else run.terminate()
    wait_for(lambda: current.cancelled)


def test_a_crash_of_the_workflow_neither_kills_nor_repeats_its_attempt(open_engine, gate):
    hold, broken = aion.activity(lambda: gate.wait(aion.current_activity()) or "kept"), True

    @aion.workflow
    async def buggy(ctx):
        handle = ctx.run(hold)
        await ctx.receive("go")
        assert not broken
        return await handle

    run = open_engine(buggy).start(buggy, id="one")
    gate.reached()
    run.signal("go")
    wait_for(lambda: run.status() == "stalled")
    gate.open()
    wait_for_event(run, events.ActivityCompleted)
    broken = False
    assert open_engine(buggy).get("one").result() == "kept"
    assert [current.cancelled for current in gate.arrivals] == [False]


def test_an_activity_has_a_client_of_its_own_kind(open_engine):
    @aion.activity
    def on_thread():
        return aion.current_activity().client.start(echo, 1).result()

    @aion.activity
    async def on_loop():
        return await (await aion.current_activity().client.start(echo, 2)).result()

    @aion.workflow
    async def both(ctx):
        return await ctx.gather(ctx.run(on_thread), ctx.run(on_loop))

    assert open_engine(both, echo).start(both).result() == (1, 2)


def test_the_lifespan_surrounds_attempts_on_their_own_loop(open_engine):
    stages = []

    @contextlib.asynccontextmanager
    async def lifespan():
        yield asyncio.get_running_loop()
        stages.append("left")

    @aion.activity
    async def use():
        stages.append(aion.current_activity().deps is asyncio.get_running_loop())
        try:
            await asyncio.Event().wait()
        finally:
            stages.append("cancelled")

    engine = open_engine(running(use), lifespan=lifespan)
    engine.start("single")
    wait_for(lambda: stages)
    engine.close()
    assert stages == [True, "cancelled", "left"]


@contextlib.asynccontextmanager
async def unreachable():
    raise ConnectionError("no database")
    yield


async def undecorated():
    yield


async def never_yields():
    return 1


@pytest.mark.parametrize(
    ("lifespan", "error"),
    [
        (unreachable, ConnectionError),
        (undecorated, aion.InvalidValue),
        (never_yields, aion.InvalidValue),
    ],
)
def test_a_lifespan_that_cannot_be_entered_leaves_the_store_free(open_engine, lifespan, error):
    with pytest.raises(error):
        open_engine(echo, lifespan=lifespan)
    assert open_engine(echo).start(echo, 1).result() == 1
