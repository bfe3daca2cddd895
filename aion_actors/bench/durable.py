"""The durable workloads, written once so that every engine is driven in the same way."""

from __future__ import annotations

import asyncio
from typing import Any, Protocol

from aion_actors.bench.job import (
    IN_FLIGHT,
    Figures,
    Job,
    Stopwatch,
    arrivals,
    check,
    in_flight,
    memory_kib,
    total_below,
)

SIGNALS_EACH = 10
SIGNALLED_AT_ONCE = 100


class Driver(Protocol):
    """An engine, open inside ``async with``, that has three workflows.

    * ``steps(number, count)`` adds one to `number` in each of `count` activities.
    * ``listener(number, count)`` marks its arrival, then adds `count` signals' payloads to it.
    * ``parent(count)`` starts `count` children at once, and sums their numbers, each plus one.
    """

    async def __aenter__(self) -> Any: ...
    async def __aexit__(self, *exception: object) -> None: ...
    async def start(self, workflow: str, id: str, *args: int) -> Any: ...
    async def find(self, id: str) -> Any: ...
    async def signal(self, run: Any, payload: int) -> None: ...
    async def result(self, run: Any) -> int: ...


async def run_workflows(driver: Driver, count: int, prefix: str) -> Figures:
    async def one(number: int) -> None:
        run = await driver.start("steps", f"{prefix}-{number}", number, 3)
        check(await driver.result(run), number + 3)

    watch = Stopwatch()
    await in_flight(one, range(count))
    return watch.rate(count)


async def warm_up(driver: Driver, count: int = 4) -> None:
    """Have threads, connections and lazy imports ready before the clock starts."""
    await run_workflows(driver, count, "warm")


async def seconds_per_step(driver: Driver, count: int, id: str) -> float:
    watch = Stopwatch()
    check(await driver.result(await driver.start("steps", id, 0, count)), count)
    return watch.seconds() / count


async def seconds_per_child(driver: Driver, count: int, id: str) -> float:
    watch = Stopwatch()
    check(await driver.result(await driver.start("parent", id, count)), total_below(count + 1))
    return watch.seconds() / count


async def start_listeners(driver: Driver, count: int, prefix: str, signals: int) -> dict[int, Any]:
    runs = {}

    async def start(number: int) -> None:
        runs[number] = await driver.start("listener", f"{prefix}-{number}", number, signals)

    arrivals.expect(count)
    await in_flight(start, range(count))
    await arrivals.wait()
    return runs


async def _let_them_park(job: Job) -> None:
    """A run marks its arrival just before its engine records the wait."""
    await asyncio.sleep(job.seconds(0.5))


async def finish_listeners(driver: Driver, runs: dict[int, Any], signals: int) -> None:
    async def collect(number: int) -> None:
        check(await driver.result(runs[number]), number + total_below(signals + 1))

    sends = ((run, payload) for payload in range(1, signals + 1) for run in runs.values())
    await in_flight(lambda send: driver.signal(*send), sends)
    await in_flight(collect, runs)


async def workflows(job: Job, driver: Driver) -> Figures:
    async with driver:
        await warm_up(driver, min(IN_FLIGHT, job.size))
        return await run_workflows(driver, job.size, "run")


async def sequential(job: Job, driver: Driver) -> Figures:
    async with driver:
        await warm_up(driver)
        return {"ms": await seconds_per_step(driver, job.size, "run") * 1000}


async def signals(job: Job, driver: Driver) -> Figures:
    """Timed from the first signal until every run has returned the sum of its own."""
    seconds = 0.0
    async with driver:
        await warm_up(driver)
        for done in range(0, job.size, SIGNALLED_AT_ONCE):
            count = min(SIGNALLED_AT_ONCE, job.size - done)
            runs = await start_listeners(driver, count, f"round-{done}", SIGNALS_EACH)
            await _let_them_park(job)
            watch = Stopwatch()
            await finish_listeners(driver, runs, SIGNALS_EACH)
            seconds += watch.seconds()
    return {"rate": job.size * SIGNALS_EACH / seconds}


async def children(job: Job, driver: Driver) -> Figures:
    async with driver:
        await warm_up(driver)
        return {"rate": 1 / await seconds_per_child(driver, job.size, "parent")}


async def park_and_die(job: Job, driver: Driver) -> None:
    async with driver:
        await warm_up(driver)
        before = memory_kib()
        await start_listeners(driver, job.size, "parked", 1)
        await _let_them_park(job)
        job.report_and_die({"kib": (memory_kib() - before) / job.size})


async def answer_parked(job: Job, driver: Driver) -> Figures:
    """Timed from opening the engine, with imports done, until every run has returned."""
    runs = {}

    async def find(number: int) -> None:
        runs[number] = await driver.find(f"parked-{number}")

    watch = Stopwatch()
    async with driver:
        await in_flight(find, range(job.size))
        await finish_listeners(driver, runs, 1)
        return {"seconds": watch.seconds()}
