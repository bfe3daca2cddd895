"""An attempt in a `Worker`: its body, and what has yet to be reported of it."""

from __future__ import annotations

import contextvars
import inspect
from collections.abc import Callable
from typing import Any

import attrs

from aion_actors.model.errors import AionError, failure_in
from aion_actors.model.failures import encode_failure
from aion_actors.model.limits import Limits
from aion_actors.protocol.leases import Outcome, Report, Task
from aion_actors.runtime.dirty import Work
from aion_actors.runtime.tracebacks import format_traceback
from aion_actors.workers.process_worker import (
    Refused,
    RemoteAttempt,
    RemoteCall,
    UnfitCall,
    arguments,
    stored_result,
    unfit_call,
)
from aion_actors.workers.remote_errors import raised_of
from aion_actors.workflow import current
from aion_actors.workflow.activity import Activity
from aion_actors.workflow.interception import Interceptors, intercepted


@attrs.define
class Provisions:
    """What a worker gives its activities. A client has blocking verbs, and coroutines."""

    deps: Any = None
    clients: tuple[Any, Any] | None = None
    interceptors: Interceptors = attrs.Factory(Interceptors)


class LeasedAttempt(RemoteAttempt):
    """`notify` is called, on any thread, when it has a heartbeat or a write to report."""

    def __init__(
        self,
        task: Task,
        activity: Activity[..., Any],
        provisions: Provisions,
        notify: Callable[[], None],
    ) -> None:
        value_bytes, value_depth, stream_bytes = task.limits
        limits = Limits(value_bytes, value_depth, max_stream_bytes=stream_bytes)
        call = RemoteCall(*task[2:7], limits, task.activity, task.headers_data)
        super().__init__(self._note, call, lambda: (activity.function, activity.signature))
        self.task, self.activity = task, activity
        self._provisions, self._notify = provisions, notify
        self.began = self.is_begin_heard = self.has_news = False
        self.heard_at = 0.0
        """When the engine last answered for it."""
        self.work: Work | None = None
        self.outcome: Outcome | None = None
        self._beats = self._beats_heard = self._beats_sent = 0
        self._new_details: bytes | None = None
        self._is_on_loop = activity.is_async
        self._rest: tuple[Any, contextvars.Context] | None = None

    @property
    def deps(self) -> Any:
        return self._provisions.deps

    @property
    def client(self) -> Any:
        if self._provisions.clients is None:
            raise AionError("an activity has a client only in a worker that opens the store itself")
        return self._provisions.clients[self._is_on_loop]

    def report(self) -> Report:
        """All that the engine is not known to have heard."""
        with self._lock:
            self.has_news, self._beats_sent = False, self._beats
            written, has_beaten = self._written, self._beats != self._beats_heard
            news = (has_beaten, self._new_details, written.acknowledged, written.writes[:])
        return Report(self.workflow_id, self.task.ticket, self.began, *news, self.outcome)

    def acknowledge(self, report: Report) -> None:
        """The engine has heard the latest report."""
        with self._lock:
            self.is_begin_heard, self._beats_heard = report.began, self._beats_sent
            self._written.acknowledge(report.first_write + len(report.writes))
            if self._beats == self._beats_heard:
                self._new_details = None

    def call_body(self) -> Outcome | None:
        """On a pool thread. None means that it gave an awaitable, which is for `await_body`."""
        return contextvars.Context().run(self._call_in_context)

    async def await_body(self) -> Outcome:
        self._is_on_loop = True
        try:
            awaitable, context = self._rest or (self._call(), contextvars.Context())
            for variable, value in context.items():
                variable.set(value)
            return self._returned(await awaitable)
        except BaseException as error:
            return self._raised(error)

    def _call_in_context(self) -> Outcome | None:
        try:
            if not inspect.isawaitable(value := self._call()):
                return self._returned(value)
        except BaseException as error:
            return self._raised(error)
        self._rest = (value, contextvars.copy_context())
        return None

    def _call(self) -> Any:
        current.running.set(self)
        args, kwargs = arguments(self.activity.signature, self._input_data)
        function = self.activity.function
        if hooks := self._provisions.interceptors.activity_hooks:
            function = intercepted(function, hooks, self)
        return function(*args, **kwargs)

    def _returned(self, value: object) -> Outcome:
        return "result", stored_result(value, self._limits, self.activity.signature.pack_result)

    def _raised(self, error: BaseException) -> Outcome:
        error = unfit_call(self.activity.function, error) or error
        if isinstance(error, Refused):
            return "unfit" if type(error) is UnfitCall else "refused", str(error)
        trace = format_traceback(error)
        if (failure := failure_in(error)) is not None:
            return "failure", encode_failure(failure, self._limits, trace)
        return "error", raised_of(error, trace)

    def _note(self, message: tuple[Any, ...]) -> None:
        if message[0] == "heartbeat":
            self._beats += 1
            self._new_details = message[1] or self._new_details
        if not self.has_news:
            self.has_news = True
            self._notify()
