"""The index of runs by their parent and by their queue. A run that has neither has no row in it."""

from __future__ import annotations

from aion_actors.history import rows
from aion_actors.history.journal import AnyJournal
from aion_actors.history.stream import Stream


def link_prefixes(parent_id: str | None, queue: str | None) -> list[bytes]:
    """With a stream key after them: the index rows of a run that has those."""
    named = ((rows.CHILDREN, parent_id), (rows.RUNS_OF_QUEUE, queue))
    return [table + rows.name_hash(name) for table, name in named if name is not None]


def links_of(stream: Stream) -> list[bytes]:
    parent, queueing = stream.parent, stream.queueing
    return link_prefixes(parent[0] if parent else None, queueing.queue if queueing else None)


def link(journal: AnyJournal, stream: Stream) -> None:
    for prefix in links_of(stream):
        journal.put(prefix + stream.key, stream.workflow_id.encode())


def unlink(journal: AnyJournal, stream: Stream) -> None:
    for prefix in links_of(stream):
        journal.put(prefix + stream.key, None)
