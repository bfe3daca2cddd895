"""The filters of a listing, from the text that a person types."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import attrs

from aion_actors.history.search import Contains, Range
from aion_actors.model.durations import to_seconds
from aion_actors.model.errors import InvalidValue
from aion_actors.model.misfits import brief
from aion_actors.model.value_json import parse_json
from aion_actors.operations.json_values import from_json

_CONDITION = re.compile(r"([^<>=~]+)(<=|>=|[<>=~])(.*)", re.DOTALL)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")


@attrs.frozen
class Filters:
    """`status` may list several with commas. A time is ISO 8601, ``now`` or a duration before now.

    Each of `where` is ``name=value``, ``name~item`` or a bound such as ``name>=10``.
    """

    type: str | None = None
    version: int | None = None
    status: Sequence[str] = ()
    where: Sequence[str] = ()
    started_after: str | None = None
    started_before: str | None = None
    parent: str | None = None
    queue: str | None = None

    def keywords(self, now: datetime | None = None, *, keep_empty: bool = False) -> dict[str, Any]:
        """Return those that are given, as ``list`` takes them. Durations count back from `now`.

        An empty text is no filter, as in a form. A bulk call would then take more runs than was
        meant, and so has to `keep_empty` ones, to refuse them.
        """
        statuses = [word.strip() for each in self.status for word in each.split(",")]
        read = {
            "type": self.type,
            "version": self.version,
            "status": [word for word in statuses if word],
            "attributes": _attributes(self.where) if all(self.where) or not keep_empty else {},
            "started_after": _moment(self.started_after, "started_after", now)
            or self.started_after,
            "started_before": _moment(self.started_before, "started_before", now)
            or self.started_before,
            "parent": self.parent,
            "queue": self.queue,
        }
        pairs = zip(read.items(), attrs.astuple(self, recurse=False), strict=True)
        return {
            name: value
            for (name, value), text in pairs
            if text not in (None, (), []) and (keep_empty or value not in ("", [], {}))
        }


def _attributes(conditions: Sequence[str]) -> dict[str, Any]:
    wanted: dict[str, Any] = {}
    for condition in filter(None, conditions):
        found = _CONDITION.fullmatch(condition)
        if found is None:
            raise InvalidValue(
                f"{brief(condition)} is no condition; write name=value, name~item or name>=10"
            )
        name, sign, text = found[1].strip(), found[2], found[3].strip()
        value, bounds = _value(text, name), wanted.get(name, Range())
        end = "low" if sign[0] == ">" else "high"
        if name in wanted and (
            sign in "=~" or not isinstance(bounds, Range) or getattr(bounds, end) is not None
        ):
            raise InvalidValue(f"attribute {name!r} can have one condition, or two bounds")
        if sign == "=":
            wanted[name] = value
        elif sign == "~":
            wanted[name] = Contains(value if isinstance(value, str) else text)
        else:
            wanted[name] = attrs.evolve(bounds, **{end: value, f"include_{end}": "=" in sign})
    return wanted


def _value(text: str, name: str) -> Any:
    """JSON, or a time with its offset; anything else is text."""
    try:
        form = parse_json(text)
    except InvalidValue:
        with contextlib.suppress(ValueError):
            if _ISO_DATE.match(text) and (moment := datetime.fromisoformat(text)).tzinfo:
                return moment
        return text
    return from_json(form, f"attribute {name!r}")


def moment_or_duration(given: object, what: str) -> object:
    """Read a time. A duration, like anything else, is left for the engine to check."""
    return _moment(given, what) if isinstance(given, str) and _ISO_DATE.match(given) else given


def _moment(text: str | None, what: str, now: datetime | None = None) -> datetime | None:
    if not text:
        return None
    if text == "now":
        return now or datetime.now(UTC)
    try:
        if not _ISO_DATE.match(text):
            return (now or datetime.now(UTC)) - timedelta(seconds=to_seconds(text, what))
        moment = datetime.fromisoformat(text)
    except (ValueError, OverflowError):
        raise InvalidValue(
            f"{what} must be a time such as 2030-01-31T12:00Z, or a duration such as 2h, "
            f"not {brief(text)}"
        ) from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
