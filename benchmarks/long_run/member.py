"""One process of a long run: the engine, or a client with a worker. It prints a line per sample."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import statistics
import sys
import threading
import time
from pathlib import Path
from typing import Any

from sqlalchemy import text

import aion_actors as aion
from aion_actors.bench.job import memory_kib
from benchmarks.long_run import load

_PATIENCE_SECONDS = 120


def _is_unplanned(record: logging.LogRecord) -> bool:
    return not any(each in record.getMessage() for each in ("(order) has failed", "on attempt 1,"))


def _open(role: str, config: Path, store: str, stack: contextlib.ExitStack) -> Any:
    if role == "client":
        stack.enter_context(aion.Worker(store, activities=[load.compose], queues=["remote"]))
        return stack.enter_context(aion.Client(store))
    with load.sql.begin() as connection:
        connection.execute(text("create table sales as select 0 as total"))
    engine = aion.Engine.from_config(config)
    stack.enter_context(engine).schedules.create("ticks", load.tick, every="1s")
    return engine


def _sample(latencies: list[float], cpu_seconds: float) -> dict[str, float]:
    percentiles = statistics.quantiles(latencies, n=100)
    return {
        "memory MiB": memory_kib() / 1024,
        "objects": sys.getallocatedblocks(),
        "threads": len(list(Path("/proc/self/task").iterdir())),
        "descriptors": len(list(Path("/proc/self/fd").iterdir())),
        "p50 ms": percentiles[49] * 1000,
        "p99 ms": percentiles[98] * 1000,
        "CPU ms a job": cpu_seconds * 1000 / len(latencies),
    }


async def _work(aio: Any, role: str, rate: int, samples: int, sample_seconds: float) -> None:
    """Jobs begin on time, even if earlier ones are slow, and count from when they were due."""
    latencies: list[float] = []

    async def job(number: int, due: float) -> None:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            await load.JOBS[number % len(load.JOBS)](aio, f"{role}-{number}", number)
        latencies.append(time.monotonic() - due)

    began, cpu, per_sample = time.monotonic(), time.process_time(), round(rate * sample_seconds)
    async with asyncio.TaskGroup() as jobs:
        for number in range(1, samples * per_sample + 1):
            due = began + number / rate
            await asyncio.sleep(due - time.monotonic())
            jobs.create_task(job(number, due))
            if number % per_sample == 0:
                print(json.dumps(_sample(latencies, time.process_time() - cpu)), flush=True)
                latencies.clear()
                cpu = time.process_time()


def main(role: str, config: str, store: str, rate: str, samples: str, seconds: str) -> None:
    logging.getLogger("aion_actors").addFilter(_is_unplanned)
    with contextlib.ExitStack() as stack:
        verbs = _open(role, Path(config), store, stack)
        events = verbs.subscribe()
        follower = threading.Thread(target=lambda: sum(1 for _ in events), daemon=True)
        follower.start()
        print("ready", flush=True)
        asyncio.run(_work(verbs.aio, role, int(rate), int(samples), float(seconds)))
        if not follower.is_alive():
            sys.exit(f"the {role}'s subscription ended before the load did")
        print("done", flush=True)
        # The other's last jobs need this one too.
        sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
