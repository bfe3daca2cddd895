"""DBOS's side of the queued workload. A partition of its queue stands for a group."""

from __future__ import annotations

import asyncio
from typing import Any

from dbos import DBOS, SetEnqueueOptions, SetWorkflowID

from aion_actors.bench.job import Figures, Job
from benchmarks.sides import dbos_durable
from benchmarks.sides.queued import CONCURRENCY, GROUP_CONCURRENCY, run_queued

QUEUE_POLL_SECONDS = 0.01


async def queued(job: Job) -> Figures:
    async with dbos_durable.Driver(job) as driver:
        queue = await DBOS.register_queue_async(
            "bench",
            global_concurrency=CONCURRENCY,
            partition_concurrency=GROUP_CONCURRENCY,
            polling_interval_sec=QUEUE_POLL_SECONDS,
        )

        def enqueue(id: str, number: int, group: str) -> Any:
            with SetWorkflowID(id), SetEnqueueOptions(queue_partition_key=group):
                return queue.enqueue(dbos_durable.def_steps, number, 3)

        async def on_a_thread(*args: Any) -> Any:
            return await asyncio.to_thread(enqueue, *args)

        await run_queued(driver, on_a_thread, min(CONCURRENCY, job.size), "warm")
        return await run_queued(driver, on_a_thread, job.size, "run")
