"""How a caller's thread or task reaches its endpoint.

Each verb is written once, as a coroutine over a `Gateway`. With the blocking gateway that
coroutine never suspends, so `finish` can run it like a function.
"""

from __future__ import annotations

import abc
import asyncio
import time
from collections.abc import Callable
from typing import Any, TypeVar

from aion_actors.engine.endpoint import Endpoint
from aion_actors.engine.moved import Moved
from aion_actors.engine.requests import AwaitUpdate, Request, Start
from aion_actors.engine.sharing.owners import Owners
from aion_actors.engine.tree import TypeSupervisor
from aion_actors.model.errors import Deadlock, IdTaken, ShardLost, StoreDamaged, StoreError
from aion_actors.model.limits import Limits
from aion_actors.runtime.coroutines import give_way
from aion_actors.runtime.process import Process
from aion_actors.runtime.replies import LoopReply, ProcessReply, Reply, ThreadReply
from aion_actors.stores.cluster import ClusterStore
from aion_actors.stores.contract import Store

T = TypeVar("T")

_INSTEAD = "ctx.client in a process; in a workflow, its own ctx or an activity"

# Another process's start or takeover cost the batch that the request was in, or its shard has left.
_ASK_AGAIN = (IdTaken, ShardLost, Moved)
# A start reads its id's run in two steps, and another node may delete that in between.
_MOST_REREADS = 5


class Gateway(abc.ABC):
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._scheduler = endpoint.scheduler

    @property
    def store(self) -> Store:
        """For reads, which see committed data only and need not trouble the scheduler."""
        self.check_open()
        return self.endpoint.store

    @property
    def limits(self) -> Limits:
        self.check_open()
        return self.endpoint.limits()

    def check_open(self) -> None:
        if self.endpoint.closed or self._scheduler.closed:
            raise self.endpoint.closed_error()

    def has_engine(self) -> bool:
        """Whether any process runs the store's workflows now."""
        return self.endpoint.node is not None or Owners(self.store).exist()

    def timed_out(self, problem: str) -> TimeoutError:
        try:
            hint = "" if self.has_engine() else "; no engine is running"
        except StoreError as error:
            hint = f"; {error}"
        return TimeoutError(problem + hint)

    async def ask(
        self, request: Request, timeout_seconds: float | None = None, shard: int | None = None
    ) -> Any:
        """Make a request of its run's owner, or of that of `shard`. The answer is durable."""
        endpoint, left, rereads = self.endpoint, timeout_seconds, 0
        began = 0.0 if timeout_seconds is None else time.monotonic()
        while True:
            self.check_open()
            reply = self._new_reply()
            self._scheduler.request(endpoint.submit, reply, request, shard)
            try:
                await self._wait(reply, left)
            finally:
                if not reply.done:
                    self._scheduler.post(endpoint.withdraw, reply, request)
            if not reply.done:
                raise self.timed_out(f"no answer came within {timeout_seconds:g} s")
            error = reply.error
            if error is None:
                return reply.outcome()
            if type(error) is StoreDamaged and type(request) is Start and rereads < _MOST_REREADS:
                rereads += 1
            elif type(error) not in _ASK_AGAIN:
                if type(request) is AwaitUpdate and isinstance(error, StoreError):
                    # The error speaks of our asking again, and may say that nothing was recorded.
                    kind = StoreDamaged if isinstance(error, StoreDamaged) else StoreError
                    raise kind(
                        "the update is recorded, but the store failed in the wait for its "
                        f"outcome: {error.__cause__ or error}"
                    ) from error
                return reply.outcome()
            if isinstance(error, Moved) and error.rest is not None:
                request = error.rest
            if timeout_seconds is not None:
                left = max(began + timeout_seconds - time.monotonic(), 0)

    async def ask_all(self, request: Request) -> None:
        """Make a request of every owner. A node that takes shards later reads the store then."""
        await self.ask(request)
        store, asked = self.store, set[tuple[int, int]]()
        # An answer was a member's only if that still has the shard afterwards, at the same epoch.
        while isinstance(store, ClusterStore) and (
            unheard := [
                min(member.epochs.items())
                for member in await self.offload(store.members)
                if member.epochs and asked.isdisjoint(member.epochs.items())
            ]
        ):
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

    @abc.abstractmethod
    async def offload(self, work: Callable[[], T]) -> T:
        """Do something long without holding up a loop or the scheduler."""

    @abc.abstractmethod
    async def pause(self) -> None:
        """Called between the pages of a long job."""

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

    def _new_reply(self) -> Reply[Any]:
        self._scheduler.refuse_to_block(_INSTEAD)
        return ThreadReply()

    async def _wait(self, reply: ThreadReply[Any], timeout_seconds: float | None) -> None:
        reply.wait(timeout_seconds)


class AwaitingGateway(Gateway):
    """For an asyncio task on any loop, or one of the engine's own processes."""

    async def offload(self, work: Callable[[], T]) -> T:
        if not self._scheduler.on_own_thread():
            return await asyncio.to_thread(work)
        pool = self._scheduler.offload_pool
        value: T = await self.call(lambda reply: pool.run(work, reply.settle))
        return value

    async def pause(self) -> None:
        await (give_way() if self._scheduler.on_own_thread() else asyncio.sleep(0))

    def _new_reply(self) -> Reply[Any]:
        scheduler = self._scheduler
        if not scheduler.on_own_thread() or (state := scheduler.current) is None:
            return LoopReply(scheduler, asyncio.get_running_loop())
        parent = state.ties and state.ties.parent
        if parent and parent.ties and isinstance(parent.ties.server, TypeSupervisor):
            raise Deadlock(f"a workflow cannot call the engine; use {_INSTEAD}")
        return ProcessReply(state)

    async def _wait(self, reply: Any, timeout_seconds: float | None) -> None:
        if type(reply) is ProcessReply:
            await Process(reply._state)._park_until(reply, "client", timeout_seconds)
        elif timeout_seconds is None:
            await reply.settled
        else:
            deadline = reply.settled.get_loop().call_later(timeout_seconds, reply.release)
            try:
                await reply.settled
            finally:
                deadline.cancel()
