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
    """What `Interceptor.run_ended` is told.

    `status` is ``completed``, ``failed``, ``cancelled``, ``terminated`` or ``timed_out``. If
    another run of the id has taken over, it is ``continued_as_new``, or ``retried`` for a stalled
    run that a retry has replaced. `reason` is the one given for a cancel, a termination or a
    timeout. With tracing on, `trace` is the run's place in its trace, as W3C headers.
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
    """Middleware for runs. Override any of the methods, and pass an instance in `interceptors`.

    An error in a method is logged, and changes nothing else. Several threads may call at once.
    """

    def headers(self) -> Mapping[str, str] | None:
        """Return headers for a start. It is called in the context of whoever starts the run."""
        return None

    def activity(self, context: ActivityContext) -> contextlib.AbstractContextManager[object]:
        """Return a context manager for one attempt. It is entered where the body runs.

        It sees what the body raises, and can neither suppress nor replace that.
        """
        return contextlib.nullcontext()

    def run_ended(self, info: RunEnd) -> None:
        """Hear of a run's end, after its commit and at most once, on a thread of its own."""
