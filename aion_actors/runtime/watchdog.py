"""Names the code that holds the scheduler, while it is still holding it."""

from __future__ import annotations

import logging
import queue
import sys
import time
from typing import Any

from aion_actors.runtime.coroutines import running_frames, user_line
from aion_actors.runtime.scheduler import Scheduler
from aion_actors.runtime.threads import Envelope, ServiceThread

logger = logging.getLogger("aion_actors")

_PATIENCE_SECONDS = 1.0
_TICK_SECONDS = 0.25


class _TickingInbox:
    """An inbox that makes up a message whenever none has come for a while."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Envelope[Any]] = queue.SimpleQueue()

    def put(self, envelope: Envelope[Any], /) -> None:
        self._queue.put(envelope)

    def get(self) -> Envelope[Any]:
        try:
            return self._queue.get(timeout=_TICK_SECONDS)
        except queue.Empty:
            return Envelope("tick")

    def empty(self) -> bool:
        return self._queue.empty()


class Watchdog(ServiceThread):
    """Samples the scheduler in real time, whatever clock the runtime was given."""

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__("aion-watchdog", _TickingInbox())
        self._scheduler = scheduler
        self._seen: object = None
        self._since: float | None = None

    def on_receive(self, message: object) -> None:
        state = self._scheduler.current
        seen = (self._scheduler.slices, state and state.number)
        if seen != self._seen:
            self._seen, self._since = seen, time.monotonic()
        elif state and self._since and time.monotonic() - self._since >= _PATIENCE_SECONDS:
            self._since = None
            frame = sys._current_frames().get(self._scheduler.actor.thread.ident or 0)
            logger.warning(
                "Process %s has held the scheduler for over a second, at %s. No other process "
                "runs meanwhile: move slow or blocking work to an activity or ctx.offload()",
                state.describe(),
                user_line(running_frames(frame)) or "a step of the engine's own",
            )
