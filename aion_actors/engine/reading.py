"""Reading a run's committed events from a caller's thread."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from aion_actors.engine.lifecycle import not_found
from aion_actors.history import rows
from aion_actors.history.chunks import read_page, unpack
from aion_actors.history.rewind import without_abandoned
from aion_actors.history.stream import Stream, read_stream
from aion_actors.model.errors import StoreDamaged
from aion_actors.model.events import Event, SignalReceived
from aion_actors.stores.contract import Store

if TYPE_CHECKING:
    from aion_actors.engine.gateway import Gateway


def current_stream(store: Store, workflow_id: str) -> Stream:
    stream = read_stream(store, workflow_id)
    if stream is None:
        raise not_found(workflow_id)
    return stream


def closed_run(store: Store, stream: Stream, run_id: str | None) -> tuple[int, int] | None:
    """The numbers of the first and last event of an earlier run of the id, while it is kept."""
    if run_id is None or run_id == stream.run_id:
        return None
    row = rows.read_row(store, rows.owned_key(stream.key, rows.CLOSED_RUN, run_id))
    return None if row is None else unpack(row)[:2]


def event_at(store: Store, stream: Stream, seq: int) -> Event:
    return read_page(store, stream.key, seq, max_bytes=1)[0]


async def read_events(gateway: Gateway, stream: Stream, run_id: str | None) -> list[Event]:
    """Those of an earlier run; or else of the current one, with what it inherits by a retry."""

    def place() -> object:
        return stream.key, stream.run_start, closed_run(gateway.store, stream, run_id)

    while True:
        before = place()
        try:
            return await _read(gateway, stream, run_id)
        except StoreDamaged:
            # A snapshot, a delete or retention may have taken them while we read.
            stream = current_stream(gateway.store, stream.workflow_id)
            if place() == before:
                raise


async def _read(gateway: Gateway, stream: Stream, run_id: str | None) -> list[Event]:
    found = []
    for page in each_page(gateway.store, stream, run_id):
        found += page
        await gateway.pause()
    return found


def span_of(store: Store, stream: Stream, run_id: str | None) -> tuple[int, int]:
    """The numbers of the first and last event that `read_events` gives."""
    return closed_run(store, stream, run_id) or (stream.run_start, stream.last_seq)


def each_page(
    store: Store, stream: Stream, run_id: str | None, from_seq: int = 0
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


def with_secrets_masked(store: Store, stream: Stream, page: list[Event]) -> list[Event]:
    """Mark the signals of each name under which the id has received a secret."""
    if signals := [event for event in page if isinstance(event, SignalReceived)]:
        prefix = rows.owned_key(stream.key, rows.SECRET_SIGNAL)
        names = {key[len(prefix) :].decode() for key, _ in rows.each_with_prefix(store, prefix)}
        for signal in signals:
            signal.is_secret = signal.name in names
    return page
