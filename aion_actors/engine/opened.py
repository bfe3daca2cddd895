"""What an engine and a client have in common: the verbs, and a store and threads to close."""

from __future__ import annotations

import abc
import asyncio
import atexit
import contextlib
import os
import threading
from typing import Self

from aion_actors.client.catalog import Catalog
from aion_actors.client.gateway import AwaitingGateway, BlockingGateway
from aion_actors.client.readers import Readers
from aion_actors.client.verbs import AsyncVerbs, Verbs
from aion_actors.host.endpoint import StoreEndpoint
from aion_actors.host.poller import Poller
from aion_actors.host.stand_in import StuckCommits
from aion_actors.model.errors import InvalidValue
from aion_actors.model.settings import check_setting
from aion_actors.runtime.threads import keep_ticking
from aion_actors.stores.contract import Store
from aion_actors.supervision.tree import Runtime
from aion_actors.workflow.interception import Interceptors

Location = str | os.PathLike[str] | Store

CLOSING_SECONDS = 5.0
"""How long a step of closing that should be instant may take before we go on without it."""


class Closable(abc.ABC):
    """Closed by leaving ``with`` or ``async with``, or else when the program exits."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)

    def _keep(self, stack: contextlib.ExitStack) -> None:
        self._resources = stack.pop_all()
        atexit.register(self.close)


class Opened(Verbs, Closable):
    runtime: Runtime

    def _attach(
        self,
        stack: contextlib.ExitStack,
        endpoint: StoreEndpoint,
        catalog: Catalog,
        interceptors: Interceptors,
    ) -> None:
        readers = Readers(endpoint.store)
        stack.callback(readers.close)
        self._endpoint, self._closing, self._pid = endpoint, threading.Lock(), os.getpid()
        self._gateway, self.aio = self._new_gateways(endpoint, catalog, readers)
        self._gateway.awaiting = self.aio._gateway.awaiting = self.aio._gateway
        super().__init__(self._gateway)
        self._stuck_commits = StuckCommits(endpoint)
        self.runtime._watchdog.duties.append(self._stuck_commits.look)
        self._gateway.interceptors = self.aio._gateway.interceptors = interceptors

    def _new_gateways(
        self, endpoint: StoreEndpoint, catalog: Catalog, readers: Readers
    ) -> tuple[BlockingGateway, AsyncVerbs]:
        parts = (endpoint, catalog, readers)
        return BlockingGateway(*parts), AsyncVerbs(AwaitingGateway(*parts))

    def _start_polling(self, stack: contextlib.ExitStack) -> None:
        keep_ticking(stack, Poller(self._endpoint).ticker)

    @property
    def is_owner(self) -> bool:
        """Whether this runs the store's workflows, or in a cluster some of them."""
        endpoint = self._endpoint
        return endpoint.is_owner and not (endpoint.closed or endpoint.scheduler.closed)

    def close(self) -> None:
        """Stop, as leaving ``with`` or the program's exit does. No run is cancelled.

        An engine gives running activities ``shutdown_grace``, and takes a second or two more if one
        will not stop. A second Ctrl-C ends the grace, and the engine still closes in good order.
        Callers that are still waiting get `Closed`.
        """
        if os.getpid() != self._pid:
            return
        self._endpoint.scheduler.refuse_to_block("close() from another thread")
        with self._closing:
            atexit.unregister(self.close)
            if self._stuck_commits.is_stuck:
                # The store cannot close before that commit ends, which is up to another process.
                threading.Thread(target=self._resources.pop_all().close, daemon=True).start()
            self._resources.close()


def with_tracing(interceptors: Interceptors, tracing: object) -> Interceptors:
    """Tracing goes first, so that the others work inside an attempt's span."""
    if check_setting("tracing", tracing) is False:
        return interceptors
    from aion_actors.tracing.contexts import Propagation

    return Interceptors([Propagation(), *interceptors.all])


def check_location(store: object) -> None:
    if not isinstance(store, str | os.PathLike | Store):
        raise InvalidValue(
            f"store must be a path, a postgresql:// URL or ':memory:', not {type(store).__name__}"
        )
