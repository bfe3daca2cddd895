"""Timing calls and casts to a user's class, whatever its kind."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from aion_actors.bench.job import IN_FLIGHT, Figures, Job, Stopwatch, percentiles
from aion_actors.cli.bench.subject import SECONDS_EACH
from aion_actors.model.misfits import brief

Call = Callable[[], Awaitable[Any]]
CastBatch = Callable[[int], Awaitable[object]]
"""Sends so many casts, and returns once they have been handled."""

_LARGEST_BATCH = 1024
_BATCH_SECONDS = 0.1


class Sender:
    """Sends for a set time. The first message, which waits for the class to start, is not timed."""

    def __init__(self, job: Job) -> None:
        self._seconds, self._most = SECONDS_EACH * job.scale, job.size
        self.about: dict[str, str] = {}
        self.answered_at = time.perf_counter()
        """When the class last answered or finished a batch. Another thread reads it."""

    async def calls(self, call: Call) -> Figures:
        """One at a time."""
        self.about["answer"] = brief(await call())
        seconds: list[float] = []
        first = began = self.answered_at = time.perf_counter()
        while not seconds or (began - first < self._seconds and len(seconds) < self._most):
            await call()
            self.answered_at = now = time.perf_counter()
            seconds.append(now - began)
            began = now
        return percentiles(seconds, (50, 90, 99)) | {
            "max": max(seconds) * 1e6,
            "count": len(seconds),
            "rate": len(seconds) / (began - first),
        }

    async def concurrent_calls(self, call: Call) -> Figures:
        """`IN_FLIGHT` at a time, so that they can share commits."""
        answered, watch = 0, Stopwatch()

        async def caller() -> None:
            nonlocal answered
            while not answered or watch.seconds() < self._seconds:
                await call()
                answered += 1
                self.answered_at = time.perf_counter()

        callers = [asyncio.create_task(caller()) for _ in range(IN_FLIGHT)]
        # A slow handler would take many times as long to answer those that are left.
        await next(asyncio.as_completed(callers))
        return {"concurrent": answered / watch.seconds()}

    async def casts(self, cast_batch: CastBatch) -> Figures:
        """Batches grow only while they are quick, or a slow handler would seem stuck."""
        await cast_batch(1)
        count, batch = 0, 1
        first = began = self.answered_at = time.perf_counter()
        while not count or (began - first < self._seconds and count < self._most):
            await cast_batch(batch)
            self.answered_at = now = time.perf_counter()
            count += batch
            if now - began < _BATCH_SECONDS:
                batch = min(batch * 2, _LARGEST_BATCH)
            began = now
        return {"count": count, "rate": count / (began - first)}
