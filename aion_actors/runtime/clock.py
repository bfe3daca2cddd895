"""Time, as something a runtime is given rather than something it reads."""

from __future__ import annotations

import abc
import math
import time
from collections.abc import Callable
from datetime import UTC, datetime

from aion_actors.model.durations import Duration, to_seconds
from aion_actors.model.ids import CLOCK_SKEW_MICROSECONDS
from aion_actors.model.times import to_microseconds

_SETTLING_MICROSECONDS = 3600 * 1_000_000


class Clock(abc.ABC):
    """The source of time for a `Runtime`. Subclass it, or use `ManualClock`."""

    recheck_seconds: float
    """How long to sleep at most towards a wall time, since that can jump ahead unannounced."""

    @abc.abstractmethod
    def monotonic(self) -> float:
        """Seconds since an arbitrary moment. It never goes back."""

    @abc.abstractmethod
    def wall_microseconds(self) -> int:
        """Microseconds since the Unix epoch."""

    @abc.abstractmethod
    def real_seconds_until(self, due: float) -> float | None:
        """How long to block for `monotonic` to reach ``due``; None if waiting will not do it."""

    @abc.abstractmethod
    def on_jump(self, callback: Callable[[], None]) -> None:
        """Have ``callback`` called whenever `monotonic` moves other than by time passing."""


class SystemClock(Clock):
    """The machine's clock."""

    recheck_seconds = 1.0

    monotonic = staticmethod(time.monotonic)

    def wall_microseconds(self) -> int:
        return time.time_ns() // 1000

    def real_seconds_until(self, due: float) -> float:
        # The cap keeps a far deadline within what a lock's timeout accepts.
        return min(max(due - time.monotonic(), 0.0), 3600.0)

    def on_jump(self, callback: Callable[[], None]) -> None:
        pass


class ManualClock(Clock):
    """A `Clock` that stands still until `advance` is called, for tests of processes.

    Args:
        start: The time that it shows at first, as an aware datetime.
    """

    recheck_seconds = math.inf

    def __init__(self, start: datetime = datetime(2030, 1, 1, tzinfo=UTC)) -> None:
        self._start = to_microseconds(start)
        self._elapsed = 0
        self._callbacks: list[Callable[[], None]] = []

    def advance(self, duration: Duration) -> None:
        """Move on by ``duration``. What falls due happens soon after, on the runtime's thread."""
        self._elapsed += round(to_seconds(duration) * 1e6)
        for callback in self._callbacks:
            callback()

    def monotonic(self) -> float:
        return self._elapsed / 1e6

    def wall_microseconds(self) -> int:
        return self._start + self._elapsed

    def real_seconds_until(self, due: float) -> float | None:
        return 0.0 if due <= self.monotonic() else None

    def on_jump(self, callback: Callable[[], None]) -> None:
        self._callbacks.append(callback)


class SettledTime:
    """The wall time to delete things by: a jump ahead counts only once it has lasted an hour."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        _, self._offset = self._read()
        self._jumped_at: int | None = None

    def microseconds(self) -> int:
        uptime, offset = self._read()
        if offset > self._offset + CLOCK_SKEW_MICROSECONDS:
            if self._jumped_at is None:
                self._jumped_at = uptime
            if uptime < self._jumped_at + _SETTLING_MICROSECONDS:
                return uptime + self._offset
        self._offset, self._jumped_at = offset, None
        return uptime + offset

    def _read(self) -> tuple[int, int]:
        """The monotonic time, and how far the wall time is ahead of it."""
        uptime = round(self._clock.monotonic() * 1e6)
        return uptime, self._clock.wall_microseconds() - uptime
