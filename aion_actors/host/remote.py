"""The other end of the inbox: sending requests to a store's owner, and finding their answers.

It lives on the scheduler's thread of a process that does not own the store.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import logging
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs

from aion_actors.history import rows
from aion_actors.history.batch import Writes
from aion_actors.history.journal import Journal
from aion_actors.history.reading import check_unused, current_stream
from aion_actors.history.refusals import check_can_hold, check_can_queue, check_current
from aion_actors.history.starting import check_type, find_repeated, write_start
from aion_actors.history.stream import Stream, read_stream
from aion_actors.host.following import Follower
from aion_actors.host.frozen_owner import OwnerWatch
from aion_actors.host.prechecks import is_needless
from aion_actors.host.wait_marks import WaitMarks
from aion_actors.host.watching import WatchedRuns, may_pass
from aion_actors.host.watching_output import WatchedOutputs
from aion_actors.model.errors import (
    Closed,
    CommitInDoubt,
    IdConflict,
    IdTaken,
    NoEngine,
    StoreDamaged,
    StoreError,
    failed_commit,
)
from aion_actors.model.ids import FIRST_SHARD, IdSource
from aion_actors.model.limits import DEFAULT_LIMITS, Limits
from aion_actors.protocol import keys, promises, requests
from aion_actors.protocol.encoding import Message, read_answer, write_message
from aion_actors.protocol.queues import check_known, enqueue_of
from aion_actors.protocol.requests import Delivery, Ping, Request, Result, RunIdentity
from aion_actors.protocol.starting import HoldSignal, StartById
from aion_actors.protocol.subscriptions import Subscriptions
from aion_actors.runtime.replies import Reply
from aion_actors.runtime.scheduler import Scheduler
from aion_actors.stores.contract import Store
from aion_actors.workflow.registry import Registry

logger = logging.getLogger("aion_actors")

# How long a request waits without an engine. Three seconds cover a takeover.
_PATIENCE_SECONDS = {
    Delivery.REFUSED: 3.0,
    Delivery.QUEUED: 0.0,
    Delivery.SKIPPED: 0.0,
    Delivery.POSTED: math.inf,
    Delivery.DEFERRED: math.inf,
}
# A yes that is out of date only makes a caller wait that much longer to be told it is queued.
_YES_STANDS_SECONDS = 0.25
# Answers that have been read are removed by the next commit, or by one of their own past these.
_SPENT_ANSWERS = 100
_SPENT_BYTES = 1024 * 1024
# Causes of a failed commit that callers tell apart from a plain `StoreError`.
_TOLD_APART = (CommitInDoubt, StoreDamaged)


class _Call(NamedTuple):
    reply: Reply[Any]
    shard: int
    request: Request
    patience_seconds: float
    """How long it waits without an owner. With 0 it is then acknowledged as queued."""
    since: float


class Remote:
    def __init__(
        self,
        scheduler: Scheduler,
        store: Store,
        registry: Registry,
        ids: IdSource,
        subscriptions: Subscriptions,
        read_limits: Callable[[], Limits],
    ) -> None:
        self._scheduler, self._clock, self._store = scheduler, scheduler.clock, store
        self._registry, self._ids, self._subscriptions = registry, ids, subscriptions
        self._read_limits = read_limits
        self.on_wait: Callable[[], None] = lambda: None
        """Called when there is something new to poll the store for."""
        self._journal = Journal(
            store, Writes, DEFAULT_LIMITS, self._clock.wall_microseconds, self._commit_soon
        )
        self._prefix = rows.ANSWERS + ids.own_key()
        self._numbers = itertools.count()
        # Who has a share in the open batch, and what follows for each once that is durable.
        self._batch: list[tuple[Reply[Any], int, Request, Callable[[], object]]] = []
        self._is_commit_due = False
        self._counted: set[bytes] = set()
        self._unsent: dict[Reply[Any], _Call] = {}
        self._sent: dict[bytes, _Call] = {}
        self._keys: dict[Reply[Any], bytes] = {}
        self._spent: dict[bytes, int] = {}
        self._owner_seen = -math.inf
        self._has_owner_until = -math.inf
        self.owner = OwnerWatch(store, lambda: self._write(FIRST_SHARD, Ping(), None))
        self._runs = WatchedRuns(store, WaitMarks(scheduler, store, ids.own_key(), self.owner))
        self._outputs = WatchedOutputs()
        self.follower = Follower(store, subscriptions, self.submit)

    @property
    def is_waiting(self) -> bool:
        """Whether `poll` could find anything. Any thread may read this."""
        is_watching = self._runs.waiting or self._outputs or self.follower.is_following
        return bool(self._sent or self._unsent or is_watching)

    @property
    def has_readers(self) -> bool:
        """Whether anybody waits for a write to a stream. Any thread may read this."""
        return bool(self._outputs)

    def submit(self, reply: Reply[Any], request: Request, shard: int | None = None) -> None:
        journal, before = self._journal, self._journal.changes
        shard = request.shard(self._store.shard_count) if shard is None else shard
        try:
            self._forward(reply, request, shard)
        except IdConflict as error:
            # The start that it conflicts with may be in the open batch, and yet be lost.
            self._after_commit(reply, shard, request, functools.partial(reply.fail, error))
        except Exception as error:
            reply.fail(error)
            if journal.changes != before:
                # It has left half of its changes in the batch, so the others begin again.
                journal.discard()
                batch, self._batch, self._counted = self._batch, [], set()
                for other_reply, other_shard, other_request, _ in batch:
                    self.submit(other_reply, other_request, other_shard)

    def withdraw(self, reply: Reply[Any], request: Request) -> None:
        """The caller has stopped waiting. What has been sent stays sent."""
        if isinstance(request, Result):
            self._runs.withdraw(reply, request.workflow_id)
        self._outputs.pop(reply, None)
        self._unsent.pop(reply, None)
        self._sent.pop(self._keys.pop(reply, b""), None)

    def callers(self) -> list[tuple[Reply[Any], Request]]:
        """Return all who wait for an answer."""
        calls, watches = [*self._sent.values(), *self._unsent.values()], self._runs.waiting.values()
        return [
            *((call.reply, call.request) for call in calls),
            *((reply, request) for reply, _, request, _ in self._batch),
            *(each for watch in watches for each in watch.replies.items()),
            *self._outputs.items(),
        ]

    def poll(self) -> bool:
        """Look for all that is waited for, and say whether any of it had come."""
        found = self._runs.poll()
        if self._outputs:
            found |= self._outputs.poll(self._store)
        try:
            if self._sent or self._unsent:
                # In this order, an owner's last answers are not missed.
                has_owner = self._has_owner()
                found |= self._read_answers()
                self._mind_the_owner(has_owner)
            found |= self.follower.poll()
        except StoreError as error:
            if may_pass(self._store, error):
                return found
            problem = f"the request's fate is unknown, because the store failed: {error}"
            self._fail_calls(lambda: CommitInDoubt(problem))
            if self.follower.is_following:
                logger.error("Subscriptions have ended, because the store failed: %s", error)
                self.follower.stop()
                self._subscriptions.end_all()
        return found

    def close(self) -> None:
        with contextlib.suppress(StoreError):
            self.follower.catch_up()
        self.follower.stop()
        if next(self._numbers):
            with contextlib.suppress(StoreError):
                self._read_answers()
                for key, _ in rows.each_with_prefix(self._store, self._prefix):
                    self._journal.put(key, None)
        self._commit()
        # What follows a commit can be another request, whose caller must not be left waiting.
        while self._batch:
            self._commit()
        self._fail_calls(lambda: Closed("it was closed first; a request that was sent stays sent"))
        self._runs.close()
        while self._outputs:
            self._outputs.popitem()[0].fail(Closed("it was closed before the run ended"))

    def _has_owner(self) -> bool:
        """In a cluster any member will do, since a shard that has no owner soon gets one."""
        if time.monotonic() >= self._has_owner_until:
            if not self._store.members():
                return False
            if self._store.is_cluster:
                self._has_owner_until = time.monotonic() + _YES_STANDS_SECONDS
        return True

    def _queued(self, workflow_id: str) -> int:
        """Return how many messages for a run wait for an engine, or for a check by its code."""
        return int(self._journal.row(rows.queued_key(workflow_id)) or 0)

    def _forward(self, reply: Reply[Any], request: Request, shard: int) -> None:
        match request:
            case requests.Start():
                self._reserve(reply, request)
            case StartById():
                self._start_by_id(reply, request, shard)
            case HoldSignal():
                self._hold(reply, request, shard)
            case requests.Result():
                self._runs.add(reply, request)
                self.on_wait()
            case requests.AwaitOutput():
                self._outputs[reply] = request
                self.on_wait()
            case requests.Load():
                self._registry.load(request.definition)
                reply.succeed(None)
            case requests.Unload(name, version):
                self._registry.check_loaded(name, version)
                check_unused(self._store, name, version, {})
                self._registry.unload(name, version)
                reply.succeed(None)
            case requests.Drain():
                self._deliver(reply, requests.Ping(), shard)
            case _ if getattr(request, "only_if", None) and self._has_owner():
                # A bulk call has just read its runs. Reading each again would hold up this thread.
                self._deliver(reply, request, shard)
            case requests.Signal() | requests.Update():
                self._admit(reply, request, shard)
            case requests.Settle():
                self._admit_to_promise(reply, request, shard)
            case requests.Follow():
                self._journal.put(rows.FOLLOWED, b"")
                self._deliver(reply, request, shard)
            case _ if is_needless(self._store, request, shard):
                reply.succeed(None)
            case _:
                self._deliver(reply, request, shard)

    def _admit(self, reply: Reply[Any], request: keys.Keyed, shard: int) -> None:
        """Hold a signal or an update to the run's limits, as it may be acknowledged as queued."""
        journal, workflow_id = self._journal, request.workflow_id
        creates = isinstance(request, requests.Update) and request.entity is not None
        stream = (read_stream if creates else current_stream)(self._store, workflow_id)
        is_repeat = stream is not None and keys.look_up(journal, stream, request) is not None
        if is_repeat and isinstance(request, requests.Signal):
            reply.succeed(None)
            return
        if stream is not None and not is_repeat:
            check_current(stream, request.run_id)
            check_can_queue(stream, self._read_limits(), self._queued(workflow_id))
        if not self._has_owner():
            if stream is not None and not is_repeat:
                keys.claim(journal, stream, request)
            self._count(workflow_id)
        is_cast = isinstance(request, requests.Update) and not request.waits
        admitted: Any = copy.copy(request)
        admitted.admitted = True
        self._deliver(reply, admitted, shard, Delivery.QUEUED if is_cast else None)

    def _admit_to_promise(self, reply: Reply[Any], request: requests.Settle, shard: int) -> None:
        """Refuse what the store shows to be in vain, as it may be acknowledged as queued."""
        journal, has_owner = self._journal, self._has_owner()
        # The owner may drop the events as we read them, and then it is for the owner to say.
        with contextlib.suppress(StoreDamaged) if has_owner else contextlib.nullcontext():
            stream = promises.find_run(journal, request)
            if queued := self._queued(request.workflow_id):
                check_can_queue(stream, self._read_limits(), queued)
        if not has_owner:
            promises.find_open(journal, stream, request)
            self._count(request.workflow_id)
        self._deliver(reply, attrs.evolve(request, admitted=True), shard)

    def _start_by_id(self, reply: Reply[Any], call: StartById, shard: int) -> None:
        """With no engine up, a free id is taken here, unless an earlier request has to go first."""
        journal, workflow_id = self._journal, call.workflow_id
        check_known(self._store, self._registry.queues, call.queueing)
        stream, has_owner = journal.find(workflow_id), self._has_owner()
        signal = None if call.signal is None else requests.Signal(workflow_id, *call.signal)
        # In this order, since the owner removes the first in the commit that writes the second.
        earlier = (each + workflow_id.encode() for each in (rows.EXPECTED, rows.KEPT_TALLIES))
        if not (stream or has_owner or any(journal.row(key) is not None for key in earlier)):
            options = call.options()._replace(signal=call.signal and call.signal[:2])
            start = (workflow_id, call.workflow_type, call.version, call.input_data, options)
            self._announce([stream := write_start(journal, self._ids, *start)])
            if signal is not None:
                keys.claim(journal, stream, signal, b"")
        elif stream is None or has_owner or self._is_new_to(stream, call, signal):
            if signal is not None and not has_owner:
                self._count(workflow_id)
            if stream is None:
                journal.put(rows.EXPECTED + workflow_id.encode(), b"")
            # Not under this process's prefix, where all that nobody waits for is removed.
            call.receipt = b"receipt" + self._ids.own_key() + b"%d" % next(self._numbers)
            self._deliver(reply, call, shard)
            return
        identity = RunIdentity.of(stream)
        self._after_commit(reply, shard, call, lambda: reply.succeed(identity))

    def _is_new_to(self, stream: Stream, call: StartById, signal: requests.Signal | None) -> bool:
        """Return False for a repeat. Raises a certain refusal, as the call may be acknowledged."""
        check_type(stream, call.workflow_type)
        if signal is not None and keys.look_up(self._journal, stream, signal) is not None:
            return False
        if signal is not None and not call.reuses(stream.status):
            check_can_queue(stream, self._read_limits(), self._queued(call.workflow_id))
        return True

    def _hold(self, reply: Reply[Any], signal: HoldSignal, shard: int) -> None:
        workflow_id = signal.workflow_id
        is_free = self._store.head(workflow_id) is None
        if signal.until is not None and not is_free:
            self._admit(reply, signal.plain(), shard)
            return
        if not self._has_owner():
            check_can_hold(self._queued(workflow_id), self._read_limits())
            self._count(workflow_id)
        if is_free:
            self._journal.put(rows.EXPECTED + workflow_id.encode(), b"")
        self._deliver(reply, signal, shard)

    def _count(self, workflow_id: str) -> None:
        key = rows.queued_key(workflow_id)
        self._journal.put(key, b"%d" % (self._queued(workflow_id) + 1))
        self._counted.add(key)

    def _reserve(self, reply: Reply[Any], start: requests.Start) -> None:
        journal, name, streams = self._journal, start.workflow_type, []
        check_known(self._store, self._registry.queues, start.options.queueing)
        for id, data in start.runs:
            streams.append(
                find_repeated(journal, id, name, data)
                or write_start(journal, self._ids, id, name, start.version, data, start.options)
            )
        self._announce(streams)
        identities = [RunIdentity.of(stream) for stream in streams]
        self._after_commit(reply, FIRST_SHARD, start, lambda: reply.succeed(identities))

    def _announce(self, streams: list[Stream]) -> None:
        """Tell the owners and the queues of those that the open batch begins."""
        new: dict[int, list[str]] = {}
        for stream in streams:
            if stream.tail:
                new.setdefault(stream.shard, []).append(stream.workflow_id)
        for shard, workflow_ids in new.items():
            self._write(shard, requests.Reserved(workflow_ids), None)
        for stream in streams:
            if stream.tail and (entry := enqueue_of(stream)) is not None:
                self._write(FIRST_SHARD, entry, None)

    def _deliver(
        self, reply: Reply[Any], request: Request, shard: int, delivery: Delivery | None = None
    ) -> None:
        delivery = delivery or request.delivery
        call = _Call(reply, shard, request, _PATIENCE_SECONDS[delivery], self._clock.monotonic())
        if delivery is Delivery.POSTED or self._has_owner():
            self._send(call)
        elif delivery is Delivery.SKIPPED:
            reply.succeed(None)
        elif delivery is Delivery.QUEUED:
            self._write(shard, request, None)
            # An engine that has opened meanwhile may be past the inbox. Its callers must see this.
            self._after_commit(reply, shard, request, lambda: self._confirm(reply, shard))
        else:
            self._unsent[reply] = call
            self.on_wait()

    def _confirm(self, reply: Reply[Any], shard: int) -> None:
        try:
            self._deliver(reply, Ping(), shard)
        except StoreError:
            reply.succeed(None)  # The request is durable, so its caller must not send it again.

    def _send(self, call: _Call) -> None:
        key = self._prefix + next(self._numbers).to_bytes(8, "big")
        self._write(call.shard, call.request, key)

        def sent() -> None:
            self._sent[key], self._keys[call.reply] = call, key
            self.on_wait()

        self._after_commit(call.reply, call.shard, call.request, sent)

    def _write(self, shard: int, request: Request, answer_key: bytes | None) -> None:
        message = Message(self._clock.wall_microseconds(), answer_key, request)
        self._journal.post(shard, write_message(message))

    def _after_commit(
        self, reply: Reply[Any], shard: int, request: Request, then: Callable[[], object]
    ) -> None:
        self._batch.append((reply, shard, request, then))
        self._commit_soon()

    def _commit_soon(self) -> None:
        """After the jobs that wait now, so that callers who come together share the commit."""
        if not self._is_commit_due:
            self._is_commit_due = True
            self._scheduler.post(self._commit)

    def _commit(self) -> None:
        journal, batch, counted = self._journal, self._batch, self._counted
        self._batch, self._counted = [], set()
        try:
            if journal.batch.dirty:
                journal.batch.rows.update(dict.fromkeys(self._spent))
                with self.owner.commit((each[0], each[2]) for each in batch):
                    self._store.commit(journal.seal({})[1])
                self._spent = {}
        except Exception as error:
            journal.discard()
            self._is_commit_due = False
            for reply, shard, request, _ in batch:
                if isinstance(error, IdTaken):
                    self.submit(reply, request, shard)
                elif type(request) is Ping:
                    # It follows a request that is durable, which its caller must not send again.
                    reply.succeed(None)
                else:
                    kind = type(error) if isinstance(error, _TOLD_APART) else StoreError
                    reply.fail(failed_commit(kind, error))
            return
        self._is_commit_due = False
        with contextlib.suppress(StoreError):
            # An engine that has opened meanwhile may have cleared the counts before ours came.
            for key in counted if counted and self._has_owner() else ():
                journal.put(key, None)
        for reply, _, _, then in batch:
            try:
                then()
            except StoreError as error:
                reply.fail(error)

    def _read_answers(self) -> bool:
        before = len(self._sent)
        if before:
            # From the start, to find the answers too that came after their callers had given up.
            start, stop = self._prefix, rows.after_prefix(self._prefix)
            for key, answer in self._store.scan(start, stop, before + 2 * _SPENT_ANSWERS):
                self._spent[key] = len(answer)
                if key in self._sent:
                    call = self._take(key)
                    if type(call.request) is StartById:
                        self._spent[rows.ANSWERS + call.request.receipt] = 0
                    call.reply.settle(*read_answer(answer))
        if len(self._spent) >= _SPENT_ANSWERS or sum(self._spent.values()) >= _SPENT_BYTES:
            self._journal.put(next(iter(self._spent)), None)
        return len(self._sent) < before

    def _mind_the_owner(self, has_owner: bool) -> None:
        now = self._clock.monotonic()
        if has_owner:
            self._owner_seen = now
            unsent, self._unsent = self._unsent, {}
            for call in unsent.values():
                self._send(call)
            keys, reason = self.owner.given_up(self._sent)
            for call in map(self._take, keys):
                error = NoEngine(f"{reason}. This request is stored, and an engine will take it up")
                call.reply.settle(
                    None, None if call.request.delivery is Delivery.SKIPPED else error
                )
            return

        def is_up(call: _Call) -> bool:
            return now - max(call.since, self._owner_seen) >= call.patience_seconds

        for call in [call for call in self._unsent.values() if is_up(call)]:
            del self._unsent[call.reply]
            problem = "this needs a running engine, and the store has none; nothing was recorded"
            call.reply.fail(NoEngine(problem))
        for call in [self._take(key) for key, call in list(self._sent.items()) if is_up(call)]:
            problem = "the engine stopped before it answered; the next one will carry this out"
            call.reply.settle(None, NoEngine(problem) if call.patience_seconds else None)

    def _take(self, key: bytes) -> _Call:
        call = self._sent.pop(key)
        del self._keys[call.reply]
        return call

    def _fail_calls(self, error: Callable[[], BaseException]) -> None:
        calls = [*self._sent.values(), *self._unsent.values()]
        self._sent, self._unsent, self._keys = {}, {}, {}
        for call in calls:
            call.reply.fail(error())
