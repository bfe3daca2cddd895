"""Requests that a run's code has to check before they are recorded, and those that follow them.

A handler that needs the code, or that finds an earlier request of its run waiting, returns `defer`.
Its request joins that run's queue, and holds up no other run. The run's process has each handled
again in its turn, and lends the handler its code.

A request in a queue has a row, by which any later owner takes it up. The exception is one for which
a caller of this process still waits: if this core loses it, that caller asks again or is told.
"""

from __future__ import annotations

import logging
from collections import deque
from typing import Any

import attrs

from aion_actors.core.batch import BatchJournal, give_up_batch
from aion_actors.core.cache import WorkflowCache
from aion_actors.core.callers import Caller, Callers, InboxCaller
from aion_actors.core.handlers import Deferred, Handlers
from aion_actors.core.lookup import stall_of
from aion_actors.core.shards import Shards
from aion_actors.history import rows
from aion_actors.history.refusals import check_can_queue
from aion_actors.history.stream import Stream
from aion_actors.model.errors import AionError, StoreDamaged, is_outage
from aion_actors.model.limits import Limits
from aion_actors.model.status import Status
from aion_actors.protocol.encoding import Message, read_message, write_message
from aion_actors.protocol.requests import Query, Request, Settle, Signal, Update
from aion_actors.runtime.coroutines import Dropped
from aion_actors.workflow.execution import Execution

logger = logging.getLogger("aion_actors")


@attrs.define
class _Entry:
    number: int
    caller: Caller
    """The entry has a row if this is an `InboxCaller`."""
    request: Any


@attrs.define
class _Queue:
    entries: deque[_Entry] = attrs.Factory(deque)
    stored: int = 0
    """How many of the entries have a row."""
    is_set_aside: bool = False
    """Whether it has to wait until its run is running again."""


class Checks:
    def __init__(
        self,
        journal: BatchJournal,
        shards: Shards,
        limits: Limits,
        handlers: Handlers,
        callers: Callers,
        cache: WorkflowCache,
    ) -> None:
        self._journal, self._shards, self._limits = journal, shards, limits
        self._handlers, self._callers, self._cache = handlers, callers, cache
        self.queues: dict[str, _Queue] = {}
        """By workflow id."""
        self.code: Execution | None = None
        """For the handler of the first request in a queue: its run's code, if that is at hand."""
        self._in_memory: dict[Caller, _Entry] = {}

    def handle(self, caller: Caller, request: Request) -> object:
        """Carry out a request that has just come, or queue it. Returns what its handler did."""
        answer = self._callers.serve(caller, self._handlers, request)
        if type(answer) is Deferred:
            self._add(answer.stream, caller, request)
        return answer

    def is_behind(self, stream: Stream, request: Request) -> bool:
        """Whether an earlier request of the run has to go first."""
        queue = self.queues.get(stream.workflow_id)
        return queue is not None and queue.entries[0].request is not request

    def can_go_on(self, stream: Stream) -> bool:
        """Whether the run has a queue, which a process could get on with."""
        queue = self.queues.get(stream.workflow_id)
        return queue is not None and (stream.status is Status.RUNNING or not queue.is_set_aside)

    def defer(self, stream: Stream, request: Signal | Update | Settle) -> Deferred:
        """Hold a message to the run's limit now, since it may be acknowledged before its turn."""
        queue = self.queues.get(stream.workflow_id)
        if stream.status.ended or not (request.admitted or (not queue and type(request) is Settle)):
            check_can_queue(stream, self._limits, len(queue.entries) if queue else 0)
        request.admitted = True
        return Deferred(stream)

    def serve(self, stream: Stream, execution: Execution) -> None:
        """In the run's process, between turns: handle requests until one has to wait again."""
        workflow_id, process = stream.workflow_id, execution.process
        try:
            while workflow_id in self.queues and not process.gone:
                # So of two withdrawals, the second is checked against what the first has left.
                has_turns = stream.status is Status.RUNNING and bool(process.history.arrivals)
                if has_turns and self._journal.is_full:
                    break
                if not self._handle_first(workflow_id, None if has_turns else execution):
                    break
            if process.fault is None and stream.status is not Status.RUNNING:
                self.run_stopped(stream)
        except Exception as error:
            give_up_batch(self._journal, error)
            raise Dropped from None
        if process.fault is not None:
            raise process.fault

    def run_stopped(self, stream: Stream) -> None:
        """The run has ended, or is paused or stalled and will check nothing more for now."""
        if stream.status.ended:
            self._empty(stream.workflow_id)
        elif (queue := self.queues.get(stream.workflow_id)) is not None:
            queue.is_set_aside = True
            for _ in range(len(queue.entries)):
                if type((entry := queue.entries.popleft()).request) is Query:
                    # It does not see what such a run has yet to take, and so need not wait.
                    self._remove(queue, entry)
                    self.handle(entry.caller, entry.request)
                else:
                    queue.entries.append(entry)
                    self._answer_early(stream, entry)

    def withdraw(self, caller: Caller, request: Request) -> None:
        """A caller of this process has stopped waiting, and its request must not be lost."""
        if type(request) is Update:
            request.unattended = True  # It may not have come to a queue yet.
        if (entry := self._in_memory.get(caller)) is not None:
            self._keep(entry)

    def forget(self) -> None:
        self.queues.clear()
        self._in_memory.clear()

    def load(self) -> None:
        """Take up the stored queues of the shards that are owned."""
        self.forget()
        for key, data in self._journal.rows_under(rows.DEFERRED):
            workflow_id, number = rows.read_deferred_key(key)
            if self._shards.of(workflow_id) not in self._shards.epochs:
                continue
            try:
                message = read_message(data)
            except StoreDamaged as error:
                logger.error("A request for workflow %r is lost: %s", workflow_id, error)
                self._journal.put(key, None)
                continue
            queue = self.queues.setdefault(workflow_id, _Queue())
            queue.entries.append(_Entry(number, InboxCaller(message, True), message.request))
            queue.stored += 1
        for workflow_id in list(self.queues):
            if (stream := self._journal.find_open(workflow_id)) is None:
                self._empty(workflow_id)
            elif stream.status is Status.RUNNING:
                self._cache.wake(stream)
            else:
                self.run_stopped(stream)

    def _add(self, stream: Stream, caller: Caller, request: Request) -> None:
        queue = self.queues.setdefault(stream.workflow_id, _Queue())
        entry = _Entry(queue.entries[-1].number + 1 if queue.entries else 0, caller, request)
        queue.entries.append(entry)
        queue.is_set_aside |= stream.status is Status.STALLED
        if isinstance(caller, InboxCaller):
            self._write(entry, write_message(caller.message), 1)
        elif getattr(request, "unattended", False):
            self._keep(entry)
        else:
            self._in_memory[caller] = entry
        if self.can_go_on(stream):
            self._cache.wake(stream)
        else:
            self._answer_early(stream, entry)

    def _answer_early(self, stream: Stream, entry: _Entry) -> None:
        """Its run cannot go on, so tell the caller that it is kept, unless that needs a result."""
        caller, request, stalled = entry.caller, entry.request, None
        if isinstance(caller, InboxCaller):
            if caller.message.answer_key is None:
                return
            # It hears of a stall now. It may not outlast a pause or a queue, and would not say so.
            caller.unattended = stream.status in (Status.PAUSED, Status.QUEUED)
        needs_result = type(request) is Update and request.waits
        if not needs_result or (stalled := stall_of(self._journal, stream)) is not None:
            self._callers.answer(caller, None, stalled)
            self._keep(entry)

    def _empty(self, workflow_id: str) -> None:
        """Handle the requests of a run that has ended, none of which has to wait."""
        while workflow_id in self.queues:
            self._handle_first(workflow_id, None)

    def _handle_first(self, workflow_id: str, code: Execution | None) -> bool:
        """Return False if it has to go on waiting."""
        queue = self.queues[workflow_id]
        entry, changes, self.code = queue.entries[0], self._journal.changes, code
        try:
            answer = self._callers.serve(entry.caller, self._handlers, entry.request)
        except Exception as error:
            if is_outage(error) or self._journal.changes != changes:
                raise
            # Its row would bring the fault back after every failure, and so stop all other runs.
            answer = AionError(f"the engine failed on this request: {error!r}")
            self._callers.answer(entry.caller, None, answer)
        finally:
            self.code = None
        if type(answer) is not Deferred:
            self._remove(queue, queue.entries.popleft())
        return type(answer) is not Deferred

    def _keep(self, entry: _Entry) -> None:
        """Store it for a caller who no longer waits."""
        caller = entry.caller
        if isinstance(caller, InboxCaller):
            message = caller.message._replace(answer_key=None)
        else:
            message = Message(self._journal.now(), None, entry.request)
            self._in_memory.pop(caller, None)
        entry.caller = InboxCaller(message, unattended=True)
        self._write(entry, write_message(message), not isinstance(caller, InboxCaller))

    def _remove(self, queue: _Queue, entry: _Entry) -> None:
        if self._in_memory.pop(entry.caller, None) is None:
            self._write(entry, None, -1)
        if not queue.entries:
            del self.queues[entry.request.workflow_id]
        self._journal.notify()

    def _write(self, entry: _Entry, row: bytes | None, added: int) -> None:
        """Other processes read the number of rows, to hold their messages to the run's limit."""
        journal, workflow_id = self._journal, entry.request.workflow_id
        queue = self.queues[workflow_id]
        queue.stored += added
        journal.put(rows.deferred_key(workflow_id, entry.number), row)
        journal.put(rows.queued_key(workflow_id), b"%d" % queue.stored if queue.stored else None)
        journal.batch.size += len(row or b"")
