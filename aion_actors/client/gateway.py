"""How a caller's thread or task reaches its endpoint and the store.

Each verb is written once, as a coroutine over a `Gateway`. With the blocking gateway that
coroutine never suspends, so `finish` can run it like a function.
"""

from __future__ import annotations

import abc
import asyncio
import functools
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from aion_actors.client.catalog import Catalog
from aion_actors.client.readers import Readers
from aion_actors.model.durations import Duration
from aion_actors.model.errors import CommitInDoubt, Deadlock, StoreDamaged, StoreError
from aion_actors.model.limits import Limits
from aion_actors.protocol.endpoint import Endpoint, unheard_owners
from aion_actors.protocol.requests import AwaitUpdate, Moved, Request, Start
from aion_actors.runtime.coroutines import give_way
from aion_actors.runtime.dirty import Done, Work
from aion_actors.runtime.process import Process, optional_seconds
from aion_actors.runtime.replies import (
    CallbackReply,
    ForeignReply,
    LoopReply,
    ProcessReply,
    Reply,
    ThreadReply,
)
from aion_actors.runtime.scheduler import running_scheduler
from aion_actors.runtime.state import Owed
from aion_actors.stores.contract import Store
from aion_actors.workflow.definition import Definition
from aion_actors.workflow.interception import Interceptors

T = TypeVar("T")

_INSTEAD = "ctx.client in a process; in a workflow, its own ctx or an activity"

# A start reads its id's run in two steps, and another node may delete that in between.
_MOST_REREADS = 5
# Even a call with a shorter timeout, such as 0, may read the store for this long in all.
_LEAST_READING_SECONDS = 1.0
# A call whose time is up has this long for a last look at the store, and to find out why.
_LAST_LOOK_SECONDS = 0.25


class Deadline:
    """What is left of a call's timeout. All its waits and reads share one, or they would add up."""

    def __init__(self, seconds: float | None) -> None:
        self.seconds = seconds
        self._began = time.monotonic()

    @classmethod
    def after(cls, timeout: Duration | None) -> Deadline:
        return _NO_DEADLINE if timeout is None else cls(optional_seconds(timeout))

    @property
    def left(self) -> float | None:
        if self.seconds is None:
            return None
        return max(self._began + self.seconds - time.monotonic(), 0)

    @property
    def left_to_read(self) -> float | None:
        if self.seconds is None:
            return None
        seconds = max(self.seconds + _LAST_LOOK_SECONDS, _LEAST_READING_SECONDS)
        return max(self._began + seconds - time.monotonic(), 0)


_NO_DEADLINE = Deadline(None)


class Gateway(abc.ABC):
    """`interceptors` give headers to each run that is started through it."""

    awaiting: Gateway
    """The gateway to the same endpoint that a process can use."""

    def __init__(self, endpoint: Endpoint, catalog: Catalog, readers: Readers) -> None:
        self.bind(endpoint, catalog, readers)
        self._preparing: list[None] = []
        self.interceptors = Interceptors()

    def bind(self, endpoint: Endpoint, catalog: Catalog, readers: Readers) -> None:
        self.endpoint, self.catalog, self._readers = endpoint, catalog, readers
        self._scheduler = endpoint.scheduler

    @property
    def store(self) -> Store:
        """For the work that is given to `read` or `offload`. It sees committed data only."""
        self.check_open()
        return self.endpoint.store

    def check_open(self) -> None:
        if self.endpoint.closed or self._scheduler.closed:
            raise self.endpoint.closed_error()

    async def limits(self, deadline: Deadline | None = None) -> Limits:
        """`prepare`, for a request that needs nothing else."""
        if self.catalog.is_engine and not self._preparing:
            self.check_open()
            return self.catalog.registry.limits
        return (await self.prepare(lambda: None, deadline))[0]

    async def prepare(
        self, work: Callable[[], T], deadline: Deadline | None = None
    ) -> tuple[Limits, T]:
        """Read the limits, and whatever else it takes to make a request.

        A verb does this once, and one thread does it for all. So tasks that are started together
        send their requests in the order in which they were started.
        """
        self._preparing.append(None)
        try:
            read_limits = self.endpoint.read_limits
            return await self.read(lambda: (read_limits(), work()), deadline, in_order=True)
        finally:
            self._preparing.pop()

    async def startable(self, workflow: object) -> tuple[Limits, Definition]:
        catalog = self.catalog
        if catalog.knows_routes or not catalog.is_engine:
            return await self.limits(), catalog.startable(workflow)
        return await self.prepare(lambda: catalog.startable(workflow))

    async def has_engine(self, deadline: Deadline | None = None) -> bool:
        """Return whether any process runs the store's workflows now."""
        self.check_open()
        return self.endpoint.is_node or await self.read(self.endpoint.has_engine, deadline)

    async def timed_out(
        self, problem: str, deadline: Deadline, cause: TimeoutError | None = None
    ) -> TimeoutError:
        """Return the error for a wait that is over, with what else is known of why."""
        try:
            hint = "" if await self.has_engine(deadline) else "; no engine is running"
        except (StoreError, TimeoutError) as error:
            hint = f"; {error}"
        return TimeoutError(problem + hint)

    async def ask(
        self, request: Request, timeout: Deadline | float | None = None, shard: int | None = None
    ) -> Any:
        """Make a request of its run's owner, or of that of `shard`. The answer is durable."""
        endpoint, rereads = self.endpoint, 0
        deadline = (
            timeout if timeout is None or isinstance(timeout, Deadline) else Deadline(timeout)
        )
        while True:
            self.check_open()
            reply = self._new_reply()
            self._scheduler.request(endpoint.submit, reply, request, shard)
            try:
                await self._wait(reply, None if deadline is None else deadline.left)
            finally:
                if not reply.done:
                    self._scheduler.post(endpoint.withdraw, reply, request)
            if deadline is not None and not reply.done:
                raise await self.timed_out(
                    f"no answer came within {deadline.seconds:g} s", deadline
                )
            error = reply.error
            if error is None:
                return reply.value
            if type(error) is Moved:
                request = error.rest or request
            elif type(error) is StoreDamaged and type(request) is Start and rereads < _MOST_REREADS:
                rereads += 1
            elif type(request) is AwaitUpdate and isinstance(error, StoreError):
                # The error speaks of our asking again, and may say that nothing was recorded.
                kind = StoreDamaged if isinstance(error, StoreDamaged) else CommitInDoubt
                raise kind(
                    "the update is recorded, but the store failed in the wait for its "
                    f"outcome: {error.__cause__ or error}"
                ) from error
            else:
                return reply.outcome()

    def send(self, request: Request, reply: Owed) -> None:
        """`ask`, for a caller that cannot wait. A later close comes after the request."""

        def answered() -> None:
            if type(sent.error) is Moved:
                self.send(request, reply)
            elif sent.error is not None:
                reply.fail(sent.error)
            else:
                reply.succeed(sent.value)

        sent = CallbackReply(answered)
        self._scheduler.request(self.endpoint.submit, sent, request)

    async def ask_together(self, asked: Sequence[Request]) -> list[Reply[Any]]:
        """Make one or more requests at once, so that they share commits. Each has its own fate."""

        def send_all(all_answered: Reply[list[Reply[Any]]]) -> None:
            def answered() -> None:
                if next(answers) == len(asked):
                    all_answered.succeed(replies)

            answers = itertools.count(1)
            replies: list[Reply[Any]] = [CallbackReply(answered) for _ in asked]
            for request, reply in zip(asked, replies, strict=True):
                self.send(request, reply)

        self.check_open()
        replies: list[Reply[Any]] = await self.call(send_all)
        return replies

    async def ask_all(self, request: Request) -> None:
        """Make a request of every owner. A node that takes shards later reads the store then."""
        await self.ask(request)
        store, asked = self.store, set[tuple[int, int]]()
        while store.is_cluster:
            members = await self.read(store.members)
            if not (unheard := unheard_owners((each.epochs for each in members), asked)):
                return
            for shard, _ in unheard:
                await self.ask(request, shard=shard)
            asked.update(unheard)

    async def call(
        self, function: Callable[..., object], *args: object, timeout_seconds: float | None = None
    ) -> Any:
        """Call `function` on the scheduler's thread with a reply, and wait for that reply."""
        reply = self._new_reply()
        self._scheduler.request(function, reply, *args)
        await self._wait(reply, timeout_seconds)
        if not reply.done:
            raise TimeoutError(f"no answer came within {timeout_seconds:g} s")
        return reply.outcome()

    async def read(
        self, work: Callable[[], T], deadline: Deadline | None = None, *, in_order: bool = False
    ) -> T:
        """Read the store briefly, without holding up a loop or the scheduler."""
        if self.store.is_in_memory:
            return work()
        return await self._read(work, None if deadline is None else deadline.left_to_read, in_order)

    @abc.abstractmethod
    async def offload(self, work: Callable[[], T]) -> T:
        """Do something long, likewise."""

    @abc.abstractmethod
    async def pause(self) -> None:
        """Called between the pages of a long job."""

    @abc.abstractmethod
    async def _read(
        self, work: Callable[[], T], timeout_seconds: float | None, in_order: bool
    ) -> T: ...

    @abc.abstractmethod
    def _new_reply(self) -> Reply[Any]: ...

    @abc.abstractmethod
    async def _wait(self, reply: Any, timeout_seconds: float | None) -> None: ...


class BlockingGateway(Gateway):
    async def offload(self, work: Callable[[], T]) -> T:
        self._scheduler.refuse_to_block(_INSTEAD)
        return work()

    async def pause(self) -> None:
        pass

    async def _read(
        self, work: Callable[[], T], timeout_seconds: float | None, in_order: bool
    ) -> T:
        if timeout_seconds is None:
            return work()
        reply: ThreadReply[T] = ThreadReply()
        reading = self._readers.run(work, reply.settle, in_order)
        reply.wait(timeout_seconds)
        return _outcome_of(reply, reading)

    def _new_reply(self) -> Reply[Any]:
        self._scheduler.refuse_to_block(_INSTEAD)
        return ThreadReply()

    async def _wait(self, reply: ThreadReply[Any], timeout_seconds: float | None) -> None:
        reply.wait(timeout_seconds)


class AwaitingGateway(Gateway):
    """For an asyncio task on any loop, or a process of any runtime."""

    async def offload(self, work: Callable[[], T]) -> T:
        if running_scheduler() is None:
            return await asyncio.to_thread(work)
        pool = self._scheduler.offload_pool
        value: T = await self.call(lambda reply: pool.run(work, reply.settle))
        return value

    async def pause(self) -> None:
        await (give_way() if running_scheduler() else asyncio.sleep(0))

    async def _read(
        self, work: Callable[[], T], timeout_seconds: float | None, in_order: bool
    ) -> T:
        reply: Reply[T]
        if running_scheduler() is not None:
            reply = self._new_reply()
            done: Done = functools.partial(self._scheduler.post, reply.settle)
        else:
            reply = LoopReply(self._readers, asyncio.get_running_loop())
            done = reply.settle
        reading = self._readers.run(work, done, in_order)
        await AwaitingGateway._wait(self, reply, timeout_seconds)
        return _outcome_of(reply, reading)

    def _new_reply(self) -> Reply[Any]:
        scheduler = running_scheduler()
        if scheduler is None or (state := scheduler.current) is None:
            return LoopReply(self._scheduler, asyncio.get_running_loop())
        if state.label.startswith("workflow "):
            raise Deadlock(f"a workflow cannot call the engine; use {_INSTEAD}")
        return ProcessReply(state) if scheduler is self._scheduler else ForeignReply(state)

    async def _wait(self, reply: Any, timeout_seconds: float | None) -> None:
        if type(reply) is not LoopReply:
            await Process(reply._state)._park_until(reply, "client", timeout_seconds)
        elif timeout_seconds is None:
            await reply.settled
        else:
            deadline = reply.settled.get_loop().call_later(timeout_seconds, reply.release)
            try:
                await reply.settled
            finally:
                deadline.cancel()


def _outcome_of(reply: Reply[T], reading: Work) -> T:
    if not reply.done:
        reading.withdraw()
        raise TimeoutError("the store gave no answer in time")
    return reply.outcome()
