"""The thread that ends spans, so that no processor or exporter can hold up the scheduler."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable

from aion_actors.runtime.dirty import ThreadPool
from aion_actors.runtime.scheduler import Scheduler

logger = logging.getLogger("aion_actors")

_MAX_BACKLOG = 50_000
_QUIET_SECONDS = 60.0


class Outlet:
    """`send` and `close` are for the scheduler's thread."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._pool = ThreadPool(scheduler, "aion-tracing", 1)
        self._backlog = 0
        self._reported_at = -math.inf

    def send(self, job: Callable[[], object]) -> None:
        if self._backlog >= _MAX_BACKLOG:
            self.report(OverflowError(f"{_MAX_BACKLOG:,} spans are waiting for a span processor"))
        else:
            self._backlog += 1
            self._pool.run(job, self._done)

    def report(self, error: BaseException) -> None:
        """What fails for one span fails for all, so most of it goes unsaid."""
        if (now := time.monotonic()) >= self._reported_at + _QUIET_SECONDS:
            self._reported_at = now
            logger.warning("Spans are being lost. Runs are not affected", exc_info=error)

    def close(self, last_job: Callable[[], object]) -> None:
        self._pool.run(last_job, self._done)
        self._pool.close()

    def join(self, timeout_seconds: float) -> None:
        self._pool.join(timeout_seconds)

    def _done(self, _: object, error: BaseException | None) -> None:
        self._backlog -= 1
        if error is not None:
            self.report(error)
