"""How a run stood when a bulk call chose it. Its owner checks that again before it acts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from aion_actors.history import attributes, rows
from aion_actors.history.chunks import pack, unpack
from aion_actors.history.journal import AnyJournal
from aion_actors.history.stream import Stream
from aion_actors.model.errors import NotRunning, StoreDamaged
from aion_actors.model.events import Event, WorkflowContinuedAsNew


class Listed(NamedTuple):
    """A request's `only_if`. It is part of the stored format."""

    stream: bytes
    last_seq: int
    statuses: Sequence[str] | None
    version: int | None
    attribute_ranges: Sequence[tuple[bytes, bytes]]
    """The run must have a row of the index of attributes in each."""

    def to_bytes(self) -> bytes:
        return pack(tuple(self))


def check_as_listed(journal: AnyJournal, stream: Stream, only_if: bytes) -> None:
    """Raise `NotRunning` unless this is still the run that was listed, and it still matches."""
    key, last_seq, statuses, version, ranges = Listed(*unpack(only_if))
    if (
        stream.key != key
        or (stream.first_seq > last_seq and not is_continuation(stream, journal.event_at))
        or (statuses is not None and stream.status not in statuses)
        or version not in (None, stream.version)
        or (ranges and not _has_attributes_in(journal, stream, ranges))
    ):
        raise NotRunning(f"workflow {stream.workflow_id!r} has changed since it was listed")


def is_continuation(stream: Stream, event_at: Callable[[Stream, int], Event]) -> bool:
    """Whether the current run came of continue-as-new or a snapshot, and not a start or a retry."""
    if stream.retry_seq or stream.run_start == 1:
        return False
    try:
        return isinstance(event_at(stream, stream.run_start - 1), WorkflowContinuedAsNew)
    except StoreDamaged:
        return True  # A snapshot has dropped the run before it.


def _has_attributes_in(
    journal: AnyJournal, stream: Stream, ranges: Sequence[tuple[bytes, bytes]]
) -> bool:
    values = attributes.read_attributes(journal.row(rows.owned_key(stream.key, rows.ATTRIBUTES)))
    keys = [each + stream.key for item in values.items() for each in attributes.prefixes(*item)]
    return all(any(start <= key < stop for key in keys) for start, stop in ranges)
