"""Queries on their way to a run's process. They wait here, so they outlive any one process."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from typing import Any

import attrs

from aion_actors.core.activities import Activities
from aion_actors.core.batch import BatchJournal, give_up_batch
from aion_actors.core.cache import WorkflowCache
from aion_actors.core.callers import Caller, Callers, copy_error
from aion_actors.core.handlers import Waiting, handles
from aion_actors.core.lookup import find_run_of, stall_of
from aion_actors.core.standing import standing_of
from aion_actors.history.refusals import check_current, not_running, promise_closed
from aion_actors.history.stream import Stream
from aion_actors.model.calls import NO_LIMITS
from aion_actors.model.codec import decode, encode
from aion_actors.model.errors import AionError, NoEngine, QueryFailed
from aion_actors.model.status import Status
from aion_actors.nif import query_pump
from aion_actors.protocol import requests
from aion_actors.protocol.requests import Request
from aion_actors.runtime.coroutines import Dropped
from aion_actors.workflow.execution import Execution


@attrs.define(eq=False)
class PendingQuery:
    request: Any
    after_seq: float
    """The arrival that the run must have seen before it answers."""


@attrs.define(eq=False)
class PendingCheck(PendingQuery):
    """A request that the run's code must pass before it is recorded.

    The code is asked once it has seen all that is recorded, and the request is then recorded before
    anything else. So of two withdrawals, the second is checked against what the first has left.
    """

    check: Callable[[Execution], object]
    """It returns None to pass the request. What it returns or raises otherwise is the answer."""


class Queries:
    """`pending` is by workflow id. The cache gives a process to each run that is in it."""

    handle_again: Callable[[Caller, Request], object]

    def __init__(
        self,
        journal: BatchJournal,
        callers: Callers,
        cache: WorkflowCache,
        pending: dict[str, deque[PendingQuery]],
    ) -> None:
        self._journal, self._callers, self._cache = journal, callers, cache
        self.pending = pending

    @handles(requests.Query)
    def ask(self, request: requests.Query) -> Waiting:
        stream = find_run_of(self._journal, request)
        is_running = stream.status is Status.RUNNING
        after_seq = stream.last_arrival if is_running else stream.watermark
        return self._add(stream, PendingQuery(request, after_seq))

    def ask_code(
        self, stream: Stream, request: Request, check: Callable[[Execution], object]
    ) -> Waiting:
        """Have `request` handled again, with `is_checked` set, if it passes."""
        return self._add(stream, PendingCheck(request, math.inf, check))

    def holds_up(self, request: Request) -> bool:
        """Whether it would be recorded before an earlier request that is still being checked."""
        if not request.ordered:
            return False
        workflow_id = getattr(request, "workflow_id", "")
        checks = (each for each in reversed(self.pending.get(workflow_id, ())) if _is_check(each))
        last = next(checks, None)
        if last is None or _are_calls_of_one_update(last.request, request):
            return False
        if not self._cache.is_put_off(workflow_id):
            return True
        # The requests of all other runs would wait too, and an engine that starts waits for them.
        refusal = NoEngine(
            f"workflow {workflow_id!r} was not yet running again, and a later request could not "
            "wait for it to check this one. Nothing was recorded; call again"
        )
        self._refuse_checks(workflow_id, refusal)
        return False

    def _refuse_checks(self, workflow_id: str, error: AionError) -> None:
        queries = self.pending[workflow_id]
        for check in list(filter(_is_check, queries)):
            queries.remove(check)
            self._callers.settle(workflow_id, check, None, copy_error(error))
        if not queries:
            del self.pending[workflow_id]

    def _add(self, stream: Stream, query: PendingQuery) -> Waiting:
        if (stalled := stall_of(self._journal, stream)) is not None:
            raise stalled
        if stream.status is not Status.RUNNING and (refusal := _refusal(stream, query.request)):
            raise refusal
        self.pending.setdefault(stream.workflow_id, deque()).append(query)
        self._cache.wake(stream)
        return Waiting(stream.workflow_id, query, query.request)

    def serve(self, stream: Stream, execution: Execution, activities: Activities) -> None:
        """Answer those whose arrivals the execution has seen."""

        def answer(query: PendingQuery) -> object:
            request = query.request
            check_current(stream, request.run_id)
            if request.name == requests.DESCRIBE_QUERY:
                standing = standing_of(stream.run_id, execution.process, activities)
                return encode([*standing], NO_LIMITS), decode
            return execution.answer(request.name, request.input_data)

        workflow_id, process = stream.workflow_id, execution.process
        queries = self.pending[workflow_id]
        while True:
            tag, served = query_pump.pump(process, queries, answer)
            for query, (outcome, value) in served if tag == "ok" else ():
                error = value.error if outcome == "error" else None
                self._callers.settle(workflow_id, query, value, error)
            is_behind = process.history.arrivals and stream.status is Status.RUNNING
            first = queries[0] if queries else None
            if type(first) is not PendingCheck or is_behind or process.giving_way or process.gone:
                break
            self._check(workflow_id, execution, queries.popleft())
        if not queries:
            del self.pending[workflow_id]
        self._journal.notify()

    def _check(self, workflow_id: str, execution: Execution, pending: Any) -> None:
        try:
            refusal = query_pump.read_only(execution.process, lambda: pending.check(execution))
        except AionError as error:
            self._callers.settle(workflow_id, pending, None, error)
            return
        if refusal is not None:
            self._callers.settle(workflow_id, pending, refusal)
            return
        pending.request.is_checked = True
        try:
            for caller in self._callers.take(workflow_id, pending):
                self.handle_again(caller, pending.request)
        except Exception as error:
            give_up_batch(self._journal, error)
            raise Dropped from None

    def run_rewound(self, stream: Stream) -> None:
        for query in self.pending.get(stream.workflow_id, ()):
            if not _is_check(query):
                query.after_seq = min(query.after_seq, stream.last_arrival)

    def run_stopped(self, stream: Stream) -> None:
        """The run has ended or is paused. Those that allow it get the state that it stopped in."""
        for query in self.pending.pop(stream.workflow_id, ()):
            if (refusal := _refusal(stream, query.request)) is not None:
                self._callers.settle(stream.workflow_id, query, None, refusal)
            else:
                if not _is_check(query):
                    query.after_seq = stream.watermark
                self.pending.setdefault(stream.workflow_id, deque()).append(query)
                self._cache.wake(stream)

    def refuse(self, workflow_id: str, error: BaseException) -> None:
        for query in self.pending.pop(workflow_id, ()):
            self._callers.settle(workflow_id, query, None, copy_error(error))
            self._journal.notify()


def _is_check(query: PendingQuery) -> bool:
    return type(query) is PendingCheck


def _are_calls_of_one_update(first: Request, second: Request) -> bool:
    """If so, the second needs the same check, and takes its place behind the first."""
    return type(first) is type(second) is requests.Update and first.name == second.name


def _refusal(stream: Stream, request: Request) -> AionError | None:
    """Return why a run that has ended or is paused cannot answer, if it cannot."""
    if stream.status.ended and isinstance(request, requests.Settle):
        return promise_closed(stream)
    if stream.status.ended:
        return (
            None
            if stream.watermark and getattr(request, "allow_ended", False)
            else not_running(stream)
        )
    if isinstance(request, requests.Update):
        # Its validator would see none of the updates that have come since the pause.
        return QueryFailed(
            f"workflow {stream.workflow_id!r} is paused, so update {request.name!r} cannot be "
            "validated. Nothing was recorded; call again once the run is resumed"
        )
    problem = f"workflow {stream.workflow_id!r} was paused before its first step"
    return None if stream.watermark else QueryFailed(problem)
