"""In-memory deadlines. Durable timers are rows in the store, and live in the engine."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable

from aion_actors.runtime.clock import Clock

# A manual clock rounds to microseconds, so it can stop up to half of one short of a deadline.
# A whole one would ring an alarm that is set for the next microsecond.
_TOLERANCE_SECONDS = 6e-7


class Alarm:
    """One deadline. Its `callback` is None once it has rung or been cancelled."""

    __slots__ = ("callback",)

    def __init__(self, callback: Callable[[], object]) -> None:
        self.callback: Callable[[], object] | None = callback


class Alarms:
    """A heap of deadlines, for the scheduler's thread only."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._order = itertools.count()
        self._cancelled = 0
        self.heap: list[tuple[float, int, Alarm]] = []

    def after(self, seconds: float, callback: Callable[[], object]) -> Alarm:
        """Call `callback` once `seconds` have passed."""
        return self.at(self._clock.monotonic() + seconds, callback)

    def at(self, due: float, callback: Callable[[], object]) -> Alarm:
        """Call `callback` once the monotonic clock reads `due`."""
        alarm = Alarm(callback)
        heapq.heappush(self.heap, (due, next(self._order), alarm))
        return alarm

    def cancel(self, alarm: Alarm | None) -> None:
        """Make sure `alarm` does not ring."""
        if alarm is None or alarm.callback is None:
            return
        alarm.callback = None
        if self.heap and self.heap[-1][2] is alarm:
            # The usual fate of a timeout. Without its last entry a heap is still a heap.
            self.heap.pop()
            return
        self._cancelled += 1
        if self._cancelled > 64 and self._cancelled * 2 > len(self.heap):
            self.heap[:] = [entry for entry in self.heap if entry[2].callback is not None]
            heapq.heapify(self.heap)
            self._cancelled = 0

    def take_due(self) -> Callable[[], object] | None:
        """Remove the earliest alarm that is due and return its callback."""
        heap = self.heap
        now = self._clock.monotonic() + _TOLERANCE_SECONDS
        while heap and (heap[0][0] <= now or heap[0][2].callback is None):
            alarm = heapq.heappop(heap)[2]
            callback, alarm.callback = alarm.callback, None
            if callback is not None:
                return callback
            self._cancelled -= 1
        return None
