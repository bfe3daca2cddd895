"""The `concurrency` and `rate` of activities: attempts wait here, in order, holding no thread."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable

from aion_actors.runtime.alarms import Alarm
from aion_actors.runtime.scheduler import Scheduler
from aion_actors.workers.attempt import RunningAttempt


class Limiter:
    """For all attempts of one activity name. Each is held to the limits that it came with."""

    def __init__(self, scheduler: Scheduler, start: Callable[[RunningAttempt], None]) -> None:
        self._scheduler = scheduler
        self._start = start
        self._waiting: OrderedDict[RunningAttempt, None] = OrderedDict()
        self._running: set[RunningAttempt] = set()
        # When the latest attempts began, so that no window of the period holds too many.
        self._begun: deque[float] = deque()
        self._alarm: Alarm | None = None

    def enter(self, attempt: RunningAttempt) -> None:
        self._waiting[attempt] = None
        self._admit()

    def leave(self, attempt: RunningAttempt) -> None:
        """Its body has stopped, or will never begin."""
        self._waiting.pop(attempt, None)
        self._running.discard(attempt)
        self._admit()

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def in_the_way(self) -> list[RunningAttempt]:
        """The attempts that are no longer wanted, and have a place that another waits for."""
        return [each for each in self._running if each.cancelled] if self._waiting else []

    def close(self) -> None:
        self._waiting.clear()

    def _admit(self) -> None:
        begun = self._begun
        while self._waiting:
            attempt = next(iter(self._waiting))
            concurrency, rate = attempt.activity.concurrency, attempt.activity.rate
            if attempt.cancelled:
                del self._waiting[attempt]
                continue
            if concurrency is not None and len(self._running) >= concurrency:
                return
            if rate is not None:
                now = self._scheduler.clock.monotonic()
                while begun and begun[0] + rate[1] <= now + 1e-6:
                    begun.popleft()
                if len(begun) >= rate[0]:
                    if self._alarm is None or self._alarm.callback is None:
                        self._alarm = self._scheduler.alarms.at(begun[0] + rate[1], self._admit)
                    return
                begun.append(now)
            del self._waiting[attempt]
            self._running.add(attempt)
            self._start(attempt)
