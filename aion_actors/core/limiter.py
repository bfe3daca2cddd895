"""One queue's limits: who has a place, who has begun lately, and whether the next one may."""

from __future__ import annotations

import heapq
import math

import attrs

from aion_actors.core.batch import BatchJournal
from aion_actors.core.lanes import Lanes
from aion_actors.history import rows
from aion_actors.history.chunks import unpack
from aion_actors.model.queues import QueueLimits, parse_rate
from aion_actors.protocol import queues
from aion_actors.protocol.between import Enqueue
from aion_actors.protocol.queues import QueueRecord
from aion_actors.runtime.clock import Clock


@attrs.define
class Place:
    group: str | None
    parent: bytes | None
    dependents: int = 0
    """How many of its children and activities are in this same queue, waiting or not."""
    dependents_in_group: int = 0


@attrs.define
class _Use:
    """That of a whole queue, or of one group."""

    places: dict[bytes, Place] = attrs.Factory(dict)
    starts: int = 0
    """How many have begun within the period of the rate."""

    def is_full(self, concurrency: int | None, rate: str | None) -> bool:
        if concurrency is not None and len(self.places) >= concurrency:
            return True
        return rate is not None and self.starts >= parse_rate(rate)[0]


class Limiter:
    """Whatever has no group is held only to the limits of the whole queue."""

    def __init__(self, journal: BatchJournal, clock: Clock, record: QueueRecord) -> None:
        self._journal, self._clock, self.record = journal, clock, record
        self.lanes = Lanes(journal, record.name)
        self._place_prefix = queues.prefix_of(record.name, queues.PLACE)
        self._start_prefix = queues.prefix_of(record.name, queues.START)
        self._all = _Use()
        self._groups: dict[str, _Use] = {}
        # A heap: when each start leaves its window, its row, and its group if it is a group's rate.
        self._window: list[tuple[float, bytes, str | None]] = []

    @property
    def due(self) -> float:
        """When, by the monotonic clock, a rate may let one in that now has to wait."""
        is_wanted = self._window and self.lanes.depth and not self.record.paused
        return self._window[0][0] if is_wanted else math.inf

    @property
    def is_unused(self) -> bool:
        return not (self.lanes.depth or self._all.places or self._window or self.record.paused)

    def load(self) -> None:
        store, now = self._journal.store, self._journal.now()
        self.lanes.load()
        for key, row in rows.each_with_prefix(store, self._place_prefix):
            self._occupy(key.removeprefix(self._place_prefix), Place(*unpack(row)))
        for key, row in rows.each_with_prefix(store, self._start_prefix):
            began, period, group = unpack(row)
            # The clock may have been set back since.
            self._count_start(key, min(began + period - now, period) / 1e6, group)

    def has_place(self, ticket: bytes) -> bool:
        return ticket in self._all.places

    def add(self, entry: Enqueue) -> None:
        self._count_dependent(entry.parent, entry.group, 1)
        if entry.has_place:
            self._give_place(entry)
        else:
            self.lanes.add(entry)

    def remove(self, ticket: bytes) -> None:
        """It may be waiting, have a place, or be gone already."""
        place = self._all.places.pop(ticket, None)
        if place is not None:
            self._journal.put(self._place_prefix + ticket, None)
            if place.group is not None:
                del self._groups[place.group].places[ticket]
                self._relieve(place.group)
        if (gone := place or self.lanes.remove(ticket)) is not None:
            self._count_dependent(gone.parent, gone.group, -1)

    def take(self) -> Enqueue | None:
        """Give a place to the ticket whose turn it is and return it, if the limits allow."""
        record, lanes = self.record, self.lanes
        while record.declared is not None and not record.paused and (entry := lanes.peek()):
            limits = record.limits if entry.limits is None else QueueLimits(*entry.limits)
            if self._all.is_full(limits.concurrency, limits.rate):
                break
            group = self._groups.get(entry.group or "")
            if group is not None and group.is_full(limits.group_concurrency, limits.group_rate):
                lanes.block()
                continue
            lanes.pop()
            self._give_place(entry)
            if limits.rate is not None:
                self._note_start(entry.ticket + b"q", limits.rate, None)
            if limits.group_rate is not None and entry.group is not None:
                self._note_start(entry.ticket + b"g", limits.group_rate, entry.group)
            return entry
        return None

    def expire_starts(self) -> None:
        now, window = self._clock.monotonic() + 1e-6, self._window
        while window and window[0][0] <= now:
            _, key, group = heapq.heappop(window)
            self._journal.put(key, None)
            self._use_of(group).starts -= 1
            if group is not None:
                self._relieve(group)

    def deadlock_of(self, entry: Enqueue) -> str | None:
        """Return why it could never get a place, if all that could make room would wait for it."""
        parent, limits = self._all.places.get(entry.parent or b""), self.record.limits
        if parent is None:
            return None
        places, whose = self._all.places.values(), f"queue {self.record.name!r}"
        is_stuck = self._all.is_full(limits.concurrency, None) and all(
            each.dependents or each is parent for each in places
        )
        if not is_stuck and entry.group is not None and entry.group == parent.group:
            group, whose = self._groups[entry.group], f"group {entry.group!r} in {whose}"
            is_stuck = group.is_full(limits.group_concurrency, None) and all(
                each.dependents_in_group or each is parent for each in group.places.values()
            )
        if not is_stuck:
            return None
        return (
            f"it would wait for ever, since every place of {whose} is held by a run that waits for "
            "work in that same queue. Put children and activities in another queue than their run"
        )

    def write(self) -> None:
        """Add the queue's totals to the batch, which is about to be sealed."""
        self.lanes.write()
        self.record.depth, self.record.running = self.lanes.depth, len(self._all.places)
        self._journal.put(queues.record_key(self.record.name), self.record.row())

    def _use_of(self, group: str | None) -> _Use:
        if group is None:
            return self._all
        if group not in self._groups:
            self._groups[group] = _Use()
        return self._groups[group]

    def _relieve(self, group: str) -> None:
        self.lanes.unblock(group)
        if not (self._groups[group].places or self._groups[group].starts):
            del self._groups[group]

    def _give_place(self, entry: Enqueue) -> None:
        place = Place(entry.group, entry.parent)
        self._occupy(entry.ticket, place)
        self._write_place(entry.ticket, place)

    def _occupy(self, ticket: bytes, place: Place) -> None:
        self._all.places[ticket] = self._use_of(place.group).places[ticket] = place

    def _write_place(self, ticket: bytes, place: Place) -> None:
        row = self._journal.pack(attrs.astuple(place, recurse=False))
        self._journal.put(self._place_prefix + ticket, row)

    def _count_dependent(self, parent: bytes | None, group: str | None, change: int) -> None:
        if parent is not None and (place := self._all.places.get(parent)) is not None:
            place.dependents += change
            place.dependents_in_group += change * (group == place.group)
            self._write_place(parent, place)

    def _note_start(self, which: bytes, rate: str, group: str | None) -> None:
        journal, key, seconds = self._journal, self._start_prefix + which, parse_rate(rate)[1]
        journal.put(key, journal.pack((journal.now(), round(seconds * 1e6), group)))
        self._count_start(key, seconds, group)

    def _count_start(self, key: bytes, seconds: float, group: str | None) -> None:
        heapq.heappush(self._window, (self._clock.monotonic() + seconds, key, group))
        self._use_of(group).starts += 1
