"""The workload for workers, written once so that every engine is driven in the same way.

Each activity adds one to a number in one of two worker processes, and the caller checks every
result. Run as a program, each side's module is its worker.
"""

from __future__ import annotations

import contextlib
import subprocess
import sys
from collections.abc import Awaitable, Callable, Iterator

from aion_actors.bench.job import Figures, Job, Stopwatch, check, in_flight
from aion_actors.bench.processes import Failed

WORKERS = 2
QUEUE = "bench"
WIDTH = 100
"""The activities that one workflow runs at once."""

Call = Callable[[list[int]], Awaitable[list[int]]]
"""Runs a workflow that has an activity for each number, and returns their results."""


def say_ready() -> None:
    print("Ready", flush=True)


@contextlib.contextmanager
def workers(job: Job, address: str) -> Iterator[None]:
    """They stay in this process's group, so a measurement that is killed takes them along."""
    command = [sys.executable, "-m", job.module, address]
    with contextlib.ExitStack() as stack:
        started = []
        for _ in range(WORKERS):
            started.append(stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE)))
            stack.callback(started[-1].kill)
        if any(worker.stdout.readline() != b"Ready\n" for worker in started):
            raise Failed("a worker did not start")
        yield


async def _rate(call: Call, count: int, width: int) -> float:
    async def run(first: int) -> None:
        numbers = list(range(first, min(first + width, count)))
        check(await call(numbers), [number + 1 for number in numbers])

    watch = Stopwatch()
    await in_flight(run, range(0, count, width))
    return count / watch.seconds()


async def measure(job: Job, call: Call) -> Figures:
    await _rate(call, max(1, job.size // 20), 1)
    return {
        "wide": await _rate(call, job.size, WIDTH),
        "single": await _rate(call, max(1, job.size // 2), 1),
    }
