"""Listing runs. These functions block to read the store, and need no engine or client."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from datetime import datetime

from aion_actors.history import rows
from aion_actors.history.attributes import read_attributes
from aion_actors.history.filters import search_of
from aion_actors.history.reading import latest_events
from aion_actors.history.search import Found, find
from aion_actors.history.stream import Stream, read_stream
from aion_actors.model import events
from aion_actors.model.choices import whole_number
from aion_actors.model.errors import InvalidValue, StoreDamaged
from aion_actors.model.failures import describe_failure
from aion_actors.model.misfits import brief
from aion_actors.model.status import Status
from aion_actors.model.times import to_datetime
from aion_actors.operations.filters import Filters
from aion_actors.operations.forms import FailedAttempt, ListedRun, RunPage, RunSummary
from aion_actors.operations.json_values import to_json
from aion_actors.stores.contract import STREAM_KEY_BYTES, Store

MAX_PAGE = 1000
_FAILURE_CHARACTERS = 200


def read_runs(store: Store, filters: Filters, limit: int, cursor: str | None = None) -> RunPage:
    limit = whole_number(limit, "limit", most=MAX_PAGE)
    keys, runs = list(_matching(store, filters, limit + 1, _place(cursor))), []
    for key, workflow_id in keys[:limit]:
        stream = read_stream(store, workflow_id.decode())
        # Since the index was read, it may have been deleted and its id used again.
        if stream is not None and stream.key == key:
            summary = summary_of(store, stream)
            runs.append(ListedRun(**vars(summary), retrying=_retrying(store, stream)))
    return RunPage(runs, keys[limit - 1][0].hex() if len(keys) > limit else None)


def find_ids(store: Store, filters: Filters, limit: int) -> list[str]:
    return [workflow_id.decode() for _, workflow_id in _matching(store, filters, limit)]


def count_runs(store: Store, filters: Filters, limit: int | None) -> int:
    return sum(1 for _ in _matching(store, filters, limit))


def stored_types(store: Store) -> set[str]:
    """Return the workflows of which the store has a run."""
    found = (read_stream(store, id) for _, id in rows.partitions(store, rows.RUNS_OF_TYPE))
    return {stream.workflow_type for stream in found if stream is not None}


def summary_of(store: Store, stream: Stream) -> RunSummary:
    attributes = read_attributes(rows.read_row(store, rows.owned_key(stream.key, rows.ATTRIBUTES)))
    return RunSummary(
        stream.workflow_id,
        stream.run_id,
        stream.workflow_type,
        stream.version,
        stream.status,
        to_datetime(int.from_bytes(stream.key[:8], "big")),
        to_datetime(stream.last_microseconds),
        to_json(attributes),
        datetime_attributes=datetime_names(attributes),
    )


def datetime_names(attributes: Mapping[str, object]) -> list[str]:
    return [name for name, value in attributes.items() if isinstance(value, datetime)]


def _retrying(store: Store, stream: Stream) -> FailedAttempt | None:
    """Only the latest events are read, so that a long history costs a list no more."""
    if stream.status is not Status.RUNNING or stream.last_seq == stream.first_seq:
        return None
    try:
        latest = latest_events(store, stream)
    except StoreDamaged:
        return None  # A snapshot may have taken them. One run must not hide the others.
    failures: dict[int, events.ActivityAttemptFailed] = {}
    for event in latest:
        match event:
            case events.ActivityAttemptFailed():
                failures[event.ordinal] = event
            case events.Answer():
                failures.pop(event.ordinal, None)
            case events.ActivityCancelled():
                failures.pop(event.target, None)
    if not failures:
        return None
    worst = max(failures.values(), key=lambda each: each.attempt)
    return FailedAttempt(worst.attempt, describe_failure(worst.failure_data)[:_FAILURE_CHARACTERS])


def _matching(
    store: Store, filters: Filters, limit: int | None, below: bytes | None = None
) -> Iterator[Found]:
    return find(store, search_of({**filters.keywords(), "limit": limit}, below))


def _place(cursor: str | None) -> bytes | None:
    try:
        key = bytes.fromhex(cursor) if cursor else None
    except ValueError:
        key = b""
    if key is not None and len(key) != STREAM_KEY_BYTES:
        raise InvalidValue(f"{brief(cursor)} is not a cursor; pass the `next` of a page")
    return key
