"""Calling an activity directly, as if it were an attempt."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Mapping
from contextvars import Token
from types import MappingProxyType
from typing import Any, Self

import attrs

from aion_actors.model.choices import whole_number
from aion_actors.model.codec import decode, encode
from aion_actors.model.headers import check_headers
from aion_actors.model.limits import DEFAULT_LIMITS, check_name
from aion_actors.workflow import current
from aion_actors.workflow.stream_writer import StreamWriter


@attrs.define(eq=False)
class FakeActivityContext:
    """What `current_activity` gives inside `activity_context`.

    It has that function's arguments as attributes, and any of them may be set: ``workflow_id``,
    ``attempt``, ``idempotency_key``, ``cancelled``, ``last_heartbeat``, ``client``, ``deps``,
    ``on_heartbeat``, ``name`` and ``headers``.
    """

    workflow_id: str
    attempt: int
    idempotency_key: str
    cancelled: bool
    last_heartbeat: Any
    client: Any
    deps: Any
    on_heartbeat: Callable[[Any], object] | None
    name: str
    headers: Mapping[str, str]
    heartbeats: list[Any] = attrs.field(factory=list, init=False)
    """The details of each heartbeat, as plain data, with None for one that gave none."""
    streams: dict[str, list[Any]] = attrs.field(factory=dict, init=False)
    """What has been written to each stream, as plain data."""
    _tokens: list[Token[current.ActivityContext]] = attrs.field(
        factory=list, init=False, repr=False
    )

    def heartbeat(self, details: Any = None) -> None:
        """Add ``details`` to `heartbeats`. Like an engine, this refuses what cannot be stored."""
        stored = decode(encode(details))
        self.heartbeats.append(stored)
        if details is not None and not self.cancelled:
            self.last_heartbeat = stored
        if self.on_heartbeat is not None:
            self.on_heartbeat(stored)

    def stream(self, name: str) -> StreamWriter:
        """Return a writer that adds to `streams`, under ``name``."""
        return StreamWriter(name, DEFAULT_LIMITS, self._write)

    def _write(self, name: str, data: bytes) -> None:
        self.streams.setdefault(name, []).append(decode(data))

    def __enter__(self) -> Self:
        self._tokens.append(current.running.set(self))
        return self

    def __exit__(self, *exception: object) -> None:
        current.running.reset(self._tokens.pop())

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        self.__exit__()


def activity_context(
    *,
    workflow_id: str = "test",
    attempt: int = 1,
    idempotency_key: str | None = None,
    cancelled: bool = False,
    last_heartbeat: Any = None,
    client: Any = None,
    deps: Any = None,
    on_heartbeat: Callable[[Any], object] | None = None,
    name: str = "test",
    headers: Mapping[str, str] | None = None,
) -> FakeActivityContext:
    """Make `current_activity` work in a ``with`` or ``async with`` block, for a direct call.

    Args:
        workflow_id, attempt, cancelled, last_heartbeat, client, deps, name, headers: What the
            `ActivityContext` is to have in the attributes of those names.
        idempotency_key: The same. By default it is random.
        on_heartbeat: A function to call with each heartbeat's details. It may set ``cancelled``.
    """
    return FakeActivityContext(
        check_name(workflow_id, "workflow id"),
        whole_number(attempt, "attempt"),
        str(uuid.uuid4()) if idempotency_key is None else idempotency_key,
        cancelled,
        decode(encode(last_heartbeat)),
        client,
        deps,
        on_heartbeat,
        check_name(name, "an activity's name"),
        MappingProxyType({} if headers is None else check_headers(headers)),
    )
