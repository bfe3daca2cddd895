"""Saying what is wrong with a value, and where inside it."""

from __future__ import annotations

import reprlib

from aion_actors.model.errors import InvalidValue

_MAX_BRIEF_CHARACTERS = 200
_MAX_STEPS = 12

_repr = reprlib.Repr()
_repr.maxlevel = 3
_repr.maxstring = _repr.maxother = _MAX_BRIEF_CHARACTERS


def brief(value: object) -> str:
    """Return a short repr of anything, even of what has a broken or an enormous one."""
    try:
        text = _repr.repr(value)
    except Exception:
        return f"<{type(value).__name__}>"
    return text if len(text) <= _MAX_BRIEF_CHARACTERS else text[: _MAX_BRIEF_CHARACTERS - 3] + "..."


class Misfit(Exception):
    """A problem inside a value. It gathers its path while unwinding, so success pays for none."""

    def __init__(self, problem: str) -> None:
        self.problem = problem
        self.steps: list[str] = []  # Innermost first.

    def at(self, step: str) -> Misfit:
        """Add the step, such as ``[2]`` or ``.name``, that led to the path so far."""
        self.steps.append(step)
        return self

    def refusal(self, root: str) -> InvalidValue:
        """Return the error for the caller, who knows the outermost value as `root`."""
        steps = self.steps[::-1]
        if len(steps) > _MAX_STEPS:
            steps[_MAX_STEPS // 2 : -_MAX_STEPS // 2] = ["..."]
        return InvalidValue(f"{root}{''.join(steps)} {self.problem}")
