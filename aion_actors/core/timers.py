"""Firing deadlines. They are rows of the store, and only the next due time is kept in memory."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Final

from aion_actors.core.batch import Batch, BatchJournal
from aion_actors.core.shards import Shards
from aion_actors.history import rows
from aion_actors.history.chunks import unpack
from aion_actors.history.stream import Stream

NEVER: Final = 2**63 - 1

_TIMERS_PER_COMMIT = 1000

Fire = Callable[[Stream, int, int], None]
"""Acts on a deadline of an open run, given its ordinal and the number of the attempt, if any."""


class Timers:
    def __init__(
        self,
        journal: BatchJournal,
        shards: Shards,
        fire: Fire,
        fire_kept: Callable[[str, int], None],
    ) -> None:
        self._fire_kept = fire_kept
        self._journal, self._shards, self._fire = journal, shards, fire
        # No stored timer of the shard is due before this. A shard that is absent has none.
        self._due: dict[int, int] = {}
        self._room = _TIMERS_PER_COMMIT
        self.next_due = NEVER
        self.imported_since: int | None = None
        """When the oldest request was sent, of an import that the inbox has yet to announce.

        An import's timers are there at once, so later ones have to wait for its requests.
        """

    def expect(self, dues: Mapping[int, int]) -> None:
        """The store has timers at these times, by shard. 0 stands for times that are not known."""
        for shard, due in dues.items():
            if shard in self._shards.epochs and due <= self._due.get(shard, due):
                self._due[shard] = due
                self.next_due = min(self.next_due, due)

    def begin_batch(self, sealed: Batch) -> None:
        self._room = _TIMERS_PER_COMMIT
        if sealed.dues:
            self.expect(sealed.dues)

    def forget(self) -> None:
        self._due, self.next_due, self.imported_since = {}, NEVER, None
        self._room = _TIMERS_PER_COMMIT
        self.expect(dict.fromkeys(self._shards.epochs, 0))

    def is_overdue(self, moment: int) -> bool:
        """Return whether an unfired timer, stored or in the batch, may be due by then."""
        dues = self._journal.batch.dues
        return self.next_due <= moment or (bool(dues) and min(dues.values()) <= moment)

    def fire_until(self, moment: int) -> bool:
        """Fire what is due by then and fits this batch. Return whether that was all."""
        if self.next_due <= moment:
            for due, shard in sorted((due, shard) for shard, due in self._due.items()):
                if due <= self._horizon(moment) and self._room > 0:
                    self._fire_page(shard, moment)
            self.next_due = min(self._due.values(), default=NEVER)
        return not self.is_overdue(self._horizon(moment))

    def look_for_import(self) -> None:
        journal, owned = self._journal, self._shards.epochs
        stored = rows.each_with_prefix(journal.store, rows.IMPORTED_SINCE)
        times = [
            int(row)
            for key, row in stored
            if int.from_bytes(key[-2:], "big") in owned and key not in journal.batch.rows
        ]
        self.imported_since = min(times, default=None)

    def _horizon(self, moment: int) -> int:
        return moment if self.imported_since is None else min(moment, self.imported_since)

    def _fire_page(self, shard: int, moment: int) -> None:
        journal, prefix = self._journal, rows.shard_prefix(rows.TIMERS, shard)
        stop = prefix + (moment + 1).to_bytes(8, "big")
        page = journal.store.scan(prefix, stop, _TIMERS_PER_COMMIT)
        if page:
            # After the scan, so that an import that the scan has seen is seen here too.
            self.look_for_import()
        horizon = self._horizon(moment)
        self._room -= len(page)
        for key, value in page:
            due, ordinal = rows.read_timer_key(key)
            if due > horizon:
                self._due[shard] = due
                return
            if key not in journal.batch.rows:
                journal.put(key, None)
                workflow_id, run_id, attempt = unpack(value)
                if not run_id:
                    self._fire_kept(workflow_id, ordinal)
                elif (stream := journal.find_open(workflow_id)) and stream.run_id == run_id:
                    self._fire(stream, ordinal, attempt)
        if len(page) < _TIMERS_PER_COMMIT:
            page = journal.store.scan(stop, rows.after_prefix(prefix), 1)
        if page:
            self._due[shard] = rows.read_timer_key(page[-1][0])[0]
        else:
            del self._due[shard]
