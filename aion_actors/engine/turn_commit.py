"""Adding a live turn to the batch: its commands, and all that they do to other streams."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.errors import IdConflict, NotRunning, TooManySignals, WorkflowNotFound
from aion_actors.model.failures import encode_failure
from aion_actors.nif.context import ProcessContext

if TYPE_CHECKING:
    from aion_actors.engine.node import Node

_ENDINGS = (events.WorkflowCompleted, events.WorkflowFailed, events.WorkflowCancelled)
_REFUSALS = (IdConflict, NotRunning, TooManySignals, WorkflowNotFound)


def commit_turn(node: Node, stream: Stream, process: ProcessContext) -> None:
    """Nothing in here gives way, so no commit can take a part of the turn."""
    journal = node.journal
    journal.touch(stream)
    stream.mark = process.turn
    stream.pending_signals -= process.consumed_signals
    for command in process.commands:
        kind = type(command)
        if kind in _ENDINGS:
            node.lifecycle.end(stream, command)
            continue
        journal.append(stream, command)
        effect = _EFFECTS.get(kind)
        if effect is not None:
            try:
                effect(node, stream, command, process)
            except _REFUSALS as refusal:
                failure_data = encode_failure(refusal, node.settings.limits)
                if kind is events.SignalSent:
                    journal.append(stream, events.SignalRefused(command.ordinal, failure_data))
                else:
                    refused = events.ChildWorkflowRefused(command.ordinal, failure_data)
                    journal.append(stream, refused)


def _schedule(
    node: Node, stream: Stream, command: events.ActivityScheduled, process: ProcessContext
) -> None:
    # One that the same turn has cancelled is never started.
    if command.ordinal in process.steps:
        node.activities.offer(stream, command.ordinal, process)


def _cancel(node: Node, stream: Stream, command: events.ActivityCancelled, _: object) -> None:
    node.activities.cancel(stream.workflow_id, command.target)


def _send(node: Node, stream: Stream, command: events.SignalSent, _: object) -> None:
    sender = stream.workflow_id
    node.lifecycle.signal(command.workflow_id, command.name, command.payload_data, sender)
    node.journal.append(stream, events.SignalDelivered(command.ordinal))


def _spawn(node: Node, stream: Stream, command: events.ChildWorkflowStarted, _: object) -> None:
    child, is_new = node.lifecycle.start(
        command.workflow_id,
        command.workflow_type,
        command.version,
        command.input_data,
        parent=(stream.workflow_id, stream.run_id, command.ordinal),
    )
    if child is stream:
        raise IdConflict(f"workflow {stream.workflow_id!r} cannot be its own child")
    if not is_new:
        node.lifecycle.join(child, stream, command.ordinal)


def _join(node: Node, stream: Stream, command: events.ChildWorkflowJoined, _: object) -> None:
    if command.workflow_id == stream.workflow_id:
        raise IdConflict(f"workflow {stream.workflow_id!r} cannot wait for its own end")
    node.lifecycle.join(node.lifecycle.stream(command.workflow_id), stream, command.ordinal)


_EFFECTS: dict[type, Callable[[Node, Stream, Any, ProcessContext], None]] = {
    events.ActivityScheduled: _schedule,
    events.ActivityCancelled: _cancel,
    events.SignalSent: _send,
    events.ChildWorkflowStarted: _spawn,
    events.ChildWorkflowJoined: _join,
}
