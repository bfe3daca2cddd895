"""A few connections for one kind of work, each opened when it is first needed."""

from __future__ import annotations

import contextlib
import queue
import time
from collections.abc import Sequence

from aion_actors.model.errors import StoreError
from aion_actors.stores.postgres.address import Address
from aion_actors.stores.postgres.connection import READ_ONLY, Connection, Lost, Rejected, Result

RACES = frozenset({"40001", "40P01"})
"""A serialization failure and a deadlock: nothing was done, and another try should succeed."""
MAX_TRIES = 8

_TURN_SECONDS = 30
_SLOW_FAILURE_SECONDS = 1.0
_RESPITE_SECONDS = 0.5


class Connector:
    """Opens a handle's connections. For a moment after one has failed slowly, it fails at once.

    Calls queue up behind a thread that waits for a server out of reach. Without this each would
    wait in its turn, and the queue would grow for as long as the server was away.
    """

    def __init__(self, address: Address) -> None:
        self.address = address
        self._failure = (0.0, "")

    def connect(self, seconds: float | None) -> Connection:
        (stands_until, problem), began = self._failure, time.monotonic()
        if began < stands_until:
            raise StoreError(problem)
        try:
            return Connection(self.address, seconds)
        except StoreError as error:
            if (now := time.monotonic()) - began >= _SLOW_FAILURE_SECONDS:
                self._failure = (now + _RESPITE_SECONDS, str(error))
            raise


class Pool:
    def __init__(self, connector: Connector, size: int) -> None:
        self._connector, self._address, self._size = connector, connector.address, size
        self._closed = False
        self._idle: list[Connection] = []
        self._turns: queue.SimpleQueue[None] = queue.SimpleQueue()
        for _ in range(size):
            self._turns.put(None)

    def call(
        self, statement: bytes, values: Sequence[bytes] = (), seconds: float | None = None
    ) -> Result:
        """Run a statement that is safe to repeat."""
        losses = races = 0
        while True:
            try:
                return self.once(statement, values, seconds)
            except Lost as error:
                if (losses := losses + 1) > 1:
                    raise self.failure(error) from None
            except Rejected as error:
                if error.state not in RACES or (races := races + 1) == MAX_TRIES:
                    raise self.failure(error) from None

    def once(
        self, statement: bytes, values: Sequence[bytes], seconds: float | None = None
    ) -> Result:
        """Raises `Lost`, `Rejected`, or `StoreError` if nothing was sent."""
        try:
            self._turns.get(timeout=seconds or _TURN_SECONDS)
        except queue.Empty:
            raise StoreError(f"every connection to {self._address.shown} is busy") from None
        try:
            connection = self._take(seconds)
            try:
                result = connection.run(statement, values, seconds)
            except BaseException as error:
                if isinstance(error, Rejected) and error.state != READ_ONLY:
                    self.keep(connection)
                else:
                    connection.close()
                    # Whatever befell this one has most likely befallen the others.
                    self._close_idle()
                raise
            self.keep(connection)
            return result
        finally:
            self._turns.put(None)

    def keep(self, connection: Connection) -> None:
        self._idle.append(connection)
        if self._closed:
            self._close_idle()

    def failure(self, error: Lost | Rejected) -> StoreError:
        return StoreError(f"the store at {self._address.shown} failed: {error}")

    def await_calls(self, deadline: float) -> None:
        """Let the calls that are under way end."""
        held = 0
        with contextlib.suppress(queue.Empty):
            while held < self._size:
                self._turns.get(timeout=max(deadline - time.monotonic(), 0))
                held += 1
        for _ in range(held):
            self._turns.put(None)

    def close(self) -> None:
        """A connection that is in use is closed when its call ends."""
        self._closed = True
        self._close_idle()

    def _take(self, seconds: float | None) -> Connection:
        if self._closed:
            raise StoreError(f"the store at {self._address.shown} is closed")
        while True:
            try:
                connection = self._idle.pop()
            except IndexError:
                break
            if not connection.is_stale():
                return connection
            connection.close()
        return self._connector.connect(seconds)

    def _close_idle(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().close()
