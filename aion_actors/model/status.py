"""Where a run stands."""

from __future__ import annotations

import enum


class Status(enum.StrEnum):
    """A run's status. Each member equals its lower-case name as a string.

    An open run is ``queued``, ``running``, ``paused`` or ``stalled``. One that has ended is
    ``completed``, ``failed``, ``cancelled``, ``terminated`` or ``timed_out``.
    """

    QUEUED = "queued"
    RUNNING = "running"
    PAUSED = "paused"
    STALLED = "stalled"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    TERMINATED = "terminated"
    TIMED_OUT = "timed_out"

    @property
    def ended(self) -> bool:
        """Whether the run is over."""
        return self not in OPEN_STATUSES


OPEN_STATUSES = frozenset({Status.QUEUED, Status.RUNNING, Status.PAUSED, Status.STALLED})
