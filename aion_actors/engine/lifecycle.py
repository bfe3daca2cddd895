"""What can happen to an open run from outside its code."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from aion_actors.engine import blocked_steps
from aion_actors.engine.crashes import NeedsRetry, explain_crash
from aion_actors.engine.starting import (
    StartOptions,
    check_same,
    microseconds,
    start_of,
    write_start,
)
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.errors import (
    NotRunning,
    TooManySignals,
    WorkflowNotFound,
)
from aion_actors.model.events import StepAddress
from aion_actors.model.limits import Limits
from aion_actors.model.status import Status

if TYPE_CHECKING:
    from aion_actors.engine.node import Node


class Lifecycle:
    """Each method adds to the open batch. A refusal is raised before anything is added."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._journal = node.journal

    def stream(self, workflow_id: str, run_id: str | None = None) -> Stream:
        """The id's stream. Given a `run_id`, that has to be its current run."""
        stream = self._journal.find(workflow_id)
        if stream is None:
            raise not_found(workflow_id)
        if run_id is not None:
            check_current(stream, run_id)
        return stream

    def open_stream(self, workflow_id: str, run_id: str | None = None) -> Stream:
        stream = self.stream(workflow_id, run_id)
        if stream.status.ended:
            raise not_running(stream)
        return stream

    def start(
        self,
        workflow_id: str | None,
        workflow_type: str,
        version: int,
        input_data: bytes,
        options: StartOptions,
    ) -> tuple[Stream, bool]:
        """The id's run, and whether it is new."""
        if workflow_id is not None and (existing := self._journal.find(workflow_id)) is not None:
            check_same(self._journal, existing, workflow_type, input_data)
            return existing, False
        return self.create(workflow_id, workflow_type, version, input_data, options), True

    def create(
        self,
        workflow_id: str | None,
        workflow_type: str,
        version: int,
        input_data: bytes,
        options: StartOptions,
    ) -> Stream:
        """Start a run of an id that has none, whichever node owns its shard."""
        node, journal = self._node, self._journal
        seconds = options.timeout_seconds
        if seconds is None and (definition := node.registry.find(workflow_type, version)):
            seconds = definition.timeout_seconds
        key, run_id, seed = node.ids.new_run(node.now_microseconds())
        started = events.WorkflowStarted(
            workflow_type,
            version,
            run_id,
            seed,
            input_data,
            options.parent,
            microseconds(seconds),
            options.schedule,
            node.settings.continue_after_events,
        )
        if node.tracing is not None:
            started.trace = options.trace
            node.tracing.starting(workflow_id or run_id, started)
        stream = write_start(journal, workflow_id, key, started, options.attributes_data)
        if stream.shard in node.epochs:
            node.residency.wake(stream)
        else:
            node.courier.created(stream, started.timeout_microseconds)
        return stream

    def queue(self, stream: Stream, message: events.Arrival, *, admitted: bool = False) -> None:
        """Add a signal or an update, if the run can take one.

        One that its sender has `admitted` may have been acknowledged, so no limit turns it away.
        """
        if not admitted or stream.status.ended:
            check_can_queue(stream, self._node.settings.limits)
        self.arrive(stream, message)

    def arrive(self, stream: Stream, arrival: events.Arrival) -> None:
        self._journal.append(stream, arrival)
        self._node.residency.wake(stream)

    def answer(self, shard: int, address: StepAddress, answer: events.Answer) -> bool:
        """Give a run's step its answer from `shard`, and say whether that run was still open."""
        other = self._journal.find_open(address[0])
        if other is None or other.run_id != address[1]:
            return False
        if other.shard == shard:
            self.arrive(other, answer)
        else:
            self._node.courier.answer(address, answer)
        return True

    def cancel(self, stream: Stream, reason: str | None) -> None:
        if stream.cancel_requested:
            return
        if stream.status.ended:
            raise not_running(stream)
        stream.cancel_requested = True
        self.arrive(stream, events.WorkflowCancelRequested(reason))

    def pause(self, stream: Stream) -> None:
        if stream.status is not Status.PAUSED:
            self._journal.append(stream, events.WorkflowPaused())
            self._node.residency.drop(stream.workflow_id)
            self._node.queries.run_stopped(stream)

    def resume(self, stream: Stream) -> None:
        if stream.status is Status.PAUSED:
            self.carry_on(stream, events.WorkflowResumed())

    def carry_on(self, stream: Stream, note: events.Event) -> None:
        """Record what makes a run `running` again, and replay it."""
        self._node.residency.drop(stream.workflow_id)
        self._journal.append(stream, note)
        # There may be no turn to take, but attempts to start, or a replay that is to be tried.
        stream.busy = True
        # A new run has a plan of which steps to take again.
        if not isinstance(note, events.WorkflowRetried):
            blocked_steps.take_again(self._node, stream)
        self._node.residency.wake(stream)

    def stall(self, stream: Stream, error: BaseException, message_seq: int | None = None) -> None:
        """Set a run aside, with all its history, until somebody has put its code right.

        One that is not running was only being replayed for queries, and only those are refused.
        """
        node = self._node
        needs_retry = isinstance(error, NeedsRetry)
        note = events.WorkflowStalled(*explain_crash(error), needs_retry, message_seq)
        if stream.status is Status.RUNNING:
            self._journal.append(stream, note)
            node.results.publish(stream, note)
            node.updates.run_stalled(stream, note)
            self.report(stream, error, "has stalled: %s", note.reason)
        node.queries.run_stalled(stream, note)

    def report(self, stream: Stream, error: BaseException, what: str, *args: object) -> None:
        """Log `what`, a format for `args`, once the batch is durable. A replay never comes here."""
        run, name = (stream.workflow_id, stream.run_id), stream.workflow_type
        write, text = self._node.failure_log.write, f"Workflow %r (%s) {what}"
        self._node.commits.after(
            lambda: write(logging.ERROR, error, run, name, text, run[0], name, *args)
        )

    def started(self, stream: Stream) -> events.WorkflowStarted:
        return start_of(self._journal, stream)


def check_can_queue(stream: Stream, limits: Limits, on_their_way: int = 0) -> None:
    """Raise unless the run can take another signal or update."""
    if stream.status.ended:
        raise not_running(stream)
    if (pending := stream.pending_signals + on_their_way) >= limits.max_pending_signals:
        raise TooManySignals(
            f"workflow {stream.workflow_id!r} has {pending} signals that it has "
            "not received (max_pending_signals); send again when it has caught up"
        )


def check_current(stream: Stream, run_id: str | None) -> None:
    """Raise `NotRunning` if a caller has named a run, and another has followed it."""
    if run_id not in (None, stream.run_id):
        raise NotRunning(
            f"run {run_id!r} of workflow {stream.workflow_id!r} has ended, and another has "
            "followed it; get the workflow without a run id to reach that one"
        )


def not_found(workflow_id: str) -> WorkflowNotFound:
    return WorkflowNotFound(f"no workflow has the id {workflow_id!r}")


def not_running(stream: Stream) -> NotRunning:
    return NotRunning(f"workflow {stream.workflow_id!r} has ended as {stream.status}")
