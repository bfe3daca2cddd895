"""What asyncio costs in a workflow.

The halves of a ratio take turns in one process, in short rounds, as a machine's speed drifts.
"""

from __future__ import annotations

import asyncio
import statistics
import time
from pathlib import Path

import aion_actors as aion
from aion_actors.bench.job import IN_FLIGHT, Figures, Job, Stopwatch, check, in_flight

WIDTH = 200
ROUNDS = 15


@aion.activity
async def same(number: int) -> int:
    return number


async def _in_a_coroutine(ctx: aion.Context, number: int) -> int:
    return await ctx.run(same, number)


def _members(ctx: aion.Context, kind: str) -> list:
    if kind == "handles":
        return [ctx.run(same, number) for number in range(WIDTH)]
    return [_in_a_coroutine(ctx, number) for number in range(WIDTH)]


@aion.workflow
async def by_ctx(ctx: aion.Context, kind: str, times: int) -> list[int]:
    return [sum(await ctx.gather(*_members(ctx, kind))) for _ in range(times)]


@aion.workflow
async def by_asyncio(ctx: aion.Context, kind: str, times: int) -> list[int]:
    return [sum(await asyncio.gather(*_members(ctx, kind))) for _ in range(times)]


@aion.workflow
async def as_completed(ctx: aion.Context, count: int) -> int:
    semaphore = asyncio.Semaphore(IN_FLIGHT)

    async def limited(number: int) -> int:
        async with semaphore:
            return await ctx.run(same, number)

    return sum([await each for each in asyncio.as_completed(list(map(limited, range(count))))])


@aion.workflow
async def with_no_loop(ctx: aion.Context, number: int) -> int:
    """Naming `time` has its calls watched, as they are in any code that the scan is unsure of."""
    for _ in range(3):
        number = await ctx.run(same, number)
    return number if number >= 0 else time.time_ns()


@aion.workflow
async def with_unused_loop(ctx: aion.Context, number: int) -> int:
    """With `getattr`, it could reach asyncio."""
    for _ in range(3):
        number = await ctx.run(same, number)
    return number if number >= 0 else getattr(ctx, str(number))


def _engine(job: Job) -> aion.Engine:
    workflows = [by_ctx, by_asyncio, as_completed, with_no_loop, with_unused_loop]
    return aion.Engine(Path(job.folder, "bench.aion"), workflows)


async def unused_loop(job: Job) -> Figures:
    async def seconds(workflow: object) -> float:
        async def one(number: int) -> None:
            check(await (await engine.aio.start(workflow, number)).result(), number)

        watch = Stopwatch()
        await in_flight(one, range(min(job.size, WIDTH)))
        return watch.seconds()

    async with _engine(job) as engine:
        rounds = range(max(1, job.size // WIDTH))
        ratios = [await seconds(with_unused_loop) / await seconds(with_no_loop) for _ in rounds]
    return {"ratio": statistics.median(ratios)}


def gather_cost(job: Job) -> Figures:
    times, figures = max(1, job.size // (ROUNDS * WIDTH)), {}

    def microseconds(workflow: object, kind: str) -> float:
        watch = Stopwatch()
        check(engine.start(workflow, kind, times).result(), [sum(range(WIDTH))] * times)
        return watch.seconds() / (times * WIDTH) * 1e6

    with _engine(job) as engine:
        for kind in ("handles", "coroutines"):
            rounds = range(min(ROUNDS, max(1, job.size // WIDTH)))
            pairs = [(microseconds(by_ctx, kind), microseconds(by_asyncio, kind)) for _ in rounds]
            figures[f"{kind}_ctx"] = statistics.median(ours for ours, _ in pairs)
            figures[kind] = statistics.median(theirs / ours for ours, theirs in pairs)
    return figures


def as_completed_growth(job: Job) -> Figures:
    tenth = max(1, job.size // 10)

    def microseconds(count: int) -> float:
        watch = Stopwatch()
        check(engine.start(as_completed, count).result(), sum(range(count)))
        return watch.seconds() / count * 1e6

    with _engine(job) as engine:
        costs = [microseconds(tenth * times) for times in (1, 1, 10, 1, 1)]
    large, small = costs.pop(2), statistics.median(costs)
    return {"small": small, "large": large, "ratio": large / small}
