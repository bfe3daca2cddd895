"""Events as bytes. A chunk is a msgpack array with ``[code, time, *fields]`` for each event."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import attrs
import msgpack

from aion_actors.model import events
from aion_actors.model.errors import StoreDamaged
from aion_actors.model.events import Event
from aion_actors.stores.contract import Chunk, Reader

PAGE_BYTES = 32 * 1024

# A code is never changed or used again.
EVENT_CLASSES: dict[int, type[Event]] = {
    1: events.WorkflowStarted,
    2: events.WorkflowCompleted,
    3: events.WorkflowFailed,
    4: events.WorkflowCancelled,
    5: events.WorkflowTerminated,
    6: events.WorkflowStalled,
    7: events.WorkflowRevived,
    8: events.WorkflowCancelRequested,
    9: events.WorkflowContinuedAsNew,
    10: events.WorkflowTimedOut,
    11: events.WorkflowPaused,
    12: events.WorkflowResumed,
    13: events.WorkflowRetried,
    14: events.PatchMarked,
    15: events.SearchAttributesUpdated,
    16: events.WorkLeftUnhandled,
    17: events.MessageDiscarded,
    18: events.ValueRecorded,
    19: events.StateEntered,
    20: events.WorkflowQueued,
    21: events.WorkflowAdmitted,
    22: events.ArgumentsReplaced,
    23: events.WorkflowForked,
    24: events.EventOmitted,
    30: events.ActivityScheduled,
    31: events.ActivityStarted,
    32: events.ActivityAttemptFailed,
    33: events.ActivityCompleted,
    34: events.ActivityFailed,
    35: events.ActivityCancelled,
    36: events.ActivityInterrupted,
    37: events.ActivityIsolated,
    38: events.UndoValidated,
    50: events.TimerStarted,
    51: events.TimerFired,
    52: events.TimerCancelled,
    53: events.WithTimeoutCompleted,
    60: events.SignalReceived,
    61: events.SignalSkipped,
    62: events.SignalSent,
    63: events.SignalDelivered,
    64: events.SignalRefused,
    65: events.SignalSetAside,
    66: events.SignalRestored,
    67: events.SignalsOffered,
    68: events.SignalReturned,
    69: events.SignalValidated,
    80: events.ChildWorkflowStarted,
    81: events.ChildWorkflowJoined,
    82: events.ChildWorkflowRefused,
    83: events.ChildWorkflowCompleted,
    84: events.ChildWorkflowFailed,
    85: events.ChildWorkflowCancelled,
    86: events.ChildWorkflowCancelRequested,
    87: events.ChildWorkflowRunning,
    88: events.ChildWorkflowStopRequested,
    100: events.UpdateRequested,
    101: events.UpdateCompleted,
    102: events.EntityMessageSent,
    103: events.EntityAnswered,
    104: events.EntityFailed,
    110: events.PromiseCreated,
    111: events.PromiseResolved,
    112: events.PromiseRejected,
    113: events.PromiseCancelled,
    120: events.ScheduleCreated,
    121: events.ScheduleUpdated,
    122: events.SchedulePaused,
    123: events.ScheduleResumed,
    124: events.ScheduleDeleted,
    125: events.ScheduleTriggered,
}


def _row_getter(code: int, kind: type[Event]) -> Callable[[Event], tuple[Any, ...]]:
    kind._code = code  # type: ignore[attr-defined]  # So that one C call reads the whole row.
    names = [field.name for field in attrs.fields(kind) if field.init]
    return operator.attrgetter("_code", "recorded_microseconds", *names)


_ROW_OF = {kind: _row_getter(code, kind) for code, kind in EVENT_CLASSES.items()}

VALUE_FIELDS = {
    kind: tuple(field.name for field in attrs.fields(kind) if field.name.endswith("data"))
    for kind in EVENT_CLASSES.values()
}
"""The names of the fields that hold users' values."""


def new_packer() -> Callable[[object], bytes]:
    """Packs the engine's own records. One thread at a time may use it."""
    pack: Callable[[object], bytes] = msgpack.Packer(unicode_errors="surrogatepass").pack
    return pack


def pack(record: object) -> bytes:
    """As a packer does, from any thread."""
    data: bytes = msgpack.packb(record, unicode_errors="surrogatepass")
    return data


def unpack(data: bytes) -> Any:
    """Read one of the engine's own records."""
    try:
        return msgpack.unpackb(data, use_list=False, unicode_errors="surrogatepass")
    except (ValueError, TypeError) as error:
        raise StoreDamaged(f"a stored record cannot be decoded: {error}") from error


def rows_of(chunk_events: list[Event]) -> list[tuple[Any, ...]]:
    """What to pack for a chunk of these events."""
    rows = []
    for event in chunk_events:  # For the usual few, a comprehension costs more than it saves.
        rows.append(_ROW_OF[type(event)](event))
    return rows


def events_of(chunk: Chunk) -> list[Event]:
    """The events of a stored chunk, numbered."""
    rows = unpack(chunk.events)
    decoded = []
    try:
        for seq, row in enumerate(rows, chunk.last_seq - len(rows) + 1):
            event = EVENT_CLASSES[row[0]](*row[2:])
            event.seq = seq
            event.recorded_microseconds = row[1]
            decoded.append(event)
    except (LookupError, TypeError) as error:
        raise StoreDamaged(
            f"the events up to number {chunk.last_seq} of a history cannot be decoded: {error!r}"
        ) from error
    return decoded


def event_of(data: bytes, seq: int = 1) -> Any:
    """The event in a chunk of one."""
    return events_of(Chunk(seq, data))[0]


def read_page(
    store: Reader, stream: bytes, from_seq: int, max_bytes: int = PAGE_BYTES
) -> list[Event]:
    """Some committed events in order, the first of them numbered `from_seq`, which must exist."""
    page: list[Event] = []
    for chunk in store.chunks(stream, from_seq, max_bytes):
        page += events_of(chunk)
    skip = from_seq - page[0].seq if page else -1
    if skip < 0 or page[-1].seq - page[0].seq != len(page) - 1:
        raise StoreDamaged(f"a history lacks events from about number {from_seq}")
    return page[skip:]
