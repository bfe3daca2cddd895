import signal
import subprocess
import sys
from pathlib import Path

import pytest

import aion_actors as aion
from aion_actors import events
from tests.engine.desk import desk_fixture, ending, parked, start_engine_fixture  # noqa: F401
from tests.engine.helpers import Declined
from tests.support import wait_for, wait_for_event

ROOT = Path(__file__).parents[2]
UNDONE = ["a", "b", "undo b", "undo a"]


@pytest.fixture
def book(desk):
    """Takes two steps in a saga, then does as the signal "go" says."""

    async def book(ctx):
        async with ctx.saga() as saga:
            for name in "ab":
                saga.undo(desk.step, f"undo {await ctx.run(desk.step, name)}")
            order = await ctx.receive("go")
            if order == "fail":
                raise Declined(order)
            return {None: "booked"}[order]

    return book


@pytest.fixture
def trip(book):
    return aion.workflow(book)


def booked(engine, workflow):
    return parked(engine.start(workflow, id="a"), "signal", "go")


def test_hibernation_a_restart_and_success_undo_nothing(start_engine, desk, trip):
    booked(start_engine(trip), trip)
    run = start_engine(trip).get("a")
    run.signal("go")
    assert (run.result(), desk.calls) == ("booked", ["a", "b"])


def test_a_crash_undoes_nothing(start_engine, desk, trip):
    run = booked(start_engine(trip), trip)
    run.signal("go", "crash")
    with pytest.raises(aion.WorkflowStalled, match="KeyError"):
        run.result()
    run.terminate()
    assert desk.calls == ["a", "b"]


def test_undoing_goes_in_reverse_through_a_cancel_and_a_restart(start_engine, desk, trip):
    undoing = desk.hold("undo b")
    run = booked(start_engine(trip), trip)
    run.signal("go", "fail")
    undoing.reached()
    run.cancel()
    run = start_engine(trip).get("a")
    undoing.open()
    assert ending(run).failure.code == "fail"
    assert desk.calls == ["a", "b", "undo b", "undo b", "undo a"]


def test_undo_steps_run_once_when_a_commit_fails(open_watched, desk, trip):
    engine, store = open_watched(trip)
    undoing, run = desk.hold("undo b"), booked(engine, trip)
    run.cancel()
    undoing.reached()
    with store.broken():
        undoing.open()
        wait_for(lambda: store.failures)
    assert (ending(run).status, desk.calls) == ("cancelled", UNDONE)


@pytest.mark.parametrize(("fails_first", "raised"), [(False, TimeoutError), (True, Declined)])
def test_a_timeout_begins_undoing_and_never_cuts_it_short(
    start_engine, clock, desk, book, fails_first, raised
):
    @aion.workflow
    async def hurried(ctx):
        async with ctx.timeout(10):
            await book(ctx)

    undoing, run = desk.hold("undo b"), booked(start_engine(hurried, clock=clock), hurried)
    if fails_first:
        run.signal("go", "fail")
        undoing.reached()
    clock.advance(11)
    wait_for_event(run, events.TimerFired)
    undoing.open()
    assert (type(ending(run).failure), desk.calls) == (raised, UNDONE)


@pytest.mark.parametrize("cause", [Declined, aion.Cancelled])
def test_a_failed_undo_skips_no_other_and_is_reported(start_engine, desk, trip, cause, caplog):
    desk.failing.add("undo b")
    run = booked(start_engine(trip), trip)
    run.signal("go", "fail") if cause is Declined else run.cancel()
    failure = ending(run).failure
    assert (type(failure), type(failure.cause)) == (aion.UndoFailed, cause)
    assert ([error.code for error in failure.errors], desk.calls) == (["undo b"], UNDONE)
    assert caplog.text.count("could not undo") == 1


@pytest.mark.parametrize(("failing", "status"), [((), "cancelled"), (["undo a"], "failed")])
def test_a_cancel_reaches_a_saga_in_an_awaited_task(start_engine, desk, book, failing, status):
    @aion.workflow
    async def outer(ctx):
        await ctx.task(book(ctx))

    desk.failing.update(failing)
    run = booked(start_engine(outer), outer)
    run.cancel()
    assert (ending(run).status, desk.calls) == (status, UNDONE)


def test_a_run_does_not_end_while_a_task_is_undoing(start_engine, desk, book):
    @aion.workflow
    async def outer(ctx):
        ctx.task(book(ctx))
        return await ctx.receive("leave")

    undoing, run = desk.hold("undo b"), booked(start_engine(outer), outer)
    run.signal("go", "fail")
    undoing.reached()
    run.signal("leave", "left")
    assert run.describe().status == "running"
    undoing.open()
    assert (run.result(), desk.calls) == ("left", UNDONE)


def test_a_failed_sibling_undoes_a_saga_in_a_gather(start_engine, desk, book):
    @aion.workflow
    async def outer(ctx):
        await ctx.gather(book(ctx), ctx.run(desk.step, "other"))

    other = desk.hold("other")
    desk.failing.add("other")
    run = booked(start_engine(outer), outer)
    other.open()
    assert ending(run).failure.code == "other"
    assert desk.calls[-2:] == ["undo b", "undo a"]
    with pytest.raises(aion.RetryRefused, match="clean-up"):
        run.retry()


def test_undo_checks_and_copies_its_arguments_when_called(open_engine, desk):
    @aion.activity
    def release(seats):
        desk.calls.append(seats)

    @aion.workflow
    async def careless(ctx):
        with pytest.raises(aion.InvalidValue, match="only inside"):
            ctx.saga().undo(release, [])
        async with ctx.saga() as saga:
            for bad in [(print,), (release,), (release, object())]:
                with pytest.raises(aion.InvalidValue):
                    saga.undo(*bad)
            saga.undo(release, seats=(seats := [1]))
            seats.append(2)
            raise Declined(0)

    ending(open_engine(careless).start(careless))
    assert desk.calls == [[1]]


def python(*arguments):
    command = [sys.executable, "-W", "error", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=100)


@pytest.mark.parametrize("boundary", [1, 2, 3])
def test_undo_steps_finish_though_the_process_is_killed_in_each(tmp_path, boundary):
    for _ in range(boundary):
        killed = python("-m", "tests.engine.saga_victim", tmp_path, boundary)
        assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert python("-m", "tests.engine.saga_victim", tmp_path, boundary).stdout == "cancelled\n"
    done = [f"do{number}" for number in range(boundary)]
    undone = [f"undo{number}" for number in reversed(range(boundary)) for _ in range(2)]
    assert (tmp_path / "calls").read_text().split() == done + undone


def test_the_order_example_ships_one_order_and_undoes_two():
    done = python("examples/order_saga.py")
    assert done.stdout.splitlines() == [
        *["reserved lamp", "charged 40", "shipped lamp", "order-1 completed"],
        *["reserved piano", "released piano", "order-2 failed"],
        *["reserved desk", "charged 250", "refunded 250", "released desk", "order-3 cancelled"],
    ], done.stderr


def test_a_failed_undo_in_a_cancelled_gather_fails_the_run(desk):
    async def book(ctx):
        async with ctx.saga() as saga:
            saga.undo(desk.step, "undo")
            await ctx.receive("go")

    @aion.workflow
    async def outer(ctx):
        await ctx.gather(book(ctx), book(ctx))

    desk.failing.add("undo")
    with aion.Engine(":memory:", [outer]) as engine:
        run = parked(engine.start(outer), "signal", "go")
        run.cancel()
        assert (type(ending(run).failure), desk.calls) == (aion.UndoFailed, ["undo"] * 2)
