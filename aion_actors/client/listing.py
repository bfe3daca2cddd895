"""``list`` and ``count``: from a caller's filters to runs."""

from __future__ import annotations

from collections.abc import AsyncIterator, Generator, Iterator
from typing import Any

from aion_actors.client.gateway import Gateway
from aion_actors.client.histories import each_read, in_pages
from aion_actors.client.run import AsyncRun
from aion_actors.history import search
from aion_actors.history.filters import find_matching, members as members
from aion_actors.history.stream import read_stream
from aion_actors.protocol.requests import RunIdentity
from aion_actors.workflow.definition import definition_of

_RUNS_PER_READ = 64


def matching(gateway: Gateway, kind: object, *filters: Any) -> Iterator[search.Found]:
    """`find_matching`, for a workflow that is given by its name or its code."""
    name = kind if kind is None or isinstance(kind, str) else definition_of(kind, entity=True).name
    return find_matching(gateway.store, name, *filters)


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
