"""Adding a live turn to the batch: its commands, and all that they do to other streams."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from aion_actors.engine.rollover import roll_over
from aion_actors.engine.starting import StartOptions
from aion_actors.history.attributes import update_attributes
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.codec import encode
from aion_actors.model.errors import IdConflict, NotRunning, TooManySignals, WorkflowNotFound
from aion_actors.model.failures import encode_failure
from aion_actors.model.ids import child_id
from aion_actors.nif.context import ProcessContext

if TYPE_CHECKING:
    from aion_actors.engine.node import Node

logger = logging.getLogger("aion_actors")

_ENDINGS = (events.WorkflowCompleted, events.WorkflowFailed, events.WorkflowCancelled)
_REFUSALS = (IdConflict, NotRunning, TooManySignals, WorkflowNotFound)
_REFUSED_AS: dict[type, Callable[[int, bytes], events.Answer]] = {
    events.SignalSent: events.SignalRefused,
    events.EntityMessageSent: events.EntityFailed,
}


def commit_turn(node: Node, stream: Stream, process: ProcessContext) -> None:
    """Nothing in here gives way, so no commit can take a part of the turn."""
    journal = node.journal
    if not stream.tail:
        journal.touch(stream)
    stream.mark = process.turn
    stream.pending_signals -= process.consumed_signals
    for command in process.commands:
        if type(command) is events.ActivityScheduled:
            node.activities.schedule(stream, command, process)
        elif isinstance(command, _ENDINGS):
            node.endings.end(stream, command)
        elif type(command) is events.WorkflowContinuedAsNew:
            roll_over(node, stream, command, process)
        elif type(command) is events.ChildWorkflowStarted:
            journal.append(stream, command)
            if _is_fresh(node, stream, command, process):
                node.lifecycle.create(*_child_start(stream, command))
            else:
                perform(node, stream, command)
        else:
            journal.append(stream, command)
            perform(node, stream, command)


def perform(node: Node, stream: Stream, command: events.Command) -> None:
    """Do what a recorded command asks. A refusal comes back as its answer."""
    effect = _EFFECTS.get(type(command))
    if effect is not None:
        try:
            effect(node, stream, command)
        except _REFUSALS as refusal:
            refused = _REFUSED_AS.get(type(command), events.ChildWorkflowRefused)
            failure_data = encode_failure(refusal, node.settings.limits)
            node.journal.append(stream, refused(command.ordinal, failure_data))
            # Nothing obliges the code to await these, so the log may be the only one to tell.
            if isinstance(refusal, TooManySignals) or getattr(command, "name", "") == "handle_cast":
                logger.warning("Workflow %r had a message refused: %s", stream.workflow_id, refusal)


def _is_fresh(
    node: Node, stream: Stream, command: events.ChildWorkflowStarted, process: ProcessContext
) -> bool:
    """Whether the child's id was drawn from the run's seed, and so is not worth looking up.

    Should it be taken even so, the commit is refused, and the turn is taken again with a look-up.
    """
    drawn = child_id(stream.workflow_id, process.seed, command.ordinal)
    return (
        command.child_id == drawn
        and not (stream.retry_seq or node.recovery.has_met_taken_id)
        and not node.journal.holds(drawn)
    )


def _cancel_activity(node: Node, stream: Stream, command: events.ActivityCancelled) -> None:
    node.activities.cancel(stream, command.target)


def _send(node: Node, stream: Stream, command: events.SignalSent) -> None:
    sender = stream.workflow_id
    node.lifecycle.signal(command.target_id, command.name, command.payload_data, sender)
    node.journal.append(stream, events.SignalDelivered(command.ordinal))


def _child_start(
    stream: Stream, command: events.ChildWorkflowStarted
) -> tuple[str, str, int, bytes, StartOptions]:
    options = StartOptions((stream.workflow_id, stream.run_id, command.ordinal))
    return command.child_id, command.workflow_type, command.version, command.input_data, options


def _spawn(node: Node, stream: Stream, command: events.ChildWorkflowStarted) -> None:
    child, is_new = node.lifecycle.start(*_child_start(stream, command))
    if child is stream:
        raise IdConflict(f"workflow {stream.workflow_id!r} cannot be its own child")
    if not is_new:
        node.endings.join(child, stream, command.ordinal)


def _join(node: Node, stream: Stream, command: events.ChildWorkflowJoined) -> None:
    if command.child_id == stream.workflow_id:
        raise IdConflict(f"workflow {stream.workflow_id!r} cannot wait for its own end")
    node.endings.join(node.lifecycle.stream(command.child_id), stream, command.ordinal)


def _cancel_child(node: Node, stream: Stream, command: events.ChildWorkflowCancelRequested) -> None:
    # A step that has its answer, unrevealed as yet, may have been refused the id of a stranger.
    arrivals = stream.history.arrivals if stream.history is not None else ()
    if not any(
        type(each) is events.ChildWorkflowRefused and each.ordinal == command.target
        for each in arrivals
    ):
        with contextlib.suppress(NotRunning, WorkflowNotFound):
            node.lifecycle.cancel(node.lifecycle.stream(command.child_id), None)


def _message(node: Node, stream: Stream, command: events.EntityMessageSent) -> None:
    is_call = command.name == "handle_call"
    if is_call and command.target_id == stream.workflow_id:
        raise IdConflict(f"entity {stream.workflow_id!r} cannot wait for a call to itself")
    entity = node.updates.entity(command.target_id, command.workflow_type, command.key_data)
    caller = (stream.workflow_id, stream.run_id, command.ordinal) if is_call else None
    request = events.UpdateRequested(command.name, command.input_data, None, caller, command.seq)
    node.lifecycle.queue(entity, request)
    if caller is None:
        node.journal.append(stream, events.EntityAnswered(command.ordinal, encode(None)))
    else:
        node.journal.add_joiner(entity, caller)


def _update_done(node: Node, stream: Stream, command: events.UpdateCompleted) -> None:
    node.updates.completed(stream, command)


def _set_attributes(node: Node, stream: Stream, command: events.SearchAttributesUpdated) -> None:
    update_attributes(node.journal, stream, command.attributes)


_EFFECTS: dict[type, Callable[[Node, Stream, Any], None]] = {
    events.ActivityCancelled: _cancel_activity,
    events.SignalSent: _send,
    events.ChildWorkflowStarted: _spawn,
    events.ChildWorkflowJoined: _join,
    events.ChildWorkflowCancelRequested: _cancel_child,
    events.EntityMessageSent: _message,
    events.UpdateCompleted: _update_done,
    events.SearchAttributesUpdated: _set_attributes,
}
