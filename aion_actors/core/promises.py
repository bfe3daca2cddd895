"""Settling a promise, once, for whoever has its token."""

from __future__ import annotations

import hmac

from aion_actors.core.batch import BatchJournal
from aion_actors.core.handlers import handles
from aion_actors.core.queries import Queries
from aion_actors.core.runs import Runs
from aion_actors.history.refusals import promise_closed
from aion_actors.history.starting import start_of
from aion_actors.model import events
from aion_actors.model.errors import PromiseClosed, PromiseNotFound
from aion_actors.model.tokens import Token
from aion_actors.protocol import requests
from aion_actors.workflow.execution import Execution


class Promises:
    def __init__(self, journal: BatchJournal, queries: Queries, runs: Runs) -> None:
        self._journal, self._queries, self._runs = journal, queries, runs

    @handles(requests.Settle)
    def settle(self, request: requests.Settle) -> object:
        journal, workflow_id, ordinal = self._journal, request.workflow_id, request.ordinal
        stream = journal.find(workflow_id)
        # Without the proof, a caller does not learn even whether the workflow exists.
        if stream is None or not _is_proven(request, start_of(journal, stream).seed):
            raise PromiseNotFound(
                "no promise has that token. Its run may have continued as new, or been deleted"
            )
        if stream.status.ended:
            raise promise_closed(stream)
        created = journal.pending_steps_of(stream).promises.get(ordinal)
        if created is None:
            raise PromiseClosed("that promise has already been resolved, rejected or cancelled")
        if created.retry_seq != request.retry_seq:
            raise PromiseClosed("a retry of its run has gone back to before that promise was made")
        if request.failed:
            self._runs.arrive(stream, events.PromiseRejected(ordinal, request.data))
        elif created.is_typed and not request.is_checked:

            def check(execution: Execution) -> None:
                request.data = execution.admit_to_promise(ordinal, request.data)

            return self._queries.ask_code(stream, request, check)
        else:
            self._runs.arrive(stream, events.PromiseResolved(ordinal, request.data))
        return None


def _is_proven(request: requests.Settle, seed: bytes) -> bool:
    token = Token.of(request.workflow_id, seed, request.ordinal, request.retry_seq)
    return hmac.compare_digest(request.proof, token.proof)
