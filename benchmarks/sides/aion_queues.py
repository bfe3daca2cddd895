"""Workflows that go through a queue, and what a very long line costs."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import statistics
import threading
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import aion_actors as aion
from aion_actors.bench import aion_durable as side, durable
from aion_actors.bench.job import Figures, Job, Stopwatch, check, in_flight, memory_kib
from benchmarks.sides.queued import CONCURRENCY, GROUP_CONCURRENCY, run_queued

LIMITS = {"concurrency": CONCURRENCY, "group_concurrency": GROUP_CONCURRENCY}
# They are never reached, so they cost only their bookkeeping.
RATES = {"rate": "1000000/1s", "group_rate": "100000/1s"}
QUEUES = [aion.Queue("limits", **LIMITS), aion.Queue("rates", **LIMITS, **RATES)]
ROUNDS = 5

LINE = aion.Queue("line", concurrency=1)
RUNS_IN_A_GROUP = 10
SHORT_LINE = 1000
DISPATCH_ROUNDS = 15
DISPATCHES_IN_A_ROUND = 200
_begun = threading.Semaphore(0)


class _Side(side.Driver):
    async def __aenter__(self) -> Any:
        self.engine = aion.Engine(self._store, side.WORKFLOWS, queues=QUEUES)
        return self

    async def through(self, queue: str, count: int, prefix: str) -> Figures:
        def enqueue(id: str, number: int, group: str) -> Any:
            return self.engine.aio.start(side.def_steps, number, 3, id=id, queue=queue, group=group)

        figures = await run_queued(self, enqueue, count, prefix)
        info = await self.engine.aio.queues.get(queue)
        check((info.depth, info.running), (0, 0))
        return figures


async def queued(job: Job) -> Figures:
    async with _Side(job) as driver:
        await driver.through("limits", min(CONCURRENCY, job.size), "warm")
        return await driver.through("limits", job.size, "run")


async def queued_share(job: Job) -> Figures:
    """The three take turns, and each figure is the median of those rounds."""
    count, rounds = max(job.size // ROUNDS, 1), []
    async with _Side(job) as driver:
        await driver.through("rates", min(CONCURRENCY, count), "warm")
        for number in range(ROUNDS):
            plain = (await durable.run_workflows(driver, count, f"plain{number}"))["rate"]
            rates = [await driver.through(e.name, count, f"{e.name}{number}") for e in QUEUES]
            rounds.append((plain, *(each["rate"] / plain for each in rates)))
    medians = map(statistics.median, zip(*rounds, strict=True))
    return dict(zip(("plain", "share", "with_rates"), medians, strict=True))


@aion.workflow
async def holder(ctx: aion.Context, _: int) -> None:
    """Keeps its place, so that a higher limit admits an exact number of others."""
    _begun.release()
    await ctx.receive("never")


async def _await_turns(count: int) -> None:
    await asyncio.to_thread(lambda: [_begun.acquire() for _ in range(count)])


class _Line:
    def __init__(self, engine: aion.Engine) -> None:
        self._aio, self._groups = engine.aio, itertools.count()

    async def add(self, count: int) -> None:
        async def add_group(first: int) -> None:
            inputs = range(first, min(first + RUNS_IN_A_GROUP, count))
            group = f"group-{next(self._groups)}"
            await self._aio.start_many(holder, inputs, queue=LINE, group=group)

        await in_flight(add_group, range(0, count, RUNS_IN_A_GROUP))

    async def dispatch(self, count: int) -> float:
        """Return the µs for each run, from raising the limit until all have taken a turn."""
        before = await self._aio.queues.get(LINE)
        watch = Stopwatch()
        await self._aio.queues.update(LINE, concurrency=before.running + count)
        await _await_turns(count)
        seconds = watch.seconds()
        after = await self._aio.queues.get(LINE)
        check((after.depth, after.running), (before.depth - count, before.running + count))
        await self.add(count)
        return seconds / count * 1e6


@contextlib.asynccontextmanager
async def _line(store: Path, count: int = 0) -> AsyncIterator[_Line]:
    """Given a count, it is a new line of so many, behind one run that has the place."""
    async with aion.Engine(store, [holder], queues=[LINE]) as engine:
        line = _Line(engine)
        if count:
            await line.add(count + 1)
            await _await_turns(1)
            check((await engine.aio.queues.get(LINE)).depth, count)
        yield line


async def long_line(job: Job) -> Figures:
    """Memory is the whole process's, in the engine that queued every run."""
    watch = Stopwatch()
    async with _line(Path(job.shared, "line.aion"), job.size):
        return watch.rate(job.size) | {"mib": memory_kib() / 1024}


async def dispatch(job: Job) -> Figures:
    """The two lines take turns, and each is brought back to its length after every round."""
    count, watch = min(DISPATCHES_IN_A_ROUND, job.size), Stopwatch()
    async with _line(Path(job.shared, "line.aion")) as long:
        await long.dispatch(1)
        figures = {"open": watch.seconds(), "mib": memory_kib() / 1024}
        async with _line(Path(job.folder, "short.aion"), SHORT_LINE) as short:
            pairs = [
                (await short.dispatch(count), await long.dispatch(count))
                for _ in range(DISPATCH_ROUNDS)
            ]
    small, large = map(statistics.median, zip(*pairs, strict=True))
    ratio = statistics.median(long / short for short, long in pairs)
    return figures | {"small": small, "large": large, "ratio": ratio}
