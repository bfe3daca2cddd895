"""Opening and closing an engine."""

from __future__ import annotations

import contextlib
import functools
import logging
import operator
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from typing import Any, Self, Unpack

from aion_actors.engine.cluster.lease import Lease
from aion_actors.engine.cluster.placement import Placement
from aion_actors.engine.config.loading import Config, load_config
from aion_actors.engine.endpoint import Endpoint
from aion_actors.engine.executors.named import Executors
from aion_actors.engine.gateway import BlockingGateway
from aion_actors.engine.lifespan import Lifespan, LifespanFactory
from aion_actors.engine.node import Node
from aion_actors.engine.opened import CLOSING_SECONDS, Location, Opened, check_location
from aion_actors.engine.process_executor import refuse_in_starting_worker
from aion_actors.engine.registry import Registry
from aion_actors.engine.requests import Ping
from aion_actors.engine.settings import SettingValues, check_settings
from aion_actors.engine.tree import TREES, configured_child
from aion_actors.engine.verbs import Verbs
from aion_actors.model.errors import AionError, ChildStartError, Closed, InvalidValue, StoreError
from aion_actors.model.ids import FIRST_SHARD
from aion_actors.model.text import printable
from aion_actors.runtime.blocking import finish
from aion_actors.runtime.clock import Clock
from aion_actors.runtime.messages import Invoke
from aion_actors.runtime.threads import Ticker
from aion_actors.stores.cluster import ClusterStore
from aion_actors.stores.contract import Store
from aion_actors.stores.opening import MEMORY, open_store
from aion_actors.supervision.tree import Runtime, Tree
from aion_actors.workflow.definition import WorkflowCode
from aion_actors.workflow.entity import Entity

logger = logging.getLogger("aion_actors")

_STANDBY_SECONDS = 0.1
_AFTER_FAILURE_SECONDS = 1.0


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
        self._node: Node | None = None
        self._deps = None
        self._runs_trees = False
        with contextlib.ExitStack() as stack:
            stack.enter_context(config.executors.opened())
            store = location if isinstance(location, Store) else open_store(location)
            stack.callback(store.close)
            self.runtime = Runtime(clock=clock, offload_threads=config.settings.offload_threads)
            stack.callback(self.runtime.close, grace)
            endpoint = Endpoint(self.runtime._scheduler, store, config)
            self._attach(endpoint, self._new_gateway(endpoint))
            endpoint.scheduler.client = self.aio
            if config.lifespan is not None:
                held = Lifespan(endpoint.scheduler, config.lifespan)
                self._deps = held.enter()
                stack.callback(held.exit, max(grace, CLOSING_SECONDS))
            if location != MEMORY:
                self._start_polling(stack)
            if isinstance(store, ClusterStore):
                # Until the node has stopped, or its last commits could be fenced off.
                lease = endpoint.lease = Lease(store)
                _keep_ticking(stack, Ticker("aion-lease", lease.keep_up))
            stack.callback(self._stop_node)
            # The users' trees stop first, while they can still use the engine.
            stack.callback(self._stop_trees)
            if endpoint.lease is not None:
                self._join(stack, endpoint.lease)
            elif self._take_over():
                self._start_trees(at_open=True)
            else:
                _keep_ticking(stack, Ticker("aion-standby", self._stand_by))
            self._keep(stack)

    def _new_gateway(self, endpoint: Endpoint) -> BlockingGateway:
        return BlockingGateway(endpoint)

    def _take_over(self) -> bool:
        """Become the store's owner, unless it has one. A `StoreError` allows another try."""
        if self._node is None:
            epoch = self._endpoint.store.acquire(FIRST_SHARD)
            if epoch is None:
                return False
            self._make_node({FIRST_SHARD: epoch})
        finish(self._gateway.call(self._endpoint.become_owner, self._node))
        self._catch_up()
        return True

    def _make_node(self, epochs: dict[int, int]) -> Node:
        node = self._node = Node(self._endpoint, epochs, self._config)
        node.client, node.deps = Verbs(self._gateway), self._deps
        finish(self._gateway.call(node.tree.start))
        return node

    def _catch_up(self) -> None:
        """Wait for what was queued to be recorded. If the store fails, that is tried again."""
        with contextlib.suppress(StoreError):
            finish(self._gateway.ask(Ping()))

    def _stand_by(self) -> float | None:
        if not self._closing.acquire(blocking=False):
            return _STANDBY_SECONDS
        try:
            if self._endpoint.closed or self.is_owner:
                return None
            if not self._take_over():
                return _STANDBY_SECONDS
            logger.info("This engine has taken over its store")
            self._start_trees(at_open=False)
        except StoreError as error:
            logger.error("This engine could not take over, and will keep trying: %s", error)
            return _AFTER_FAILURE_SECONDS
        finally:
            self._closing.release()
        return None

    def _join(self, stack: contextlib.ExitStack, lease: Lease) -> None:
        """Become a node of the cluster, with as much of its share as is free now."""
        node = self._make_node({})
        finish(self._gateway.call(self._endpoint.become_owner, node))
        placement = Placement(lease, self._gateway, node)
        finish(placement.step())
        self._catch_up()
        if FIRST_SHARD in node.shards.owned:
            self._start_trees(at_open=True)
        ticker = Ticker(
            "aion-placement", functools.partial(self._keep_place, placement, lease, node)
        )
        lease.on_doubt = ticker.ring
        _keep_ticking(stack, ticker)

    def _keep_place(self, placement: Placement, lease: Lease, node: Node) -> float | None:
        seconds = placement.pause_seconds
        if not self._closing.acquire(blocking=False):
            return seconds
        try:
            try:
                seconds = finish(placement.step())
            except StoreError as error:
                logger.debug("This node could not look after its shards: %s", error)
            # Once the lease has run out, another node may be running them.
            is_on_duty = lease.covers(FIRST_SHARD, node.epochs.get(FIRST_SHARD))
            if is_on_duty and not self._runs_trees:
                self._start_trees(at_open=False)
            elif self._runs_trees and not is_on_duty:
                self._stop_configured_trees()
        except Closed:
            return None
        except Exception:
            logger.exception("This node failed to look after its shards, and will try again")
            seconds = _AFTER_FAILURE_SECONDS
        finally:
            self._closing.release()
        return seconds

    def _start_trees(self, *, at_open: bool) -> None:
        self._runs_trees = True
        for name, tree in self._config.trees.items():
            child = configured_child(name, tree)
            try:
                self.trees.start_child(child)
            except ChildStartError as error:
                if at_open:
                    raise
                logger.critical(
                    "The configured tree %r did not start at the takeover (%s). Workflows "
                    "carry on. Restart the engine to try it again",
                    name,
                    printable(str(error)),
                )
            else:
                if self._node is not None:
                    self._node.tree.configured.append(child)

    def _stop_trees(self) -> None:
        self.runtime._stop_trees(self._config.settings.shutdown_grace)
        self._stop_configured_trees()

    def _stop_configured_trees(self) -> None:
        grace = max(self._config.settings.shutdown_grace, 1.0)
        configured, self._runs_trees = self._node.tree.configured if self._node else [], False
        while configured:
            child = configured.pop()
            with contextlib.suppress(TimeoutError, AionError):
                for verb in ("terminate_child", "delete_child"):
                    call = Invoke(operator.methodcaller(verb, child.id))
                    self.runtime.call(TREES, call, child.start.stop_seconds() + grace)

    def _stop_node(self) -> None:
        node, call = self._node, self._gateway.call
        try:
            if node is not None:
                with contextlib.suppress(TimeoutError):
                    finish(call(node.drain, timeout_seconds=node.settings.shutdown_grace))
        finally:
            try:
                finish(call(self._endpoint.close, node, timeout_seconds=CLOSING_SECONDS))
            except TimeoutError:
                logger.warning("The engine is closing while something holds its scheduler")
            if node is not None and node.tracing is not None:
                node.tracing.join()


def _keep_ticking(stack: contextlib.ExitStack, ticker: Ticker) -> None:
    ticker.thread.start()
    stack.callback(ticker.close)
