"""Those that wait in one queue, and whose turn is next.

A lane is the tickets of one group at one priority, oldest first. The lanes of the lowest priority
take turns. Tickets are rows, and only a few at the front of each lane are in memory.

A worker may have only some activities, so each activity that waits for one has lanes of its own.
Those that differ only in the activity share their group's turn, which goes to the oldest ticket.
"""

from __future__ import annotations

import bisect
import itertools
import operator
from collections import OrderedDict
from collections.abc import Collection

import attrs
from sortedcontainers import SortedDict  # type: ignore[import-untyped, unused-ignore]

from aion_actors.core.batch import BatchJournal
from aion_actors.history import rows
from aion_actors.history.chunks import unpack
from aion_actors.model.queues import MAX_PRIORITY
from aion_actors.protocol import queues
from aion_actors.protocol.between import Enqueue

_MOST_READ_AHEAD = 32
# Shared between a queue's lanes, though each has at least one when its turn comes.
_TICKETS_IN_MEMORY = 4096

fields_of = operator.attrgetter(*attrs.fields_dict(Enqueue))
"""What a row holds of a ticket. `attrs.astuple` takes six times as long."""


@attrs.define(eq=False)
class _Lane:
    priority: int
    group: str | None
    count: int = 0
    joined: int = 0
    """Its number in the order in which lanes went to the back of their rotation."""
    activity: str | None = None
    front: list[Enqueue] = attrs.Factory(list)
    read_to: bytes = b""
    """The last row that has been read for `front` while the present batch is open."""


def _worst_first(lane: _Lane) -> int:
    return -lane.priority


class Lanes:
    def __init__(self, journal: BatchJournal, name: str) -> None:
        self._journal, self._name = journal, name
        self._tickets = queues.prefix_of(name, queues.TICKET)
        self._lanes: dict[tuple[int, str | None, str | None], _Lane] = {}
        self._rotations: dict[str | None, SortedDict[int, OrderedDict[_Lane, None]]] = {}
        """By activity and priority."""
        self._peeked: list[_Lane] = []
        """The lane of the ticket that `peek` has given, and those that share its turn."""
        self._blocked: dict[str | None, dict[str | None, list[_Lane]]] = {}
        """By group and activity."""
        self._changed: dict[_Lane, None] = {}
        self._numbers = itertools.count()
        self._newest = b""
        self.depth = 0
        self.needs_commit = False
        """Whether the next ticket is in the open batch, and cannot be read until that is stored."""

    @property
    def activities(self) -> tuple[str, ...]:
        """Those that wait for a worker, and not for their group's limits."""
        return tuple(filter(None, self._rotations))

    def load(self) -> None:
        store = self._journal.store
        stored = rows.each_with_prefix(store, queues.prefix_of(self._name, queues.LANE))
        lanes = sorted((_Lane(*unpack(row)) for _, row in stored), key=lambda each: each.joined)
        self._numbers = itertools.count(lanes[-1].joined + 1 if lanes else 0)
        for lane in lanes:
            self._lanes[lane.priority, lane.group, lane.activity] = lane
            self._rotation_of(lane)[lane] = None
            self.depth += lane.count
        for key, _ in store.scan(self._tickets, rows.after_prefix(self._tickets), 1, reverse=True):
            self._newest = key.removeprefix(self._tickets)

    def has(self, ticket: bytes) -> bool:
        return ticket <= self._newest and self._journal.row(self._tickets + ticket) is not None

    def add(self, entry: Enqueue) -> None:
        journal, key = self._journal, (entry.priority, entry.group, entry.activity)
        if (lane := self._lanes.get(key)) is None:
            lane = self._lanes[key] = _Lane(entry.priority, entry.group, activity=entry.activity)
            self._to_back(lane)
        if len(lane.front) == lane.count < self._read_ahead():
            lane.front.append(entry)
        self._newest = max(self._newest, entry.ticket)
        self._count(lane, 1)
        row = journal.pack(fields_of(entry))
        journal.put(self._prefix(queues.WAITING, lane) + entry.ticket, row)
        journal.put(self._tickets + entry.ticket, journal.pack(key))

    def remove(self, ticket: bytes) -> Enqueue | None:
        """Take it out of its lane and return it, if it waits."""
        journal = self._journal
        if (row := journal.row(self._tickets + ticket)) is None:
            return None
        lane = self._lanes[unpack(row)]
        entry = Enqueue(*unpack(journal.row(self._prefix(queues.WAITING, lane) + ticket) or b""))
        if entry in lane.front:
            lane.front.remove(entry)
        self._delete(lane, ticket)
        return entry

    def peek(self, activities: Collection[str | None]) -> Enqueue | None:
        """Return the ticket whose turn it is, leaving out other activities and blocked groups."""
        lanes: list[_Lane] = [
            next(iter(by_priority.peekitem(0)[1]))
            for name, by_priority in self._rotations.items()
            if name in activities
        ]
        if len(lanes) > 1:
            first = min(lanes, key=lambda each: (each.priority, each.joined))
            alike = (self._lanes.get((first.priority, first.group, e.activity)) for e in lanes)
            lanes = [each for each in alike if each is not None and self._has_turns(each)]
        for lane in lanes:
            if not (lane.front or self._read_front(lane)):
                self.needs_commit = True
                return None
        self._peeked = sorted(lanes, key=lambda e: e.front[0].ticket) if len(lanes) > 1 else lanes
        return self._peeked[0].front[0] if lanes else None

    def pop(self) -> None:
        """Remove the ticket that `peek` has given. Its lane goes to the back."""
        lane = self._peeked[0]
        self._delete(lane, lane.front.pop(0).ticket)
        for each in self._peeked:
            if each.count:
                self._to_back(each)

    def block(self) -> None:
        """Pass over the lane of the ticket that `peek` has given, until `unblock` of its group."""
        lane = self._peeked[0]
        self._leave_rotation(lane)
        blocked = self._blocked.setdefault(lane.group, {}).setdefault(lane.activity, [])
        bisect.insort(blocked, lane, key=_worst_first)

    def unblock(self, group: str | None) -> None:
        """Give its best lane turns again. The next could have none until that one is empty."""
        for blocked in list(self._blocked.get(group, {}).values()):
            self._to_back(blocked[-1])
            self._leave_blocked(blocked[-1])

    def unblock_all(self) -> None:
        for group in list(self._blocked):
            self.unblock(group)

    def write(self) -> None:
        """Add the lanes' own rows to the batch, which is about to be sealed."""
        journal, changed, self._changed, self.needs_commit = self._journal, self._changed, {}, False
        for lane in changed:
            lane.read_to = b""
            row = journal.pack((lane.priority, lane.group, lane.count, lane.joined, lane.activity))
            journal.put(self._prefix(queues.LANE, lane), row if lane.count else None)

    def _rotation_of(self, lane: _Lane) -> OrderedDict[_Lane, None]:
        if (by_priority := self._rotations.get(lane.activity)) is None:
            by_priority = self._rotations[lane.activity] = SortedDict()
        rotation: OrderedDict[_Lane, None] = by_priority.setdefault(lane.priority, OrderedDict())
        return rotation

    def _to_back(self, lane: _Lane) -> None:
        rotation = self._rotation_of(lane)
        rotation[lane], lane.joined = None, next(self._numbers)
        rotation.move_to_end(lane)

    def _leave_rotation(self, lane: _Lane) -> None:
        by_priority = self._rotations[lane.activity]
        del by_priority[lane.priority][lane]
        if not by_priority[lane.priority]:
            del by_priority[lane.priority]
        if not by_priority:
            del self._rotations[lane.activity]

    def _count(self, lane: _Lane, change: int) -> None:
        lane.count += change
        self.depth += change
        # A lane that takes the place of an empty one comes after it, and so has the last word.
        self._changed[lane] = None

    def _delete(self, lane: _Lane, ticket: bytes) -> None:
        self._journal.put(self._prefix(queues.WAITING, lane) + ticket, None)
        self._journal.put(self._tickets + ticket, None)
        self._count(lane, -1)
        if lane.count:
            return
        del self._lanes[lane.priority, lane.group, lane.activity]
        if self._has_turns(lane):
            self._leave_rotation(lane)
            self.unblock(lane.group)
        else:
            self._leave_blocked(lane)

    def _has_turns(self, lane: _Lane) -> bool:
        return lane in self._rotations.get(lane.activity, {}).get(lane.priority, ())

    def _leave_blocked(self, lane: _Lane) -> None:
        blocked = self._blocked[lane.group][lane.activity]
        del blocked[bisect.bisect_left(blocked, _worst_first(lane), key=_worst_first)]
        if not blocked:
            del self._blocked[lane.group][lane.activity]
        if not self._blocked[lane.group]:
            del self._blocked[lane.group]

    def _read_front(self, lane: _Lane) -> list[Enqueue]:
        journal, prefix = self._journal, self._prefix(queues.WAITING, lane)
        front, stop = lane.front, rows.after_prefix(prefix)
        while not front and (
            page := journal.store.scan((lane.read_to or prefix) + b"\0", stop, self._read_ahead())
        ):
            lane.read_to, self._changed[lane] = page[-1][0], None
            front += (Enqueue(*unpack(row)) for key, row in page if key not in journal.batch.rows)
        return front

    def _read_ahead(self) -> int:
        return max(min(_TICKETS_IN_MEMORY // len(self._lanes), _MOST_READ_AHEAD), 1)

    def _prefix(self, kind: bytes, lane: _Lane) -> bytes:
        priority = (lane.priority + MAX_PRIORITY).to_bytes(4, "big")
        activity = b"\0" if lane.activity is None else b"\1" + rows.name_hash(lane.activity)
        return (
            queues.prefix_of(self._name, kind) + priority + (lane.group or "").encode() + activity
        )
