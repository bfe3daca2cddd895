"""One attempt of an activity: the part that runs on a dirty worker, and the verdict on it."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from aion_actors.engine.crashes import message_of
from aion_actors.engine.process_executor import ProcessExecutor, RemoteError, WorkerDied
from aion_actors.engine.process_worker import Refused, arguments, stored_result, unfit_call
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.codec import decode, encode
from aion_actors.model.durations import wait_seconds
from aion_actors.model.errors import ActivityFailed, Failure, RetryAfter, failure_in, members_of
from aion_actors.model.failures import encode_failure
from aion_actors.model.ids import idempotency_key
from aion_actors.runtime.alarms import Alarm
from aion_actors.runtime.dirty import Work
from aion_actors.runtime.exits import brief
from aion_actors.runtime.forks import end_child
from aion_actors.runtime.tracebacks import format_traceback
from aion_actors.workflow import current
from aion_actors.workflow.activity import Activity
from aion_actors.workflow.retry import LONGEST_DELAY_SECONDS, RetryPolicy

if TYPE_CHECKING:
    import tenacity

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
        "_error",
        "_handed_at",
        "_heartbeat_alarm",
        "_idle_seconds",
        "_in_saga",
        "_is_undo",
        "_node",
        "_ordinal",
        "_rest",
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
    _in_saga: bool
    _is_undo: bool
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
        # How long the step has waited between its attempts so far.
        self._idle_seconds = 0.0
        # What a plain function returned to be awaited, and the context that it was called in.
        self._rest: tuple[Awaitable[Any], contextvars.Context] | None = None
        # What it failed with, until that has been logged.
        self._error: BaseException | None = None
        self._span: AttemptSpan | None = (
            None if node.tracing is None else node.tracing.attempt(stream, ordinal, attempt)
        )

    @property
    def idempotency_key(self) -> str:
        return idempotency_key(self._seed, self._ordinal)

    @property
    def client(self) -> Any:
        is_async = self._activity.is_async or self._rest is not None
        return self._node.scheduler.client if is_async else self._node.client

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

    def _send_off(self) -> None:
        """It is about to be sent to another process."""
        if self._span is not None:
            self._span.begin(self._activity.name)
        self._call_before_hook()

    def _call_before_hook(self) -> None:
        policy = self._activity.retry
        if policy is not None and policy.has_before:
            try:
                policy.call_before(self._state(policy, None, None))
            except Exception as broken:
                raise self._policy_failure(broken) from broken

    def _policy_failure(self, broken: Exception) -> ActivityFailed:
        """The policy's own error is not one for it to retry."""
        words = (type(broken).__name__, message_of(broken), format_traceback(broken))
        return ActivityFailed(self._activity.name, *words)

    def _call_in_worker(self, executor: ProcessExecutor) -> Verdict:
        self._send_off()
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

    def _call(self) -> Verdict | None:
        """On a pool thread, in a context of its own so that nothing leaks to the next attempt.

        None means that the function is a plain wrapper round async code, which is for `_await`.
        """
        return contextvars.Context().run(self._call_in_context)

    def _call_in_context(self) -> Verdict | None:
        try:
            args, kwargs = self._enter()
            value = self._activity.function(*args, **kwargs)
            if hasattr(type(value), "__await__"):
                self._rest = (value, contextvars.copy_context())
                return None
            return self._returned(value)
        except BaseException as error:
            return self._raised(error)

    async def _await(self) -> Verdict:
        try:
            if self._rest is not None:
                awaitable, context = self._rest
                for variable, value in context.items():
                    variable.set(value)
                return self._returned(await awaitable)
            args, kwargs = self._enter()
            return self._returned(await self._activity.function(*args, **kwargs))
        except BaseException as error:
            if self.cancelled:
                raise
            return self._raised(error)

    def _drop_rest(self) -> None:
        """Keep Python from warning that a coroutine was never awaited."""
        if self._rest is not None and inspect.iscoroutine(self._rest[0]):
            self._rest[0].close()
        self._rest = None

    def _enter(self) -> tuple[Any, dict[str, Any]]:
        current.running.set(self)
        if self._span is not None:
            self._span.enter(self._activity.name)
        self._began()
        if self._activity.retry is not None:
            self._call_before_hook()
        return arguments(self._activity.signature, self._command.input_data)

    def _returned(self, value: object, result_data: bytes | None = None) -> Verdict:
        policy = self._activity.retry
        if policy is not None and policy.judges_results and not self.cancelled:
            state = self._state(policy, value, None)
            try:
                is_rejected = policy.rejects(state)
                delay = policy.delay_seconds(state) if is_rejected else None
            except Exception as broken:
                self._error = broken
                return self._failed(self._policy_failure(broken), None)
            if is_rejected:
                message = f"its retry policy rejected the result {brief(value)}"
                failure = self._error = ActivityFailed(self._activity.name, "RetryError", message)
                return self._failed(failure, delay)
        limits, pack = self._node.settings.limits, self._activity.signature.pack_result
        result_data = result_data or stored_result(value, limits, pack)
        return events.ActivityCompleted(self._ordinal, result_data)

    def _raised(self, error: BaseException, *, timed_out: bool = False) -> Verdict:
        if self._node.scheduler.forked:
            end_child(error)
        error = unfit_call(self._activity.function, error) or error
        name, self._error = self._activity.name, error
        if (failure := failure_in(error)) is not None:
            return self._failed(failure, None, format_traceback(error))
        if isinstance(error, Refused):
            return self._failed(ActivityFailed(name, "InvalidValue", str(error)), None)
        trace, members = "" if timed_out else format_traceback(error), members_of(error)
        if type(error) is RemoteError:
            trace, members, self._error = error.trace, list(error.members or [error]), error.error
        try:
            decisive, delay = self._ask_policy(_original(error), members, timed_out=timed_out)
        except Exception as broken:
            self._error = broken
            return self._failed(self._policy_failure(broken), None)
        kind = decisive.kind if type(decisive) is RemoteError else type(decisive).__name__
        return self._failed(ActivityFailed(name, kind, message_of(decisive), trace), delay)

    def _ask_policy(
        self, whole: BaseException, members: list[BaseException], *, timed_out: bool
    ) -> tuple[BaseException, float | None]:
        """The member that decides, and the delay before the next attempt if there is to be one.

        An exception group is retried if each of its members would be.
        """
        policy = self._activity.retry
        # How an unwanted attempt ends is dropped, and the policy's hooks must not hear of it.
        if policy is None or (self.cancelled and not timed_out):
            return members[0], None
        state = functools.partial(self._state, policy, None)
        is_retried = timed_out
        if isinstance(whole, BaseExceptionGroup):
            # A policy that tells a group from a bare exception is about groups, and is followed.
            with contextlib.suppress(Exception):
                is_retried = policy.rejects(state(whole)) and not policy.rejects(state(Exception()))
        errors = list(map(_original, members))
        for member, error in () if is_retried else zip(members, errors, strict=True):
            if not isinstance(error, RetryAfter | WorkerDied) and not policy.rejects(state(error)):
                return member, None
        delay = policy.delay_seconds(state(errors[0]))
        asked = [each.delay for each in errors if isinstance(each, RetryAfter)]
        if delay is not None and asked:
            longest = max(wait_seconds(each, "RetryAfter's delay") for each in asked)
            delay = min(longest, LONGEST_DELAY_SECONDS)
        return members[0], delay

    def _failed(self, failure: Failure, delay_seconds: float | None, trace: str = "") -> Verdict:
        failure_data = encode_failure(failure, self._node.settings.limits, trace)
        if delay_seconds is None:
            return events.ActivityFailed(self._ordinal, failure_data)
        due = self._node.now_microseconds() + round(delay_seconds * 1e6)
        return events.ActivityAttemptFailed(self._ordinal, self.attempt, failure_data, due)

    def _state(
        self, policy: RetryPolicy, value: object, error: BaseException | None
    ) -> tenacity.RetryCallState:
        command = self._command
        elapsed = max(self._node.now_microseconds() - command.recorded_microseconds, 0) / 1e6
        return policy.state(
            self.attempt,
            elapsed,
            value,
            error,
            input_data=command.input_data,
            idle_seconds=self._idle_seconds,
        )


def _original(error: BaseException) -> BaseException:
    return error.error if type(error) is RemoteError else error
