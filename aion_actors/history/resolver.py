"""Whether a step that the code takes on replay is the one that was recorded."""

from __future__ import annotations

import reprlib
from typing import NamedTuple

from aion_actors.model import events
from aion_actors.model.errors import NonDeterminism
from aion_actors.model.events import Command
from aion_actors.model.limits import Limits
from aion_actors.model.signatures import differing_argument, pack_call

_NO_LIMITS = Limits(max_value_bytes=2**32 - 1, max_value_depth=500)

_ORDER_HINT = (
    "A loop over a set, or an argument taken from the clock or a random source, differs between "
    "runs: sort the set, and use ctx.now(), ctx.random and ctx.uuid()"
)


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


def difference(recorded: Command, actual: Command, *, check_arguments: bool) -> Difference | None:
    """None if the two are the same step."""
    if type(recorded) is not type(actual) or _identity(recorded) != _identity(actual):
        return Difference(describe(recorded), describe(actual))
    argument = _differing_argument(recorded, actual) if check_arguments else None
    if argument is None:
        return None
    label, was, now = argument
    expected = f"{describe(recorded)} with {label} = {reprlib.repr(was)}"
    return Difference(expected, reprlib.repr(now), "gave", _ORDER_HINT)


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
            | events.ChildWorkflowCancelRequested()
        ):
            return f"the cancellation of step {command.target}"
        case events.WithTimeoutCompleted():
            return f"the end of the timeout of step {command.target}"
        case events.SignalSent():
            return f"signal {command.name!r} to {command.target_id!r}"
        case events.SignalSkipped():
            return f"the skipping of signal {command.name!r} ({command.problem})"
        case events.ChildWorkflowStarted():
            return f"child workflow {command.workflow_type!r}"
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
        case events.TimerStarted():
            return command.name, command.is_timeout
        case events.ChildWorkflowStarted():
            return command.workflow_type
        case events.ActivityCancelled() | events.TimerCancelled() | events.WithTimeoutCompleted():
            return command.target
        case events.ChildWorkflowCancelRequested():
            return command.target
        case events.SignalSkipped():
            return command.signal_seq
        case events.UpdateCompleted():
            return command.request_seq
        case _:
            return None


def _other_id(command: Command) -> str | None:
    return getattr(command, "child_id", None) or getattr(command, "target_id", None)


def _differing_argument(recorded: Command, actual: Command) -> tuple[str, object, object] | None:
    was_id, now_id = _other_id(recorded), _other_id(actual)
    if was_id != now_id:
        return "the workflow id", was_id, now_id
    if isinstance(recorded, events.SignalSent) and isinstance(actual, events.SignalSent):
        if recorded.payload_data == actual.payload_data:
            return None
        found = differing_argument(
            pack_call((recorded.payload,), {}, _NO_LIMITS),
            pack_call((actual.payload,), {}, _NO_LIMITS),
        )
        return found and ("the payload", found[1], found[2])
    was, now = getattr(recorded, "input_data", b""), getattr(actual, "input_data", b"")
    return None if was == now else differing_argument(was, now)
