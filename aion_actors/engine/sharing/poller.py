"""The thread by which a process notices what others have written to the store.

Polling needs no file or port beside the store, and works wherever the store does. It is quick just
after something has happened, when more is likely to, and slows to where it costs next to nothing.
"""

from __future__ import annotations

import contextlib
import time
from typing import TYPE_CHECKING

from aion_actors.model.errors import StoreError
from aion_actors.runtime.threads import Ticker
from aion_actors.stores.cluster import ClusterStore, read_mail

if TYPE_CHECKING:
    from aion_actors.engine.endpoint import Endpoint

_SHORTEST_SECONDS = 0.0005
_LONGEST_SECONDS = 0.05
# The shortest where a poll is a round trip to a server, and the longest if that gives hints.
_ROUND_TRIP_SECONDS = 0.002
_HINTED_SECONDS = 0.2


class Poller:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._active_at = 0.0
        self._is_slow = True
        self._is_polling = False
        self.ticker = Ticker("aion-poller", self._tick)
        self._shortest, self._longest = _SHORTEST_SECONDS, _LONGEST_SECONDS
        if isinstance(endpoint.store, ClusterStore):
            self._shortest = _ROUND_TRIP_SECONDS
            if endpoint.store.gives_hints:
                self._longest = _HINTED_SECONDS
                endpoint.store.listen(self.stir)

    def stir(self) -> None:
        """Something has happened, or is now waited for."""
        self._active_at = time.monotonic()
        if self._is_slow:
            self._is_slow = False
            self.ticker.ring()

    def _tick(self) -> float | None:
        # Said first, so that a `stir` from here on rings again.
        self._is_slow = True
        endpoint, node = self._endpoint, self._endpoint.node
        if node is not None and node.inbox.idle and self._has_messages(node.shards.owned):
            node.inbox.idle = False
            endpoint.scheduler.post(node.inbox.ring)
            self._active_at = time.monotonic()
        if not endpoint.remote.is_waiting:
            if node is None:
                return None
        elif not self._is_polling:
            self._is_polling = True
            endpoint.scheduler.post(self._poll)
        seconds = max((time.monotonic() - self._active_at) / 8, self._shortest)
        self._is_slow = seconds > 2 * self._shortest
        return min(seconds, self._longest)

    def _has_messages(self, shards: tuple[int, ...]) -> bool:
        with contextlib.suppress(StoreError):
            return bool(read_mail(self._endpoint.store, shards, 1))
        return True  # The inbox's own read then meets the error, and deals with it.

    def _poll(self) -> None:
        try:
            if self._endpoint.remote.poll():
                self.stir()
        finally:
            self._is_polling = False
