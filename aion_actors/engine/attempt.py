"""One attempt of an activity: the part that runs on a dirty worker, and the verdict on it."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from aion_actors.engine.crashes import format_traceback, message_of
from aion_actors.engine.process_executor import ProcessExecutor, RemoteError, WorkerDied
from aion_actors.engine.process_worker import Refused, arguments, stored_result
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.codec import decode, encode
from aion_actors.model.durations import to_seconds
from aion_actors.model.errors import ActivityFailed, Failure, RetryAfter
from aion_actors.model.failures import encode_failure
from aion_actors.model.ids import idempotency_key
from aion_actors.runtime.alarms import Alarm
from aion_actors.runtime.dirty import Work
from aion_actors.runtime.exits import brief
from aion_actors.runtime.forks import end_child
from aion_actors.workflow import current
from aion_actors.workflow.activity import Activity
from aion_actors.workflow.retry import LONGEST_DELAY_SECONDS

if TYPE_CHECKING:
    from aion_actors.engine.node import Node
    from aion_actors.engine.tracing.spans import AttemptSpan

Verdict = events.ActivityCompleted | events.ActivityFailed | events.ActivityAttemptFailed


def describe_attempt(context: contextvars.Context) -> str | None:
    """The attempt that a task with this context is part of, if it is part of one."""
    attempt = context.get(current.running)
    if not isinstance(attempt, Attempt):
        return None
    return f"Activity {attempt._activity.name!r} of workflow {attempt.workflow_id!r}"


class Attempt:
    """Its public properties are what `current_activity()` offers."""

    __slots__ = (
        "_activity",
        "_alarm",
        "_beat_at",
        "_command",
        "_details",
        "_handed_at",
        "_heartbeat_alarm",
        "_node",
        "_ordinal",
        "_run_id",
        "_saving",
        "_seed",
        "_span",
        "_verdict",
        "_work",
        "attempt",
        "cancelled",
        "workflow_id",
    )

    _activity: Activity[..., Any]
    _command: events.ActivityScheduled
    _handed_at: float
    _seed: bytes

    def __init__(self, node: Node, stream: Stream, ordinal: int, attempt: int) -> None:
        self.workflow_id = stream.workflow_id
        self._run_id = stream.run_id
        # The latest heartbeat's details and time, and whether the scheduler is to store them.
        self._details: bytes | None = None
        self._beat_at = 0.0
        self._saving = False
        self._heartbeat_alarm: Alarm | None = None
        self.attempt = attempt
        self.cancelled = False
        self._node = node
        self._ordinal = ordinal
        self._work: Work | None = None
        self._alarm: Alarm | None = None
        self._verdict: Verdict | None = None
        self._span: AttemptSpan | None = (
            None if node.tracing is None else node.tracing.attempt(stream, ordinal, attempt)
        )

    @property
    def idempotency_key(self) -> str:
        return idempotency_key(self._seed, self._ordinal)

    @property
    def client(self) -> Any:
        return self._node.scheduler.client if self._activity.is_async else self._node.client

    @property
    def deps(self) -> Any:
        return self._node.deps

    @property
    def last_heartbeat(self) -> Any:
        return None if self._details is None else decode(self._details)

    def heartbeat(self, details: Any = None) -> None:
        self._beat(None if details is None else encode(details, self._node.settings.limits))

    def _beat(self, details: bytes | None) -> None:
        scheduler = self._node.scheduler
        self._beat_at = scheduler.clock.monotonic()
        if details is not None and not self.cancelled:
            self._details = details
            if not self._saving:
                self._saving = True
                scheduler.post(self._node.activities.heartbeats.changed, self)

    def _began(self) -> None:
        activity, node = self._activity, self._node
        if activity.timeout_seconds is not None or activity.heartbeat_seconds is not None:
            self._beat_at = node.scheduler.clock.monotonic()
            node.scheduler.post(node.activities.workers.began, self, self._beat_at)

    def _call_in_worker(self, executor: ProcessExecutor) -> Verdict:
        if self._span is not None:
            self._span.begin(self._activity.name)
        return self._judge(functools.partial(executor.run, self))

    def _judge(self, fetch: Callable[[], bytes]) -> Verdict:
        """The verdict on a run in another process, whose encoded result `fetch` gives."""
        try:
            result_data = fetch()
            policy = self._activity.retry
            judged = policy is not None and policy.judges_results
            value = self._activity.signature.read_result(result_data) if judged else None
            return self._returned(value, result_data)
        except BaseException as error:
            return self._raised(error)

    def _call(self) -> Verdict:
        """On a pool thread, in a context of its own so that nothing leaks to the next attempt."""
        return contextvars.Context().run(self._call_in_context)

    def _call_in_context(self) -> Verdict:
        try:
            args, kwargs = self._enter()
            return self._returned(self._activity.function(*args, **kwargs))
        except BaseException as error:
            return self._raised(error)

    async def _await(self) -> Verdict:
        try:
            args, kwargs = self._enter()
            return self._returned(await self._activity.function(*args, **kwargs))
        except BaseException as error:
            if self.cancelled:
                raise
            return self._raised(error)

    def _enter(self) -> tuple[Any, dict[str, Any]]:
        current.running.set(self)
        if self._span is not None:
            self._span.enter(self._activity.name)
        self._began()
        return arguments(self._activity.signature, self._command.input_data)

    def _returned(self, value: object, result_data: bytes | None = None) -> Verdict:
        policy = self._activity.retry
        if policy is not None and policy.judges_results:
            state = policy.state(self.attempt, self._elapsed_seconds(), value, None)
            if policy.rejects(state):
                message = f"its retry policy rejected the result {brief(value)}"
                failure = ActivityFailed(self._activity.name, "RetryError", message)
                return self._failed(failure, policy.delay_seconds(state))
        result_data = result_data or stored_result(value, self._node.settings.limits)
        return events.ActivityCompleted(self._ordinal, result_data)

    def _raised(self, error: BaseException, *, timed_out: bool = False) -> Verdict:
        if self._node.scheduler.forked:
            end_child(error)
        name, policy = self._activity.name, self._activity.retry
        if isinstance(error, Failure):
            return self._failed(error, None)
        if type(error) is Refused:
            return self._failed(ActivityFailed(name, "InvalidValue", str(error)), None)
        kind, trace = type(error).__name__, "" if timed_out else format_traceback(error)
        message = message_of(error)
        if type(error) is RemoteError:
            kind, trace, error = error.kind, error.trace, error.error
        delay = None
        if policy is not None:
            try:
                state = policy.state(self.attempt, self._elapsed_seconds(), None, error)
                if timed_out or isinstance(error, RetryAfter | WorkerDied) or policy.rejects(state):
                    delay = policy.delay_seconds(state)
                if delay is not None and isinstance(error, RetryAfter):
                    delay = min(
                        to_seconds(error.delay, "RetryAfter's delay"), LONGEST_DELAY_SECONDS
                    )
            except Exception as broken:
                kind, message, delay = type(broken).__name__, message_of(broken), None
                trace = format_traceback(broken)
        return self._failed(ActivityFailed(name, kind, message, trace), delay)

    def _failed(self, failure: Failure, delay_seconds: float | None) -> Verdict:
        failure_data = encode_failure(failure, self._node.settings.limits)
        if delay_seconds is None:
            return events.ActivityFailed(self._ordinal, failure_data)
        due = self._node.now_microseconds() + round(delay_seconds * 1e6)
        return events.ActivityAttemptFailed(self._ordinal, self.attempt, failure_data, due)

    def _elapsed_seconds(self) -> float:
        return max(self._node.now_microseconds() - self._command.recorded_microseconds, 0) / 1e6
