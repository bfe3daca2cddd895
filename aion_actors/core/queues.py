"""All the queues. The owner of the first shard keeps them, so that each limit has one keeper.

A run or an attempt sends an `Enqueue` with a ticket, gets an `Admit`, and in the end sends a
`Leave`. These may come twice or out of order: an unwanted `Admit` is answered by a `Leave`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping

from aion_actors.core.batch import BatchJournal
from aion_actors.core.handlers import handles
from aion_actors.core.limiter import Answer, Limiter
from aion_actors.core.outbox import Outbox
from aion_actors.core.shards import Shards
from aion_actors.core.takes import Takes
from aion_actors.model.errors import InvalidValue
from aion_actors.model.ids import FIRST_SHARD
from aion_actors.model.queues import OWN_QUEUE_PREFIX, Queue, QueueLimits, unknown_queue
from aion_actors.protocol import between, requests
from aion_actors.protocol.leases import Offer
from aion_actors.protocol.queues import QueueRecord, read_records, record_key
from aion_actors.runtime.clock import Clock

_ADMISSIONS_PER_STEP = 200


class Queues:
    def __init__(
        self, journal: BatchJournal, shards: Shards, clock: Clock, outbox: Outbox, takes: Takes
    ) -> None:
        self._takes = takes
        self._journal, self._shards, self._clock, self._outbox = journal, shards, clock, outbox
        self._limiters: dict[str, Limiter] | None = None
        self.ready: dict[Limiter, None] = {}
        """Those that may have a ticket to admit now."""
        self.due = math.inf
        """When, by the monotonic clock, a rate may next let one in, or a worker's wait ends."""
        self._timed: dict[Limiter, None] = {}
        self._changed: dict[Limiter, None] = {}

    def declare(self, declared: Mapping[str, Queue]) -> None:
        """Have the store know this engine's queues."""
        for name, queue in declared.items():
            row = self._journal.row(record_key(name))
            old = QueueRecord(name) if row is None else QueueRecord.read(row)
            if (old.declared, old.for_workers) != (queue.limits, queue.workers):
                self._outbox.send_unordered(between.DeclareQueue(name, queue.limits, queue.workers))

    @handles(between.DeclareQueue)
    def take_declaration(self, message: between.DeclareQueue) -> None:
        """A limit that an operator has changed stands, until the declaration of it changes."""
        limiter, new = self._change(message.queue), QueueLimits(*message.limits)
        record = limiter.record
        triples = zip(new, record.declared or QueueLimits(), record.limits, strict=True)
        record.limits = QueueLimits._make(now if one == old else one for one, old, now in triples)
        record.declared, record.for_workers = new, message.for_workers
        limiter.lanes.unblock_all()

    @handles(requests.UpdateQueue)
    def update(self, request: requests.UpdateQueue) -> bytes:
        """Return the queue's row."""
        if request.queue not in (limiters := self.load()):
            raise unknown_queue(request.queue, limiters)
        if request.limits and request.queue.startswith(OWN_QUEUE_PREFIX):
            raise InvalidValue(
                f"queue {request.queue!r} has its activity's limits; change them in the code or in "
                "aion.toml, or give the activity a queue="
            )
        limiter = self._change(request.queue)
        record = limiter.record
        record.limits = record.limits._replace(**request.limits)
        record.paused = record.paused if request.paused is None else request.paused
        limiter.lanes.unblock_all()
        return record.row()

    @handles(between.RestoreQueue)
    def restore(self, message: between.RestoreQueue) -> None:
        """An imported limit stands, unless it is declared otherwise here or has been changed."""
        limiter, theirs = self._change(message.queue), message.declared or QueueLimits()
        record = limiter.record
        if record.declared is None:
            record.declared = message.declared and QueueLimits(*message.declared)
            record.limits = QueueLimits(*message.limits)
        else:
            each_limit = zip(message.limits, theirs, record.declared, record.limits, strict=True)
            record.limits = QueueLimits._make(
                imported if there == here == now else now
                for imported, there, here, now in each_limit
            )
        record.paused |= message.paused
        limiter.lanes.unblock_all()

    @handles(between.Enqueue)
    def enqueue(self, entry: between.Enqueue) -> None:
        limiter = self._change(entry.queue)
        if entry.limits is not None:
            limiter.record.declared = limiter.record.limits = QueueLimits(*entry.limits)
        if not (limiter.has_place(entry.ticket) or limiter.lanes.has(entry.ticket)):
            limiter.add(entry)
            if limiter.record.declared is None and limiter.lanes.depth == 1:
                warning = "Work waits in the queue %r until an engine declares that"
                self._journal.batch.warn(warning, entry.queue)
        # An imported run is told too, since it may have ended and its `Leave` have come first.
        if limiter.has_place(entry.ticket):
            self._answer([(entry, None)])

    @handles(between.Leave)
    def leave(self, message: between.Leave) -> None:
        if message.queue in self.load():
            self._change(message.queue).remove(message.ticket)

    @handles(requests.TakeWork)
    def take_work(self, request: requests.TakeWork) -> object:
        answer = self._takes.add(request, limiters := self.load())
        self.ready |= {limiters[name]: None for name in Offer(*request.offer).queues}
        return answer

    def advance(self) -> None:
        """Admit some of those whose turn has come."""
        if self.due <= (now := self._clock.monotonic() + 1e-6):
            self.ready |= {each: None for each in self._timed if each.due <= now}
        journal, ready, self.ready = self._journal, self.ready, {}
        for limiter in ready:
            changes = journal.changes
            limiter.expire_starts()
            admitted = list(itertools.islice(iter(limiter.take, None), _ADMISSIONS_PER_STEP))
            if journal.changes != changes or limiter.lanes.needs_commit:
                self._changed[limiter] = None
            if len(admitted) == _ADMISSIONS_PER_STEP:
                self.ready[limiter] = None
            self._timed[limiter] = None
            self._answer(admitted)
        self._takes.advance(ready, self._answer_for_worker)
        self._changed |= {each: None for each in ready if each.lanes.needs_commit}
        self._timed = {each: None for each in self._timed if each.due < math.inf}
        self.due = min([self._takes.due, *(each.due for each in self._timed)])

    def write(self) -> None:
        """Complete the batch, which is about to be sealed."""
        changed, self._changed = self._changed, {}
        for limiter in changed:
            if limiter.lanes.needs_commit:
                self.ready[limiter] = None
            limiter.write()
            if limiter.is_unused and limiter.record.name.startswith(OWN_QUEUE_PREFIX):
                del self.load()[limiter.record.name]
                self._journal.put(record_key(limiter.record.name), None)

    def load(self) -> dict[str, Limiter]:
        """Return the queues by name. They are read from the store once after each `forget`."""
        if self._limiters is None:
            records = (
                read_records(self._journal.store) if FIRST_SHARD in self._shards.epochs else ()
            )
            limiters = {each.name: Limiter(self._journal, self._clock, each) for each in records}
            for limiter in limiters.values():
                limiter.load()
            self._limiters, self.ready = limiters, dict.fromkeys(limiters.values())
        return self._limiters

    def forget(self) -> None:
        self._takes.forget()
        self._limiters, self.due = None, math.inf
        self.ready, self._timed, self._changed = {}, {}, {}

    def _change(self, name: str) -> Limiter:
        """Return the queue, which is about to change."""
        if (limiter := self.load().get(name)) is None:
            limiter = self.load()[name] = Limiter(self._journal, self._clock, QueueRecord(name))
        if limiter not in self._changed:
            # Its row is written at the end, but the batch must not seem to be empty until then.
            self._journal.put(record_key(name), limiter.record.row())
        self._changed[limiter] = self.ready[limiter] = None
        return limiter

    def _answer_for_worker(self, answers: list[Answer]) -> None:
        self._changed |= {self.load()[each.queue]: None for each, _ in answers}
        self._answer(answers)

    def _answer(self, answers: list[Answer]) -> None:
        owned, shard_of = self._shards.epochs, self._shards.of
        ids = (each.holder_id for each, _ in answers if not each.is_attempt)
        self._journal.prefetch(each for each in ids if shard_of(each) in owned)
        for entry, refusal in answers:
            admit = between.Admit(entry.holder_id, entry.queue, entry.ticket, refusal)
            self._outbox.send_unordered(admit)
