"""The threads that read the store for callers who must not wait on it themselves."""

from __future__ import annotations

import threading
from collections.abc import Callable

from aion_actors.model.errors import Closed
from aion_actors.runtime.dirty import Done, ThreadPool, Waker, Work
from aion_actors.runtime.dispatcher import Outbound, wake_loops
from aion_actors.stores.contract import Store

_JOIN_SECONDS = 1.0


class Readers:
    """Any thread may use it. It does not involve the scheduler, which may be waiting too."""

    forked = handed_over = False

    def __init__(self, store: Store) -> None:
        self._line = ThreadPool(self, "aion-reader", 1)
        # More threads help only where a read is a round trip.
        self._pool = ThreadPool(self, "aion-reader", 4) if store.is_cluster else self._line
        self._outbound: Outbound = {}
        self._lock = threading.Lock()
        self._is_closed = False

    def run(self, read: Callable[[], object], done: Done, in_order: bool) -> Work:
        """`done` is called on the thread that has read."""
        with self._lock:
            if self._is_closed:
                raise Closed("the store is closed")
            return (self._line if in_order else self._pool).run(read, done)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._pool.close()
            self._line.close()
        self._pool.join(_JOIN_SECONDS)
        self._line.join(_JOIN_SECONDS)

    def post(self, function: Callable[..., object], *args: object) -> None:
        function(*args)

    def call_soon_on(self, waker: Waker, callback: Callable[[], None]) -> None:
        """A local read is quicker than waking a loop, so the reads that are queued go first."""
        with self._lock:
            is_first = not self._outbound
            self._outbound.setdefault(waker, []).append(callback)
            if self._pool is self._line and not self._is_closed:
                if is_first:
                    self._pool.run(self._flush, lambda *_: None)
                return
        self._flush()

    def _flush(self) -> None:
        with self._lock:
            outbound, self._outbound = self._outbound, {}
        wake_loops(outbound)
