"""Temporal's side of the durable workloads, with normal or local activities."""

from __future__ import annotations

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any, Self

from temporalio import activity, workflow
from temporalio.client import Client, WorkflowHandle
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from aion_actors.bench.job import IN_FLIGHT, Job, arrivals

QUEUE = "bench"


@activity.defn
def on_a_thread(number: int) -> int:
    return number + 1


@activity.defn
async def on_the_loop(number: int) -> int:
    return number + 1


@workflow.defn(name="steps")
class Steps:
    @workflow.run
    async def run(self, number: int, count: int, name: str, local: bool) -> int:
        execute = workflow.execute_local_activity if local else workflow.execute_activity
        for _ in range(count):
            number = await execute(name, number, start_to_close_timeout=timedelta(minutes=1))
        return number


@workflow.defn(name="listener")
class Listener:
    def __init__(self) -> None:
        self._payloads: list[int] = []

    @workflow.signal
    def add(self, payload: int) -> None:
        self._payloads.append(payload)

    @workflow.run
    async def run(self, number: int, count: int) -> int:
        arrivals.mark(number)
        await workflow.wait_condition(lambda: len(self._payloads) >= count)
        return number + sum(self._payloads)


@workflow.defn(name="child")
class Child:
    @workflow.run
    async def run(self, number: int) -> int:
        return number + 1


@workflow.defn(name="parent")
class Parent:
    @workflow.run
    async def run(self, count: int) -> int:
        children = (workflow.execute_child_workflow(Child.run, each) for each in range(count))
        return sum(await asyncio.gather(*children))


class Driver:
    def __init__(self, job: Job) -> None:
        self._job = job
        name = "on_a_thread" if job.activity == "def" else "on_the_loop"
        self._more_args = {"steps": [name, job.side == "temporal-local"]}

    async def __aenter__(self) -> Self:
        self._client = await Client.connect(self._job.address)
        worker = Worker(
            self._client,
            task_queue=QUEUE,
            workflows=[Steps, Listener, Child, Parent],
            activities=[on_a_thread, on_the_loop],
            activity_executor=ThreadPoolExecutor(2 * IN_FLIGHT),
            workflow_runner=UnsandboxedWorkflowRunner(),
            # After a kill, each run's task first waits this long for the worker that is gone.
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
        )
        self._working = asyncio.create_task(worker.run())
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._working.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self._working

    async def start(self, workflow: str, id: str, *args: int) -> WorkflowHandle[Any, int]:
        return await self._client.start_workflow(
            workflow,
            args=[*args, *self._more_args.get(workflow, ())],
            id=id,
            task_queue=QUEUE,
            request_eager_start=True,
        )

    async def find(self, id: str) -> WorkflowHandle[Any, int]:
        return self._client.get_workflow_handle(id)

    async def signal(self, run: WorkflowHandle[Any, int], payload: int) -> None:
        await run.signal("add", payload)

    async def result(self, run: WorkflowHandle[Any, int]) -> int:
        return await run.result()
