"""One attempt of an activity: the part that runs on a worker, and what its outcome is."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import attrs

from aion_actors.model import events
from aion_actors.model.codec import decode, encode
from aion_actors.model.durations import wait_seconds
from aion_actors.model.errors import ActivityFailed, Failure, RetryAfter, failure_in, members_of
from aion_actors.model.failures import encode_failure
from aion_actors.model.headers import pack_headers, read_headers
from aion_actors.model.ids import idempotency_key
from aion_actors.model.limits import Limits
from aion_actors.model.written import Write, Written
from aion_actors.protocol.attempts import Attempt, AttemptOutcome
from aion_actors.protocol.between import Enqueue
from aion_actors.runtime.alarms import Alarm
from aion_actors.runtime.dirty import Work
from aion_actors.runtime.exits import brief
from aion_actors.runtime.forks import end_child
from aion_actors.runtime.scheduler import Scheduler
from aion_actors.runtime.tracebacks import format_traceback
from aion_actors.workers.process_worker import Refused, arguments, stored_result, unfit_call
from aion_actors.workers.remote_errors import RemoteError, WorkerDied
from aion_actors.workflow import current
from aion_actors.workflow.activity import Activity
from aion_actors.workflow.crashes import message_of
from aion_actors.workflow.interception import Interceptors, intercepted
from aion_actors.workflow.retry import LONGEST_DELAY_SECONDS, RetryPolicy
from aion_actors.workflow.stream_writer import StreamWriter, refuse_past_limit

if TYPE_CHECKING:
    import tenacity

# An attempt's own threads may ask for writers at the same moment.
_first_write = threading.Lock()


def describe_attempt(context: contextvars.Context) -> str | None:
    """The attempt that a task with this context is part of, if it is part of one."""
    attempt = context.get(current.running)
    if not isinstance(attempt, RunningAttempt):
        return None
    return f"Activity {attempt.activity.name!r} of workflow {attempt.workflow_id!r}"


@attrs.define
class Surroundings:
    """What all of an engine's attempts share. The callbacks are for the scheduler's thread."""

    scheduler: Scheduler
    limits: Limits
    on_began: Callable[[RunningAttempt, float], None]
    on_beat: Callable[[RunningAttempt], None]
    on_written: Callable[[RunningAttempt], None]
    client: Any = None
    deps: Any = None
    store: object = None
    """Its location."""
    interceptors: Interceptors = attrs.Factory(Interceptors)


class RunningAttempt:
    """An attempt in a worker's hands. It is also the `ActivityContext` of the activity's code."""

    __slots__ = (
        "activity",
        "alarm",
        "beat_at",
        "cancelled",
        "claim",
        "error",
        "handed_at",
        "heartbeat_alarm",
        "is_beat_posted",
        "is_leased",
        "is_write_posted",
        "order",
        "rest",
        "surroundings",
        "work",
    )

    handed_at: float

    def __init__(
        self, order: Attempt, activity: Activity[..., Any], surroundings: Surroundings
    ) -> None:
        self.order = order
        self.activity = activity
        self.surroundings = surroundings
        self.cancelled = self.is_beat_posted = self.is_write_posted = False
        self.is_leased = False
        """Whether it is for a `Worker`."""
        self.beat_at = 0.0
        self.work: Work | None = None
        self.claim: Enqueue | None = None
        """Its ticket, while it waits in a queue or has a place there."""
        self.alarm: Alarm | None = None
        self.heartbeat_alarm: Alarm | None = None
        self.rest: tuple[Awaitable[Any], contextvars.Context] | None = None
        """What a plain function returned to be awaited, and the context that it was called in."""
        self.error: BaseException | None = None
        """What it failed with, until that has been logged."""

    @property
    def workflow_id(self) -> str:
        return self.order.workflow_id

    @property
    def name(self) -> str:
        return self.activity.name

    @property
    def headers(self) -> Mapping[str, str]:
        return read_headers(self.headers_data)

    @property
    def headers_data(self) -> bytes:
        data, span = self.order.headers_data, self.order.span
        return data if span is None else pack_headers(span.added_to(read_headers(data)))

    @property
    def attempt(self) -> int:
        return self.order.number

    @property
    def ordinal(self) -> int:
        return self.order.key[1]

    @property
    def idempotency_key(self) -> str:
        return idempotency_key(self.order.seed, self.ordinal)

    @property
    def client(self) -> Any:
        is_async = self.activity.is_async or self.rest is not None
        return self.surroundings.scheduler.client if is_async else self.surroundings.client

    @property
    def deps(self) -> Any:
        return self.surroundings.deps

    @property
    def last_heartbeat(self) -> Any:
        details = self.order.details
        return None if details is None else decode(details)

    def heartbeat(self, details: Any = None) -> None:
        self.beat(None if details is None else encode(details, self.surroundings.limits))

    def beat(self, details: bytes | None) -> None:
        scheduler = self.surroundings.scheduler
        self.beat_at = scheduler.clock.monotonic()
        if details is not None and not self.cancelled:
            self.order.details = details
            if not self.is_beat_posted:
                self.is_beat_posted = True
                scheduler.post(self.surroundings.on_beat, self)

    def stream(self, name: str) -> StreamWriter:
        with _first_write:
            self.order.written = self.order.written or Written()
        return StreamWriter(name, self.surroundings.limits, self._write)

    def _write(self, name: str, data: bytes) -> None:
        assert self.order.written is not None
        refuse_past_limit(self.order.written, self.surroundings.limits)
        self.wrote([(name, data)])

    def wrote(self, writes: Iterable[Write]) -> None:
        """All that is written before the scheduler next looks shares a commit."""
        if self.cancelled or self.order.outcome is not None:
            return
        written = self.order.written = self.order.written or Written()
        for name, data in writes:
            written.add(name, data)
        if not self.is_write_posted:
            self.is_write_posted = True
            self.surroundings.scheduler.post(self.surroundings.on_written, self)

    def began(self) -> None:
        activity, scheduler = self.activity, self.surroundings.scheduler
        if activity.timeout_seconds is not None or activity.heartbeat_seconds is not None:
            self.beat_at = scheduler.clock.monotonic()
            scheduler.post(self.surroundings.on_began, self, self.beat_at)

    def send_off(self) -> None:
        """It is about to be sent to another process."""
        if self.order.span is not None:
            self.order.span.begin(self.activity.name)
        self._call_before_hook()

    def _call_before_hook(self) -> None:
        policy = self.activity.retry
        if policy is not None and policy.has_before:
            try:
                policy.call_before(self._state(policy, None, None))
            except Exception as broken:
                raise self._policy_failure(broken) from broken

    def _policy_failure(self, broken: Exception) -> ActivityFailed:
        """The policy's own error is not one for it to retry."""
        words = (type(broken).__name__, message_of(broken), format_traceback(broken))
        return ActivityFailed(self.activity.name, *words)

    def judge(self, fetch: Callable[[], bytes]) -> AttemptOutcome:
        """The outcome on a run in another process, whose encoded result `fetch` gives."""
        try:
            result_data = fetch()
            policy = self.activity.retry
            judged = policy is not None and policy.judges_results
            value = self.activity.signature.read_result(result_data) if judged else None
            return self._returned(value, result_data)
        except BaseException as error:
            return self.raised(error)

    def call_body(self) -> AttemptOutcome | None:
        """On a pool thread, in a context of its own so that nothing leaks to the next attempt.

        None means that the function is a plain wrapper round async code, which is for `await_body`.
        """
        return contextvars.Context().run(self._call_in_context)

    def _call_in_context(self) -> AttemptOutcome | None:
        try:
            function, args, kwargs = self._enter()
            value = function(*args, **kwargs)
            if hasattr(type(value), "__await__"):
                self.rest = (value, contextvars.copy_context())
                return None
            return self._returned(value)
        except BaseException as error:
            return self.raised(error)

    async def await_body(self) -> AttemptOutcome:
        try:
            if self.rest is not None:
                awaitable, context = self.rest
                for variable, value in context.items():
                    variable.set(value)
                return self._returned(await awaitable)
            function, args, kwargs = self._enter()
            return self._returned(await function(*args, **kwargs))
        except BaseException as error:
            if self.cancelled:
                raise
            return self.raised(error)

    def drop_rest(self) -> None:
        """Keep Python from warning that a coroutine was never awaited."""
        if self.rest is not None and inspect.iscoroutine(self.rest[0]):
            self.rest[0].close()
        self.rest = None

    def _enter(self) -> tuple[Callable[..., Any], Any, dict[str, Any]]:
        current.running.set(self)
        if self.order.span is not None:
            self.order.span.enter(self.activity.name)
        self.began()
        if self.activity.retry is not None:
            self._call_before_hook()
        function = self.activity.function
        args, kwargs = arguments(self.activity.signature, self.order.command.input_data)
        if hooks := self.surroundings.interceptors.activity_hooks:
            function = intercepted(function, hooks, self)
        return function, args, kwargs

    def _returned(self, value: object, result_data: bytes | None = None) -> AttemptOutcome:
        policy = self.activity.retry
        if policy is not None and policy.judges_results and not self.cancelled:
            state = self._state(policy, value, None)
            try:
                is_rejected = policy.rejects(state)
                delay = policy.delay_seconds(state) if is_rejected else None
            except Exception as broken:
                self.error = broken
                return self._failed(self._policy_failure(broken), None)
            if is_rejected:
                message = f"its retry policy rejected the result {brief(value)}"
                failure = self.error = ActivityFailed(self.activity.name, "RetryError", message)
                return self._failed(failure, delay)
        limits, pack = self.surroundings.limits, self.activity.signature.pack_result
        result_data = result_data or stored_result(value, limits, pack)
        return events.ActivityCompleted(self.ordinal, result_data)

    def raised(self, error: BaseException, *, timed_out: bool = False) -> AttemptOutcome:
        if self.surroundings.scheduler.forked:
            end_child(error)
        error = unfit_call(self.activity.function, error) or error
        name, self.error = self.activity.name, error
        if (failure := failure_in(error)) is not None:
            return self._failed(failure, None, format_traceback(error))
        if isinstance(error, Refused):
            return self._failed(ActivityFailed(name, "InvalidValue", str(error)), None)
        trace, members = "" if timed_out else format_traceback(error), members_of(error)
        if type(error) is RemoteError:
            trace, members, self.error = error.trace, list(error.members or [error]), error.error
        try:
            decisive, delay = self._ask_policy(_original(error), members, timed_out=timed_out)
        except Exception as broken:
            self.error = broken
            return self._failed(self._policy_failure(broken), None)
        kind = decisive.kind if type(decisive) is RemoteError else type(decisive).__name__
        return self._failed(ActivityFailed(name, kind, message_of(decisive), trace), delay)

    def _ask_policy(
        self, whole: BaseException, members: list[BaseException], *, timed_out: bool
    ) -> tuple[BaseException, float | None]:
        """The member that decides, and the delay before the next attempt if there is to be one.

        An exception group is retried if each of its members would be.
        """
        policy = self.activity.retry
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

    def _failed(
        self, failure: Failure, delay_seconds: float | None, trace: str = ""
    ) -> AttemptOutcome:
        failure_data = encode_failure(failure, self.surroundings.limits, trace)
        if delay_seconds is None:
            return events.ActivityFailed(self.ordinal, failure_data)
        due = self.surroundings.scheduler.clock.wall_microseconds() + round(delay_seconds * 1e6)
        return events.ActivityAttemptFailed(self.ordinal, self.attempt, failure_data, due)

    def _state(
        self, policy: RetryPolicy, value: object, error: BaseException | None
    ) -> tenacity.RetryCallState:
        command = self.order.command
        elapsed = (
            max(
                self.surroundings.scheduler.clock.wall_microseconds()
                - command.recorded_microseconds,
                0,
            )
            / 1e6
        )
        return policy.state(
            self.attempt,
            elapsed,
            value,
            error,
            input_data=command.input_data,
            idle_seconds=self.order.idle_seconds,
        )


def _original(error: BaseException) -> BaseException:
    return error.error if type(error) is RemoteError else error
