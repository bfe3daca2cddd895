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
    """How a `Supervisor` starts one child, and what the child's end means.

    Args:
        id: Its name among its supervisor's children.
        start: An async function, a `Server` class, a workflow, a `Supervisor`, or a
            ``pykka.ThreadingActor`` class.
        args: The arguments that it is started with, each time.
        restart: ``"permanent"`` always restarts it. ``"transient"`` does unless its reason is
            ``"normal"``, ``"shutdown"`` or ``("shutdown", x)``. ``"temporary"`` never does, and
            drops its spec when it ends.
        shutdown: How long it gets to stop before it is killed: a duration, ``"brutal_kill"`` or
            ``"infinity"``. The default is 5 seconds, or no limit for a supervisor.
        name: The name to register it under. For a workflow, its workflow id.
        capacity: The most messages that its mailbox holds.
        significant: Whether its end counts for the supervisor's ``auto_shutdown``.

    Raises:
        InvalidValue: For an unknown option, or options that cannot go together.

    **A workflow** needs a supervisor on ``engine.runtime`` or in the config file. Its id is by
    default the supervisor's name and its own, as in ``"billing.sync"``. `Tree.children` gives only
    a process that stands for the run, so reach the run with ``engine.get``.

    * The supervisor adopts the open run of that id, with the arguments that it began with, or else
      starts one. A new engine forgets the restart counts, and starts every child, even a transient
      one that had completed.
    * A run that completes ends with ``"normal"``, and any other with its `WorkflowFailed`. A stall
      is no end. To have crashes restart it, configure its type with ``give_up = "fail"``.
    * A restart is a new run, without the old one's search attributes or unread signals. A signal
      that comes between the two raises `NotRunning`. ``engine.get(id, run_id)`` gives an earlier
      run until its retention is up, or until a state machine's next snapshot.
    * To stop the child, the supervisor cancels the run, and terminates it after ``shutdown``.
    * The run stays open for the next supervisor when the engine closes, when the trees move to
      another node, and when a supervisor above it is killed. A tree that fails to start stops only
      the runs that it has started itself.

    **A pykka actor** keeps its own thread, and a process stands for it. A call becomes an ``ask``
    and any other message a ``tell``. They are handed over one at a time, so ``capacity`` holds.

    * An error in the constructor or ``on_start`` fails the start, and one in a ``tell`` crashes the
      child. An ``Exception`` in an ``ask`` goes to the caller, and the child lives. ``SystemExit``
      and the like crash the child, and pykka does not stop its other actors.
    * If it is stopped through pykka, even by ``stop_all()``, its reason is ``"normal"``. A
      supervisor that stops it waits for ``on_stop``, up to ``shutdown``.
    * A thread cannot be killed. A killed actor finishes the message in hand and runs ``on_stop``,
      perhaps beside its replacement. One that is stuck keeps Python from exiting, unless it sets
      ``use_daemon_thread``.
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
        """Whether it starts a workflow.

        :meta private:
        """
        return getattr(self.start, "_aion_definition", None) is not None

    def shutdown_seconds(self) -> float | None:
        """How long to wait for it after ``"shutdown"``; None to kill it at once.

        :meta private:
        """
        shutdown = self.shutdown
        if shutdown is None:
            return math.inf if isinstance(self.start, Supervisor) else _WORKER_SHUTDOWN_SECONDS
        if isinstance(shutdown, str) and shutdown.strip()[:1].isalpha():
            word = choose(shutdown, ("brutal_kill", "infinity"), "shutdown, if not a duration,")
            return None if word == "brutal_kill" else math.inf
        return math.inf if shutdown == math.inf else to_seconds(shutdown, "shutdown")


@attrs.frozen
class Supervisor:
    """A list of children, and what to do when they end, by the rules of Erlang/OTP.

    Start it with `Runtime.supervise` or `Context.supervise`, or make it another's `Child`. Children
    start one by one, and stop in reverse. A server has started when its ``init`` returns. A
    function runs to its first wait before the next child starts, and a crash before that is an
    ordinary crash. A restart that fails counts as a restart, and is tried again.

    Args:
        children: Each `Child`, in the order in which they start.
        strategy: ``"one_for_one"`` restarts only the child that ended, ``"rest_for_one"`` also
            those after it, and ``"one_for_all"`` all. A group's restart counts once, drops its
            temporary children, and revives those that had finished. ``"dynamic"`` is one for one,
            but starts empty, adds and removes children in constant time, forgets those that are
            down, and stops them all together under one timeout.
        max_restarts: With more restarts than this in one period, the supervisor stops its children
            and exits with ``"shutdown"``.
        within: The length of that period.
        backoff: A delay before each restart, or a tenacity wait strategy. The delay doubles with
            each crash of the child, and starts over once the child has run for ``within``.
        max_backoff: The most that the delay doubles to.
        auto_shutdown: With ``"any_significant"`` or ``"all_significant"``, the supervisor exits
            when any, or the last, of its significant children ends without a restart.
        on_give_up: Gives each child a restart budget of its own. A child that spends it stays down
            until `Tree.restart_child` or a restart of its group, and ``on_give_up(child_id,
            reason)`` is called on the scheduler's thread.

    Raises:
        InvalidValue: For an unknown option, or two children with one id.

    **In a workflow**, `Context.supervise` runs a tree of workflows and nested supervisors durably.
    It refuses ``"dynamic"`` and ``on_give_up``. A tree that it takes by name from the config file
    must have ``autostart = false``.

    * It returns once no child is running or due to restart, or ``auto_shutdown`` has ended the
      tree. The result is a dict, by child id, of the children whose latest runs completed. A nested
      supervisor's result is another such dict. All the results together must fit
      ``max_value_bytes``, and so must all the arguments.
    * If the call is cancelled or times out, or the workflow ends, the children stop in reverse. The
      tree handles one exit at a time, so restarts wait while any child is being stopped.
    * A child's workflow id is by default its path under the caller's, such as
      ``"order-7.inner.ship"``. If another workflow's run has that id, even one that has ended, the
      child fails to start. At the tree's own start, that raises `ChildFailed`.
    * After continue-as-new, a call with the same tree takes over the one that is running, and a
      call with another replaces it. A tree that has finished by then is run again, so do not
      continue as new while children do one-off work.
    * A retry of the workflow starts the tree with a new budget. Transient and temporary children
      that had completed keep their results, unless the supervisor's own run was terminated.
    * The tree is stored when it starts, so an edit applies only to later trees, and breaks no
      replay. Of a tenacity strategy the first 64 delays are stored, and the last then repeats. A
      restart takes the version that new runs take, unless that refuses the stored arguments and the
      first version is still loaded.
    * The supervisor is a child workflow of the type ``aion.supervisor``, with an id such as
      ``"order-7:supervisor"``. Its query ``"tree"`` gives each child's status, restarts and last
      exit. It takes snapshots, so no history grows with the number of restarts.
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
        """Raise if this supervisor could not have ``child``.

        :meta private:
        """
        if not isinstance(child, Child):
            raise InvalidValue(f"a supervisor's children are aion.Child, not {brief(child)}")
        if child.significant and self.auto_shutdown == "never":
            raise InvalidValue(
                f"child {child.id!r} is significant, so its supervisor needs an auto_shutdown"
            )

    def within_seconds(self) -> float:
        """The period in which restarts are counted.

        :meta private:
        """
        return math.inf if self.within == math.inf else to_seconds(self.within, "within")

    def stop_seconds(self) -> float:
        """How long a stop can take, going by the limits that its children are given here.

        :meta private:
        """
        total = _WORKER_SHUTDOWN_SECONDS if self.strategy == "dynamic" else 0.0
        for child in self.children:
            seconds = child.shutdown_seconds() or 0.0
            if isinstance(child.start, Supervisor):
                seconds = min(seconds, child.start.stop_seconds())
            total += 0.0 if seconds == math.inf else seconds
        return total

    def wait_strategy(self) -> tenacity.wait.wait_base | None:
        """The delays before restarts, or None if there are none.

        :meta private:
        """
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
