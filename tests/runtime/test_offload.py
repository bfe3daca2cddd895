import asyncio
import sys
import threading

import pytest

import aion_actors as aion
from tests.runtime.actors import reason_of, returns
from tests.support import PATIENCE_SECONDS


async def offloads(ctx, function, *args):
    return await ctx.offload(function, *args)


async def on_a_loop(function, *args):
    await asyncio.sleep(0)
    return function(*args)


both_workers = pytest.mark.parametrize("via", [(), (on_a_loop,)], ids=["def", "async def"])


@both_workers
def test_offloaded_work_returns_its_value_or_raises_its_error(run, via):
    assert run(offloads, *via, int, "7") == 7
    with pytest.raises(ValueError, match="seven"):
        run(offloads, *via, int, "seven")


@both_workers
def test_system_exit_in_offloaded_work_ends_only_its_process(runtime, run, via):
    assert reason_of(runtime, runtime.spawn(offloads, *via, sys.exit, 3)).code == 3
    assert run(offloads, *via, int, "7") == 7


def test_a_lambda_that_returns_a_coroutine_is_awaited(run):
    assert run(offloads, lambda: on_a_loop(int, "7")) == 7


def test_blocking_work_runs_side_by_side_and_holds_up_no_process(runtime, run):
    barrier = threading.Barrier(4, timeout=PATIENCE_SECONDS)
    pids = [runtime.spawn(offloads, barrier.wait) for _ in range(3)]
    assert run(returns, 1) == 1
    assert {barrier.wait(), *map(runtime.join, pids)} == {0, 1, 2, 3}


def test_a_kill_abandons_blocking_work_and_frees_its_place():
    began, release, ran = threading.Event(), threading.Event(), []
    with aion.Runtime(offload_threads=1) as runtime:
        stuck = runtime.spawn(offloads, lambda: began.set() or release.wait(PATIENCE_SECONDS))
        assert began.wait(PATIENCE_SECONDS)
        queued = runtime.spawn(offloads, ran.append, "queued")
        runtime.join(runtime.spawn(returns))
        runtime.exit(queued, "kill")
        runtime.exit(stuck, "kill")
        runtime.join(runtime.spawn(offloads, ran.append, "next"), 10)
    release.set()
    assert ran == ["next"]


def test_a_kill_cancels_async_work(runtime):
    began, cancelled = threading.Event(), threading.Event()

    async def forever():
        began.set()
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            cancelled.set()
            raise

    pid = runtime.spawn(offloads, forever)
    assert began.wait(PATIENCE_SECONDS)
    runtime.exit(pid, "kill")
    assert cancelled.wait(PATIENCE_SECONDS)
