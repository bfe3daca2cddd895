"""An undo waits for the attempts that it may undo."""

import asyncio
import contextlib
import threading

import pytest

import aion_actors as aion
from aion_actors import events
from aion_actors.testing import VirtualEngine, crash_test
from tests.engine.executors.stopping import held_by
from tests.engine.helpers import Gate, double, hibernate, lands_but_fails
from tests.support import wait_for, wait_for_event


class Agency:
    """The first call of `book` waits at the gate."""

    def __init__(self, gate):
        self.done = done = []

        @aion.activity
        def book():
            if not gate.arrivals:
                gate.wait()
            done.append("book")

        @aion.activity
        def unbook():
            done.append("unbook")

        @aion.activity
        def refuse():
            gate.reached()
            raise aion.Failure("no")

        async def timed_out_scope(ctx):
            async with ctx.timeout(10):
                await ctx.run(book)

        async def retried(ctx):
            await ctx.run(book.options(timeout=10, retry=aion.Retry(2, initial=0)))
            await ctx.run(refuse)

        async def never_awaited(ctx):
            ctx.run(book)
            await ctx.run(refuse)

        async def twice(ctx):
            await ctx.run(book)
            await ctx.run(book)

        async def in_a_task(ctx):
            ctx.task(twice(ctx))
            raise aion.Failure("before the task has begun")

        async def in_an_inner_saga(ctx):
            async with ctx.saga():
                ctx.run(book)
            await ctx.run(refuse)

        blocks = {
            "cancel": lambda ctx: ctx.run(book),
            "ctx.timeout": timed_out_scope,
            "timeout": lambda ctx: ctx.run(book.options(timeout=10)),
            "heartbeat": lambda ctx: ctx.run(book.options(heartbeat=10)),
            "retried": retried,
            "gather": lambda ctx: ctx.gather(ctx.run(book), ctx.run(refuse)),
            "never awaited": never_awaited,
            "task": in_a_task,
            "inner saga": in_an_inner_saga,
        }

        @aion.workflow
        async def trip(ctx, how):
            with contextlib.suppress(aion.Failure, aion.Cancelled, TimeoutError):
                async with ctx.saga() as saga:
                    saga.undo(unbook)
                    await blocks[how](ctx)

        self.trip, self.book, self.unbook, self._gate = trip, book, unbook, gate

    def start_and_hold(self, engine, how, clock=None):
        run = engine.start(self.trip, how, id="trip")
        self._gate.reached()
        if how == "cancel":
            run.cancel()
        elif how in ("ctx.timeout", "timeout", "heartbeat", "retried"):
            clock.advance(10)
        wait_for(lambda: held_by(run) == ["book"])
        return run


@pytest.fixture
def agency(gate):
    return Agency(gate)


@pytest.mark.parametrize(
    ("how", "bookings"),
    [
        ("cancel", 1),
        ("ctx.timeout", 1),
        ("timeout", 1),
        ("heartbeat", 1),
        ("retried", 2),
        ("gather", 1),
        ("never awaited", 1),
        ("task", 2),
        ("inner saga", 1),
    ],
)
def test_the_undo_comes_last_however_the_block_is_left(
    open_engine, agency, gate, clock, how, bookings
):
    run = agency.start_and_hold(open_engine(agency.trip, clock=clock), how, clock)
    (undo,) = (each for each in run.describe().waiting_for if each.held_by)
    assert (undo.kind, undo.name) == ("activity", "unbook")
    gate.open()
    run.result()
    assert agency.done == ["book"] * bookings + ["unbook"]


@pytest.mark.parametrize("how", ["cancel", "never awaited"])
def test_the_wait_outlasts_hibernation_and_a_pause(open_engine, agency, gate, clock, how):
    run = agency.start_and_hold(open_engine(agency.trip, clock=clock, hibernate_after=1), how)
    run.pause()
    run.resume()
    assert held_by(run) == ["book"]
    hibernate(run, clock)
    gate.open()
    run.result()
    assert agency.done == ["book", "unbook"]


def test_closing_waits_for_the_body_and_the_next_engine_undoes_it(
    open_engine, agency, gate, threads
):
    engine = open_engine(agency.trip, shutdown_grace=60)
    agency.start_and_hold(engine, "cancel")
    closed = threads.submit(lambda: (engine.close(), list(agency.done))[1])
    wait_for(lambda: engine._node.workers.drained)
    gate.open()
    assert closed.result() == ["book"]
    open_engine(agency.trip).get("trip").result()
    assert agency.done == ["book", "unbook"]


def test_a_body_that_outlasts_the_grace_is_named(open_engine, agency, caplog):
    with open_engine(agency.trip) as engine:
        agency.start_and_hold(engine, "cancel")
    assert "'book' of workflow 'trip' has not stopped" in caplog.text
    assert agency.done == []


def test_after_a_restart_an_open_step_runs_again_before_its_undo(open_engine, agency):
    agency.start_and_hold(open_engine(agency.trip), "never awaited")
    open_engine(agency.trip).get("trip").result()
    assert agency.done == ["book", "unbook"]


def test_the_wait_holds_when_the_cancel_is_in_a_commit_that_seems_to_fail(
    open_watched, agency, gate
):
    engine, store = open_watched(agency.trip)
    run = engine.start(agency.trip, "cancel")
    gate.reached()
    lands_but_fails(store, events.ActivityCancelled)
    with contextlib.suppress(aion.StoreError):
        run.cancel()
    wait_for_event(run, events.ActivityStarted, 3)
    wait_for(lambda: held_by(run) == ["book"])
    gate.open()
    run.result()
    assert agency.done == ["book", "unbook"]


def test_an_undo_waits_for_the_retries_of_a_step_that_nobody_awaits(open_engine, agency, clock):
    @aion.activity(retry=aion.Retry(2, initial=10, jitter=False))
    def flaky():
        if aion.current_activity().attempt == 1:
            raise ConnectionError
        agency.done.append("book")

    @aion.workflow
    async def trip(ctx):
        with contextlib.suppress(aion.Failure):
            async with ctx.saga() as saga:
                saga.undo(agency.unbook)
                ctx.run(flaky)
                raise aion.Failure

    run = open_engine(trip, clock=clock).start(trip)
    wait_for_event(run, events.ActivityAttemptFailed)
    assert held_by(run) == ["flaky"]
    clock.advance(10)
    run.result()
    assert agency.done == ["book", "unbook"]


def test_an_undo_waits_for_no_activity_outside_its_block_or_its_run(open_engine, agency):
    other = Gate()
    watch = aion.activity(lambda: other.wait(), name="watch")

    async def watching(ctx):
        await ctx.run(watch)

    @aion.workflow
    async def watched(ctx):
        ctx.run(watch)
        ctx.task(watching(ctx))
        with contextlib.suppress(aion.Failure):
            async with ctx.saga() as saga:
                saga.undo(agency.unbook)
                await ctx.run(double, 1)
                raise aion.Failure

    engine = open_engine(watched, agency.trip)
    agency.start_and_hold(engine, "cancel")
    engine.start(watched).result()
    assert agency.done == ["unbook"]
    other.open()


def test_an_undo_that_hangs_is_retried_and_skips_no_other(open_engine, agency, gate, clock):
    @aion.workflow
    async def trip(ctx):
        with contextlib.suppress(aion.Failure):
            async with ctx.saga() as saga:
                saga.undo(agency.unbook)
                saga.undo(agency.book.options(timeout=10, retry=aion.Retry(2, initial=0)))
                raise aion.Failure

    run = open_engine(trip, clock=clock).start(trip)
    gate.reached()
    clock.advance(10)
    run.result()
    assert agency.done == ["book", "unbook"]


def test_attempts_that_are_cancelled_before_they_begin_hold_nothing_up(open_engine, agency):
    @aion.activity(concurrency=5)
    async def nap(number):
        await asyncio.Event().wait()

    @aion.workflow
    async def trip(ctx):
        for _ in range(30):
            with contextlib.suppress(TimeoutError):
                async with ctx.saga() as saga, ctx.timeout(0):
                    saga.undo(agency.unbook)
                    await ctx.map(nap, range(10))

    open_engine(trip).start(trip).result()
    assert agency.done == ["unbook"] * 30


def test_the_virtual_clock_stands_still_while_an_undo_waits(agency, gate):
    with VirtualEngine([agency.trip]) as engine:
        began = engine.now
        run = engine.start(agency.trip, "gather", run_timeout="1h")
        opener = threading.Thread(
            target=lambda: (wait_for_event(run, events.ActivityCancelled), gate.open())
        )
        opener.start()
        run.result()
        opener.join()
        assert (agency.done, engine.now) == (["book", "unbook"], began)


def test_the_undo_comes_last_after_a_crash_at_any_commit():
    booked = set()

    @aion.activity(retry=aion.Retry(2, initial=10))
    def book():
        booked.add("room")
        if aion.current_activity().attempt == 1:
            raise ConnectionError

    @aion.activity
    def unbook():
        booked.discard("room")

    @aion.workflow
    async def trip(ctx):
        with contextlib.suppress(aion.Failure):
            async with ctx.saga() as saga:
                saga.undo(unbook)
                ctx.run(book)
                raise aion.Failure
        await ctx.sleep("1h")
        return await ctx.run(aion.activity(lambda: sorted(booked), name="look"))

    report = crash_test(trip, setup=booked.clear)
    assert (report.ok, report.result) == (True, [])
