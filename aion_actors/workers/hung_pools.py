"""Noticing that every thread or process for activities is held, while other attempts wait."""

from __future__ import annotations

import itertools
import logging

from aion_actors.model.settings import Settings
from aion_actors.runtime.clock import Clock
from aion_actors.workers.attempt import RunningAttempt
from aion_actors.workers.workers import Workers

logger = logging.getLogger("aion_actors")

_PATIENCE_SECONDS = 60.0


class HungPool:
    """`look` is for the watchdog's thread, and only reads. `executor` is one of the local two."""

    def __init__(self, workers: Workers, clock: Clock, executor: str, settings: Settings) -> None:
        self._workers, self._clock, self._executor = workers, clock, executor
        self._setting = "activity_threads" if executor == "thread" else "activity_processes"
        self._size: int = getattr(settings, self._setting)
        self.problem: str | None = None
        self._holders: list[tuple[RunningAttempt, float]] = []
        self._since = 0.0
        # Bodies that are only slow would otherwise be warned of each time that they change.
        self._has_warned = False

    def look(self) -> None:
        first: list[RunningAttempt] = []
        if self._workers.running > self._size:
            # The pool takes them in order. Should one of these be queued, it has not moved either.
            handed = filter(self._is_in_pool, list(self._workers.unacknowledged.values()))
            first = list(itertools.islice(handed, self._size + 1))
        if len(first) <= self._size:
            self._holders, self.problem, self._has_warned = [], None, False
            return
        holders, now = [(each, each.beat_at) for each in first[:-1]], self._clock.monotonic()
        if holders != self._holders:
            self._holders, self._since, self.problem = holders, now, None
        elif self.problem is None and now - self._since >= _PATIENCE_SECONDS:
            self.problem = problem = (
                f"all {self._size} {self._setting} have been held for {_PATIENCE_SECONDS:g} s by "
                f"attempts that have neither ended nor given a heartbeat, the oldest being "
                f"{_name(first[0])}; others wait, such as {_name(first[-1])}"
            )
            if not self._has_warned:
                self._has_warned = True
                logger.warning(
                    "Activities have stopped: %s. Give the activity a timeout, have it call "
                    "heartbeat() if it is only slow, or raise %s",
                    problem,
                    self._setting,
                )

    def _is_in_pool(self, attempt: RunningAttempt) -> bool:
        activity = attempt.activity
        is_on_loop = self._executor == "thread" and (activity.is_async or attempt.rest is not None)
        is_here = attempt.work is not None and not attempt.is_leased
        return is_here and activity.executor == self._executor and not is_on_loop


def _name(attempt: RunningAttempt) -> str:
    return f"activity {attempt.activity.name!r} of workflow {attempt.workflow_id!r}"
