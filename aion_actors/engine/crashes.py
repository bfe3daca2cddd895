"""Putting a crash into words."""

from __future__ import annotations

import traceback

from aion_actors.model.errors import CannotRun, NonDeterminism
from aion_actors.model.text import printable
from aion_actors.runtime.exits import brief


def explain_crash(error: BaseException) -> tuple[str, str]:
    """The reason, which says what to do, and the traceback for a run that crashed."""
    if isinstance(error, NonDeterminism):
        return (
            f"its code no longer fits its history: {error}. Restore the code that this run began "
            "with and restart the engine, or terminate the run; give changed code a new version=",
            "",
        )
    if isinstance(error, CannotRun):
        return printable(str(error)), ""
    what = f"{type(error).__name__}: {message_of(error)}"
    return (
        f"{printable(what[:2000])}. Nothing is lost: fix the cause and restart the engine, or "
        "terminate the run",
        "\n".join(map(printable, format_traceback(error).split("\n"))),
    )


def format_traceback(error: BaseException) -> str:
    """The traceback, with the middle cut out of a very long one."""
    text = "".join(traceback.format_exception(error))
    return text if len(text) <= 20_000 else f"{text[:10_000]}\n...\n{text[-10_000:]}"


def message_of(error: BaseException) -> str:
    """`str(error)`, within bounds, even if its own `__str__` raises."""
    try:
        return str(error)[:10_000]
    except Exception:
        return brief(error)
