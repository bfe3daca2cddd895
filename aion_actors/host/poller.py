"""The thread by which a process notices what others have written to the store.

The store gives a hint when they have. Where a hint can be lost, or while a caller waits for
something that gives none, the store is also polled: quickly just after something has happened,
when more is likely to, and then ever more slowly.
"""

from __future__ import annotations

import contextlib
import time
from typing import TYPE_CHECKING

from aion_actors.host.endpoint import StoreEndpoint
from aion_actors.model.errors import StoreError
from aion_actors.runtime.threads import Ticker
from aion_actors.stores.contract import Hints

if TYPE_CHECKING:
    from aion_actors.host.node import Node

_SHORTEST_SECONDS = 0.0005
_LONGEST_SECONDS = 0.05
# The shortest where a poll is a round trip to a server, and the longest if the store gives hints.
_ROUND_TRIP_SECONDS = 0.002
_HINTED_SECONDS = 0.2
# The longest while a stream's reader waits, on a store that gives no hint of a write.
_READING_SECONDS = 0.025


class Poller:
    def __init__(self, endpoint: StoreEndpoint) -> None:
        self._endpoint = endpoint
        self._active_at = 0.0
        self._is_slow = True
        self._is_polling = False
        self._hints: Hints | None = None
        self._has_hint = True
        self._shortest = _ROUND_TRIP_SECONDS if endpoint.store.is_cluster else _SHORTEST_SECONDS
        self.ticker = Ticker("aion-poller", self._tick)
        endpoint.remote.on_wait = self._mark_active

    def _mark_active(self) -> None:
        """Something has happened, or is now waited for."""
        self._active_at = time.monotonic()
        if self._is_slow:
            self._is_slow = False
            self.ticker.notify()

    def _hint(self) -> None:
        self._has_hint = True
        if self._endpoint.is_owner or self._endpoint.remote.is_waiting:
            self._is_slow |= self._hints is Hints.SURE
            self._mark_active()

    def _tick(self) -> float | None:
        # Said first, so that any news from here on rings again.
        self._is_slow = True
        endpoint, is_waiting = self._endpoint, self._endpoint.remote.is_waiting
        if not (endpoint.is_owner or is_waiting):
            return None
        if self._hints is None:
            with contextlib.suppress(StoreError):
                self._hints = endpoint.store.listen(self._hint)
        is_sure = self._hints is Hints.SURE
        if endpoint.node is not None and endpoint.is_owner and (self._has_hint or not is_sure):
            self._look_for_mail(endpoint.node, is_sure)
        if is_waiting and not self._is_polling:
            self._is_polling = True
            endpoint.scheduler.post(self._poll)
        if is_sure and not is_waiting:
            return None
        seconds = max((time.monotonic() - self._active_at) / 8, self._shortest)
        self._is_slow = seconds > 2 * self._shortest
        if endpoint.remote.has_readers and not is_sure:
            return min(seconds, _READING_SECONDS)
        is_hinted = is_sure or self._hints is Hints.LOSSY
        return min(seconds, _HINTED_SECONDS if is_hinted else _LONGEST_SECONDS)

    def _look_for_mail(self, node: Node, is_sure: bool) -> None:
        self._has_hint = False
        if is_sure or (node.is_idle and self._has_messages(node.owned)):
            self._endpoint.scheduler.post(node.notice_mail)
            self._active_at = time.monotonic()

    def _has_messages(self, shards: tuple[int, ...]) -> bool:
        with contextlib.suppress(StoreError):
            return bool(self._endpoint.store.inboxes(shards, 1))
        return True  # The core's own read then meets the error, and the node deals with it.

    def _poll(self) -> None:
        try:
            if self._endpoint.remote.poll():
                self._mark_active()
        finally:
            self._is_polling = False
