"""An answer that the scheduler owes to a thread, an asyncio task or a process."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from aion_actors.runtime.dispatcher import Dispatcher
from aion_actors.runtime.state import ProcessState

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")

# Python runs signal handlers on the main thread, which is not woken by a signal that comes just
# before it blocks, or that another thread receives. So it blocks for no longer than this.
SIGNAL_CHECK_SECONDS = 0.25
_LONGEST_WAIT_SECONDS = 86_400.0


class Reply(Generic[T]):
    """Settled once, on the scheduler's thread. This base class has nobody to tell."""

    __slots__ = ("done", "error", "value")

    value: T

    def __init__(self) -> None:
        self.done = False
        self.error: BaseException | None = None

    def succeed(self, value: T) -> None:
        if not self.done:
            self.value = value
            self.done = True
            self._notify()

    def fail(self, error: BaseException) -> None:
        if not self.done:
            self.error = error
            self.done = True
            self._notify()

    def settle(self, value: T, error: BaseException | None) -> None:
        if error is None:
            self.succeed(value)
        else:
            self.fail(error)

    def outcome(self) -> T:
        """Return the value or raise the error."""
        if self.error is not None:
            raise self.error
        return self.value

    def _notify(self) -> None:
        pass


class CallbackReply(Reply[Any]):
    """Calls a function, which must not raise, however it is settled."""

    __slots__ = ("_callback",)

    def __init__(self, callback: Callable[[], object]) -> None:
        super().__init__()
        self._callback = callback

    def _notify(self) -> None:
        self._callback()


class ThreadReply(Reply[T]):
    """For a thread that blocks on it."""

    __slots__ = ("_lock",)

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.Lock()
        self._lock.acquire()

    def wait(self, timeout_seconds: float | None) -> bool:
        """Block until it is settled, and say whether it is."""
        left = math.inf if timeout_seconds is None else timeout_seconds
        deadline, longest = time.monotonic() + left, SIGNAL_CHECK_SECONDS
        while not self._lock.acquire(timeout=min(left, longest)):
            if (left := deadline - time.monotonic()) <= 0:
                return False
            if threading.current_thread() is not threading.main_thread():
                longest = _LONGEST_WAIT_SECONDS
        return True

    def _notify(self) -> None:
        self._lock.release()


class LoopReply(Reply[T]):
    """For an asyncio task, which awaits `settled`."""

    __slots__ = ("_scheduler", "settled")

    def __init__(self, scheduler: Dispatcher, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__()
        self._scheduler = scheduler
        self.settled: asyncio.Future[None] = loop.create_future()

    def release(self) -> None:
        """On the loop's thread: let the task go on."""
        if not self.settled.done():
            self.settled.set_result(None)

    def _notify(self) -> None:
        self._scheduler.call_soon_on(self.settled.get_loop().call_soon_threadsafe, self.release)


class ProcessReply(Reply[Any]):
    """For a parked process. It bypasses the mailbox, so no backlog slows it."""

    __slots__ = ("_state",)

    def __init__(self, state: ProcessState) -> None:
        super().__init__()
        self._state = state

    def _notify(self) -> None:
        self._state.scheduler.wake(self._state)


class ForeignReply(ProcessReply):
    """For a process that may be of another runtime than the one that settles it."""

    __slots__ = ()

    def _notify(self) -> None:
        scheduler = self._state.scheduler
        scheduler.post(scheduler.wake, self._state)
