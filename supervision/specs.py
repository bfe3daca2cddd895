"""Supervision trees as data."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs
import pykka
import tenacity

from aion_actors.model.choices import boolean, choose, whole_number
from aion_actors.model.durations import Duration, to_seconds
from aion_actors.model.errors import InvalidValue
from aion_actors.model.limits import check_name
from aion_actors.runtime.exits import brief
from aion_actors.runtime.process import is_async
from aion_actors.runtime.server import Server

STRATEGIES = ("one_for_one", "one_for_all", "rest_for_one", "dynamic")
RESTARTS = ("permanent", "transient", "temporary")
AUTO_SHUTDOWNS = ("never", "any_significant", "all_significant")

_WORKER_SHUTDOWN_SECONDS = 5.0


def _args(value: Sequence[Any]) -> tuple[Any, ...]:
    if not isinstance(value, tuple | list):
        raise InvalidValue(f"args must be a tuple or a list, not {brief(value)}")
    return tuple(value)


def _restart(value: str) -> str:
    return choose(value, RESTARTS, "restart")


def _strategy(value: str) -> str:
    return choose(value, STRATEGIES, "strategy")


def _auto_shutdown(value: str) -> str:
    return choose(value, AUTO_SHUTDOWNS, "auto_shutdown")


def _children(value: Iterable[Child]) -> tuple[Child, ...]:
    if not isinstance(value, Iterable):
        raise InvalidValue(f"children must be a list of aion.Child, not {brief(value)}")
    return tuple(value)


@attrs.frozen
class Child:
    """How to start one child, and what its end means.

    `start` is an async function, a `Server` class, a workflow, a `Supervisor`, or a
    `pykka.ThreadingActor` class. `shutdown` is how long it gets to stop before it is killed,
    ``"brutal_kill"`` or ``"infinity"``; by default 5 s for a worker, and no limit for a supervisor.
    A workflow's `name` is its workflow id.
    """

    id: str
    start: Any
    args: tuple[Any, ...] = attrs.field(default=(), converter=_args)
    restart: str = attrs.field(default="permanent", converter=_restart)
    shutdown: Duration | None = None
    name: str | None = None
    capacity: int | None = None
    significant: bool = False

    def __attrs_post_init__(self) -> None:
        check_name(self.id, "a child's id")
        start = self.start
        if isinstance(start, Supervisor):
            if self.args:
                raise InvalidValue(f"child {self.id!r} is a supervisor, which takes no args")
        elif self.is_workflow:
            if start._aion_definition.is_entity:
                raise InvalidValue(
                    f"child {self.id!r} is an entity, which its first message starts"
                )
            if self.capacity is not None:
                raise InvalidValue(f"child {self.id!r} is a workflow, which has no capacity")
        elif not is_async(start) and not (
            isinstance(start, type) and issubclass(start, Server | pykka.ThreadingActor)
        ):
            raise InvalidValue(
                f"child {self.id!r} must be an async function, a Server class, a workflow, a "
                f"Supervisor or a pykka.ThreadingActor class, not {brief(start)}"
            )
        if self.name is not None:
            check_name(self.name, "a process name")
        if self.capacity is not None:
            whole_number(self.capacity, "capacity")
        if boolean(self.significant, "significant") and self.restart == "permanent":
            raise InvalidValue(
                f"child {self.id!r} is permanent, so it never ends and cannot be significant"
            )
        self.shutdown_seconds()

    @property
    def is_workflow(self) -> bool:
        return getattr(self.start, "_aion_definition", None) is not None

    def shutdown_seconds(self) -> float | None:
        """How long to wait for it after ``"shutdown"``; None to kill it at once."""
        shutdown = self.shutdown
        if shutdown is None:
            return math.inf if isinstance(self.start, Supervisor) else _WORKER_SHUTDOWN_SECONDS
        if isinstance(shutdown, str) and shutdown.strip()[:1].isalpha():
            word = choose(shutdown, ("brutal_kill", "infinity"), "shutdown, if not a duration,")
            return None if word == "brutal_kill" else math.inf
        return math.inf if shutdown == math.inf else to_seconds(shutdown, "shutdown")


@attrs.frozen
class Supervisor:
    """Children, and what to do when they end.

    With more than `max_restarts` restarts `within` that time, the supervisor stops its children
    and exits. Given `on_give_up`, each child has such a budget of its own instead, and one that
    spends it is reported as ``on_give_up(child_id, reason)`` and left down, until `restart_child`
    or a restart of its group.

    `backoff` is the delay before a child's restart, doubling with each further crash up to
    `max_backoff`; or a tenacity wait strategy. It starts over for a child that ran for `within`.
    """

    children: tuple[Child, ...] = attrs.field(default=(), converter=_children)
    strategy: str = attrs.field(default="one_for_one", converter=_strategy)
    max_restarts: int = 1
    within: Duration = 5
    backoff: Duration | tenacity.wait.wait_base | None = None
    max_backoff: Duration = 30
    auto_shutdown: str = attrs.field(default="never", converter=_auto_shutdown)
    on_give_up: Callable[[str, Any], object] | None = None

    def __attrs_post_init__(self) -> None:
        whole_number(self.max_restarts, "max_restarts", least=0)
        if not self.within_seconds():
            raise InvalidValue("within must be more than 0")
        self.wait_strategy()
        if self.on_give_up is not None and (
            not callable(self.on_give_up) or is_async(self.on_give_up)
        ):
            raise InvalidValue(f"on_give_up must be a plain function, not {self.on_give_up!r}")
        if self.strategy == "dynamic" and self.children:
            raise InvalidValue("a dynamic supervisor starts empty; add children with start_child")
        seen = set()
        for child in self.children:
            self.check_child(child)
            if child.id in seen:
                raise InvalidValue(f"two children have the id {child.id!r}")
            seen.add(child.id)

    def check_child(self, child: Child) -> None:
        """Raise if this supervisor could not have that child."""
        if not isinstance(child, Child):
            raise InvalidValue(f"a supervisor's children are aion.Child, not {brief(child)}")
        if child.significant and self.auto_shutdown == "never":
            raise InvalidValue(
                f"child {child.id!r} is significant, so its supervisor needs an auto_shutdown"
            )

    def within_seconds(self) -> float:
        return math.inf if self.within == math.inf else to_seconds(self.within, "within")

    def stop_seconds(self) -> float:
        """How long a stop can take, going by the limits that its children are given here."""
        total = _WORKER_SHUTDOWN_SECONDS if self.strategy == "dynamic" else 0.0
        for child in self.children:
            seconds = child.shutdown_seconds() or 0.0
            if isinstance(child.start, Supervisor):
                seconds = min(seconds, child.start.stop_seconds())
            total += 0.0 if seconds == math.inf else seconds
        return total

    def wait_strategy(self) -> tenacity.wait.wait_base | None:
        cap = to_seconds(self.max_backoff, "max_backoff")
        if self.backoff is None or isinstance(self.backoff, tenacity.wait.wait_base):
            return self.backoff
        first = to_seconds(self.backoff, "backoff")
        # Once its exponent overflows tenacity gives the cap, even for a multiplier of 0.
        return tenacity.wait_exponential(first, max(cap, first)) if first else None


def check_durable(spec: Supervisor) -> None:
    """Raise unless ``ctx.supervise`` can run this tree."""
    if spec.strategy == "dynamic":
        raise InvalidValue(
            "a durable supervisor cannot be dynamic, as nothing can add children to it"
        )
    if spec.on_give_up is not None:
        raise InvalidValue(
            "a durable supervisor cannot store on_give_up; catch SupervisorGaveUp, with a "
            "supervisor for each child that needs a budget of its own"
        )
    for child in spec.children:
        if isinstance(child.start, Supervisor):
            check_durable(child.start)
        elif not child.is_workflow:
            raise InvalidValue(
                f"child {child.id!r} of a durable supervisor must be a workflow or a Supervisor, "
                f"not {brief(child.start)}"
            )
