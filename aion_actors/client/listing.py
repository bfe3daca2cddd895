"""``list`` and ``count``: from a caller's filters to runs."""

from __future__ import annotations

import itertools
from collections.abc import AsyncIterator, Generator, Iterable, Iterator, Mapping
from datetime import datetime
from enum import StrEnum
from typing import Any, TypeVar

from aion_actors.client.gateway import Gateway
from aion_actors.client.histories import each_read, in_pages
from aion_actors.client.run import AsyncRun
from aion_actors.history import search
from aion_actors.history.stream import read_stream
from aion_actors.model.choices import choose, whole_number
from aion_actors.model.errors import InvalidValue
from aion_actors.model.limits import check_name
from aion_actors.model.status import Status
from aion_actors.model.times import to_microseconds
from aion_actors.protocol.requests import RunIdentity
from aion_actors.workflow.definition import definition_of

E = TypeVar("E", bound=StrEnum)

_RUNS_PER_READ = 64


def matching(
    gateway: Gateway,
    kind: object,
    version: int | None,
    status: str | Iterable[str] | None,
    attributes: Mapping[str, Any] | None,
    started_after: datetime | None,
    started_before: datetime | None,
    limit: int | None,
    below: bytes | None = None,
) -> Iterator[search.Found]:
    """Checks the filters now, and reads the indexes as it is iterated."""
    name = kind if kind is None or isinstance(kind, str) else definition_of(kind, entity=True).name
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
    return itertools.islice(search.find(gateway.store, wanted), limit)


def members(given: object, choices: type[E], what: str) -> frozenset[E] | None:
    """Those that a filter names, one or several. None is no filter."""
    if given is None:
        return None
    names = [given] if isinstance(given, str | bytes) or not isinstance(given, Iterable) else given
    words = [each.value for each in choices]
    return frozenset(choices(choose(name, words, what)) for name in names)


class Listing:
    """Runs, newest first. Use it in ``async for``, or await it for a list."""

    def __init__(self, gateway: Gateway, found: Iterator[search.Found]) -> None:
        self._gateway = gateway
        self._found = found

    def runs(self) -> Iterator[AsyncRun[Any]]:
        for key, workflow_id in self._found:
            stream = read_stream(self._gateway.store, workflow_id.decode())
            # Since its page of the index was read, it may have been deleted and its id used again.
            if stream is not None and stream.key == key:
                yield AsyncRun(self._gateway, RunIdentity.of(stream))

    async def __aiter__(self) -> AsyncIterator[AsyncRun[Any]]:
        async for page in each_read(self._gateway, in_pages(self.runs(), _RUNS_PER_READ)):
            for run in page:
                yield run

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
