"""The owner's end of the feed: copying each commit's events to it while any process follows."""

from __future__ import annotations

import hashlib
import time
from collections import deque

from aion_actors.core.batch import BatchJournal
from aion_actors.core.handlers import handles
from aion_actors.history import rows
from aion_actors.history.chunks import rows_of
from aion_actors.host.feed import ABANDONED_SECONDS, LEASE_SECONDS, ends, key_at, position_of
from aion_actors.protocol import requests

_KEPT_ROWS = 20_000
_KEPT_BYTES = 32 * 1024 * 1024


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
        for name, (_, said_at) in ends(journal.store).items():
            if name != self._name and said_at < time.time() - ABANDONED_SECONDS:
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
                # A follower that was only frozen finds this row, and asks for the feed again.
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
        key, row = key_at(self._name, self._position), self._journal.pack(entries)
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
            self._position = position_of(self._kept[-1][0]) if self._kept else 0
            self._begin_term(rows.read_row(store, rows.FOLLOWED))
            self._is_stale = False
