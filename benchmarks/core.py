"""The core figures: ``python -m benchmarks.core [--scale 0.1] [--folder DIR]``.

Each is the median of three runs, with every result checked and commits synced.
"""

from __future__ import annotations

import argparse
import asyncio
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import aion_actors as aion

IN_FLIGHT = 50


def check(condition: bool) -> None:
    if not condition:
        raise AssertionError("a benchmark gave a wrong result")


async def echo(ctx: aion.Process) -> None:
    while True:
        sender, body = await ctx.receive()
        ctx.send(sender, body)


async def pinger(ctx: aion.Process, count: int) -> float:
    other, total = ctx.spawn(echo), 0
    began = time.perf_counter()
    for number in range(count):
        ctx.send(other, (ctx.pid, number))
        total += await ctx.receive()
    check(total == sum(range(count)))
    return count / (time.perf_counter() - began)


def ping_pong(count: int) -> float:
    with aion.Runtime() as runtime:
        return float(runtime.join(runtime.spawn(pinger, count)))


async def asyncio_ping_pong(count: int) -> float:
    there: asyncio.Queue[tuple[asyncio.Queue[int], int]] = asyncio.Queue()
    back: asyncio.Queue[int] = asyncio.Queue()

    async def answer() -> None:
        while True:
            sender, body = await there.get()
            sender.put_nowait(body)

    other, total = asyncio.create_task(answer()), 0
    began = time.perf_counter()
    for number in range(count):
        there.put_nowait((back, number))
        total += await back.get()
    rate = count / (time.perf_counter() - began)
    other.cancel()
    check(total == sum(range(count)))
    return rate


@aion.activity
def on_a_thread(number: int) -> int:
    return number + 1


@aion.activity
async def on_the_loop(number: int) -> int:
    return number + 1


@aion.workflow
async def three_defs(ctx: aion.Context, number: int) -> int:
    for _ in range(3):
        number = await ctx.run(on_a_thread, number)
    return number


@aion.workflow
async def three_async_defs(ctx: aion.Context, number: int) -> int:
    for _ in range(3):
        number = await ctx.run(on_the_loop, number)
    return number


async def workflows(workflow: Any, count: int, parent: Path | None) -> float:
    numbers = iter(range(count))

    async def caller(engine: aion.Engine) -> None:
        for number in numbers:
            run = await engine.aio.start(workflow, number)
            check(await run.result() == number + 3)

    with tempfile.TemporaryDirectory(dir=parent) as folder:
        async with aion.Engine(Path(folder, "bench.aion"), [workflow]) as engine:
            began = time.perf_counter()
            await asyncio.gather(*(caller(engine) for _ in range(IN_FLIGHT)))
            return count / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies each workload's size")
    parser.add_argument("--folder", type=Path, help="on the disk to measure (default: temporary)")
    options = parser.parse_args()
    trips, runs = (max(1, round(size * options.scale)) for size in (500_000, 10_000))
    workloads: dict[str, Callable[[], float]] = {
        "ping-pong, round trips/s": lambda: ping_pong(trips),
        "  asyncio.Queue": lambda: asyncio.run(asyncio_ping_pong(trips // 4 + 1)),
        "workflows of 3 def activities/s": lambda: asyncio.run(
            workflows(three_defs, runs, options.folder)
        ),
        "workflows of 3 async activities/s": lambda: asyncio.run(
            workflows(three_async_defs, runs, options.folder)
        ),
    }
    for name, measure in workloads.items():
        print(f"{name:<36}{statistics.median(measure() for _ in range(3)):>12,.0f}", flush=True)


if __name__ == "__main__":
    main()
