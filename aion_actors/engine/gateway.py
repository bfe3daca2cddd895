"""How a caller's thread or task reaches the node.

Each verb is written once, as a coroutine over a `Gateway`. With the blocking gateway that
coroutine never suspends, so `finish` can run it like a function.
"""

from __future__ import annotations

import abc
import asyncio
import functools
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, TypeVar

from aion_actors.engine.node import Node, Request
from aion_actors.model.errors import Closed
from aion_actors.runtime.replies import LoopReply, Reply, ThreadReply
from aion_actors.stores.contract import Store

P = ParamSpec("P")
T = TypeVar("T")

_FROM_A_WORKFLOW = "the workflow's ctx, or call the engine from an activity"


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
        node.scheduler.refuse_to_block(_FROM_A_WORKFLOW)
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
        return ThreadReply()

    async def _wait(self, reply: ThreadReply[Any], timeout_seconds: float | None) -> None:
        reply.wait(timeout_seconds)


class LoopGateway(Gateway):
    async def pause(self) -> None:
        await asyncio.sleep(0)

    def _new_reply(self) -> Reply[Any]:
        return LoopReply(self.node.scheduler, asyncio.get_running_loop())

    async def _wait(self, reply: LoopReply[Any], timeout_seconds: float | None) -> None:
        if timeout_seconds is None:
            await reply.settled
            return
        deadline = reply.settled.get_loop().call_later(timeout_seconds, reply.release)
        try:
            await reply.settled
        finally:
            deadline.cancel()


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a verb that has the blocking gateway."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        value: T = stop.value
        return value
    raise RuntimeError("a blocking call tried to suspend")


def blocking(
    verb: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    """The blocking form of a verb, for a class that keeps the verbs' owner in `_verbs`."""

    @functools.wraps(verb)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return finish(verb(self._verbs, *args, **kwargs))

    return call
