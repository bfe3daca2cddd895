"""Writing the start of a run, as the store's owner or as any other process.

Another process takes the id by writing the whole start itself, marked as reserved. What only the
owner can know, such as the routed version, it fills in when it first reads that stream.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from aion_actors.history import rows
from aion_actors.history.attributes import update_attributes
from aion_actors.history.journal import AnyJournal
from aion_actors.history.links import link, unlink
from aion_actors.history.queueing import NO_QUEUEING, Queueing
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.differences import same_call
from aion_actors.model.errors import IdConflict, StoreDamaged
from aion_actors.model.events import StepAddress
from aion_actors.model.ids import IdSource


class StartOptions(NamedTuple):
    parent: StepAddress | None = None
    schedule: str | None = None
    timeout_seconds: float | None = None
    attributes_data: bytes | None = None
    headers_data: bytes = b""
    queueing: Queueing | None = None
    signal: tuple[str, bytes] | None = None
    """The name and payload of the run's first signal."""
    run_id: str | None = None
    """If it has been promised one."""


NO_OPTIONS = StartOptions()


def microseconds(seconds: float | None) -> int | None:
    return None if seconds is None else round(seconds * 1e6)


def write_start(
    journal: AnyJournal,
    ids: IdSource,
    workflow_id: str | None,
    workflow_type: str,
    version: int,
    input_data: bytes,
    options: StartOptions,
    complete: Callable[[Stream, events.WorkflowStarted], None] | None = None,
    stream: Stream | None = None,
) -> Stream:
    """Begin a run, in the `stream` of its id if that has one.

    With no owner to `complete` the start, it is reserved.
    """
    key, run_id, seed = ids.new_run(journal.now())
    parent, schedule, seconds, attributes_data, headers, queueing, signal, promised = options
    run_id = promised or run_id
    timeout = seconds if seconds is None else microseconds(seconds)
    started = events.WorkflowStarted(
        workflow_type, version, run_id, seed, input_data, parent, timeout, schedule
    )
    started.headers_data = headers
    if stream is not None:
        unlink(journal, stream)
    stream = stream or journal.create(workflow_id or run_id, key, workflow_type, run_id)
    if complete is None:
        stream.reserved = True
    else:
        complete(stream, started)
    journal.begin_run(stream, started)
    if attributes_data is not None:
        given = events.SearchAttributesUpdated(0, 0, attributes_data)
        journal.append(stream, given)
        update_attributes(journal, stream, given.attributes)
    stream.queueing = queueing
    if parent is not None or queueing is not None:
        link(journal, stream)
    if queueing is not None and (queueing.queue is not None or queueing.not_before):
        timeout = started.timeout_microseconds
        stream.queueing = queueing._replace(
            is_waiting=True, deadline=deadline_of(started), run_timeout_microseconds=timeout
        )
        # A debounced run waits even if its time has passed, for calls that are still in the inbox.
        if not hold(journal, stream, is_put_off=bool(queueing.debounce_limit)):
            stream.queueing = queueing
    if signal is not None:
        journal.append(stream, events.SignalReceived(*signal, None))
    return stream


def deadline_of(started: events.WorkflowStarted) -> int | None:
    """Return when the run times out, if it did not have to wait."""
    timeout = started.timeout_microseconds
    return None if timeout is None else started.recorded_microseconds + timeout


def hold(journal: AnyJournal, stream: Stream, *, is_put_off: bool = False) -> bool:
    """Have the run wait out its delay, or else give it a ticket. Return False if it needs neither.

    Whoever calls this has to tell the queue of the ticket.
    """
    queueing, now = stream.queueing or NO_QUEUEING, journal.now()
    is_delayed, timeout = is_put_off or queueing.not_before > now, queueing.timeout_microseconds
    if not is_delayed and queueing.queue is None:
        return False
    clear_wait_deadline(journal, stream)
    if is_delayed:
        ticket, deadline = b"", queueing.not_before or None
    else:
        ticket = now.to_bytes(8, "big") + stream.key + stream.last_seq.to_bytes(8, "big")
        deadline = None if timeout is None else now + timeout
    stream.queueing = queueing._replace(ticket=ticket, deadline=deadline)
    place = (queueing.queue, queueing.group, queueing.priority)
    journal.append(stream, events.WorkflowQueued(*place, is_delayed, deadline))
    if deadline is not None:
        journal.set_deadline(stream, 0, deadline)
    return True


def clear_wait_deadline(journal: AnyJournal, stream: Stream) -> None:
    if stream.queueing is not None and stream.queueing.deadline is not None:
        journal.clear_deadline(stream, 0, stream.queueing.deadline)


def find_repeated(
    journal: AnyJournal, workflow_id: str | None, workflow_type: str, input_data: bytes
) -> Stream | None:
    """Return the id's stream, if it has one. Raises `IdConflict` unless this start repeats its."""
    stream = None if workflow_id is None else journal.find(workflow_id)
    if stream is None:
        return None
    check_type(stream, workflow_type)
    if not was_started_with(journal, stream, input_data):
        raise IdConflict(f"workflow {workflow_id!r} exists and was started with other arguments")
    return stream


def check_type(stream: Stream, workflow_type: str) -> None:
    if stream.workflow_type != workflow_type:
        raise IdConflict(
            f"workflow {stream.workflow_id!r} exists and is a {stream.workflow_type!r}, not a "
            f"{workflow_type!r}"
        )


def was_started_with(journal: AnyJournal, stream: Stream, input_data: bytes) -> bool:
    first = journal.row(rows.owned_key(stream.key, rows.FIRST_INPUT))
    return same_call(first or start_of(journal, stream).input_data, input_data)


def start_of(journal: AnyJournal, stream: Stream) -> events.WorkflowStarted:
    return as_start(journal.event_at(stream, stream.run_start), stream)


def as_start(first: events.Event, stream: Stream) -> events.WorkflowStarted:
    if not isinstance(first, events.WorkflowStarted):
        raise StoreDamaged(f"workflow {stream.workflow_id!r} does not begin with its start")
    return first
