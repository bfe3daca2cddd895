"""Retry policies. tenacity decides; the engine records the decision and does the waiting."""

from __future__ import annotations

import math
from typing import Any

import attrs
import tenacity

from aion_actors.model.choices import whole_number
from aion_actors.model.durations import Duration, to_seconds
from aion_actors.model.errors import InvalidValue

# A wait strategy without a cap of its own would otherwise reach past what a timer can hold.
LONGEST_DELAY_SECONDS = 365 * 86_400.0

ExceptionTypes = type[BaseException] | tuple[type[BaseException], ...]


@attrs.frozen
class Retry:
    """Up to `attempts` attempts, retrying exceptions of the types `on`, and timeouts.

    The delay starts at `initial` and grows by `factor` up to `max_delay`. With `jitter`, each is
    drawn from between half of that and all of it.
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
        """The same policy in tenacity's terms."""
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
    """Asks a tenacity policy about one attempt, from nothing but recorded facts."""

    def __init__(self, policy: Retry | tenacity.BaseRetrying) -> None:
        if not isinstance(policy, Retry | tenacity.BaseRetrying):
            raise InvalidValue(f"retry must be an aion.Retry or tenacity.Retrying, not {policy!r}")
        self.judges_results = not isinstance(policy, Retry)
        self._retrying = policy.retrying() if isinstance(policy, Retry) else policy

    def state(
        self, attempt: int, elapsed_seconds: float, value: Any, error: BaseException | None
    ) -> tenacity.RetryCallState:
        """How the attempt ended, as tenacity would have seen it."""
        state = tenacity.RetryCallState(self._retrying, None, (), {})
        state.attempt_number = attempt
        if error is None:
            state.set_result(value)
        else:
            state.set_exception((type(error), error, error.__traceback__))
        state.start_time, state.outcome_timestamp = 0.0, elapsed_seconds
        return state

    def rejects(self, state: tenacity.RetryCallState) -> bool:
        """Whether that outcome is one to try again."""
        error = state.outcome.exception() if state.outcome is not None else None
        return isinstance(error, tenacity.TryAgain) or bool(self._retrying.retry(state))

    def delay_seconds(self, state: tenacity.RetryCallState) -> float | None:
        """How long to wait for the next attempt; None if there is to be none."""
        delay = state.upcoming_sleep = float(self._retrying.wait(state))
        if self._retrying.stop(state):
            return None
        return min(delay, LONGEST_DELAY_SECONDS) if delay > 0 else 0.0
