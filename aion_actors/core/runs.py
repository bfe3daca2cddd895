"""What can happen to an open run from outside its code."""

from __future__ import annotations

import logging

from aion_actors.core.admissions import Admissions
from aion_actors.core.batch import BatchJournal, Report
from aion_actors.core.cache import WorkflowCache
from aion_actors.core.callers import END, Callers
from aion_actors.core.checks import Checks
from aion_actors.core.handlers import Deferred, Waiting, handles
from aion_actors.core.lookup import find_open_run_of, find_stream
from aion_actors.core.queries import Queries
from aion_actors.history.listed import check_as_listed
from aion_actors.history.refusals import check_can_queue, check_current, stalled_error
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.errors import NonDeterminism
from aion_actors.model.limits import Limits
from aion_actors.model.status import Status
from aion_actors.protocol import between, keys, requests
from aion_actors.workflow.crashes import NeedsRetry, explain_crash


class Runs:
    """Each method adds to the open batch. A refusal is raised before anything is added."""

    def __init__(
        self,
        journal: BatchJournal,
        limits: Limits,
        cache: WorkflowCache,
        callers: Callers,
        checks: Checks,
        queries: Queries,
        admissions: Admissions,
    ) -> None:
        self._journal, self._limits, self._cache = journal, limits, cache
        self._callers, self._checks, self._queries = callers, checks, queries
        self._admissions = admissions

    @handles(requests.Signal)
    def signal(self, request: requests.Signal) -> Deferred | None:
        journal = self._journal
        stream = find_stream(journal, request.workflow_id)
        if request.key is not None and keys.look_up(journal, stream, request) is not None:
            return None
        check_current(stream, request.run_id)
        if request.only_if:
            check_as_listed(journal, stream, request.only_if)
        if self._checks.is_behind(stream, request):
            deferred = self._checks.defer(stream, request)
            keys.claim(journal, stream, request)
            return deferred
        signal = events.SignalReceived(request.name, request.payload_data, None)
        self.queue(stream, signal, admitted=request.admitted)
        keys.claim(journal, stream, request, b"")
        return None

    @handles(between.TimerDue)
    def fire_timer(self, timer: between.TimerDue) -> Deferred | None:
        stream = self._journal.find_open(timer.workflow_id)
        if stream is not None and stream.run_id == timer.run_id:
            if self._checks.is_behind(stream, timer):
                return Deferred(stream)
            if timer.ordinal in self._journal.pending_steps_of(stream).due:
                self.arrive(stream, events.TimerFired(timer.ordinal))
        return None

    @handles(requests.Result)
    def await_result(self, request: requests.Result) -> object:
        stream = find_stream(self._journal, request.workflow_id)
        if request.run_id not in (None, stream.run_id):
            return None
        if stream.is_settled and (stream.status.ended or stream.status_seq != request.known_stall):
            return self._journal.event_at(stream, stream.status_seq), stream.version
        return Waiting(request.workflow_id, END, request)

    @handles(requests.Pause)
    def request_pause(self, request: requests.Pause) -> None:
        self.pause(find_open_run_of(self._journal, request))

    def queue(self, stream: Stream, message: events.Arrival, *, admitted: bool = False) -> None:
        """Add a signal or an update, if the run can take one.

        One that its sender has `admitted` may have been acknowledged, so no limit turns it away.
        """
        if not admitted or stream.status.ended:
            check_can_queue(stream, self._limits)
        self.arrive(stream, message)

    def arrive(self, stream: Stream, arrival: events.Arrival) -> None:
        self._journal.append(stream, arrival)
        self._cache.wake(stream)

    def pause(self, stream: Stream) -> None:
        if stream.status is not Status.PAUSED:
            self._journal.append(stream, events.WorkflowPaused())
            if stream.is_waiting:
                self._admissions.leave(stream)
            self.stop_process(stream)

    def stop_process(self, stream: Stream) -> None:
        """The run has been paused, or ended from outside its code."""
        self._cache.drop(stream.workflow_id)
        self._checks.run_stopped(stream)
        self._queries.run_stopped(stream)

    def halt(self, stream: Stream, error: BaseException) -> None:
        """Stall a run from outside its own process."""
        self._cache.drop(stream.workflow_id)
        self.stall(stream, error)

    def stall(self, stream: Stream, error: BaseException, message_seq: int | None = None) -> None:
        """Set a run aside, with all its history, until somebody has put its code right.

        One that is not running was only being replayed for queries, and only those are refused.
        """
        workflow_id, needs_retry = stream.workflow_id, isinstance(error, NeedsRetry)
        turn = error.turn if isinstance(error, NonDeterminism) else None
        note = events.WorkflowStalled(*explain_crash(error), needs_retry, message_seq, turn)
        refusal = stalled_error(workflow_id, note)
        if stream.status is Status.RUNNING:
            self._journal.append(stream, note)
            self._callers.settle(workflow_id, END, (note, stream.version))
            self._callers.refuse_updates(workflow_id, refusal)
            self.report(stream, error, "has stalled: %s", note.reason)
        self._checks.run_stopped(stream)
        self._queries.refuse(workflow_id, refusal)

    def report(self, stream: Stream, error: BaseException, what: str, *args: object) -> None:
        """Log a failure once the batch is durable. `what` is a format for `args`."""
        run, name = (stream.workflow_id, stream.run_id), stream.workflow_type
        message, values = f"Workflow %r (%s) {what}", (run[0], name, *args)
        self._journal.batch.reports.append(Report(logging.ERROR, message, values, error, run, name))
