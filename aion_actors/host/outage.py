"""Keeping track of a store that is failing."""

from __future__ import annotations

import logging
from collections.abc import Callable

from aion_actors.model.errors import StoreError
from aion_actors.runtime.alarms import Alarm, Alarms

logger = logging.getLogger("aion_actors")


_FIRST_DELAY_SECONDS = 0.05
_LONGEST_DELAY_SECONDS = 2.0


class Outage:
    """`resume` is called after each failure, after a pause that grows until a commit succeeds."""

    def __init__(self, alarms: Alarms, resume: Callable[[], None]) -> None:
        self._alarms, self._resume = alarms, resume
        self.failures = 0
        self.problem: str | None = None
        """Why the store is failing, until it works again."""
        self.alarm: Alarm | None = None

    def report(self, cause: Exception) -> None:
        if self.problem is None:
            self.problem = f"the store is failing: {cause}"
            logger.error(
                "The store failed, and the engine will keep trying it: %s",
                cause,
                exc_info=None if isinstance(cause, StoreError) else cause,
            )

    def pause(self) -> None:
        if self.alarm is None:
            delay = _FIRST_DELAY_SECONDS * 2 ** min(self.failures, 10)
            self.alarm = self._alarms.after(min(delay, _LONGEST_DELAY_SECONDS), self._ring)
        self.failures += 1

    def committed(self) -> None:
        if self.alarm is None:
            if self.problem is not None:
                logger.warning("The store works again")
            self.failures, self.problem = 0, None

    def _ring(self) -> None:
        self.alarm = None
        self._resume()
