"""Opening and closing an engine."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import logging
import os
import threading
from collections.abc import Iterable
from typing import Any, Self, Unpack

from aion_actors.engine.config.loading import Config, load_config
from aion_actors.engine.gateway import AwaitingGateway, BlockingGateway
from aion_actors.engine.lifespan import Lifespan, LifespanFactory
from aion_actors.engine.node import Node
from aion_actors.engine.registry import Registry
from aion_actors.engine.settings import SettingValues, check_settings
from aion_actors.engine.tree import TREES, configured_child
from aion_actors.engine.verbs import AsyncVerbs, Verbs
from aion_actors.model.errors import AionError, InvalidValue, StoreError
from aion_actors.runtime.blocking import finish
from aion_actors.runtime.clock import Clock
from aion_actors.runtime.messages import Invoke
from aion_actors.stores.contract import Store
from aion_actors.stores.opening import open_store
from aion_actors.supervision.specs import Child
from aion_actors.supervision.tree import Runtime, Tree
from aion_actors.workflow.definition import WorkflowCode
from aion_actors.workflow.entity import Entity

logger = logging.getLogger("aion_actors")

# How long a step of closing that should be instant may take before we go on without it.
_CLOSING_SECONDS = 5.0


class Engine(Verbs):
    """Runs workflows over a store: a folder's path, or ``":memory:"``.

    It is running once it is made, and carries on every run that the store holds. Use it in
    ``with`` or ``async with``, or call `close`.
    """

    def __init__(
        self,
        store: str | os.PathLike[str] | Store,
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
        if not isinstance(store, str | os.PathLike | Store):
            raise InvalidValue(f"store must be a path or ':memory:', not {type(store).__name__}")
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
        return self.runtime.tree(TREES)

    def _open(self, config: Config, clock: Clock | None) -> None:
        grace = config.settings.shutdown_grace
        self._closing = threading.Lock()
        self._pid = os.getpid()
        with contextlib.ExitStack() as stack:
            store, epochs = _take_over(config.store)
            stack.callback(store.close)
            self.runtime = Runtime(clock=clock, offload_threads=config.settings.offload_threads)
            stack.callback(self.runtime.close, grace)
            node = self._node = Node(self.runtime._scheduler, store, epochs, config)
            self._gateway = BlockingGateway(node)
            super().__init__(self._gateway)
            self.aio = node.scheduler.client = AsyncVerbs(AwaitingGateway(node))
            node.client = Verbs(self._gateway)
            if config.lifespan is not None:
                held = Lifespan(node.scheduler, config.lifespan)
                node.deps = held.enter()
                stack.callback(held.exit, max(grace, _CLOSING_SECONDS))
            stack.callback(self._stop_node)
            finish(self._gateway.ask(node.tree.start))
            finish(self._gateway.ask(node.open))
            # The users' trees stop first, while they can still use the engine.
            for name, tree in config.trees.items():
                child = configured_child(name, tree)
                self.trees.start_child(child)
                node.tree.configured.append(child)
                stack.callback(self._stop_configured, child)
            stack.callback(self.runtime._stop_trees, grace)
            self._resources = stack.pop_all()
        atexit.register(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)

    def close(self) -> None:
        """Stop, giving running activities `shutdown_grace` to finish. No run is cancelled."""
        if os.getpid() != self._pid:
            return
        self._node.scheduler.refuse_to_block("close() from another thread")
        with self._closing:
            atexit.unregister(self.close)
            self._resources.close()

    def _stop_configured(self, child: Child) -> None:
        seconds = child.start.stop_seconds() + max(self._node.settings.shutdown_grace, 1.0)
        stop = Invoke(lambda trees: trees.terminate_child(child.id))
        with contextlib.suppress(TimeoutError, AionError):
            self.runtime.call(TREES, stop, seconds)

    def _stop_node(self) -> None:
        node, ask = self._node, self._gateway.ask
        try:
            with contextlib.suppress(TimeoutError):
                finish(ask(node.drain, timeout_seconds=node.settings.shutdown_grace))
        finally:
            try:
                finish(ask(node.close, timeout_seconds=_CLOSING_SECONDS))
            except TimeoutError:
                logger.warning("The engine is closing while something holds its scheduler")


def _take_over(location: str | os.PathLike[str] | Store) -> tuple[Store, dict[int, int]]:
    """The store, which is now ours to close, and the epoch of each of its shards."""
    store = location if isinstance(location, Store) else open_store(location)
    epochs = {}
    with contextlib.ExitStack() as undo:
        # One that we were handed may be the very one that the other engine is using.
        if store is not location:
            undo.callback(store.close)
        for shard in range(store.shard_count):
            epoch = store.acquire(shard)
            if epoch is None:
                raise StoreError(f"another engine is running on {location}; close that one first")
            undo.callback(store.release, shard)
            epochs[shard] = epoch
        undo.pop_all()
    return store, epochs
