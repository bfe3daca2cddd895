"""Calling code that only watches the engine, so that it can neither hold that up nor break it."""

from __future__ import annotations

import functools
import logging
import math
import time
from collections.abc import Callable

from aion_actors.runtime.dirty import ThreadPool
from aion_actors.runtime.scheduler import Scheduler

logger = logging.getLogger("aion_actors")

_MAX_BACKLOG = 50_000
_MAX_BACKLOG_BYTES = 64 * 1024 * 1024
_QUIET_SECONDS = 60.0


class FaultLog:
    """Logs at most once a minute. As a context manager, it reports and suppresses any exception."""

    def __init__(self, message: str) -> None:
        self._message = message
        self._reported_at = -math.inf

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> bool:
        if error is not None:
            self.report(error)
        return True

    def report(self, error: BaseException) -> None:
        if (now := time.monotonic()) >= self._reported_at + _QUIET_SECONDS:
            self._reported_at = now
            logger.warning("%s", self._message, exc_info=error)


class Outlet:
    """A thread that does jobs in order. `send` and `close` are for the scheduler's thread."""

    def __init__(self, scheduler: Scheduler, name: str, faults: FaultLog) -> None:
        self._pool, self._faults = ThreadPool(scheduler, name, 1), faults
        self._backlog = self._backlog_bytes = 0
        self._moved_at = 0.0

    def is_working(self, patience_seconds: float) -> bool:
        """Whether it has jobs, and has spent less than that long on the present one."""
        return bool(self._backlog) and time.monotonic() < self._moved_at + patience_seconds

    def send(self, job: Callable[[], object], size: int = 0) -> None:
        """`size` is the bytes of users' data that the job holds while it waits."""
        if self._backlog >= _MAX_BACKLOG or self._backlog_bytes >= _MAX_BACKLOG_BYTES:
            problem = f"{self._backlog:,} calls are waiting for it, so later ones are dropped"
            self._faults.report(OverflowError(problem))
        else:
            if not self._backlog:
                self._moved_at = time.monotonic()
            self._backlog += 1
            self._backlog_bytes += size
            self._pool.run(functools.partial(self._do, job), functools.partial(self._done, size))

    def close(self) -> None:
        self._pool.close()

    def join(self, timeout_seconds: float) -> None:
        """After `close`, wait for the jobs."""
        self._pool.join(timeout_seconds)
        if self._pool.is_busy:
            self._faults.report(TimeoutError("the engine has closed while calls still wait for it"))

    def _do(self, job: Callable[[], object]) -> None:
        with self._faults:
            job()

    def _done(self, size: int, value: object, error: BaseException | None) -> None:
        self._backlog_bytes -= size
        self._backlog -= 1
        self._moved_at = time.monotonic()
