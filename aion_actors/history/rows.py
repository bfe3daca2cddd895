"""The keys of the rows that are derived from histories. Their layout is the stored format.

A key's first byte names its table. Numbers are big-endian, so keys sort as they do.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterator
from hashlib import blake2b

from aion_actors.model.status import Status
from aion_actors.stores.contract import STREAM_KEY_BYTES, Store

TIMERS = b"T"
WORK = b"W"
INDEX = b"I"
JOINERS = b"J"

# A status is stored as its position here, so a new one goes last.
STATUSES = (
    Status.RUNNING,
    Status.PAUSED,
    Status.STALLED,
    Status.COMPLETED,
    Status.FAILED,
    Status.CANCELLED,
    Status.TERMINATED,
    Status.TIMED_OUT,
)
STATUS_CODES = {status: code for code, status in enumerate(STATUSES)}

_TIMER = struct.Struct(">cHQ16sI")
_PAGE_ROWS = 500


def timer_key(shard: int, due_microseconds: int, stream: bytes, ordinal: int) -> bytes:
    """A pending timer or retry: ``[workflow_id, run_id, attempt]``, with attempt 0 for a timer."""
    return _TIMER.pack(TIMERS, shard, due_microseconds, stream, ordinal)


def read_timer_key(key: bytes) -> tuple[int, int]:
    """The due time and the ordinal."""
    _, _, due_microseconds, _, ordinal = _TIMER.unpack(key)
    return due_microseconds, ordinal


def shard_prefix(table: bytes, shard: int) -> bytes:
    return table + shard.to_bytes(2, "big")


def work_key(shard: int, stream: bytes) -> bytes:
    """A run that start-up must replay. Its value is the workflow id."""
    return shard_prefix(WORK, shard) + stream


@functools.lru_cache(maxsize=1024)
def index_prefix(workflow_type: str, version: int, status: Status) -> bytes:
    """With a stream key after it: a run by type, version and status. Its value is the id."""
    name = blake2b(workflow_type.encode(), digest_size=8).digest()
    return INDEX + name + struct.pack(">IB", version, STATUS_CODES[status])


def joiner_key(target: bytes, joiner: bytes, run_start: int, ordinal: int) -> bytes:
    """A step that waits for the end of the `target` stream. Its value is the step's address."""
    return JOINERS + target + joiner + struct.pack(">QI", run_start, ordinal)


def after_prefix(prefix: bytes) -> bytes:
    """The first key past all those that begin with `prefix`."""
    stem = prefix.rstrip(b"\xff")
    return stem[:-1] + bytes([stem[-1] + 1])


def each_with_prefix(store: Store, prefix: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The committed rows under `prefix`, read a page at a time."""
    start, stop = prefix, after_prefix(prefix)
    while page := store.scan(start, stop, _PAGE_ROWS):
        yield from page
        start = page[-1][0] + b"\0"


def index_partitions(store: Store) -> Iterator[tuple[bytes, Status, str]]:
    """Each index prefix that has runs, with its status and one of its ids: one seek apiece."""
    start, stop = INDEX, after_prefix(INDEX)
    while page := store.scan(start, stop, 1):
        key, value = page[0]
        prefix = key[:-STREAM_KEY_BYTES]
        yield prefix, STATUSES[prefix[-1]], value.decode()
        start = after_prefix(prefix)
