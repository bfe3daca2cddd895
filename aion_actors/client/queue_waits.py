"""Why a run or an attempt has no place in its queue, going by the queue's rows."""

from __future__ import annotations

import functools
from collections import Counter

from aion_actors.history import rows
from aion_actors.history.chunks import unpack
from aion_actors.model.queues import QueueLimits, parse_rate
from aion_actors.protocol import queues
from aion_actors.stores.contract import Reader


class QueueState:
    """One queue, of which each kind of row is read at most once."""

    def __init__(self, store: Reader, name: str, now_microseconds: int) -> None:
        self._store, self._name, self._now = store, name, now_microseconds
        row = rows.read_row(store, queues.record_key(name))
        self._record = None if row is None else queues.QueueRecord.read(row)
        self._limits = QueueLimits() if self._record is None else self._record.limits

    def obstacle(self, ticket: bytes, group: str | None, activity: str | None = None) -> str | None:
        """Return what the ticket of a run or an `activity` waits for; None if it has a place."""
        record = self._record
        if ticket in self._places:
            return None
        if record is None:
            return "no engine has taken it into the queue yet"
        if record.declared is None:
            return "no engine has declared the queue"
        if record.paused:
            return "the queue is paused"
        if record.for_workers and activity not in self._served:
            return "no worker of the queue has this activity"
        concurrency, rate, group_concurrency, group_rate = self._limits
        if group is not None:
            if group_concurrency and self._places_by_group[group] >= group_concurrency:
                return f"its group is at the queue's group_concurrency of {group_concurrency}"
            if group_rate and self._starts[group] >= parse_rate(group_rate)[0]:
                return f"its group has used up the queue's group_rate of {group_rate}"
        if concurrency and record.running >= concurrency:
            return f"the queue is at its concurrency of {concurrency}"
        if rate and self._starts[None] >= parse_rate(rate)[0]:
            return f"the queue has used up its rate of {rate}"
        if record.for_workers:
            return "no worker has had room for it yet"
        return "its turn has not come, though no limit is full"

    @functools.cached_property
    def _served(self) -> set[str]:
        workers = queues.workers_of(self._store, self._name, self._now)
        return {name for worker in workers for name in worker.activities}

    @functools.cached_property
    def _places(self) -> dict[bytes, str | None]:
        """The group of each ticket that has a place."""
        prefix = queues.prefix_of(self._name, queues.PLACE)
        found = rows.each_with_prefix(self._store, prefix)
        return {key.removeprefix(prefix): unpack(row)[0] for key, row in found}

    @functools.cached_property
    def _places_by_group(self) -> Counter[str | None]:
        return Counter(self._places.values())

    @functools.cached_property
    def _starts(self) -> Counter[str | None]:
        """How many count towards each group's rate, and under None towards the queue's."""
        found = rows.each_with_prefix(self._store, queues.prefix_of(self._name, queues.START))
        counts = Counter[str | None]()
        for began, group in (unpack(row) for _, row in found):
            rate = self._limits.rate if group is None else self._limits.group_rate
            # A row may outlast its period.
            counts[group] += rate is not None and began + parse_rate(rate)[1] * 1e6 > self._now
        return counts
