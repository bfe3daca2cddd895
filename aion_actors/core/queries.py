"""Queries on their way to a run's process. They wait here, so they outlive any one process."""

from __future__ import annotations

from collections import deque

import attrs

from aion_actors.core.activities import Activities
from aion_actors.core.batch import BatchJournal
from aion_actors.core.cache import WorkflowCache
from aion_actors.core.callers import Callers, copy_error
from aion_actors.core.checks import Checks
from aion_actors.core.handlers import Deferred, Waiting, handles
from aion_actors.core.lookup import find_run_of, stall_of
from aion_actors.core.standing import standing_of
from aion_actors.history.refusals import check_current, not_running
from aion_actors.history.stream import Stream
from aion_actors.model.calls import NO_LIMITS
from aion_actors.model.codec import decode, encode
from aion_actors.model.errors import AionError, QueryFailed
from aion_actors.model.status import Status
from aion_actors.nif import query_pump
from aion_actors.protocol import requests
from aion_actors.protocol.standing import Standing
from aion_actors.workflow.execution import Execution


@attrs.define(eq=False)
class PendingQuery:
    request: requests.Query
    after_seq: int
    """The arrival that the run must have seen before it answers."""


class Queries:
    """`pending` is by workflow id. The cache gives a process to each run that is in it."""

    def __init__(
        self,
        journal: BatchJournal,
        callers: Callers,
        cache: WorkflowCache,
        checks: Checks,
    ) -> None:
        self._journal, self._callers, self._cache = journal, callers, cache
        self._checks = checks
        self.pending: dict[str, deque[PendingQuery]] = {}

    @handles(requests.Query)
    def ask(self, request: requests.Query) -> object:
        stream = find_run_of(self._journal, request)
        if self._checks.can_go_on(stream) and self._checks.is_behind(stream, request):
            return Deferred(stream)
        if (stalled := stall_of(self._journal, stream)) is not None:
            raise stalled
        is_running = stream.status is Status.RUNNING
        if not is_running and (refusal := _refusal(stream, request)):
            if request.name == requests.DESCRIBE_QUERY and not stream.status.ended:
                # It has taken no step, but requests may wait for it.
                return _told(Standing(stream.run_id, [], [], {}, [], {}, self._unchecked(stream)))
            raise refusal
        query = PendingQuery(request, stream.last_arrival if is_running else stream.watermark)
        self.pending.setdefault(stream.workflow_id, deque()).append(query)
        self._cache.wake(stream)
        return Waiting(stream.workflow_id, query, request)

    def serve(self, stream: Stream, execution: Execution, activities: Activities) -> None:
        """Answer those whose arrivals the execution has seen."""

        def answer(query: PendingQuery) -> object:
            request = query.request
            check_current(stream, request.run_id)
            if request.name == requests.DESCRIBE_QUERY:
                unchecked = self._unchecked(stream)
                return _told(standing_of(stream.run_id, execution.process, activities, unchecked))
            return execution.answer(request.name, request.input_data)

        workflow_id = stream.workflow_id
        queries = self.pending[workflow_id]
        tag, served = query_pump.pump(execution.process, queries, answer)
        for query, (outcome, value) in served if tag == "ok" else ():
            error = value.error if outcome == "error" else None
            self._callers.settle(workflow_id, query, value, error)
        if not queries:
            del self.pending[workflow_id]
        self._journal.notify()

    def run_rewound(self, stream: Stream) -> None:
        for query in self.pending.get(stream.workflow_id, ()):
            query.after_seq = min(query.after_seq, stream.last_arrival)

    def run_stopped(self, stream: Stream) -> None:
        """The run has ended or is paused. Those that allow it get the state that it stopped in."""
        for query in self.pending.pop(stream.workflow_id, ()):
            if (refusal := _refusal(stream, query.request)) is not None:
                self._callers.settle(stream.workflow_id, query, None, refusal)
            else:
                query.after_seq = stream.watermark
                self.pending.setdefault(stream.workflow_id, deque()).append(query)
                self._cache.wake(stream)

    def refuse(self, workflow_id: str, error: BaseException) -> None:
        for query in self.pending.pop(workflow_id, ()):
            self._callers.settle(workflow_id, query, None, copy_error(error))
            self._journal.notify()

    def _unchecked(self, stream: Stream) -> int:
        queue = self._checks.queues.get(stream.workflow_id)
        entries = queue.entries if queue else ()
        return sum(type(each.request) is not requests.Query for each in entries)


def _told(standing: Standing) -> object:
    return encode([*standing], NO_LIMITS), decode


def _refusal(stream: Stream, request: requests.Query) -> AionError | None:
    """Return why a run that is not running cannot answer, if it cannot."""
    if stream.status.ended:
        return None if stream.watermark and request.allow_ended else not_running(stream)
    how = (
        "is queued, and has yet to take" if stream.status is Status.QUEUED else "was paused before"
    )
    problem = f"workflow {stream.workflow_id!r} {how} its first step"
    return None if stream.watermark else QueryFailed(problem)
