"""The event bus's queue: bounded, in order, and fair to those who wait for room."""

from __future__ import annotations

import threading
from collections import OrderedDict, deque
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

import attrs

from aion_actors.model.errors import BusError, BusFull
from aion_actors.runtime.threads import Envelope, forget, stop_envelope


@attrs.frozen
class BusEvent:
    """What a handler on an `EventBus` is given.

    Attributes:
        kind: The name that chose the handler.
        id: The emitter's name for this event. The bus does not look at it.
        payload: The event's content, not copied.
        meta: Anything else that the emitter has to say, such as a request's headers.
    """

    kind: str
    id: Any = None
    payload: Any = None
    meta: Mapping[str, Any] = attrs.Factory(dict)


@attrs.define(eq=False)
class Entry:
    event: BusEvent
    handled: Future[Any] = attrs.Factory(Future)


class BusQueue:
    """It is also the inbox of the bus's thread."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._changed = threading.Condition()
        self._queued: deque[Entry] = deque()
        self._waiting: OrderedDict[Entry, Future[None]] = OrderedDict()
        self._closed = False
        self._taken: Envelope[Any] = Envelope(None)

    @property
    def running(self) -> Entry | None:
        """The entry that the bus's thread has in hand."""
        entry: Entry | None = self._taken.message
        return entry

    def __len__(self) -> int:
        return len(self._queued)

    def offer(self, entry: Entry, *, wait: bool) -> Future[None] | None:
        """Queue `entry`. If there is no room yet, return a future that says when it got in."""
        with self._changed:
            if self._closed:
                raise BusError(f"the bus has stopped, and refused event {entry.event.kind!r}")
            if len(self._queued) < self._capacity:
                self._queued.append(entry)
                self._changed.notify()
                return None
            if not wait:
                raise BusFull(f"the bus holds its capacity of {self._capacity} events")
            admitted = self._waiting[entry] = Future()
            return admitted

    def withdraw(self, entry: Entry) -> None:
        """Forget an entry that still waits for room."""
        with self._changed:
            self._waiting.pop(entry, None)

    def close(self) -> None:
        """Refuse all that is new, waiting or queued."""
        with self._changed:
            self._closed = True
            refused = [(entry, entry.handled) for entry in self._queued] + [*self._waiting.items()]
            self._queued.clear()
            self._waiting.clear()
            self._changed.notify()
        for entry, future in refused:
            future.set_exception(
                BusError(f"the bus stopped before it handled event {entry.event.kind!r}")
            )

    def get(self) -> Envelope[Any]:
        with self._changed:
            forget(self._taken)
            self._changed.wait_for(lambda: self._queued or self._closed)
            if self._closed:
                return stop_envelope()
            self._taken = Envelope(self._queued.popleft())
            if self._waiting:
                entry, admitted = self._waiting.popitem(last=False)
                self._queued.append(entry)
                admitted.set_result(None)
            return self._taken

    def put(self, envelope: Envelope[Any], /) -> None:
        raise TypeError("events come in by `offer`, and a stop by `close`")

    def empty(self) -> bool:
        return not self._queued
