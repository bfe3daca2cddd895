"""Opening and closing an engine."""

from __future__ import annotations

import contextlib
import logging
import operator
import os
from collections.abc import Iterable
from typing import Any, Self, Unpack

from aion_actors.engine.config.loading import Config, load_config
from aion_actors.engine.endpoint import Endpoint
from aion_actors.engine.gateway import BlockingGateway
from aion_actors.engine.lifespan import Lifespan, LifespanFactory
from aion_actors.engine.node import Node
from aion_actors.engine.opened import CLOSING_SECONDS, Location, Opened, check_location
from aion_actors.engine.process_executor import refuse_in_starting_worker
from aion_actors.engine.registry import Registry
from aion_actors.engine.requests import Ping
from aion_actors.engine.settings import SettingValues, check_settings
from aion_actors.engine.sharing.messages import SHARD
from aion_actors.engine.tree import TREES, configured_child
from aion_actors.engine.verbs import Verbs
from aion_actors.model.errors import AionError, ChildStartError, InvalidValue, StoreError
from aion_actors.model.text import printable
from aion_actors.runtime.blocking import finish
from aion_actors.runtime.clock import Clock
from aion_actors.runtime.messages import Invoke
from aion_actors.runtime.threads import Ticker
from aion_actors.stores.contract import Store
from aion_actors.stores.opening import MEMORY, open_store
from aion_actors.supervision.specs import Supervisor
from aion_actors.supervision.tree import Runtime, Tree
from aion_actors.workflow.definition import WorkflowCode
from aion_actors.workflow.entity import Entity

logger = logging.getLogger("aion_actors")

_STANDBY_SECONDS = 0.1
_AFTER_FAILURE_SECONDS = 1.0


class Engine(Opened):
    """Runs workflows over a store: a folder's path, or ``":memory:"``.

    It is running once it is made, and carries on every run that the store holds. If another engine
    owns the store, this one stands by: it has every verb, and takes over when that one goes. Use it
    in ``with`` or ``async with``, or call `close`.
    """

    def __init__(
        self,
        store: Location,
        workflows: Iterable[WorkflowCode[Any] | type[Entity]] = (),
        lifespan: LifespanFactory | None = None,
        *,
        clock: Clock | None = None,
        **settings: Unpack[SettingValues],
    ) -> None:
        checked = check_settings(settings)
        registry = Registry(workflows, checked.limits)
        if lifespan is not None and not callable(lifespan):
            raise InvalidValue(f"lifespan must be a function of no arguments, not {lifespan!r}")
        check_location(store)
        self._open(Config(store, registry, checked, lifespan), clock)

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
        return self.runtime.tree(TREES)

    def _open(self, config: Config, clock: Clock | None) -> None:
        refuse_in_starting_worker()
        grace, location = config.settings.shutdown_grace, config.store
        self._config = config
        self._node: Node | None = None
        self._deps = None
        with contextlib.ExitStack() as stack:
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
            stack.callback(self._stop_node)
            # The users' trees stop first, while they can still use the engine.
            stack.callback(self._stop_trees)
            if self._take_over():
                for name, tree in config.trees.items():
                    self._start_tree(name, tree)
            else:
                standby = Ticker("aion-standby", self._stand_by)
                standby.thread.start()
                stack.callback(standby.close)
            self._keep(stack)

    def _new_gateway(self, endpoint: Endpoint) -> BlockingGateway:
        return BlockingGateway(endpoint)

    def _take_over(self) -> bool:
        """Become the store's owner, unless it has one. A `StoreError` allows another try."""
        endpoint, gateway = self._endpoint, self._gateway
        if self._node is None:
            epoch = endpoint.store.acquire(SHARD)
            if epoch is None:
                return False
            self._node = Node(endpoint, {SHARD: epoch}, self._config)
            self._node.client, self._node.deps = Verbs(gateway), self._deps
            finish(gateway.call(self._node.tree.start))
        finish(gateway.call(endpoint.become_owner, self._node))
        # Wait for what was queued to be recorded. If the store fails, that is tried again anyway.
        with contextlib.suppress(StoreError):
            finish(gateway.ask(Ping()))
        return True

    def _stand_by(self) -> float | None:
        if not self._closing.acquire(blocking=False):
            return _STANDBY_SECONDS
        try:
            if self._endpoint.closed or self.is_owner:
                return None
            if not self._take_over():
                return _STANDBY_SECONDS
            logger.info("This engine has taken over its store")
            for name, tree in self._config.trees.items():
                try:
                    self._start_tree(name, tree)
                except ChildStartError as error:
                    logger.critical(
                        "The configured tree %r did not start at the takeover (%s). Workflows "
                        "carry on. Restart the engine to try it again",
                        name,
                        printable(str(error)),
                    )
        except StoreError as error:
            logger.error("This engine could not take over, and will keep trying: %s", error)
            return _AFTER_FAILURE_SECONDS
        finally:
            self._closing.release()
        return None

    def _start_tree(self, name: str, tree: Supervisor) -> None:
        child = configured_child(name, tree)
        self.trees.start_child(child)
        if self._node is not None:
            self._node.tree.configured.append(child)

    def _stop_trees(self) -> None:
        grace = self._config.settings.shutdown_grace
        self.runtime._stop_trees(grace)
        for child in reversed(self._node.tree.configured if self._node else ()):
            stop = Invoke(operator.methodcaller("terminate_child", child.id))
            with contextlib.suppress(TimeoutError, AionError):
                self.runtime.call(TREES, stop, child.start.stop_seconds() + max(grace, 1.0))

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
