"""Checking the small values that options are given, with errors that say what would do."""

from __future__ import annotations

import difflib
import reprlib
from collections.abc import Collection

from aion_actors.model.errors import InvalidValue


def normalise(word: str) -> str:
    """A fixed word as it is compared: letter case, hyphens and outer spaces make no difference."""
    return word.strip().lower().replace("-", "_")


def nearest(word: str, choices: Collection[str]) -> str:
    """The hint to end an error about `word` with."""
    by_form = {normalise(choice): choice for choice in choices}
    close = difflib.get_close_matches(normalise(word[:100]), by_form, n=1)
    if close:
        return f"did you mean {by_form[close[0]]!r}?"
    return f"the choices are {', '.join(map(repr, sorted(choices)[:20])) or 'none'}"


def choose(value: object, choices: Collection[str], what: str) -> str:
    """The one of `choices` that `value` spells."""
    if isinstance(value, str) and normalise(value) in choices:
        return normalise(value)
    raise InvalidValue(f"{what} cannot be {reprlib.repr(value)}; {nearest(str(value), choices)}")


def whole_number(value: object, what: str, least: int = 1, most: int | None = None) -> int:
    if type(value) is not int or value < least:
        raise InvalidValue(f"{what} must be a whole number from {least}, not {reprlib.repr(value)}")
    if most is not None and value > most:
        raise InvalidValue(f"{what} can be at most {most}, not {value}")
    return value


def boolean(value: object, what: str) -> bool:
    if type(value) is not bool:
        raise InvalidValue(f"{what} must be true or false, not {reprlib.repr(value)}")
    return value
