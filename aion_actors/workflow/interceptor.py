"""`Interceptor`, as its author sees it."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from datetime import datetime

import attrs

from aion_actors.model.events import Trace, WorkflowFailed
from aion_actors.model.failures import traceback_of
from aion_actors.model.headers import read_headers
from aion_actors.workflow.current import ActivityContext


@attrs.frozen
class RunEnd:
    """How a run ended, as `Interceptor.run_ended` is told.

    It has the run's ``workflow_id``, ``run_id``, ``workflow_type``, ``version``, ``parent_id``,
    ``started_at`` and ``ended_at``.

    Attributes:
        status: An ended `Status`; ``continued_as_new``, also for a snapshot; or ``retried``, for a
            stalled run that a retry with ``from_seq`` has replaced.
        reason: The one given for a cancel, a termination or a timeout.
        trace: With tracing on, the run's place in its trace, as W3C headers.
    """

    workflow_id: str
    run_id: str
    workflow_type: str
    version: int
    status: str
    started_at: datetime
    ended_at: datetime
    parent_id: str | None
    _headers_data: bytes = attrs.field(repr=False)
    reason: str | None = attrs.field(default=None, repr=False)
    trace: Trace = attrs.field(default=(), repr=False)
    _failed: WorkflowFailed | None = attrs.field(default=None, repr=False)

    @property
    def headers(self) -> Mapping[str, str]:
        """The run's headers."""
        return read_headers(self._headers_data)

    @property
    def _size(self) -> int:
        """The bytes of users' data that it holds."""
        failure_data = b"" if self._failed is None else self._failed.failure_data
        return len(self._headers_data) + len(failure_data) + len(self.reason or "")

    @property
    def failure(self) -> BaseException | None:
        """What a failed run failed with."""
        return None if self._failed is None else self._failed.failure

    @property
    def traceback(self) -> str | None:
        """That of `failure`, as it was recorded."""
        return None if self._failed is None else traceback_of(self._failed.failure_data)


class Interceptor:
    """Middleware for runs. Override any of the methods, each as a plain ``def``.

    `Engine`, `Client`, `Worker` and `testing.VirtualEngine` take instances as ``interceptors``.
    Several threads may call one at once. If a method raises an `Exception` or returns what it
    should not, the work goes on without it, and that is logged at most once a minute.
    """

    def headers(self) -> Mapping[str, str] | None:
        """Return headers for a start, or None.

        It is called once for each ``start`` or ``start_many``, in the caller's thread or task,
        before anything is started. The call's own headers win over an interceptor's, and a later
        interceptor's over an earlier one's. ``aion start`` imports no code, and so calls none.
        """
        return None

    def activity(self, context: ActivityContext) -> contextlib.AbstractContextManager[object]:
        """Return a context manager that wraps one attempt, whose `ActivityContext` is ``context``.

        It is entered in the thread, task and process of the body, where context variables begin
        empty. It sees what the body raises, and can neither suppress nor replace that. It does not
        see a kill, or a timeout that the body ignores.

        Its time counts towards the attempt's ``timeout``. If that passes on entry, the body never
        begins. If it passes on exit, or the engine closes, the body may run again, so do no slow
        I/O there. Blocking round an ``async`` activity holds up all the async ones.

        A `Worker` uses its own interceptors. An executor with other processes gets a pickled copy
        of the engine's, so define the class at the top of a module, and set up libraries when that
        is imported. One that cannot be pickled is logged and left out there.
        """
        return contextlib.nullcontext()

    def run_ended(self, info: RunEnd) -> None:
        """Hear of a run's end, as the `RunEnd` ``info``, at most once and never for a replay.

        A stall is not an end. The engine that recorded the end calls it after the commit, in order,
        on a thread that this interceptor has to itself. Put work that must happen in the workflow,
        since a call is lost if the process dies first, if a commit that seemed to fail had reached
        the disk, if 50,000 calls or 64 MiB are already waiting, or if it still waits five seconds
        into closing.
        """
