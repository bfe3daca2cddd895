"""All that an engine is opened with, whether from a file or from code."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from aion_actors.core.policy import Policies
from aion_actors.model.queues import Queue
from aion_actors.model.settings import Settings
from aion_actors.protocol.databases import Database
from aion_actors.protocol.schedules import Spec
from aion_actors.runtime.dirty import Pool, ThreadPool
from aion_actors.runtime.scheduler import Scheduler
from aion_actors.stores.contract import Store
from aion_actors.stores.keyring import Keyring
from aion_actors.supervision.specs import Supervisor
from aion_actors.workers.lifespan import LifespanFactory
from aion_actors.workers.named import Executors
from aion_actors.workers.overrides import ActivityOverride, ActivityOverrides
from aion_actors.workflow.activity import Activity
from aion_actors.workflow.interception import Interceptors
from aion_actors.workflow.registry import Registry

Adapt = Callable[[Activity[..., Any]], Activity[..., Any]]


@attrs.frozen
class Config:
    store: str | os.PathLike[str] | Store
    registry: Registry
    settings: Settings
    lifespan: LifespanFactory | None = None
    policies: Policies = attrs.Factory(Policies)
    activities: Mapping[str, ActivityOverride] = attrs.Factory(dict)
    trees: Mapping[str, Supervisor] = attrs.Factory(dict)
    schedules: Mapping[str, Spec] | None = None
    """None without a file, and then the schedules that a file once made are left alone."""
    thread_pool: Callable[[Scheduler, str, int], Pool] = ThreadPool
    """Makes the pool for `def` activities, or for commits to a server, given its name and size."""
    adapt: Adapt | None = None
    """Gives what to run in place of an activity. It then has to apply the overrides itself."""
    executors: Executors = attrs.Factory(Executors)
    durable_trees: Mapping[str, Supervisor] = attrs.Factory(dict)
    """Those that are not started, and that ``ctx.supervise`` takes by name."""
    queues: Mapping[str, Queue] = attrs.Factory(dict)
    uses_workers: bool = True
    """If not, the engine itself runs the activities of queues that are for workers."""
    interceptors: Interceptors = attrs.Factory(Interceptors)
    databases: tuple[Database, ...] = ()
    keyring: Keyring | None = None
    """None for the environment's keys, if it has any."""

    def __attrs_post_init__(self) -> None:
        # Whatever runs or replays the code, it asks the registry how.
        self.registry.check_determinism = self.settings.check_determinism
        self.registry.trees, self.registry.queues = self.durable_trees, self.queues

    def adapter(self) -> Adapt | None:
        return self.adapt or (ActivityOverrides(self.activities).apply if self.activities else None)
