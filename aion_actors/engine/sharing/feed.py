"""Committed events, for subscriptions in other processes.

While any process follows, each commit copies its events to a row, whose key counts the events so
far. A reader that finds a gap knows how many it has missed. With nobody following there is no feed.
"""

from __future__ import annotations

import time
from collections import deque

from aion_actors.engine.subscriptions import Subscriptions
from aion_actors.history import rows
from aion_actors.history.chunks import events_of, rows_of, unpack
from aion_actors.history.journal import Journal
from aion_actors.model.events import Event
from aion_actors.stores.contract import Chunk, Store

LEASE_SECONDS = 60.0
"""How long the feed is kept up after the last word from a follower, in real time."""

_KEPT_ROWS = 20_000
_KEPT_BYTES = 32 * 1024 * 1024
_ROWS_PER_READ = 100
_END = rows.after_prefix(rows.FEED)


def _key(position: int) -> bytes:
    return rows.FEED + position.to_bytes(8, "big")


def _position(key: bytes) -> int:
    return int.from_bytes(key[len(rows.FEED) :], "big")


def _latest_position(store: Store) -> int:
    last = store.scan(rows.FEED, _END, 1, reverse=True)
    return _position(last[0][0]) if last else 0


class FeedWriter:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._kept: deque[tuple[bytes, int]] = deque()
        self._kept_bytes = self._position = 0
        self._until: float | None = None
        self._is_stale = True

    def extend(self) -> None:
        self._restore()
        self._until = time.monotonic() + LEASE_SECONDS
        self._journal.put(rows.FOLLOWED, b"")

    def rolled_back(self) -> None:
        self._is_stale = True

    def write(self) -> None:
        """Add the open batch's events to it, just before it is committed."""
        if self._is_stale:
            self._restore()
        if self._until is None:
            return
        journal = self._journal
        if time.monotonic() > self._until:
            self._until = None
            journal.put(rows.FOLLOWED, None)
            # A follower that was only frozen finds this gap, and its readers get `Lagged`.
            self._add(1, [])
            self._trim(1)
            return
        streams = [stream for stream in journal.batch.streams.values() if stream.tail]
        if streams:
            entries = [
                (
                    stream.workflow_id,
                    stream.last_seq,
                    journal.pack(rows_of(stream.tail)),
                    [event.run_id for event in stream.tail],
                )
                for stream in streams
            ]
            self._add(sum(len(stream.tail) for stream in streams), entries)
            self._trim(_KEPT_ROWS)

    def _add(self, count: int, entries: object) -> None:
        self._position += count
        key, row = _key(self._position), self._journal.pack(entries)
        self._journal.put(key, row)
        self._kept.append((key, len(row)))
        self._kept_bytes += len(row)

    def _trim(self, most_rows: int) -> None:
        kept = self._kept
        while len(kept) > most_rows or (len(kept) > 1 and self._kept_bytes > _KEPT_BYTES):
            key, size = kept.popleft()
            self._kept_bytes -= size
            self._journal.put(key, None)

    def _restore(self) -> None:
        if self._is_stale:
            store = self._journal.store
            self._kept = deque(
                (key, len(row)) for key, row in rows.each_with_prefix(store, rows.FEED)
            )
            self._kept_bytes = sum(size for _, size in self._kept)
            self._position = _position(self._kept[-1][0]) if self._kept else 0
            followed = rows.read_row(store, rows.FOLLOWED) is not None
            self._until = time.monotonic() + LEASE_SECONDS if followed else None
            self._is_stale = False


class FeedReader:
    """Gives this process's subscriptions what is committed from its making on."""

    def __init__(self, store: Store, subscriptions: Subscriptions) -> None:
        self._store = store
        self._subscriptions = subscriptions
        self._position = _latest_position(store)

    def read(self) -> bool:
        """Pass on all that is there by now, and say whether there was any."""
        before, latest = self._position, _latest_position(self._store)
        while self._position < latest:
            for key, row in self._store.scan(_key(self._position + 1), _END, _ROWS_PER_READ):
                tails = [_tail(*entry) for entry in unpack(row)]
                missed = _position(key) - sum(map(len, tails)) - self._position
                self._position = _position(key)
                if missed:
                    self._subscriptions.skip(missed)
                self._subscriptions.publish(tails)
        return self._position > before


def _tail(workflow_id: str, last_seq: int, data: bytes, run_ids: list[str]) -> list[Event]:
    tail = events_of(Chunk(last_seq, data))
    for event, run_id in zip(tail, run_ids, strict=True):
        event.workflow_id, event.run_id = workflow_id, run_id
    return tail
