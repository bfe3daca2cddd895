"""Following committed events as they happen."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import Future
from typing import Any, Self

import attrs

from aion_actors.model.durations import Duration
from aion_actors.model.errors import Closed, Deadlock
from aion_actors.model.events import Event, Family, SignalReceived, SignalValidated
from aion_actors.runtime import forks
from aion_actors.runtime.awaiting import until_done
from aion_actors.runtime.process import optional_seconds
from aion_actors.runtime.scheduler import running_scheduler


@attrs.frozen
class Lagged:
    """What the reader of a `Subscription` gets in place of events that it has missed.

    Attributes:
        skipped: How many were dropped. If a whole process falls behind the engine, it counts the
            missed events of every id. After that process was frozen for a minute, there may be
            more.
    """

    skipped: int


class Subscription:
    """An iterator over committed events, from `Engine.subscribe`.

    Read it with ``for`` on a thread, or with ``async for`` in an asyncio task or a process. A wait
    that is cancelled loses no event. Iteration ends when it or its engine is closed, as by leaving
    ``with``, and not when a run ends. It lives in memory, for as long as something refers to it.

    An event comes once it is durable, and replay sends none again. One id's events come in the
    order of their ``seq``. Readers share the event objects, so do not change them. A slow reader
    never slows the engine: it gets one `Lagged`, and carries on with the oldest event that was
    kept. To follow a run from its beginning, subscribe, read `Run.history`, and skip each ``seq``
    already seen.

    In a client, a standby or a cluster, events can come a moment after the call that caused them
    has returned. They come through a feed in the store, which outlasts a change of owner and keeps
    the last 20,000 commits or 32 MiB.
    """

    def __init__(
        self, run_id: str | None, families: frozenset[Family] | None, capacity: int
    ) -> None:
        self._run_id = run_id
        self._families = families
        self._changed = threading.Condition(threading.Lock())
        self._events: deque[Event] = deque(maxlen=capacity)
        self._skipped = 0
        self._closed = False
        self._waiters: list[Future[None]] = []
        self._forked = False
        forks.disown_in_children(self)
        # Away from the owner: waits until the owner knows of it.
        self._begin: Callable[[], Awaitable[object]] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        begin, self._begin = self._begin, None
        if begin is not None:
            await begin()
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    def __await__(self) -> Generator[Any, None, Self]:
        """So that `aio.subscribe` can be awaited like the other verbs."""
        return self.__aenter__().__await__()

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Event | Lagged:
        self._check_process()
        try:
            return self.get()
        except Closed:
            raise StopIteration from None

    async def __anext__(self) -> Event | Lagged:
        self._check_process()
        while True:
            with self._changed:
                if self._has_item():
                    return self._take()
                if self._closed:
                    raise StopAsyncIteration
                ready: Future[None] = Future()
                self._waiters = [each for each in self._waiters if not each.done()] + [ready]
            try:
                await until_done(ready)
            finally:
                # Waits that are given up, as by a timeout, must not pile up while no event comes.
                # No lock: the collector may close this coroutine on a thread that holds it.
                ready.cancel()

    def get(self, timeout: Duration | None = None) -> Event | Lagged:
        """Return the next event, or a `Lagged`.

        Raises:
            TimeoutError: None came within ``timeout``.
            Closed: There will be no more.
            Deadlock: A process made the call. Use ``async for`` there.
        """
        self._check_process()
        seconds = optional_seconds(timeout)
        if seconds != 0 and running_scheduler() is not None:
            raise Deadlock("waiting for an event would stop every process; use `async for`")
        with self._changed:
            limit = None if seconds is None else min(seconds, threading.TIMEOUT_MAX)
            if not self._changed.wait_for(lambda: self._has_item() or self._closed, limit):
                raise TimeoutError(f"no event came within {seconds:g} s")
            if not self._has_item():
                raise Closed("the subscription is closed")
            return self._take()

    def close(self) -> None:
        """Take no more events. Those that have come can still be read."""
        with self._changed:
            self._closed = True
            self._wake()

    def _disown(self) -> None:
        self._forked, self._changed, self._waiters = True, threading.Condition(threading.Lock()), []

    def _check_process(self) -> None:
        if self._forked:
            raise forks.forked_error("this subscription")

    def _has_item(self) -> bool:
        return bool(self._events or self._skipped)

    def _take(self) -> Event | Lagged:
        if self._skipped:
            skipped, self._skipped = self._skipped, 0
            return Lagged(skipped)
        return self._events.popleft()

    def _offer(self, events: list[Event]) -> None:
        if self._run_id is not None:
            events = [event for event in events if event.run_id == self._run_id]
        if self._families is not None:
            events = [event for event in events if event.family in self._families]
        with self._changed:
            if events and not self._closed:
                total = len(self._events) + len(events)
                self._events.extend(events)
                self._skipped += total - len(self._events)
                self._wake()

    def _skip(self, count: int) -> None:
        with self._changed:
            if not self._closed:
                self._skipped += count + len(self._events)
                self._events.clear()
                self._wake()

    def _wake(self) -> None:
        self._changed.notify_all()
        waiters, self._waiters = self._waiters, []
        for ready in waiters:
            if ready.set_running_or_notify_cancel():
                ready.set_result(None)


def _mask_secrets(tail: list[Event]) -> None:
    """Mark the signals in which a turn of the same commit has found a secret."""
    names = {each.name for each in tail if type(each) is SignalValidated and each.holds_secret}
    for event in tail if names else ():
        if type(event) is SignalReceived and event.name in names:
            event.is_secret = True


class Subscriptions:
    """Held weakly, by workflow id, with None for those that follow every id."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_id: dict[str | None, list[weakref.ref[Subscription]]] = {}
        self._added = 0
        self._closed = self._forked = False
        forks.disown_in_children(self)

    def add(self, workflow_id: str | None, subscription: Subscription) -> None:
        """From any thread."""
        if self._forked:
            raise forks.forked_error("this engine")
        with self._lock:
            if self._closed:
                raise Closed("the engine is closed")
            self._added += 1
            # An id that never has another event would keep its finished subscriptions for ever.
            if self._added > max(len(self._by_id), 64):
                self._added = 0
                for each in list(self._by_id):
                    self._live(each)
            self._by_id.setdefault(workflow_id, []).append(weakref.ref(subscription))

    def publish(self, tails: list[list[Event]]) -> None:
        """The events of one commit, a list for each stream."""
        if not self._by_id:
            return
        for tail in tails:
            _mask_secrets(tail)
        with self._lock:
            deliveries = [
                (subscription, tail)
                for tail in tails
                if tail and tail[0].workflow_id in self._by_id
                for subscription in self._live(tail[0].workflow_id)
            ]
            if None in self._by_id:
                everything = [event for tail in tails for event in tail]
                deliveries += [(subscription, everything) for subscription in self._live(None)]
        for subscription, events in deliveries:
            subscription._offer(events)

    def skip(self, count: int) -> None:
        """That many events, of ids unknown, will never be published."""
        for subscription in self._everyone():
            subscription._skip(count)

    def any_open(self) -> bool:
        return bool(self._everyone())

    def end_all(self) -> None:
        for subscription in self._everyone():
            subscription.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self.end_all()

    def _everyone(self) -> list[Subscription]:
        with self._lock:
            return [each for id in list(self._by_id) for each in self._live(id)]

    def _disown(self) -> None:
        self._forked, self._lock = True, threading.Lock()

    def _live(self, workflow_id: str | None) -> list[Subscription]:
        held = (ref() for ref in self._by_id.pop(workflow_id))
        live = [each for each in held if each is not None and not each._closed]
        if live:
            self._by_id[workflow_id] = [weakref.ref(each) for each in live]
        return live
