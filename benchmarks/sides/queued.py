"""The queued workload, written once so that every engine is driven in the same way."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from aion_actors.bench.durable import Driver
from aion_actors.bench.job import IN_FLIGHT, Figures, Stopwatch, check, in_flight

GROUPS = 100
CONCURRENCY = IN_FLIGHT
GROUP_CONCURRENCY = 2

Enqueue = Callable[[str, int, str], Awaitable[Any]]
"""Given an id, a number and a group, it queues the driver's workflow ``steps`` of 3 activities."""


async def run_queued(driver: Driver, enqueue: Enqueue, count: int, prefix: str) -> Figures:
    """All are started before any result is asked for, so a line forms and no poll is waited out."""
    runs = {}

    async def start(number: int) -> None:
        runs[number] = await enqueue(f"{prefix}-{number}", number, f"group-{number % GROUPS}")

    async def collect(number: int) -> None:
        check(await driver.result(runs.pop(number)), number + 3)

    watch = Stopwatch()
    await in_flight(start, range(count))
    await in_flight(collect, range(count))
    return watch.rate(count)
