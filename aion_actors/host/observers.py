"""Telling interceptors and tracing of runs. Only live changes come here, so a replay tells none."""

from __future__ import annotations

import contextlib
import functools
import time
from typing import TYPE_CHECKING

from aion_actors.config.config import Config
from aion_actors.core.batch import BatchJournal
from aion_actors.history.starting import start_of
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.errors import StoreDamaged
from aion_actors.model.times import to_datetime
from aion_actors.runtime.outlet import Outlet
from aion_actors.runtime.scheduler import Scheduler
from aion_actors.workflow.interceptor import RunEnd

if TYPE_CHECKING:
    from aion_actors.tracing.hooks import Tracing

_CLOSING_SECONDS = 5


class Observers:
    """For the scheduler's thread, apart from `join`. Each listener has a thread of its own."""

    def __init__(self, scheduler: Scheduler, journal: BatchJournal, config: Config) -> None:
        self._journal = journal
        self._listeners = [
            (hook.call, Outlet(scheduler, "aion-interceptor", hook.faults))
            for hook in config.interceptors.end_hooks
        ]
        self.tracing: Tracing | None = None
        if (provider := config.settings.tracing) is not False:
            from aion_actors.tracing import hooks

            self.tracing = hooks.Tracing(scheduler, journal, None if provider is True else provider)
            self._listeners.append((self.tracing.run_ended, self.tracing.outlet))
        if self._listeners:
            journal.on_boundary = self._note

    def tell(self, ends: list[RunEnd]) -> None:
        """Their batch is durable."""
        for listener, outlet in self._listeners:
            for end in ends:
                outlet.send(functools.partial(listener, end), end._size)

    def are_working(self, patience_seconds: float) -> bool:
        return any(outlet.is_working(patience_seconds) for _, outlet in self._listeners)

    def close(self) -> None:
        if self.tracing is not None:
            self.tracing.outlet.send(functools.partial(self.tracing.flush, _CLOSING_SECONDS))
        for _, outlet in self._listeners:
            outlet.close()

    def join(self) -> None:
        """After `close`, wait for the listeners to hear what is left."""
        deadline = time.monotonic() + _CLOSING_SECONDS
        for _, outlet in self._listeners:
            outlet.join(max(deadline - time.monotonic(), 0))

    def _note(
        self, stream: Stream, ending: events.Event | None, first: events.FirstEvent | None
    ) -> None:
        if ending is not None:
            status = stream.status.value if first is None else "continued_as_new"
            self._note_end(stream, status, ending)
        elif isinstance(first, events.WorkflowRetried) and not stream.status.ended:
            self._note_end(stream, "retried", None)
        if first is not None and self.tracing is not None:
            self.tracing.place(stream, first, is_continued=ending is not None)

    def _note_end(self, stream: Stream, status: str, ending: events.Event | None) -> None:
        journal = self._journal
        ended = stream.last_microseconds if ending else max(journal.now(), stream.last_microseconds)
        began, headers_data = int.from_bytes(stream.key[:8], "big"), b""
        # A run whose history is damaged can still be terminated.
        with contextlib.suppress(StoreDamaged):
            first = start_of(journal, stream)
            began, headers_data = first.recorded_microseconds, first.headers_data
            if stream.retry_seq:
                began = journal.event_at(stream, stream.retry_seq).recorded_microseconds
        end = RunEnd(
            stream.workflow_id,
            stream.run_id,
            stream.workflow_type,
            stream.version,
            status,
            to_datetime(began),
            to_datetime(ended),
            None if stream.parent is None else stream.parent[0],
            headers_data,
            getattr(ending, "reason", None),
            () if self.tracing is None else self.tracing.trace_of(stream),
            ending if isinstance(ending, events.WorkflowFailed) else None,
        )
        journal.batch.ends.append(end)
