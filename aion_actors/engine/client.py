"""Using a store's runs from a process that runs none of them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from aion_actors.client.catalog import Catalog
from aion_actors.client.neighbours import Neighbours
from aion_actors.engine.opened import (
    CLOSING_SECONDS,
    Location,
    Opened,
    check_location,
    with_tracing,
)
from aion_actors.host.endpoint import StoreEndpoint
from aion_actors.model.ids import IdSource
from aion_actors.model.limits import DEFAULT_LIMITS
from aion_actors.runtime.blocking import finish
from aion_actors.runtime.clock import Clock
from aion_actors.stores.contract import Store
from aion_actors.stores.keyring import Keyring, Keys
from aion_actors.stores.opening import open_shared_store
from aion_actors.stores.sealed import SealedStore
from aion_actors.supervision.tree import Runtime
from aion_actors.workflow.interception import Interceptors
from aion_actors.workflow.interceptor import Interceptor
from aion_actors.workflow.registry import Registry


class Client(Opened):
    """An engine's verbs, on a store that an engine in any process may be running, or none.

    A workflow can be given by its name. With ``create=False``, a missing store is an error.
    With ``tracing=True``, a run that is started inside an OpenTelemetry span joins its trace.
    `interceptors` give headers to the runs that it starts. `encryption_keys` are as an engine's.
    """

    def __init__(
        self,
        store: Location,
        *,
        create: bool = True,
        tracing: bool = False,
        interceptors: Iterable[Interceptor] = (),
        encryption_keys: Keys | None = None,
        clock: Clock | None = None,
    ) -> None:
        encryption_keys = Keyring.load(encryption_keys)  # Error reports may show local variables.
        check_location(store)
        hooks = with_tracing(Interceptors(interceptors), tracing)
        with contextlib.ExitStack() as stack:
            if isinstance(store, Store):
                opened = store if encryption_keys is None else SealedStore(store, encryption_keys)
            else:
                opened = open_shared_store(store, create=create, keys=encryption_keys)
            stack.callback(opened.close)
            self.runtime = stack.enter_context(Runtime(clock=clock))
            registry = Registry((), DEFAULT_LIMITS)
            endpoint = StoreEndpoint(self.runtime._scheduler, opened, registry, IdSource())
            catalog = Catalog(endpoint, Neighbours(store), is_engine=False)
            self._attach(stack, endpoint, catalog, hooks)
            self._start_polling(stack)
            stack.callback(self._stop)
            stack.callback(setattr, self.runtime._scheduler, "is_closing", True)
            self._keep(stack)

    def _stop(self) -> None:
        with contextlib.suppress(TimeoutError):
            finish(self._gateway.call(self._endpoint.close, timeout_seconds=CLOSING_SECONDS))
