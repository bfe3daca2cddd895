"""Holding the user's lifespan open, in one task of the loop that async activities use."""

from __future__ import annotations

import asyncio
import inspect
import logging
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

from aion_actors.model.errors import InvalidValue
from aion_actors.runtime.replies import ThreadReply
from aion_actors.runtime.scheduler import Scheduler

logger = logging.getLogger("aion_actors")

LifespanFactory = Callable[[], AbstractAsyncContextManager[Any]]


class Lifespan:
    def __init__(self, scheduler: Scheduler, factory: LifespanFactory) -> None:
        self._scheduler = scheduler
        self._factory = factory
        self._entered: ThreadReply[Any] = ThreadReply()
        self._exited: ThreadReply[None] = ThreadReply()
        self._leave = asyncio.Event()
        self._loop: asyncio.AbstractEventLoop | None = None

    def enter(self) -> Any:
        """Return what the lifespan yields, or raise what it raises."""
        self._scheduler.post(self._scheduler.loop_worker.run, self._hold, self._ended)
        self._entered.wait(None)
        return self._entered.outcome()

    def exit(self, timeout_seconds: float) -> None:
        if self._loop is None:
            return
        # Through the scheduler, so that attempts it has cancelled hear of that first.
        waker = self._loop.call_soon_threadsafe
        self._scheduler.post(self._scheduler.call_soon_on, waker, self._leave.set)
        if not self._exited.wait(timeout_seconds):
            logger.warning("The lifespan did not finish within %g s", timeout_seconds)
        elif self._exited.error is not None:
            logger.error("The lifespan failed on its way out", exc_info=self._exited.error)

    async def _hold(self) -> None:
        manager = self._factory()
        if not isinstance(manager, AbstractAsyncContextManager):
            if inspect.iscoroutine(manager):
                manager.close()
            raise InvalidValue(
                "lifespan must return an async context manager; decorate it with "
                "@contextlib.asynccontextmanager"
            )
        async with manager as deps:
            self._loop = asyncio.get_running_loop()
            self._scheduler.post(self._entered.succeed, deps)
            await self._leave.wait()

    def _ended(self, _: object, error: BaseException | None) -> None:
        if error is None:
            self._exited.succeed(None)
        else:
            self._entered.fail(error)
            self._exited.fail(error)
