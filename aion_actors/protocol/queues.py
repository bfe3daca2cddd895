"""Queues as they are stored, and as any process reads them. The rows are a stored format."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from typing import Self

import attrs

from aion_actors.history import rows
from aion_actors.history.chunks import pack, unpack
from aion_actors.history.queueing import Queueing
from aion_actors.history.stream import Stream
from aion_actors.model.queues import (
    OWN_QUEUE_PREFIX,
    Queue,
    QueueLimits,
    holds_no_runs,
    unknown_queue,
)
from aion_actors.model.times import to_datetime
from aion_actors.protocol.between import Enqueue
from aion_actors.protocol.leases import PRESENT_SECONDS
from aion_actors.stores.contract import Reader

# The kinds of row that a queue has.
LANE = b"l"
"""By priority, group and activity: ``[priority, group, how many wait, its turn, activity]``."""
WAITING = b"w"
"""By the same and a ticket: the fields of its `Enqueue`."""
TICKET = b"t"
"""By ticket, and so oldest first: ``[priority, group, activity]`` of one that waits."""
PLACE = b"p"
"""By ticket: the fields of a `Place`."""
DEPENDENT = b"d"
"""By ticket: the fields of an `Enqueue` that has a parent, whether it waits or has a place."""
START = b"s"
"""By ticket and a letter: ``[time, group]`` of a start that counts towards a rate."""
WORKER = b"k"
"""By a worker's name: ``[name, activities, concurrency, when it last asked for work]``."""


@attrs.define
class QueueRecord:
    name: str
    declared: QueueLimits | None = None
    """The limits that an engine was last opened with. Until one has been, nothing is admitted."""
    limits: QueueLimits = QueueLimits()  # noqa: RUF009  # A tuple.
    paused: bool = False
    depth: int = 0
    running: int = 0
    for_workers: bool = False
    activities: tuple[str, ...] = ()
    """Those that wait for a worker."""

    @classmethod
    def read(cls, row: bytes) -> Self:
        name, declared, limits, *rest = unpack(row)
        return cls(name, declared and QueueLimits(*declared), QueueLimits(*limits), *rest)

    def row(self) -> bytes:
        return pack(attrs.astuple(self, recurse=False))


@attrs.frozen
class WorkerInfo:
    """A `Worker` that has asked a queue for work in the last 15 seconds.

    Attributes:
        name: The worker's name.
        activities: The names of the activities that it can run.
        concurrency: How many attempts it runs at once.
        last_seen: When it last asked.
    """

    name: str
    activities: tuple[str, ...]
    concurrency: int
    last_seen: datetime


@attrs.frozen
class QueueInfo:
    """A queue as last committed, with its ``name``.

    ``concurrency``, ``rate``, ``group_concurrency`` and ``group_rate`` are the limits of `Queue`
    that are now in force.

    Attributes:
        paused: Whether it admits nothing.
        depth: How many runs and attempts wait.
        running: How many have a place.
        oldest_wait: How long the oldest has waited, or None if none waits.
        workers: The workers that serve it, or None if it is not a queue for workers.
        unserved: The activities that wait in it and that none of its workers has.
    """

    name: str
    concurrency: int | None
    rate: str | None
    group_concurrency: int | None
    group_rate: str | None
    paused: bool
    depth: int
    running: int
    oldest_wait: timedelta | None
    workers: tuple[WorkerInfo, ...] | None
    unserved: tuple[str, ...]


def run_of(ticket: bytes) -> bytes:
    """Return the stream key in a run's ticket. A retry has another ticket with the same key."""
    return ticket[8:-8]


def attempt_of(ticket: bytes) -> tuple[str, int]:
    """Return the run id and the ordinal in an attempt's ticket."""
    return ticket[24:].decode(), int.from_bytes(ticket[16:24], "big")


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


def check_known(store: Reader, declared: Mapping[str, Queue], queueing: Queueing | None) -> None:
    """Refuse a start in a queue that neither this process nor an earlier engine has declared."""
    name = None if queueing is None else queueing.queue
    if name is None:
        return
    if name.startswith(OWN_QUEUE_PREFIX):
        raise unknown_queue(name, ())
    if declared[name].workers if name in declared else find_record(store, name).for_workers:
        raise holds_no_runs(name)


def present_worker(row: bytes, now_microseconds: int) -> WorkerInfo | None:
    name, activities, concurrency, seen = unpack(row)
    is_present = now_microseconds - seen <= PRESENT_SECONDS * 1e6
    return WorkerInfo(name, activities, concurrency, to_datetime(seen)) if is_present else None


def workers_of(store: Reader, name: str, now_microseconds: int) -> tuple[WorkerInfo, ...]:
    stored = rows.each_with_prefix(store, prefix_of(name, WORKER))
    return tuple(filter(None, (present_worker(row, now_microseconds) for _, row in stored)))


def unserved(activities: Iterable[str], workers: Iterable[WorkerInfo]) -> tuple[str, ...]:
    return tuple(sorted(set(activities).difference(*(each.activities for each in workers))))


def info_of(store: Reader, record: QueueRecord, now_microseconds: int) -> QueueInfo:
    prefix, oldest = prefix_of(record.name, TICKET), None
    for key, _ in store.scan(prefix, rows.after_prefix(prefix), 1) if record.depth else ():
        since = int.from_bytes(key[len(prefix) :][:8], "big")
        oldest = timedelta(microseconds=max(now_microseconds - since, 0))
    counts = (record.depth, record.running)
    workers = workers_of(store, record.name, now_microseconds) if record.for_workers else None
    served = (workers, unserved(record.activities, workers or ()))
    return QueueInfo(record.name, *record.limits, record.paused, *counts, oldest, *served)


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
