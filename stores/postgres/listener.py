"""Turning other handles' notifications into hints, on a connection and a thread of its own."""

from __future__ import annotations

import contextlib
import logging
import select
import socket
import threading
import time
from collections.abc import Callable

from aion_actors.model.errors import StoreError
from aion_actors.stores.postgres.address import Address
from aion_actors.stores.postgres.connection import Connection, Lost, Rejected

logger = logging.getLogger("aion_actors")

_RECONNECT_SECONDS = 0.5
_CLOSING_SECONDS = 1.0


def listening(address: Address) -> bytes:
    """The only statement that a listener runs, by which a frozen one is recognised."""
    return f"LISTEN {address.channel}".encode()


class Listener:
    def __init__(self, address: Address, own_payload: bytes, hint: Callable[[], None]) -> None:
        self._address, self._own_payload, self._hint = address, own_payload, hint
        self._closed = threading.Event()
        self._alarm, self._bell = socket.socketpair()
        self._thread = threading.Thread(target=self._run, name="aion-listener", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        with self._bell, contextlib.suppress(OSError):
            self._bell.send(b"!")
        if self._thread is not threading.current_thread():
            self._thread.join(_CLOSING_SECONDS)

    def _run(self) -> None:
        with self._alarm:
            while not self._closed.is_set():
                # Whoever needs the server will hear of its absence from their own calls.
                with (
                    contextlib.suppress(Lost, Rejected, StoreError),
                    contextlib.closing(Connection(self._address)) as connection,
                ):
                    self._listen(connection)
                self._closed.wait(_RECONNECT_SECONDS)

    def _listen(self, connection: Connection) -> None:
        poll = select.poll()
        poll.register(connection.socket, select.POLLIN)
        poll.register(self._alarm, select.POLLIN)
        connection.script(listening(self._address))
        # For whatever happened while nobody was listening.
        self._give_hint()
        while not self._closed.is_set():
            due = time.monotonic() + self._address.lease_seconds / 2
            while not self._closed.is_set() and (left := due - time.monotonic()) > 0:
                if any(each != self._own_payload for each in connection.notifications()):
                    self._give_hint()
                poll.poll(left * 1000)
            if not self._closed.is_set():
                # Shows each end that the other is awake.
                connection.script(listening(self._address))

    def _give_hint(self) -> None:
        try:
            if not self._closed.is_set():
                self._hint()
        except Exception:
            logger.exception("a listener to %s failed", self._address.shown)
