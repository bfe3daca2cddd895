"""Heartbeats, and cancellation as a running activity sees it."""

import asyncio
import queue
import threading

import pytest

import aion_actors as aion
from aion_actors import events
from aion_actors.history import rows
from tests.engine.helpers import Declined, failure_of, running
from tests.support import PATIENCE_SECONDS, events_of, wait_for, wait_for_event


class Puppet:
    """An activity that hands the test its context, and ends as the test says."""

    def __init__(self, **options):
        self._attempts = queue.SimpleQueue()
        self._endings = []
        self.activity = aion.activity(self._body, name="puppet", **options)
        self.workflow = running(self.activity)

    def _body(self):
        ending = queue.SimpleQueue()
        self._endings.append(ending)
        self._attempts.put(aion.current_activity())
        if isinstance(outcome := ending.get(timeout=PATIENCE_SECONDS), Exception):
            raise outcome
        return outcome

    def next_attempt(self):
        return self._attempts.get(timeout=PATIENCE_SECONDS)

    def end(self, outcome):
        for ending in self._endings:
            ending.put(outcome)


@pytest.fixture
def puppet():
    made = []
    yield lambda **options: made.append(Puppet(**options)) or made[-1]
    for each in made:
        each.end(None)


def stored_details(run):
    return [wait.last_heartbeat for wait in run.describe().waiting_for if wait.kind == "activity"]


def heartbeat_rows(store):
    return [key for key in store.keys(rows.OWNED) if key[17:18] == rows.HEARTBEAT]


def test_an_attempt_lives_while_it_beats_and_times_out_when_it_stops(open_engine, clock, puppet):
    job = puppet(heartbeat=10)
    run = open_engine(job.workflow, clock=clock).start("single")
    this = job.next_attempt()
    for step in range(5):
        clock.advance(9)
        this.heartbeat(step)
        wait_for(lambda step=step: stored_details(run) == [step])
    assert not this.cancelled
    clock.advance(10)
    failure = failure_of(run)
    assert (failure.type, this.cancelled) == ("TimeoutError", True)
    assert "no heartbeat for 10 s" in failure.message


@pytest.mark.parametrize("ending", ["error", "silence"])
@pytest.mark.parametrize("pause", ["none", "hibernation", "restart"])
def test_details_reach_the_next_attempt(open_engine, clock, puppet, ending, pause):
    job = puppet(heartbeat=10, retry=aion.Retry(2, initial=5, jitter=False))
    options = {"clock": clock, "hibernate_after": 0 if pause == "hibernation" else 60}
    run = open_engine(job.workflow, **options).start("single", id="one")
    first = job.next_attempt()
    assert first.last_heartbeat is None
    first.heartbeat({"line": 7})
    first.heartbeat()
    job.end(OSError()) if ending == "error" else clock.advance(10)
    wait_for_event(run, events.ActivityAttemptFailed)
    if ending == "silence":
        first.heartbeat("from an attempt that has been given up")
    if pause == "restart":
        open_engine(job.workflow, **options)
    clock.advance(5)
    second = job.next_attempt()
    assert (second.attempt, second.last_heartbeat) == (2, {"line": 7})


def test_the_last_of_many_details_survives_a_stop(open_watched, puppet):
    job = puppet()
    engine, _ = open_watched(job.workflow)
    engine.start("single")
    this = job.next_attempt()
    for line in range(1000):
        this.heartbeat(line)
    open_watched(job.workflow)
    again = job.next_attempt()
    assert (again.attempt, again.last_heartbeat) == (1, 999)


def test_details_in_a_failed_commit_are_stored_when_the_store_is_back(open_watched, puppet):
    job = puppet()
    engine, store = open_watched(job.workflow)
    run = engine.start("single")
    this = job.next_attempt()
    with store.broken():
        this.heartbeat("halfway")
        wait_for(lambda: store.failures)
    wait_for(lambda: stored_details(run) == ["halfway"])
    job.end("done")
    assert (run.result(), heartbeat_rows(store)) == ("done", [])


def test_details_that_cannot_be_stored_are_refused_and_the_last_are_kept(open_engine, puppet):
    job = puppet()
    open_engine(job.workflow).start("single")
    this = job.next_attempt()
    this.heartbeat(0)
    with pytest.raises(aion.InvalidValue):
        this.heartbeat(object())
    assert this.last_heartbeat == 0


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(
    "how", ["result", "failure", "lost race", "continue", "cancel", "terminate"]
)
def test_no_details_outlive_their_activity(open_watched, puppet, how, restart):
    job = puppet()

    @aion.workflow
    async def host(ctx, first):
        if first:
            step = ctx.run(job.activity)
            try:
                await ctx.race(step, ctx.receive("lost race"), move_on(ctx))
            except Declined:
                ctx.log.info("declined")
        await ctx.receive("never")

    async def move_on(ctx):
        await ctx.receive("continue")
        ctx.continue_as_new(False)

    engine, store = open_watched(host)
    run = engine.start(host, True, id="one")
    this = job.next_attempt()
    this.heartbeat("halfway")
    wait_for(lambda: heartbeat_rows(store))
    if restart:
        engine, store = open_watched(host)
        run, this = engine.get("one"), job.next_attempt()
    if how in ("result", "failure"):
        job.end(Declined(1) if how == "failure" else None)
    else:
        getattr(run, how)() if how in ("cancel", "terminate") else run.signal(how)
        wait_for(lambda: this.cancelled)
    wait_for(lambda: not heartbeat_rows(store))
    this.heartbeat("too late")
    engine.start(host, False)
    assert heartbeat_rows(store) == []


@pytest.mark.parametrize("hibernate_after", [0, 60])
def test_a_cancel_reaches_a_def_and_an_async_def(open_engine, hibernate_after):
    seen = []

    @aion.activity
    def on_thread():
        seen.append("began")
        wait_for(lambda: aion.current_activity().cancelled)
        aion.current_activity().heartbeat("does not raise")
        seen.append("thread")

    @aion.activity
    async def on_loop():
        seen.append("began")
        try:
            await asyncio.Event().wait()
        finally:
            seen.append(aion.current_activity().cancelled and "loop")

    @aion.workflow
    async def both(ctx):
        await ctx.gather(ctx.run(on_thread), ctx.run(on_loop))

    engine = open_engine(both, hibernate_after=hibernate_after)
    run = engine.start(both)
    wait_for(lambda: len(seen) == 2)

    async def cancel():
        await (await engine.aio.get(run.id)).cancel()

    asyncio.run(cancel())
    wait_for(lambda: {"thread", "loop"} < set(seen) and run.status() == "cancelled")
    assert not events_of(run, events.ActivityCompleted)


def test_a_hung_def_and_async_def_time_out_together_and_leave_the_pool_free(
    open_engine, clock, gate
):
    options = {"timeout": 30, "retry": aion.Retry(3, initial=0)}
    attempts, threads = {"thread": [], "loop": []}, []

    def is_last(kind):
        this = aion.current_activity()
        attempts[kind].append(this.idempotency_key)
        return this.attempt == 3

    @aion.activity(**options)
    def on_thread():
        if is_last("thread"):
            gate.open()
            for thread in threads:
                thread.join()
            return "in time"
        threads.append(threading.current_thread())
        gate.wait()
        return "late"

    @aion.activity(**options)
    async def on_loop():
        try:
            return "in time" if is_last("loop") else await asyncio.Event().wait()
        except asyncio.CancelledError:
            return "late"

    @aion.workflow
    async def both(ctx):
        return await ctx.gather(ctx.run(on_thread), ctx.run(on_loop))

    run = open_engine(both, clock=clock, activity_threads=1).start(both)
    for count in (1, 2):
        wait_for(lambda count=count: len(threads) == len(attempts["loop"]) == count)
        clock.advance(30)
    assert run.result() == ("in time", "in time")
    assert [(len(keys), len(set(keys))) for keys in attempts.values()] == [(3, 1), (3, 1)]
