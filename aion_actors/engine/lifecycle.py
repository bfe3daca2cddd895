"""What can happen to a run from outside its code: it starts, is signalled, stalls and ends."""

from __future__ import annotations

import contextlib
import logging
from typing import TYPE_CHECKING

from aion_actors.engine.crashes import explain_crash, message_of
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.codec import same_value
from aion_actors.model.errors import (
    ChildFailed,
    Failure,
    IdConflict,
    NotRunning,
    StoreDamaged,
    TooManySignals,
    WorkflowCrashed,
    WorkflowNotFound,
)
from aion_actors.model.events import Event, StepAddress
from aion_actors.model.failures import describe_failure, encode_failure
from aion_actors.model.status import Status

if TYPE_CHECKING:
    from aion_actors.engine.node import Node

logger = logging.getLogger("aion_actors")


class Lifecycle:
    """Each method adds to the open batch. A refusal is raised before anything is added."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._journal = node.journal

    def stream(self, workflow_id: str) -> Stream:
        stream = self._journal.find(workflow_id)
        if stream is None:
            raise not_found(workflow_id)
        return stream

    def open_stream(self, workflow_id: str) -> Stream:
        stream = self.stream(workflow_id)
        if stream.status.ended:
            raise not_running(stream)
        return stream

    def start(
        self,
        workflow_id: str | None,
        workflow_type: str,
        version: int,
        input_data: bytes,
        parent: StepAddress | None = None,
    ) -> tuple[Stream, bool]:
        """The id's run, and whether it is new."""
        node = self._node
        if workflow_id is not None and (existing := self._journal.find(workflow_id)) is not None:
            self._check_same(existing, workflow_type, input_data)
            return existing, False
        key, run_id, seed = node.ids.new_run(node.now_microseconds())
        started = events.WorkflowStarted(workflow_type, version, run_id, seed, input_data, parent)
        stream = self._journal.create(workflow_id or run_id, key, started)
        node.residency.wake(stream)
        return stream, True

    def signal(self, workflow_id: str, name: str, payload_data: bytes, sender: str | None) -> None:
        stream = self.open_stream(workflow_id)
        if stream.pending_signals >= self._node.settings.limits.max_pending_signals:
            raise TooManySignals(
                f"workflow {workflow_id!r} has {stream.pending_signals} signals that it has not "
                "received (max_pending_signals); send again when it has caught up"
            )
        self.arrive(stream, events.SignalReceived(name, payload_data, sender))

    def arrive(self, stream: Stream, arrival: events.Arrival) -> None:
        self._journal.append(stream, arrival)
        self._node.residency.wake(stream)

    def join(self, target: Stream, joiner: Stream, ordinal: int) -> None:
        """Answer a step of `joiner` with the end of `target`, now or when that comes."""
        if target.status.ended:
            ending = self._journal.event_at(target, target.status_seq)
            self.arrive(joiner, self._tidings(target, ending, ordinal))
        else:
            self._journal.add_joiner(target, joiner, ordinal)

    def terminate(self, workflow_id: str, reason: str | None) -> None:
        stream = self.open_stream(workflow_id)
        self.end(stream, events.WorkflowTerminated(reason))
        self._node.residency.drop(workflow_id)
        self._node.queries.run_ended(stream)

    def end(self, stream: Stream, ending: Event) -> None:
        """Record a run's end, release what it held, and tell those who wait for it."""
        node, journal = self._node, self._journal
        # A history that cannot be read can still be ended. Its timers are dropped as they fall due.
        with contextlib.suppress(StoreDamaged):
            for ordinal, due in journal.ledger_of(stream).due.items():
                journal.clear_deadline(stream, ordinal, due)
        journal.append(stream, ending)
        node.activities.cancel_all(stream.workflow_id)
        waiting = [] if stream.parent is None else [stream.parent]
        if stream.joined:
            waiting += journal.take_joiners(stream)
        for workflow_id, run_id, ordinal in waiting:
            other = journal.find_open(workflow_id)
            if other is not None and other.run_id == run_id:
                self.arrive(other, self._tidings(stream, ending, ordinal))
        node.results.publish(stream, ending)

    def stall(self, stream: Stream, error: BaseException) -> None:
        """Set a run aside, with all its history, until somebody has put its code right.

        A run that has ended was only being replayed for queries, and only those are refused.
        """
        node, note = self._node, events.WorkflowStalled(*explain_crash(error))
        if not stream.status.ended:
            self._journal.append(stream, note)
            node.results.publish(stream, note)
            self._report(stream, f"has stalled: {note.reason}", note.traceback)
        node.queries.run_stalled(stream, note)

    def fail(self, stream: Stream, error: BaseException) -> None:
        """End a run for its crash. No turn takes this step, so its turn and ordinal are 0."""
        _, trace = explain_crash(error)
        failure = WorkflowCrashed(type(error).__name__, message_of(error), trace)
        failure_data = encode_failure(failure, self._node.settings.limits)
        self.end(stream, events.WorkflowFailed(0, 0, failure_data))
        self._node.queries.run_ended(stream)
        self._report(stream, "has crashed, and its policy is to fail it", trace)

    def _report(self, stream: Stream, what: str, trace: str) -> None:
        indented = "".join(f"\n  {line}" for line in trace.splitlines())
        workflow = (stream.workflow_id, stream.workflow_type)
        self._node.commits.after(
            lambda: logger.error("Workflow %r (%s) %s%s", *workflow, what, indented)
        )

    def _check_same(self, stream: Stream, workflow_type: str, input_data: bytes) -> None:
        if stream.workflow_type != workflow_type:
            difference = f"is a {stream.workflow_type!r}, not a {workflow_type!r}"
        else:
            started = self._journal.event_at(stream, stream.run_start)
            if isinstance(started, events.WorkflowStarted) and same_value(
                started.input_data, input_data
            ):
                return
            difference = "was started with other arguments"
        raise IdConflict(f"workflow {stream.workflow_id!r} exists and {difference}")

    def _tidings(self, stream: Stream, ending: Event, ordinal: int) -> events.Answer:
        """A run's end, as the step that waits for it learns of it."""
        workflow_id = stream.workflow_id
        if isinstance(ending, events.WorkflowCompleted):
            return events.ChildWorkflowCompleted(ordinal, workflow_id, ending.result_data)
        if isinstance(ending, events.WorkflowFailed):
            # A crash is no business error of the child's, so it is not raised as one.
            if ending.ordinal and isinstance(ending.failure, Failure):
                return events.ChildWorkflowFailed(ordinal, workflow_id, ending.failure_data)
            message = describe_failure(ending.failure_data)
        else:
            message = getattr(ending, "reason", None) or "no reason was given"
        failure = ChildFailed(workflow_id, stream.status, message)
        failure_data = encode_failure(failure, self._node.settings.limits)
        if stream.status is Status.CANCELLED:
            return events.ChildWorkflowCancelled(ordinal, workflow_id, failure_data)
        return events.ChildWorkflowFailed(ordinal, workflow_id, failure_data)


def not_found(workflow_id: str) -> WorkflowNotFound:
    return WorkflowNotFound(f"no workflow has the id {workflow_id!r}")


def not_running(stream: Stream) -> NotRunning:
    return NotRunning(f"workflow {stream.workflow_id!r} has ended as {stream.status}")
