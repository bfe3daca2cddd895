"""Becoming the one owner of a local store: at once, or when its present owner goes."""

from __future__ import annotations

import contextlib
import logging
import threading

from aion_actors.engine.host import Host, keep_ticking
from aion_actors.model.errors import StoreError
from aion_actors.model.ids import FIRST_SHARD
from aion_actors.runtime.threads import Ticker

logger = logging.getLogger("aion_actors")

_LOOK_SECONDS = 0.1
_AFTER_FAILURE_SECONDS = 1.0


class Standby:
    """`closing` is held while the engine closes, and so keeps a takeover from overlapping that."""

    def __init__(self, host: Host, closing: threading.Lock) -> None:
        self._host, self._closing = host, closing

    def begin(self, stack: contextlib.ExitStack) -> None:
        if self._take_over():
            self._host.trees.start(at_open=True)
        else:
            keep_ticking(stack, Ticker("aion-standby", self._look))

    def _take_over(self) -> bool:
        """Become the store's owner, unless it has one. A `StoreError` allows another try."""
        host = self._host
        if host.node is None:
            epoch = host.endpoint.store.acquire(FIRST_SHARD)
            if epoch is None:
                return False
            host.make_node({FIRST_SHARD: epoch})
        host.open_node()
        host.catch_up()
        return True

    def _look(self) -> float | None:
        if not self._closing.acquire(blocking=False):
            return _LOOK_SECONDS
        try:
            endpoint = self._host.endpoint
            if endpoint.closed or endpoint.node is not None:
                return None
            if not self._take_over():
                return _LOOK_SECONDS
            logger.info("This engine has taken over its store")
            self._host.trees.start(at_open=False)
        except StoreError as error:
            logger.error("This engine could not take over, and will keep trying: %s", error)
            return _AFTER_FAILURE_SECONDS
        finally:
            self._closing.release()
        return None
