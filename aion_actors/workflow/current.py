"""What an activity can learn about the attempt that it is."""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, Protocol

from aion_actors.model.errors import AionError
from aion_actors.workflow.stream_writer import StreamWriter


class ActivityContext(Protocol):
    """What an activity can learn about its own attempt. `current_activity` returns it."""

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
        """Say that the attempt is alive. This does not wait, nor raise if the attempt is cancelled.

        Args:
            details: A value to keep for a later attempt, which finds it in `last_heartbeat`. It is
                kept outside history, shown by `Run.describe`, and deleted when the step ends.
                Details are written at most every 50 ms. A retry, and the next start after a stop,
                get the very latest. After a kill they may be a little older.
        """

    def stream(self, name: str) -> StreamWriter:
        """Return a `StreamWriter` on the workflow id's stream of that ``name``.

        A write does not wait for the disk, and is durable before the attempt's result is.
        """

    @property
    def client(self) -> Any:
        """The calls of `Engine`: blocking in a ``def`` activity, coroutines in an ``async def``."""

    @property
    def deps(self) -> Any:
        """What the engine's ``lifespan`` yielded; None if it has none."""


running: ContextVar[ActivityContext] = ContextVar("aion_activity")


def current_activity() -> ActivityContext:
    """Return the `ActivityContext` of the attempt that the calling code is part of.

    Raises:
        AionError: The caller is not in an attempt, as when an activity is called directly.
    """
    try:
        return running.get()
    except LookupError:
        raise AionError("current_activity() was called outside an activity's attempt") from None
