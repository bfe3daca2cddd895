"""Finding the promise that a token stands for. The owner and other processes refuse alike."""

from __future__ import annotations

import hmac

from aion_actors.history.journal import AnyJournal
from aion_actors.history.refusals import promise_closed
from aion_actors.history.starting import start_of
from aion_actors.history.stream import Stream
from aion_actors.model.errors import PromiseClosed, PromiseNotFound
from aion_actors.model.events import PromiseCreated
from aion_actors.model.tokens import Token
from aion_actors.protocol.requests import Settle


def find_run(journal: AnyJournal, request: Settle) -> Stream:
    """Raises unless the token was given out by a run that is still open."""
    stream = journal.find(request.workflow_id)
    # Without the proof, a caller does not learn even whether the workflow exists.
    if stream is None or not _is_proven(request, start_of(journal, stream).seed):
        raise PromiseNotFound(
            "no promise has that token. Its run may have continued as new, or been deleted"
        )
    if stream.status.ended:
        raise promise_closed(stream)
    return stream


def find_open(journal: AnyJournal, stream: Stream, request: Settle) -> PromiseCreated:
    """Raises `PromiseClosed`. This reads the whole history, unless a process follows it."""
    created = journal.pending_steps_of(stream).promises.get(request.ordinal)
    if created is None:
        raise PromiseClosed("that promise has already been resolved, rejected or cancelled")
    if created.retry_seq != request.retry_seq:
        raise PromiseClosed("a retry of its run has gone back to before that promise was made")
    return created


def _is_proven(request: Settle, seed: bytes) -> bool:
    token = Token.of(request.workflow_id, seed, request.ordinal, request.retry_seq)
    return hmac.compare_digest(request.proof, token.proof)
