"""Each bulk verb on many runs, called from the engine's process or from another."""

from __future__ import annotations

import asyncio
import logging
import subprocess
import sys
from typing import Any

import aion_actors as aion
from aion_actors.bench import aion_durable as side
from aion_actors.bench.job import Figures, Job, Stopwatch, check, memory_kib

MEMORY_SAMPLES = 5
_failed: set[int] = set()


@aion.activity(retry=aion.Retry(attempts=1))
def send(number: int) -> None:
    if number not in _failed:
        _failed.add(number)
        raise aion.Failure("the first try fails")


@aion.workflow
async def delivery(ctx: aion.Context, number: int) -> None:
    """Fails once. After a retry it stays open, even if it is cancelled."""
    await ctx.run(send, number)
    ctx.set_attributes(stage="sent")
    await ctx.receive("seen")
    ctx.set_attributes(stage="seen")
    try:
        await ctx.receive("never")
    except aion.Cancelled:
        ctx.set_attributes(stage="cancelled")
        await ctx.receive("never")


def _engine(store: Any) -> aion.Engine:
    logging.getLogger("aion_actors").setLevel(logging.CRITICAL)
    return aion.Engine(store, [delivery])


async def _measure(aio: Any, size: int) -> Figures:
    """Each time is until the call returns. The runs' own work is over before the next begins."""
    figures: Figures = {"mib": 0}

    async def until(**filters: Any) -> None:
        while await aio.count(**filters) < size:
            await asyncio.sleep(0.2)

    async def timed(verb: str, *args: Any, **filters: Any) -> None:
        before, sampling, sampled = memory_kib(), 0.0, 0

        def sample(done: int, total: int) -> None:
            nonlocal sampling, sampled
            if done * MEMORY_SAMPLES // total > sampled:
                pause, sampled = Stopwatch(), sampled + 1
                figures["mib"] = max(figures["mib"], (memory_kib() - before) / 1024)
                sampling += pause.seconds()

        watch = Stopwatch()
        result = await getattr(aio, f"{verb}_many")(*args, on_progress=sample, **filters)
        figures[verb] = watch.seconds() - sampling
        check(result.done, size)

    await aio.start_many(delivery, range(size))
    await until(status="failed")
    await timed("retry", status="failed")
    await until(attributes={"stage": "sent"})
    await timed("signal", "seen", None, "key", status="running")
    await until(attributes={"stage": "seen"})
    await timed("cancel", status="running")
    await until(attributes={"stage": "cancelled"})
    await timed("terminate", status="running")
    await timed("delete", status="terminated")
    check(await aio.count(), 0)
    return figures


class _Side(side.Driver):
    async def in_engine(self, size: int) -> Figures:
        async with _engine(self._store) as engine:
            return await _measure(engine.aio, size)

    async def in_client(self, size: int) -> Figures:
        command = [sys.executable, "-m", __name__, str(self._store)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as engine:
            check(engine.stdout.readline(), b"ready\n")
            with aion.Client(self._store) as client:
                return await _measure(client.aio, size)


async def bulk_in_engine(job: Job) -> Figures:
    return await _Side(job).in_engine(job.size)


async def bulk_from_client(job: Job) -> Figures:
    return await _Side(job).in_client(job.size)


if __name__ == "__main__":
    with _engine(sys.argv[1]):
        print("ready", flush=True)
        sys.stdin.read()
