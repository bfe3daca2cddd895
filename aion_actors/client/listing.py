"""``list`` and ``count``: from a caller's filters to runs."""

from __future__ import annotations

from collections.abc import AsyncIterator, Generator, Iterator, Mapping, Sequence
from typing import Any

from aion_actors.client.gateway import Gateway
from aion_actors.client.histories import each_read, in_pages
from aion_actors.client.run import AsyncRun
from aion_actors.history import search
from aion_actors.history.filters import FILTER_NAMES, search_of
from aion_actors.history.stream import read_stream
from aion_actors.model.choices import nearest
from aion_actors.model.errors import InvalidValue
from aion_actors.protocol.requests import RunIdentity
from aion_actors.workflow.definition import definition_of

_RUNS_PER_READ = 64


def search_for(verb: str, in_order: Sequence[Any], by_name: Mapping[str, Any]) -> search.Search:
    """Check a call's `RunFilters`, in which a workflow is given by its name or its code."""
    filters = dict(zip(FILTER_NAMES, in_order, strict=False))
    if len(filters) < len(in_order) or filters.keys() & by_name.keys():
        raise InvalidValue(f"{verb} takes each of these once: {', '.join(FILTER_NAMES)}")
    for name in by_name.keys() - FILTER_NAMES:
        raise InvalidValue(f"{verb} has no filter {name!r}; {nearest(name, FILTER_NAMES)}")
    filters.update(by_name)
    if not isinstance(kind := filters.get("type"), str | None):
        filters["type"] = definition_of(kind, entity=True).name
    return search_of(filters)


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
