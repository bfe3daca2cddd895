"""The end of one workflow id's stream: all that is known of it without reading its events."""

from __future__ import annotations

import operator
from typing import Any

import attrs

from aion_actors.history import rows
from aion_actors.history.chunks import unpack
from aion_actors.history.queueing import Queueing
from aion_actors.history.run_history import RunHistory
from aion_actors.model import events
from aion_actors.model.errors import StoreDamaged
from aion_actors.model.events import Event, StepAddress
from aion_actors.model.status import Status
from aion_actors.stores.contract import Head, Reader

STATUS_AFTER: dict[type[Event], Status] = {
    events.WorkflowCompleted: Status.COMPLETED,
    events.WorkflowFailed: Status.FAILED,
    events.WorkflowCancelled: Status.CANCELLED,
    events.WorkflowTerminated: Status.TERMINATED,
    events.WorkflowStalled: Status.STALLED,
    events.WorkflowRevived: Status.RUNNING,
    events.WorkflowTimedOut: Status.TIMED_OUT,
    events.WorkflowPaused: Status.PAUSED,
    events.WorkflowResumed: Status.RUNNING,
    events.WorkflowRetried: Status.RUNNING,
    events.WorkflowForked: Status.RUNNING,
    events.WorkflowQueued: Status.QUEUED,
    events.WorkflowAdmitted: Status.RUNNING,
}


@attrs.define(eq=False)
class Stream:
    """The fields from `status` to `queueing`, in this order, are the head's summary."""

    workflow_id: str
    key: bytes
    last_seq: int

    status: Status
    workflow_type: str
    version: int
    run_id: str
    run_start: int
    """The number of the `WorkflowStarted` that the current run replays from."""
    status_seq: int = 0
    """The number of the event that set the status."""
    watermark: int = 0
    """The last arrival whose turn has been taken."""
    last_arrival: int = 0
    last_microseconds: int = 0
    pending_signals: int = 0
    busy: bool = False
    """`RunHistory.wants_replay`. It may be true with nothing to do, which only costs a replay."""
    joined: bool = False
    """Whether any run has joined this one."""
    parent: StepAddress | None = None
    schedule: str | None = None
    retry_seq: int = 0
    """The number of the current run's `WorkflowRetried`, if it began with one."""
    cancel_requested: bool = False
    parent_told: bool = False
    """Whether the run's end has been recorded by its parent."""
    heartbeats: bool = False
    """Whether the run may have heartbeat rows."""
    reserved: bool = False
    """Whether another process has written its start, and the owner has yet to take that up."""
    output_writes: int = 0
    """How many pieces have ever been added to the id's output streams."""
    output_bytes: int = 0
    """What those that are kept count for towards their limit."""
    queueing: Queueing | None = None

    shard: int = attrs.field(default=0, init=False)
    tail: list[Event] = attrs.field(factory=list, init=False)
    """Events that are not committed yet."""
    history: RunHistory | None = attrs.field(default=None, init=False)
    """Set while a process follows the stream; it is given each event as that is appended."""
    pinned: bool = attrs.field(default=False, init=False)
    stored_index: bytes | None = attrs.field(default=None, init=False)
    stored_work: bool = attrs.field(default=False, init=False)
    last_spans: dict[str, tuple[object, int, int]] | None = attrs.field(default=None, init=False)
    """By name: the source, first and last offset of recent output, which saves reading them."""
    relatives: tuple[str, ...] | None = attrs.field(default=None, init=False)
    """What `forking.relatives_of` has read."""

    @property
    def committed_seq(self) -> int:
        return self.last_seq - len(self.tail)

    @property
    def event_count(self) -> int:
        """How many events the current run has."""
        return self.last_seq - self.run_start + 1

    @property
    def replay_size(self) -> int:
        """About how many events a wake-up reads: the run's, and what earlier runs left to it."""
        start = self.run_start
        return self.last_seq - start + 1 + (self.pending_signals if start > 1 else 0)

    @property
    def has_work(self) -> bool:
        """Whether the run would get nowhere if nobody woke it."""
        return self.status is Status.RUNNING and (self.busy or self.watermark < self.last_arrival)

    @property
    def is_waiting(self) -> bool:
        """Whether the run is open and has yet to be admitted. It may be paused meanwhile."""
        return self.queueing is not None and self.queueing.is_waiting and not self.status.ended

    @property
    def is_settled(self) -> bool:
        """Whether those who wait for its result have their answer: it has ended or stalled."""
        return self.status.ended or self.status is Status.STALLED

    @property
    def first_seq(self) -> int:
        """The number of the first event that is the current run's own."""
        return self.retry_seq or self.run_start

    def detach_history(self) -> None:
        """No process follows the stream any more."""
        if self.history is not None:
            self.busy, self.history = self.history.wants_replay, None

    def index_prefix(self) -> bytes:
        return rows.index_prefix(self.workflow_type, self.version, self.status)

    def ended_key(self) -> bytes:
        return rows.ended_key(self.workflow_type, self.last_microseconds, self.key, self.last_seq)

    def summary(self) -> tuple[Any, ...]:
        return (rows.STATUS_CODES[self.status], *_after_status(self))


_after_status = operator.attrgetter(*[each.name for each in attrs.fields(Stream) if each.init][4:])


def read_stream(store: Reader, workflow_id: str) -> Stream | None:
    """The id's stream as last committed. Any thread may call this."""
    head = store.head(workflow_id)
    return None if head is None else stream_of(workflow_id, head)


def stream_of(workflow_id: str, head: Head) -> Stream:
    try:
        status, *rest = unpack(head.summary)
        stream = Stream(workflow_id, head.stream, head.last_seq, rows.STATUSES[status], *rest)
        if stream.queueing is not None:
            stream.queueing = Queueing(*stream.queueing)
    except (LookupError, TypeError, ValueError) as error:
        raise StoreDamaged(f"the record of workflow {workflow_id!r} cannot be decoded") from error
    stream.stored_index = stream.index_prefix()
    stream.stored_work = stream.has_work
    return stream
