"""Running the activities of some queues, in a process that has no engine."""

from __future__ import annotations

import atexit
import contextlib
import os
import secrets
import socket
import threading
from collections.abc import Callable, Iterable
from typing import Any

from aion_actors.client.verbs import Verbs
from aion_actors.client.work import AsyncWork, StoreTransport
from aion_actors.engine.client import Client
from aion_actors.engine.opened import CLOSING_SECONDS, Closable, Location, with_tracing
from aion_actors.model.choices import whole_number
from aion_actors.model.durations import Duration, to_seconds
from aion_actors.model.errors import InvalidValue, NoEngine, StoreError
from aion_actors.model.queues import Queue, name_of
from aion_actors.protocol.leases import MAX_ROOM, Offer, Transport
from aion_actors.runtime.replies import Reply, ThreadReply
from aion_actors.stores.keyring import Keyring, Keys
from aion_actors.supervision.tree import Runtime
from aion_actors.workers.leased_attempt import Provisions
from aion_actors.workers.lifespan import Lifespan, LifespanFactory
from aion_actors.workers.serving import Serving
from aion_actors.workflow.activity import Activity
from aion_actors.workflow.interception import Interceptors
from aion_actors.workflow.interceptor import Interceptor


class Worker(Closable):
    """Runs the activities of queues that have ``workers=True``, with only those activities' code.

    It is at work once it is made. Use it in ``with`` or ``async with``, or call `close`. In an
    attempt, `current_activity` works as in an engine, with a client of the worker's store. A worker
    takes only what it has room to begin, so priorities and the groups' turns hold until an attempt
    starts. When idle it asks again every 5 seconds, which costs about three commits.

    **Leases.** The worker renews each attempt's lease twice a second, and so hears of a timeout or
    a cancellation within about half a second. It then cancels an ``async def``, and a ``def`` sees
    ``cancelled``. The attempt keeps its room and its place in the queue until it has stopped.

    * After ``worker_lease`` of silence the attempt joins its queue again, whatever its retry
      policy. It keeps its number, idempotency key and last heartbeat, and its streams are reset.
      A worker that comes back is told to cancel, and its result and writes are dropped.
    * If no engine answers for a whole lease, the worker cancels the attempt.
    * A call that has lost two workers runs alone in its next. After ``max_activity_crashes`` losses
      its run stalls, until ``retry()`` or the engine's restart. Either begins the count again.
    * An engine that stops, or gives up the run's shard, waits its ``shutdown_grace`` for the
      attempt. After that, or after a kill, the worker cancels it and the next engine begins again.
    * A worker that freezes in the middle of a commit to a folder holds up that store, as any client
      would.

    **Errors.** Nothing that a worker sends is unpickled. A `Failure` arrives as its own class if
    the engine has loaded that, and otherwise as a plain one. Any other exception arrives as its
    type's name, its message and its traceback. The caller's retry policy sees an instance of the
    nearest class that the engine has loaded, with the attributes that are numbers, booleans or
    text. The policy's hooks run on the engine's scheduler, so they must not block.

    Args:
        store: The engine's folder or ``postgresql://`` URL, or the address of its HTTP API.
        activities: It is given only attempts with these names, so a queue's workers may differ.
        queues: Those to serve, in turn. By default, those that its activities name.
        concurrency: Attempts at once, up to 1,000. A ``def`` runs on a thread, and every
            ``async def`` on one loop.
        lifespan: As an engine's. What it yields is ``current_activity().deps``.
        token: The token of the HTTP API. Only with an address.
        shutdown_grace: How long `close` waits for the attempts that are running.
        interceptors: They go round each attempt. The engine's do not reach a worker.
        tracing: Whether an attempt's span is current in its function.
        encryption_keys: The keys of an encrypted store. Not with an address.

    Attributes:
        name: Its host, its process id and a random part, as `WorkerInfo` shows it.

    Raises:
        InvalidValue: An argument is not valid, or a running engine says that a queue is unknown or
            not for workers. With no engine up the worker waits; if it is refused later, it logs
            that and asks again every 5 seconds.
    """

    def __init__(
        self,
        store: Location,
        activities: Iterable[Activity[..., Any]],
        queues: Iterable[Queue | str] | None = None,
        concurrency: int = 4,
        lifespan: LifespanFactory | None = None,
        *,
        token: str | None = None,
        shutdown_grace: Duration = 10,
        interceptors: Iterable[Interceptor] = (),
        tracing: bool = False,
        encryption_keys: Keys | None = None,
    ) -> None:
        if encryption_keys is not None:
            encryption_keys = Keyring.load(encryption_keys)  # Error reports may show locals.
        by_name = _by_name(activities)
        self.name = f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(3)}"
        concurrency = whole_number(concurrency, "concurrency", most=MAX_ROOM)
        offer = Offer(self.name, _queues_of(queues, by_name.values()), list(by_name), concurrency)
        if lifespan is not None and not callable(lifespan):
            raise InvalidValue(f"lifespan must be a function of no arguments, not {lifespan!r}")
        self._grace = to_seconds(shutdown_grace, "shutdown_grace")
        self._closing, self._pid, provisions = threading.Lock(), os.getpid(), Provisions()
        provisions.interceptors = with_tracing(Interceptors(interceptors), tracing)
        with contextlib.ExitStack() as stack:
            transport = self._connect(stack, store, token, encryption_keys, provisions)
            with contextlib.suppress(StoreError, NoEngine, TimeoutError):
                transport.take(offer._replace(concurrency=0), 0, 0)  # It may refuse the queues.
            if lifespan is not None:
                held = Lifespan(self._scheduler, lifespan)
                provisions.deps = held.enter()
                stack.callback(held.exit, max(self._grace, CLOSING_SECONDS))
            self._serving = Serving(self._scheduler, transport, offer, by_name, provisions)
            stack.callback(self._stop)
            self._serving.notify()
            self._keep(stack)

    def close(self) -> None:
        """Take no more, and wait up to ``shutdown_grace``. What is left then runs elsewhere."""
        if os.getpid() == self._pid:
            with self._closing:
                atexit.unregister(self.close)
                self._resources.close()

    def _connect(
        self,
        stack: contextlib.ExitStack,
        store: Location,
        token: str | None,
        keys: Keys | None,
        provisions: Provisions,
    ) -> Transport:
        if is_http(store):
            if keys is not None:
                raise InvalidValue("encryption_keys are for a store; over HTTP the engine has them")
            from aion_actors.client.http_work import HttpTransport

            self._scheduler = stack.enter_context(Runtime())._scheduler
            return HttpTransport(str(store), token)
        if token is not None:
            raise InvalidValue("a token is for an http:// or https:// address, not for a store")
        hooks = provisions.interceptors.all
        client = stack.enter_context(Client(store, interceptors=hooks, encryption_keys=keys))
        self._scheduler = client.runtime._scheduler
        provisions.clients = (Verbs(client._gateway), client.aio)
        return StoreTransport(AsyncWork(client._gateway))

    def _stop(self) -> None:
        if not self._wait_for(self._serving.drain, self._grace):
            self._wait_for(self._serving.give_up, CLOSING_SECONDS)
        self._scheduler.post(self._serving.close)

    def _wait_for(self, function: Callable[[Reply[None]], None], seconds: float) -> bool:
        reply: ThreadReply[None] = ThreadReply()
        self._scheduler.request(function, reply)
        return reply.wait(seconds)


def is_http(store: object) -> bool:
    return isinstance(store, str) and store.lower().startswith(("http://", "https://"))


def _by_name(activities: Iterable[Activity[..., Any]]) -> dict[str, Activity[..., Any]]:
    found: dict[str, Activity[..., Any]] = {}
    for each in _listed(activities, "activities"):
        if not isinstance(each, Activity):
            raise InvalidValue(f"{each!r} is not an activity; decorate it with @aion.activity")
        if each.is_remote:
            raise InvalidValue(f"a worker needs the code of {each.name!r}, not a remote_activity")
        if found.setdefault(each.name, each).function != each.function:
            raise InvalidValue(f"two activities are named {each.name!r}")
    return found


def _queues_of(
    queues: Iterable[Queue | str] | None, activities: Iterable[Activity[..., Any]]
) -> list[str]:
    if queues is None:
        queues = [each.placement.queue for each in activities if each.placement.queue]
        if not queues:
            raise InvalidValue("none of the worker's activities names a queue; give it queues=")
    return list(dict.fromkeys(map(name_of, _listed(queues, "queues"))))


def _listed(values: object, what: str) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable) or not (found := list(values)):
        raise InvalidValue(f"a worker's {what} must be a list of one or more, not {values!r}")
    return found
