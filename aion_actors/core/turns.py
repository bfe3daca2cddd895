"""Adding a live turn to the batch: its commands, and all that they do beyond its own history."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from aion_actors.core.activities import Activities
from aion_actors.core.batch import BatchJournal, give_up_batch
from aion_actors.core.endings import Endings
from aion_actors.core.outputs import Outputs
from aion_actors.core.rollover import Rollover
from aion_actors.core.runs import Runs
from aion_actors.core.steps import Steps
from aion_actors.core.updates import Updates
from aion_actors.history.attributes import update_attributes
from aion_actors.history.chunks import VALUE_FIELDS
from aion_actors.history.outputs import Source
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.errors import CannotRun, history_full
from aion_actors.model.events import Command
from aion_actors.model.limits import Limits
from aion_actors.nif.context import RunContext
from aion_actors.runtime.coroutines import Dropped

_TURN_BYTES = 3584 * 1024 * 1024


class Turns:
    def __init__(
        self,
        journal: BatchJournal,
        limits: Limits,
        runs: Runs,
        activities: Activities,
        endings: Endings,
        updates: Updates,
        steps: Steps,
        rollover: Rollover,
        outputs: Outputs,
    ) -> None:
        self._journal, self._max_events, self._runs = journal, limits.max_events, runs
        self._endings, self._steps, self._outputs = endings, steps, outputs
        # These record their command themselves, and need the state of the run's code.
        self._recorders: dict[type, Callable[[Stream, Any, RunContext], None]] = {
            events.ActivityScheduled: activities.schedule,
            events.ChildWorkflowStarted: self._spawn,
            events.WorkflowCompleted: self._end,
            events.WorkflowFailed: self._end,
            events.WorkflowCancelled: self._end,
            events.WorkflowContinuedAsNew: rollover.roll_over,
        }
        # These follow a command that has been recorded.
        self._effects: dict[type, Callable[[Stream, Any], None]] = {
            events.ActivityCancelled: lambda stream, step: activities.cancel(stream, step.target),
            events.SignalSent: steps.send,
            events.ChildWorkflowJoined: steps.send,
            events.EntityMessageSent: steps.send,
            events.ChildWorkflowCancelRequested: steps.cancel_child,
            events.ChildWorkflowStopRequested: steps.stop_child,
            events.UpdateCompleted: updates.completed,
            events.WorkLeftUnhandled: endings.report_unhandled,
            events.SearchAttributesUpdated: lambda stream, step: update_attributes(
                journal, stream, step.attributes
            ),
        }

    def record(self, stream: Stream, process: RunContext) -> None:
        """Nothing in here gives way, so no commit can take a part of the turn.

        Raises `CannotRun`, with nothing recorded, for a turn that is past a limit. Any other error
        leaves the batch unfit to commit, and is raised as `Dropped`.
        """
        journal, commands = self._journal, process.commands
        if stream.last_seq - stream.run_start + len(commands) >= self._max_events:
            raise history_full(self._max_events)
        if len(commands) > 1:
            _check_size(commands)
        if (written := process.written) is not None:
            self._outputs.check_room(stream, written.writes)
        if not stream.tail:
            journal.touch(stream)
        stream.watermark = process.turn
        stream.pending_signals -= process.consumed_signals
        try:
            if written is not None:
                process.written = None
                source = Source(stream.run_start, turn=process.turn)
                self._outputs.append(stream, source, written.writes)
            for command in commands:
                if (recorder := self._recorders.get(type(command))) is not None:
                    recorder(stream, command, process)
                else:
                    journal.append(stream, command)
                    if (effect := self._effects.get(type(command))) is not None:
                        effect(stream, command)
        except Exception as error:
            give_up_batch(journal, error)
            raise Dropped from None

    def _spawn(
        self, stream: Stream, command: events.ChildWorkflowStarted, process: RunContext
    ) -> None:
        self._journal.append(stream, command)
        self._steps.spawn(stream, command, process.seed)

    def _end(self, stream: Stream, command: Command, process: RunContext) -> None:
        self._endings.end(stream, command)
        if type(command) is events.WorkflowFailed and process.main and process.main.error:
            self._runs.report(stream, process.main.error, "has failed")


def _check_size(commands: list[Command]) -> None:
    size = sum(len(getattr(each, name)) for each in commands for name in VALUE_FIELDS[type(each)])
    if size > _TURN_BYTES:
        raise CannotRun(
            f"it records {size:,} bytes of values in one turn, and the limit is "
            f"{_TURN_BYTES:,}. Await some of those steps before starting the rest, or keep "
            "large data elsewhere and pass a reference"
        )
