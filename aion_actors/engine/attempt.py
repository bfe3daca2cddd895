"""One attempt of an activity: the part that runs on a dirty worker, and the verdict on it."""

from __future__ import annotations

import contextvars
import inspect
from typing import TYPE_CHECKING, Any

from aion_actors.engine.crashes import format_traceback, message_of
from aion_actors.model import events
from aion_actors.model.codec import encode
from aion_actors.model.errors import ActivityFailed, Failure, InvalidValue
from aion_actors.model.failures import encode_failure
from aion_actors.model.ids import idempotency_key
from aion_actors.runtime.alarms import Alarm
from aion_actors.runtime.dirty import Work
from aion_actors.runtime.exits import brief
from aion_actors.workflow import current
from aion_actors.workflow.activity import Activity

if TYPE_CHECKING:
    from aion_actors.engine.node import Node

Verdict = events.ActivityCompleted | events.ActivityFailed | events.ActivityAttemptFailed


class _Refused(Exception):
    """The arguments or the result do not fit. Another attempt would fare no better."""


class Attempt:
    """Its public properties are what `current_activity()` offers."""

    __slots__ = (
        "_activity",
        "_alarm",
        "_command",
        "_node",
        "_ordinal",
        "_seed",
        "_verdict",
        "_work",
        "attempt",
        "cancelled",
        "workflow_id",
    )

    _activity: Activity[..., Any]
    _command: events.ActivityScheduled
    _seed: bytes

    def __init__(self, node: Node, workflow_id: str, ordinal: int, attempt: int) -> None:
        self.workflow_id = workflow_id
        self.attempt = attempt
        self.cancelled = False
        self._node = node
        self._ordinal = ordinal
        self._work: Work | None = None
        self._alarm: Alarm | None = None
        self._verdict: Verdict | None = None

    @property
    def idempotency_key(self) -> str:
        return idempotency_key(self._seed, self._ordinal)

    @property
    def client(self) -> Any:
        return self._node.scheduler.client if self._activity.is_async else self._node.client

    @property
    def deps(self) -> Any:
        return self._node.deps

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
        if self._activity.timeout_seconds is not None:
            node = self._node
            node.scheduler.post(node.activities.began, self, node.scheduler.clock.monotonic())
        try:
            return self._activity.signature.unpack(self._command.input_data)
        except InvalidValue as error:
            raise _Refused(f"its arguments cannot be rebuilt: {error}") from None

    def _returned(self, value: object) -> Verdict:
        policy = self._activity.retry
        if policy is not None and policy.judges_results:
            state = policy.state(self.attempt, self._elapsed_seconds(), value, None)
            if policy.rejects(state):
                message = f"its retry policy rejected the result {brief(value)}"
                failure = ActivityFailed(self._activity.name, "RetryError", message)
                return self._failed(failure, policy.delay_seconds(state))
        try:
            return events.ActivityCompleted(
                self._ordinal, encode(value, self._node.settings.limits)
            )
        except InvalidValue as error:
            if inspect.iscoroutine(value):
                value.close()
                raise _Refused("it returned a coroutine; make it an async def") from None
            raise _Refused(f"its result cannot be stored: {error}") from None

    def _raised(self, error: BaseException, *, timed_out: bool = False) -> Verdict:
        name, policy = self._activity.name, self._activity.retry
        if isinstance(error, Failure):
            return self._failed(error, None)
        if type(error) is _Refused:
            return self._failed(ActivityFailed(name, "InvalidValue", str(error)), None)
        delay = None
        if policy is not None:
            try:
                state = policy.state(self.attempt, self._elapsed_seconds(), None, error)
                if timed_out or policy.rejects(state):
                    delay = policy.delay_seconds(state)
            except Exception as broken_policy:
                error = broken_policy
        trace = "" if timed_out else format_traceback(error)
        return self._failed(
            ActivityFailed(name, type(error).__name__, message_of(error), trace), delay
        )

    def _failed(self, failure: Failure, delay_seconds: float | None) -> Verdict:
        failure_data = encode_failure(failure, self._node.settings.limits)
        if delay_seconds is None:
            return events.ActivityFailed(self._ordinal, failure_data)
        due = self._node.now_microseconds() + round(delay_seconds * 1e6)
        return events.ActivityAttemptFailed(self._ordinal, self.attempt, failure_data, due)

    def _elapsed_seconds(self) -> float:
        return max(self._node.now_microseconds() - self._command.recorded_microseconds, 0) / 1e6
