"""What an activity can learn about the attempt that it is."""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, Protocol

from aion_actors.model.errors import AionError
from aion_actors.workflow.stream_writer import StreamWriter


class ActivityContext(Protocol):
    """What `current_activity()` returns."""

    @property
    def workflow_id(self) -> str:
        """The id of the workflow that runs the activity."""

    @property
    def name(self) -> str:
        """The activity's name."""

    @property
    def headers(self) -> Mapping[str, str]:
        """The run's headers, read-only. With tracing on, ``traceparent`` is this attempt's span."""

    @property
    def attempt(self) -> int:
        """Which attempt this is, from 1. One cut off by a stop or a kill is not counted."""

    @property
    def idempotency_key(self) -> str:
        """A UUID that all attempts of this step share, and no other step has."""

    @property
    def cancelled(self) -> bool:
        """Whether the result is no longer wanted. Long work should check it, and stop."""

    @property
    def last_heartbeat(self) -> Any:
        """The latest details that this or an earlier attempt gave, as plain data; else None."""

    def heartbeat(self, details: Any = None) -> None:
        """Say that the attempt is alive. Details, if given, are kept for a later attempt."""

    def stream(self, name: str) -> StreamWriter:
        """The writing end of one of the workflow id's streams.

        A write does not wait for the disk, and is durable before the attempt's result is.
        """

    @property
    def client(self) -> Any:
        """The engine's verbs: blocking in a `def` activity, coroutines in an `async def`."""

    @property
    def deps(self) -> Any:
        """What the engine's `lifespan` yielded; None if it has none."""


running: ContextVar[ActivityContext] = ContextVar("aion_activity")


def current_activity() -> ActivityContext:
    """The attempt that the calling code is part of."""
    try:
        return running.get()
    except LookupError:
        raise AionError("current_activity() was called outside an activity's attempt") from None
