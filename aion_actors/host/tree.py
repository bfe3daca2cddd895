"""The engine's own supervision tree.

::

    aion.engine ── aion.workflows ── one supervisor for each type ── its runs
                ── aion.trees ── each tree of the config file
"""

from __future__ import annotations

import logging
from typing import Any

from aion_actors.core.core import Core
from aion_actors.core.policy import Policies, WorkflowPolicy
from aion_actors.model.errors import InvalidValue
from aion_actors.model.limits import MAX_NAME_BYTES
from aion_actors.runtime import mailbox, process, requests
from aion_actors.runtime.exits import brief
from aion_actors.runtime.messages import Cast, is_reason
from aion_actors.runtime.process import Process
from aion_actors.runtime.replies import CallbackReply, Reply
from aion_actors.runtime.scheduler import Scheduler
from aion_actors.runtime.state import Pid
from aion_actors.supervision.rules import Restart, Slot
from aion_actors.supervision.specs import Child, Supervisor
from aion_actors.supervision.supervisor import SupervisorServer
from aion_actors.workflow.registry import Registry

logger = logging.getLogger("aion_actors")

TREES = "aion.trees"
TREE_RESTARTS = 3
"""How many restarts in quick succession a configured tree gets before it stays down."""
_TYPES = "aion.workflows"

# Our own processes lose nothing by a restart, so only a tight loop of crashes is given up on.
_MAX_RESTARTS = 1000
_WITHIN_SECONDS = 1.0
_ROOT_DELAY_SECONDS = 1.0


class _ConfiguredTrees(SupervisorServer):
    """Each tree has a budget of its own here, so no trouble of theirs reaches the workflows."""

    async def init(self, ctx: Process, started: list[Child]) -> None:  # type: ignore[override]
        await super().init(ctx, Supervisor(max_restarts=TREE_RESTARTS, on_give_up=_report_down))
        # There are some only if this supervisor has been restarted.
        for child in started:
            # Unlike `start_child`, this tries again within the budget, and keeps one that fails.
            slot = self._add(child, child.id, child.args)
            slot.pending = Restart([slot])
            await self._restart(slot.pending)

    async def keep_down(self, child: Child, why: str) -> None:
        """Keep a tree that did not start, so that it is shown and can be restarted."""
        self._add(child, child.id, child.args).why_down = why

    def left_down(self, child: Child, reason: object) -> None:
        # One with an auto_shutdown may simply have finished. If it gave up, it has said so.
        finishes = getattr(child.start, "auto_shutdown", "never") != "never"
        _report_down(child.id, reason, logging.WARNING if finishes else logging.CRITICAL)


def _report_down(name: str, reason: object, level: int = logging.CRITICAL) -> None:
    logger.log(
        level,
        "The configured tree %r has exited (%s) and stays down. Workflows carry on. Start it "
        "again with engine.trees.restart_child(%r), or restart the engine",
        name,
        brief(reason),
        name,
    )


class TypeSupervisor(SupervisorServer):
    """The supervisor of one workflow type's runs."""

    has_runs = True

    async def init(  # type: ignore[override]
        self, ctx: Process, core: Core, workflow_type: str, policy: WorkflowPolicy
    ) -> None:
        await super().init(ctx, policy.supervisor(core.crashes.gave_up))
        self._cache = core.cache
        core.cache.supervisor_started(workflow_type, self)

    def restarting(self, slot: Slot, delay_seconds: float) -> None:
        super().restarting(slot, delay_seconds)
        if delay_seconds:
            self._cache.backing_off(slot.id)

    async def start_child(self, child: Child) -> Pid:
        raise InvalidValue("this supervisor's children are runs; use engine.start")

    async def terminate_child(self, id: str) -> None:
        raise InvalidValue("this supervisor's children are runs; use run.terminate or run.pause")


class _TypeSupervisors(SupervisorServer):
    """One child for each type that is loaded, or built in and used. A cast says there are more."""

    async def init(  # type: ignore[override]
        self, ctx: Process, core: Core, registry: Registry, policies: Policies
    ) -> None:
        self._core, self._registry, self._policies = core, registry, policies
        await super().init(ctx, _patient([self._child(each) for each in self._types()]))

    async def handle_cast(self, ctx: Process, message: Any) -> None:
        for name in [each for each in self._types() if each not in self._slots]:
            await self.start_child(self._child(name))

    def _types(self) -> dict[str, None]:
        return dict.fromkeys([*self._registry.names, *self._core.cache.wanted_types])

    def _child(self, workflow_type: str) -> Child:
        name = f"{_TYPES}.{workflow_type}"
        return Child(
            workflow_type,
            TypeSupervisor,
            args=(self._core, workflow_type, self._policies.of(workflow_type)),
            shutdown="infinity",
            name=name if len(name.encode()) <= MAX_NAME_BYTES else None,
        )


class EngineTree:
    """Starts the root, and starts it again should it end while the engine is open."""

    def __init__(
        self, scheduler: Scheduler, registry: Registry, policies: Policies, core: Core
    ) -> None:
        self._scheduler, self._registry = scheduler, registry
        self._workflows = Child(
            "workflows",
            _TypeSupervisors,
            (core, registry, policies),
            shutdown="infinity",
            name=_TYPES,
        )
        self._wanted_types = core.cache.wanted_types
        self._changes_seen = registry.loads
        self._is_closed = False
        self.configured: list[Child] = []

    def start(self, started: Reply[None] | None = None) -> None:
        if self._is_closed:
            return
        trees = Child(
            "trees", _ConfiguredTrees, (self.configured,), shutdown="infinity", name=TREES
        )
        root = _patient([self._workflows, trees])
        state = process.prepare(self._scheduler, SupervisorServer, (root,), None)
        process.launch(state, "aion.engine")
        requests.begin_join(CallbackReply(lambda: self._ended(state.reason)), state)
        if started is not None:
            requests.begin_init_wait(started, state)

    def supervise_new_types(self) -> None:
        """See that each type that has been loaded has a supervisor. Its runs wait until it has."""
        changes = self._registry.loads + len(self._wanted_types)
        if self._changes_seen != changes:
            self._changes_seen = changes
            if (state := self._scheduler.names.get(_TYPES)) is not None:
                mailbox.deliver(state, Cast(None))

    def close(self) -> None:
        self._is_closed = True

    def _ended(self, reason: object) -> None:
        if self._is_closed:
            return
        logger.critical("The engine's root supervisor exited (%s); restarting it", brief(reason))
        delay = 0.0 if is_reason(reason, "killed") else _ROOT_DELAY_SECONDS
        self._scheduler.alarms.after(delay, self.start)


def configured_child(name: str, tree: Supervisor) -> Child:
    """Transient: one that is killed comes back, and one that gives up takes nothing with it."""
    return Child(name, tree, restart="transient", name=name)


def _patient(children: list[Child]) -> Supervisor:
    return Supervisor(children, max_restarts=_MAX_RESTARTS, within=_WITHIN_SECONDS)
