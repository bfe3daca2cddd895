"""The end of a run: what it releases, whom it tells, and what becomes of its children."""

from __future__ import annotations

from collections.abc import Iterable

from aion_actors.core.activities import Activities
from aion_actors.core.admissions import Admissions
from aion_actors.core.batch import BatchJournal
from aion_actors.core.cache import WorkflowCache
from aion_actors.core.callers import END, OUTPUT, Callers
from aion_actors.core.checks import Checks
from aion_actors.core.handlers import Deferred, handles
from aion_actors.core.inherited_children import inherited_children
from aion_actors.core.kept import Kept
from aion_actors.core.lookup import find_open_run_of, find_run_of
from aion_actors.core.outbox import Outbox
from aion_actors.core.runs import Runs
from aion_actors.history.pending_steps import PendingSteps
from aion_actors.history.refusals import RUN_TIMEOUT_PASSED, not_running, update_cut_off
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.errors import ChildFailed, Failure, StoreDamaged, WorkflowCrashed
from aion_actors.model.events import Answer, Event, StepAddress
from aion_actors.model.failures import describe_failure, encode_failure
from aion_actors.model.limits import Limits
from aion_actors.model.status import Status
from aion_actors.model.text import printable
from aion_actors.protocol import between, requests
from aion_actors.workflow import unhandled
from aion_actors.workflow.crashes import explain_crash, message_of


def parent_closed(parent_id: str) -> str:
    """Return the reason that a parent-close policy gives. A retry knows such a child by it."""
    return f"its parent {parent_id!r} ended"


class Endings:
    def __init__(
        self,
        journal: BatchJournal,
        limits: Limits,
        cache: WorkflowCache,
        callers: Callers,
        outbox: Outbox,
        runs: Runs,
        activities: Activities,
        checks: Checks,
        admissions: Admissions,
        kept: Kept,
    ) -> None:
        self._journal, self._limits, self._cache = journal, limits, cache
        self._callers, self._outbox, self._runs = callers, outbox, runs
        self._activities = activities
        self._checks, self._admissions, self._kept = checks, admissions, kept

    @handles(requests.Cancel)
    def request_cancel(self, request: requests.Cancel) -> Deferred | None:
        stream = find_run_of(self._journal, request)
        if not stream.is_waiting and self._checks.is_behind(stream, request):
            return Deferred(stream)
        self.cancel(stream, request.reason)
        return None

    def cancel(self, stream: Stream, reason: str | None) -> None:
        """A run that has never been admitted has nothing to clean up, and ends at once."""
        if stream.cancel_requested:
            return
        if stream.status.ended:
            raise not_running(stream)
        stream.cancel_requested = True
        self._runs.arrive(stream, events.WorkflowCancelRequested(reason))
        if stream.is_waiting and not stream.watermark:
            self.impose(stream, events.WorkflowCancelled(0, 0, reason))

    @handles(requests.Terminate)
    def terminate(self, request: requests.Terminate) -> None:
        stream = find_open_run_of(self._journal, request)
        self.impose(stream, events.WorkflowTerminated(request.reason))

    @handles(between.Stop)
    def stop(self, message: between.Stop) -> None:
        stream = self._journal.find_open(message.workflow_id)
        if stream is None or message.parent_id not in (None, stream.parent and stream.parent[0]):
            return
        if message.terminate:
            self.impose(stream, events.WorkflowTerminated(message.reason))
        else:
            self.cancel(stream, message.reason)

    def end(self, stream: Stream, ending: Event) -> None:
        """Record the end that a run's own turn has come to."""
        journal, workflow_id = self._journal, stream.workflow_id
        children = self.release(stream).children
        journal.append(stream, ending)
        journal.mark_ended(stream)
        if workflow_id in journal.awaited_ids:
            self._kept.run_ended(workflow_id)
        if stream.queueing is not None:
            self._admissions.leave(stream)
        if journal.on_boundary is not None:
            journal.on_boundary(stream, ending, None)
        if workflow_id in self._callers.waiting:
            self._callers.settle(workflow_id, END, (ending, stream.version))
            self._callers.settle(workflow_id, OUTPUT, None)
            if workflow_id in self._callers.waiting:
                self._callers.refuse_updates(workflow_id, update_cut_off(workflow_id))
        if stream.parent is not None:
            stream.parent_told = self._tell(stream, ending, stream.parent)
        for address in journal.take_joiners(stream) if stream.joined else ():
            is_parent = stream.parent is not None and address[0] == stream.parent[0]
            stream.parent_told |= self._tell(stream, ending, address) and is_parent
        if stream.schedule is not None:
            self._outbox.send(stream.shard, between.ScheduledRunEnded(stream.schedule))
        for child_id, policy in (*inherited_children(journal, stream), *children.values()):
            if policy != "abandon":
                how = (parent_closed(workflow_id), policy == "terminate", workflow_id)
                self._outbox.send(stream.shard, between.Stop(child_id, *how))

    def impose(self, stream: Stream, ending: Event) -> None:
        """End a run without running its code."""
        if stream.pending_signals:
            self._note_messages(stream)
        self.end(stream, ending)
        self._runs.stop_process(stream)

    def time_out(self, stream: Stream) -> None:
        reason = "its queue_timeout passed" if stream.is_waiting else None
        self.impose(stream, events.WorkflowTimedOut(reason))
        self._runs.report(stream, TimeoutError(reason or RUN_TIMEOUT_PASSED), "has timed out")

    def fail(
        self,
        stream: Stream,
        error: BaseException,
        how: str = "has crashed, and its policy is to fail it",
    ) -> None:
        """End a run for its crash. No turn takes this step, so its turn and ordinal are 0."""
        _, trace = explain_crash(error)
        failure = WorkflowCrashed(type(error).__name__, message_of(error), trace)
        self.impose(stream, events.WorkflowFailed(0, 0, encode_failure(failure, self._limits)))
        self._runs.report(stream, error, how)

    def join(self, target: Stream, address: StepAddress) -> Answer | None:
        """Return the end of `target` as a step's answer; or None, and the step gets it later."""
        if not target.status.ended:
            self._journal.add_joiner(target, address)
            return None
        ending = self._journal.event_at(target, target.status_seq)
        return self._as_answer(target, ending, address[2])

    def release(self, stream: Stream) -> PendingSteps:
        """Cancel the current run's timers, joins and attempts, and return its open steps."""
        journal = self._journal
        try:
            pending = journal.pending_steps_of(stream)
            attempted: Iterable[int] = pending.activities
        except StoreDamaged:
            # It can still be ended. Its timers are dropped as they fall due.
            pending, attempted = PendingSteps(), self._activities.ordinals_of(stream)
        for ordinal in attempted:
            self._activities.cancel(stream, ordinal)
        stream.heartbeats = False
        for ordinal, due in pending.due.items():
            journal.clear_deadline(stream, ordinal, due)
        for ordinal, target_id in pending.joins.items():
            if (target := journal.find_open(target_id)) is not None:
                journal.remove_joiner(target, (stream.workflow_id, stream.run_id, ordinal))
        for ordinal, (child_id, _) in pending.children.items():
            # A spawn that found its id running waits for it as a join does.
            if ordinal > 0 and (child := journal.find_open(child_id)) and child.joined:
                journal.remove_joiner(child, (stream.workflow_id, stream.run_id, ordinal))
        return pending

    def call_off(self, parent: Stream, child_id: str) -> None:
        """Stop a supervised child whose start is still on its way as its parent continues as new.

        Its shard may be starting it at this moment, and the parent's next run would not inherit it.
        """
        if self._journal.find_open(child_id) is None:
            reason = f"its parent {parent.workflow_id!r} continued as new before it had started"
            stop = between.Stop(child_id, reason, False, parent.workflow_id)
            self._outbox.send(parent.shard, stop)

    def report_unhandled(self, stream: Stream, note: events.WorkLeftUnhandled) -> None:
        message = "Workflow %r ended and left %s %r unhandled%s: %s"
        for kind, name, reason, count in note.items:
            times = f" ({count} times)" if count > 1 else ""
            what = (stream.workflow_id, kind, name, times, printable(reason))
            self._journal.batch.warn(message, *what)

    def _note_messages(self, stream: Stream) -> None:
        """Record the messages that are left by a run that is ended without a turn of its own."""
        run = self._cache.runs.get(stream.workflow_id)
        execution = None if run is None else run.execution
        # Only its code knows which it has taken, and such an end does not wait for a replay.
        if execution is not None and execution.process.turn == stream.watermark:
            note = unhandled.note(0, unhandled.messages(execution.process))
        else:
            item = ("other", "signals or updates", "its code had not taken them")
            note = unhandled.note(0, [item] * stream.pending_signals)
        self._journal.append(stream, note)
        self.report_unhandled(stream, note)

    def _tell(self, stream: Stream, ending: Event, address: StepAddress) -> bool:
        """Answer a step that waits for the run's end, and return whether its run is still open."""
        other = self._journal.find_open(address[0])
        if other is None or other.run_id != address[1]:
            return False
        self._outbox.answer(stream.shard, address, self._as_answer(stream, ending, address[2]))
        return True

    def _as_answer(self, stream: Stream, ending: Event, ordinal: int) -> Answer:
        workflow_id = stream.workflow_id
        if isinstance(ending, events.WorkflowCompleted):
            return events.ChildWorkflowCompleted(ordinal, workflow_id, ending.result_data)
        if isinstance(ending, events.WorkflowFailed):
            # A crash is no business error of the child's, so it is not raised as one.
            if ending.ordinal and isinstance(ending.failure, Failure):
                return events.ChildWorkflowFailed(ordinal, workflow_id, ending.failure_data)
            message = describe_failure(ending.failure_data)
        elif isinstance(ending, events.WorkflowTimedOut):
            message = ending.reason or RUN_TIMEOUT_PASSED
        else:
            message = getattr(ending, "reason", None) or "no reason was given"
        failure = ChildFailed(workflow_id, stream.status, message)
        failure_data = encode_failure(failure, self._limits)
        if stream.status is Status.CANCELLED:
            return events.ChildWorkflowCancelled(ordinal, workflow_id, failure_data)
        return events.ChildWorkflowFailed(ordinal, workflow_id, failure_data)
