"""A real engine, in memory, on a virtual clock."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import math
import os
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any, Self, Unpack

import attrs

from aion_actors.client.catalog import Catalog
from aion_actors.client.gateway import BlockingGateway
from aion_actors.client.readers import Readers
from aion_actors.client.verbs import AsyncVerbs
from aion_actors.config.config import Config
from aion_actors.config.loading import load_config
from aion_actors.engine.engine import Engine
from aion_actors.engine.opened import CLOSING_SECONDS
from aion_actors.history import rows
from aion_actors.host.endpoint import StoreEndpoint
from aion_actors.model.choices import boolean, whole_number
from aion_actors.model.durations import Duration, to_seconds
from aion_actors.model.errors import CannotRun, InvalidValue
from aion_actors.model.ids import IdSource
from aion_actors.model.queues import Queue, by_name
from aion_actors.model.settings import Settings, SettingValues, check_settings
from aion_actors.model.times import to_datetime, to_microseconds
from aion_actors.protocol.databases import Database, check_databases
from aion_actors.runtime.blocking import finish
from aion_actors.runtime.exits import brief
from aion_actors.runtime.replies import Reply
from aion_actors.stores.contract import Commit
from aion_actors.stores.keyring import Keyring, Keys
from aion_actors.stores.memory import MemoryStore
from aion_actors.stores.opening import MEMORY
from aion_actors.stores.sealed import SealedStore
from aion_actors.testing.driver import END_OF_TIME, Driver, VirtualClock
from aion_actors.testing.gateways import (
    VirtualAwaitingGateway,
    VirtualBlockingGateway,
    VirtualGateway,
)
from aion_actors.testing.histories import Workflows, has_ended
from aion_actors.testing.mocks import AnyActivity, Fake, Mocks
from aion_actors.testing.store import WatchedStore
from aion_actors.workers.lifespan import LifespanFactory
from aion_actors.workers.named import Executors
from aion_actors.workers.overrides import ActivityOverrides
from aion_actors.workflow.interception import Interceptors
from aion_actors.workflow.interceptor import Interceptor
from aion_actors.workflow.registry import Registry
from aion_actors.workflow.replaying import replay_runs, stored_runs

# Hibernating at every virtual minute would replay a loop of sleeps once for each of them.
_DEFAULTS = {"hibernate_after": math.inf, "shutdown_grace": 1.0}


class VirtualVerbs(AsyncVerbs):
    """`VirtualEngine.aio`."""

    _gateway: VirtualGateway

    async def settle(self) -> None:
        """Wait until nothing more can happen without time passing."""
        await self._gateway.reach(None)

    async def advance(self, by: Duration | datetime) -> None:
        """Move the clock by a duration or to a time, settling at each deadline on the way."""
        now = self._gateway.driver.clock.wall_microseconds()
        target = (
            to_microseconds(by) if isinstance(by, datetime) else now + round(to_seconds(by) * 1e6)
        )
        if not now <= target <= END_OF_TIME:
            raise InvalidValue(
                f"the clock reads {to_datetime(now)}, and goes neither back nor past the year 9000"
            )
        await self._gateway.reach(target)


class VirtualEngine(Engine):
    """An `Engine` in memory, whose clock jumps while the test waits and nothing else can run.

    The clock moves only in `advance`, and while the test waits for a result, an update or an
    entity's answer. Timers, timeouts, retry delays, heartbeats, rates, schedules and the sleeps of
    processes follow it. A caller's ``timeout=`` is in real seconds. Reading a subscription does not
    move the clock, and the threads of an `EventBus` or a pykka actor do not keep it still.

    A wait raises `Deadlock` after half a second if nothing is running and no deadline is left. One
    with a ``timeout`` waits that out instead, as it must if another thread is to send a signal.

    Args:
        workflows: The workflows and entities to load.
        mocks: A dict from activity to fake. See `mock`.
        start_time: An aware datetime. The default is 2030-01-01 in UTC.
        patience: The real time for which a running attempt keeps the clock still. After that a
            warning is logged and the clock moves on, so that a timeout can fire. By default a mock
            gets 1 s; an activity on a thread or the loop its own ``timeout``, from 1 s up to 10 s;
            and one in a process, or offloaded work, 10 s. An attempt that still gives heartbeats is
            not timed out for lack of them, and a wait lasts as long as an attempt with no timeout.
        max_jumps: How often the clock may jump in one wait before that raises `Deadlock`, as it
            will beside an endless schedule.
        seed: Fixes ids, ``ctx.random`` and ``ctx.uuid()``, but not the jitter of retries.
        check_replay: Whether `close` replays every run.
        lifespan, queues, interceptors, databases, encryption_keys: As for an `Engine`.
        **settings: Those of an `Engine`. Here ``shutdown_grace`` is one second, and runs do not
            hibernate unless ``hibernate_after`` is given.

    Attributes:
        aio: The engine's verbs as coroutines, with `advance` and `settle` among them.
    """

    aio: VirtualVerbs

    def __init__(
        self,
        workflows: Workflows = (),
        mocks: Mapping[AnyActivity, Fake] | None = None,
        start_time: datetime | None = None,
        *,
        lifespan: LifespanFactory | None = None,
        queues: Iterable[Queue] = (),
        interceptors: Iterable[Interceptor] | None = None,
        databases: Iterable[Database] | None = None,
        encryption_keys: Keys | None = None,
        patience: Duration | None = None,
        max_jumps: int = 10_000,
        seed: int | None = None,
        check_replay: bool = True,
        _config: Config | None = None,
        **settings: Unpack[SettingValues],
    ) -> None:
        encryption_keys = Keyring.load(encryption_keys)  # Error reports may show local variables.
        config = _config or _config_of(workflows, lifespan, settings)
        config = attrs.evolve(config, queues={**config.queues, **by_name(queues)})
        config = attrs.evolve(config, uses_workers=False, keyring=encryption_keys)
        if databases is not None:
            config = attrs.evolve(config, databases=check_databases(databases))
        if interceptors is not None:
            config = attrs.evolve(config, interceptors=Interceptors(interceptors))
        if start_time is not None and not isinstance(start_time, datetime):
            raise InvalidValue(f"start_time must be an aware datetime, not {brief(start_time)}")
        if start_time is not None and not 0 <= to_microseconds(start_time) < END_OF_TIME:
            raise InvalidValue("start_time must be between the years 1970 and 9000")
        self._clock = VirtualClock() if start_time is None else VirtualClock(start_time)
        self._mocks = Mocks(mocks)
        self._patience = None if patience is None else to_seconds(patience, "patience")
        self._max_jumps = whole_number(max_jumps, "max_jumps")
        self._check_replay = boolean(check_replay, "check_replay")
        secret = None if seed is None else str(whole_number(seed, "seed", least=0)).encode()
        self._ids = self._id_source(secret and hashlib.sha256(secret).digest())
        self._trial = os.urandom(8)
        self._ended_before: set[str] = set()
        self._blocking: VirtualBlockingGateway | None = None
        # The file's overrides go under a mock, so that its executor is not the mock's.
        self._overrides = ActivityOverrides(config.activities)
        config = attrs.evolve(config, activities={}, adapt=self._adapt, executors=Executors())
        self._begin(config, MemoryStore())

    @classmethod
    def from_config(cls, path: str | os.PathLike[str] = "aion.toml", **options: Any) -> Self:
        """Make the engine of the config file at ``path``, with its trees and schedules.

        It never opens the file's store. ``options`` are the constructor's keywords, except
        ``workflows``. Settings, ``lifespan`` and ``interceptors`` replace the file's.
        """
        config = load_config(path)
        given = {key: options.pop(key) for key in list(options) if key in _SETTINGS}
        if "workflows" in options:
            raise InvalidValue("from_config takes its workflows from the file's modules")
        usual, own = Settings(), config.settings
        values = {**attrs.asdict(own, recurse=False), **attrs.asdict(own.limits)}
        changed = {k: v for k, v in values.items() if k in _SETTINGS and v != getattr(usual, k, v)}
        settings = _settings({**attrs.asdict(own.limits), **changed, **given})
        config.registry.limits = settings.limits
        lifespan = _checked_lifespan(options.pop("lifespan", config.lifespan))
        if unknown := options.keys() - _OPTIONS:
            check_settings({key: options[key] for key in unknown})
        return cls(_config=attrs.evolve(config, settings=settings, lifespan=lifespan), **options)

    @property
    def now(self) -> datetime:
        """The virtual time."""
        return to_datetime(self._clock.wall_microseconds())

    def settle(self) -> None:
        """Wait until nothing more can happen without time passing.

        A run's ``query`` and ``describe`` do this first, and its ``status`` and ``history`` do not.
        This and `advance` wait up to two seconds for each ``run_ended`` of an interceptor.
        """
        finish(self._control.settle())

    def advance(self, by: Duration | datetime) -> None:
        """Move the clock ``by`` a duration or to a time, settling at each deadline on the way.

        Raises:
            InvalidValue: For a time in the past, or after the year 9000.
        """
        finish(self._control.advance(by))

    def mock(self, activity: AnyActivity, fake: Fake | None) -> None:
        """Have later attempts of an activity, and of its ``.options()`` variants, call a fake.

        The fake gets the activity's arguments, rebuilt to the activity's types, and no ``self``. It
        keeps the activity's name, retry policy, timeouts and limits, and runs in the test's
        process.

        Args:
            activity: The activity to replace.
            fake: A ``def``, an ``async def``, a ``unittest.mock`` object or another activity. None
                brings back the activity's own code.

        Raises:
            InvalidValue: If the fake cannot take the activity's arguments.
        """
        self._mocks.set(activity, fake)

    def restart(self, workflows: Workflows | None = None, *, settle: bool = True) -> None:
        """Stop, and start again on the same store and clock.

        Handles go on working, and subscriptions end.

        Args:
            workflows: Other code to start with.
            settle: Whether to `settle` first. If not, running attempts may be cut off and run
                again.
        """
        config = self._config
        if workflows is not None:
            config = attrs.evolve(config, registry=Registry(workflows, config.settings.limits))
        self._gateway.check_open()
        if settle:
            self.settle()
        super().close()
        try:
            if workflows is not None and self._check_replay:
                self._replay_all(ended_only=True)
        finally:
            self._begin(config, self._store)

    def close(self) -> None:
        """Stop, and replay every stored run, unless an error is already leaving ``with``.

        Raises:
            NonDeterminism: For a run whose code does not fit its history.
        """
        super().close()
        check, self._check_replay = self._check_replay, False
        if check and os.getpid() == self._pid:
            self._replay_all()

    def __exit__(self, *exception: object) -> None:
        # What the test has raised is what its author needs to see.
        self._check_replay &= exception[0] is None
        self.close()

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.__exit__, *exception)

    def _id_source(self, secret: bytes | None) -> IdSource:
        return IdSource(secret)

    def _adapt(self, activity: AnyActivity) -> AnyActivity:
        return self._mocks.apply(self._overrides.apply(activity))

    def _begin(self, config: Config, data: MemoryStore) -> None:
        if config.keyring is not None:
            # Bringing in the key takes commits that are no part of the test.
            SealedStore(data.reopen(), config.keyring, for_engine=True).close()
        self._store = WatchedStore(data)
        self._store.after = self._committed
        self._open(attrs.evolve(config, store=self._store), self._clock, self._ids)

    def _new_gateways(
        self, endpoint: StoreEndpoint, catalog: Catalog, readers: Readers
    ) -> tuple[BlockingGateway, AsyncVerbs]:
        """They are the same after a restart, so that handles go on working."""
        self._driver = Driver(endpoint, self._clock, self._patience, self._max_jumps)
        self._driver.before_jump, endpoint.trial = self._catch_up, self._trial
        if self._blocking is None:
            self._blocking = VirtualBlockingGateway(endpoint, catalog, readers)
            self._control = VirtualVerbs(self._blocking)
            self._awaiting = VirtualVerbs(VirtualAwaitingGateway(endpoint, catalog, readers))
        for gateway in (self._blocking, self._awaiting._gateway):
            gateway.bind(endpoint, catalog, readers)
            gateway.driver = self._driver
        return self._blocking, self._awaiting

    def _catch_up(self) -> bool:
        """Nothing is quiet while an outbox has something to deliver."""
        return any(each.catch_up() for each in self._relays)

    def _start_polling(self, stack: contextlib.ExitStack) -> None:
        """Every commit is seen as it is made, and a poller's delay would be in real time."""

    def _committed(self, commit: Commit) -> None:
        post = self._endpoint.scheduler.post
        if commit.posts:
            post(self._node.notice_mail)
        post(self._driver.mark_active)

    def _stop_node(self, *, drain: bool = True) -> None:
        """The grace is only for attempts that may yet end by themselves."""

        def is_busy(reply: Reply[bool]) -> None:
            reply.succeed(self._driver.holds.any_holding(self._node))

        with contextlib.suppress(TimeoutError):
            drain = finish(self._gateway.call(is_busy, timeout_seconds=CLOSING_SECONDS))
        super()._stop_node(drain=drain)

    def _replay_all(self, *, ended_only: bool = False) -> None:
        """A run that has ended is held only to the code that was loaded then."""
        config = self._config
        store = SealedStore(self._store.reopen(), config.keyring)
        for _, workflow_id in rows.each_with_prefix(store, rows.RUNS_OF_TYPE):
            runs = stored_runs(store, workflow_id.decode(), earlier=True)
            if ended_only and not has_ended(runs[-1]):
                runs.pop()
            # Code that was unloaded, or never loaded, has nothing to be checked.
            with contextlib.suppress(CannotRun):
                replay_runs(
                    runs,
                    config.registry,
                    check_arguments=config.settings.check_arguments,
                    skip=self._ended_before,
                )
            if ended_only:
                self._ended_before.update(run.started.run_id for run in runs)


_SETTINGS = SettingValues.__annotations__.keys()
_OPTIONS = {
    "encryption_keys",
    "interceptors",
    "databases",
    "mocks",
    "queues",
    "start_time",
    "patience",
    "max_jumps",
    "seed",
    "check_replay",
}


def _config_of(
    workflows: Workflows, lifespan: LifespanFactory | None, values: Mapping[str, object]
) -> Config:
    settings = _settings(values)
    registry = Registry(workflows, settings.limits)
    return Config(MEMORY, registry, settings, _checked_lifespan(lifespan))


def _settings(values: Mapping[str, object]) -> Settings:
    defaults: dict[str, Any] = {key: each for key, each in _DEFAULTS.items() if key not in values}
    return attrs.evolve(check_settings(values), **defaults)


def _checked_lifespan(lifespan: LifespanFactory | None) -> LifespanFactory | None:
    if lifespan is not None and not callable(lifespan):
        raise InvalidValue(f"lifespan must be a function of no arguments, not {lifespan!r}")
    return lifespan
