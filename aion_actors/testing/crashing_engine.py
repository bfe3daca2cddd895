"""A virtual engine that does the same in every pass, and dies at a chosen commit."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from hashlib import blake2b
from typing import Any

import attrs

from aion_actors.client.catalog import Catalog
from aion_actors.client.gateway import BlockingGateway
from aion_actors.client.readers import Readers
from aion_actors.client.verbs import AsyncVerbs
from aion_actors.config.config import Config
from aion_actors.engine.engine import Engine
from aion_actors.history.chunks import events_of
from aion_actors.host.endpoint import StoreEndpoint
from aion_actors.model.errors import Closed
from aion_actors.model.ids import IdSource
from aion_actors.runtime.dirty import Done, Pool, ThreadPool, Work
from aion_actors.runtime.scheduler import Scheduler, running_scheduler
from aion_actors.stores.contract import Append, Chunk, Commit
from aion_actors.stores.key_state import chunk_place
from aion_actors.stores.memory import MemoryStore
from aion_actors.testing.crash_report import Crash
from aion_actors.testing.engine import VirtualEngine
from aion_actors.testing.holds import Run
from aion_actors.testing.mocks import AnyActivity
from aion_actors.workers.attempt import RunningAttempt
from aion_actors.workflow.retry import Retry


class _SteadyIds(IdSource):
    """A run's seed depends only on who made it, and on how many runs they had made before."""

    def __init__(self, secret: bytes | None) -> None:
        super().__init__(secret)
        self._secret = secret or b""
        self._made: collections.Counter[str] = collections.Counter()

    def new_run(self, now_microseconds: int) -> tuple[bytes, str, bytes]:
        key, run_id, _ = super().new_run(now_microseconds)
        scheduler = running_scheduler()
        label = scheduler.current.label if scheduler and scheduler.current else ""
        maker = label if label.startswith("workflow ") else ""
        self._made[maker] += 1
        name = f"{self._made[maker]} {maker}".encode()
        return key, run_id, blake2b(name, key=self._secret, digest_size=16).digest()

    def copy(self) -> _SteadyIds:
        twin = _SteadyIds(self._secret)
        twin._last, twin._made = self._last, self._made.copy()
        return twin


class _Withheld:
    """An attempt that begins when nothing else is going on, so that no thread decides an order."""

    def __init__(self, attempt: RunningAttempt, begin: Callable[[], Work]) -> None:
        self.attempt = attempt
        self.withheld = True
        self._begin = begin
        self._work: Work | None = None

    def begin(self) -> None:
        self.withheld, self._work = False, self._begin()

    def abandon(self) -> bool:
        return self.withdraw() or self._work is None or self._work.abandon()

    def withdraw(self) -> bool:
        withheld, self.withheld = self.withheld, False
        return withheld


class CrashingEngine(VirtualEngine):
    """At the crash it copies the store. Its old life then starts nothing, and is thrown away."""

    _ids: _SteadyIds
    _polls = False

    def __init__(self, crash: Crash | None, *args: Any, **options: Any) -> None:
        self.crash: Crash | None = None
        """Set once it has happened."""
        self.calls: collections.Counter[tuple[str, str, str, int]] = collections.Counter()
        self._planned = crash
        self._commits = 0
        self._remains: tuple[MemoryStore, _SteadyIds] | None = None
        super().__init__(*args, **options)

    def recover(self) -> bool:
        """If it has crashed, start again from what was durable then, and say so."""
        if self._remains is None:
            return False
        Engine.close(self)
        (store, self._ids), self._remains = self._remains, None
        self._begin(self._config, store)
        return True

    def _id_source(self, secret: bytes | None) -> IdSource:
        return _SteadyIds(secret)

    def _adapt(self, activity: AnyActivity) -> AnyActivity:
        # Jitter would give each pass other times, and a worker process its own order.
        retry = activity._options.get("retry")
        steady = attrs.evolve(retry, jitter=False) if isinstance(retry, Retry) else retry
        return super()._adapt(activity).options(retry=steady, executor="thread")

    def _begin(self, config: Config, data: MemoryStore) -> None:
        self._withheld: collections.deque[_Withheld] = collections.deque()
        self._unreported: collections.deque[Callable[[], None]] = collections.deque()
        self._durable_ids = self._ids.copy()
        super()._begin(attrs.evolve(config, thread_pool=self._thread_pool), data)

    def _new_gateways(
        self, endpoint: StoreEndpoint, catalog: Catalog, readers: Readers
    ) -> tuple[BlockingGateway, AsyncVerbs]:
        gateways = super()._new_gateways(endpoint, catalog, readers)
        loop = endpoint.scheduler.loop_worker
        loop.run = self._withholding(loop.run)  # type: ignore[method-assign, assignment]
        assert endpoint.node is not None
        # Writes to streams wait likewise, or a thread would decide how many commits they take.
        surroundings = endpoint.node.workers.surroundings
        report = surroundings.on_written
        surroundings.on_written = lambda by: self._unreported.append(functools.partial(report, by))
        self._driver.before_jump = self._begin_next
        self._store.before = lambda commit: self._reached(commit, "before")
        return gateways

    def _thread_pool(self, scheduler: Scheduler, name: str, size: int) -> Pool:
        pool = ThreadPool(scheduler, name, size)
        pool.run = self._withholding(pool.run)  # type: ignore[method-assign, assignment]
        return pool

    def _withholding(self, run: Run) -> Run:
        def withhold(function: Any, done: Done) -> Work:
            attempt = getattr(function, "__self__", None)
            if not isinstance(attempt, RunningAttempt):
                return run(function, done)
            self._withheld.append(_Withheld(attempt, functools.partial(run, function, done)))
            return self._withheld[-1]

        return withhold

    def _begin_next(self) -> bool:
        if self._remains is not None:
            self._driver.fail_all(Closed("the engine has crashed"))
            return True
        if self._catch_up():
            return True
        if self._unreported:
            self._unreported.popleft()()
            return True
        while self._withheld:
            work = self._withheld.popleft()
            if work.withheld:
                attempt = work.attempt
                step = (attempt.activity.name, attempt.workflow_id, attempt.idempotency_key)
                self.calls[*step, attempt.attempt] += 1
                work.begin()
                return True
        return False

    def _committed(self, commit: Commit) -> None:
        if self.crash is None:
            self._durable_ids = self._ids.copy()
        self._reached(commit, "after")
        super()._committed(commit)

    def _reached(self, commit: Commit, when: str) -> None:
        self._commits += when == "before"
        planned = self._planned
        if planned is not None and (planned.commit, planned.when) == (self._commits, when):
            chunks = (self._chunk_of(each) for each in commit.appends if each.events)
            names = tuple(type(event).__name__ for chunk in chunks for event in events_of(chunk))
            self.crash = attrs.evolve(planned, events=names)
            self._endpoint.has_crashed = True
            self._remains = (self._store.snapshot(), self._durable_ids)

    def _chunk_of(self, append: Append) -> Chunk:
        keyring, events = self._config.keyring, append.events
        if keyring is not None:
            events = keyring.open(events, chunk_place(append.stream, append.last_seq))
        return Chunk(append.last_seq, events)

    def disarm(self) -> None:
        """Commits made in closing are no part of the run."""
        self._planned = None
