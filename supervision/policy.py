"""What a supervisor does when a child ends, as pure functions."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterable
from typing import NamedTuple

import tenacity

from aion_actors.runtime.messages import is_reason
from aion_actors.supervision.specs import Child, Supervisor

# A wait strategy without a cap of its own would otherwise put a restart off for ever.
_LONGEST_DELAY_SECONDS = 86_400.0


class Action(enum.Enum):
    KEEP = "leave it down, and keep its spec"
    FORGET = "leave it down, and drop its spec"
    RESTART = "stop the group in reverse, then start it in order"
    GIVE_UP = "the budget is spent"
    FINISH = "its end is the supervisor's end"


class Decision(NamedTuple):
    action: Action
    group: tuple[str, ...] = ()


def decide(
    spec: Supervisor,
    child: Child,
    reason: object,
    id: str,
    ids: Iterable[str],
    recent_restarts: int,
    *,
    other_significant: bool = False,
    failed_to_start: bool = False,
) -> Decision:
    """`id` is the child's, `ids` are all in order, and `recent_restarts` leaves this one out."""
    if failed_to_start or needs_restart(child.restart, reason):
        if recent_restarts >= spec.max_restarts:
            return Decision(Action.GIVE_UP)
        return Decision(Action.RESTART, restart_group(spec.strategy, ids, id))
    if finishes(spec, child, other_significant=other_significant):
        return Decision(Action.FINISH)
    return Decision(Action.KEEP if keeps_spec(spec, child) else Action.FORGET)


def finishes(spec: Supervisor, child: Child, *, other_significant: bool) -> bool:
    """Whether the supervisor ends if this child is left down."""
    return child.significant and (spec.auto_shutdown == "any_significant" or not other_significant)


def needs_restart(restart: str, reason: object) -> bool:
    return restart == "permanent" or (restart == "transient" and not is_orderly(reason))


def is_orderly(reason: object) -> bool:
    """Whether a reason is ``normal``, ``shutdown`` or ``("shutdown", x)``."""
    if isinstance(reason, tuple):
        return len(reason) == 2 and is_reason(reason[0], "shutdown")
    return is_reason(reason, "normal") or is_reason(reason, "shutdown")


def keeps_spec(spec: Supervisor, child: Child) -> bool:
    """Whether a child that is down can be started again by its id."""
    return child.restart != "temporary" and spec.strategy != "dynamic"


def restart_group(strategy: str, ids: Iterable[str], ended: str) -> tuple[str, ...]:
    if strategy == "one_for_all":
        return tuple(ids)
    if strategy == "rest_for_one":
        return tuple(itertools.dropwhile(lambda id: id != ended, ids))
    return (ended,)


def delay_seconds(wait: tenacity.wait.wait_base | None, crashes_in_a_row: int) -> float:
    if wait is None:
        return 0.0
    state = tenacity.RetryCallState(tenacity.Retrying(), None, (), {})
    state.attempt_number = crashes_in_a_row
    return min(max(wait(state), 0.0), _LONGEST_DELAY_SECONDS)
