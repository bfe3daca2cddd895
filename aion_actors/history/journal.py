"""The store as it will be after the next commit: what is stored, with the open batch on top."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator

from aion_actors.history import rows
from aion_actors.history.chunks import new_packer, read_page, rows_of, unpack
from aion_actors.history.ledger import Ledger
from aion_actors.history.stream import STATUS_AFTER, Stream, read_stream
from aion_actors.model import events
from aion_actors.model.errors import StoreDamaged
from aion_actors.model.events import Arrival, Event, StepAddress
from aion_actors.model.ids import shard_of
from aion_actors.model.limits import Limits
from aion_actors.model.status import Status
from aion_actors.stores.contract import Append, Commit, Store

logger = logging.getLogger("aion_actors")


class Batch:
    """What the next commit will write."""

    __slots__ = ("earliest_due", "joiners", "rows", "streams")

    def __init__(self) -> None:
        self.streams: dict[str, Stream] = {}
        self.rows: dict[bytes, bytes | None] = {}
        self.joiners: dict[bytes, list[tuple[bytes, StepAddress]]] = {}
        self.earliest_due: int | None = None


class Journal:
    """Appends events, and works out the heads and rows that follow from them.

    A stream is held in memory only while it is in the batch or pinned. For one thread only.
    """

    def __init__(
        self,
        store: Store,
        epochs: dict[int, int],
        limits: Limits,
        now_microseconds: Callable[[], int],
        on_change: Callable[[], None],
    ) -> None:
        self.store = store
        self.batch = Batch()
        self.changes = 0
        self._epochs = epochs
        self._warn_events = limits.warn_events
        self._now = now_microseconds
        self._on_change = on_change
        self._streams: dict[str, Stream] = {}
        self._pack = new_packer()

    @property
    def dirty(self) -> bool:
        return bool(self.batch.streams or self.batch.rows)

    def find(self, workflow_id: str) -> Stream | None:
        """The id's stream. Unless it is then changed or pinned, do not keep it."""
        stream = self._streams.get(workflow_id)
        if stream is None:
            stream = read_stream(self.store, workflow_id)
            if stream is not None:
                stream.shard = shard_of(workflow_id, self.store.shard_count)
        return stream

    def find_open(self, workflow_id: str) -> Stream | None:
        """The id's stream, to add an arrival to; None if its run has ended or cannot be read.

        One damaged record must not hold up the timers and results of every other run.
        """
        try:
            stream = self.find(workflow_id)
        except StoreDamaged as error:
            logger.error("Workflow %r cannot go on: %s", workflow_id, error)
            return None
        return None if stream is None or stream.status.ended else stream

    def create(self, workflow_id: str, key: bytes, started: events.WorkflowStarted) -> Stream:
        """Begin the stream of an id that has none."""
        stream = Stream(
            workflow_id,
            key,
            0,
            Status.RUNNING,
            started.workflow_type,
            started.version,
            started.run_id,
            run_start=1,
            status_seq=1,
            parent=started.parent,
        )
        stream.shard = shard_of(workflow_id, self.store.shard_count)
        self.append(stream, started)
        return stream

    def touch(self, stream: Stream) -> None:
        """Have the stream's head written by the next commit."""
        self.changes += 1
        streams = self.batch.streams
        if stream.workflow_id not in streams:
            if not streams:
                self._on_change()
            streams[stream.workflow_id] = self._streams[stream.workflow_id] = stream

    def append(self, stream: Stream, event: Event) -> None:
        """Add `event` to the stream, giving it its number and time."""
        self.touch(stream)
        seq = event.seq = stream.last_seq = stream.last_seq + 1
        now = self._now()
        if now > stream.last_microseconds:
            stream.last_microseconds = now
        event.recorded_microseconds = stream.last_microseconds
        stream.tail.append(event)
        history = stream.history
        if isinstance(event, Arrival):
            stream.last_arrival = seq
            if type(event) is events.SignalReceived:
                stream.pending_signals += 1
            if history is not None:
                history.arrivals.append(event)
        elif type(event) in STATUS_AFTER:
            stream.status, stream.status_seq = STATUS_AFTER[type(event)], seq
        elif type(event) is events.TimerStarted:
            self._set_deadline(stream, event.ordinal, event.due_microseconds, attempt=0)
        elif type(event) is events.ActivityAttemptFailed:
            self._set_deadline(stream, event.ordinal, event.due_microseconds, event.attempt + 1)
        if history is not None:
            ended = history.ledger.apply(event)
            if ended is not None:
                self.clear_deadline(stream, *ended)
        if seq - stream.run_start + 1 == self._warn_events:
            logger.warning(
                "Workflow %r has %d events (warn_events), and each wake-up replays them all; "
                "split its work among child workflows",
                stream.workflow_id,
                self._warn_events,
            )

    def clear_deadline(self, stream: Stream, ordinal: int, due: int) -> None:
        self.put(rows.timer_key(stream.shard, due, stream.key, ordinal), None)

    def put(self, key: bytes, value: bytes | None) -> None:
        """Write a row, or delete it if `value` is None."""
        self.changes += 1
        if not self.batch.rows:
            self._on_change()
        self.batch.rows[key] = value

    def add_joiner(self, target: Stream, joiner: Stream, ordinal: int) -> None:
        """Remember that a step of `joiner` waits for the end of `target`."""
        key = rows.joiner_key(target.key, joiner.key, joiner.run_start, ordinal)
        address = (joiner.workflow_id, joiner.run_id, ordinal)
        self.put(key, self._pack(address))
        self.batch.joiners.setdefault(target.key, []).append((key, address))
        target.joined = True
        self.touch(target)

    def take_joiners(self, target: Stream) -> list[StepAddress]:
        """Forget and return the steps that wait for the end of `target`."""
        stored = rows.each_with_prefix(self.store, rows.JOINERS + target.key)
        joiners = [(key, unpack(value)) for key, value in stored]
        joiners += self.batch.joiners.pop(target.key, ())
        for key, _ in joiners:
            self.put(key, None)
        return [address for _, address in joiners]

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
        """The current run's events. Commits may happen between pages, but not after the last."""
        seq = stream.run_start
        while seq <= stream.committed_seq:
            page = read_page(self.store, stream.key, seq)
            seq = page[-1].seq + 1
            yield page
        yield stream.tail[seq - stream.committed_seq - 1 :]

    def event_at(self, stream: Stream, seq: int) -> Event:
        if seq > stream.committed_seq:
            return stream.tail[seq - stream.committed_seq - 1]
        return read_page(self.store, stream.key, seq, max_bytes=1)[0]

    def ledger_of(self, stream: Stream) -> Ledger:
        """The run's open steps, read from the store if no process follows it."""
        if stream.history is not None:
            return stream.history.ledger
        ledger = Ledger()
        for page in self.pages(stream):
            for event in page:
                ledger.apply(event)
        return ledger

    def commit(self) -> Batch:
        """Make the batch durable, and begin another. If this raises, call `roll_back`."""
        batch = self.batch
        appends = [self._seal(stream, batch.rows) for stream in batch.streams.values()]
        self.store.commit(Commit(epochs=self._epochs, appends=appends, rows=batch.rows))
        self.batch = Batch()
        for workflow_id, stream in batch.streams.items():
            stream.tail = []
            if not stream.pinned:
                del self._streams[workflow_id]
        return batch

    def roll_back(self) -> list[Stream]:
        """Throw the batch away, and return its streams, which must not be used again."""
        batch, self.batch = self.batch, Batch()
        for workflow_id in batch.streams:
            del self._streams[workflow_id]
        return list(batch.streams.values())

    def _set_deadline(self, stream: Stream, ordinal: int, due: int, attempt: int) -> None:
        batch = self.batch
        key = rows.timer_key(stream.shard, due, stream.key, ordinal)
        self.put(key, self._pack((stream.workflow_id, stream.run_id, attempt)))
        if batch.earliest_due is None or due < batch.earliest_due:
            batch.earliest_due = due

    def _seal(self, stream: Stream, changed: dict[bytes, bytes | None]) -> Append:
        if stream.history is not None:
            stream.busy = stream.history.ledger.busy
        if stream.has_work != stream.stored_work:
            stream.stored_work = not stream.stored_work
            value = stream.workflow_id.encode() if stream.stored_work else None
            changed[rows.work_key(stream.shard, stream.key)] = value
        index = stream.index_prefix()
        if index != stream.stored_index:
            if stream.stored_index is not None:
                changed[stream.stored_index + stream.key] = None
            changed[index + stream.key] = stream.workflow_id.encode()
            stream.stored_index = index
        tail = stream.tail
        return Append(
            stream.workflow_id,
            stream.key,
            stream.last_seq - len(tail),
            stream.last_seq,
            self._pack(rows_of(tail)) if tail else b"",
            self._pack(stream.summary()),
        )
