"""The store as it will be after the next commit: what is stored, with the open batch on top."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, Generic, TypeVar

from aion_actors.history import rows
from aion_actors.history.batch import Writes
from aion_actors.history.chunks import (
    EVENT_CLASSES,
    VALUE_FIELDS,
    new_packer,
    read_page,
    rows_of,
    unpack,
)
from aion_actors.history.pending_steps import CHANGES, OpenActivity, PendingSteps
from aion_actors.history.rewind import without_abandoned
from aion_actors.history.stream import STATUS_AFTER, Stream, stream_of
from aion_actors.model import events
from aion_actors.model.errors import StoreDamaged
from aion_actors.model.events import Arrival, Event, StepAddress
from aion_actors.model.ids import CLOCK_SKEW_MICROSECONDS, shard_of
from aion_actors.model.limits import Limits
from aion_actors.model.status import OPEN_STATUSES, Status
from aion_actors.stores.contract import Commit, Head, Reader

logger = logging.getLogger("aion_actors")

W = TypeVar("W", bound=Writes)

# A commit holds three more copies of its values: packed, with a checksum, and in the store's pages.
_BATCH_BYTES = 16 * 1024 * 1024
# A packer's buffer never shrinks, so one that has packed more than this is replaced.
_KEPT_BUFFER_BYTES = 1024 * 1024

_OF_CONSEQUENCE = {
    *STATUS_AFTER,
    events.TimerStarted,
    events.ActivityAttemptFailed,
    events.SignalValidated,
}
# All that `append` asks about an event's class, for one look-up.
_TRAITS = {
    kind: (
        VALUE_FIELDS[kind],
        issubclass(kind, Arrival),
        kind in (events.SignalReceived, events.UpdateRequested),
        kind in _OF_CONSEQUENCE,
        CHANGES.get(kind),
    )
    for kind in EVENT_CLASSES.values()
}


class Journal(Generic[W]):
    """Appends events, and works out the heads and rows that follow from them.

    A stream is held in memory only while it is in the batch or pinned. For one thread only.
    """

    def __init__(
        self,
        store: Reader,
        new_batch: Callable[[], W],
        limits: Limits,
        now_microseconds: Callable[[], int],
        notify: Callable[[], None],
    ) -> None:
        self.store = store
        self.batch = new_batch()
        self.changes = 0
        self.now = now_microseconds
        self.notify = notify
        """Tells whoever commits that the batch has something in it."""
        self.on_reserved: Callable[[Stream], None] = lambda _: None
        """Called with each stream that is read while its start is still a reservation."""
        self.on_boundary: Callable[[Stream, Event | None, events.FirstEvent | None], None] | None
        self.on_boundary = None
        """For the core to call with the event that has ended a run, the one that is about to begin
        a run, or both. The stream still describes the earlier run."""
        self.awaited_ids: Container[str] = ()
        self.on_awaited: Callable[[Stream], None] = lambda _: None
        """Called next, with the stream of any of those ids: something is kept for its run."""
        self.pack = new_packer()
        self._new_batch = new_batch
        self._warn_after = limits.warn_events - 1
        self._streams: dict[str, Stream] = {}
        self._prefetched: dict[str, Head | None] = {}

    @property
    def is_full(self) -> bool:
        """Whether more should wait for the commit, which bounds the memory that it takes."""
        return self.batch.size > _BATCH_BYTES

    def fill(self) -> None:
        """Have all else wait for the commit, as if the batch were full."""
        self.batch.size += _BATCH_BYTES + 1
        self.notify()

    def prefetch(self, workflow_ids: Iterable[str]) -> None:
        """Read these ids' heads together. Each serves one `find`, until `drop_prefetched`."""
        wanted = [each for each in workflow_ids if each not in self._streams]
        if len(wanted) > 1:
            # Then each is read alone, and the damage is met only by what is for that run.
            with contextlib.suppress(StoreDamaged):
                self._prefetched.update(zip(wanted, self.store.heads(wanted), strict=True))

    def drop_prefetched(self) -> None:
        self._prefetched.clear()

    def find(self, workflow_id: str) -> Stream | None:
        """The id's stream. Unless it is then changed or pinned, do not keep it."""
        stream = self._streams.get(workflow_id)
        if stream is not None or workflow_id in self.batch.removed:
            return stream
        known = self._prefetched
        head = known.pop(workflow_id) if workflow_id in known else self.store.head(workflow_id)
        if head is None:
            return None
        stream = stream_of(workflow_id, head)
        stream.shard = shard_of(workflow_id, self.store.shard_count)
        if stream.reserved:
            # It is whole in itself, and so no part of what the caller may go on to change.
            changes = self.changes
            self.on_reserved(stream)
            self.changes = changes
        if workflow_id in self.awaited_ids:
            changes = self.changes
            self.on_awaited(stream)
            self.changes = changes
        return stream

    def find_open(self, workflow_id: str, *, or_ended: bool = False) -> Stream | None:
        """The id's stream, to add an arrival to; None if its run has ended or cannot be read.

        One damaged record must not hold up the timers and results of every other run.
        """
        try:
            stream = self.find(workflow_id)
        except StoreDamaged as error:
            logger.error("Workflow %r cannot go on: %s", workflow_id, error)
            return None
        return stream if or_ended or (stream and stream.status in OPEN_STATUSES) else None

    def holds(self, workflow_id: str) -> bool:
        """Whether the id's stream is in memory."""
        return workflow_id in self._streams

    def create(self, workflow_id: str, key: bytes, workflow_type: str, run_id: str) -> Stream:
        """The stream of an id that has none. A schedule's has no type, and is in no index."""
        stream = Stream(workflow_id, key, 0, Status.RUNNING, workflow_type, 0, run_id, 1)
        stream.shard = shard_of(workflow_id, self.store.shard_count)
        if workflow_type:
            self.put(rows.type_key(workflow_type, key), workflow_id.encode())
        return stream

    def begin_run(self, stream: Stream, started: events.WorkflowStarted) -> None:
        stream.version, stream.run_id = started.version, started.run_id
        stream.parent, stream.schedule = started.parent, started.schedule
        stream.run_start = stream.status_seq = stream.last_seq + 1
        stream.watermark = stream.retry_seq = 0
        stream.cancel_requested = started.cancel is not None
        self.append(stream, started)
        if started.timeout_microseconds is not None:
            self.set_deadline(stream, 0, stream.last_microseconds + started.timeout_microseconds)

    def begin_copy(self, stream: Stream, copies: list[Event]) -> None:
        """Give a new stream these events, which keep their numbers and their times."""
        for event in copies:
            event.workflow_id, event.run_id = stream.workflow_id, stream.run_id
            self.batch.size += sum(len(getattr(event, name)) for name in VALUE_FIELDS[type(event)])
        stream.run_start, stream.last_seq = copies[0].seq, copies[-1].seq
        stream.tail, stream.last_microseconds = copies, copies[-1].recorded_microseconds
        self.touch(stream)

    def rewrite(self, stream: Stream, recorded: list[Event]) -> None:
        """Store these in place of all the events of a stream that no code has run on."""
        for event in recorded:
            event.workflow_id, event.run_id = stream.workflow_id, stream.run_id
        self.batch.removed[stream.workflow_id] = None
        stream.tail = recorded
        self.touch(stream)

    def close_run(self, stream: Stream) -> None:
        """Keep what is needed to find the current run, which another is about to follow."""
        record = (stream.first_seq, stream.last_seq, stream.last_microseconds)
        self.put(rows.owned_key(stream.key, rows.CLOSED_RUN, stream.run_id), self.pack(record))
        self.mark_ended(stream)

    def forget_closed_runs(self, stream: Stream) -> None:
        """Remove what `close_run` has kept, for runs whose events are to be dropped."""
        for key, row in self.rows_under(rows.owned_key(stream.key, rows.CLOSED_RUN)):
            _, last_seq, ended = unpack(row)
            self.put(rows.ended_key(stream.workflow_type, ended, stream.key, last_seq), None)
            self.put(key, None)

    def mark_ended(self, stream: Stream) -> None:
        """Enter the current run, as of its last event, in the index that retention reads."""
        self.put(stream.ended_key(), self.pack((stream.workflow_id, stream.run_id)))
        self.batch.closed_types[stream.workflow_type] = None

    def trim(self, stream: Stream, before_seq: int) -> None:
        """Let the store drop the events before that one."""
        self.batch.trims[stream.key] = before_seq
        self.touch(stream)

    def remove(self, stream: Stream) -> None:
        """Free the id of a stream that is neither in the batch nor pinned. Its rows stay."""
        self.batch.removed[stream.workflow_id] = None
        # A row also makes the batch one that will be committed.
        self.put(rows.type_key(stream.workflow_type, stream.key), None)
        self.put(stream.index_prefix() + stream.key, None)

    def touch(self, stream: Stream) -> None:
        """Have the stream's head written by the next commit."""
        self.changes += 1
        streams = self.batch.streams
        if stream.workflow_id not in streams:
            if not streams:
                self.notify()
            streams[stream.workflow_id] = self._streams[stream.workflow_id] = stream

    def append(self, stream: Stream, event: Event) -> None:
        """Add `event` to the stream, giving it its number and time."""
        if stream.tail:
            self.changes += 1
        else:
            self.touch(stream)
        stream.tail.append(event)
        seq = event.seq = stream.last_seq = stream.last_seq + 1
        now = self.now()
        if now < stream.last_microseconds:
            present, now = now, self._time_after_step_back(stream, now)
            if type(event) is events.TimerStarted:
                event.behind_microseconds = now - present
        event.recorded_microseconds = stream.last_microseconds = now
        event.workflow_id, event.run_id = stream.workflow_id, stream.run_id
        history = stream.history
        value_fields, is_arrival, is_queued, has_consequence, apply = _TRAITS[type(event)]
        for name in value_fields:
            self.batch.size += len(getattr(event, name))
        if is_arrival:
            stream.last_arrival = seq
            stream.pending_signals += is_queued
            if history is not None:
                history.arrivals.append(event)  # type: ignore[arg-type]
        elif has_consequence:
            self._follow_up(stream, event)
        if apply is not None and history is not None:
            ended = apply(history.pending, event)
            if ended is not None:
                self.clear_deadline(stream, *ended)
        if seq - stream.run_start == self._warn_after:
            self._warn(stream)

    def append_attempted(self, stream: Stream, command: events.ActivityScheduled) -> None:
        """`append`, and with it the start of the first attempt, in half the time of two."""
        seq, now = stream.last_seq, self.now()
        if stream.history is None or 0 <= self._warn_after - (seq + 1 - stream.run_start) < 2:
            self.append(stream, command)
            self.append(stream, events.ActivityStarted(command.ordinal, 1))
            return
        if stream.tail:
            self.changes += 1
        else:
            self.touch(stream)
        if now < stream.last_microseconds:
            now = self._time_after_step_back(stream, now)
        started = events.ActivityStarted(command.ordinal, 1)
        stream.tail += (command, started)
        self.batch.size += len(command.input_data)
        command.seq = seq + 1
        started.seq = stream.last_seq = seq + 2
        command.recorded_microseconds = started.recorded_microseconds = now
        stream.last_microseconds = now
        command.workflow_id = started.workflow_id = stream.workflow_id
        command.run_id = started.run_id = stream.run_id
        stream.history.pending.activities[command.ordinal] = OpenActivity(command, 1, 1, 0, now)

    def set_deadline(self, stream: Stream, ordinal: int, due: int, attempt: int = 0) -> None:
        key = rows.timer_key(stream.shard, due, stream.key, ordinal)
        self.put(key, self.pack((stream.workflow_id, stream.run_id, attempt)))
        self.expect_deadline(stream.shard, due)

    def expect_deadline(self, shard: int, due: int) -> None:
        """Note that the shard has a timer row for that time, once the batch is committed."""
        if due <= self.batch.dues.get(shard, due):
            self.batch.dues[shard] = due

    def clear_deadline(self, stream: Stream, ordinal: int, due: int) -> None:
        self.put(rows.timer_key(stream.shard, due, stream.key, ordinal), None)

    def put(self, key: bytes, value: bytes | None) -> None:
        """Write a row, or delete it if `value` is None."""
        self.changes += 1
        if not self.batch.rows:
            self.notify()
        self.batch.rows[key] = value

    def post(self, shard: int, message: bytes) -> None:
        self.changes += 1
        self.batch.posts.append((shard, message))
        self.batch.size += len(message)
        self.notify()

    def consume(self, shard: int, position: int) -> None:
        self.batch.consumed.append((shard, position))
        self.notify()

    def row(self, key: bytes) -> bytes | None:
        changed = self.batch.rows
        return changed[key] if key in changed else rows.read_row(self.store, key)

    def rows_under(self, prefix: bytes) -> list[tuple[bytes, bytes]]:
        """In order. This looks through the whole batch, so it is not for every step."""
        found: dict[bytes, bytes | None] = dict(rows.each_with_prefix(self.store, prefix))
        found.update((key, row) for key, row in self.batch.rows.items() if key.startswith(prefix))
        return sorted((key, row) for key, row in found.items() if row is not None)

    def add_joiner(self, target: Stream, address: StepAddress) -> None:
        """Remember that a step waits for the end of `target`."""
        key = rows.joiner_key(target.key, *address[1:])
        self.put(key, self.pack(address))
        self.batch.joiners.setdefault(target.key, {})[key] = address
        target.joined = True
        self.touch(target)

    def remove_joiner(self, target: Stream, address: StepAddress) -> None:
        self.put(rows.joiner_key(target.key, *address[1:]), None)

    def take_joiners(self, target: Stream) -> list[StepAddress]:
        """Forget and return the steps that wait for the end of `target`."""
        stored = rows.each_with_prefix(self.store, rows.JOINERS + target.key)
        joiners = {key: unpack(value) for key, value in stored}
        joiners.update(self.batch.joiners.pop(target.key, ()))
        waiting = [
            each for key, each in joiners.items() if self.batch.rows.get(key, b"") is not None
        ]
        for key in joiners:
            self.put(key, None)
        return waiting

    def pin(self, stream: Stream) -> None:
        """Keep the stream in memory for a process."""
        stream.pinned = True
        self._streams[stream.workflow_id] = stream

    def unpin(self, stream: Stream) -> None:
        stream.detach_history()
        stream.pinned = False
        workflow_id = stream.workflow_id
        if workflow_id not in self.batch.streams and self._streams.get(workflow_id) is stream:
            del self._streams[workflow_id]

    def pages(self, stream: Stream) -> Iterator[list[Event]]:
        """The current run's events, with what it inherits from a run that it retries.

        Commits may happen between pages, but not after the last.
        """
        retried = self.event_at(stream, stream.retry_seq) if stream.retry_seq else None
        seq = stream.run_start
        while seq <= stream.committed_seq:
            page = read_page(self.store, stream.key, seq)
            # Another node may have added to the stream since its head was read.
            del page[stream.committed_seq - seq + 1 :]
            seq = page[-1].seq + 1
            yield without_abandoned(page, retried)
        yield without_abandoned(stream.tail[seq - stream.committed_seq - 1 :], retried)

    def event_at(self, stream: Stream, seq: int) -> Event:
        if seq > stream.committed_seq:
            return stream.tail[seq - stream.committed_seq - 1]
        return read_page(self.store, stream.key, seq, max_bytes=1)[0]

    def pending_steps_of(self, stream: Stream) -> PendingSteps:
        """The run's open steps, read from the store if no process follows it."""
        if stream.history is not None:
            return stream.history.pending
        pending = PendingSteps()
        for page in self.pages(stream):
            for event in page:
                pending.apply(event)
        return pending

    def pack_event(self, event: Event) -> bytes:
        """Return a chunk of that one event, for a row or a message to hold."""
        return self.pack(rows_of([event]))

    def seal(self, epochs: dict[int, int]) -> tuple[W, Commit]:
        """Close the batch, and begin another. The store is read from now on as if it held it."""
        batch = self.batch
        commit = batch.seal(epochs, self.pack)
        if batch.size > _KEPT_BUFFER_BYTES:
            self.pack = new_packer()
        self.batch = self._new_batch()
        for workflow_id, stream in batch.streams.items():
            batch.tails.append(stream.tail)
            stream.tail = []
            if not stream.pinned:
                del self._streams[workflow_id]
        return batch, commit

    def discard(self) -> W:
        """Give up the batch, and return it. Its streams must not be used again."""
        batch, self.batch = self.batch, self._new_batch()
        for workflow_id in batch.streams:
            del self._streams[workflow_id]
        self._prefetched.clear()
        return batch

    def _time_after_step_back(self, stream: Stream, now: int) -> int:
        """The time to record when the clock is behind the stream's last event.

        A small difference is hidden. After a large one, timeouts and retention would be out by as
        much, so the present clock is believed.
        """
        if stream.last_microseconds - now <= CLOCK_SKEW_MICROSECONDS:
            return stream.last_microseconds
        # Retention removes an id's runs oldest first, so none may seem to end after a later one.
        prefix = rows.owned_key(stream.key, rows.CLOSED_RUN)
        for key, row in self.rows_under(prefix) if stream.first_seq > 1 else ():
            first_seq, last_seq, ended = unpack(row)
            if ended > now:
                run = self.pack((stream.workflow_id, key.removeprefix(prefix).decode()))
                self.put(key, self.pack((first_seq, last_seq, now)))
                self.put(rows.ended_key(stream.workflow_type, ended, stream.key, last_seq), None)
                self.put(rows.ended_key(stream.workflow_type, now, stream.key, last_seq), run)
        return now

    def _follow_up(self, stream: Stream, event: Event) -> None:
        if type(event) is events.TimerStarted:
            self.set_deadline(stream, event.ordinal, event.due_microseconds)
        elif type(event) is events.ActivityAttemptFailed:
            self.set_deadline(stream, event.ordinal, event.due_microseconds, event.attempt + 1)
        elif type(event) is events.SignalValidated:
            if event.holds_secret:
                self.put(rows.owned_key(stream.key, rows.SECRET_SIGNAL, event.name), b"")
        else:
            stream.status, stream.status_seq = STATUS_AFTER[type(event)], event.seq

    def _warn(self, stream: Stream) -> None:
        logger.warning(
            "Workflow %r has %d events (warn_events), and each wake-up replays them all; "
            "use ctx.continue_as_new, or child workflows",
            stream.workflow_id,
            stream.event_count,
        )


AnyJournal = Journal[Any]
