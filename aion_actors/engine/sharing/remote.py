"""The other end of the inbox: sending requests to a store's owner, and finding their answers.

It lives on the scheduler's thread of a process that does not own the store.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from aion_actors.engine.identity import RunIdentity
from aion_actors.engine.requests import Follow, Ping, Request, Reserved, Result, Start
from aion_actors.engine.sharing import messages
from aion_actors.engine.sharing.feed import LEASE_SECONDS, FeedReader
from aion_actors.engine.sharing.messages import Message
from aion_actors.engine.sharing.owners import Owners, may_pass
from aion_actors.engine.sharing.watching import WatchedRuns
from aion_actors.engine.starting import check_same, microseconds, write_start
from aion_actors.history import rows
from aion_actors.history.journal import Journal
from aion_actors.history.stream import Stream
from aion_actors.model import events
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
from aion_actors.model.ids import FIRST_SHARD
from aion_actors.model.limits import DEFAULT_LIMITS
from aion_actors.runtime.replies import Reply

if TYPE_CHECKING:
    from aion_actors.engine.endpoint import Endpoint

logger = logging.getLogger("aion_actors")

# How long a request that needs an engine waits for one. It covers a takeover.
_PATIENCE_SECONDS = 3.0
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
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._clock = endpoint.scheduler.clock
        self.store, self.registry, self.limits = endpoint.store, endpoint.registry, endpoint.limits
        self.journal = Journal(
            self.store, {}, DEFAULT_LIMITS, self._clock.wall_microseconds, self._commit_soon
        )
        self._prefix = rows.ANSWERS + endpoint.ids.own_key()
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
        self._owners = Owners(self.store)
        self._runs = WatchedRuns(self.store)
        self._feed: FeedReader | None = None
        self._renewal_due = 0.0

    @property
    def is_waiting(self) -> bool:
        """Whether `poll` could find anything. Any thread may read this."""
        return bool(self._sent or self._unsent or self._runs.waiting or self._feed)

    def has_owner(self) -> bool:
        return self._owners.exist()

    def has_mail(self, shard: int) -> bool:
        """Whether any request waits for the shard's owner."""
        return bool(self.store.inbox(shard, 1))

    def queued(self, workflow_id: str) -> int:
        """How many signals and updates have been queued for a run since an engine was last up."""
        return int(self.journal.row(rows.QUEUED + workflow_id.encode()) or 0)

    def submit(self, reply: Reply[Any], request: Request, shard: int | None = None) -> None:
        journal, before = self.journal, self.journal.changes
        shard = request.shard(self.store.shard_count) if shard is None else shard
        try:
            request.forward(self, reply, shard)
        except IdConflict as error:
            # The start that it conflicts with may be in the open batch, and yet be lost.
            self._after_commit(reply, shard, request, functools.partial(reply.fail, error))
        except Exception as error:
            reply.fail(error)
            if journal.changes != before:
                # It has left half of its changes in the batch, so the others begin again.
                journal.roll_back()
                batch, self._batch, self._counted = self._batch, [], set()
                for other_reply, other_shard, other_request, _ in batch:
                    self.submit(other_reply, other_request, other_shard)

    def reserve(self, reply: Reply[Any], start: Start) -> None:
        journal, options, streams = self.journal, start.options, []
        for workflow_id, input_data in start.runs:
            stream = self._repeated(workflow_id, start.workflow_type, input_data)
            if stream is None:
                key, run_id, seed = self._endpoint.ids.new_run(self._clock.wall_microseconds())
                timeout = microseconds(options.timeout_seconds)
                started = events.WorkflowStarted(
                    start.workflow_type, start.version, run_id, seed, input_data, None, timeout
                )
                started.trace = options.trace
                stream = write_start(journal, workflow_id, key, started, options.attributes_data)
                stream.reserved = True
            streams.append(stream)
        new: dict[int, list[str]] = {}
        for stream in streams:
            if stream.tail:
                new.setdefault(stream.shard, []).append(stream.workflow_id)
        for shard, workflow_ids in new.items():
            self._write(shard, Reserved(workflow_ids), None)
        identities = [RunIdentity.of(stream) for stream in streams]
        self._after_commit(reply, FIRST_SHARD, start, lambda: reply.succeed(identities))

    def queue(
        self, reply: Reply[Any], shard: int, request: Request, counts_for: str | None = None
    ) -> None:
        """Send a request that is answered by the owner, or with None once there is no owner."""
        if self.has_owner():
            self._send(_Call(reply, shard, request, 0, self._clock.monotonic()))
            return
        self._write(shard, request, None)
        self._count(counts_for)
        # An engine that has opened meanwhile may be past the inbox, and its callers must see this.
        self._after_commit(reply, shard, request, lambda: Ping().forward(self, reply, shard))

    def post(
        self, reply: Reply[Any], shard: int, request: Request, counts_for: str | None = None
    ) -> None:
        """Send a request now, and wait for its answer however long there is no owner."""
        if not self.has_owner():
            self._count(counts_for)
        self._send(_Call(reply, shard, request, math.inf, self._clock.monotonic()))

    def ask(
        self, reply: Reply[Any], shard: int, request: Request, *, patient: bool = False
    ) -> None:
        """Send a request once there is an owner. Unless `patient`, give up if none comes."""
        seconds = math.inf if patient else _PATIENCE_SECONDS
        call = _Call(reply, shard, request, seconds, self._clock.monotonic())
        if self.has_owner():
            self._send(call)
        else:
            self._unsent[reply] = call
            self._endpoint.stir()

    def watch(self, reply: Reply[Any], workflow_id: str) -> None:
        self._runs.add(reply, workflow_id)
        self._endpoint.stir()

    def withdraw(self, reply: Reply[Any], request: Request) -> None:
        """The caller has stopped waiting. What has been sent stays sent."""
        if isinstance(request, Result):
            self._runs.withdraw(reply, request.workflow_id)
        self._unsent.pop(reply, None)
        self._sent.pop(self._keys.pop(reply, b""), None)

    def follow(self) -> None:
        """Pass on what has been committed so far, so that a new subscription starts from now."""
        if self._feed is None:
            self._feed = FeedReader(self.store, self._endpoint.subscriptions)
            self._renewal_due = time.monotonic() + LEASE_SECONDS / 3
        self._feed.read()
        self._endpoint.stir()

    def ask_for_feed(self) -> None:
        for shard in self._owners.one_shard_each():
            self.submit(Reply(), Follow(), shard)

    def stop_following(self) -> None:
        if self._feed is not None:
            self._feed.read()
            self._feed = None

    def poll(self) -> bool:
        """Look for all that is waited for, and say whether any of it had come."""
        found = self._runs.poll()
        try:
            if self._sent or self._unsent:
                # In this order, an owner's last answers are not missed.
                has_owner = self.has_owner()
                found |= self._read_answers()
                self._mind_the_owner(has_owner)
            if self._feed is not None:
                found |= self._read_feed(self._feed)
        except StoreError as error:
            if may_pass(self.store, error):
                return found
            problem = f"the request's fate is unknown, because the store failed: {error}"
            self._fail_calls(lambda: StoreError(problem))
            if self._feed is not None:
                logger.error("Subscriptions have ended, because the store failed: %s", error)
                self._feed = None
                self._endpoint.subscriptions.end_all()
        return found

    def close(self) -> None:
        with contextlib.suppress(StoreError):
            self.stop_following()
        self._feed = None
        if next(self._numbers):
            with contextlib.suppress(StoreError):
                self._read_answers()
                for key, _ in rows.each_with_prefix(self.store, self._prefix):
                    self.journal.put(key, None)
        self._commit()
        # What follows a commit can be another request, whose caller must not be left waiting.
        while self._batch:
            self._commit()
        self._fail_calls(lambda: Closed("it was closed first; a request that was sent stays sent"))
        self._runs.close()

    def _repeated(self, workflow_id: str | None, workflow_type: str, data: bytes) -> Stream | None:
        stream = None if workflow_id is None else self.journal.find(workflow_id)
        if stream is not None:
            check_same(self.journal, stream, workflow_type, data)
        return stream

    def _send(self, call: _Call) -> None:
        key = self._prefix + next(self._numbers).to_bytes(8, "big")
        self._write(call.shard, call.request, key)

        def sent() -> None:
            self._sent[key], self._keys[call.reply] = call, key
            self._endpoint.stir()

        self._after_commit(call.reply, call.shard, call.request, sent)

    def _write(self, shard: int, request: Request, answer_key: bytes | None) -> None:
        message = Message(self._clock.wall_microseconds(), answer_key, request)
        self.journal.post(shard, messages.write_message(message))

    def _count(self, workflow_id: str | None) -> None:
        if workflow_id is not None:
            key = rows.QUEUED + workflow_id.encode()
            self.journal.put(key, b"%d" % (self.queued(workflow_id) + 1))
            self._counted.add(key)

    def _after_commit(
        self, reply: Reply[Any], shard: int, request: Request, then: Callable[[], object]
    ) -> None:
        self._batch.append((reply, shard, request, then))
        self._commit_soon()

    def _commit_soon(self) -> None:
        """After the jobs that wait now, so that callers who come together share the commit."""
        if not self._is_commit_due:
            self._is_commit_due = True
            self._endpoint.scheduler.post(self._commit)

    def _commit(self) -> None:
        journal, batch, counted = self.journal, self._batch, self._counted
        self._batch, self._counted = [], set()
        try:
            if journal.dirty:
                journal.batch.rows.update(dict.fromkeys(self._spent))
                journal.commit()
                self._spent = {}
        except Exception as error:
            journal.roll_back()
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
            for key in counted if counted and self.has_owner() else ():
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
            for key, answer in self.store.scan(start, stop, before + 2 * _SPENT_ANSWERS):
                self._spent[key] = len(answer)
                if key in self._sent:
                    self._take(key).reply.settle(*messages.read_answer(answer))
        if len(self._spent) >= _SPENT_ANSWERS or sum(self._spent.values()) >= _SPENT_BYTES:
            self.journal.put(next(iter(self._spent)), None)
        return len(self._sent) < before

    def _mind_the_owner(self, has_owner: bool) -> None:
        now = self._clock.monotonic()
        if has_owner:
            self._owner_seen = now
            unsent, self._unsent = self._unsent, {}
            for call in unsent.values():
                self._send(call)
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

    def _read_feed(self, feed: FeedReader) -> bool:
        if time.monotonic() >= self._renewal_due:
            if not self._endpoint.subscriptions.any_open():
                self._feed = None
            elif self.has_owner():
                self.ask_for_feed()
            self._renewal_due = time.monotonic() + LEASE_SECONDS / 3
        return feed.read()

    def _take(self, key: bytes) -> _Call:
        call = self._sent.pop(key)
        del self._keys[call.reply]
        return call

    def _fail_calls(self, error: Callable[[], BaseException]) -> None:
        calls = [*self._sent.values(), *self._unsent.values()]
        self._sent, self._unsent, self._keys = {}, {}, {}
        for call in calls:
            call.reply.fail(error())
