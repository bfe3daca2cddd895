"""What a run waits for, and since when."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import Any

import attrs

from aion_actors.history.unhandled import Unhandled
from aion_actors.model import events
from aion_actors.model.events import Event
from aion_actors.model.failures import describe_failure, traceback_of
from aion_actors.model.status import Status
from aion_actors.model.times import to_datetime


@attrs.define
class Wait:
    """One thing that a run has open.

    `kind` is ``activity``, ``timer``, ``timeout``, ``child``, ``entity``, ``signal``, ``condition``
    or, for an idle entity, ``message``. `due_at` is a timer's, or an activity's next attempt's.
    An undo that cannot start yet has, in `held_by`, the activities that must stop first.
    """

    kind: str
    name: str | None
    since: datetime
    due_at: datetime | None = None
    attempt: int | None = None
    last_failure: str | None = None
    last_heartbeat: Any = None
    last_traceback: str | None = None
    held_by: list[str] = attrs.Factory(list)


@attrs.frozen
class Description:
    """`since` is when the run got its status, and `reason` and `traceback` explain a bad one."""

    id: str
    run_id: str
    workflow_type: str
    version: int
    status: Status
    started_at: datetime
    since: datetime
    waiting_for: list[Wait]
    attributes: dict[str, Any]
    pending_signals: int
    event_count: int
    cancel_requested: bool
    reason: str | None
    traceback: str | None
    unhandled: list[Unhandled]


def open_steps(
    history: Iterable[Event], heartbeat: Callable[[int], Any], held: Mapping[int, list[str]]
) -> list[Wait]:
    """The steps of a history that have been neither answered nor cancelled."""
    waits: dict[int, Wait] = {}
    failures: dict[int, events.ActivityAttemptFailed] = {}
    for event in history:
        match event:
            case events.ActivityScheduled():
                waits[event.ordinal] = Wait("activity", event.name, event.recorded_at, attempt=1)
            case events.TimerStarted():
                kind = "timeout" if event.is_timeout else "timer"
                waits[event.ordinal] = Wait(kind, event.name, event.recorded_at, event.due_at)
            case events.ChildWorkflowStarted() | events.ChildWorkflowJoined():
                waits[event.ordinal] = Wait("child", event.child_id, event.recorded_at)
            case events.EntityMessageSent():
                waits[event.ordinal] = Wait("entity", event.target_id, event.recorded_at)
            case events.ActivityStarted() if event.ordinal in waits:
                waits[event.ordinal].attempt, waits[event.ordinal].due_at = event.attempt, None
            case events.ActivityAttemptFailed() if event.ordinal in waits:
                waits[event.ordinal].due_at = event.due_at
                failures[event.ordinal] = event
            case events.WorkflowRetried():
                for ordinal, due in event.deadlines:
                    if ordinal in waits:
                        waits[ordinal].due_at = to_datetime(due)
            case events.Answer():
                waits.pop(event.ordinal, None)
            case events.Command():
                waits.pop(getattr(event, "target", 0), None)
    for ordinal, wait in waits.items():
        if wait.kind == "activity":
            wait.last_heartbeat, wait.held_by = heartbeat(ordinal), held.get(ordinal, [])
        if (failed := failures.get(ordinal)) is not None:
            wait.last_failure = describe_failure(failed.failure_data)
            wait.last_traceback = traceback_of(failed.failure_data)
    return list(waits.values())


def explanation(event: Event) -> tuple[str | None, str | None]:
    """The reason and the traceback in the event that gave a run its status."""
    if isinstance(event, events.WorkflowFailed):
        return describe_failure(event.failure_data), traceback_of(event.failure_data)
    return getattr(event, "reason", None), getattr(event, "traceback", None) or None
