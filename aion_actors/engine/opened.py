"""What an engine and a client have in common: the verbs, and a store and threads to close."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import os
import threading
from typing import Self

from aion_actors.engine.endpoint import Endpoint
from aion_actors.engine.gateway import AwaitingGateway, BlockingGateway
from aion_actors.engine.sharing.poller import Poller
from aion_actors.engine.verbs import AsyncVerbs, Verbs
from aion_actors.model.errors import InvalidValue
from aion_actors.stores.contract import Store

Location = str | os.PathLike[str] | Store

CLOSING_SECONDS = 5.0
"""How long a step of closing that should be instant may take before we go on without it."""


class Opened(Verbs):
    def _attach(self, endpoint: Endpoint, gateway: BlockingGateway) -> None:
        self._endpoint, self._gateway = endpoint, gateway
        self._closing = threading.Lock()
        self._pid = os.getpid()
        super().__init__(gateway)
        self.aio = AsyncVerbs(AwaitingGateway(endpoint))

    def _start_polling(self, stack: contextlib.ExitStack) -> None:
        poller = Poller(self._endpoint)
        self._endpoint.stir = poller.stir
        poller.ticker.thread.start()
        stack.callback(poller.ticker.close)

    def _keep(self, stack: contextlib.ExitStack) -> None:
        self._resources = stack.pop_all()
        atexit.register(self.close)

    @property
    def is_owner(self) -> bool:
        """Whether this runs the store's workflows, or in a cluster some of them."""
        endpoint, node = self._endpoint, self._endpoint.node
        return bool(node and node.shards.owned) and not (
            endpoint.closed or endpoint.scheduler.closed
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)

    def close(self) -> None:
        """Stop. An engine gives running activities `shutdown_grace`. No run is cancelled."""
        if os.getpid() != self._pid:
            return
        self._endpoint.scheduler.refuse_to_block("close() from another thread")
        with self._closing:
            atexit.unregister(self.close)
            self._resources.close()


def check_location(store: object) -> None:
    if not isinstance(store, str | os.PathLike | Store):
        raise InvalidValue(
            f"store must be a path, a postgresql:// URL or ':memory:', not {type(store).__name__}"
        )
