"""Finding the activity that takes the whole process down with it.

An attempt that has been cut off twice is a suspect. Suspects start in ever smaller groups, and
at last alone, with every other attempt held back. Only a death while it is alone counts against
one. A suspect's start is recorded when its turn comes, so waiting adds nothing to its record.
"""

from __future__ import annotations

import heapq
import itertools
from typing import TYPE_CHECKING, NamedTuple

from aion_actors.engine.attempt import Attempt
from aion_actors.engine.crashes import KillsTheProcess
from aion_actors.history.ledger import OpenActivity
from aion_actors.model import events
from aion_actors.runtime.alarms import Alarm

if TYPE_CHECKING:
    from aion_actors.engine.activities import Activities
    from aion_actors.engine.node import Node

# How many start together, for each cut-off start short of being alone. Most of a backlog that
# outlives a few kills is innocent, and the wide group lets it through at nearly full speed.
_WIDTHS = (1, 4, 32)
_ALONE_AFTER_STARTS = 4

# How long the others wait for suspects. It doubles with each further cut-off start, so that
# one that is slow to kill is in the end left alone for long enough.
_PATIENCE_SECONDS = 2.0
_MOST_DOUBLINGS = 8

_GATHERING_ROUNDS = 1000


class _Suspect(NamedTuple):
    """In the order of their turns: the one that began last before a death is the likeliest."""

    width: int
    recency: int
    number: int
    patience_seconds: float
    attempt: Attempt


class Suspects:
    def __init__(self, node: Node, activities: Activities) -> None:
        self._node = node
        self._activities = activities
        self._limit = node.settings.max_activity_crashes
        self._alone_after = min(_ALONE_AFTER_STARTS, (self._limit or 0) - 1)
        self._could_be_alone = (self._limit or 0) - self._alone_after
        # Whether `advance` has anything to do, and whether other attempts must go to `hold`.
        self.active = self.holding = False
        self._waiting: list[_Suspect] = []
        self._numbers = itertools.count()
        self._started: list[_Suspect] = []
        self._alone: Attempt | None = None
        self._held: list[Attempt] = []
        self._rounds = 0
        # Each time that patience runs out, twice as many start, so none waits for long.
        self._doublings = 0
        self._alarm: Alarm | None = None
        self._overdue = False

    def suspects(self, wanted: OpenActivity) -> bool:
        """Whether an attempt that was cut off has to wait its turn. Raises if it may not run."""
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
        self.holding |= width == 1 and not self._doublings
        self.active = True
        self._activities.ring()

    def hold(self, attempt: Attempt) -> bool:
        """While `holding`: keep an attempt for later, unless it is a suspect whose turn it is."""
        if any(attempt is each.attempt for each in self._started):
            return False
        self._held.append(attempt)
        self._activities.ring()
        return True

    def gathering(self) -> bool:
        """Whether start-up's replays may yet bring a likelier suspect than those at hand."""
        self._rounds += 1
        if not self._node.scheduler.ready:
            self._rounds = _GATHERING_ROUNDS
        return self._rounds < _GATHERING_ROUNDS

    def advance(self) -> None:
        """Start those whose turn has come."""
        is_wanted = self._activities.is_wanted
        self._started = [each for each in self._started if is_wanted(each.attempt)]
        if self._alone is not None and not is_wanted(self._alone):
            self._alone = None
        if self._overdue and (self._next() or self._held):
            self._stop_waiting()
        self._admit()
        head = self._next()
        if head is None and not self._started:
            self._node.scheduler.alarms.cancel(self._alarm)
            self._alarm, self._overdue, self._doublings = None, False, 0
        self.holding = self._alone is not None or (head is not None and self._width(head) == 1)
        self.active = bool(head or self._started or self._held)
        if self._held and not self.holding:
            # Not before it is on record that the suspect has company.
            self._node.commits.after(self._let_go)

    def _admit(self) -> None:
        journal, group = self._node.journal, []
        room = min(map(self._width, self._started), default=None)
        try:
            # One that is being cancelled stays in line until that has been committed.
            while (head := self._next()) and self._activities.is_wanted(head.attempt):
                width = self._width(head)
                room = width if room is None else min(room, width)
                if len(self._started) >= room or (
                    width == 1 and self._activities.workers.under_way
                ):
                    if self._alarm is None:
                        self._wait(head.patience_seconds)
                    break
                stream = journal.find_open(head.attempt.workflow_id)
                heapq.heappop(self._waiting)
                if stream is not None:
                    # Another suspect of this run must be given the same stream.
                    journal.touch(stream)
                    group.append((stream, head.attempt, width == 1))
                    self._started.append(head)
                    self._wait(head.patience_seconds)
        finally:
            # Backwards, so that if the process dies now, the first of them is the next to go first.
            for stream, attempt, alone in reversed(group):
                self._activities.begin(stream, attempt)
                if alone:
                    self._alone = attempt
                    journal.append(stream, events.ActivityIsolated(attempt._ordinal, True))

    def _stop_waiting(self) -> None:
        journal, alone = self._node.journal, self._alone
        if alone is not None and (stream := journal.find_open(alone.workflow_id)) is not None:
            journal.append(stream, events.ActivityIsolated(alone._ordinal, False))
        self._started, self._alone, self._alarm, self._overdue = [], None, None, False
        self._doublings += 1

    def _let_go(self) -> None:
        held, self._held = self._held, []
        for attempt in held:
            if not attempt.cancelled:
                self._activities.dispatch(attempt)

    def _next(self) -> _Suspect | None:
        waiting = self._waiting
        while waiting and not self._activities.is_open(waiting[0].attempt):
            heapq.heappop(waiting)
        return waiting[0] if waiting else None

    def _width(self, suspect: _Suspect) -> int:
        return suspect.width << self._doublings

    def _wait(self, seconds: float) -> None:
        alarms = self._node.scheduler.alarms
        alarms.cancel(self._alarm)
        self._alarm, self._overdue = alarms.after(seconds, self._lose_patience), False

    def _lose_patience(self) -> None:
        self._overdue = True
        self._activities.ring()
