"""Our side of the workload for workers."""

from __future__ import annotations

import signal
import sys
from pathlib import Path

import aion_actors as aion
from aion_actors.bench.job import Figures, Job
from benchmarks.sides import working

CONCURRENCY = 100


@aion.activity(queue=working.QUEUE)
def add_one(number: int) -> int:
    return number + 1


@aion.workflow
async def fan_out(ctx: aion.Context, numbers: list[int]) -> list[int]:
    return list(await ctx.gather(*(ctx.run(add_one, number) for number in numbers)))


async def through_workers(job: Job) -> Figures:
    store = str(Path(job.folder, "bench.aion"))
    queue = aion.Queue(working.QUEUE, workers=True)
    async with aion.Engine(store, [fan_out], queues=[queue]) as engine:

        async def call(numbers: list[int]) -> list[int]:
            run = await engine.aio.start(fan_out, numbers)
            return await run.result()

        with working.workers(job, store):
            return await working.measure(job, call)


if __name__ == "__main__":
    with aion.Worker(sys.argv[1], [add_one], concurrency=CONCURRENCY):
        working.say_ready()
        signal.pause()
