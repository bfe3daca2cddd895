"""Requests that last: each ends when its client goes or its server stops."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from aion_actors.model.errors import Closed

T = TypeVar("T")


class Waits:
    def __init__(self) -> None:
        self._stops: set[asyncio.Future[None]] = set()
        self._stopping = False

    def __len__(self) -> int:
        return len(self._stops)

    async def attend(self, receive: Receive, work: Coroutine[Any, Any, T]) -> T:
        """Await `work`, or cancel it and raise `ClientDisconnect` or `Closed`."""
        stop: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        working, gone = asyncio.create_task(work), asyncio.create_task(_disconnect(receive))
        endings: list[asyncio.Future[Any]] = [working, gone, stop]
        self._stops.add(stop)
        if self._stopping:
            stop.set_result(None)
        try:
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            if working.done():
                return working.result()
            raise Closed("the server is stopping") if stop.done() else ClientDisconnect()
        finally:
            self._stops.remove(stop)
            working.cancel()
            gone.cancel()
            await asyncio.gather(working, gone, return_exceptions=True)

    def stop(self) -> None:
        """On the loop that serves the app."""
        self._stopping = True
        for each in self._stops:
            if not each.done():
                each.set_result(None)


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
