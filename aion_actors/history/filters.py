"""The filters of a listing, and checking those that a caller gives."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from datetime import datetime
from enum import StrEnum
from typing import Any, TypedDict, TypeVar

from aion_actors.history.links import link_prefixes
from aion_actors.history.search import Search, attribute_filters
from aion_actors.model.choices import choose, whole_number
from aion_actors.model.errors import InvalidValue
from aion_actors.model.limits import check_name
from aion_actors.model.status import Status
from aion_actors.model.times import to_microseconds

E = TypeVar("E", bound=StrEnum)


class RunFilters(TypedDict, total=False):
    """What `list` and `count` take, as keywords or in this order."""

    type: object
    version: int | None
    status: str | Iterable[str] | None
    attributes: Mapping[str, Any] | None
    started_after: datetime | None
    started_before: datetime | None
    limit: int | None
    parent: str | None
    queue: str | None


FILTER_NAMES = tuple(RunFilters.__annotations__)


def search_of(filters: Mapping[str, Any], below: bytes | None = None) -> Search:
    """Check `RunFilters` whose type is a name. None is no filter."""

    def name(key: str, what: str) -> str | None:
        return None if filters.get(key) is None else check_name(filters[key], what)

    version, attributes, limit = map(filters.get, ("version", "attributes", "limit"))
    return Search(
        name("type", "a workflow's name"),
        None if version is None else whole_number(version, "version"),
        members(filters.get("status"), Status, "status"),
        *attribute_filters({} if attributes is None else attributes),
        moment_of(filters.get("started_after"), "started_after", 0),
        moment_of(filters.get("started_before"), "started_before", 2**63),
        below,
        link_prefixes(name("parent", "a parent's id"), name("queue", "a queue's name")),
        None if limit is None else whole_number(limit, "limit", least=0, most=2**62),
    )


def members(given: object, choices: type[E], what: str) -> frozenset[E] | None:
    """Those that a filter names, one or several. None is no filter."""
    if given is None:
        return None
    names = [given] if isinstance(given, str | bytes) or not isinstance(given, Iterable) else given
    words = [each.value for each in choices]
    return frozenset(choices(choose(name, words, what)) for name in names)


def moment_of(value: object, what: str, default: int) -> int:
    if value is None:
        return default
    if not isinstance(value, datetime):
        raise InvalidValue(f"{what} must be an aware datetime, not {type(value).__name__}")
    return max(to_microseconds(value), 0)
