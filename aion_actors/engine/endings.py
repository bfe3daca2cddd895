"""The end of a run: what it releases, whom it tells, and what becomes of its children."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from aion_actors.engine import unhandled
from aion_actors.engine.crashes import explain_crash, message_of
from aion_actors.history import rows
from aion_actors.history.ledger import Ledger
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.errors import ChildFailed, Failure, StoreDamaged, WorkflowCrashed
from aion_actors.model.events import Event, StepAddress
from aion_actors.model.failures import describe_failure, encode_failure
from aion_actors.model.ids import FIRST_SHARD
from aion_actors.model.status import Status

if TYPE_CHECKING:
    from aion_actors.engine.node import Node


def parent_closed(parent_id: str) -> str:
    """The reason that a parent-close policy gives. A retry knows such a child by it."""
    return f"its parent {parent_id!r} ended"


class Endings:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._journal = node.journal

    def end(self, stream: Stream, ending: Event) -> None:
        """Record the end that a run's own turn has come to."""
        if not (children := self._end_one(stream, ending)):
            return
        # A queue and not recursion, since terminations can run down a chain of any length.
        orphans, courier = deque([(stream.workflow_id, children)]), self._node.courier
        while orphans:
            parent_id, children = orphans.popleft()
            reason, near = parent_closed(parent_id), []
            for child_id, policy in children:
                if not courier.is_far(stream, child_id):
                    near.append((child_id, policy))
                elif policy != "abandon":
                    courier.stop(child_id, reason, policy == "terminate", parent_id)
            for child, policy in self.running_children(parent_id, near):
                if policy == "cancel":
                    self._node.lifecycle.cancel(child, reason)
                elif policy == "terminate":
                    left = self._end_one(child, events.WorkflowTerminated(reason))
                    self._stop_process(child)
                    orphans.append((child.workflow_id, left))

    def cancel_from(
        self, origin: Stream, workflow_id: str, reason: str | None, *, only_its_child: bool = False
    ) -> None:
        """Have a run of any shard cancelled, if it is open."""
        send = (
            self._node.courier.stop if self._node.courier.is_far(origin, workflow_id) else self.stop
        )
        send(workflow_id, reason, False, origin.workflow_id if only_its_child else None)

    def stop(
        self, workflow_id: str, reason: str | None, terminate: bool, parent_id: str | None
    ) -> None:
        """Cancel or terminate a run if it is open and, given `parent_id`, that one's child."""
        stream = self._journal.find_open(workflow_id)
        if stream is None or parent_id not in (None, stream.parent and stream.parent[0]):
            return
        if terminate:
            self.impose(stream, events.WorkflowTerminated(reason))
        else:
            self._node.lifecycle.cancel(stream, reason)

    def impose(self, stream: Stream, ending: Event) -> None:
        """End a run without running its code."""
        self.end(stream, ending)
        self._stop_process(stream)
        if type(ending) is events.WorkflowTimedOut:
            error = TimeoutError("its run_timeout passed")
            self._node.lifecycle.report(stream, error, "has timed out")

    def fail(self, stream: Stream, error: BaseException) -> None:
        """End a run for its crash. No turn takes this step, so its turn and ordinal are 0."""
        _, trace = explain_crash(error)
        failure = WorkflowCrashed(type(error).__name__, message_of(error), trace)
        failure_data = encode_failure(failure, self._node.settings.limits)
        self.impose(stream, events.WorkflowFailed(0, 0, failure_data))
        self._node.lifecycle.report(stream, error, "has crashed, and its policy is to fail it")

    def join(self, target: Stream, address: StepAddress) -> events.Answer | None:
        """The end of `target` as a step's answer; or None, and the step gets it when it comes."""
        if not target.status.ended:
            self._journal.add_joiner(target, address)
            return None
        ending = self._journal.event_at(target, target.status_seq)
        return self._tidings(target, ending, address[2])

    def release(self, stream: Stream) -> Ledger:
        """Cancel the current run's timers, joins and attempts, and return its open steps."""
        journal = self._journal
        try:
            ledger = journal.ledger_of(stream)
        except StoreDamaged:
            # It can still be ended. Its timers are dropped as they fall due.
            ledger = Ledger()
        for ordinal, due in ledger.due.items():
            journal.clear_deadline(stream, ordinal, due)
        for ordinal, target_id in ledger.joins.items():
            if (target := journal.find_open(target_id)) is not None:
                journal.remove_joiner(target, (stream.workflow_id, stream.run_id, ordinal))
        for ordinal, (child_id, _) in ledger.children.items():
            # A spawn that found its id running waits for it as a join does.
            if ordinal > 0 and (child := journal.find_open(child_id)) and child.joined:
                journal.remove_joiner(child, (stream.workflow_id, stream.run_id, ordinal))
        self._node.activities.cancel_all(stream.run_id)
        if stream.heartbeats:
            stream.heartbeats = False
            for ordinal in ledger.activities:
                journal.put(rows.owned_key(stream.key, rows.HEARTBEAT, ordinal), None)
        return ledger

    def running_children(
        self, parent_id: str, children: Iterable[tuple[str, str]]
    ) -> Iterator[tuple[Stream, str]]:
        """Those that the policy applies to. A run that a spawn only attached to is not its own."""
        for child_id, policy in children:
            child = None if policy == "abandon" else self._journal.find_open(child_id)
            if child is not None and child.parent is not None and child.parent[0] == parent_id:
                yield child, policy

    def _end_one(self, stream: Stream, ending: Event) -> list[tuple[str, str]]:
        node, journal = self._node, self._journal
        children = self.release(stream).children
        if stream.pending_signals and not getattr(ending, "turn", 0):
            unhandled.note_messages(node, stream)
        journal.append(stream, ending)
        journal.mark_ended(stream)
        if node.tracing is not None:
            node.tracing.ended(stream, ending)
        if stream.parent is not None:
            tidings = self._tidings(stream, ending, stream.parent[2])
            stream.parent_told = node.lifecycle.answer(stream.shard, stream.parent, tidings)
        for address in journal.take_joiners(stream) if stream.joined else ():
            tidings = self._tidings(stream, ending, address[2])
            told = node.lifecycle.answer(stream.shard, address, tidings)
            stream.parent_told |= (
                told and stream.parent is not None and address[0] == stream.parent[0]
            )
        if stream.schedule is not None and stream.shard == FIRST_SHARD:
            node.schedules.run_ended(stream.schedule)
        elif stream.schedule is not None:
            node.courier.scheduled_run_ended(stream.schedule)
        node.results.publish(stream, ending)
        node.updates.run_closed(stream, None)
        node.retention.run_closed(stream.workflow_type)
        return list(children.values())

    def _stop_process(self, stream: Stream) -> None:
        self._node.residency.drop(stream.workflow_id)
        self._node.queries.run_stopped(stream)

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
        elif isinstance(ending, events.WorkflowTimedOut):
            message = "its run_timeout passed"
        else:
            message = getattr(ending, "reason", None) or "no reason was given"
        failure = ChildFailed(workflow_id, stream.status, message)
        failure_data = encode_failure(failure, self._node.settings.limits)
        if stream.status is Status.CANCELLED:
            return events.ChildWorkflowCancelled(ordinal, workflow_id, failure_data)
        return events.ChildWorkflowFailed(ordinal, workflow_id, failure_data)
