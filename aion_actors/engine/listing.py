"""``list`` and ``count``: from a caller's filters to runs."""

from __future__ import annotations

import itertools
from collections.abc import AsyncIterator, Generator, Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any, TypedDict

from aion_actors.engine.gateway import Gateway
from aion_actors.engine.node import RunIdentity
from aion_actors.engine.run import AsyncRun
from aion_actors.history import search
from aion_actors.history.stream import read_stream
from aion_actors.model.choices import choose, nearest, whole_number
from aion_actors.model.errors import InvalidValue
from aion_actors.model.limits import check_name
from aion_actors.model.status import Status
from aion_actors.model.times import to_microseconds
from aion_actors.workflow.definition import definition_of

ROWS_PER_PAUSE = 256


class Filters(TypedDict, total=False):
    """What `list` and `count` take besides the type. A run must pass all that are given."""

    version: int | None
    status: str | Iterable[str] | None
    attributes: Mapping[str, Any] | None
    started_after: datetime | None
    started_before: datetime | None
    limit: int | None


def matching_ids(gateway: Gateway, kind: object, filters: Filters) -> Iterator[str]:
    """Checks the filters now, and reads the indexes as it is iterated."""
    for key in filters:
        if key not in Filters.__annotations__:
            raise InvalidValue(
                f"there is no filter {key!r}; {nearest(key, Filters.__annotations__)}"
            )
    name = kind if kind is None or isinstance(kind, str) else definition_of(kind, entity=True).name
    version, limit, status = filters.get("version"), filters.get("limit"), filters.get("status")
    statuses = [status] if isinstance(status, str) or not isinstance(status, Iterable) else status
    wanted = search.Search(
        None if name is None else check_name(name, "a workflow's name"),
        None if version is None else whole_number(version, "version"),
        None
        if status is None
        else {Status(choose(each, set(Status), "status")) for each in statuses},
        *search.attribute_filters(filters.get("attributes") or {}),
        _moment(filters.get("started_after"), "started_after", 0),
        _moment(filters.get("started_before"), "started_before", 2**63),
    )
    found = search.find(gateway.store, wanted)
    limit = None if limit is None else whole_number(limit, "limit", least=0, most=2**62)
    return (workflow_id.decode() for _, workflow_id in itertools.islice(found, limit))


class Listing:
    """Runs, newest first. Use it in ``async for``, or await it for a list."""

    def __init__(self, gateway: Gateway, ids: Iterator[str]) -> None:
        self._gateway = gateway
        self._ids = ids

    def runs(self) -> Iterator[AsyncRun[Any]]:
        for workflow_id in self._ids:
            # It may have been deleted since its page of the index was read.
            if (stream := read_stream(self._gateway.store, workflow_id)) is not None:
                yield AsyncRun(self._gateway, RunIdentity.of(stream))

    async def __aiter__(self) -> AsyncIterator[AsyncRun[Any]]:
        for count, run in enumerate(self.runs(), 1):
            yield run
            if count % ROWS_PER_PAUSE == 0:
                await self._gateway.pause()

    def __await__(self) -> Generator[Any, None, list[AsyncRun[Any]]]:
        return self._all().__await__()

    async def _all(self) -> list[AsyncRun[Any]]:
        return [run async for run in self]


def _moment(value: object, what: str, default: int) -> int:
    if value is None:
        return default
    if not isinstance(value, datetime):
        raise InvalidValue(f"{what} must be an aware datetime, not {type(value).__name__}")
    return max(to_microseconds(value), 0)
