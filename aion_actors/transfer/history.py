"""One workflow id's share of an export file, and the checks that its lines agree."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator

import msgpack

from aion_actors.history.chunks import events_of, new_packer, read_page, rows_of
from aion_actors.history.queueing import NO_QUEUEING, Queueing
from aion_actors.history.stream import STATUS_AFTER, Stream
from aion_actors.model import events
from aion_actors.model.errors import InvalidValue
from aion_actors.model.events import Event
from aion_actors.model.limits import Limits, check_name
from aion_actors.model.status import Status
from aion_actors.protocol.schedules import check_schedule_name, record_key
from aion_actors.stores.checks import check_commit
from aion_actors.stores.contract import STREAM_KEY_BYTES, Append, Chunk, Commit, Store
from aion_actors.transfer import parts
from aion_actors.transfer.outputs import check_outputs

BEGINS_A_RUN = (events.WorkflowStarted, events.WorkflowRetried)


def stored_events(store: Store, stream: Stream, from_seq: int = 1) -> Iterator[Event]:
    """Those from `from_seq` on that the store still has, read a page at a time."""
    first = store.chunks(stream.key, from_seq, 1)
    page = [each for chunk in first for each in events_of(chunk) if each.seq >= from_seq]
    while page:
        yield from page
        seq = page[-1].seq + 1
        page = read_page(store, stream.key, seq) if seq <= stream.last_seq else []


def labelled(stream: Stream, stored: Iterable[Event]) -> Iterator[Event]:
    """Stored events with their workflow and run ids, less the remains of a run that is gone."""
    run_id = ""
    for event in stored:
        if isinstance(event, BEGINS_A_RUN):
            run_id = event.run_id
        elif not run_id and event.seq >= stream.run_start:
            run_id = stream.run_id
        if run_id:
            event.workflow_id, event.run_id = stream.workflow_id, run_id
            yield event


class History:
    """All the runs that are kept of one id. Its events are held packed until they are asked for."""

    def __init__(self, stream: Stream, line: int) -> None:
        if stream.workflow_type or not stream.workflow_id.startswith("\0"):
            check_name(stream.workflow_id, "the workflow id")
            check_name(stream.workflow_type, "the workflow type")
        else:
            check_schedule_name(stream.workflow_id[1:])
        check_name(stream.run_id, "the run id")
        if len(stream.key) != STREAM_KEY_BYTES:
            raise InvalidValue(f"its stream must be {STREAM_KEY_BYTES * 2} hex digits")
        self.stream = stream
        self.line = line
        self.rows: parts.Rows = dict(parts.index_rows(stream))
        self.awaited: dict[int, tuple[int, str]] = {}
        """By ordinal: the event of a step that waits for another run, and that run's id."""
        self._pack = new_packer()
        self._packed = bytearray()
        self._count = 0
        self._latest: Event | None = None
        self._queued: events.WorkflowQueued | None = None
        # What the events so far say that the head should hold.
        self._implied: dict[str, object] = {}
        self._implied_queueing: dict[str, object] = {}

    @property
    def workflow_id(self) -> str:
        return self.stream.workflow_id

    @property
    def watermark(self) -> int:
        """The last arrival of the current run whose turn has been taken."""
        return self.stream.watermark

    @functools.cached_property
    def events(self) -> list[Event]:
        """In order, with those of earlier runs and those that a retry has abandoned."""
        return list(labelled(self.stream, events_of(Chunk(self.stream.last_seq, self._chunk()))))

    def add(self, event: Event) -> None:
        latest, implied = self._latest, self._implied
        if event.workflow_id not in ("", self.workflow_id):
            raise InvalidValue(f"an event of {event.workflow_id!r} is among {self.workflow_id!r}'s")
        if latest is None:
            if not 0 < event.seq <= self.stream.run_start:
                raise InvalidValue(f"the events before number {event.seq} are missing")
            if self.stream.workflow_type and not isinstance(event, BEGINS_A_RUN):
                raise InvalidValue("a history must begin with the start of a run")
        elif event.seq != latest.seq + 1:
            raise InvalidValue(f"event {latest.seq + 1} should come next, not event {event.seq}")
        if isinstance(event, events.ScheduleEvent) == bool(self.stream.workflow_type):
            raise InvalidValue(f"a {type(event).__name__} does not belong in this history")
        self._follow(event)
        self._follow_queueing(event)
        implied.update(last_seq=event.seq, last_microseconds=event.recorded_microseconds)
        self._packed += self._pack(rows_of([event])[0])
        self._count += 1
        self._latest = event

    def add_rows(self, found: parts.Rows) -> None:
        check_commit(Commit(rows=dict(found)), 1)
        if any(self.rows.get(key, row) != row for key, row in found.items()):
            raise InvalidValue("it contradicts an earlier line about the same thing")
        self.rows.update(found)

    def finish(self, limits: Limits) -> None:
        """Refuse a head that its events and its streams do not bear out."""
        stream = self.stream
        if self._latest is None:
            raise InvalidValue(f"the history of {self.workflow_id!r} has no events")
        if not stream.workflow_type:
            if record_key(self.workflow_id[1:]) not in self.rows:
                raise InvalidValue("a schedule's history lacks its schedule line")
        elif "run_start" not in self._implied:
            raise InvalidValue(f"the history of {self.workflow_id!r} has no WorkflowStarted")
        self._compare(stream, self._implied)
        self._check_queueing(stream.queueing or NO_QUEUEING)
        if not 0 <= stream.watermark <= stream.last_arrival <= stream.last_seq:
            raise InvalidValue(f"the mark of {self.workflow_id!r} is not at one of its arrivals")
        if stream.output_writes or stream.output_bytes:
            # A value that is read from JSON need not have the size that it had.
            stream.output_bytes = check_outputs(stream, self.rows.items(), limits)

    def append(self) -> Append:
        """What creates the stream."""
        stream, summary = self.stream, self._pack(self.stream.summary())
        return Append(stream.workflow_id, stream.key, 0, stream.last_seq, self._chunk(), summary)

    def _compare(self, given: object, implied: dict[str, object]) -> None:
        for name, value in implied.items():
            if getattr(given, name) != value:
                raise InvalidValue(
                    f"the history of {self.workflow_id!r} gives its {name} as "
                    f"{getattr(given, name)}, and its events give {value}"
                )

    def _check_queueing(self, queueing: Queueing) -> None:
        """Or the run could wait for ever, pass its queue by, or keep a place after its end."""
        status, queued = self.stream.status, self._queued
        self._compare(queueing, self._implied_queueing)
        if status is Status.QUEUED and queued is not None:
            self._compare(queueing, {"deadline": queued.deadline_microseconds})
            needs_ticket = not queued.is_delayed
        else:
            needs_ticket = queueing.queue is not None and not (queueing.is_waiting or status.ended)
        if bool(queueing.ticket) != needs_ticket:
            problem = "lacks the ticket that" if needs_ticket else "has a ticket that none of"
            raise InvalidValue(f"the history of {self.workflow_id!r} {problem} its events call for")

    def _follow_queueing(self, event: Event) -> None:
        if isinstance(event, events.WorkflowStarted):
            # A later run may have its place from one whose events are gone.
            self._implied_queueing = {
                "is_waiting": False,
                **({"queue": None} if event.seq == 1 else {}),
            }
        elif isinstance(event, events.WorkflowQueued):
            place = {"queue": event.queue, "group": event.group, "priority": event.priority}
            self._queued, self._implied_queueing = event, {"is_waiting": True, **place}
        elif isinstance(event, events.WorkflowAdmitted):
            self._implied_queueing["is_waiting"] = False

    def _chunk(self) -> bytes:
        return bytes(msgpack.Packer().pack_array_header(self._count) + self._packed)

    def _follow(self, event: Event) -> None:
        implied, awaited = self._implied, self.awaited
        if type(event) in STATUS_AFTER:
            implied.update(status=STATUS_AFTER[type(event)], status_seq=event.seq)
        if isinstance(event, events.WorkflowStarted):
            implied.update(
                status=Status.RUNNING,
                status_seq=event.seq,
                workflow_type=event.workflow_type,
                version=event.version,
                run_id=event.run_id,
                run_start=event.seq,
                retry_seq=0,
            )
            awaited.clear()
        elif isinstance(event, events.WorkflowRetried):
            implied.update(run_id=event.run_id, retry_seq=event.seq)
            for ordinal, (seq, _) in list(awaited.items()):
                if any(first <= seq <= last for first, last in event.abandoned):
                    del awaited[ordinal]
        elif (
            isinstance(event, events.ChildWorkflowStarted) and event.on_parent_close != "abandon"
        ) or isinstance(event, events.ChildWorkflowJoined):
            awaited[event.ordinal] = (event.seq, event.child_id)
        elif isinstance(event, events.EntityMessageSent):
            awaited[event.ordinal] = (event.seq, event.target_id)
        elif isinstance(event, events.ChildWorkflowCancelRequested):
            awaited.pop(event.target, None)
        elif isinstance(event, events.Answer):
            awaited.pop(event.ordinal, None)
