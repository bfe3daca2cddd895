"""Running a command's coroutines, so that Ctrl-C ends them quietly at any moment."""

from __future__ import annotations

import asyncio
import signal
from collections.abc import Coroutine
from typing import Any, TypeVar

from aion_actors.runtime.replies import SIGNAL_CHECK_SECONDS

T = TypeVar("T")


def complete(work: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run`, which by itself can sleep through Ctrl-C, or be left with half a loop."""
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        return asyncio.run(work)
    interruption = _Interruption()
    signal.signal(signal.SIGINT, interruption.handle)
    try:
        return asyncio.run(interruption.guard(work))
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if interruption.came:
            raise KeyboardInterrupt


class _Interruption:
    def __init__(self) -> None:
        self.came = False
        self._task: asyncio.Task[Any] | None = None

    def handle(self, number: int, frame: object) -> None:
        """The first cancels the work. The second is for work that is blocking the loop."""
        if self.came:
            raise KeyboardInterrupt
        self.came = True
        if self._task is not None:
            self._task.get_loop().call_soon_threadsafe(self._task.cancel)

    async def guard(self, work: Coroutine[Any, Any, T]) -> T:
        self._task = asyncio.current_task()
        try:
            if self.came:
                raise asyncio.CancelledError
            _keep_waking(asyncio.get_running_loop())
            return await work
        finally:
            self._task = None


def _keep_waking(loop: asyncio.AbstractEventLoop) -> None:
    loop.call_later(SIGNAL_CHECK_SECONDS, _keep_waking, loop)
