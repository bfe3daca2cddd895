"""Breaking into code that has held the scheduler for too long, from the watchdog's thread."""

from __future__ import annotations

import contextlib
import copy
import ctypes
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from aion_actors.runtime.coroutines import is_ours_or_pythons

T = TypeVar("T")

_set_async_exception = ctypes.pythonapi.PyThreadState_SetAsyncExc


class Overrun(BaseException):
    """Raised in a call that has gone on for too long, and then out of it."""

    short_limit: float | None = None
    """What the call was given in place of the limit, for being in a loop that is known."""


class Block(NamedTuple):
    """A call that has overrun and does not take its `Overrun`, since it is blocked in C."""

    call: object
    overrun: Overrun
    frames: list[types.FrameType]


class TurnTimeout:
    """Marks the calls that may be broken into. They must share no state with the scheduler.

    The watchdog raises `Overrun` in the scheduler's thread only while holding the lock, having
    first set `_tripped` and then seen that the call is still the same. A call that ends sets
    `running` and then reads `_tripped`. So either the watchdog holds back, or the call takes
    the lock and takes the exception, and nothing can land after `call` has returned.
    """

    def __init__(self) -> None:
        self.limit_seconds: float | None = None
        # The call in progress. Each has a new tuple of arguments, which serves as its identity.
        self.running: object = None
        self._tripped = False
        self._lock = threading.Lock()
        self._overrun = Overrun()
        self._shots = 0
        self._block: Block | None = None

    @property
    def block(self) -> Block | None:
        """What blocks the scheduler now. Any thread may read this."""
        block = self._block
        return block if block is not None and block.call is self.running else None

    def call(self, function: Callable[..., T], *args: object) -> T:
        """Call `function` with at least one argument. If it overran, that is raised regardless."""
        try:
            self.running = args
            return function(*args)
        finally:
            self.running = None
            if self._tripped:
                # Python delivers only after a call or in a loop, so there is none before the lock.
                # From 3.14, `with` can deliver once it has the lock and before it would release it.
                try:
                    try:
                        self._lock.acquire()
                    finally:
                        self._tripped = False
                        self._lock.release()
                    if self._shots:
                        _take_pending()
                except Overrun:
                    pass
                self._report()

    def trip(
        self,
        call: object,
        thread_id: int,
        place: str | None,
        stack: str,
        short_limit: float | None = None,
    ) -> None:
        """From the watchdog: raise `Overrun` in `call`, unless that is over."""
        with self._lock:
            self._tripped = True
            if self.running is call:
                if not self._shots:
                    self._overrun = Overrun(place, stack)
                    self._overrun.short_limit = short_limit
                kind = _Relentless if self._shots else Overrun
                self._shots += 1
                _set_async_exception(ctypes.c_ulong(thread_id), ctypes.py_object(kind))
                # Python 3.11 has one flag for all threads' exceptions, and while it is up, a thread
                # with a tracer or a profiler cannot enter a function. A blocked thread would leave
                # it up. Taking one here lowers it, until that thread next has the GIL. This is
                # `_take_pending`, written out since our own thread may be traced.
                try:
                    own_id = ctypes.c_ulong(threading.get_ident())
                    _set_async_exception(own_id, ctypes.py_object(Overrun))
                    while True:
                        pass
                except Overrun:
                    pass

    def give_up_on(self, call: object, frames: list[types.FrameType]) -> None:
        """From the watchdog: `call` has been tripped, and has not ended."""
        with self._lock:
            if self.running is call and self._shots and self._block is None:
                self._block = Block(call, self._overrun, frames)

    @contextlib.contextmanager
    def holding(self) -> Iterator[Block | None]:
        """If this gives a block, the scheduler's thread cannot leave that call meanwhile."""
        with self._lock:
            yield self.block

    def describe(self, overrun: Overrun) -> str:
        """Say what the code did, as the rest of a sentence that begins with it."""
        place = f", at {overrun.args[0]}" if overrun.args[0] else ""
        limit = f"{self.limit_seconds:g} s (max_turn_time)"
        if overrun.short_limit is None:
            return f"ran for over {limit} without waiting{place}"
        return (
            f"ran for over {overrun.short_limit:g} s without waiting{place}, where another run "
            f"has just used up {limit}"
        )

    def _report(self) -> None:
        shots, self._shots = self._shots, 0
        self._block = None
        _Chaser.call_off()
        if shots:
            # A copy, or its traceback would keep the run's frames until the next one.
            raise copy.copy(self._overrun) from None


class _Relentless(Overrun):
    """For code that has caught one, or loops again in a `finally`. Python makes it in there."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        frames = []
        frame: types.FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_code is not TurnTimeout.call.__code__:
            frames.append(frame)
            frame = frame.f_back
        if frame is not None:
            _Chaser.set_on([each for each in frames if not is_ours_or_pythons(each)])


class _Chaser:
    """A frame's trace function that raises at every line, so that no handler gets to run."""

    _hunt = threading.local()

    def __init__(self, frame: types.FrameType) -> None:
        self._frame = frame
        self._raised = False

    @classmethod
    def set_on(cls, frames: list[types.FrameType]) -> None:
        if not hasattr(cls._hunt, "frames"):
            cls._hunt.frames, cls._hunt.tracer = [], sys.gettrace()
        cls._hunt.frames += frames
        for frame in frames:
            frame.f_trace = cls(frame)
        sys.settrace(_ignore)

    @classmethod
    def call_off(cls) -> None:
        if hasattr(cls._hunt, "frames"):
            frames = cls._hunt.frames
            del cls._hunt.frames
            for frame in frames:
                frame.f_trace = None
            sys.settrace(cls._hunt.tracer)

    def __call__(self, frame: types.FrameType, event: str, argument: object) -> Any:
        if event == "line":
            self._raised = True
            del self  # The traceback keeps this frame, and must not keep the chaser.
            raise Overrun
        return self

    def __del__(self) -> None:
        # Python stops tracing when a trace function raises, and then lets go of that function.
        if self._raised and hasattr(self._hunt, "frames"):
            self._frame.f_trace = _Chaser(self._frame)
            sys.settrace(_ignore)


def _take_pending() -> None:
    """Raise `Overrun` here and now, in place of any that is on its way to this thread.

    Clearing it would leave Python 3.11 looking for it at every call and loop from then on.
    """
    _set_async_exception(ctypes.c_ulong(threading.get_ident()), ctypes.py_object(Overrun))
    while True:
        pass


def _ignore(frame: types.FrameType, event: str, argument: object) -> None:
    pass
