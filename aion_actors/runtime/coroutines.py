"""The protocol between a coroutine and whatever drives it, and how to be rid of one."""

from __future__ import annotations

import logging
import sys
import traceback
import types
from collections.abc import Awaitable, Coroutine, Generator, Iterator, Mapping
from pathlib import Path
from typing import Any, Final

from aion_actors.model.errors import ForeignAwait
from aion_actors.runtime.forks import keep_for_ever

logger = logging.getLogger("aion_actors")

PARK: Final = object()
"""Yielded to sleep until woken. Every wait is a loop, so waking one needlessly is harmless."""

GIVE_WAY: Final = object()
"""Yielded to let the other processes run first."""

_PACKAGE = Path(__file__).absolute().parent.parent
_OUR_FOLDERS = tuple(
    f"{folder}/"
    for folder in (_PACKAGE, *((_PACKAGE / name).resolve() for name in ("nif", "supervision")))
)
_STANDARD_LIBRARY = (str(Path(traceback.__file__).parent), "<frozen ")
_UNWIND_TRIES = 200
_NO_LOOP = ("no running event loop", "There is no current event loop", "await wasn't used with")


class Dropped(BaseException):
    """Raised at each await of a coroutine that is being discarded."""


@types.coroutine
def park() -> Generator[object, None, None]:
    """Sleep until woken. The caller has first said where it can be found."""
    yield PARK


class _Parked:
    __slots__ = ()

    __await__: Any = (PARK,).__iter__


PARKED: Final = _Parked()
"""Awaiting it is `await park()` with no frame, which is an eighth of an idle server's memory."""


@types.coroutine
def give_way() -> Generator[object, None, None]:
    """Let every other runnable process have a go."""
    yield GIVE_WAY


async def awaited(awaitable: Awaitable[Any]) -> Any:
    """A coroutine for any awaitable."""
    return await awaitable


def discard(coroutine: Coroutine[Any, Any, Any]) -> None:
    """Unwind `coroutine` for good, however its `finally` and `except` blocks behave.

    `close()` would not do: it warns about a block that awaits, and leaves it half run.
    """
    for _ in range(_UNWIND_TRIES):
        try:
            coroutine.throw(Dropped())
        except (Dropped, StopIteration):
            return
        except BaseException:
            logger.debug("A discarded coroutine raised while unwinding", exc_info=True)
            return
    # It catches BaseException in a loop, so nothing can end it. The garbage collector would run
    # it once more and complain.
    keep_for_ever(coroutine)


def suspended_frames(coroutine: object) -> Iterator[types.FrameType]:
    """The frames of a suspended coroutine, outermost first."""
    while frame := getattr(coroutine, "cr_frame", None) or getattr(coroutine, "gi_frame", None):
        yield frame
        coroutine = getattr(coroutine, "cr_await", None) or getattr(coroutine, "gi_yieldfrom", None)


def running_frames(frame: types.FrameType | None) -> list[types.FrameType]:
    """The stack that ends in `frame`, outermost first, from the scheduler's call on."""
    frames = []
    while frame is not None and frame.f_code.co_name != "run_slice":
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def user_line(frames: list[types.FrameType]) -> str | None:
    """The innermost place among `frames` that is neither this package's nor Python's own.

    An installed library's is given only if there is no other: the call into it is what can change.
    """
    theirs = [frame for frame in reversed(frames) if not is_ours_or_pythons(frame)]
    if not theirs:
        return None
    frame = min(theirs, key=lambda frame: "site-packages" in frame.f_code.co_filename)
    return f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}"


def foreign_await(coroutine: object, advice: Mapping[str, str]) -> ForeignAwait:
    """The error for a coroutine that has just yielded something that is not ours."""
    return _foreign(list(suspended_frames(coroutine)), advice)


def explain_missing_loop(error: BaseException, advice: Mapping[str, str]) -> BaseException:
    """Turn asyncio's complaint that it has no loop into advice; leave any other error alone."""
    if not _misses_a_loop(error):
        return error
    explained = _foreign([frame for frame, _ in traceback.walk_tb(error.__traceback__)], advice)
    explained.__cause__ = error
    return explained


def _misses_a_loop(error: BaseException) -> bool:
    if type(error) is AttributeError:
        # In Python 3.11, asyncio's locks and queues use the loop without checking for one.
        return error.name == "create_future" and error.obj is None
    return type(error) is RuntimeError and str(error).startswith(_NO_LOOP)


def _foreign(frames: list[types.FrameType], advice: Mapping[str, str]) -> ForeignAwait:
    # `advice` maps asyncio's function names to ours, and "" to what to say for the rest.
    name = next((frame.f_code.co_name for frame in frames if is_asyncios(frame)), "")
    known = bool(name) and name in advice
    what = f"asyncio.{name}" if known else "this awaitable"
    place = user_line(frames)
    return ForeignAwait(
        f"{what} needs an asyncio loop that this code does not run on"
        f"{f' ({place})' if place else ''}; use {advice[name if known else '']} instead"
    )


def is_ours_or_pythons(frame: types.FrameType) -> bool:
    file = frame.f_code.co_filename
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return (
        file.startswith(_OUR_FOLDERS)
        or (package in sys.stdlib_module_names and file.startswith(_STANDARD_LIBRARY))
        or _is_generated(frame.f_code, package)
    )


def _is_generated(code: types.CodeType, package: str) -> bool:
    """A method that attrs, dataclasses or namedtuple wrote has no line for anyone to look at."""
    if code.co_filename == "<string>":  # So is the user's own code under `python -c`.
        return code.co_qualname.startswith("__create_fn__.") or package.startswith("namedtuple_")
    return code.co_filename.startswith("<attrs generated ")


def is_asyncios(frame: types.FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("asyncio.")
