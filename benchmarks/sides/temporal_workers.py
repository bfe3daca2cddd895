"""Temporal's side of the workload for workers."""

from __future__ import annotations

import asyncio
import sys
import uuid
from datetime import timedelta

from temporalio import workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from aion_actors.bench.job import Figures, Job
from benchmarks.sides import working
from benchmarks.sides.temporal_durable import on_the_loop

WORKFLOW_QUEUE = "workflows"


@workflow.defn
class FanOut:
    @workflow.run
    async def run(self, numbers: list[int]) -> list[int]:
        options = {"task_queue": working.QUEUE, "start_to_close_timeout": timedelta(minutes=1)}
        steps = (workflow.execute_activity(on_the_loop, number, **options) for number in numbers)
        return await asyncio.gather(*steps)


async def through_workers(job: Job) -> Figures:
    client = await Client.connect(job.address)

    async def call(numbers: list[int]) -> list[int]:
        return await client.execute_workflow(
            FanOut.run,
            numbers,
            id=str(uuid.uuid4()),
            task_queue=WORKFLOW_QUEUE,
            request_eager_start=True,
        )

    runner = UnsandboxedWorkflowRunner()
    async with Worker(
        client, task_queue=WORKFLOW_QUEUE, workflows=[FanOut], workflow_runner=runner
    ):
        with working.workers(job, job.address):
            return await working.measure(job, call)


async def _work(address: str) -> None:
    client = await Client.connect(address)
    async with Worker(client, task_queue=working.QUEUE, activities=[on_the_loop]):
        working.say_ready()
        await asyncio.Future()


if __name__ == "__main__":
    asyncio.run(_work(sys.argv[1]))
