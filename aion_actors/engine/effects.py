"""What a recorded command does beyond its own history."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from aion_actors.engine import unhandled
from aion_actors.engine.starting import StartOptions
from aion_actors.history.attributes import update_attributes
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.codec import encode
from aion_actors.model.errors import (
    IdConflict,
    NotRunning,
    StoreDamaged,
    TooManySignals,
    WorkflowNotFound,
)
from aion_actors.model.events import Answer, Command, StepAddress
from aion_actors.model.failures import encode_failure

if TYPE_CHECKING:
    from aion_actors.engine.node import Node

logger = logging.getLogger("aion_actors")

_REFUSALS = (IdConflict, NotRunning, TooManySignals, WorkflowNotFound)
_REFUSED_AS: dict[type, Callable[[int, bytes], Answer]] = {
    events.SignalSent: events.SignalRefused,
    events.EntityMessageSent: events.EntityFailed,
}


def perform(node: Node, stream: Stream, command: Command) -> None:
    """Do what a recorded command asks. A refusal comes back as its answer."""
    effect = _EFFECTS.get(type(command))
    if effect is None:
        return
    try:
        effect(node, stream, command)
    except StoreDamaged as damage:
        if type(command) not in _RECEIVERS:
            raise
        # By the inbox even within a shard, since a run cannot stall in the middle of its turn.
        node.courier.blocked(stream.workflow_id, stream.run_id, command, damage)


def take_step(node: Node, stream: Stream, step: Command) -> None:
    """`perform` for a step that is for another run, which raises any damage that it meets."""
    _EFFECTS[type(step)](node, stream, step)


def report_damage(sender_id: str, step: Command, damage: StoreDamaged) -> str:
    """Log it, and return the reason for its sender's stall."""
    problem = f"a step is for workflow {_target_of(step)!r}, which is damaged: {damage}"
    logger.error("In workflow %r, %s", sender_id, problem)
    return problem


def receive(node: Node, sender: StepAddress, command: Command) -> Answer | None:
    """Carry out a step at the run that it is for, and return its answer unless that has to wait."""
    try:
        return _RECEIVERS[type(command)](node, sender, command)
    except _REFUSALS as refusal:
        return _refused(node, sender[0], command, refusal)


def _target_of(step: Command) -> str:
    """The id of the run that a signal, a spawn, a join or an entity's message is for."""
    target_id: str = getattr(step, "target_id" if type(step) in _REFUSED_AS else "child_id")
    return target_id


def _acceptance(command: Command) -> Answer | None:
    """The answer of a step that is only handed over: a signal or a cast."""
    if isinstance(command, events.SignalSent):
        return events.SignalDelivered(command.ordinal)
    if isinstance(command, events.EntityMessageSent) and command.name != "handle_call":
        return events.EntityAnswered(command.ordinal, encode(None))
    return None


def child_start(
    stream: Stream, command: events.ChildWorkflowStarted
) -> tuple[str, str, int, bytes, StartOptions]:
    options = StartOptions((stream.workflow_id, stream.run_id, command.ordinal))
    return command.child_id, command.workflow_type, command.version, command.input_data, options


def _refused(node: Node, sender_id: str, command: Command, refusal: Exception) -> Answer:
    # Nothing obliges the code to await these, so the log may be the only one to tell.
    if isinstance(refusal, TooManySignals) or getattr(command, "name", "") == "handle_cast":
        logger.warning("Workflow %r had a message refused: %s", sender_id, refusal)
    refused = _REFUSED_AS.get(type(command), events.ChildWorkflowRefused)
    return refused(command.ordinal, encode_failure(refusal, node.settings.limits))


def _ask(
    node: Node,
    stream: Stream,
    command: events.SignalSent | events.EntityMessageSent | events.ChildWorkflowJoined,
) -> None:
    target_id = _target_of(command)
    if node.courier.is_far(stream, target_id):
        node.courier.step(stream, target_id, command)
    elif answer := receive(node, (stream.workflow_id, stream.run_id, command.ordinal), command):
        node.journal.append(stream, answer)


def _spawn(node: Node, stream: Stream, command: events.ChildWorkflowStarted) -> None:
    try:
        child, is_new = node.lifecycle.start(*child_start(stream, command))
        if child is stream:
            raise IdConflict(f"workflow {stream.workflow_id!r} cannot be its own child")
    except IdConflict as refusal:
        node.journal.append(stream, _refused(node, stream.workflow_id, command, refusal))
        return
    except StoreDamaged:
        # Its owner may have deleted it between two of our reads.
        if not node.courier.is_far(stream, command.child_id):
            raise
        is_new = False
    if is_new:
        return
    if node.courier.is_far(stream, command.child_id):
        # Not as a join, since the id may be free, or a stranger's, by the time that arrives.
        node.courier.step(stream, command.child_id, command)
    else:
        join = events.ChildWorkflowJoined(command.turn, command.ordinal, command.child_id)
        _ask(node, stream, join)


def _cancel_activity(node: Node, stream: Stream, command: events.ActivityCancelled) -> None:
    node.activities.cancel(stream, command.target)


def _cancel_child(node: Node, stream: Stream, command: events.ChildWorkflowCancelRequested) -> None:
    # A step that has its answer, unrevealed as yet, may have been refused the id of a stranger.
    arrivals = stream.history.arrivals if stream.history is not None else ()
    if not any(
        type(each) is events.ChildWorkflowRefused and each.ordinal == command.target
        for each in arrivals
    ):
        node.endings.cancel_from(stream, command.child_id, None)


def _update_done(node: Node, stream: Stream, command: events.UpdateCompleted) -> None:
    node.updates.completed(stream, command)


def _set_attributes(node: Node, stream: Stream, command: events.SearchAttributesUpdated) -> None:
    update_attributes(node.journal, stream, command.attributes)


def _take_signal(node: Node, sender: StepAddress, command: events.SignalSent) -> Answer | None:
    signal = events.SignalReceived(command.name, command.payload_data, sender[0])
    node.lifecycle.queue(node.lifecycle.stream(command.target_id), signal)
    return _acceptance(command)


def _take_join(
    node: Node, sender: StepAddress, command: events.ChildWorkflowJoined
) -> Answer | None:
    if command.child_id == sender[0]:
        raise IdConflict(f"workflow {sender[0]!r} cannot wait for its own end")
    return node.endings.join(node.lifecycle.stream(command.child_id), sender)


def _take_spawn(
    node: Node, sender: StepAddress, command: events.ChildWorkflowStarted
) -> Answer | None:
    start = (command.child_id, command.workflow_type, command.version, command.input_data)
    child, is_new = node.lifecycle.start(*start, StartOptions(sender))
    return None if is_new else node.endings.join(child, sender)


def _take_message(
    node: Node, sender: StepAddress, command: events.EntityMessageSent
) -> Answer | None:
    accepted = _acceptance(command)
    if accepted is None and command.target_id == sender[0]:
        raise IdConflict(f"entity {sender[0]!r} cannot wait for a call to itself")
    # The sender's node has the entity's code. If ours lacks it, the message is kept.
    entity = node.updates.entity(command.target_id, command.workflow_type, command.key_data, 1)
    caller = sender if accepted is None else None
    request = events.UpdateRequested(command.name, command.input_data, None, caller, command.seq)
    node.lifecycle.queue(entity, request)
    if caller is not None:
        node.journal.add_joiner(entity, caller)
    return accepted


_EFFECTS: dict[type, Callable[[Node, Stream, Any], None]] = {
    events.ActivityCancelled: _cancel_activity,
    events.SignalSent: _ask,
    events.ChildWorkflowStarted: _spawn,
    events.ChildWorkflowJoined: _ask,
    events.ChildWorkflowCancelRequested: _cancel_child,
    events.EntityMessageSent: _ask,
    events.UpdateCompleted: _update_done,
    events.SearchAttributesUpdated: _set_attributes,
    events.WorkLeftUnhandled: unhandled.report,
}
_RECEIVERS: dict[type, Callable[[Node, StepAddress, Any], Answer | None]] = {
    events.SignalSent: _take_signal,
    events.ChildWorkflowStarted: _take_spawn,
    events.ChildWorkflowJoined: _take_join,
    events.EntityMessageSent: _take_message,
}
