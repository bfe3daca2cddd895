"""Reading what is committed of a run, from any thread."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping

from aion_actors.history import rows
from aion_actors.history.chunks import event_of, read_page, unpack
from aion_actors.history.refusals import not_found
from aion_actors.history.rewind import without_abandoned
from aion_actors.history.run_history import Queued
from aion_actors.history.stream import Stream, read_stream
from aion_actors.model.errors import StillRunning
from aion_actors.model.events import Event, SignalReceived
from aion_actors.model.status import OPEN_STATUSES
from aion_actors.stores.contract import Reader

_LATEST_COUNTS = (256, 16, 1)
_LATEST_BYTES = 256 * 1024


def current_stream(store: Reader, workflow_id: str) -> Stream:
    stream = read_stream(store, workflow_id)
    if stream is None:
        raise not_found(workflow_id)
    return stream


def closed_run(store: Reader, stream: Stream, run_id: str | None) -> tuple[int, int] | None:
    """The numbers of the first and last event of an earlier run of the id, while it is kept."""
    if run_id is None or run_id == stream.run_id:
        return None
    row = rows.read_row(store, rows.owned_key(stream.key, rows.CLOSED_RUN, run_id))
    return None if row is None else unpack(row)[:2]


def event_at(store: Reader, stream: Stream, seq: int) -> Event:
    return read_page(store, stream.key, seq, max_bytes=1)[0]


def events_at(store: Reader, stream: Stream, seqs: Iterable[int]) -> dict[int, Event]:
    """Return those events by number, in order. A chunk that has several is read once."""
    found: dict[int, Event] = {}
    page: list[Event] = []
    for seq in sorted(seqs):
        if not page or page[-1].seq < seq:
            page = read_page(store, stream.key, seq, max_bytes=1)
        found[seq] = page[seq - page[0].seq]
    return found


def latest_events(store: Reader, stream: Stream) -> list[Event]:
    """Return up to 256 of the current run's own last events, and fewer if they are large."""
    for count in _LATEST_COUNTS:
        first = max(stream.first_seq, stream.last_seq - count + 1)
        page = read_page(store, stream.key, first, _LATEST_BYTES)
        if page[-1].seq >= stream.last_seq:
            break
    return page[: stream.last_seq - first + 1]


def span_of(store: Reader, stream: Stream, run_id: str | None) -> tuple[int, int]:
    """The numbers of the first and last event that `read_events` gives."""
    return closed_run(store, stream, run_id) or (stream.run_start, stream.last_seq)


def each_page(
    store: Reader, stream: Stream, run_id: str | None, from_seq: int = 0
) -> Iterator[list[Event]]:
    """What `read_events` gives, from `from_seq` on, for a caller who cannot hold it all."""
    retried, span = None, closed_run(store, stream, run_id)
    if span is None:
        span, run_id = (stream.run_start, stream.last_seq), stream.run_id
        retried = event_at(store, stream, stream.retry_seq) if stream.retry_seq else None
    seq, last_seq = max(span[0], from_seq), span[1]
    while seq <= last_seq:
        page = read_page(store, stream.key, seq)[: last_seq - seq + 1]
        seq += len(page)
        page = without_abandoned(page, retried)
        for event in page:
            event.workflow_id, event.run_id = stream.workflow_id, run_id or ""
        yield with_secrets_masked(store, stream, page)


def with_secrets_masked(store: Reader, stream: Stream, page: list[Event]) -> list[Event]:
    """Mark the signals of each name under which the id has received a secret."""
    if signals := [event for event in page if isinstance(event, SignalReceived)]:
        prefix = rows.owned_key(stream.key, rows.SECRET_SIGNAL)
        names = {key[len(prefix) :].decode() for key, _ in rows.each_with_prefix(store, prefix)}
        for signal in signals:
            signal.is_secret = signal.name in names
    return page


def stored_carried(store: Reader, stream: Stream) -> list[Queued]:
    prefix = rows.owned_key(stream.key, rows.BACKLOG)
    return carried_in(stream, rows.each_with_prefix(store, prefix))


def carried_in(stream: Stream, found: Iterable[tuple[bytes, bytes]]) -> list[Queued]:
    """The messages, among those rows, that earlier runs left to the stream's current one."""
    prefix = rows.owned_key(stream.key, rows.BACKLOG)
    return [
        event
        for key, value in sorted(each for each in found if each[0].startswith(prefix))
        if isinstance(event := event_of(value, int.from_bytes(key[-8:], "big")), Queued)
    ]


def stored_route(store: Reader, name: str) -> int | None:
    row = rows.read_row(store, rows.ROUTES + name.encode())
    return None if row is None else int(row)


def stored_routes(store: Reader) -> dict[str, int]:
    stored = rows.each_with_prefix(store, rows.ROUTES)
    return {key[len(rows.ROUTES) :].decode(): int(value) for key, value in stored}


def check_unused(store: Reader, name: str, version: int, changed: Mapping[str, Stream]) -> None:
    """Raise `StillRunning` if that version has an open run. `changed` are newer than the store."""
    prefixes = [rows.index_prefix(name, version, status) for status in sorted(OPEN_STATUSES)]
    stored = (id.decode() for each in prefixes for _, id in rows.each_with_prefix(store, each))
    for workflow_id in itertools.chain(
        (id for id, stream in changed.items() if stream.index_prefix() in prefixes),
        (id for id in stored if id not in changed),
    ):
        raise StillRunning(
            f"version {version} of {name!r} cannot be unloaded while it has open runs, such "
            f"as {workflow_id!r}"
        )


def stored_outcome(store: Reader, workflow_id: str) -> tuple[Event, int] | None:
    """Return the event that has ended or stalled the id's run, if any, and the run's version."""
    stream = current_stream(store, workflow_id)
    return (
        (event_at(store, stream, stream.status_seq), stream.version) if stream.is_settled else None
    )
