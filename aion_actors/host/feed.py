"""Committed events, for subscriptions in other processes.

While any process follows, each commit copies its events to a row, whose key counts the events so
far. A reader that finds a gap knows how many it has missed. With nobody following there is no feed.
A row without events says that the feed has lapsed, and that any number may be missing after it.

Nodes commit at the same time, so in a cluster each has a feed of its own, and a row that says where
that ends. One read of those rows gives a moment up to which all feeds can be merged.

A follower renews its interest every 20 seconds, and the feed is dropped at the first commit a
minute after the last renewal. The feed of a node that has gone is swept after a day, when shards
next move.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator

from aion_actors.history import rows
from aion_actors.history.chunks import events_of, unpack
from aion_actors.model.events import Event, WorkflowRetried, WorkflowStarted
from aion_actors.protocol.subscriptions import Subscriptions
from aion_actors.stores.contract import Chunk, Reader, Store

LEASE_SECONDS = 60.0
"""How long the feed is kept up after the last word from a follower, in real time."""
ABANDONED_SECONDS = 86_400
"""A live node that is followed says where its feed ends far more often than this."""

_ROWS_PER_READ = 100
_MAX_FEEDS = 10_000


def key_at(name: bytes, position: int) -> bytes:
    return rows.FEED + name + position.to_bytes(8, "big")


def position_of(key: bytes) -> int:
    return int.from_bytes(key[-8:], "big")


def ends(store: Reader) -> dict[bytes, tuple[int, int]]:
    """By each node's name: its feed's latest position, and when it said so."""
    found = store.scan(rows.FEED_ENDS, rows.after_prefix(rows.FEED_ENDS), _MAX_FEEDS)
    return {key[len(rows.FEED_ENDS) :]: unpack(row) for key, row in found}


def _latest_positions(store: Store) -> dict[bytes, int]:
    if store.is_cluster:
        return {name: position for name, (position, _) in ends(store).items()}
    last = store.scan(rows.FEED, rows.after_prefix(rows.FEED), 1, reverse=True)
    return {b"": position_of(last[0][0]) if last else 0}


class FeedReader:
    """Gives this process's subscriptions what is committed from its making on."""

    def __init__(self, store: Store, subscriptions: Subscriptions) -> None:
        self._store = store
        self._subscriptions = subscriptions
        self._positions = _latest_positions(store)
        self._read_at = time.time()
        self.has_lapsed = False
        """Whether it has come to a lapse. It then passes nothing on until `skip_to_end`."""

    def read(self) -> bool:
        """Pass on all that is there by now, and say whether there was any."""
        # After so long a feed may have been swept up, with the row that told of its lapse.
        self.has_lapsed |= time.time() - self._read_at >= ABANDONED_SECONDS
        if self.has_lapsed:
            return False
        behind = self._behind()
        if len(behind) == 1:
            ((name, latest),) = behind.items()
            for position, missed, tails in self._rows(name, latest):
                if not tails:
                    self.has_lapsed = True
                    break
                self._pass_on(missed, tails)
                self._positions[name] = position
        elif behind:
            found = [row for each in behind.items() for row in self._rows(*each)]
            if not all(tails for _, _, tails in found):
                self.has_lapsed = True
                return True
            tails = _in_order([tail for _, _, each in found for tail in each])
            self._pass_on(sum(missed for _, missed, _ in found), tails)
            self._positions.update(behind)
        return bool(behind)

    def skip_to_end(self) -> None:
        """Report a lapse, and all that has been committed since, as one gap."""
        behind = self._behind()
        count = sum(latest - self._positions[name] for name, latest in behind.items())
        self._positions.update(behind)
        self.has_lapsed = False
        self._subscriptions.skip(max(count, 1))

    def _behind(self) -> dict[bytes, int]:
        """The latest position of each feed that has not been read to its end."""
        positions, self._read_at = _latest_positions(self._store), time.time()
        return {
            name: latest
            for name, latest in positions.items()
            if latest > self._positions.setdefault(name, 0)
        }

    def _rows(self, name: bytes, latest: int) -> Iterator[tuple[int, int, list[list[Event]]]]:
        """Up to `latest`: each row's position, how many events were missed before it, its tails."""
        position, stop = self._positions[name], key_at(name, latest + 1)
        while position < latest:
            page = self._store.scan(key_at(name, position + 1), stop, _ROWS_PER_READ)
            if not page:
                yield latest, latest - position, []
                return
            for key, row in page:
                tails = [_tail(*entry) for entry in unpack(row)]
                missed, position = (
                    position_of(key) - sum(map(len, tails)) - position,
                    position_of(key),
                )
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
    by_end: dict[tuple[str, int], deque[list[Event]]] = {}
    for tail in sorted(tails, key=lambda tail: tail[0].seq):
        first, earlier = tail[0], None
        if isinstance(first, WorkflowStarted | WorkflowRetried):
            # A restart or a retry shares no tail with the run before it.
            earlier = by_end.get((first.workflow_id, first.seq - 1))
        stream = by_run.setdefault(first.run_id, earlier or deque())
        stream.append(tail)
        by_end[first.workflow_id, tail[-1].seq] = stream
        by_run[tail[-1].run_id] = stream  # A run that continues as new is in its successor's tail.
    return [by_run[tail[0].run_id].popleft() for tail in tails]


def _tail(workflow_id: str, last_seq: int, data: bytes, run_ids: list[str]) -> list[Event]:
    tail = events_of(Chunk(last_seq, data))
    for event, run_id in zip(tail, run_ids, strict=True):
        event.workflow_id, event.run_id = workflow_id, run_id
    return tail
