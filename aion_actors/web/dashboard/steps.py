"""A run's steps with their times, built up from its events. Times are microseconds since 1970."""

from __future__ import annotations

from dataclasses import dataclass, field

from aion_actors.model import events
from aion_actors.model.events import Event
from aion_actors.model.failures import describe_failure
from aion_actors.operations.machines import machine_snapshot

MAX_PHASES = 41
_NOTE_CHARACTERS = 200
_BAD_ANSWERS = (
    events.ActivityFailed,
    events.ChildWorkflowFailed,
    events.ChildWorkflowRefused,
    events.EntityFailed,
    events.PromiseRejected,
    events.SignalRefused,
)
_MARKS: dict[type[Event], tuple[str, str]] = {
    events.WorkflowCancelRequested: ("cancel requested", "cancelled"),
    events.WorkflowCancelled: ("cancelled", "cancelled"),
    events.WorkflowCompleted: ("completed", "done"),
    events.WorkflowContinuedAsNew: ("continued as new", "done"),
    events.WorkflowFailed: ("failed", "failed"),
    events.WorkflowTerminated: ("terminated", "failed"),
    events.WorkflowTimedOut: ("timed out", "failed"),
}
_NOT_DRAWN = (events.ArgumentsReplaced, events.PatchMarked, events.SearchAttributesUpdated)
_ENDINGS = _MARKS.keys() - {events.WorkflowCancelRequested}


@dataclass(slots=True)
class Step:
    """`outcome` is ``open``, ``done``, ``failed`` or ``cancelled``, and `link` another run's id.

    Each of an activity's `phases` is a state and the time at which it began. `idle` is how
    much of the step's time its run lay ended, before a retry.
    """

    kind: str
    name: str
    seq: int
    start: int
    end: int | None = None
    outcome: str = "open"
    link: str | None = None
    due: int | None = None
    attempts: int = 0
    idle: int = 0
    note: str | None = None
    phases: list[tuple[str, int]] = field(default_factory=list)

    def enter(self, state: str, at: int) -> None:
        self.phases.append((state, at))
        if len(self.phases) > MAX_PHASES:
            self.phases[:2] = [("earlier", self.start)]

    def close(self, outcome: str, at: int) -> None:
        self.outcome, self.end, self.due = outcome, at, None


class Steps:
    """Give `add` each event in order, and `pass_over` each that a retry has abandoned."""

    def __init__(self) -> None:
        self.all: list[Step] = []
        self.first_at = self.last_at = 0
        self.ended = False
        self._by_ordinal: dict[int, Step] = {}
        self._updates: dict[int, Step] = {}
        self._halt: Step | None = None
        self._state: Step | None = None

    def pass_over(self, event: Event) -> None:
        """Take in only the time of an event."""
        # A clock that was set back must not give a step a negative length.
        before, self.last_at = self.last_at, max(event.recorded_microseconds, self.last_at)
        if not isinstance(event, events.WorkflowRetried):
            return
        for step in filter(
            None, [*self._by_ordinal.values(), *self._updates.values(), self._state]
        ):
            if step.kind == "activity":
                # Its attempts start over, and the earlier ones are abandoned.
                step.start, step.phases = self.last_at, [("queued", self.last_at)]
            else:
                step.idle += self.last_at - before

    def add(self, event: Event) -> None:
        self.pass_over(event)
        at = self.last_at
        self.first_at = self.first_at or at
        if (state := _state_entered_by(event)) is not None:
            self._leave_state(at)
            self._state = Step("state", state, event.seq, at)
            self.all.append(self._state)
        elif (begun := _begun_by(event, at)) is not None:
            self.all.append(begun)
            if isinstance(event, events.Command) and begun.end is None:
                self._by_ordinal[event.ordinal] = begun
            elif isinstance(event, events.UpdateRequested):
                self._updates[event.seq] = begun
        elif isinstance(event, events.UpdateCompleted):
            if step := self._updates.pop(event.request_seq, None):
                step.close("failed" if event.failed else "done", at)
                step.note = _failure(event.data) if event.failed else None
        elif event.family is events.Family.WORKFLOW:
            self._follow_run(event, at)
        else:
            self._follow_step(event, at)

    def _leave_state(self, at: int) -> None:
        if self._state is not None and self._state.end is None:
            self._state.close("done", at)

    def _follow_step(self, event: Event, at: int) -> None:
        ordinal = getattr(event, "target" if isinstance(event, events.Command) else "ordinal", 0)
        if (step := self._by_ordinal.get(ordinal)) is None:
            return
        match event:
            case events.ActivityStarted():
                step.attempts, step.due = event.attempt, None
                step.enter("running", at)
            case events.ActivityAttemptFailed():
                step.note, step.due = _failure(event.failure_data), event.due_microseconds
                if step.phases:
                    step.phases[-1] = ("failed", step.phases[-1][1])
                step.enter("backoff", at)
            case events.ActivityInterrupted():
                step.enter("queued", at)
            case _ if isinstance(event, _BAD_ANSWERS):
                step.note = _failure(event.failure_data)
                step.close("failed", at)
            case (
                events.ActivityCancelled()
                | events.TimerCancelled()
                | events.PromiseCancelled()
                | events.ChildWorkflowCancelled()
                | events.ChildWorkflowCancelRequested()
            ):
                step.close("cancelled", at)
            case events.Answer() | events.WithTimeoutCompleted():
                step.close("done", at)
        if step.end is not None:
            del self._by_ordinal[ordinal]

    def _follow_run(self, event: Event, at: int) -> None:
        if isinstance(event, _NOT_DRAWN):
            return
        delay = self._halt if self._halt and self._halt.name == "delayed" else None
        if delay is not None and isinstance(event, events.WorkflowQueued) and event.is_delayed:
            # A debounced run is put off many times, and that is one wait.
            delay.due = event.deadline_microseconds
            return
        if self._halt is not None and not isinstance(event, events.WorkflowCancelRequested):
            self._halt.close("failed" if self._halt.name == "stalled" else "done", at)
            self._halt = None
        note = (getattr(event, "reason", None) or "")[:_NOTE_CHARACTERS] or None
        if isinstance(event, events.WorkflowPaused | events.WorkflowStalled):
            name = "paused" if isinstance(event, events.WorkflowPaused) else "stalled"
            self._halt = Step("run", name, event.seq, at, note=note)
            self.all.append(self._halt)
        elif isinstance(event, events.WorkflowQueued):
            name = "delayed" if event.is_delayed else f"queued in {event.queue}"
            due = event.deadline_microseconds if event.is_delayed else None
            self._halt = Step("run", name, event.seq, at, due=due, phases=[("queued", at)])
            self.all.append(self._halt)
        elif isinstance(event, events.WorkflowRetried):
            name = "forked" if isinstance(event, events.WorkflowForked) else "retried"
            self.all.append(Step("run", name, event.seq, at, at, "done"))
            self.ended = False
            if self._state is not None:
                self._state.outcome, self._state.end = "open", None
            for ordinal, due in event.deadlines:
                if ordinal in self._by_ordinal:
                    self._by_ordinal[ordinal].due = due
        elif type(event) in _MARKS:
            name, outcome = _MARKS[type(event)]
            if isinstance(event, events.WorkflowFailed):
                note = _failure(event.failure_data)
            self.all.append(Step("run", name, event.seq, at, at, outcome, note=note))
            self.ended = type(event) in _ENDINGS
            if self.ended:
                self._leave_state(at)


def _state_entered_by(event: Event) -> str | None:
    """A machine that starts from a snapshot is in a state already."""
    if isinstance(event, events.StateEntered):
        return event.name
    snapshot = machine_snapshot(event)
    return None if snapshot is None else snapshot["state"]


def _begun_by(event: Event, at: int) -> Step | None:
    seq = event.seq
    match event:
        case events.ActivityScheduled():
            return Step("activity", event.name, seq, at, phases=[("queued", at)])
        case events.TimerStarted():
            name = event.name or ("timeout" if event.is_timeout else "sleep")
            return Step("timer", name, seq, at, due=event.due_microseconds)
        case events.ChildWorkflowStarted():
            return Step("child", event.workflow_type, seq, at, link=event.child_id)
        case events.ChildWorkflowJoined():
            return Step("child", "join", seq, at, link=event.child_id)
        case events.ChildWorkflowStopRequested():
            name = "terminate" if event.terminate else "cancel"
            return Step("child", name, seq, at, at, "done", link=event.child_id)
        case events.PromiseCreated():
            return Step("promise", f"#{event.ordinal}", seq, at)
        case events.ValueRecorded():
            return Step("value", event.name, seq, at, at, "done")
        case events.SignalReceived():
            return Step("signal", event.name, seq, at, at, "done", link=event.sender)
        case events.SignalSetAside() | events.SignalSkipped():
            note = event.problem[:_NOTE_CHARACTERS]
            return Step("signal", f"{event.name} (did not fit)", seq, at, at, "failed", note=note)
        case events.SignalSent():
            return Step("signal", f"send {event.name}", seq, at, link=event.target_id)
        case events.UpdateRequested():
            return Step("update", event.name, seq, at, link=event.caller and event.caller[0])
        case events.EntityMessageSent():
            return Step("update", f"send to {event.workflow_type}", seq, at, link=event.target_id)
    return None


def _failure(data: bytes) -> str:
    return describe_failure(data)[:_NOTE_CHARACTERS]
