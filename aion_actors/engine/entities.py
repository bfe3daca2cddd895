"""Handles on an entity."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from aion_actors.engine.gateway import Gateway
from aion_actors.engine.run import find_run, send_update
from aion_actors.history.stream import read_stream
from aion_actors.model.durations import Duration
from aion_actors.runtime.blocking import blocking
from aion_actors.workflow.entity import Entity, Key, address


class AsyncEntityHandle:
    """An entity, for asyncio code. It need not exist: its first message creates it."""

    def __init__(self, gateway: Gateway, cls: type[Entity], key: Key) -> None:
        definition, self.id, key_data = address(cls, key)
        self._gateway = gateway
        self._entity = (definition.name, key_data)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id!r}>"

    def __await__(self) -> Any:
        """So that `aio.entity` can be awaited like the other verbs."""
        yield from ()
        return self

    async def call(
        self, message: Any, key: str | None = None, timeout: Duration | None = None
    ) -> Any:
        """The answer of `handle_call`, or its `Failure`. A repeated `key` gets the same again."""
        return await self._send("handle_call", message, key, timeout)

    async def cast(self, message: Any, key: str | None = None) -> None:
        """Record a message for `handle_cast`. One with a repeated `key` is not handled again."""
        await self._send("handle_cast", message, key, None)

    async def query(
        self, name: str | Callable[..., Any], *args: Any, timeout: Duration | None = 10
    ) -> Any:
        """As on a run. Raises `WorkflowNotFound` before the entity's first message."""
        return await find_run(self._gateway, self.id).query(name, *args, timeout=timeout)

    async def delete(self) -> None:
        """Remove it, with its state and its keys. Another message would create it anew."""
        retention = self._gateway.node.retention
        await self._gateway.do(lambda: retention.delete(self.id, terminate=True))

    async def _send(
        self, handler: str, message: Any, key: str | None, timeout: Duration | None
    ) -> Any:
        registry, name = self._gateway.node.registry, self._entity[0]
        stream = read_stream(self._gateway.store, self.id)
        definition = (stream and registry.find(name, stream.version)) or registry.routed(name)
        return await send_update(
            self._gateway, self.id, definition, handler, (message,), key, timeout, self._entity
        )


class EntityHandle:
    """An entity. Each call blocks until what it does is durable."""

    def __init__(self, verbs: AsyncEntityHandle) -> None:
        self.id = verbs.id
        self._verbs = verbs

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id!r}>"

    call = blocking(AsyncEntityHandle.call)
    cast = blocking(AsyncEntityHandle.cast)
    query = blocking(AsyncEntityHandle.query)
    delete = blocking(AsyncEntityHandle.delete)
