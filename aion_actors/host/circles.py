"""Warning of runs that wait for each other in a circle.

It reads the store on a thread of its own, so it sees hibernated runs and those of other nodes, and
adds nothing to a step. A circle is closed by a call or a join, and each of those has a row.
"""

from __future__ import annotations

import itertools
import logging
import time
from collections.abc import Iterator

from aion_actors.history import rows
from aion_actors.history.batch import Writes
from aion_actors.history.chunks import unpack
from aion_actors.history.journal import Journal
from aion_actors.history.pending_steps import PendingSteps
from aion_actors.history.stream import Stream
from aion_actors.host.node import Node
from aion_actors.model.errors import StoreError
from aion_actors.model.limits import DEFAULT_LIMITS
from aion_actors.runtime.threads import Ticker
from aion_actors.stores.contract import STREAM_KEY_BYTES, Store

logger = logging.getLogger("aion_actors")

PAUSE_SECONDS = 5.0

# However many runs wait, looking takes no more than this share of the time.
_SHARE = 0.01
_WAITS_PER_LOOK = 500
_MOST_NAMED = 10


class Circles:
    """A wait is followed once, when a second look finds it still there."""

    def __init__(self, store: Store, node: Node) -> None:
        self._store, self._node = store, node
        self._reader = Journal(store, Writes, DEFAULT_LIMITS, int, lambda: None)
        self.ticker = Ticker("aion-circles", self._tick)
        self._seen: set[bytes] = set()
        self._followed: set[bytes] = set()
        self._warned: set[bytes] = set()
        self._looked_at: object = None
        self._due = time.monotonic() + PAUSE_SECONDS
        self._is_asked = self._has_more = False

    def look(self) -> None:
        """For the watchdog's thread. An engine that has committed nothing reads nothing."""
        state = (self._node.inspector.commits, self._node.owned)
        is_news = self._has_more or state != self._looked_at
        if is_news and self._node.owned and not self._is_asked and time.monotonic() >= self._due:
            self._looked_at, self._is_asked = state, True
            self.ticker.notify()

    def _tick(self) -> None:
        if self._is_asked:
            began = time.monotonic()
            try:
                self._follow_old_waits()
            except StoreError as error:
                logger.debug("The waits between runs could not be read: %s", error)
            now = time.monotonic()
            self._due, self._is_asked = now + max(PAUSE_SECONDS, (now - began) / _SHARE), False

    def _follow_old_waits(self) -> None:
        waits, node = dict(rows.each_with_prefix(self._store, rows.JOINERS)), self._node
        own = {key for key, row in waits.items() if node.shards.of(unpack(row)[0]) in node.owned}
        old, self._seen = self._seen & own, own
        self._followed &= own
        self._warned &= waits.keys()
        for key in itertools.islice(old - self._followed, _WAITS_PER_LOOK):
            self._followed.add(key)
            if key not in self._warned:
                self._follow(key, unpack(waits[key])[0])
        self._has_more = self._followed != own

    def _follow(self, key: bytes, waiter_id: str) -> None:
        """Go from the waiter to those who wait for it, and so on, looking for its own target."""
        target = key[len(rows.JOINERS) :][:STREAM_KEY_BYTES]
        if (waiter := self._reader.find_open(waiter_id)) is None:
            return
        # For each run that has been reached: the run that it waits for, and the row of that wait.
        waits: dict[str, tuple[Stream, bytes | None]] = {waiter_id: (waiter, key)}
        reached = [waiter]
        for stream in reached:
            if stream.key == target:
                waits[waiter_id] = (stream, key)
                self._warn_if_true(waiter, waits)
                return
            for id, row_key in self._waiters_of(stream):
                if id not in waits and (other := self._reader.find_open(id)) is not None:
                    waits[id] = (stream, row_key)
                    reached.append(other)

    def _waiters_of(self, stream: Stream) -> Iterator[tuple[str, bytes | None]]:
        if stream.joined:
            for key, row in rows.each_with_prefix(self._store, rows.JOINERS + stream.key):
                yield unpack(row)[0], key
        if stream.parent is not None:
            yield stream.parent[0], None

    def _warn_if_true(self, first: Stream, waits: dict[str, tuple[Stream, bytes | None]]) -> None:
        circle, keys, stream = [first.workflow_id], set(), first
        while len(circle) == 1 or circle[-1] != circle[0]:
            target, key = waits[stream.workflow_id]
            if not _waits_for(self._reader.pending_steps_of(stream), target.workflow_id):
                return
            keys |= {key} if key else set()
            circle.append(target.workflow_id)
            stream = target
        self._warned |= keys
        names = [repr(each) for each in circle]
        if len(names) > _MOST_NAMED:
            names[_MOST_NAMED - 1 : -1] = ["..."]
        logger.warning(
            "Runs wait for each other in a circle: %s. They wait for ever, unless a timeout or a "
            "signal ends one of the waits. Cancel or terminate one of them; in the code, cast in "
            "one direction or use ctx.timeout",
            " -> ".join(names),
        )


def _waits_for(pending: PendingSteps, target_id: str) -> bool:
    """A row outlasts a wait that was given up, and a parent that has other work is not waiting."""
    if target_id in pending.joins.values():
        return True
    has_work = pending.activities or pending.due.keys() - {0}
    return not has_work and any(id == target_id for id, _ in pending.children.values())
