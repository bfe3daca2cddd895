"""The steps of a run that are still open, going by all that is recorded, revealed or not."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs

from aion_actors.history.chunks import EVENT_CLASSES
from aion_actors.model import events
from aion_actors.model.events import Event


@attrs.define
class OpenActivity:
    """An activity without a result. `attempt` is the one that runs now or comes next."""

    command: events.ActivityScheduled
    attempt: int = 1
    starts: int = 0
    """How often it has been started since an attempt last ended, or an engine stopped cleanly."""
    starts_alone: int = 0
    started_microseconds: int = 0
    idle_microseconds: int = 0
    """The sum of the delays between its attempts."""
    retry_seqs: tuple[int, ...] = ()
    """The numbers of the events of its latest failed attempt, and of the start of the next."""


class PendingSteps:
    """Open activities and children, and the due times of open timers and retries, by ordinal."""

    __slots__ = ("activities", "backing_off", "children", "due", "joins", "promises")

    def __init__(self) -> None:
        self.activities: dict[int, OpenActivity] = {}
        # Each child's id and parent-close policy. Those of an earlier run are below zero.
        self.children: dict[int, tuple[str, str]] = {}
        # The id that each join or entity call waits for.
        self.joins: dict[int, str] = {}
        self.promises: dict[int, events.PromiseCreated] = {}
        self.due: dict[int, int] = {}
        self.backing_off = 0

    @property
    def busy(self) -> bool:
        """Whether an attempt should be running now."""
        return len(self.activities) > self.backing_off

    def apply(self, event: Event) -> tuple[int, int] | None:
        """Take in the next event; return the ordinal and due time of a deadline that it ends."""
        effect = CHANGES.get(type(event))
        return None if effect is None else effect(self, event)

    def _schedule(self, event: events.ActivityScheduled) -> None:
        self.activities[event.ordinal] = OpenActivity(event)

    def _start(self, event: events.ActivityStarted) -> tuple[int, int] | None:
        if (started := self.activities.get(event.ordinal)) is not None:
            started.starts += 1
            if started.retry_seqs:
                started.retry_seqs = (started.retry_seqs[0], event.seq)
            started.started_microseconds = event.recorded_microseconds
        return self._clear_deadline(event.ordinal) if self.backing_off else None

    def _back_off(self, event: events.ActivityAttemptFailed) -> None:
        if event.ordinal in self.activities:
            activity = self.activities[event.ordinal]
            activity.attempt, activity.retry_seqs = event.attempt + 1, (event.seq,)
            activity.idle_microseconds += max(
                event.due_microseconds - event.recorded_microseconds, 0
            )
            self.due[event.ordinal] = event.due_microseconds
            self.backing_off += 1
            self._clear_starts(event.ordinal)

    def _answer(self, event: events.Answer) -> tuple[int, int] | None:
        return self._close(event.ordinal)

    def _close_target(self, event: events.TimerCancelled) -> tuple[int, int] | None:
        return self._close(event.target)

    def _spawn(self, event: events.ChildWorkflowStarted) -> None:
        self.children[event.ordinal] = (event.child_id, event.on_parent_close)

    def _join(self, event: events.ChildWorkflowJoined) -> None:
        self.joins[event.ordinal] = event.child_id

    def _promise(self, event: events.PromiseCreated) -> None:
        self.promises[event.ordinal] = event

    def _call(self, event: events.EntityMessageSent) -> None:
        self.joins[event.ordinal] = event.target_id

    def _begin(self, event: events.WorkflowStarted) -> None:
        if event.timeout_microseconds is not None:
            self.due[0] = event.recorded_microseconds + event.timeout_microseconds
        for index, child in enumerate(event.children, 1) if event.children else ():
            self.children[-index] = child

    def _replace_deadline(self, event: events.WorkflowQueued | events.WorkflowAdmitted) -> None:
        self.due.pop(0, None)
        if event.deadline_microseconds is not None:
            self.due[0] = event.deadline_microseconds

    def _retry(self, event: events.WorkflowRetried) -> None:
        self.due.update(event.deadlines)

    def _set_timer(self, event: events.TimerStarted) -> None:
        self.due[event.ordinal] = event.due_microseconds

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
            self.promises.pop(ordinal, None)
        return ended

    def _clear_deadline(self, ordinal: int) -> tuple[int, int] | None:
        due = self.due.pop(ordinal, None)
        if due is None:
            return None
        if ordinal in self.activities:
            self.backing_off -= 1
        return ordinal, due


CHANGES: dict[type[Event], Callable[[PendingSteps, Any], tuple[int, int] | None]] = {
    **{
        kind: PendingSteps._answer
        for kind in EVENT_CLASSES.values()
        if issubclass(kind, events.Answer)
    },
    events.ActivityScheduled: PendingSteps._schedule,
    events.ActivityStarted: PendingSteps._start,
    events.ActivityAttemptFailed: PendingSteps._back_off,
    events.ActivityCancelled: PendingSteps._close_target,
    events.ActivityInterrupted: PendingSteps._count_starts,
    events.ActivityIsolated: PendingSteps._count_starts,
    events.ChildWorkflowJoined: PendingSteps._join,
    events.ChildWorkflowStarted: PendingSteps._spawn,
    events.EntityMessageSent: PendingSteps._call,
    events.PromiseCancelled: PendingSteps._close_target,
    events.PromiseCreated: PendingSteps._promise,
    events.TimerCancelled: PendingSteps._close_target,
    events.TimerStarted: PendingSteps._set_timer,
    events.WithTimeoutCompleted: PendingSteps._close_target,
    events.WorkflowAdmitted: PendingSteps._replace_deadline,
    events.WorkflowForked: PendingSteps._retry,
    events.WorkflowQueued: PendingSteps._replace_deadline,
    events.WorkflowRetried: PendingSteps._retry,
    events.WorkflowStalled: PendingSteps._count_starts,
    events.WorkflowStarted: PendingSteps._begin,
}
"""What `PendingSteps.apply` does with each class of event that concerns it."""
