"""Waking the driver when the core's times come."""

from __future__ import annotations

import math
from collections.abc import Callable

from aion_actors.core.timers import NEVER
from aion_actors.runtime.alarms import Alarm
from aion_actors.runtime.scheduler import Scheduler


class CoreAlarm:
    """One of the scheduler's alarms, which is moved only when its time has changed."""

    def __init__(self, scheduler: Scheduler, notify: Callable[[], None]) -> None:
        self._clock, self._alarms, self._notify = scheduler.clock, scheduler.alarms, notify
        self.alarm: Alarm | None = None
        self._due = math.inf

    def set(self, due: float) -> None:
        """`due` is by the monotonic clock, and infinite for never."""
        if due != self._due:
            self._alarms.cancel(self.alarm)
            self._due = due
            self.alarm = None if due == math.inf else self._alarms.at(due, self._ring)

    def set_wall(self, microseconds: int) -> None:
        """The wall clock can jump ahead unannounced, so this may ring early."""
        if microseconds != self._due:
            # In this order, a clock that jumps between the readings makes it early, not late.
            monotonic, now = self._clock.monotonic(), self._clock.wall_microseconds()
            seconds = min((microseconds - now) / 1e6, self._clock.recheck_seconds)
            self.set(math.inf if microseconds == NEVER else monotonic + seconds)
            self._due = microseconds

    def _ring(self) -> None:
        self.alarm, self._due = None, math.nan
        self._notify()
