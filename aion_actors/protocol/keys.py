"""Deduplication keys, which make a signal or an update safe to send again."""

from __future__ import annotations

from aion_actors.history import rows
from aion_actors.history.journal import AnyJournal
from aion_actors.history.stream import Stream
from aion_actors.model.errors import IdConflict
from aion_actors.protocol.requests import Signal, Update

Keyed = Signal | Update


def look_up(journal: AnyJournal, stream: Stream, request: Keyed) -> bytes | None:
    """Return what the stream has stored for this request, if it has had it before.

    Raises `IdConflict` if the key is another request's. An unattended request may have been
    acknowledged, so that loses its key instead, and is kept.
    """
    if request.key is None:
        return None
    use = journal.row(rows.owned_key(stream.key, rows.KEY_USE, request.key))
    if use is None or use.decode() == _use_of(request):
        return journal.row(_row_key(stream, request, request.key))
    if request.unattended:
        request.key = None
        return None
    raise IdConflict(
        f"workflow {stream.workflow_id!r} has had the key {request.key!r} for {use.decode()}, so "
        f"it cannot be used for {_use_of(request)}; give each request a key of its own"
    )


def claim(journal: AnyJournal, stream: Stream, request: Keyed, row: bytes | None = None) -> None:
    """Keep the request's key from any other use. With a `row`, the request has been recorded."""
    if request.key is not None:
        use = _use_of(request).encode()
        journal.put(rows.owned_key(stream.key, rows.KEY_USE, request.key), use)
        if row is not None:
            journal.put(_row_key(stream, request, request.key), row)


def _use_of(request: Keyed) -> str:
    return f"{type(request).__name__.lower()} {request.name!r}"


def _row_key(stream: Stream, request: Keyed, key: str) -> bytes:
    kind = rows.SIGNAL_KEY if type(request) is Signal else rows.UPDATE_KEY
    return rows.owned_key(stream.key, kind, key)
