"""What must hold as the engine grows, idles, shares its thread or gets a slow disk.

The two halves of a ratio are taken in one process, back to back, as a machine's speed drifts.
"""

from __future__ import annotations

import asyncio
import json
import statistics
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import aion_actors as aion
from aion_actors.bench import aion_durable as side, durable
from aion_actors.bench.job import Figures, Job, Stopwatch, arrivals, check, in_flight, memory_kib
from aion_actors.stores.contract import Commit, Store
from aion_actors.stores.opening import open_store

SLOW_SYNC_SECONDS = 0.005
BATCH = 5000
PAGE = 100
WAKES = 200


def _growth(small: float, large: float) -> Figures:
    return {"small": small, "large": large, "ratio": large / small}


async def _tenfold(job: Job, cost: Callable[..., Awaitable[float]]) -> Figures:
    tenth = max(1, job.size // 10)
    async with side.Driver(job) as driver:
        await durable.warm_up(driver)
        small = [await cost(driver, tenth, f"before-{turn}") for turn in range(2)]
        large = await cost(driver, tenth * 10, "large")
        small += [await cost(driver, tenth, f"after-{turn}") for turn in range(2)]
    return _growth(statistics.median(small) * 1e6, large * 1e6)


async def step_growth(job: Job) -> Figures:
    return await _tenfold(job, durable.seconds_per_step)


async def child_growth(job: Job) -> Figures:
    return await _tenfold(job, durable.seconds_per_child)


async def _park(engine: aion.Engine, count: int) -> list[tuple[int, str]]:
    """Park `count` runs, and return the number and id of one in each batch."""
    samples = []
    arrivals.expect(count)
    for done in range(0, count, BATCH):
        numbers = range(done, min(done + BATCH, count))
        samples.append((done, (await engine.aio.start_many(side.listener, numbers))[0].id))
        await arrivals.wait(below=done)
    await arrivals.wait()
    return samples


async def page_growth(job: Job) -> Figures:
    """A page of the newest runs and one from the middle of the store, by type and status."""
    tenth = max(2, job.size // 10)
    page = min(PAGE, tenth // 2)

    def microseconds(engine: aion.Engine, stored: int) -> float:
        everything = list(engine.list())
        check(len(everything), stored)
        # Runs that share a commit may share a start time, so some instants have none before them.
        middle = everything[stored // 2].started_at
        older = [run for run in everything if run.started_at < middle]
        pages = [(None, everything), (middle, older) if len(older) >= page else (None, everything)]
        pages = [(before, [run.id for run in runs[:page]]) for before, runs in pages]
        del everything, older
        seconds = []
        for _ in range(max(3, round(job.seconds(50)))):
            watch = Stopwatch()
            for before, ids in pages:
                runs = engine.list("listener", status="running", started_before=before, limit=page)
                check([run.id for run in runs], ids)
            seconds.append(watch.seconds() / len(pages))
        return statistics.median(seconds) * 1e6

    costs, stored = [], 0
    async with side.Driver(job) as driver:
        for more in (tenth, tenth * 9):
            await _park(driver.engine, more)
            stored += more
            costs.append(await asyncio.to_thread(microseconds, driver.engine, stored))
    return _growth(*costs)


async def beside_busy(job: Job) -> Figures:
    turns = 0

    async def spin(ctx: aion.Process) -> None:
        nonlocal turns
        while True:
            ctx.send(ctx.pid, 1)
            turns += await ctx.receive()

    async with side.Driver(job) as driver:
        await durable.warm_up(driver)
        alone = (await durable.run_workflows(driver, job.size, "alone"))["rate"]
        runtime = driver.engine.runtime
        spinner = runtime.spawn(spin)
        beside = (await durable.run_workflows(driver, job.size, "beside"))["rate"]
        check(turns > 0 and runtime.alive(spinner), True)
        runtime.exit(spinner, "kill")
    return {"alone": alone, "beside": beside, "ratio": beside / alone}


@Store.register
class SlowStore:
    """A store whose every commit is synced, and then takes `SLOW_SYNC_SECONDS` more."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.commits = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    def commit(self, commit: Commit) -> None:
        self._store.commit(commit)
        self.commits += 1
        time.sleep(SLOW_SYNC_SECONDS)


async def slow_sync(job: Job) -> Figures:
    store = SlowStore(open_store(Path(job.folder, "bench.aion")))
    figures = await durable.workflows(job, side.Driver(job, store))
    check(store.commits > 0, True)
    return figures


async def _idle_percent(job: Job) -> float:
    await asyncio.sleep(job.seconds(0.5))
    watch, before = Stopwatch(), time.process_time()
    await asyncio.sleep(job.seconds(1.5))
    return (time.process_time() - before) / watch.seconds() * 100


async def idle(job: Job) -> Figures:
    async with side.Driver(job) as driver:
        await durable.warm_up(driver)
        runs = await durable.start_listeners(driver, job.size, "parked", 1)
        percent = await _idle_percent(job)
        await durable.finish_listeners(driver, runs, 1)
    return {"percent": percent}


def _million(job: Job) -> tuple[Path, Path]:
    """The large store, and a list of some of its runs that are still parked."""
    return Path(job.shared, "million.aion"), Path(job.shared, "million.json")


async def million(job: Job) -> Figures:
    """Memory is the whole process's, in the engine that started and parked every run."""
    store, samples = _million(job)
    async with side.Driver(job, store) as driver:
        watch = Stopwatch()
        parked = await _park(driver.engine, job.size)
        figures = watch.rate(job.size)
        await asyncio.sleep(job.seconds(0.5))
        figures["mib"] = memory_kib() / 1024
        check(await driver.engine.aio.count(status="running"), job.size)
    samples.write_text(json.dumps(parked))
    figures["disk"] = sum(file.stat().st_blocks for file in store.iterdir()) * 512 / 2**20
    return figures


async def start_up(job: Job) -> Figures:
    """From opening an existing store until a new workflow has returned."""
    (large, samples), empty = _million(job), Path(job.folder, "empty.aion")
    parked = json.loads(samples.read_text())

    async def milliseconds(store: Path) -> float:
        watch = Stopwatch()
        async with side.Driver(job, store) as driver:
            run = await driver.engine.aio.start(side.child, 1)
            check(await run.result(), 2)
            seconds = watch.seconds()
            await run.delete()
        return seconds * 1000

    await milliseconds(empty)
    pairs = [(await milliseconds(empty), await milliseconds(large)) for _ in range(5)]
    figures = _growth(*map(statistics.median, zip(*pairs, strict=True)))
    async with side.Driver(job, large) as driver:
        figures["percent"] = await _idle_percent(job)
        figures["mib"] = memory_kib() / 1024
        if parked:
            number, id = parked.pop(len(parked) // 2)
            samples.write_text(json.dumps(parked))
            await durable.finish_listeners(driver, {number: await driver.find(id)}, 1)
    return figures


class Counter(aion.Entity):
    state: int

    async def init(self, ctx: aion.Context) -> None:
        self.state = 0

    async def handle_cast(self, ctx: aion.Context, message: int) -> None:
        self.state += message

    @aion.query
    def total(self) -> int:
        return self.state


def entity(job: Job) -> Figures:
    """An entity handles so many casts, and is then woken from hibernation after each of more.

    There are enough of those for every distance from a snapshot to count.
    """
    store = Path(job.folder, "bench.aion")

    async def feed() -> None:
        async with aion.Engine(store, [Counter]) as engine:
            counter = engine.aio.entity(Counter, "one")
            await in_flight(lambda _: counter.cast(1), range(job.size))

    asyncio.run(feed())
    seconds, lengths = [], []
    with aion.Engine(store, [Counter], hibernate_after=0) as engine:
        counter = engine.entity(Counter, "one")
        for more in range(1, round(job.seconds(WAKES)) + 1):
            counter.cast(1)
            run = engine.get(counter.id)
            while run.pid is not None:
                time.sleep(0.0005)
            watch = Stopwatch()
            check(counter.query(Counter.total), job.size + more)
            seconds.append(watch.seconds())
            lengths.append(len(run.history()))
    return {
        "ms": statistics.median(seconds) * 1000,
        "events": max(lengths),
        "kib": sum(file.stat().st_size for file in store.iterdir()) / 1024,
    }
