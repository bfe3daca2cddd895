"""What an engine counts as it works. It is always on, so each count is a few additions."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import NamedTuple

BOUNDS_SECONDS = (
    *(0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5),
    *(1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, 1800.0),
)

Durations = tuple[Sequence[int], float]
"""How many were up to each bound and above the one before, then above all; and their sum."""


class Histogram:
    __slots__ = ("counts", "total_seconds")

    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS_SECONDS) + 1)
        self.total_seconds = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(BOUNDS_SECONDS, seconds)] += 1
        self.total_seconds += seconds

    def read(self) -> Durations:
        return tuple(self.counts), self.total_seconds


class Measures:
    def __init__(self) -> None:
        self.commits = Histogram()
        self.failed_commits = 0


class Reading(NamedTuple):
    """The measures at one moment. The order of the fields is a stored format."""

    commits: Durations
    failed_commits: int
    attempts: Sequence[tuple[str, bool, Durations]]
    """From an attempt's handing to a worker until its end."""
    running_attempts: int
    resident_runs: int
    processes: int
    mailbox_messages: int
    deepest_mailbox: int
    mailboxes: Mapping[str, int]
    """The depth of each supervised process that has a name."""
    restarts: Mapping[str, int]
    """By the supervisor's name, with an empty one for all that have none."""
