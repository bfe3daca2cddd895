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
    """Starts, finds and steers the runs of a store, and runs none of them itself.

    It has the methods of `Engine`, and ``aio``. The store is its only channel to the engine, which
    may be in any process. It keeps to the limits of the latest engine that owned the store.

    Given a workflow's code, the client checks the arguments and rebuilds results from their
    annotations. If the engine lacks that code, the run stalls until it is loaded. Given only a
    name, the engine checks the arguments and refuses a name that it lacks, and results are plain
    data. The client remembers the code given to ``start``, ``entity`` and ``load``, and uses it for
    the runs that ``get`` and ``list`` find.

    A start takes one commit, and any other request two: the client's and the engine's. Callers that
    come together share them. A commit wakes the processes that wait for it, except on macOS and
    through PgBouncer, where they poll, every 50 ms when idle. An idle client commits nothing,
    unless it has a subscription to renew.

    **While no engine is up:**

    * A start is recorded and takes its id, and its ``run_timeout`` begins. If its arguments turn
      out not to fit, the run stalls.
    * ``signal``, ``cancel``, ``terminate``, ``pause``, ``resume``, ``resolve``, ``reject`` and an
      entity's ``cast`` are stored, and return. Signals, casts and answers to promises count towards
      ``max_pending_signals``, which several senders together can pass by what they have in flight.
    * ``update`` and an entity's ``call`` are stored, and wait. ``query`` and ``result`` wait.
    * ``retry``, ``fork``, ``discard``, ``delete``, ``route`` and changes to schedules raise
      `NoEngine` after three seconds. Its message says whether the next engine will carry them out.
    * Reads work, but do not yet show the stored requests, or the signals that a run waits for.

    The next engine takes the stored requests once, in order, and before those of its own callers.
    It merges them by time with the timers that fell due, so a signal that was sent before a
    deadline still beats it. It logs a warning for each that it has to refuse.

    **When something fails.** If the client's own commit fails, it gets `StoreError`, and nothing is
    recorded unless that is a `CommitInDoubt`. If the engine's commit fails, the call waits until
    the store works again. A frozen engine keeps its folder, and a call to it raises `NoEngine`
    after 20 to 35 seconds, though a wait for a result goes on. Unread answers are swept after a
    day, so a caller that is suspended for longer can miss its answer and wait until its
    ``timeout``.

    While PostgreSQL does not answer, a call ends at most 0.25 s after its ``timeout``, or after a
    second if that is shorter than one. With no timeout, a new call fails within about 35 seconds,
    and one that has been sent goes on waiting.

    Args:
        store: A folder's path or a PostgreSQL URL.
        create: Whether to create a missing store, or else raise `StoreError`.
        tracing: Whether a run that is started inside an OpenTelemetry span joins its trace.
        interceptors: They give headers to the runs that it starts.
        encryption_keys: As for `Engine`. If the engine has none, this client can only read.
        clock: As for `Engine`.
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
