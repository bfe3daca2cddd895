"""Deduplication keys. Each stands for one request, so using it for another is refused."""

from __future__ import annotations

from aion_actors.history import rows
from aion_actors.history.journal import Journal
from aion_actors.history.stream import Stream
from aion_actors.model.errors import IdConflict


def check_use(journal: Journal, stream: Stream, key: str, use: str) -> None:
    """Raise `IdConflict` if the id has had `key` for another `use`, such as "signal 'paid'"."""
    row = journal.row(rows.owned_key(stream.key, rows.KEY_USE, key))
    if row is not None and (first := row.decode()) != use:
        raise IdConflict(
            f"workflow {stream.workflow_id!r} has had the key {key!r} for {first}, so it cannot "
            f"be used for {use}; give each request a key of its own"
        )


def note_use(journal: Journal, stream: Stream, key: str, use: str) -> None:
    journal.put(rows.owned_key(stream.key, rows.KEY_USE, key), use.encode())
