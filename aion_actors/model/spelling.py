"""Values that JSON and TOML can only spell as text. An annotation reads them without loss."""

from __future__ import annotations

import re
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any
from uuid import UUID

from aion_actors.model.durations import signed_seconds
from aion_actors.model.errors import InvalidValue

_DATE = r"\d{4}-\d\d-\d\d"
# `fromisoformat` would drop the digits past the sixth.
_TIME = r"\d\d:\d\d(:\d\d(\.\d{1,6}0*)?)?(Z|[+-]\d\d(:?\d\d)?)?"
_SPELLINGS: dict[type, tuple[str, Callable[[str], Any]]] = {
    UUID: (r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}", UUID),
    Decimal: (r"-?\d+(\.\d+)?([eE][+-]?\d{1,6})?", Decimal),
    date: (_DATE, date.fromisoformat),
    time: (_TIME, time.fromisoformat),
    datetime: (f"{_DATE}[T ]{_TIME}", datetime.fromisoformat),
    **{kind: (r"[^\0]+", kind) for kind in (Path, type(Path()), PurePosixPath, PureWindowsPath)},
}
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,600}")


def spelt(cls: type, value: object) -> Any:
    """The instance of `cls` that `value` spells, or None."""
    if cls is Decimal and type(value) is int:
        return Decimal(value)
    if cls is timedelta and type(value) in (int, float, str):
        return _duration(value)
    if type(value) is str and cls in _SPELLINGS:
        pattern, parse = _SPELLINGS[cls]
        try:
            return parse(value) if re.fullmatch(pattern, value, re.ASCII) else None
        except ValueError:
            return None
    return None


def _duration(value: Any) -> timedelta | None:
    try:
        return timedelta(seconds=signed_seconds(value, "duration"))
    except (InvalidValue, OverflowError):
        return None


def as_key(key: object) -> object:
    """The int that a key of a JSON object spells; else the key."""
    return int(key) if type(key) is str and _WHOLE_NUMBER.fullmatch(key) else key
