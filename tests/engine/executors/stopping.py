"""What holds of an attempt that is no longer wanted, on every executor.

A body holds a file's lock for as long as it runs, so another can tell in any process.
"""

import asyncio
import contextlib
import fcntl
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aion_actors as aion
from aion_actors import events
from tests.engine.helpers import double, running
from tests.support import wait_for, wait_for_event


def is_free(folder):
    with (folder / "lock").open("a") as file, contextlib.suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def hold(folder):
    with (folder / "lock").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        (folder / "began").touch()
        wait_for((folder / "go").exists)


@aion.activity(name="book")
def blocking(folder: Path):
    return is_free(folder) if (folder / "began").exists() else hold(folder)


@aion.activity(name="book")
async def offloading(folder: Path):
    return await asyncio.to_thread(blocking, folder)


@aion.activity(name="book")
async def delaying(folder: Path):
    with ThreadPoolExecutor(1) as pool:
        work = asyncio.wrap_future(pool.submit(blocking, folder))
        try:
            return await asyncio.shield(work)
        finally:
            await work


@aion.activity
def unbook(folder: Path):
    (folder / "undone").write_text("after" if is_free(folder) else "too soon")


def held_by(run):
    return [name for wait in run.describe().waiting_for for name in wait.held_by]


def check_place_is_kept(open_engine, activity, folder, how, *, is_killed=False):
    """`how` is "timeout", "heartbeat" or "cancel"."""
    clock, limit = aion.ManualClock(), {} if how == "cancel" else {how: 1000}
    book = activity.options(concurrency=1, retry=aion.Retry(2, initial=0), **limit)

    @aion.workflow
    async def twice(ctx):
        with contextlib.suppress(aion.Cancelled):
            return await ctx.run(book, folder)
        return await ctx.run(book, folder)

    with open_engine(twice, running(double, 1), clock=clock) as engine:
        run = engine.start(twice)
        wait_for((folder / "began").exists)
        if how == "cancel":
            run.cancel()
        else:
            # The engine may hear that it has begun a little later than we do.
            wait_for(lambda: _has_failed(run) or _lapse(engine, clock))
        wait_for_event(run, events.ActivityStarted, 2)
        assert engine.start("single").result() == 2
        if not is_killed:
            assert run.status() == "running"
            (folder / "go").touch()
        assert run.result() is True


def _has_failed(run):
    return any(isinstance(each, events.ActivityAttemptFailed) for each in run.history())


def _lapse(engine, clock):
    clock.advance(1000)
    engine.start("single").result()


def check_undo_waits(open_engine, book, folder, *, is_killed=False):
    @aion.workflow
    async def trip(ctx):
        with contextlib.suppress(aion.Cancelled):
            async with ctx.saga() as saga:
                saga.undo(unbook, folder)
                await ctx.run(book, folder)

    with open_engine(trip) as engine:
        run = engine.start(trip)
        wait_for((folder / "began").exists)
        run.cancel()
        if not is_killed:
            wait_for(lambda: held_by(run) == ["book"])
            (folder / "go").touch()
        run.result()
        assert (folder / "undone").read_text() == "after"
