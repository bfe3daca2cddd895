"""Stalling a run whose code makes a call that a replay could not repeat.

A profile function sees each call of a built-in function before it is made. It is set only on the
thread that runs the workflow, and only while it does. Debuggers and coverage use other hooks.

It does not see:

* Calls that C code makes, as in `functools.partial(time.time)()`. A pydantic factory that is itself
  in C, such as `datetime.now`, is seen in `Model(...)` but not in `model_validate`.
* Validators and default factories that run while a stored value is rebuilt.
* Further calls while the code unwinds from a refused one, as in a `finally` block.
* Anything but a plain call of an activity, while another profiler holds `sys.setprofile`.

From Python 3.12, setting the hook makes the interpreter prepare functions again in all threads, so
a watched turn costs other code a little too.
"""

from __future__ import annotations

import functools
import gc
import re
import sys
from collections.abc import Callable, Container
from types import FrameType, TracebackType
from typing import Any, Protocol, TypeVar

from aion_actors.model.errors import CannotRun
from aion_actors.nif.context import RunContext
from aion_actors.nif.custom import NifCall
from aion_actors.nif.event_loop import RunLoop
from aion_actors.runtime.coroutines import Dropped, is_ours_or_pythons
from aion_actors.workflow import unsafe_calls
from aion_actors.workflow.projects import is_library, package_of
from aion_actors.workflow.unsafe_calls import NAMES, Hazard

T = TypeVar("T")

# Whatever is done on behalf of these packages leaves the workflow's decisions alone.
_EXCUSED = frozenset(
    {
        *("logging", "warnings", "_py_warnings", "structlog", "loguru", "rich"),
        *("sentry_sdk", "opentelemetry"),
        *("importlib", "_frozen_importlib", "zipimport", "encodings"),
        *("traceback", "linecache", "inspect", "_pytest", "coverage"),
        *("bdb", "pdb", "ipdb", "pudb"),
        *("debugpy", "pydevd", "_pydevd_bundle", "_pydevd_frame_eval", "_pydev_bundle"),
        # These read data files that do not change, or ask the clock only for its zone.
        *("zoneinfo", "_strptime", "gettext", "mimetypes", "platform", "sysconfig"),
        # One seeds a generator only to replace its state; the other acts for the collector.
        *("copy", "weakref"),
    }
)
# These build the project's own classes, so what they call is the project's doing.
_CLASS_BUILDERS = ("pydantic", "attr", "attrs")
# The parts of this package that call workflow code. The rest call clocks, validators and so on.
_DRIVERS = (
    *("aion_actors.workflow.", "aion_actors.nif.", "aion_actors.runtime.coroutines"),
    "aion_actors.integrations.",
)


class UnsafeCall(CannotRun):
    """Workflow code has come to a call that is not deterministic, or that blocks."""

    def __init__(self, call: str, hazard: Hazard, location: str) -> None:
        super().__init__(
            f"{call} at {location} {hazard.problem}. Use {hazard.advice} instead, and restart "
            "the engine. The setting check_determinism turns this check off"
        )
        self.location = location


class Guard(Protocol):
    """Calls a function that runs the workflow code of `process`."""

    def __call__(self, process: RunContext, function: Callable[..., T], *args: Any) -> T: ...


def unguarded(process: RunContext, function: Callable[..., T], *args: Any) -> T:
    """The guard of an engine whose check is off."""
    return function(*args)


def guarded(process: RunContext, function: Callable[..., T], *args: Any) -> T:
    """The guard of code that can do no worse than call an activity, which says so itself.

    Its frame on the stack is what shows that workflow code is running, and whose.
    """
    try:
        result = function(*args)
    except Dropped:
        if process.fault is None:
            raise
    if process.fault is not None:
        raise process.fault
    return result


def watching(own_packages: Container[str]) -> Guard:
    """The guard of any other code."""

    def on_event(frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call":
            if function.__name__ in NAMES:
                hazard = unsafe_calls.hazard_of(function)
                if hazard is not None and not unsafe_calls.is_safe_here(function, frame):
                    _refuse(_name_of(function), hazard, frame, own_packages)
        elif event == "return" and frame.f_code.co_name == "__init__":
            for factory in unsafe_calls.hidden_factories(frame):
                _refuse(_name_of(factory), unsafe_calls.CLOCK, frame, own_packages)

    def watched(process: RunContext, function: Callable[..., T], *args: Any) -> T:
        if sys.getprofile() is not None:
            # A thread has one profile function, and a profiler's could not be put back.
            return guarded(process, function, *args)
        try:
            sys.setprofile(on_event)
            return guarded(process, function, *args)
        finally:
            sys.setprofile(None)

    return watched


def with_event_loop(guard: Guard) -> Guard:
    """The guard of code that may use asyncio. It gives each run a loop of its own."""

    def looped(process: RunContext, function: Callable[..., T], *args: Any) -> T:
        if process.offered_loop is None:
            process.offered_loop = RunLoop(process)  # type: ignore[abstract]
        result: T = process.offered_loop.run(guard, function, args)
        return result

    return looped


def check_plain_call(activity: str) -> None:
    """An activity is being called as a function. Stall the run, if workflow code is doing that."""
    caller = sys._getframe(2)
    _refuse(activity, unsafe_calls.ACTIVITY, caller, [_package(caller)])


def _refuse(name: str, hazard: Hazard, caller: FrameType, own_packages: Container[str]) -> None:
    """Halt the run and unwind its code, unless the call is not the workflow's doing."""
    stack: list[FrameType] = []  # Innermost first.
    frame: FrameType | None = caller
    while frame is not None and frame.f_code is not guarded.__code__:
        stack.append(frame)
        frame = frame.f_back
    if frame is None or any(map(_is_excused, stack)):
        return
    process: RunContext = frame.f_locals["process"]
    library_call = None
    # The run would wait for this thread, whichever library has asked for it.
    is_awaited_thread = hazard is unsafe_calls.THREAD and "anyio" in map(_package, stack)
    for depth, frame in enumerate(stack):
        if _module(frame).startswith(_DRIVERS):
            return
        if is_ours_or_pythons(frame) or _package(frame) in _CLASS_BUILDERS:
            continue
        if is_library(frame.f_globals, own_packages):
            library_call = frame.f_code.co_name
            continue
        if (
            library_call is None
            or is_awaited_thread
            or re.fullmatch(hazard.library_functions, library_call)
        ):
            call = f"{_called(stack[depth - 1])}(), through {name}()," if depth else f"{name}()"
            place = f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}"
            process.halt(UnsafeCall(call, hazard, place).with_traceback(_traceback(stack[depth:])))
            raise Dropped
        return


def _traceback(stack: list[FrameType]) -> TracebackType | None:
    """The way to the call, for the log. The error itself is raised only after the code unwinds."""
    traceback = None
    for frame in stack:
        if not is_ours_or_pythons(frame):
            traceback = TracebackType(traceback, frame, frame.f_lasti, frame.f_lineno)
    return traceback


def _is_excused(frame: FrameType) -> bool:
    package, function = _package(frame), frame.f_code.co_name
    if package == "aion_actors":
        if frame.f_code is NifCall.compute.__code__:
            return True
        return is_ours_or_pythons(frame) and not _module(frame).startswith(_DRIVERS)
    if function in ("write", "flush"):
        # A notebook, for one, gives `print` a stream that is written in Python.
        stream = frame.f_locals.get("self")
        if stream is sys.stdout or stream is sys.stderr:
            return True
    # The collector may finalize anybody's object in the middle of a turn.
    return package in _EXCUSED or function == "__del__" or _is_collector_callback(frame)


def _is_collector_callback(frame: FrameType) -> bool:
    callback: Any
    for callback in gc.callbacks:
        function = callback
        while isinstance(function, functools.partial):
            function = function.func
        # A bound method has its function's code. Any other object is called through its class.
        if not hasattr(function, "__code__"):
            function = type(function).__call__
        if getattr(function, "__code__", None) is frame.f_code:
            return True
    return False


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _package(frame: FrameType) -> str:
    return package_of(_module(frame))


def _called(frame: FrameType) -> str:
    """The function of a frame, much as its caller wrote it."""
    if frame.f_code.co_name == "__init__" and "self" in frame.f_locals:
        return type(frame.f_locals["self"]).__name__
    return f"{_package(frame)}.{frame.f_code.co_name}"


def _name_of(function: Any) -> str:
    module = {"posix": "os.", "time": "time.", "_socket": "socket.", "_sqlite3": "sqlite3."}
    return f"{module.get(function.__module__, '')}{function.__qualname__}"
