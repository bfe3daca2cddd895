"""The event bus: outside events go to handlers one at a time, in order, and none is dropped."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import logging
import threading
from collections.abc import Awaitable, Callable, Generator, Mapping
from concurrent.futures import Future, InvalidStateError
from typing import Any, Self

from aion_actors.model.choices import whole_number
from aion_actors.model.durations import Duration, wait_seconds
from aion_actors.model.errors import BusError, Deadlock, InvalidValue
from aion_actors.model.limits import check_name
from aion_actors.runtime import forks
from aion_actors.runtime.awaiting import spend_reduction, until_done
from aion_actors.runtime.bus_queue import BusEvent, BusQueue, Entry
from aion_actors.runtime.exits import brief
from aion_actors.runtime.process import optional_seconds
from aion_actors.runtime.scheduler import running_scheduler
from aion_actors.runtime.threads import ServiceThread

logger = logging.getLogger("aion_actors")

Handler = Callable[[BusEvent], Any]
Meta = Mapping[str, Any] | None


class Ack:
    """What became of one event on an `EventBus`.

    Call `get`, or await the ack in asyncio code or a process, for the handler's value.
    """

    __slots__ = ("_actor", "_entry")

    def __init__(self, entry: Entry, actor: _BusThread) -> None:
        self._entry = entry
        self._actor = actor

    def done(self) -> bool:
        """Whether the event has been handled, or has failed."""
        self._actor.check_process()
        return self._entry.handled.done()

    def get(self, timeout: Duration | None = 30) -> Any:
        """Block until the event has been handled, and return the handler's value.

        Raises:
            BusError: If there was no handler, the bus stopped first, or the handler raised. The
                handler's error is its ``__cause__``.
            TimeoutError: After ``timeout``. The event stays queued.
            Deadlock: In a handler or a process, unless the ack is `done`.
        """
        seconds = optional_seconds(timeout)
        if not self.done():
            self._refuse_in_handler()
            if running_scheduler() is not None:
                raise Deadlock("ack.get() would stop every process; use `await ack`")
        try:
            return self._entry.handled.result(seconds and min(seconds, threading.TIMEOUT_MAX))
        except TimeoutError:
            kind = self._entry.event.kind
            raise TimeoutError(f"event {kind!r} was not handled within {seconds:g} s") from None

    def __await__(self) -> Generator[Any, None, Any]:
        if not self.done():
            self._refuse_in_handler()
        yield from until_done(self._entry.handled).__await__()
        return self._entry.handled.result()

    def _refuse_in_handler(self) -> None:
        if threading.current_thread() is self._actor.thread:
            raise Deadlock("a handler cannot wait for an event that is queued behind its own")


class EventBus:
    """A bounded queue that takes outside events to handlers, one at a time and in order.

    Register handlers, and then `start` it or use it in ``with``. It has its own thread, which is
    not in pykka's registry, needs no runtime, and is not durable. Any thread may call its methods.

    A handler is a ``def`` or an ``async def`` that takes a `BusEvent`. Async handlers share one
    asyncio loop, which runs only while one of them does. Whatever a handler raises, even
    ``SystemExit``, is logged and fails the event's `Ack`, and the bus carries on. A handler may
    emit, and may stop the bus, but cannot wait for an event that is queued behind its own.

    Args:
        capacity: How many events may be queued, not counting the one being handled.
    """

    def __init__(self, capacity: int = 64) -> None:
        self._queue = BusQueue(whole_number(capacity, "capacity"))
        self._actor = _BusThread(self._queue)
        self._lock = threading.Lock()
        self._started = False

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @property
    def depth(self) -> int:
        """How many events are queued."""
        return len(self._queue)

    def on(self, kind: str, handler: Handler) -> None:
        """Give the events of one ``kind`` to ``handler``. A second replaces it, with a warning.

        Raises:
            BusError: If the bus has been started.
        """
        self._register(check_name(kind, "an event's kind"), handler)

    def on_any(self, handler: Handler) -> None:
        """Like `on`, but give ``handler`` the events whose kind has no handler of its own."""
        self._register(None, handler)

    def start(self) -> Self:
        """Begin handling events, first those that were emitted before, and return the bus.

        Raises:
            BusError: If it has been started or stopped before.
        """
        self._actor.check_process()
        with self._lock:
            if self._started:
                raise BusError("a bus can be started only once")
            self._started = True
            # Until now it had no thread to lose, and each child could start its own copy.
            forks.disown_in_children(self._actor)
            self._actor.thread.start()
        return self

    def emit(self, kind: str, payload: Any = None, id: Any = None, meta: Meta = None) -> Ack:
        """Queue an event, blocking in turn while the bus is full, and return its `Ack`.

        ``kind``, ``payload``, ``id`` and ``meta`` become the fields of the `BusEvent`.

        Raises:
            BusFull: If the bus is full and the caller is a handler or a process, which must not
                block.
            BusError: If the bus has stopped, or stops meanwhile.
        """
        self._actor.check_process()
        entry = _entry(kind, payload, id, meta)
        wait = not self._in_handler() and running_scheduler() is None
        admitted = self._queue.offer(entry, wait=wait)
        if admitted is not None:
            try:
                admitted.result()
            finally:
                self._queue.withdraw(entry)
        return Ack(entry, self._actor)

    async def emit_wait(
        self, kind: str, payload: Any = None, id: Any = None, meta: Meta = None
    ) -> Ack:
        """`EventBus.emit` for asyncio code and processes, which waits without blocking.

        It takes the same ``kind``, ``payload``, ``id`` and ``meta``. If it is cancelled while it
        waits for room, nothing is emitted.
        """
        await spend_reduction()
        self._actor.check_process()
        entry = _entry(kind, payload, id, meta)
        admitted = self._queue.offer(entry, wait=not self._in_handler())
        if admitted is not None:
            try:
                await until_done(admitted)
            finally:
                self._queue.withdraw(entry)
            admitted.result()
        return Ack(entry, self._actor)

    def try_emit(self, kind: str, payload: Any = None, id: Any = None, meta: Meta = None) -> Ack:
        """Like `emit`, with ``kind``, ``payload``, ``id`` and ``meta``, but never wait.

        Raises:
            BusFull: If there is no room.
        """
        self._actor.check_process()
        entry = _entry(kind, payload, id, meta)
        self._queue.offer(entry, wait=False)
        return Ack(entry, self._actor)

    def stop(self, grace: Duration = 1) -> None:
        """Refuse new events, and fail queued events and waiting emitters with `BusError`.

        To drain the queue, wait for the last `Ack` first. This blocks for up to ``grace`` while the
        running handler finishes, so a process should use ``await ctx.offload(bus.stop)``. After
        that the handler's ack fails too: an async handler is cancelled, and a plain one is left
        running on a daemon thread.
        """
        seconds = wait_seconds(grace, "grace")
        if self._actor.forked:
            return
        with self._lock:
            self._started = True
            self._queue.close()
        if not self._actor.thread.is_alive() or self._in_handler():
            return
        self._actor.thread.join(min(seconds, threading.TIMEOUT_MAX))
        entry = self._queue.running
        if entry is not None:
            problem = f"the bus stopped while it was handling event {entry.event.kind!r}"
            _settle(entry.handled, None, BusError(problem))
            self._actor.cancel()

    def _in_handler(self) -> bool:
        return threading.current_thread() is self._actor.thread

    def _register(self, kind: str | None, handler: Handler) -> None:
        if not callable(handler):
            raise InvalidValue(f"a handler is a function of one event, not {brief(handler)}")
        self._actor.check_process()
        with self._lock:
            if self._started:
                raise BusError("handlers must be registered before the bus is started")
            if kind in self._actor.handlers:
                what = "fallback handler" if kind is None else f"handler for {kind!r}"
                logger.warning("The bus's %s has been replaced", what)
            self._actor.handlers[kind] = handler


class _BusThread(ServiceThread):
    def __init__(self, queue: BusQueue) -> None:
        super().__init__("aion-bus", queue)
        self.handlers: dict[str | None, Handler] = {}
        # One loop for all async handlers, so that they can share what is bound to a loop.
        self._runner = asyncio.Runner()
        self._task: asyncio.Future[Any] | None = None
        self._cancelled = False
        self.forked = False

    def check_process(self) -> None:
        if self.forked:
            raise forks.forked_error("this event bus")

    def _disown(self) -> None:
        self.forked = True

    def on_receive(self, message: Entry) -> None:
        event = message.event
        handler = self.handlers.get(event.kind, self.handlers.get(None))
        if handler is None:
            logger.warning("The bus has no handler for event %r", event.kind)
            _settle(message.handled, None, BusError(f"no handler for event {event.kind!r}"))
            return
        try:
            value = handler(event)
            if inspect.isawaitable(value) and not isinstance(value, Ack):
                value = self._finish(value)
        except BaseException as error:
            if not message.handled.done():
                logger.exception("The handler of event %r failed", event.kind)
            nack = BusError(f"the handler of event {event.kind!r} raised {brief(error)}")
            nack.__cause__ = error
            _settle(message.handled, None, nack)
        else:
            _settle(message.handled, value, None)

    def on_stop(self) -> None:
        # This runs the tasks that handlers left behind, and their SystemExit must not reach pykka.
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            self._runner.close()

    def cancel(self) -> None:
        """From another thread: cancel the async handler that is running, or is about to."""
        self._cancelled = True
        task = self._task
        if task is not None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                task.get_loop().call_soon_threadsafe(task.cancel)

    def _finish(self, awaitable: Awaitable[Any]) -> Any:
        loop = self._runner.get_loop()
        task = self._task = asyncio.ensure_future(awaitable, loop=loop)
        if self._cancelled:
            task.cancel()
        task.add_done_callback(lambda _: loop.stop())
        # These two break out of the loop from any task. To leave the handler unfinished then
        # would be to resume it in the middle of the next one.
        while not task.done():
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()
        self._task = None
        return task.result()


def _entry(kind: str, payload: Any, id: Any, meta: Meta) -> Entry:
    if meta is not None and not isinstance(meta, Mapping):
        raise InvalidValue(f"meta must be a mapping, not {brief(meta)}")
    return Entry(BusEvent(check_name(kind, "an event's kind"), id, payload, meta or {}))


def _settle(future: Future[Any], value: object, error: BaseException | None) -> None:
    # `stop` and a handler that outlasts it may both get here.
    with contextlib.suppress(InvalidStateError):
        if error is None:
            future.set_result(value)
        else:
            future.set_exception(error)
