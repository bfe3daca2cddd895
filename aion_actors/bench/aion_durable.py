"""Our side of the durable workloads."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Self

import aion_actors as aion
from aion_actors import Engine  # Loaded now, since no workload times imports.
from aion_actors.bench.job import Job, arrivals


@aion.activity
def on_a_thread(number: int) -> int:
    return number + 1


@aion.activity
async def on_the_loop(number: int) -> int:
    return number + 1


@aion.workflow
async def def_steps(ctx: aion.Context, number: int, count: int) -> int:
    for _ in range(count):
        number = await ctx.run(on_a_thread, number)
    return number


@aion.workflow
async def async_steps(ctx: aion.Context, number: int, count: int) -> int:
    for _ in range(count):
        number = await ctx.run(on_the_loop, number)
    return number


@aion.workflow
async def listener(ctx: aion.Context, number: int, count: int = 1) -> int:
    arrivals.mark(number)
    for _ in range(count):
        number += await ctx.receive("add")
    return number


@aion.workflow
async def child(ctx: aion.Context, number: int) -> int:
    return number + 1


@aion.workflow
async def parent(ctx: aion.Context, count: int) -> int:
    children = [ctx.spawn(child, number) for number in range(count)]
    return sum([await each for each in children])


WORKFLOWS = [def_steps, async_steps, listener, child, parent]


class Driver:
    def __init__(self, job: Job, store: Any = None) -> None:
        self._store = store or job.address or Path(job.folder, "bench.aion")
        steps = def_steps if job.activity == "def" else async_steps
        self._workflows = {"steps": steps, "listener": listener, "parent": parent}

    async def __aenter__(self) -> Self:
        self.engine = Engine(self._store, WORKFLOWS)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.engine.__aexit__(*exception)

    async def start(self, workflow: str, id: str, *args: int) -> aion.AsyncRun[int]:
        return await self.engine.aio.start(self._workflows[workflow], *args, id=id)

    async def find(self, id: str) -> aion.AsyncRun[int]:
        return await self.engine.aio.get(id)

    async def signal(self, run: aion.AsyncRun[int], payload: int) -> None:
        await run.signal("add", payload)

    async def result(self, run: aion.AsyncRun[int]) -> int:
        return await run.result()
