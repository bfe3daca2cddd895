"""Adding a live turn to the batch: its commands, and all that they do to other streams."""

from __future__ import annotations

from typing import TYPE_CHECKING

from aion_actors.engine.effects import child_start, perform
from aion_actors.engine.rollover import roll_over
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.ids import child_id
from aion_actors.nif.context import ProcessContext

if TYPE_CHECKING:
    from aion_actors.engine.node import Node

_ENDINGS = (events.WorkflowCompleted, events.WorkflowFailed, events.WorkflowCancelled)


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
            if type(command) is events.WorkflowFailed and process.main and process.main.error:
                node.lifecycle.report(stream, process.main.error, "has failed")
        elif type(command) is events.WorkflowContinuedAsNew:
            roll_over(node, stream, command, process)
        elif type(command) is events.ChildWorkflowStarted:
            journal.append(stream, command)
            if _is_fresh(node, stream, command, process):
                node.lifecycle.create(*child_start(stream, command))
            else:
                perform(node, stream, command)
        else:
            journal.append(stream, command)
            perform(node, stream, command)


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
