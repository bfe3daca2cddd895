"""Durations: seconds, a `timedelta`, or a string such as ``"1h30m"``."""

from __future__ import annotations

import math
import numbers
import re
from datetime import timedelta
from typing import TypeAlias

from aion_actors.model.errors import InvalidValue
from aion_actors.model.misfits import brief

Duration: TypeAlias = float | timedelta | str

MAX_SECONDS = 1000 * 365.25 * 86_400

_UNIT_MILLISECONDS = {"ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000, "d": 86_400_000}
_UNIT_MILLISECONDS["w"] = 7 * _UNIT_MILLISECONDS["d"]

_NUMBER = r"[0-9]++(?:\.[0-9]++)?|\.[0-9]++"
_PART = re.compile(rf"({_NUMBER})\s*+(ms|[smhdw])\s*+")
_PARTS = re.compile(f"(?:{_PART.pattern})+")
_BARE = re.compile(_NUMBER)


def to_seconds(value: Duration, what: str = "duration") -> float:
    """Return `value` in seconds; `what` names it in the error. It may not be negative."""
    seconds = signed_seconds(value, what)
    if seconds < 0:
        raise InvalidValue(f"{what} cannot be negative, and is {brief(value)}")
    return float(seconds)


def wait_seconds(value: Duration, what: str = "duration") -> float:
    """Return how long one wait lasts. Callers work out ``due - now``, so negative means zero."""
    seconds = signed_seconds(value, what)
    return float(seconds) if seconds > 0 else 0.0


def signed_seconds(value: Duration, what: str) -> float:
    """Return `value` in seconds, whatever its sign."""
    seconds: float
    if isinstance(value, (float, int)) and not isinstance(value, bool):
        seconds = value
    elif isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, str):
        seconds = _parse(value.strip().lower())
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        seconds = float(value)
    else:
        seconds = math.nan
    if seconds <= MAX_SECONDS:
        return seconds
    if seconds > MAX_SECONDS:
        raise InvalidValue(f"{what} cannot be more than 1000 years, and is {brief(value)}")
    raise InvalidValue(
        f"{what} must be seconds, a timedelta or a string such as '1h30m' "
        f"(units: ms, s, m, h, d, w), not {brief(value)}"
    )


def _parse(text: str) -> float:
    """Return NaN for text that is no duration."""
    sign = -1 if text.startswith("-") else 1
    text = text.removeprefix("-")
    if _BARE.fullmatch(text):  # Command lines and environment variables have only strings.
        return sign * float(text)
    if not _PARTS.fullmatch(text):
        return math.nan
    parts = _PART.findall(text)
    return sign * sum(float(number) * _UNIT_MILLISECONDS[unit] for number, unit in parts) / 1000
