"""The events of a history. The order of each class's fields is the stored format."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from aion_actors.model.codec import decode
from aion_actors.model.event_bases import (
    Answer as Answer,
    Arrival as Arrival,
    Command as Command,
    Event as Event,
    Family as Family,
    HasDue,
    HasFailure,
    HasInput,
    HasPayload,
    HasResult,
    StepAddress as StepAddress,
)
from aion_actors.model.failures import decode_failure
from aion_actors.model.headers import read_headers
from aion_actors.model.value_format import Secret
from aion_actors.model.value_tree import holds_secret, load

Trace = tuple[tuple[str, str], ...]
"""A run's place in a trace, as names and W3C headers. It is empty without tracing."""

Forebear = tuple[int, str, str, str | None, bytes]
"""A run whose turns a fork has inherited: the last of them, and its workflow id, run id, parent's
id and seed."""


@attrs.define(repr=False)
class WorkflowStarted(Arrival, HasInput):
    """A run has begun, with `args` and `kwargs`.

    `schedule` names the schedule that started it, if one did. The fields from `children` to
    `cancel` are inherited from the run that continued as it.
    """

    family = Family.WORKFLOW
    workflow_type: str
    version: int
    run_id: str
    seed: bytes = attrs.field(repr=False)
    input_data: bytes
    parent: StepAddress | None
    timeout_microseconds: int | None = None
    schedule: str | None = None
    continue_after_events: int = 10_000
    children: tuple[tuple[str, str], ...] = ()
    """Only in format 1: the id and the parent-close policy of each child that was still running."""
    has_backlog: bool = False
    cancel: tuple[str | None] | None = None
    """The reason of a cancel that had not been raised yet."""
    trace: Trace = ()
    snapshot_data: bytes = b""
    """If the run before it ended in a snapshot: a dict of all that this one carries on from."""
    headers_data: bytes = b""

    @property
    def headers(self) -> Mapping[str, str]:
        """The headers that the run was started with."""
        return read_headers(self.headers_data)


@attrs.define(repr=False)
class WorkflowCompleted(Command, HasResult):
    """The code has returned `result`."""

    family = Family.WORKFLOW
    result_data: bytes


@attrs.define(repr=False)
class WorkflowFailed(Command, HasFailure):
    """The code has raised `failure`.

    `cause_seq` numbers the arrival that the failure came of, if it came of one.
    """

    family = Family.WORKFLOW
    failure_data: bytes
    cause_seq: int | None = None
    cleaned_up: bool = False
    """Whether the code took steps while the failure was on its way out."""


@attrs.define(repr=False)
class WorkflowCancelled(Command):
    """`Cancelled` left the workflow's code."""

    family = Family.WORKFLOW
    reason: str | None


@attrs.define(repr=False)
class WorkflowCancelRequested(Arrival):
    """Somebody has asked the run to stop, for that `reason`."""

    family = Family.WORKFLOW
    reason: str | None


@attrs.define(repr=False)
class WorkflowContinuedAsNew(Command, HasInput):
    """The run has ended, and a new run of its id begins with `args` and `kwargs`.

    With a snapshot, the run's events are dropped, and this one with them.
    """

    family = Family.WORKFLOW
    input_data: bytes
    snapshot_data: bytes = b""


@attrs.define(repr=False)
class WorkflowTimedOut(Event):
    """The run has been ended by a timeout. It has a `reason` unless that was its own."""

    family = Family.WORKFLOW
    reason: str | None = None


@attrs.define(repr=False)
class WorkflowQueued(Event):
    """The run waits: if it `is_delayed` for a time, and otherwise for a place in its queue."""

    family = Family.WORKFLOW
    queue: str | None
    group: str | None
    priority: int
    is_delayed: bool
    deadline_microseconds: int | None
    """The end of the delay, or of the ``queue_timeout``."""


@attrs.define(repr=False)
class WorkflowAdmitted(Event):
    """The run's wait is over. If it `is_first`, none of its code has run yet."""

    family = Family.WORKFLOW
    is_first: bool
    deadline_microseconds: int | None
    """The end of the run's own timeout."""


@attrs.define(repr=False)
class ArgumentsReplaced(Event, HasInput):
    """A later debounced call has given its own arguments to a run whose code has not begun."""

    family = Family.WORKFLOW
    input_data: bytes


@attrs.define(repr=False)
class WorkflowPaused(Event):
    """None of the run's code runs until it is resumed."""

    family = Family.WORKFLOW


@attrs.define(repr=False)
class WorkflowResumed(Event):
    """A paused run goes on."""

    family = Family.WORKFLOW


@attrs.define(repr=False)
class WorkflowRetried(Event):
    """Begins a run that takes over the events of the one before, less those abandoned."""

    family = Family.WORKFLOW
    run_id: str
    abandoned: tuple[tuple[int, int], ...]
    """Ranges of event numbers, both ends included."""
    deadlines: tuple[tuple[int, int], ...]
    """The ordinal and the due time of each open timer. The ordinal 0 is the run's timeout."""
    clears_cancel: bool = False
    """Whether it withdraws the cancel that the run was started with."""
    trace: Trace = ()
    forebears: tuple[Forebear, ...] = attrs.field(default=(), repr=False)
    """In a fork, oldest first: whom the code takes itself for in the turns that it inherits."""


@attrs.define(repr=False)
class WorkflowForked(WorkflowRetried):
    """Begins a fork's run. The events before it are copies of those of another workflow id."""


@attrs.define(repr=False)
class EventOmitted(Event):
    """Stands for an event that a fork has not inherited, so that later ones keep their numbers."""

    family = Family.WORKFLOW


FirstEvent = WorkflowStarted | WorkflowRetried


@attrs.define(repr=False)
class PatchMarked(Command):
    """The code has taken the new branch of ``ctx.patched(name)``."""

    family = Family.WORKFLOW
    name: str


@attrs.define(repr=False)
class ValueRecorded(Command, HasResult):
    """What a NIF has computed, so that a replay need not."""

    family = Family.WORKFLOW
    name: str
    result_data: bytes


@attrs.define(repr=False)
class StateEntered(Command):
    """A state machine has gone to the state `name`.

    `signal` led there from `previous`, or else that state's timeout did. The first state has
    neither, and lists all the `states` that the code names.
    """

    family = Family.WORKFLOW
    name: str
    previous: str | None
    signal: str | None
    states: tuple[str, ...] = ()


@attrs.define(repr=False)
class SearchAttributesUpdated(Command):
    """The code has changed the run's search attributes."""

    family = Family.WORKFLOW
    attributes_data: bytes

    @property
    def attributes(self) -> dict[str, Any]:
        """Those that changed, with None for those that were removed."""
        return dict(decode(self.attributes_data))


@attrs.define(repr=False)
class WorkflowTerminated(Event):
    """The run has been ended from outside, for that `reason`, with no clean-up."""

    family = Family.WORKFLOW
    reason: str | None


@attrs.define(repr=False)
class WorkflowStalled(Event):
    """The run cannot go on. `reason` and `traceback` say why.

    One that `needs_retry` harms the other runs when it is tried, so start-up leaves it alone.
    `message_seq` numbers the signal or update that the code had in hand as it crashed, if any.
    `diverged_turn` numbers the arrival in whose turn the code left its history, if it did.
    """

    family = Family.WORKFLOW
    reason: str
    traceback: str
    needs_retry: bool = False
    message_seq: int | None = None
    diverged_turn: int | None = None


@attrs.define(repr=False)
class WorkflowRevived(Event):
    """A stalled run is being tried again."""

    family = Family.WORKFLOW


@attrs.define(repr=False)
class WorkLeftUnhandled(Command):
    """What the run has not dealt with as it ends: each item's kind, name, reason and count."""

    family = Family.WORKFLOW
    items: tuple[tuple[str, str, str, int], ...]


@attrs.define(repr=False)
class MessageDiscarded(Arrival, HasFailure):
    """The signal or update numbered `message_seq` is given up. An update's caller gets `failure`.

    It takes effect in the first turn after `after_turn`, which may be that of an earlier arrival.
    """

    family = Family.WORKFLOW
    message_seq: int
    after_turn: int
    failure_data: bytes


@attrs.define(repr=False)
class ActivityScheduled(Command, HasInput):
    """The code has called the activity `name` with `args` and `kwargs`."""

    family = Family.ACTIVITY
    name: str
    input_data: bytes


@attrs.define(repr=False)
class UndoValidated(Command, HasInput):
    """The arguments of ``saga.undo`` as validated, kept because the validators may change."""

    family = Family.ACTIVITY
    name: str
    input_data: bytes


@attrs.define(repr=False)
class ActivityStarted(Event):
    """An attempt was handed to the workers. One cut off by a stop or kill is started again."""

    family = Family.ACTIVITY
    ordinal: int
    attempt: int


@attrs.define(repr=False)
class ActivityInterrupted(Event):
    """The engine stopped in good order before the attempt had ended, or its worker has gone."""

    family = Family.ACTIVITY
    ordinal: int


@attrs.define(repr=False)
class ActivityIsolated(Event):
    """An attempt that has often been cut off is the only one running, or no longer is."""

    family = Family.ACTIVITY
    ordinal: int
    alone: bool


@attrs.define(repr=False)
class ActivityAttemptFailed(Event, HasFailure, HasDue):
    """An attempt failed, and the next is due at `due_at`."""

    family = Family.ACTIVITY
    ordinal: int
    attempt: int
    failure_data: bytes
    due_microseconds: int


@attrs.define(repr=False)
class ActivityCompleted(Answer, HasResult):
    """An activity has returned `result`."""

    family = Family.ACTIVITY
    result_data: bytes


@attrs.define(repr=False)
class ActivityFailed(Answer, HasFailure):
    """An activity has failed with `failure`, and will not be tried again."""

    family = Family.ACTIVITY
    failure_data: bytes


@attrs.define(repr=False)
class ActivityCancelled(Command):
    """The code cancelled the activity whose ordinal is `target`."""

    family = Family.ACTIVITY
    target: int


@attrs.define(repr=False)
class TimerStarted(Command, HasDue):
    """The code has set a timer for `due_at`.

    `is_timeout` marks the deadline of a timeout scope or a receive.
    """

    family = Family.TIMER
    name: str | None
    due_microseconds: int
    is_timeout: bool
    behind_microseconds: int = attrs.field(default=0, repr=False)
    """How far the clock that gave the due time was behind the recorded time."""


@attrs.define(repr=False)
class TimerFired(Answer):
    """A timer has come due."""

    family = Family.TIMER


@attrs.define(repr=False)
class TimerCancelled(Command):
    """The code cancelled the timer whose ordinal is `target`."""

    family = Family.TIMER
    target: int


@attrs.define(repr=False)
class WithTimeoutCompleted(Command):
    """The code left the timeout scope whose timer's ordinal is `target`."""

    family = Family.TIMER
    target: int
    timed_out: bool


@attrs.define(repr=False)
class SignalReceived(Arrival, HasPayload):
    """The signal `name` has arrived. `sender` is the id of the workflow that sent it, if any."""

    family = Family.SIGNAL
    name: str
    payload_data: bytes
    sender: str | None
    is_secret: bool = attrs.field(default=False, init=False, repr=False, eq=False)
    """Whether to mask the payload, as a signal of this name has turned out to hold a secret.

    That is learnt only once the event is stored, so it is set when the event is read.
    """

    @property
    def payload(self) -> Any:
        """The signal's value, as plain data."""
        value = decode(self.payload_data)
        return Secret(value) if self.is_secret else value


@attrs.define(repr=False)
class SignalSkipped(Command):
    """A receive dropped a signal whose payload did not fit. Only format 1 histories have it."""

    family = Family.SIGNAL
    name: str
    signal_seq: int
    problem: str


@attrs.define(repr=False)
class SignalSetAside(Command):
    """The payload of the signal numbered `signal_seq` did not fit a receive. The signal is kept."""

    family = Family.SIGNAL
    name: str
    signal_seq: int
    problem: str


@attrs.define(repr=False)
class SignalRestored(Command):
    """A signal that was set aside fits the run's `receive`-th receive, which takes it."""

    family = Family.SIGNAL
    name: str
    signal_seq: int
    receive: int


@attrs.define(repr=False)
class SignalValidated(Command, HasPayload):
    """What a receive built from a payload of plain data. Replay reads this."""

    family = Family.SIGNAL
    name: str
    signal_seq: int
    payload_data: bytes

    @property
    def holds_secret(self) -> bool:
        """Whether there is a `Secret` in the payload."""
        return holds_secret(load(self.payload_data))


@attrs.define(repr=False)
class SignalsOffered(Arrival):
    """The code has changed, so that a signal that was set aside fits a receive that waits."""

    family = Family.SIGNAL


@attrs.define(repr=False)
class SignalReturned(Command):
    """A wait that had taken this signal was given up before the code saw it, so it is put back."""

    family = Family.SIGNAL
    name: str
    signal_seq: int


@attrs.define(repr=False)
class SignalSent(Command, HasPayload):
    """The code has sent the signal `name`, with `payload`, to the workflow `target_id`."""

    family = Family.SIGNAL
    target_id: str
    name: str
    payload_data: bytes


@attrs.define(repr=False)
class SignalDelivered(Answer):
    """A signal that the code sent has been recorded for its target."""

    family = Family.SIGNAL


@attrs.define(repr=False)
class SignalRefused(Answer, HasFailure):
    """A signal that the code sent could not be delivered. `failure` says why."""

    family = Family.SIGNAL
    failure_data: bytes


@attrs.define(repr=False)
class ChildWorkflowStarted(Command, HasInput):
    """The code has spawned `child_id`, a run of `workflow_type`, with `args` and `kwargs`.

    A `supervised` child is a new run of its id, if that id's latest run has ended.
    """

    family = Family.CHILD
    child_id: str
    workflow_type: str
    version: int
    input_data: bytes
    on_parent_close: str = "cancel"
    supervised: bool = False
    placement: tuple[str | None, str | None, int | None, int | None] | None = None
    """The queue, group, priority and ``queue_timeout`` that it was given, if it was given any."""
    headers_data: bytes = b""
    """Its parent's, since the child may be started where the parent's start cannot be read."""


@attrs.define(repr=False)
class ChildWorkflowRunning(Arrival):
    """The supervised child of step `ordinal` has been started. That step stays open."""

    family = Family.CHILD
    ordinal: int


@attrs.define(repr=False)
class ChildWorkflowStopRequested(Command):
    """A supervisor cancels or terminates its child, and goes on waiting for that child's end."""

    family = Family.CHILD
    child_id: str
    reason: str
    terminate: bool


@attrs.define(repr=False)
class ChildWorkflowCancelRequested(Command):
    """The code cancelled `child_id`, the child of the step whose ordinal is `target`."""

    family = Family.CHILD
    target: int
    child_id: str


@attrs.define(repr=False)
class ChildWorkflowJoined(Command):
    """The code began to wait for a run by its id."""

    family = Family.CHILD
    child_id: str


@attrs.define(repr=False)
class ChildWorkflowRefused(Answer, HasFailure):
    """A spawn found its id taken, or a join found no such id."""

    family = Family.CHILD
    failure_data: bytes


@attrs.define(repr=False)
class ChildWorkflowCompleted(Answer, HasResult):
    """The run `child_id`, which the code spawned or joined, has returned `result`."""

    family = Family.CHILD
    child_id: str
    result_data: bytes


@attrs.define(repr=False)
class ChildWorkflowFailed(Answer, HasFailure):
    """The run `child_id`, which the code spawned or joined, has ended with `failure`."""

    family = Family.CHILD
    child_id: str
    failure_data: bytes


@attrs.define(repr=False)
class ChildWorkflowCancelled(Answer, HasFailure):
    """The run `child_id`, which the code spawned or joined, has been cancelled."""

    family = Family.CHILD
    child_id: str
    failure_data: bytes


@attrs.define(repr=False)
class UpdateRequested(Arrival, HasInput):
    """An update, or a message to an entity. `caller` is the step that waits for it, if one does."""

    family = Family.UPDATE
    name: str
    input_data: bytes
    key: str | None = None
    caller: StepAddress | None = None
    caller_seq: int = 0
    """The number of the caller's command, which unlike its run id outlasts a retry."""


@attrs.define(repr=False)
class UpdateCompleted(Command):
    """The end of the update numbered `request_seq`. `data` is a failure if it `failed`."""

    family = Family.UPDATE
    request_seq: int
    failed: bool
    data: bytes
    key: str | None
    caller: StepAddress | None
    caller_seq: int = 0

    @property
    def outcome(self) -> Any:
        """What the handler returned, or its failure."""
        return decode_failure(self.data, strict=False) if self.failed else decode(self.data)


@attrs.define(repr=False)
class EntityMessageSent(Command, HasInput):
    """The code has sent a message to the entity `target_id`.

    `name` is the handler's: ``handle_call`` or ``handle_cast``.
    """

    family = Family.UPDATE
    target_id: str
    workflow_type: str
    key_data: bytes
    name: str
    input_data: bytes


@attrs.define(repr=False)
class EntityAnswered(Answer, HasResult):
    """A call's result, or word that a cast was accepted."""

    family = Family.UPDATE
    result_data: bytes


@attrs.define(repr=False)
class EntityFailed(Answer, HasFailure):
    """A message that the code sent to an entity has ended in `failure`."""

    family = Family.UPDATE
    failure_data: bytes


@attrs.define(repr=False)
class PromiseCreated(Command):
    """The code has made a promise.

    If it `is_typed`, a value is shown to the run's code before it is recorded. A retry may put
    another promise in its place, so its token has the latest retry's number too.
    """

    family = Family.PROMISE
    is_typed: bool
    retry_seq: int


@attrs.define(repr=False)
class PromiseResolved(Answer, HasResult):
    """A promise has been given the value `result`."""

    family = Family.PROMISE
    result_data: bytes


@attrs.define(repr=False)
class PromiseRejected(Answer, HasFailure):
    """A promise has been rejected with `failure`."""

    family = Family.PROMISE
    failure_data: bytes


@attrs.define(repr=False)
class PromiseCancelled(Command):
    """The code cancelled the promise whose ordinal is `target`."""

    family = Family.PROMISE
    target: int


@attrs.define(repr=False)
class ScheduleEvent(Event):
    """An event of the schedule `name`, which has a history of its own."""

    family = Family.SCHEDULE
    name: str


@attrs.define(repr=False)
class ScheduleCreated(ScheduleEvent):
    """The schedule has been created."""


@attrs.define(repr=False)
class ScheduleUpdated(ScheduleEvent):
    """The schedule's timing, policies, workflow or arguments have been changed."""


@attrs.define(repr=False)
class SchedulePaused(ScheduleEvent):
    """The schedule has stopped ticking."""


@attrs.define(repr=False)
class ScheduleResumed(ScheduleEvent):
    """A paused schedule ticks again."""


@attrs.define(repr=False)
class ScheduleDeleted(ScheduleEvent):
    """The schedule has been removed."""


@attrs.define(repr=False)
class ScheduleTriggered(ScheduleEvent, HasDue):
    """The tick of `due_at` began the run `started_id`, or None if overlap skipped it."""

    due_microseconds: int
    started_id: str | None
