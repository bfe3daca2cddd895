"""Committed events, for subscriptions in other processes.

While any process follows, each commit copies its events to a row, whose key counts the events so
far. A reader that finds a gap knows how many it has missed. With nobody following there is no feed.

Nodes commit at the same time, so in a cluster each has a feed of its own, and a row that says where
that ends. One read of those rows gives a moment up to which all feeds can be merged.
"""

from __future__ import annotations

import hashlib
import time
from collections import deque
from collections.abc import Iterator

from aion_actors.core.batch import BatchJournal
from aion_actors.core.handlers import handles
from aion_actors.history import rows
from aion_actors.history.chunks import events_of, rows_of, unpack
from aion_actors.model.events import Event
from aion_actors.protocol import requests
from aion_actors.protocol.subscriptions import Subscriptions
from aion_actors.stores.contract import Chunk, Reader, Store

LEASE_SECONDS = 60.0
"""How long the feed is kept up after the last word from a follower, in real time."""

_KEPT_ROWS = 20_000
_KEPT_BYTES = 32 * 1024 * 1024
_ROWS_PER_READ = 100
# A live node that is followed says where its feed ends far more often than this.
_ABANDONED_SECONDS = 86_400
_MAX_FEEDS = 10_000


def _key(name: bytes, position: int) -> bytes:
    return rows.FEED + name + position.to_bytes(8, "big")


def _position(key: bytes) -> int:
    return int.from_bytes(key[-8:], "big")


def _ends(store: Reader) -> dict[bytes, tuple[int, int]]:
    """By each node's name: its feed's latest position, and when it said so."""
    found = store.scan(rows.FEED_ENDS, rows.after_prefix(rows.FEED_ENDS), _MAX_FEEDS)
    return {key[len(rows.FEED_ENDS) :]: unpack(row) for key, row in found}


def _latest_positions(store: Store) -> dict[bytes, int]:
    if store.is_cluster:
        return {name: position for name, (position, _) in _ends(store).items()}
    last = store.scan(rows.FEED, rows.after_prefix(rows.FEED), 1, reverse=True)
    return {b"": _position(last[0][0]) if last else 0}


class FeedWriter:
    """`name` is empty unless the store is a cluster's."""

    def __init__(self, journal: BatchJournal, name: bytes) -> None:
        self._journal = journal
        self._name = name
        self._kept: deque[tuple[bytes, int]] = deque()
        self._kept_bytes = self._position = 0
        self._until: float | None = None
        self._is_stale = True
        self._extensions = 0
        # What the row `FOLLOWED` held when this term began.
        self._followed: bytes | None = None

    @handles(requests.Follow)
    def follow(self, request: requests.Follow) -> None:
        self.extend()

    def extend(self) -> None:
        name = self._name
        if name and self._position and self._journal.row(rows.FEED_ENDS + name) is None:
            # Another node has swept it up as abandoned, and readers may still hold places in it.
            self._name = hashlib.shake_128(name).digest(len(name))
            self._is_stale = True
        self._restore()
        self._extensions += 1
        self._begin_term(self._name and self._name + b"%d" % self._extensions)
        self._journal.put(rows.FOLLOWED, self._followed)
        self._note_end()

    def adopt(self) -> None:
        """A follower told only the nodes that had shards. And one that died has left its feed."""
        journal = self._journal
        if not self._name:
            return
        if rows.read_row(journal.store, rows.FOLLOWED) is not None:
            self.extend()
        for name, (_, said_at) in _ends(journal.store).items():
            if name != self._name and said_at < time.time() - _ABANDONED_SECONDS:
                journal.put(rows.FEED_ENDS + name, None)
                for key, _ in rows.each_with_prefix(journal.store, rows.FEED + name):
                    journal.put(key, None)

    def forget(self) -> None:
        self._is_stale = True

    def write(self) -> None:
        """Add the open batch's events to it, just before it is committed."""
        if self._is_stale:
            self._restore()
        if self._until is None:
            return
        journal = self._journal
        if time.monotonic() > self._until:
            followed = journal.row(rows.FOLLOWED)
            # A change means that a follower has spoken since, though not to this node.
            self._begin_term(None if followed == self._followed else followed)
            if self._followed is None:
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

    def _begin_term(self, followed: bytes | None) -> None:
        self._followed = followed
        self._until = None if followed is None else time.monotonic() + LEASE_SECONDS

    def _add(self, count: int, entries: object) -> None:
        self._position += count
        key, row = _key(self._name, self._position), self._journal.pack(entries)
        self._journal.put(key, row)
        self._kept.append((key, len(row)))
        self._kept_bytes += len(row)
        self._note_end()

    def _note_end(self) -> None:
        if self._name:
            end = self._journal.pack((self._position, int(time.time())))
            self._journal.put(rows.FEED_ENDS + self._name, end)

    def _trim(self, most_rows: int) -> None:
        kept = self._kept
        while len(kept) > most_rows or (len(kept) > 1 and self._kept_bytes > _KEPT_BYTES):
            key, size = kept.popleft()
            self._kept_bytes -= size
            self._journal.put(key, None)

    def _restore(self) -> None:
        if self._is_stale:
            store = self._journal.store
            stored = rows.each_with_prefix(store, rows.FEED + self._name)
            self._kept = deque((key, len(row)) for key, row in stored)
            self._kept_bytes = sum(size for _, size in self._kept)
            self._position = _position(self._kept[-1][0]) if self._kept else 0
            self._begin_term(rows.read_row(store, rows.FOLLOWED))
            self._is_stale = False


class FeedReader:
    """Gives this process's subscriptions what is committed from its making on."""

    def __init__(self, store: Store, subscriptions: Subscriptions) -> None:
        self._store = store
        self._subscriptions = subscriptions
        self._positions = _latest_positions(store)

    def read(self) -> bool:
        """Pass on all that is there by now, and say whether there was any."""
        behind = {
            name: latest
            for name, latest in _latest_positions(self._store).items()
            if latest > self._positions.setdefault(name, 0)
        }
        if len(behind) == 1:
            ((name, latest),) = behind.items()
            for position, missed, tails in self._rows(name, latest):
                self._pass_on(missed, tails)
                self._positions[name] = position
        elif behind:
            found = [row for each in behind.items() for row in self._rows(*each)]
            tails = _in_order([tail for _, _, each in found for tail in each])
            self._pass_on(sum(missed for _, missed, _ in found), tails)
            self._positions.update(behind)
        return bool(behind)

    def _rows(self, name: bytes, latest: int) -> Iterator[tuple[int, int, list[list[Event]]]]:
        """Up to `latest`: each row's position, how many events were missed before it, its tails."""
        position, stop = self._positions[name], _key(name, latest + 1)
        while position < latest:
            page = self._store.scan(_key(name, position + 1), stop, _ROWS_PER_READ)
            if not page:
                yield latest, latest - position, []
                return
            for key, row in page:
                tails = [_tail(*entry) for entry in unpack(row)]
                missed, position = _position(key) - sum(map(len, tails)) - position, _position(key)
                yield position, missed, tails

    def _pass_on(self, missed: int, tails: list[list[Event]]) -> None:
        if missed:
            self._subscriptions.skip(missed)
        self._subscriptions.publish(tails)


def _in_order(tails: list[list[Event]]) -> list[list[Event]]:
    """Merge several feeds by time. A stream is in two of them once it has moved."""
    tails.sort(key=lambda tail: (tail[0].recorded_microseconds, tail[0].seq))
    # The clock can have gone back, so each stream's places are filled in the order of its events.
    # An id can have had several streams, so a stream is known by its runs.
    by_run: dict[str, deque[list[Event]]] = {}
    for tail in sorted(tails, key=lambda tail: tail[0].seq):
        stream = by_run.setdefault(tail[0].run_id, deque())
        stream.append(tail)
        by_run[tail[-1].run_id] = stream  # A run that continues as new is in its successor's tail.
    return [by_run[tail[0].run_id].popleft() for tail in tails]


def _tail(workflow_id: str, last_seq: int, data: bytes, run_ids: list[str]) -> list[Event]:
    tail = events_of(Chunk(last_seq, data))
    for event, run_id in zip(tail, run_ids, strict=True):
        event.workflow_id, event.run_id = workflow_id, run_id
    return tail
