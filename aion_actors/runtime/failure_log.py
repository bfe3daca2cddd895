"""Logging failed attempts, failed runs and stalls, without flooding the log in an outage."""

from __future__ import annotations

import logging
import math
from collections import Counter

from aion_actors.model.errors import members_of
from aion_actors.runtime.clock import Clock
from aion_actors.runtime.tracebacks import from_users_code

logger = logging.getLogger("aion_actors")

_PERIOD_SECONDS = 60.0
_MOST_OF_A_KIND = 10
_MOST_KINDS = 100


class FailureLog:
    """In each period, only the first few failures of each kind are logged. History has them all.

    A kind is a level, a message, an activity or workflow type, and a class of exception, so that a
    flood of one failure hides no other.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._period_ends = -math.inf
        self._counts: Counter[tuple[object, ...]] = Counter()
        self._left_out = 0

    def write(
        self,
        level: int,
        error: BaseException,
        run: tuple[str, str],
        name: str,
        message: str,
        *args: object,
    ) -> None:
        """`run` is the workflow's id and its run id, and `name` the activity or workflow type."""
        if not logger.isEnabledFor(level):
            return
        if (now := self._clock.monotonic()) >= self._period_ends:
            self.flush()
            self._period_ends = now + _PERIOD_SECONDS
        counts, kind = self._counts, (level, message, name, type(members_of(error)[0]))
        if counts[kind] >= _MOST_OF_A_KIND or (kind not in counts and len(counts) >= _MOST_KINDS):
            self._left_out += 1
            return
        counts[kind] += 1
        if counts[kind] == _MOST_OF_A_KIND:
            message += " (no more like this are logged for up to a minute)"
        extra = {"workflow_id": run[0], "run_id": run[1]}
        logger.log(level, message, *args, exc_info=from_users_code(error), extra=extra)

    def flush(self) -> None:
        """End the period, and say how many it left out."""
        if self._left_out:
            logger.warning("%d more failure(s) were not logged; history has them", self._left_out)
        self._counts.clear()
        self._left_out = 0
