"""The keys of the rows that are derived from histories. Their layout is the stored format.

A key's first byte names its table. Numbers are big-endian, so keys sort as they do.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterator, Sequence
from hashlib import blake2b

from aion_actors.model.status import Status
from aion_actors.stores.contract import STREAM_KEY_BYTES, Reader

TIMERS = b"T"
WORK = b"W"
INDEX = b"I"
JOINERS = b"J"
RUNS_OF_TYPE = b"L"
ATTRIBUTE_INDEX = b"A"
ENDED = b"E"
OWNED = b"O"
SCHEDULES = b"S"
ROUTES = b"V"
CHILDREN = b"C"
"""By a hash of its parent's id, and its stream key: a run's workflow id."""
RUNS_OF_QUEUE = b"Qi"
"""Likewise, by a hash of the name of the queue that it was started in."""
QUEUES = b"Qc"
"""By name: a `QueueRecord`."""
IN_QUEUE = b"Qr"
"""By a hash of its name: a queue's other rows, which ``protocol/queues.py`` lists."""
CLAIMS = b"Qa"
"""By its run's shard and its ticket: the name of an attempt's queue; then a NUL, once admitted."""
DEFERRED = b"D"
"""By workflow id and a number: a request that waits for a check, or behind one that does."""
KEPT = b"Kr"
"""By workflow id and a number: a start (0) or a signal that is kept for the id's next run."""
KEPT_TALLIES = b"Kt"
"""By workflow id: ``[whether a start is kept, how many signals are, the last one's number]``."""
RECEIPTS = b"Rr"
"""By a key of its sender's: ``[sender, refusal]`` of a message that must be taken only once."""
RECEIPT_FENCE = b"Rf"
"""``[an id of the store, how often receipts have been removed]``."""
REFUSALS = b"Rn"
"""By sender: ``[how many refused messages it keeps, when it said so]``."""

# What processes that share a store leave for each other.
ANSWERS = b"Xa"
"""By the caller's 16 bytes and a number: the owner's answer to a request from the inbox."""
AWAITED = b"Xw"
"""By the same: a request that has left the inbox and is not answered yet."""
QUEUED = b"Xq"
"""By workflow id: how many messages wait for it, in the inbox for an engine or in `DEFERRED`."""
EXPECTED = b"Xe"
"""By a workflow id that had no run: nothing. A start or a signal for it is in the inbox."""
BLOCKED = b"Xb"
"""By workflow id, or a schedule's stream id: a `BlockedRun`, whose code has blocked an engine."""
FEED = b"Xf"
"""By the count of events so far: ``[workflow_id, last_seq, chunk, run ids]`` for each stream.

In a cluster each node has a feed, and its 16 bytes come before the count."""
FEED_ENDS = b"Xh"
"""By a node's 16 bytes: ``[count of events in its feed, time]``."""
FOLLOWED = b"Xo"
"""Present while the feed is wanted."""
IMPORTED_SINCE = b"Xi"
"""By shard: when an import's oldest request was sent, until the owner has come to the import."""
LIMITS = b"Xl"
"""The latest owner's limits by name, unless they are the defaults."""
PROBE = b"Xp"
"""Written to see whether a failing store works again, and never read."""

# The kinds of row in OWNED, which last as long as their stream.
ATTRIBUTES = b"a"
"""The search attributes, as a value."""
BACKLOG = b"b"
"""By its number: a signal or update that a run left unconsumed, as a chunk of one event."""
CHILD = b"c"
"""By a hash of its id: ``[child_id, policy, run id that spawned it]`` of a child that was running
when its parent continued as new."""
BLOCKED_STEPS = b"d"
"""The numbers, of 8 bytes each, of steps that met damage in another run and are to be repeated."""
FORKED_FROM = b"f"
"""``[original's id, its run id, from_seq, ids of the relatives to leave alone]`` of a fork."""
HEARTBEAT = b"h"
"""By ordinal: an open activity's latest details, as a value."""
FIRST_INPUT = b"i"
"""The input that the id was last started with, once it has had more than one run."""
KEY_USE = b"k"
"""By deduplication key: the kind and name of the request that it was first used for, as text."""
LATE_ANSWER = b"l"
"""By a send's number: ``[failed, data]`` that came after the run ended, or ``[run_id]`` of the
retry that waits for it."""
OUTPUT_END = b"n"
"""By an output stream's name: its last offset."""
OUTPUT_PIECE = b"o"
"""By that name and the last offset that it holds: a `Piece`."""
OUTPUT_SPAN = b"p"
"""By a `Source`, that name and a first offset: the rest of a `Span`."""
OUTPUT_SNAPSHOT = b"q"
"""By run id: ``[last event, time of its end]`` of a run that wrote to an output stream, and whose
events a snapshot has dropped. It is in `ENDED` too, so that retention removes what it wrote."""
CLOSED_RUN = b"r"
"""By run id: ``[first event, last event, time of its end]`` of a run that another has followed."""
SECRET_SIGNAL = b"m"
"""By signal name: nothing. One such signal has held a secret, so all their payloads are masked."""
SIGNAL_KEY = b"s"
"""By deduplication key: nothing."""
UPDATE_KEY = b"u"
"""By deduplication key: ``[request's number]``, then ``[number, failed, data]``."""
WAIT_MARK = b"w"
"""By a caller's 16 bytes and a number: nothing. That caller waits for the run's result."""
OWNED_PREFIX_BYTES = len(OWNED) + STREAM_KEY_BYTES + 1
"""The length of such a key up to and with its kind."""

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
    Status.QUEUED,
)
STATUS_CODES = {status: code for code, status in enumerate(STATUSES)}

_TIMER = struct.Struct(">cHQ16sI")
_ENDED = struct.Struct(">Q16sQ")
_PAGE_ROWS = 500


def timer_key(shard: int, due_microseconds: int, stream: bytes, ordinal: int) -> bytes:
    """A deadline: ``[workflow_id, run_id, attempt]``, where the attempt is 0 unless it is a retry.

    The ordinal 0 is the stream's own deadline: a run's timeout, or a schedule's next tick. With an
    empty run id, the ordinal numbers a row of `KEPT`, and `stream` is a hash of the workflow id.
    """
    return _TIMER.pack(TIMERS, shard, due_microseconds, stream, ordinal)


def read_timer_key(key: bytes) -> tuple[int, int]:
    """The due time and the ordinal."""
    _, _, due_microseconds, _, ordinal = _TIMER.unpack(key)
    return due_microseconds, ordinal


def shard_prefix(table: bytes, shard: int) -> bytes:
    return table + shard.to_bytes(2, "big")


def read_shard_key(table: bytes, key: bytes) -> tuple[int, bytes]:
    """Return the shard in a key that begins with a `shard_prefix`, and the rest."""
    return int.from_bytes(key[len(table) :][:2], "big"), key[len(table) + 2 :]


def work_key(shard: int, stream: bytes) -> bytes:
    """A run that start-up must replay. Its value is the workflow id."""
    return shard_prefix(WORK, shard) + stream


@functools.lru_cache(maxsize=1024)
def name_hash(name: str) -> bytes:
    return blake2b(name.encode(), digest_size=8).digest()


def type_key(workflow_type: str, stream: bytes) -> bytes:
    """A run by type alone. It never moves, so a listing cannot miss it. Its value is the id."""
    return RUNS_OF_TYPE + name_hash(workflow_type) + stream


def ended_key(workflow_type: str, ended_microseconds: int, stream: bytes, seq: int) -> bytes:
    """A run by type and the time of its end, which is event `seq`: ``[workflow_id, run_id]``."""
    return ENDED + name_hash(workflow_type) + _ENDED.pack(ended_microseconds, stream, seq)


def read_ended_key(key: bytes) -> int:
    """The time of the run's end."""
    return int(_ENDED.unpack(key[-_ENDED.size :])[0])


def ended_prefix_of(key: bytes) -> bytes:
    """The part that all ended runs of its type share."""
    return key[: -_ENDED.size]


def owned_key(stream: bytes, kind: bytes, which: int | str = "") -> bytes:
    rest = which.to_bytes(8, "big") if isinstance(which, int) else which.encode()
    return OWNED + stream + kind + rest


def queued_key(workflow_id: str) -> bytes:
    return QUEUED + workflow_id.encode()


def deferred_key(workflow_id: str, number: int) -> bytes:
    return DEFERRED + workflow_id.encode() + b"\0" + number.to_bytes(8, "big")


def read_deferred_key(key: bytes) -> tuple[str, int]:
    return key[len(DEFERRED) : -9].decode(), int.from_bytes(key[-8:], "big")


def kept_key(workflow_id: str, number: int | None = None) -> bytes:
    """Without a number, the prefix of the id's rows."""
    prefix = KEPT + workflow_id.encode() + b"\0"
    return prefix if number is None else prefix + number.to_bytes(8, "big")


def answer_key_of(wait_mark: bytes) -> bytes:
    """Where the mark's caller finds ``[ending, its number, version]`` once the run is deleted."""
    return ANSWERS + wait_mark[OWNED_PREFIX_BYTES:]


def child_key(stream: bytes, child_id: str) -> bytes:
    return owned_key(stream, CHILD) + blake2b(child_id.encode(), digest_size=16).digest()


def pack_numbers(numbers: Sequence[int]) -> bytes:
    """A row that can be added to without being decoded."""
    return struct.pack(f">{len(numbers)}Q", *numbers)


def unpack_numbers(row: bytes) -> tuple[int, ...]:
    return struct.unpack(f">{len(row) // 8}Q", row)


@functools.lru_cache(maxsize=1024)
def index_prefix(workflow_type: str, version: int, status: Status) -> bytes:
    """With a stream key after it: a run by type, version and status. Its value is the id."""
    return INDEX + name_hash(workflow_type) + struct.pack(">IB", version, STATUS_CODES[status])


def joiner_key(target: bytes, run_id: str, ordinal: int) -> bytes:
    """A step that waits for the end of the `target` stream. Its value is the step's address."""
    return JOINERS + target + run_id.encode() + ordinal.to_bytes(4, "big")


def after_prefix(prefix: bytes) -> bytes:
    """The first key past all those that begin with `prefix`."""
    stem = prefix.rstrip(b"\xff")
    return stem[:-1] + bytes([stem[-1] + 1])


def each_with_prefix(store: Reader, prefix: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The committed rows under `prefix`, read a page at a time."""
    start, stop = prefix, after_prefix(prefix)
    while page := store.scan(start, stop, _PAGE_ROWS):
        yield from page
        start = page[-1][0] + b"\0"


def read_row(store: Reader, key: bytes) -> bytes | None:
    found = store.scan(key, key + b"\0", 1)
    return found[0][1] if found else None


def partitions(store: Reader, under: bytes) -> Iterator[tuple[bytes, str]]:
    """Of keys that end in a stream key: each prefix in use, and one of its ids. A seek apiece."""
    start, stop = under, after_prefix(under)
    while page := store.scan(start, stop, 1):
        key, value = page[0]
        prefix = key[:-STREAM_KEY_BYTES]
        yield prefix, value.decode()
        start = after_prefix(prefix)


def read_index_prefix(prefix: bytes) -> tuple[int, Status]:
    """The version and the status."""
    return int.from_bytes(prefix[-5:-1], "big"), STATUSES[prefix[-1]]
