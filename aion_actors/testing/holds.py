"""Work on other threads, which keeps the virtual clock still until it is done or taken for hung."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from aion_actors.host.node import Node
from aion_actors.runtime.dirty import Done, Work
from aion_actors.runtime.replies import Reply
from aion_actors.runtime.scheduler import Scheduler
from aion_actors.testing.mocks import is_mock
from aion_actors.workers.attempt import RunningAttempt
from aion_actors.workers.lifespan import Lifespan

logger = logging.getLogger("aion_actors")

_MOCK_SECONDS = 1.0
_REAL_SECONDS = 10.0
_SURVEY_SECONDS = 0.02

Run = Callable[[Any, Done], Work]


class Holds:
    """For the scheduler's thread only."""

    def __init__(
        self, scheduler: Scheduler, patience_seconds: float | None, on_done: Callable[[], None]
    ) -> None:
        self._on_done = on_done
        self._patience_seconds = patience_seconds
        self._offloaded: dict[object, None] = {}
        # What each attempt last waited for from the engine. Until that comes, it is not working.
        self._parked: dict[RunningAttempt, Reply[Any]] = {}
        self._since: dict[object, float] = {}
        self._hung: set[object] = set()
        # Each attempt's latest heartbeat, and the real time at which we saw that it was new.
        self._beats: dict[RunningAttempt, tuple[float, float]] = {}
        self._next_survey = 0.0
        for worker in (scheduler.offload_pool, scheduler.loop_worker):
            worker.run = self._tracking(worker.run)  # type: ignore[method-assign, assignment]

    def park(self, attempt: RunningAttempt, reply: Reply[Any]) -> None:
        self._parked[attempt] = reply

    def unpark(self, attempt: RunningAttempt, reply: Reply[Any]) -> None:
        """It has stopped waiting, with or without an answer."""
        if self._parked.get(attempt) is reply:
            self._parked[attempt] = Reply()
            self._parked[attempt].succeed(None)

    def any_working(self, node: Node) -> bool:
        """Whether something is running, however long it has been."""
        return any(True for _ in self._working(node))

    def any_holding(self, node: Node) -> bool:
        now = time.monotonic()
        # Looking at them all at every commit would make a fan-out quadratic.
        if now >= self._next_survey:
            self._since = {key: self._since.get(key, now) for key, _ in self._working(node)}
            self._parked = {a: reply for a, reply in self._parked.items() if a.work is not None}
            self._hung &= self._since.keys()
            self._note_beats(node, now)
            self._next_survey = time.monotonic() + _SURVEY_SECONDS
        for key, attempt in self._working(node):
            patience = self._patience(attempt)
            if now - self._since.get(key, now) < patience:
                return True
            if attempt is not None and key not in self._hung:
                self._hung.add(key)
                logger.warning(
                    "Activity %r has run for %g real seconds, so the virtual clock no longer waits "
                    "for it. If it is only slow, give the VirtualEngine more patience=",
                    attempt.activity.name,
                    patience,
                )
        return False

    def keep_beating(self, virtual_seconds: float) -> None:
        """After a jump: an attempt that beats in real time would have gone on doing so."""
        now = time.monotonic()
        for attempt, (_, seen) in self._beats.items():
            awaited = self._parked.get(attempt)
            if (awaited is None or awaited.done) and now - seen < self._patience(attempt) / 2:
                attempt.beat_at = virtual_seconds
                self._beats[attempt] = (virtual_seconds, seen)

    def _note_beats(self, node: Node, now: float) -> None:
        before, self._beats = self._beats, {}
        for _, attempt in self._working(node):
            if attempt is not None and attempt.activity.heartbeat_seconds is not None:
                latest = attempt.beat_at
                beat, seen = before.get(attempt, (latest, -math.inf))
                # While the clock stands still, beats are equal, but each is a reading of its own.
                self._beats[attempt] = (latest, seen if beat is latest else now)

    def _working(self, node: Node) -> Iterator[tuple[object, RunningAttempt | None]]:
        """Each has a key that changes when it begins or resumes, which renews our patience."""
        for token in self._offloaded:
            yield token, None
        for attempt in node.workers.in_the_way():
            yield attempt, attempt
        for attempt in node.workers.unacknowledged.values() if node.workers.running else ():
            work, awaited = attempt.work, self._parked.get(attempt)
            if work is None or getattr(work, "withheld", False):
                continue
            if awaited is None or awaited.done:
                yield (attempt, getattr(work, "_stage", None), awaited), attempt

    def _patience(self, attempt: RunningAttempt | None) -> float:
        if self._patience_seconds is not None:
            return self._patience_seconds
        if attempt is None or attempt.activity.executor == "process":
            return _REAL_SECONDS
        if is_mock(attempt.activity):
            return _MOCK_SECONDS
        # One that has really taken longer than its timeout has earned that timeout.
        timeout = attempt.activity.timeout_seconds or _REAL_SECONDS
        return min(max(timeout, _MOCK_SECONDS), _REAL_SECONDS)

    def _tracking(self, run: Run) -> Run:
        def tracked(function: Any, done: Done) -> Work:
            if isinstance(getattr(function, "__self__", None), RunningAttempt | Lifespan):
                return run(function, done)
            token = object()
            self._offloaded[token] = None

            def finished(value: Any, error: BaseException | None) -> None:
                self._offloaded.pop(token, None)
                done(value, error)
                self._on_done()

            return _Offloaded(run(function, finished), lambda: self._offloaded.pop(token, None))

        return tracked


class _Offloaded:
    def __init__(self, work: Work, forget: Callable[[], object]) -> None:
        self._work = work
        self._forget = forget

    def abandon(self) -> bool:
        self._forget()
        return self._work.abandon()

    def withdraw(self) -> bool:
        if withdrawn := self._work.withdraw():
            self._forget()
        return withdrawn
