"""Opening and closing an engine."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from typing import Any, Self, Unpack

import attrs

# No public name is left to be imported in a turn, or after a deploy has replaced the files.
import aion_actors.engine.client
import aion_actors.engine.worker
import aion_actors.events
import aion_actors.runtime.bus
import aion_actors.workflow.state_machine  # noqa: F401
from aion_actors.client.catalog import Catalog
from aion_actors.client.neighbours import Neighbours
from aion_actors.client.supervised_run import EngineRuns
from aion_actors.client.verbs import Verbs
from aion_actors.config.config import Config
from aion_actors.config.loading import load_config
from aion_actors.engine.opened import (
    CLOSING_SECONDS,
    Location,
    Opened,
    check_location,
    with_tracing,
)
from aion_actors.host.blocked_turns import BlockedTurns
from aion_actors.host.circles import Circles
from aion_actors.host.configured_trees import ConfiguredTrees
from aion_actors.host.endpoint import StoreEndpoint
from aion_actors.host.membership import Membership
from aion_actors.host.node import Node
from aion_actors.host.tree import TREES
from aion_actors.model.errors import AionError, Closed, InvalidValue
from aion_actors.model.ids import FIRST_SHARD, IdSource
from aion_actors.model.queues import Queue, by_name
from aion_actors.model.settings import SettingValues, check_settings
from aion_actors.protocol.databases import Database, check_databases
from aion_actors.runtime.blocking import finish
from aion_actors.runtime.clock import Clock
from aion_actors.runtime.threads import keep_ticking
from aion_actors.stores.contract import Store
from aion_actors.stores.keyring import Keyring, Keys
from aion_actors.stores.opening import MEMORY, open_store
from aion_actors.stores.sealed import SealedStore
from aion_actors.supervision.tree import Runtime, Tree
from aion_actors.workers.hung_pools import HungPool
from aion_actors.workers.lifespan import Lifespan, LifespanFactory
from aion_actors.workers.named import Executors
from aion_actors.workers.process_executor import refuse_in_starting_worker
from aion_actors.workflow.definition import WorkflowCode
from aion_actors.workflow.entity import Entity
from aion_actors.workflow.interception import Interceptors
from aion_actors.workflow.interceptor import Interceptor
from aion_actors.workflow.registry import Registry

logger = logging.getLogger("aion_actors")


class Engine(Opened):
    """Runs workflows, and keeps their progress in a store.

    The engine is running once it is made. Use it in ``with`` or ``async with``, or call `close`.
    Any thread may call its methods, which block until what they do is durable. ``engine.aio`` has
    the same methods as coroutines, and they return an `AsyncRun` in place of a `Run`.

    On opening, it replays the runs that have work to do and tries stalled runs again, except those
    that stalled for ``max_turn_time`` or ``max_activity_crashes``. An open run whose workflow is
    not loaded is reported and kept. If it is woken, it stalls until the code is loaded.

    If another engine owns the folder, this one is a *standby*: it works as a `Client`, and takes
    over when the owner closes or dies, which it checks ten times a second. Calls that other
    processes have under way are answered by the next owner, and take effect once. On PostgreSQL,
    every engine runs a share of the workflows.

    If a commit fails, as on a full disk, its callers get `StoreError` and can repeat the call with
    the same ``id`` or ``key``. The runs go on by themselves when the store works again.

    The engine logs under ``aion_actors``. It configures no logging and installs no signal handlers.
    In a child of ``os.fork()``, an inherited engine, client, runtime, started bus or subscription
    raises `Closed`, and closing it does nothing. An activity may use ``multiprocessing``, but a
    child that it forks has no ``client``, and ends when it leaves the activity.

    Args:
        store: A folder's path, a PostgreSQL URL or ``":memory:"``.
        workflows: The workflows and entities that it runs.
        lifespan: A function that returns an async context manager. Every engine, a standby too,
            enters it on the async activities' loop before any run moves, and leaves it on closing.
            Activities get its value as `ActivityContext.deps`.
        clock: A `ManualClock`, for time that moves only when it is told to.
        executors: The executors that activities can name.
        queues: Each `Queue` that runs and activities can wait in.
        interceptors: Each `Interceptor`, the outermost first.
        databases: Each `sql.Database` whose outbox it delivers. Give every engine the same list.
        encryption_keys: See `generate_key`. The default is ``AION_ENCRYPTION_KEYS``.
        **settings: Any of the :ref:`settings <settings>`.

    Attributes:
        runtime: The `Runtime` underneath. The runs and their supervisors are ordinary processes in
            it, and killing one loses nothing.
        queues: The verbs on queues.
        schedules: The verbs on schedules.

    Raises:
        InvalidValue: An argument or a setting is wrong.
        StoreError: The store cannot be opened.
        EncryptionKeyError: The store needs a key that was not given.
    """

    _polls = True
    """Whether outboxes are read as real time passes."""

    def __init__(
        self,
        store: Location,
        workflows: Iterable[WorkflowCode[Any] | type[Entity]] = (),
        lifespan: LifespanFactory | None = None,
        *,
        clock: Clock | None = None,
        executors: Mapping[str, Executor] | None = None,
        queues: Iterable[Queue] = (),
        interceptors: Iterable[Interceptor] = (),
        databases: Iterable[Database] = (),
        encryption_keys: Keys | None = None,
        **settings: Unpack[SettingValues],
    ) -> None:
        encryption_keys = Keyring.load(encryption_keys)  # Error reports may show local variables.
        checked = check_settings(settings)
        registry = Registry(workflows, checked.limits)
        if lifespan is not None and not callable(lifespan):
            raise InvalidValue(f"lifespan must be a function of no arguments, not {lifespan!r}")
        check_location(store)
        lent = Executors.lent(executors)
        self._open(
            Config(
                store,
                registry,
                checked,
                lifespan,
                executors=lent,
                queues=by_name(queues),
                interceptors=Interceptors(interceptors),
                databases=check_databases(databases),
                keyring=encryption_keys,
            ),
            clock,
        )

    @classmethod
    def from_config(
        cls,
        path: str | os.PathLike[str] = "aion.toml",
        *,
        clock: Clock | None = None,
        encryption_keys: Keys | None = None,
    ) -> Self:
        """Open the engine that a :doc:`config file </reference/configuration>` describes.

        It returns once the supervision trees of the file at ``path`` have started. ``clock`` and
        ``encryption_keys`` are as for `Engine`.

        Raises:
            ConfigError: The file is wrong. Nothing has started.
        """
        encryption_keys = Keyring.load(encryption_keys)
        engine = cls.__new__(cls)
        engine._open(attrs.evolve(load_config(path), keyring=encryption_keys), clock)
        return engine

    @property
    def trees(self) -> Tree:
        """The supervisor whose children are the trees of the config file.

        A tree that gives up, or fails to start after a takeover, is logged as critical and stays
        down until `Tree.restart_child` revives it. Workflows carry on meanwhile. The trees stop
        first when the engine closes.

        They run only in the engine that owns the store, or on PostgreSQL shard 0. Elsewhere this
        raises `AionError`. A node stops them when a fifth of its lease is left. Two nodes can run
        them for a moment after a frozen one wakes, and for up to a lease if one loses its sessions
        and cannot reconnect.
        """
        if not self._endpoint.is_node:
            raise AionError("this engine stands by; the trees run in the one that owns the store")
        if FIRST_SHARD not in self._node.owned:
            raise AionError("the trees run on the node that owns shard 0, and this one does not")
        return self.runtime.tree(TREES)

    def _open(self, config: Config, clock: Clock | None, ids: IdSource | None = None) -> None:
        refuse_in_starting_worker()
        settings, location, ids = config.settings, config.store, ids or IdSource()
        self._config, grace = config, settings.shutdown_grace
        keyring = Keyring.load(config.keyring)
        with contextlib.ExitStack() as stack:
            stack.enter_context(config.executors.opened())
            store = location if isinstance(location, Store) else open_store(location)
            if keyring is not None or store is not location:
                store = SealedStore(store, keyring, for_engine=True)
            stack.callback(store.close)
            self.runtime = Runtime(clock=clock, offload_threads=settings.offload_threads)
            stack.callback(self._close_runtime, grace)
            scheduler, neighbours = self.runtime._scheduler, Neighbours(location)
            endpoint = StoreEndpoint(scheduler, store, config.registry, ids)
            node = self._node = endpoint.node = Node(
                scheduler, store, config, ids, endpoint.lease, endpoint.subscriptions
            )
            stack.enter_context(neighbours.joined_by(config.registry))
            catalog = Catalog(endpoint, neighbours, is_engine=True)
            interceptors = with_tracing(config.interceptors, settings.tracing)
            self._attach(stack, endpoint, catalog, interceptors)
            scheduler.runs = EngineRuns(self.aio._gateway)
            scheduler.client, surroundings = self.aio, node.workers.surroundings
            surroundings.client, surroundings.store = Verbs(self._gateway), location
            surroundings.interceptors = interceptors
            if config.lifespan is not None:
                held = Lifespan(scheduler, config.lifespan)
                surroundings.deps = held.enter()
                stack.callback(lambda: held.exit(self._closing_wait(max(grace, CLOSING_SECONDS))))
            if location != MEMORY:
                self._start_polling(stack)
            trees = ConfiguredTrees(self.runtime, config.trees, node.tree.configured, grace)
            membership = Membership(endpoint, node, self._gateway, trees, grace, self._closing)
            membership.keep_lease(stack)
            stack.callback(self._stop_node)
            # The users' trees stop first, while they can still use the engine.
            stack.callback(self._unless_blocked, trees.stop)
            stack.callback(self._unless_blocked, lambda: self.runtime._stop_trees(grace))
            self._watch_for_stops(stack, store)
            try:
                finish(self._gateway.call(node.tree.start))
                membership.begin(stack)
                self._relays = [
                    stack.enter_context(
                        contextlib.closing(each._attach(self._gateway, self._polls))
                    )
                    for each in config.databases
                ]
            finally:
                stack.callback(setattr, scheduler, "is_closing", True)
            self._keep(stack)

    def _watch_for_stops(self, stack: contextlib.ExitStack, store: Store) -> None:
        node, clock = self._node, self.runtime._scheduler.clock
        node.inspector.pools = pools = [
            HungPool(node.workers, clock, executor, self._config.settings)
            for executor in ("thread", "process")
        ]
        circles, turns = Circles(store, node), BlockedTurns(self._endpoint, node)
        keep_ticking(stack, circles.ticker)
        stack.callback(turns.wait_out_turn)
        self.runtime._watchdog.duties += [turns.look, circles.look, *(each.look for each in pools)]

    def _is_blocked(self) -> bool:
        return self.runtime._scheduler.turn_timeout.block is not None

    def _closing_wait(self, seconds: float) -> float:
        """Return how long closing may wait for the scheduler."""
        return 0.0 if self._is_blocked() else seconds

    def _unless_blocked(self, stop: Callable[[], None]) -> None:
        if not self._is_blocked():
            stop()

    def _close_runtime(self, grace: float) -> None:
        if self._is_blocked():
            self.runtime._trees.clear()  # One of them may be allowed for ever to stop.
        self.runtime.close(self._closing_wait(grace))

    def _stop_node(self, *, drain: bool = True) -> None:
        node, call, grace = self._node, self._gateway.call, self._config.settings.shutdown_grace
        try:
            if drain:
                with contextlib.suppress(TimeoutError, Closed):
                    finish(call(node.drain, timeout_seconds=self._closing_wait(grace)))
        finally:
            try:
                seconds = self._closing_wait(CLOSING_SECONDS)
                finish(call(self._endpoint.close, timeout_seconds=seconds))
            except TimeoutError:
                logger.warning("The engine is closing while something holds its scheduler")
            except Closed:
                pass  # Its runtime has gone first, and all the node's work with it.
            node.observers.join()
