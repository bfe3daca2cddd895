"""Opening and closing an engine."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from typing import Any, Self, Unpack

from aion_actors.engine.cluster.membership import Membership
from aion_actors.engine.config.loading import Config, load_config
from aion_actors.engine.endpoint import Endpoint
from aion_actors.engine.executors.named import Executors
from aion_actors.engine.gateway import BlockingGateway
from aion_actors.engine.host import Host, keep_ticking
from aion_actors.engine.lifespan import Lifespan, LifespanFactory
from aion_actors.engine.neighbours import Neighbours
from aion_actors.engine.node import Node
from aion_actors.engine.opened import CLOSING_SECONDS, Location, Opened, check_location
from aion_actors.engine.process_executor import refuse_in_starting_worker
from aion_actors.engine.registry import Registry
from aion_actors.engine.settings import SettingValues, check_settings
from aion_actors.engine.sharing.standby import Standby
from aion_actors.engine.tree import TREES
from aion_actors.model.errors import AionError, InvalidValue
from aion_actors.model.ids import FIRST_SHARD
from aion_actors.runtime.clock import Clock
from aion_actors.stores.cluster import ClusterStore
from aion_actors.stores.contract import Store
from aion_actors.stores.opening import MEMORY, open_store
from aion_actors.supervision.tree import Runtime, Tree
from aion_actors.workflow.definition import WorkflowCode
from aion_actors.workflow.entity import Entity


class Engine(Opened):
    """Runs workflows over a store: a folder's path, ``":memory:"`` or a PostgreSQL URL.

    It is running once it is made, and carries on every run that the store holds. If another engine
    owns the store, this one stands by: it has every verb, and takes over when that one goes. On
    PostgreSQL each engine runs a share. Use it in ``with`` or ``async with``, or call `close`.
    """

    def __init__(
        self,
        store: Location,
        workflows: Iterable[WorkflowCode[Any] | type[Entity]] = (),
        lifespan: LifespanFactory | None = None,
        *,
        clock: Clock | None = None,
        executors: Mapping[str, Executor] | None = None,
        **settings: Unpack[SettingValues],
    ) -> None:
        checked = check_settings(settings)
        registry = Registry(workflows, checked.limits)
        if lifespan is not None and not callable(lifespan):
            raise InvalidValue(f"lifespan must be a function of no arguments, not {lifespan!r}")
        check_location(store)
        lent = Executors.lent(executors)
        self._open(Config(store, registry, checked, lifespan, executors=lent), clock)

    @classmethod
    def from_config(
        cls, path: str | os.PathLike[str] = "aion.toml", *, clock: Clock | None = None
    ) -> Self:
        """Open the engine that a config file describes, with its supervision trees.

        A bad file raises `ConfigError` before anything has started.
        """
        engine = cls.__new__(cls)
        engine._open(load_config(path), clock)
        return engine

    @property
    def trees(self) -> Tree:
        """The supervisor whose children are the trees of the config file."""
        if self._node is None:
            raise AionError("this engine stands by; the trees run in the one that owns the store")
        if FIRST_SHARD not in self._node.shards.owned:
            raise AionError("the trees run on the node that owns shard 0, and this one does not")
        return self.runtime.tree(TREES)

    def _open(self, config: Config, clock: Clock | None) -> None:
        refuse_in_starting_worker()
        grace, location = config.settings.shutdown_grace, config.store
        self._config = config
        with contextlib.ExitStack() as stack:
            stack.enter_context(config.executors.opened())
            store = location if isinstance(location, Store) else open_store(location)
            stack.callback(store.close)
            self.runtime = Runtime(clock=clock, offload_threads=config.settings.offload_threads)
            stack.callback(self.runtime.close, grace)
            endpoint = Endpoint(self.runtime._scheduler, store, config)
            endpoint.neighbours = Neighbours(location)
            stack.enter_context(endpoint.neighbours.joined_by(config.registry))
            self._attach(endpoint, self._new_gateway(endpoint))
            endpoint.scheduler.client = self.aio
            host = self._host = Host(self._gateway, self.runtime, config)
            if config.lifespan is not None:
                held = Lifespan(endpoint.scheduler, config.lifespan)
                host.deps = held.enter()
                stack.callback(held.exit, max(grace, CLOSING_SECONDS))
            if location != MEMORY:
                self._start_polling(stack)
            role: Membership | Standby
            if isinstance(store, ClusterStore):
                role = Membership(host, store, self._closing)
                keep_ticking(stack, role.renewing)
            else:
                role = Standby(host, self._closing)
            stack.callback(self._stop_node)
            # The users' trees stop first, while they can still use the engine.
            stack.callback(host.stop_trees)
            role.begin(stack)
            self._keep(stack)

    @property
    def _node(self) -> Node | None:
        return self._host.node

    def _new_gateway(self, endpoint: Endpoint) -> BlockingGateway:
        return BlockingGateway(endpoint)

    def _stop_node(self) -> None:
        self._host.stop_node()
