"""Handles on an entity."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from aion_actors.client.calls import send_query, send_update
from aion_actors.client.gateway import Deadline, Gateway
from aion_actors.client.stream_reader import HasStreams
from aion_actors.history.stream import read_stream
from aion_actors.model.calls import pack_unvalidated
from aion_actors.model.durations import Duration
from aion_actors.model.errors import InvalidValue, several_commits
from aion_actors.model.limits import check_name
from aion_actors.protocol.requests import Delete, Update
from aion_actors.runtime.blocking import blocking
from aion_actors.runtime.state import Owed
from aion_actors.workflow.definition import Definition
from aion_actors.workflow.entity import Entity, Key, address, id_and_key


class AsyncEntityHandle(HasStreams):
    """An `EntityHandle` for asyncio code, whose calls are coroutines."""

    id: str = ""

    def __init__(self, gateway: Gateway, cls: type[Entity] | str, key: Key) -> None:
        self._gateway = gateway
        if isinstance(cls, str):
            self._type = check_name(cls, "an entity's name")
            self.id, self._key_data = id_and_key(cls, key)
        else:
            definition, self.id, self._key_data = address(cls, key)
            self._type = definition.name
            gateway.catalog.learn(definition)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id!r}>"

    def __await__(self) -> Any:
        """So that `aio.entity` can be awaited like the other verbs."""
        yield from ()
        return self

    async def call(
        self, message: Any, key: str | None = None, timeout: Duration | None = None
    ) -> Any:
        """Send a message to `Entity.handle_call`, and return its answer or raise its `Failure`.

        The other errors are those of an `update`.

        Args:
            message: A value that fits the handler's annotation.
            key: A deduplication key. A call that repeats it gets the first call's outcome.
            timeout: How long to wait. A message that was recorded is handled all the same.
        """
        return await self._send("handle_call", message, key, timeout)

    async def cast(self, message: Any, key: str | None = None) -> None:
        """Send a message to `Entity.handle_cast`, and return once it is recorded.

        Args:
            message: A value that fits the handler's annotation.
            key: A deduplication key. A cast that repeats it is not handled again.

        Raises:
            InvalidValue: The message does not fit.
            TooManySignals: The entity has ``max_pending_signals`` messages that it has not taken.
            IdConflict: The key has served a call. But a message that was queued with no engine up,
                before the entity existed, has been acknowledged and is handled as if it had no key.
        """
        await self._send("handle_cast", message, key, None)

    async def query(
        self, name: str | Callable[..., Any], *args: Any, timeout: Duration | None = 10
    ) -> Any:
        """Ask the query ``name`` with ``args``, waiting up to ``timeout``, as `Run.query` does.

        Raises:
            WorkflowNotFound: The entity has had no message yet.
        """
        return await send_query(self._gateway, self.id, name, args, Deadline.after(timeout))

    async def delete(self) -> None:
        """Remove the entity, with its state, its keys and its waiting messages.

        Callers that are waiting get `NotRunning`. Another message would create it anew.
        """
        with several_commits("the entity may have been ended and not yet removed"):
            await self._gateway.ask(Delete(self.id, terminate=True))

    async def _aion_call(self, message: object, timeout_seconds: float | None) -> Any:
        twin = copy.copy(self)
        twin._gateway = self._gateway.awaiting
        return await twin.call(message, timeout=timeout_seconds)

    def _aion_cast(self, message: object, reply: Owed) -> None:
        """The owner checks the message, so that it is on its way without waiting for a read."""
        data = pack_unvalidated((message,), self._gateway.catalog.registry.limits)
        entity = (self._type, self._key_data, 0)
        self._gateway.send(Update(self.id, "handle_cast", data, None, False, entity, False), reply)

    async def _send(
        self, handler: str, message: Any, key: str | None, timeout: Duration | None
    ) -> Any:
        entity, deadline = (self._type, self._key_data), Deadline.after(timeout)
        return await send_update(
            self._gateway, self.id, self._definition, handler, (message,), key, deadline, entity
        )

    def _definition(self) -> Definition | None:
        """Read which code the entity has, or would be created with, if this process has it."""
        catalog, name = self._gateway.catalog, self._type
        stream = read_stream(self._gateway.store, self.id)
        definition = None if stream is None else catalog.registry.find(name, stream.version)
        if definition is None and (catalog.is_engine or name in catalog.registry.names):
            definition = catalog.routed(name)
        if definition is not None and not definition.is_entity:
            raise InvalidValue(f"{name} is not an entity; start it, with start()")
        return definition


class EntityHandle(HasStreams):
    """An `Entity`, as `Engine.entity` returns it. Each call blocks until its effect is durable.

    The entity need not exist, since its first message creates it. Until then, reading one of its
    streams raises `WorkflowNotFound`. A `Process` can pass this handle to its ``call`` and
    ``cast``.

    Attributes:
        id: The entity's workflow id, such as ``"Account/7"``. So the keys ``7`` and ``"7"`` name
            the same entity. Give it to `Engine.get` to describe, pause or retry the entity's run.
    """

    id: str = ""

    def __init__(self, verbs: AsyncEntityHandle) -> None:
        self.id, self._gateway = verbs.id, verbs._gateway
        self._verbs = verbs

    async def _aion_call(self, message: object, timeout_seconds: float | None) -> Any:
        return await self._verbs._aion_call(message, timeout_seconds)

    def _aion_cast(self, message: object, reply: Owed) -> None:
        self._verbs._aion_cast(message, reply)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id!r}>"

    call = blocking(AsyncEntityHandle.call)
    cast = blocking(AsyncEntityHandle.cast)
    query = blocking(AsyncEntityHandle.query)
    delete = blocking(AsyncEntityHandle.delete)
