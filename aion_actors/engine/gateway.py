"""How a caller's thread or task reaches the node.

Each verb is written once, as a coroutine over a `Gateway`. With the blocking gateway that
coroutine never suspends, so `finish` can run it like a function.
"""

from __future__ import annotations

import abc
import asyncio
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from aion_actors.engine.node import Node, Request
from aion_actors.engine.tree import TypeSupervisor
from aion_actors.model.errors import Closed, Deadlock
from aion_actors.runtime.coroutines import give_way
from aion_actors.runtime.process import Process
from aion_actors.runtime.replies import LoopReply, ProcessReply, Reply, ThreadReply
from aion_actors.stores.contract import Store

P = ParamSpec("P")
T = TypeVar("T")

_INSTEAD = "ctx.client in a process; in a workflow, its own ctx or an activity"


class Gateway(abc.ABC):
    def __init__(self, node: Node) -> None:
        self.node = node

    @property
    def store(self) -> Store:
        """For reads, which see committed data only and need not trouble the scheduler."""
        if self.node.closed:
            raise Closed("the engine is closed")
        return self.node.journal.store

    async def ask(
        self,
        request: Request,
        *args: object,
        timeout_seconds: float | None = None,
        withdraw: Request | None = None,
    ) -> Any:
        """Make a request and return its answer. `withdraw` is called if we stop waiting."""
        node = self.node
        reply = self._new_reply()
        node.scheduler.request(node.handle, reply, request, *args)
        try:
            await self._wait(reply, timeout_seconds)
        finally:
            if withdraw is not None and not reply.done:
                node.scheduler.post(withdraw, reply, *args)
        if not reply.done:
            raise TimeoutError(f"no answer came within {timeout_seconds:g} s")
        return reply.outcome()

    async def do(self, change: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `change` on the scheduler's thread, and return its value once that is durable."""
        value: T = await self.ask(self.node.perform, functools.partial(change, *args, **kwargs))
        return value

    async def do_in_order(
        self, change: Callable[P, None], *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """`do`, for an arrival: it is recorded after any deadline that has passed."""
        node = self.node
        await self.ask(
            node.timers.in_order, node.perform, functools.partial(change, *args, **kwargs)
        )

    @abc.abstractmethod
    async def pause(self) -> None:
        """Called between the pages of a long job."""

    @abc.abstractmethod
    def _new_reply(self) -> Reply[Any]: ...

    @abc.abstractmethod
    async def _wait(self, reply: Any, timeout_seconds: float | None) -> None: ...


class BlockingGateway(Gateway):
    async def pause(self) -> None:
        pass

    def _new_reply(self) -> Reply[Any]:
        self.node.scheduler.refuse_to_block(_INSTEAD)
        return ThreadReply()

    async def _wait(self, reply: ThreadReply[Any], timeout_seconds: float | None) -> None:
        reply.wait(timeout_seconds)


class AwaitingGateway(Gateway):
    """For an asyncio task on any loop, or one of the engine's own processes."""

    async def pause(self) -> None:
        await (give_way() if self.node.scheduler.on_own_thread() else asyncio.sleep(0))

    def _new_reply(self) -> Reply[Any]:
        scheduler = self.node.scheduler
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
