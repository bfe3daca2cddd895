"""Crash quarantine: finding the activity that takes the whole process down with it.

An attempt that has been cut off twice is a suspect. Suspects start in ever smaller groups, and
at last alone, with every other attempt held back. Only a death while it is alone counts against
one. A suspect's start is recorded when its turn comes, so waiting adds nothing to its record.
"""

from __future__ import annotations

import heapq
import itertools
import math
from typing import NamedTuple

from aion_actors.core.attempts import OpenAttempts, begin
from aion_actors.core.batch import Batch, BatchJournal
from aion_actors.history.pending_steps import OpenActivity
from aion_actors.model import events
from aion_actors.protocol.attempts import Attempt, Progress
from aion_actors.runtime.clock import Clock
from aion_actors.workflow.crashes import KillsTheProcess

# How many start together, for each cut-off start short of being alone. Most of a backlog that
# outlives a few kills is innocent, and the wide group lets it through at nearly full speed.
_WIDTHS = (1, 4, 32)
_ALONE_AFTER_STARTS = 4

# How long the others wait for suspects. It doubles with each further cut-off start, so that
# one that is slow to kill is in the end left alone for long enough.
_PATIENCE_SECONDS = 2.0
_MOST_DOUBLINGS = 8

_GATHERING_STEPS = 1000


class _Suspect(NamedTuple):
    """In the order of their turns: the one that began last before a death is the likeliest."""

    width: int
    recency: int
    number: int
    patience_seconds: float
    attempt: Attempt


class Quarantine:
    """`limit` is the setting `max_activity_crashes`."""

    def __init__(
        self,
        journal: BatchJournal,
        attempts: OpenAttempts,
        workers: Progress,
        clock: Clock,
        limit: int | None,
    ) -> None:
        self._journal, self._is_open, self._workers = journal, attempts.is_open, workers
        self._clock, self._limit = clock, limit
        self._alone_after = min(_ALONE_AFTER_STARTS, (limit or 0) - 1)
        self._could_be_alone = (limit or 0) - self._alone_after
        self.is_active = False
        """Whether `advance` has anything to do."""
        self._due = math.inf
        self._is_holding = False
        self._waiting: list[_Suspect] = []
        self._numbers = itertools.count()
        self._started: list[_Suspect] = []
        self._alone: Attempt | None = None
        self._held: list[Attempt] = []
        self._steps = 0
        # Each time that patience runs out, twice as many start, so none waits for long.
        self._doublings = 0

    @property
    def due(self) -> float:
        """When the others, if there are any, stop waiting for the suspects that have started."""
        return self._due if self._waiting or self._held else math.inf

    def suspects(self, wanted: OpenActivity) -> bool:
        """Return whether a cut-off attempt must wait its turn. Raises if it may not run."""
        if self._limit is None:
            return False
        # Half of those that could have been alone: the rest may have gone on finding it.
        if wanted.starts >= self._limit and 2 * wanted.starts_alone >= self._could_be_alone:
            raise KillsTheProcess(wanted.command.name, wanted.starts)
        return self._alone_after - wanted.starts < len(_WIDTHS)

    def add(self, attempt: Attempt, wanted: OpenActivity) -> None:
        beyond = wanted.starts - self._alone_after
        width = _WIDTHS[max(-beyond, 0)]
        patience = _PATIENCE_SECONDS * 2 ** min(max(beyond, 0), _MOST_DOUBLINGS)
        recency = -wanted.started_microseconds
        heapq.heappush(
            self._waiting, _Suspect(width, recency, next(self._numbers), patience, attempt)
        )
        self._is_holding |= width == 1 and not self._doublings
        self.is_active = True

    def hold_back(self, batch: Batch) -> None:
        """While a suspect is to run alone, take all other attempts out of the batch's starts."""
        if self._is_holding:
            suspects = {each.attempt for each in self._started}
            self._held += [each for each in batch.starts if each not in suspects]
            batch.starts = [each for each in batch.starts if each in suspects]

    def note_admission(self, key: tuple[str, int]) -> None:
        """A queue has let in that attempt, so a suspect that was alone is so no longer."""
        if self._alone is not None and self._alone.key != key and self._is_open(self._alone):
            self._stop_waiting()

    def advance(self, *, runs_are_replaying: bool) -> None:
        """Start those whose turn has come."""
        # Start-up's replays may yet bring a likelier suspect than those at hand.
        self._steps = self._steps + 1 if runs_are_replaying else _GATHERING_STEPS
        if self._steps < _GATHERING_STEPS:
            self._journal.notify()
            return
        self._started = [each for each in self._started if self._is_open(each.attempt)]
        if self._alone is not None and not self._is_open(self._alone):
            self._alone = None
        if self._due <= self._clock.monotonic() + 1e-6 and (self._next() or self._held):
            self._stop_waiting()
        self._admit()
        head = self._next()
        if head is None and not self._started:
            self._due, self._doublings = math.inf, 0
        self._is_holding = self._alone is not None or (head is not None and self._width(head) == 1)
        if not self._is_holding:
            self._journal.batch.starts += filter(self._is_open, self._held)
            self._held = []
        self.is_active = bool(head or self._started or self._held)

    def _admit(self) -> None:
        journal, group = self._journal, []
        room = min(map(self._width, self._started), default=None)
        while head := self._next():
            width = self._width(head)
            room = width if room is None else min(room, width)
            has_company = self._workers.under_way or journal.batch.admitted
            if len(self._started) >= room or (width == 1 and has_company):
                if self._due == math.inf:
                    self._due = self._clock.monotonic() + head.patience_seconds
                break
            stream = journal.find_open(head.attempt.workflow_id)
            heapq.heappop(self._waiting)
            if stream is not None:
                # Another suspect of this run must be given the same stream.
                journal.touch(stream)
                group.append((stream, head.attempt, width == 1))
                self._started.append(head)
                self._due = self._clock.monotonic() + head.patience_seconds
        # Backwards, so that if the process dies now, the first of them is the next to go first.
        for stream, attempt, alone in reversed(group):
            begin(journal, stream, attempt)
            if alone:
                self._alone = attempt
                journal.append(stream, events.ActivityIsolated(attempt.key[1], True))

    def _stop_waiting(self) -> None:
        journal, alone = self._journal, self._alone
        if alone is not None and (stream := journal.find_open(alone.workflow_id)) is not None:
            journal.append(stream, events.ActivityIsolated(alone.key[1], False))
        self._started, self._alone, self._due = [], None, math.inf
        self._doublings += 1

    def _next(self) -> _Suspect | None:
        waiting = self._waiting
        while waiting and not self._is_open(waiting[0].attempt):
            heapq.heappop(waiting)
        return waiting[0] if waiting else None

    def _width(self, suspect: _Suspect) -> int:
        return suspect.width << self._doublings
