"""One queue's limits: who has a place, who has begun lately, and whether the next one may."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Collection
from typing import NamedTuple

import attrs

from aion_actors.core.batch import BatchJournal
from aion_actors.core.lanes import Lanes, fields_of
from aion_actors.history import rows
from aion_actors.history.chunks import unpack
from aion_actors.model.queues import QueueLimits, parse_rate
from aion_actors.protocol import queues
from aion_actors.protocol.between import Enqueue
from aion_actors.protocol.queues import QueueRecord, run_of
from aion_actors.runtime.clock import Clock

Answer = tuple[Enqueue, str | None]
"""A ticket that has been given a place, or else the reason why it could never get one."""


class Place(NamedTuple):
    group: str | None
    parent: bytes | None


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


@attrs.define
class _Window:
    """The starts that count towards the queue's rate, or towards the groups' rate."""

    seconds: float = 0
    starts: deque[tuple[float, bytes, str | None]] = attrs.Factory(deque)
    """Oldest first: its time by the monotonic clock, its row, and the group that it counts for."""

    @property
    def due(self) -> float:
        return self.starts[0][0] + self.seconds if self.starts else math.inf


class Limiter:
    """Whatever has no group is held only to the limits of the whole queue."""

    def __init__(self, journal: BatchJournal, clock: Clock, record: QueueRecord) -> None:
        self._journal, self._clock, self.record = journal, clock, record
        self.lanes = Lanes(journal, record.name)
        self._place_prefix = queues.prefix_of(record.name, queues.PLACE)
        self._start_prefix = queues.prefix_of(record.name, queues.START)
        self._dependent_prefix = queues.prefix_of(record.name, queues.DEPENDENT)
        self.last_turn = 0
        """Orders a worker's queues, by when each last gave an attempt to one."""
        self._all = _Use()
        self._groups: dict[str, _Use] = {}
        # By a run's stream key: its children and activities in this same queue, waiting or not.
        self._dependents: dict[bytes, dict[bytes, Enqueue]] = {}
        self._windows = (_Window(), _Window())
        self._follow(record.limits)

    @property
    def due(self) -> float:
        """When, by the monotonic clock, a rate may let one in that now has to wait."""
        is_wanted = self.lanes.depth and not self.record.paused
        return min(self._windows[0].due, self._windows[1].due) if is_wanted else math.inf

    @property
    def is_unused(self) -> bool:
        return not (self.lanes.depth or self._all.places or self._all.starts or self.record.paused)

    def load(self) -> None:
        store, now = self._journal.store, self._journal.now()
        self.lanes.load()
        for key, row in rows.each_with_prefix(store, self._place_prefix):
            self._occupy(key.removeprefix(self._place_prefix), Place(*unpack(row)))
        for _, row in rows.each_with_prefix(store, self._dependent_prefix):
            self._depend(Enqueue(*unpack(row)))
        starts = (
            (unpack(row), key) for key, row in rows.each_with_prefix(store, self._start_prefix)
        )
        for (began, group), key in sorted(starts, key=lambda each: each[0][0]):
            # The clock may have been set back since.
            self._count_start(key, max(now - began, 0) / 1e6, group)

    def has_place(self, ticket: bytes) -> bool:
        return ticket in self._all.places

    def add(self, entry: Enqueue) -> None:
        if entry.parent is not None:
            self._depend(entry)
            row = self._journal.pack(fields_of(entry))
            self._journal.put(self._dependent_prefix + entry.ticket, row)
            self.lanes.unblock(entry.group)  # So that `take` looks for a deadlock there.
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
        if (gone := place or self.lanes.remove(ticket)) is not None and gone.parent is not None:
            self._journal.put(self._dependent_prefix + ticket, None)
            del self._dependents[run_of(gone.parent)][ticket]
            if not self._dependents[run_of(gone.parent)]:
                del self._dependents[run_of(gone.parent)]

    def take(self, activities: Collection[str | None] = (None,)) -> Answer | None:
        """Give a place to the ticket whose turn it is, if the limits allow, or end a deadlock.

        `activities` are a worker's. None stands for all that needs no worker.
        """
        record, lanes = self.record, self.lanes
        while (
            record.declared is not None and not record.paused and (entry := lanes.peek(activities))
        ):
            limits, group = self._limits, self._groups.get(entry.group or "")
            if (wanted := entry.limits or record.limits) != limits:
                self._follow(QueueLimits(*wanted))
                self.expire_starts()
            elif self._all.is_full(limits.concurrency, limits.rate):
                return self._end_deadlock(None, limits.concurrency)
            elif group is not None and group.is_full(limits.group_concurrency, limits.group_rate):
                if refused := self._end_deadlock(entry.group, limits.group_concurrency):
                    return refused
                lanes.block()
            else:
                lanes.pop()
                self._give_place(entry)
                if limits.rate is not None:
                    self._note_start(entry.ticket + b"q", None)
                if limits.group_rate is not None and entry.group is not None:
                    self._note_start(entry.ticket + b"g", entry.group)
                return entry, None
        return None

    def expire_starts(self) -> None:
        now = self._clock.monotonic() + 1e-6
        for window in self._windows:
            while window.due <= now:
                _, key, group = window.starts.popleft()
                self._journal.put(key, None)
                self._use_of(group).starts -= 1
                if group is not None:
                    self._relieve(group)

    def write(self) -> None:
        """Add the queue's totals to the batch, which is about to be sealed."""
        self.lanes.write()
        self.record.activities = self.lanes.activities
        self.record.depth, self.record.running = self.lanes.depth, len(self._all.places)
        self._journal.put(queues.record_key(self.record.name), self.record.row())

    def _follow(self, limits: QueueLimits) -> None:
        """Go by these from now on. A rate's new period holds for the earlier starts too."""
        self._limits = limits
        for window, rate in zip(self._windows, (limits.rate, limits.group_rate), strict=True):
            window.seconds = window.seconds if rate is None else parse_rate(rate)[1]

    def _end_deadlock(self, group: str | None, concurrency: int | None) -> Answer | None:
        """Refuse a ticket, if all that could make room in the queue or group wait for room."""
        use = self._use_of(group)
        if not (self._dependents and use.is_full(concurrency, None)):
            return None
        stuck = None
        for ticket in reversed(use.places):
            dependents = reversed(self._dependents.get(run_of(ticket), {}).values())
            last = next((each for each in dependents if group in (None, each.group)), None)
            if last is None:
                return None
            stuck = stuck or (None if self.has_place(last.ticket) else last)
        if stuck is None:
            return None
        self.remove(stuck.ticket)
        whose = ("" if group is None else f"group {group!r} in ") + f"queue {self.record.name!r}"
        return stuck, (
            f"it would wait for ever, since every place of {whose} is held by a run that waits for "
            "work in that same queue. Put children and activities in another queue than their run"
        )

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
        self._journal.put(self._place_prefix + entry.ticket, self._journal.pack(tuple(place)))

    def _occupy(self, ticket: bytes, place: Place) -> None:
        self._all.places[ticket] = self._use_of(place.group).places[ticket] = place

    def _depend(self, entry: Enqueue) -> None:
        self._dependents.setdefault(run_of(entry.parent or b""), {})[entry.ticket] = entry

    def _note_start(self, which: bytes, group: str | None) -> None:
        journal, key = self._journal, self._start_prefix + which
        journal.put(key, journal.pack((journal.now(), group)))
        self._count_start(key, 0, group)

    def _count_start(self, key: bytes, seconds_ago: float, group: str | None) -> None:
        began = self._clock.monotonic() - seconds_ago
        self._windows[group is not None].starts.append((began, key, group))
        self._use_of(group).starts += 1
