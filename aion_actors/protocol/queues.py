"""Queues as they are stored, and as any process reads them. The rows are a stored format."""

from __future__ import annotations

from collections.abc import Container
from datetime import timedelta
from typing import Self

import attrs

from aion_actors.history import rows
from aion_actors.history.chunks import pack, unpack
from aion_actors.history.queueing import Queueing
from aion_actors.history.stream import Stream
from aion_actors.model.queues import OWN_QUEUE_PREFIX, QueueLimits, unknown_queue
from aion_actors.protocol.between import Enqueue
from aion_actors.stores.contract import Reader

# The kinds of row that a queue has.
LANE = b"l"
"""By priority and group: ``[priority, group, how many wait, when it joined the rotation]``."""
WAITING = b"w"
"""By priority, group and ticket: the fields of its `Enqueue`."""
TICKET = b"t"
"""By ticket, and so oldest first: ``[priority, group]`` of one that waits."""
PLACE = b"p"
"""By ticket: the fields of a `Place`."""
DEPENDENT = b"d"
"""By ticket: the fields of an `Enqueue` that has a parent, whether it waits or has a place."""
START = b"s"
"""By ticket and a letter: ``[time, group]`` of a start that counts towards a rate."""


@attrs.define
class QueueRecord:
    name: str
    declared: QueueLimits | None = None
    """The limits that an engine was last opened with. Until one has been, nothing is admitted."""
    limits: QueueLimits = QueueLimits()  # noqa: RUF009  # A tuple.
    paused: bool = False
    depth: int = 0
    running: int = 0

    @classmethod
    def read(cls, row: bytes) -> Self:
        name, declared, limits, *rest = unpack(row)
        return cls(name, declared and QueueLimits(*declared), QueueLimits(*limits), *rest)

    def row(self) -> bytes:
        return pack(attrs.astuple(self, recurse=False))


@attrs.frozen
class QueueInfo:
    """A queue as last committed. `depth` counts those that wait; `running`, those with a place."""

    name: str
    concurrency: int | None
    rate: str | None
    group_concurrency: int | None
    group_rate: str | None
    paused: bool
    depth: int
    running: int
    oldest_wait: timedelta | None


def run_of(ticket: bytes) -> bytes:
    """Return the stream key in a run's ticket. A retry has another ticket with the same key."""
    return ticket[8:-8]


def record_key(name: str) -> bytes:
    return rows.QUEUES + name.encode()


def prefix_of(name: str, kind: bytes) -> bytes:
    return rows.IN_QUEUE + rows.name_hash(name) + kind


def read_records(store: Reader) -> list[QueueRecord]:
    return [QueueRecord.read(row) for _, row in rows.each_with_prefix(store, rows.QUEUES)]


def find_record(store: Reader, name: str) -> QueueRecord:
    """Raises `InvalidValue`."""
    if (row := rows.read_row(store, record_key(name))) is None:
        known = (each.name for each in read_records(store))
        raise unknown_queue(name, (each for each in known if not each.startswith(OWN_QUEUE_PREFIX)))
    return QueueRecord.read(row)


def check_known(store: Reader, declared: Container[str], queueing: Queueing | None) -> None:
    """Refuse a start in a queue that neither this process nor an earlier engine has declared."""
    name = None if queueing is None else queueing.queue
    if name is not None and name not in declared:
        if name.startswith(OWN_QUEUE_PREFIX):
            raise unknown_queue(name, ())
        find_record(store, name)


def info_of(store: Reader, record: QueueRecord, now_microseconds: int) -> QueueInfo:
    prefix, oldest = prefix_of(record.name, TICKET), None
    for key, _ in store.scan(prefix, rows.after_prefix(prefix), 1) if record.depth else ():
        since = int.from_bytes(key[len(prefix) :][:8], "big")
        oldest = timedelta(microseconds=max(now_microseconds - since, 0))
    counts = (record.depth, record.running)
    return QueueInfo(record.name, *record.limits, record.paused, *counts, oldest)


def enqueue_of(stream: Stream) -> Enqueue | None:
    """Return what tells the run's queue of it, if it is in line or has a place."""
    queueing = stream.queueing
    if queueing is None or queueing.queue is None or not queueing.ticket:
        return None
    outer, queue = queueing.outer, queueing.queue
    return Enqueue(
        queue,
        queueing.ticket,
        stream.workflow_id,
        queueing.group,
        queueing.priority,
        outer[1] if outer and outer[0] == queue else None,
        has_place=not queueing.is_waiting,
    )
