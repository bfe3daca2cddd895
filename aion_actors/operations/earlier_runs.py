"""The runs that a workflow id has had before its current one."""

from __future__ import annotations

import heapq

from aion_actors.history import rows
from aion_actors.history.chunks import unpack
from aion_actors.history.reading import event_at
from aion_actors.history.stream import STATUS_AFTER, Stream
from aion_actors.model.errors import StoreDamaged
from aion_actors.model.events import WorkflowContinuedAsNew
from aion_actors.model.times import to_datetime
from aion_actors.operations.forms import EarlierRun
from aion_actors.stores.contract import Reader

_LISTED = 20


def earlier_runs(store: Reader, stream: Stream) -> tuple[list[EarlierRun], int]:
    """Return the latest of those that are kept, newest first, and the number of the others."""
    prefix = rows.owned_key(stream.key, rows.CLOSED_RUN)
    found = [(unpack(row), key) for key, row in rows.each_with_prefix(store, prefix)]
    latest = [
        EarlierRun(
            key[len(prefix) :].decode(),
            last - first + 1,
            to_datetime(ended),
            _ending(store, stream, last),
        )
        for (first, last, ended), key in heapq.nlargest(_LISTED, found)
    ]
    return latest, len(found) - len(latest)


def _ending(store: Reader, stream: Stream, seq: int) -> str | None:
    try:
        last = event_at(store, stream, seq)
    except StoreDamaged:
        return None  # Retention may have taken it.
    if isinstance(last, WorkflowContinuedAsNew):
        return "continued_as_new"
    status = STATUS_AFTER.get(type(last))
    return status if status is not None and status.ended else None
