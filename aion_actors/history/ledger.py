"""The steps of a run that are still open, going by all that is recorded, revealed or not."""

from __future__ import annotations

import attrs

from aion_actors.model import events
from aion_actors.model.events import Event

_CLOSES_ITS_TARGET = {events.ActivityCancelled, events.TimerCancelled, events.WithTimeoutCompleted}
_ABOUT_STARTS = {events.ActivityInterrupted, events.ActivityIsolated, events.WorkflowStalled}


@attrs.define
class OpenActivity:
    """An activity without a result. `attempt` is the one that runs now or comes next."""

    command: events.ActivityScheduled
    attempt: int = 1
    starts: int = 0
    """How often it has been started since an attempt last ended, or an engine stopped cleanly."""
    starts_alone: int = 0
    started_microseconds: int = 0


class Ledger:
    """Open activities and children, and the due times of open timers and retries, by ordinal."""

    __slots__ = ("activities", "backing_off", "children", "due", "joins")

    def __init__(self) -> None:
        self.activities: dict[int, OpenActivity] = {}
        # Each child's id and parent-close policy. Those of an earlier run are below zero.
        self.children: dict[int, tuple[str, str]] = {}
        # The id that each join or entity call waits for.
        self.joins: dict[int, str] = {}
        self.due: dict[int, int] = {}
        self.backing_off = 0

    @property
    def busy(self) -> bool:
        """Whether an attempt should be running now."""
        return len(self.activities) > self.backing_off

    def apply(self, event: Event) -> tuple[int, int] | None:
        """Take in the next event; return the ordinal and due time of a deadline that it ends."""
        kind = type(event)
        if type(event) is events.ActivityScheduled:
            self.activities[event.ordinal] = OpenActivity(event)
        elif type(event) is events.ActivityStarted:
            if (started := self.activities.get(event.ordinal)) is not None:
                started.starts += 1
                started.started_microseconds = event.recorded_microseconds
            return self._clear_deadline(event.ordinal) if self.backing_off else None
        elif isinstance(event, events.Answer):
            return self._close(event.ordinal)
        elif kind in _CLOSES_ITS_TARGET:
            return self._close(event.target)  # type: ignore[attr-defined]
        elif type(event) is events.ChildWorkflowStarted:
            self.children[event.ordinal] = (event.child_id, event.on_parent_close)
        elif type(event) is events.ChildWorkflowJoined:
            self.joins[event.ordinal] = event.child_id
        elif type(event) is events.EntityMessageSent:
            self.joins[event.ordinal] = event.target_id
        elif type(event) is events.WorkflowStarted:
            if event.timeout_microseconds is not None:
                self.due[0] = event.recorded_microseconds + event.timeout_microseconds
            for index, child in enumerate(event.children, 1):
                self.children[-index] = child
        elif type(event) is events.WorkflowRetried:
            self.due.update(event.deadlines)
        elif type(event) is events.TimerStarted:
            self.due[event.ordinal] = event.due_microseconds
        elif type(event) is events.ActivityAttemptFailed and event.ordinal in self.activities:
            self.activities[event.ordinal].attempt = event.attempt + 1
            self.due[event.ordinal] = event.due_microseconds
            self.backing_off += 1
            self._clear_starts(event.ordinal)
        elif kind in _ABOUT_STARTS:
            self._count_starts(event)
        return None

    def _count_starts(self, event: Event) -> None:
        if type(event) is events.ActivityInterrupted:
            self._clear_starts(event.ordinal)
        elif type(event) is events.ActivityIsolated and event.ordinal in self.activities:
            self.activities[event.ordinal].starts_alone += 1 if event.alone else -1
        elif type(event) is events.WorkflowStalled and event.needs_retry:
            for ordinal in self.activities:
                self._clear_starts(ordinal)

    def _clear_starts(self, ordinal: int) -> None:
        if (activity := self.activities.get(ordinal)) is not None:
            activity.starts = activity.starts_alone = 0

    def _close(self, ordinal: int) -> tuple[int, int] | None:
        ended = self._clear_deadline(ordinal) if self.due else None
        if self.activities.pop(ordinal, None) is None:
            self.children.pop(ordinal, None)
            self.joins.pop(ordinal, None)
        return ended

    def _clear_deadline(self, ordinal: int) -> tuple[int, int] | None:
        due = self.due.pop(ordinal, None)
        if due is None:
            return None
        if ordinal in self.activities:
            self.backing_off -= 1
        return ordinal, due
