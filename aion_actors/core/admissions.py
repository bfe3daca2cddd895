"""A run's side of its wait: for the end of its delay, and then for a place in its queue."""

from __future__ import annotations

from aion_actors.core.batch import BatchJournal
from aion_actors.core.cache import WorkflowCache
from aion_actors.core.outbox import Outbox
from aion_actors.history.queueing import NO_QUEUEING
from aion_actors.history.starting import clear_wait_deadline, hold, start_of
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.protocol import between
from aion_actors.protocol.queues import TICKET, enqueue_of, prefix_of


class Admissions:
    """A run keeps its place from its admission until it ends, also through continue-as-new."""

    def __init__(self, journal: BatchJournal, cache: WorkflowCache, outbox: Outbox) -> None:
        self._journal, self._cache, self._outbox = journal, cache, outbox

    def enqueue(self, stream: Stream) -> None:
        """Tell the run's queue of it, if `hold` has given it a ticket."""
        if (entry := enqueue_of(stream)) is not None:
            self._outbox.send_unordered(entry)

    def proceed(self, stream: Stream) -> None:
        """Have a run that has no place wait for what it has to, or else admit it."""
        self._cache.drop(stream.workflow_id)
        self.leave(stream)
        if hold(self._journal, stream):
            self.enqueue(stream)
        else:
            self.admit(stream)

    def queue_again(self, stream: Stream, deadline: int | None) -> None:
        """A run that has no place is retried. `deadline` is that of its run timeout."""
        queueing = stream.queueing or NO_QUEUEING
        if queueing.queue is not None or queueing.is_waiting:
            self.leave(stream)
            timeout = start_of(self._journal, stream).timeout_microseconds
            stream.queueing = queueing._replace(
                is_waiting=True, ticket=b"", deadline=deadline, run_timeout_microseconds=timeout
            )
            self.proceed(stream)

    def admit(self, stream: Stream) -> None:
        journal, queueing = self._journal, stream.queueing or NO_QUEUEING
        self._cache.drop(stream.workflow_id)
        clear_wait_deadline(journal, stream)
        stream.queueing = queueing._replace(is_waiting=False, deadline=None)
        timeout = queueing.run_timeout_microseconds
        deadline = None if timeout is None else journal.now() + timeout
        journal.append(stream, events.WorkflowAdmitted(not stream.watermark, deadline))
        if deadline is not None:
            journal.set_deadline(stream, 0, deadline)
        self._cache.wake(stream)

    def leave(self, stream: Stream) -> None:
        """Give up its place, or stop waiting for one."""
        queueing = stream.queueing or NO_QUEUEING
        clear_wait_deadline(self._journal, stream)
        stream.queueing = queueing._replace(ticket=b"", deadline=None)
        if queueing.queue is not None and queueing.ticket:
            leave = between.Leave(queueing.queue, queueing.ticket)
            in_line = prefix_of(queueing.queue, TICKET) + queueing.ticket
            if queueing.is_waiting and self._journal.row(in_line) is None:
                self._outbox.post(leave)  # Behind its `Enqueue`, which may still be in the inbox.
            else:
                self._outbox.send_unordered(leave)
