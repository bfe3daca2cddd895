"""Restate's side of the durable workloads. It runs in the network namespace of its server."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Awaitable
from typing import Any, Self

import aiohttp
import restate
import uvicorn
import uvloop

from aion_actors.bench.job import Job, arrivals
from benchmarks.servers import LOOPBACK

# Restate's usual ports, which nothing else can have taken in a new namespace.
INGRESS, ADMIN, SERVICE_PORT = f"http://{LOOPBACK}:8080", f"http://{LOOPBACK}:9070", 9080
# Without a type, the SDK reads an activity's signature at every step.
AN_INT = restate.RunOptions(type_hint=int)

new_event_loop = uvloop.new_event_loop

WORKFLOWS = [restate.Workflow(name) for name in ("steps", "listener", "child", "parent")]
steps, listener, child, parent = WORKFLOWS


def on_a_thread(number: int) -> int:
    return number + 1


async def on_the_loop(number: int) -> int:
    return number + 1


@steps.main("run")
async def run_steps(ctx: restate.WorkflowContext, args: list) -> int:
    number, count, kind = args
    activity = on_a_thread if kind == "def" else on_the_loop
    for _ in range(count):
        number = await ctx.run_typed("add", activity, AN_INT, number)
    return number


@listener.main("run")
async def run_listener(ctx: restate.WorkflowContext, args: list) -> int:
    number, count = args
    arrivals.mark(number)
    # A promise is resolved only once, so each payload has its own.
    for promise in [ctx.promise(f"add-{each}").value() for each in range(1, count + 1)]:
        number += await promise
    return number


@listener.handler()
async def add(ctx: restate.WorkflowSharedContext, payload: int) -> None:
    await ctx.promise(f"add-{payload}").resolve(payload)


@child.main("run")
async def run_child(ctx: restate.WorkflowContext, number: int) -> int:
    return number + 1


@parent.main("run")
async def run_parent(ctx: restate.WorkflowContext, args: list) -> int:
    (count,) = args
    children = [ctx.workflow_call(run_child, f"{ctx.key()}-{each}", each) for each in range(count)]
    return sum([await each for each in children])


class Driver:
    """A run is a listener's id, or else the one request that starts the run and has its result."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._more_args = {"steps": [job.activity]}

    async def __aenter__(self) -> Self:
        # As `restate.serve` sets it up, but with no line logged for each request.
        options = {"http": "zttp", "http2": True, "lifespan": "off", "log_level": "warning"}
        server = uvicorn.Server(uvicorn.Config(restate.app(WORKFLOWS), **options))
        listening = socket.create_server((LOOPBACK, SERVICE_PORT))
        self._serving = asyncio.create_task(server.serve([listening]))
        self._http = aiohttp.ClientSession()
        # After a kill, the server still knows the service.
        if self._job.function != "answer_parked":
            service = {"uri": f"http://{LOOPBACK}:{SERVICE_PORT}"}
            await self._request("POST", f"{ADMIN}/deployments", service)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._http.close()

    async def _request(self, method: str, url: str, body: object = None) -> Any:
        async with self._http.request(method, url, json=body) as response:
            if not response.ok:
                raise RuntimeError(f"{url} answered {response.status}: {await response.text()}")
            return await response.json()

    async def start(self, workflow: str, id: str, *args: int) -> str | Awaitable[int]:
        url, body = f"{INGRESS}/{workflow}/{id}/run", [*args, *self._more_args.get(workflow, ())]
        if workflow != "listener":
            return asyncio.create_task(self._request("POST", url, body))
        await self._request("POST", f"{url}/send", body)
        return id

    async def find(self, id: str) -> str:
        return id

    async def signal(self, run: str, payload: int) -> None:
        await self._request("POST", f"{INGRESS}/listener/{run}/add/send", payload)

    async def result(self, run: str | Awaitable[int]) -> int:
        if isinstance(run, str):
            return await self._request("GET", f"{INGRESS}/restate/workflow/listener/{run}/attach")
        return await run
