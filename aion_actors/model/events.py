"""The events of a history.

An event is a *command* (what the code did), an *arrival* (what the world did) or a *note* (for
people; never shown to the code). Values are held encoded, in fields that end in ``_data``, so
reading a history needs none of the user's classes; the properties decode them to plain data.

The order of each class's fields is the stored format. A new field goes last, with a default.
"""

from __future__ import annotations

import enum
from datetime import datetime
from typing import Any, ClassVar

import attrs

from aion_actors.model.codec import decode
from aion_actors.model.failures import decode_failure
from aion_actors.model.signatures import unpack_call
from aion_actors.model.times import to_datetime


class Family(enum.StrEnum):
    """What an event is about."""

    WORKFLOW = "workflow"
    ACTIVITY = "activity"
    TIMER = "timer"
    SIGNAL = "signal"
    CHILD = "child"


@attrs.define
class Event:
    """One entry of a stream, numbered `seq` from 1."""

    family: ClassVar[Family]

    seq: int = attrs.field(default=0, init=False)
    recorded_microseconds: int = attrs.field(default=0, init=False, repr=False)

    @property
    def recorded_at(self) -> datetime:
        return to_datetime(self.recorded_microseconds)


@attrs.define
class Command(Event):
    """The run's `ordinal`-th step, taken in the turn that revealed the arrival numbered `turn`."""

    turn: int
    ordinal: int


@attrs.define
class Arrival(Event):
    """Something that the code gets to see, in a turn of its own."""


@attrs.define
class Answer(Arrival):
    """An arrival that settles the step with that `ordinal`."""

    ordinal: int


class _Input:
    __slots__ = ()
    input_data: bytes

    @property
    def args(self) -> tuple[Any, ...]:
        return tuple(unpack_call(self.input_data)[0])

    @property
    def kwargs(self) -> dict[str, Any]:
        return unpack_call(self.input_data)[1]


class _Result:
    __slots__ = ()
    result_data: bytes

    @property
    def result(self) -> Any:
        return decode(self.result_data)


class _Payload:
    __slots__ = ()
    payload_data: bytes

    @property
    def payload(self) -> Any:
        return decode(self.payload_data)


class _Failure:
    __slots__ = ()
    failure_data: bytes

    @property
    def failure(self) -> BaseException:
        return decode_failure(self.failure_data, strict=False)


class _Due:
    __slots__ = ()
    due_microseconds: int

    @property
    def due_at(self) -> datetime:
        return to_datetime(self.due_microseconds)


StepAddress = tuple[str, str, int]
"""A step of another run: its workflow id, run id and ordinal."""


@attrs.define
class WorkflowStarted(Arrival, _Input):
    family = Family.WORKFLOW
    workflow_type: str
    version: int
    run_id: str
    seed: bytes = attrs.field(repr=False)
    input_data: bytes
    parent: StepAddress | None


@attrs.define
class WorkflowCompleted(Command, _Result):
    family = Family.WORKFLOW
    result_data: bytes


@attrs.define
class WorkflowFailed(Command, _Failure):
    family = Family.WORKFLOW
    failure_data: bytes


@attrs.define
class WorkflowCancelled(Command):
    """`Cancelled` left the workflow's code."""

    family = Family.WORKFLOW
    reason: str | None


@attrs.define
class WorkflowTerminated(Event):
    family = Family.WORKFLOW
    reason: str | None


@attrs.define
class WorkflowStalled(Event):
    family = Family.WORKFLOW
    reason: str
    traceback: str


@attrs.define
class WorkflowRevived(Event):
    """A stalled run is being tried again."""

    family = Family.WORKFLOW


@attrs.define
class ActivityScheduled(Command, _Input):
    family = Family.ACTIVITY
    name: str
    input_data: bytes


@attrs.define
class ActivityStarted(Event):
    """An attempt was handed to the workers. One cut off by a stop or kill is started again."""

    family = Family.ACTIVITY
    ordinal: int
    attempt: int


@attrs.define
class ActivityAttemptFailed(Event, _Failure, _Due):
    """An attempt failed, and the next is due at `due_at`."""

    family = Family.ACTIVITY
    ordinal: int
    attempt: int
    failure_data: bytes
    due_microseconds: int


@attrs.define
class ActivityCompleted(Answer, _Result):
    family = Family.ACTIVITY
    result_data: bytes


@attrs.define
class ActivityFailed(Answer, _Failure):
    family = Family.ACTIVITY
    failure_data: bytes


@attrs.define
class ActivityCancelled(Command):
    """The code cancelled the activity whose ordinal is `target`."""

    family = Family.ACTIVITY
    target: int


@attrs.define
class TimerStarted(Command, _Due):
    """`is_timeout` marks the deadline of a timeout scope or a receive."""

    family = Family.TIMER
    name: str | None
    due_microseconds: int
    is_timeout: bool


@attrs.define
class TimerFired(Answer):
    family = Family.TIMER


@attrs.define
class TimerCancelled(Command):
    family = Family.TIMER
    target: int


@attrs.define
class WithTimeoutCompleted(Command):
    """The code left the timeout scope whose timer's ordinal is `target`."""

    family = Family.TIMER
    target: int
    timed_out: bool


@attrs.define
class SignalReceived(Arrival, _Payload):
    """`sender` is the id of the workflow that sent it, if one did."""

    family = Family.SIGNAL
    name: str
    payload_data: bytes
    sender: str | None


@attrs.define
class SignalSkipped(Command):
    """A receive passed over the signal numbered `signal_seq`, whose payload did not fit."""

    family = Family.SIGNAL
    name: str
    signal_seq: int
    problem: str


@attrs.define
class SignalSent(Command, _Payload):
    family = Family.SIGNAL
    workflow_id: str
    name: str
    payload_data: bytes


@attrs.define
class SignalDelivered(Answer):
    family = Family.SIGNAL


@attrs.define
class SignalRefused(Answer, _Failure):
    family = Family.SIGNAL
    failure_data: bytes


@attrs.define
class ChildWorkflowStarted(Command, _Input):
    family = Family.CHILD
    workflow_id: str
    workflow_type: str
    version: int
    input_data: bytes


@attrs.define
class ChildWorkflowJoined(Command):
    """The code began to wait for a run by its id."""

    family = Family.CHILD
    workflow_id: str


@attrs.define
class ChildWorkflowRefused(Answer, _Failure):
    """A spawn found its id taken, or a join found no such id."""

    family = Family.CHILD
    failure_data: bytes


@attrs.define
class ChildWorkflowCompleted(Answer, _Result):
    family = Family.CHILD
    workflow_id: str
    result_data: bytes


@attrs.define
class ChildWorkflowFailed(Answer, _Failure):
    family = Family.CHILD
    workflow_id: str
    failure_data: bytes


@attrs.define
class ChildWorkflowCancelled(Answer, _Failure):
    family = Family.CHILD
    workflow_id: str
    failure_data: bytes
