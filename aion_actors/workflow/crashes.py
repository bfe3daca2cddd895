"""Putting a crash into words."""

from __future__ import annotations

from aion_actors.model.errors import CannotRun, NonDeterminism
from aion_actors.model.text import printable
from aion_actors.runtime.exits import brief
from aion_actors.runtime.tracebacks import format_traceback


class NeedsRetry(CannotRun):
    """Trying this run harms the others, so only `retry()` does so, and not an engine's start."""


class TurnTooLong(NeedsRetry):
    def __init__(self, problem: str, stack: str, *, had_whole_limit: bool = True) -> None:
        super().__init__(
            f"{problem}. No other run moves meanwhile: fix that code, or move the work to an "
            "activity, and then call retry(); or terminate the run"
        )
        self.stack, self.had_whole_limit = stack, had_whole_limit
        self.add_note(stack)  # For the log, since this exception is never raised there.


class KillsTheProcess(NeedsRetry):
    def __init__(self, activity: str, starts: int) -> None:
        super().__init__(
            f"the engine's process died during each of {starts} starts of activity {activity!r}, "
            "in the end with no other activity running (max_activity_crashes). Fix it, or give it "
            'executor="process", and then call retry(); or terminate the run'
        )


def explain_crash(error: BaseException) -> tuple[str, str]:
    """The reason, which says what to do, and the traceback for a run that crashed."""
    if isinstance(error, NonDeterminism):
        return (
            f"its code no longer fits its history: {error}. Restore the code that this run began "
            "with and restart the engine, or terminate the run; give changed code a new version=",
            "",
        )
    if isinstance(error, TurnTooLong):
        return printable(str(error)), "\n".join(map(printable, error.stack.split("\n")))
    if isinstance(error, CannotRun):
        return printable(str(error)), ""
    what = f"{type(error).__name__}: {message_of(error)}"
    return (
        f"{printable(what[:2000])}. Nothing is lost: fix the cause, and then restart the engine or "
        "retry the run; or terminate it",
        "\n".join(map(printable, format_traceback(error).split("\n"))),
    )


def message_of(error: BaseException) -> str:
    """`str(error)`, within bounds, even if its own `__str__` raises."""
    try:
        return str(error)[:10_000]
    except Exception:
        return brief(error)
