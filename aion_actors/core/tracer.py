"""What the core tells tracing. Only live changes are told, so a replay makes no span."""

from __future__ import annotations

from typing import Protocol

from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.events import Event, Trace
from aion_actors.protocol.attempts import Span


class Tracer(Protocol):
    def starting(self, workflow_id: str, started: events.WorkflowStarted, /) -> None:
        """Complete the `trace` of an id's first run, before that event is recorded."""

    def continuing(self, stream: Stream, started: events.WorkflowStarted, /) -> None:
        """Likewise for the run that follows a continue-as-new."""

    def retrying(self, stream: Stream, run_id: str, /) -> Trace | None:
        """Return the `trace` of a retry."""

    def ended(self, stream: Stream, ending: Event, /) -> None: ...

    def attempt(self, stream: Stream, ordinal: int, number: int, /) -> Span | None: ...

    def forget(self) -> None:
        """What it has read may have been in a batch that was lost."""
