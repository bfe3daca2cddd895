"""Breaking into code that has held the scheduler for too long, from the watchdog's thread."""

from __future__ import annotations

import ctypes
import sys
import threading
import types
from collections.abc import Callable
from typing import Any, TypeVar

from aion_actors.runtime.coroutines import is_ours_or_pythons

T = TypeVar("T")

_set_async_exception = ctypes.pythonapi.PyThreadState_SetAsyncExc


class Overrun(BaseException):
    """Raised in a call that has gone on for too long, and then out of it."""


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
        self._place: str | None = None
        self._stack = ""
        self._shots = 0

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

    def trip(self, call: object, thread_id: int, place: str | None, stack: str) -> None:
        """From the watchdog: raise `Overrun` in `call`, unless that is over."""
        with self._lock:
            self._tripped = True
            if self.running is call:
                if not self._shots:
                    self._place, self._stack = place, stack
                kind = _Relentless if self._shots else Overrun
                self._shots += 1
                _set_async_exception(ctypes.c_ulong(thread_id), ctypes.py_object(kind))

    def _report(self) -> None:
        shots, self._shots = self._shots, 0
        _Chaser.call_off()
        if shots:
            raise Overrun(self._place, self._stack) from None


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
