"""Retry policies. tenacity decides; the engine records the decision and does the waiting."""

from __future__ import annotations

import contextlib
import inspect
import math
import sys
import time
from collections.abc import Callable
from typing import Any

import attrs
import tenacity

from aion_actors.model.choices import whole_number
from aion_actors.model.durations import Duration, to_seconds
from aion_actors.model.errors import InvalidValue
from aion_actors.model.signatures import Signature
from aion_actors.runtime.process import is_async

# A wait strategy without a cap of its own would otherwise reach past what a timer can hold.
LONGEST_DELAY_SECONDS = 365 * 86_400.0

# Where tenacity's strategies keep the strategies and predicates that they are made of.
_PARTS = ("retries", "stops", "wait_funcs", "strategies", "predicate")

ExceptionTypes = type[BaseException] | tuple[type[BaseException], ...]


@attrs.frozen
class Retry:
    """How often an activity is tried, and how long the engine waits between the attempts.

    Args:
        attempts: The most attempts to make, the first included.
        initial: The delay before the second attempt.
        factor: What each further delay is multiplied by. It is at least 1.
        max_delay: The longest delay.
        jitter: Whether each delay is drawn from between half of that and all of it.
        on: The exception class to retry, or a tuple of them. Whatever this says, a `Failure` is not
            retried, and a timeout, a `RetryAfter` and the loss of a worker process are.

    Raises:
        InvalidValue: An argument is out of range.

    **An exception group** is judged by its members, at any depth. If one is a `Failure`, the
    workflow gets the first such. Otherwise the group is retried if each member would be, or if
    ``on`` names groups, after the longest delay of any `RetryAfter` in it. An `ActivityFailed` has
    the ``type`` and ``message`` of the first member that the policy refused, or else of the first.

    **A tenacity policy**, ``Retrying`` or ``AsyncRetrying``, can stand in for a `Retry`. The policy
    decides, and the engine makes the attempts and does the waiting.

    * ``retry``, ``wait``, ``stop`` and ``enabled`` work as in tenacity, with each delay capped at a
      year. A result that is still rejected at the stop gives an `ActivityFailed` whose ``type`` is
      ``"RetryError"``. The last error gives an `ActivityFailed` whatever ``reraise`` says.
    * ``before``, ``after`` and ``before_sleep`` are called in the engine's process. Keep them
      quick, since after a timeout workflows wait for the last two. A hook that raises, or changes
      ``kwargs``, fails the activity.
    * `activity` refuses ``retry_error_callback``, ``retry_error_cls``, a ``sleep`` other than
      ``time.sleep`` or ``asyncio.sleep``, and any strategy, predicate or hook that is async.
    """

    attempts: int
    initial: Duration = 1
    factor: float = 2
    max_delay: Duration = 60
    jitter: bool = True
    on: ExceptionTypes = Exception

    def __attrs_post_init__(self) -> None:
        whole_number(self.attempts, "attempts")
        if type(self.factor) not in (int, float) or not 1 <= self.factor < math.inf:
            raise InvalidValue(f"factor must be a number from 1, not {self.factor!r}")
        kinds = self.on if isinstance(self.on, tuple) else (self.on,)
        if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
            raise InvalidValue(f"on must be an exception type or a tuple of them, not {self.on!r}")
        self.retrying()

    def retrying(self) -> tenacity.Retrying:
        """Return the same policy in tenacity's terms."""
        initial, cap = to_seconds(self.initial, "initial"), to_seconds(self.max_delay, "max_delay")
        wait: tenacity.wait.wait_base = tenacity.wait_exponential(initial, cap, self.factor)
        if self.jitter:
            half = (initial / 2, cap / 2, self.factor)
            wait = tenacity.wait_exponential(*half) + tenacity.wait_random_exponential(*half)
        return tenacity.Retrying(
            stop=tenacity.stop_after_attempt(self.attempts),
            wait=wait,
            retry=tenacity.retry_if_exception_type(self.on),
        )


class RetryPolicy:
    """Asks a tenacity policy about one attempt of `function`, from nothing but recorded facts."""

    def __init__(
        self,
        policy: Retry | tenacity.BaseRetrying,
        function: Callable[..., Any],
        signature: Signature,
    ) -> None:
        self.judges_results = not isinstance(policy, Retry)
        self._retrying = policy.retrying() if isinstance(policy, Retry) else _checked(policy)
        self.has_before = self._retrying.before not in (None, tenacity.before_nothing)
        self._function = function
        self._signature = signature

    def state(
        self,
        attempt: int,
        elapsed_seconds: float,
        value: Any,
        error: BaseException | None,
        *,
        input_data: bytes = b"",
        idle_seconds: float = 0.0,
    ) -> tenacity.RetryCallState:
        """How the attempt ended, as tenacity would have seen it."""
        state = tenacity.RetryCallState(self._retrying, self._function, (), {})
        state.attempt_number, state.idle_for = attempt, idle_seconds
        if error is None:
            state.set_result(value)
        else:
            state.set_exception((type(error), error, error.__traceback__))
        state.start_time, state.outcome_timestamp = 0.0, elapsed_seconds
        if self.judges_results:  # A `Retry` looks at none of the following.
            with contextlib.suppress(InvalidValue):  # It may have timed out before it read them.
                args, state.kwargs = self._signature.unpack(input_data)
                state.args = tuple(args)
            # They are kept for each thread, and so are this attempt's until it has been judged.
            self._retrying.statistics.update(
                start_time=0.0,
                attempt_number=attempt,
                idle_for=idle_seconds,
                delay_since_first_attempt=elapsed_seconds,
            )
        return state

    def call_before(self, state: tenacity.RetryCallState) -> None:
        """Call the `before` hook, for an attempt that has no outcome yet."""
        state.outcome = state.outcome_timestamp = None
        if self._is_enabled:
            _notify(self._retrying.before, state)

    def rejects(self, state: tenacity.RetryCallState) -> bool:
        """Whether that outcome is one to try again."""
        if not self._is_enabled:
            return False
        error = state.outcome.exception() if state.outcome is not None else None
        return isinstance(error, tenacity.TryAgain) or bool(_ask(self._retrying.retry, state))

    def delay_seconds(self, state: tenacity.RetryCallState) -> float | None:
        """How long to wait for the next attempt; None if there is to be none.

        This calls the policy's hooks, in tenacity's order, and so is asked once for an attempt.
        """
        if not self._is_enabled:
            return None
        policy = self._retrying
        _notify(policy.after, state)
        wait: Any = policy.wait  # tenacity takes None and 0 for no wait.
        state.upcoming_sleep = float(_ask(wait, state)) if wait else 0.0
        if _ask(policy.stop, state):
            return None
        state.next_action = tenacity.RetryAction(state.upcoming_sleep)
        state.idle_for += state.upcoming_sleep
        policy.statistics.update(attempt_number=state.attempt_number + 1, idle_for=state.idle_for)
        _notify(policy.before_sleep, state)
        delay = state.upcoming_sleep
        return min(delay, LONGEST_DELAY_SECONDS) if delay > 0 else 0.0

    @property
    def _is_enabled(self) -> bool:
        # Tests switch it off after definition, and the first releases of tenacity 9 lack it.
        return getattr(self._retrying, "enabled", True)


def _ask(part: Callable[[tenacity.RetryCallState], Any], state: tenacity.RetryCallState) -> Any:
    answer = part(state)
    if inspect.iscoroutine(answer):  # From a lambda round an async function, which hides it.
        answer.close()
        raise InvalidValue(f"a retry policy cannot await, and {part!r} gave a coroutine")
    return answer


def _notify(
    hook: Callable[[tenacity.RetryCallState], Any] | None, state: tenacity.RetryCallState
) -> None:
    before = dict(state.kwargs)
    if hook is not None:
        _ask(hook, state)
    if any(before.get(key) is not state.kwargs.get(key) for key in {*before, *state.kwargs}):
        raise InvalidValue("a retry hook cannot change kwargs: each attempt gets those recorded")


def _checked(policy: object) -> tenacity.BaseRetrying:
    """Refuse what the engine could not do as tenacity would."""
    if not isinstance(policy, tenacity.BaseRetrying):
        raise InvalidValue(f"retry must be an aion.Retry or tenacity.Retrying, not {policy!r}")
    plain = tenacity.AsyncRetrying() if is_async(policy) else tenacity.Retrying()
    for method in ("__call__", "iter", "begin"):
        if getattr(type(policy), method) is not getattr(type(plain), method):
            raise InvalidValue(
                f"{type(policy).__name__} cannot be a retry policy, since it has its own {method} "
                "and it is the engine that makes the attempts: use a tenacity.Retrying"
            )
    # A program that has given us asyncio's sleep has imported it, and no other needs to.
    asyncio_sleep = getattr(sys.modules.get("asyncio"), "sleep", time.sleep)
    if policy.sleep not in (plain.sleep, time.sleep, asyncio_sleep):
        raise InvalidValue(
            "an activity's retry policy cannot have its own sleep=: the engine does the waiting, "
            "so that it outlasts a restart"
        )
    if policy.retry_error_callback or policy.retry_error_cls is not tenacity.RetryError:
        raise InvalidValue(
            "an activity's retry policy cannot have retry_error_callback= or retry_error_cls=: "
            "catch aion.ActivityFailed in the workflow"
        )
    for option in ("retry", "wait", "stop", "before", "after", "before_sleep"):
        if _awaits(getattr(policy, option)):
            raise InvalidValue(
                f"an activity's retry policy cannot await, and its {option}= is async: "
                "use plain functions, and the strategies outside tenacity.asyncio"
            )
    return policy


def _awaits(part: object) -> bool:
    if isinstance(part, list | tuple):
        return any(map(_awaits, part))
    own = getattr(part, "__dict__", {})
    return is_async(part) or any(_awaits(own[name]) for name in _PARTS if name in own)
