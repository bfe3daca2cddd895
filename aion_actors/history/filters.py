"""Checking a caller's filters, and finding the runs that match them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from enum import StrEnum
from typing import Any, TypeVar

from aion_actors.history import search
from aion_actors.model.choices import choose, whole_number
from aion_actors.model.errors import InvalidValue
from aion_actors.model.limits import check_name
from aion_actors.model.status import Status
from aion_actors.model.times import to_microseconds
from aion_actors.stores.contract import Reader

E = TypeVar("E", bound=StrEnum)


def find_matching(
    store: Reader,
    name: str | None,
    version: int | None,
    status: str | Iterable[str] | None,
    attributes: Mapping[str, Any] | None,
    started_after: datetime | None,
    started_before: datetime | None,
    limit: int | None,
    below: bytes | None = None,
) -> Iterator[search.Found]:
    """Checks the filters now, and reads the indexes as it is iterated."""
    wanted = search.Search(
        None if name is None else check_name(name, "a workflow's name"),
        None if version is None else whole_number(version, "version"),
        members(status, Status, "status"),
        *search.attribute_filters({} if attributes is None else attributes),
        _moment(started_after, "started_after", 0),
        _moment(started_before, "started_before", 2**63),
        below,
    )
    limit = None if limit is None else whole_number(limit, "limit", least=0, most=2**62)
    return itertools.islice(search.find(store, wanted), limit)


def members(given: object, choices: type[E], what: str) -> frozenset[E] | None:
    """Those that a filter names, one or several. None is no filter."""
    if given is None:
        return None
    names = [given] if isinstance(given, str | bytes) or not isinstance(given, Iterable) else given
    words = [each.value for each in choices]
    return frozenset(choices(choose(name, words, what)) for name in names)


def _moment(value: object, what: str, default: int) -> int:
    if value is None:
        return default
    if not isinstance(value, datetime):
        raise InvalidValue(f"{what} must be an aware datetime, not {type(value).__name__}")
    return max(to_microseconds(value), 0)
