"""Reading a run's events for a caller, a page at a time."""

from __future__ import annotations

import functools
import itertools
from collections.abc import AsyncIterator, Iterator
from typing import TypeVar

from aion_actors.client.gateway import Deadline, Gateway
from aion_actors.history.reading import closed_run, current_stream, each_page
from aion_actors.history.stream import Stream
from aion_actors.model.errors import StoreDamaged
from aion_actors.model.events import Event

T = TypeVar("T")


async def read_events(
    gateway: Gateway, stream: Stream, run_id: str | None, deadline: Deadline | None = None
) -> list[Event]:
    """Those of an earlier run; or else of the current one, with what it inherits by a retry."""
    store = gateway.store

    def place() -> object:
        return stream.key, stream.run_start, closed_run(store, stream, run_id)

    while True:
        before = await gateway.read(place, deadline)
        try:
            found: list[Event] = []
            async for page in each_read(gateway, each_page(store, stream, run_id), deadline):
                found += page
            return found
        except StoreDamaged:
            # A snapshot, a delete or retention may have taken them while we read.
            stream = await read_current(gateway, stream.workflow_id, deadline)
            if await gateway.read(place, deadline) == before:
                raise


async def read_current(
    gateway: Gateway, workflow_id: str, deadline: Deadline | None = None
) -> Stream:
    """Return the id's stream as last committed. Raises `WorkflowNotFound`."""
    read = functools.partial(current_stream, gateway.store, workflow_id)
    return await gateway.read(read, deadline)


async def each_read(
    gateway: Gateway, pages: Iterator[list[T]], deadline: Deadline | None = None
) -> AsyncIterator[list[T]]:
    """Go through an iterator that reads the store for each page."""
    while (page := await gateway.read(lambda: next(pages, None), deadline)) is not None:
        yield page
        await gateway.pause()


def in_pages(items: Iterator[T], size: int) -> Iterator[list[T]]:
    while page := list(itertools.islice(items, size)):
        yield page
