"""One measurement as its own process sees it, and the tools that every side shares."""

from __future__ import annotations

import asyncio
import dataclasses
import gc
import json
import os
import signal
import subprocess
import time
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
Figures = dict[str, float]

JOB_VARIABLE = "AION_BENCHMARK_JOB"
IN_FLIGHT = 50
RING = 1000
SENDERS = 100
THREADS = 4


@dataclasses.dataclass(frozen=True)
class Job:
    side: str
    module: str
    """The full name of the module that has `function`, or a `Driver` for the one in `durable`."""
    function: str
    size: int
    scale: float
    folder: str
    """Empty at first, and removed after the measurement."""
    shared: str
    """Lasts for the whole invocation."""
    address: str = ""
    """Where this side's server listens, if it has one. For Restate, its namespaces."""
    activity: str = "def"

    @property
    def answer(self) -> Path:
        return Path(self.folder, f"{self.function}.json")

    def report(self, figures: object) -> None:
        self.answer.write_text(json.dumps(figures))

    def report_and_die(self, figures: Figures) -> None:
        self.report(figures)
        os.kill(os.getpid(), signal.SIGKILL)

    def seconds(self, at_full_size: float) -> float:
        return at_full_size * min(1.0, max(0.1, self.scale))


class WrongResult(Exception):
    """The work that was timed was not done correctly."""


def check(got: object, expected: object) -> None:
    if got != expected:
        raise WrongResult(f"expected {expected!r:.200}, got {got!r:.200}")


def total_below(count: int) -> int:
    return count * (count - 1) // 2


class Stopwatch:
    def __init__(self) -> None:
        self._began = time.perf_counter()

    def seconds(self) -> float:
        return time.perf_counter() - self._began

    def rate(self, count: int) -> Figures:
        return {"rate": count / self.seconds()}


def percentiles(seconds: list[float], ranks: Iterable[int] = (50, 99)) -> Figures:
    """In microseconds, under keys such as ``p50``."""
    ordered = sorted(seconds)
    return {f"p{rank}": ordered[len(ordered) * rank // 100] * 1e6 for rank in ranks}


def number(value: float) -> str:
    """Three significant digits, which is more than any of these figures has."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if abs(rounded) >= 100 else f"{rounded:g}"


def memory_kib() -> int:
    """Anonymous resident memory, which leaves out mapped files. Without /proc, all of it."""
    gc.collect()
    status = Path("/proc/self/status")
    if status.exists():
        return int(status.read_text().partition("RssAnon:")[2].split()[0])
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())]))


async def in_flight(call: Callable[[T], Awaitable[Any]], items: Iterable[T]) -> None:
    """Await `call` for every item, `IN_FLIGHT` at a time."""
    remaining = iter(items)

    async def caller() -> None:
        for item in remaining:
            await call(item)

    await asyncio.gather(*(caller() for _ in range(IN_FLIGHT)))


class Arrivals:
    """Which numbered runs have reached their wait. It needs no call that an engine must answer."""

    def __init__(self) -> None:
        self._seen = bytearray()

    def expect(self, count: int) -> None:
        self._seen = bytearray(count)

    def mark(self, number: int) -> None:
        if number < len(self._seen):
            self._seen[number] = 1

    async def wait(self, below: int | None = None) -> None:
        while self._seen.find(0, 0, below) >= 0:
            await asyncio.sleep(0.005)


arrivals = Arrivals()


def send_from_threads(send: Callable[[int], object], each: int) -> None:
    """Have `THREADS` threads each send the numbers below `each`, and wait for them."""

    def sender(_: int) -> None:
        for number in range(each):
            send(number)

    with ThreadPoolExecutor(THREADS) as threads:
        list(threads.map(sender, range(THREADS)))
