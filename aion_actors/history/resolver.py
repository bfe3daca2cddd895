"""Whether a step that the code takes on replay is the one that was recorded."""

from __future__ import annotations

from typing import NamedTuple

from aion_actors.model import events
from aion_actors.model.differences import (
    NO_ORIGIN,
    Origin,
    call_mismatch,
    result_mismatch,
    value_mismatch,
)
from aion_actors.model.errors import NonDeterminism
from aion_actors.model.events import Command
from aion_actors.model.value_equality import ABSENT, Mismatch, show

_HINT = (
    "If the code has not changed, look for a loop over a set, or a value from the clock or a "
    "random source: sort the set, and use ctx.now(), ctx.random and ctx.uuid()"
)

# What a step is given besides its name and its values, and what a person would call that.
_OPTIONS = {
    "child_id": "the workflow id",
    "target_id": "the workflow id",
    "on_parent_close": "on_parent_close",
}
_VALUES = {"key_data": "the key", "payload_data": "the payload"}


class Difference(NamedTuple):
    """What history has and what the code did, in words."""

    expected: str
    actual: str
    verb: str = "took"
    hint: str = ""

    def error(self, step: int, location: str | None) -> NonDeterminism:
        expected, actual, verb, hint = self
        problem = f"at step {step}, history has {expected}, but the code {verb} {actual}"
        problem += f". {hint}" if hint else ""
        return NonDeterminism(
            problem, location=location, step=step, expected=expected, actual=actual
        )


def difference(
    recorded: Command, actual: Command, origin: Origin = NO_ORIGIN, *, check_arguments: bool
) -> Difference | None:
    """None if the two are the same step. `origin` is what the values of `actual` were made of."""
    if type(recorded) is not type(actual) or _identity(recorded) != _identity(actual):
        return Difference(describe(recorded), describe(actual))
    found = _in_arguments(recorded, actual, origin) if check_arguments else None
    if found is None:
        return None
    was = f"{found.path} = {show(found.a)}"
    if found.a is ABSENT:
        was = f"no {found.path.removeprefix('the ')}"
    return Difference(f"{describe(recorded)} with {was}", show(found.b), "gave", _HINT)


def describe(command: Command) -> str:
    """A step, in words."""
    match command:
        case events.ActivityScheduled():
            return f"activity {command.name!r}"
        case events.TimerStarted(is_timeout=True):
            return "a timeout"
        case events.TimerStarted():
            return "a timer" if command.name is None else f"timer {command.name!r}"
        case (
            events.ActivityCancelled()
            | events.TimerCancelled()
            | events.PromiseCancelled()
            | events.ChildWorkflowCancelRequested()
        ):
            return f"the cancellation of step {command.target}"
        case events.WithTimeoutCompleted():
            return f"the end of the timeout of step {command.target}"
        case events.SignalSent():
            return f"signal {command.name!r} to {command.target_id!r}"
        case events.SignalSetAside() | events.SignalSkipped():
            return f"the passing over of signal {command.name!r} ({command.problem})"
        case events.SignalRestored():
            return f"a receive of signal {command.name!r}, which had been set aside"
        case events.SignalValidated():
            return f"a receive of signal {command.name!r}"
        case events.SignalReturned():
            return f"the end of a gather or race that had taken signal {command.name!r}"
        case events.ChildWorkflowStarted():
            return f"child workflow {command.workflow_type!r}"
        case events.ChildWorkflowStopRequested():
            return f"the stopping of {command.child_id!r}"
        case events.PromiseCreated():
            return "a promise"
        case events.ValueRecorded():
            return f"a NIF's record of {command.name!r}"
        case events.StateEntered():
            return f"the way to state {command.name!r}"
        case events.ChildWorkflowJoined():
            return f"a join of {command.child_id!r}"
        case events.EntityMessageSent():
            return f"a message to entity {command.target_id!r}"
        case events.UpdateCompleted():
            return f"the end of the update at event {command.request_seq}"
        case events.WorkflowContinuedAsNew():
            return "continue_as_new"
        case events.WorkflowCompleted():
            return "the workflow's return"
        case _:
            return f"the workflow's end ({type(command).__name__})"


def _identity(command: Command) -> object:
    match command:
        case events.ActivityScheduled() | events.SignalSent() | events.EntityMessageSent():
            return command.name
        case events.ValueRecorded() | events.StateEntered():
            return command.name
        case events.TimerStarted():
            return command.name, command.is_timeout
        case events.ChildWorkflowStarted():
            return command.workflow_type
        case events.ActivityCancelled() | events.TimerCancelled() | events.WithTimeoutCompleted():
            return command.target
        case events.ChildWorkflowCancelRequested() | events.PromiseCancelled():
            return command.target
        case events.SignalSetAside() | events.SignalSkipped():
            return command.signal_seq
        case events.UpdateCompleted():
            return command.request_seq
        case _:
            return None


def _in_arguments(recorded: Command, actual: Command, origin: Origin) -> Mismatch | None:
    if type(recorded) is events.UpdateCompleted and type(actual) is events.UpdateCompleted:
        # Its caller has been told how it ended, and a failure puts an entity's state back.
        if recorded.failed != actual.failed:
            return Mismatch(recorded.failed, actual.failed, "failed")
        # A failure holds a traceback, which changes whenever a line moves.
        found = None if recorded.failed else result_mismatch(recorded.data, actual.data, origin)
        return found and found.within("the result")
    if type(recorded) is not events.ActivityScheduled:  # The commonest step has none of these.
        for field, label in _OPTIONS.items():
            was, now = getattr(recorded, field, None), getattr(actual, field, None)
            if was != now:
                return Mismatch(was, now, label)
        for field, label in _VALUES.items():
            stored, given = getattr(recorded, field, b""), getattr(actual, field, b"")
            if found := value_mismatch(stored, given, origin):
                return found.within(label)
    stored, given = getattr(recorded, "input_data", b""), getattr(actual, "input_data", b"")
    return call_mismatch(stored, given, origin)
