"""This node's lease on its shards, as far as it can tell without asking."""

from __future__ import annotations

import functools
import logging
import math
import os
import socket
import threading
import time
from collections.abc import Callable

from aion_actors.model.errors import StoreError
from aion_actors.protocol.members import write_label
from aion_actors.stores.contract import Store
from aion_actors.workflow.registry import Registry

logger = logging.getLogger("aion_actors")

_RENEWALS_PER_LEASE, _RENEWALS_PER_SHORT_LEASE, _TRIES_PER_LEASE = 5, 3, 20
# How much of a lease the other nodes get, after an outage, to connect again.
_RECONNECTING_SHARE = 0.4
# On Linux, `time.monotonic` stands still while the machine is suspended, and the lease does not.
_NOW = functools.partial(time.clock_gettime, getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class Lease:
    """The store fences off a former owner's commits. This stops it answering from memory too.

    It is counted from before each renewal was sent, so it runs out here first. The store may have
    seen this node's connection close before the node does, so only the short lease is sure.
    """

    def __init__(self, store: Store, registry: Registry, now: Callable[[], float] = _NOW) -> None:
        self.store, self._registry = store, registry
        self.now = now
        self.on_doubt: Callable[[], None] = lambda: None
        """Called when this node should look at the members now, as if it may have lost a shard."""
        self._name = f"{socket.gethostname()}:{os.getpid()}"
        # Or a renewal's answer could replace that of a later `acquire`.
        self._asking = threading.Lock()
        self._epochs: dict[int, int] = {}
        self._renewed_at = self._back_at = -math.inf
        self._is_cut_off = self._has_lapsed = self._has_failed = False
        self._seen_until = -math.inf
        self.can_run_out = store.lease_seconds < math.inf

    @property
    def silent_seconds(self) -> float:
        return self.now() - self._renewed_at

    @property
    def is_running(self) -> bool:
        return self.silent_seconds < self.store.short_lease_seconds

    @property
    def is_just_back(self) -> bool:
        """Whether the store was away just now, and other nodes may not have found it again.

        If any has taken a shard of ours meanwhile, it was only this node that was away.
        """
        seconds = _RECONNECTING_SHARE * self.store.lease_seconds
        return self._is_overdue or self.now() - self._back_at < seconds

    @property
    def _is_overdue(self) -> bool:
        """Whether it has shards, and has been silent for so long that it may have hung up."""
        store = self.store
        seconds = max(store.short_lease_seconds, store.lease_seconds / 4)
        return bool(self._epochs) and self.silent_seconds > seconds

    def had(self, shard: int, epoch: int | None) -> bool:
        """Return whether the shard was still this node's when the store last answered."""
        return epoch is not None and self._epochs.get(shard) == epoch

    def covers(self, shard: int, epoch: int | None) -> bool:
        """Return whether the shard is sure to be this node's now."""
        return self.had(shard, epoch) and self.is_running

    def may_have_lapsed(self) -> bool:
        """Return whether it may have run out since the scheduler's thread last asked."""
        if not self.can_run_out:
            return False
        now, until = self.now(), self._renewed_at + self.store.short_lease_seconds
        had_lapsed, self._has_lapsed = self._has_lapsed, until <= now
        seen_until, self._seen_until = self._seen_until, until
        return now >= seen_until and not (had_lapsed and self._has_lapsed)

    def renew(self) -> dict[int, int]:
        with self._asking:
            began, had_failed, self._has_failed = self.now(), self._has_failed, True
            epochs = self.store.renew(write_label(self._name, self._registry.versions))
            if epochs and epochs == self._epochs and (had_failed or self._is_overdue):
                self._back_at = self.now()
            self._epochs, self._renewed_at, self._has_failed = epochs, began, False
            return self._epochs

    def keep_up(self) -> float:
        """Renew it if the store allows, and return the seconds until that is due again."""
        seconds, had_run_out = self.store.lease_seconds, not self.is_running
        try:
            self.renew()
        except StoreError as error:
            if self.silent_seconds >= seconds and not self._is_cut_off:
                self._is_cut_off = True
                logger.warning("This node cannot renew its lease, and will keep trying: %s", error)
            return seconds / _TRIES_PER_LEASE
        if self._is_cut_off:
            self._is_cut_off = False
            logger.warning("This node has renewed its lease")
        if had_run_out:
            self.on_doubt()
        return min(
            seconds / _RENEWALS_PER_LEASE,
            self.store.short_lease_seconds / _RENEWALS_PER_SHORT_LEASE,
        )

    def acquire(self, shard: int) -> int | None:
        with self._asking:
            if (epoch := self.store.acquire(shard)) is not None:
                self._epochs = {**self._epochs, shard: epoch}
            return epoch

    def break_off(self) -> bool:
        """The store has refused an epoch of ours. Return whether the lease can be the reason."""
        if self.can_run_out:
            self._renewed_at = -math.inf
            self.on_doubt()
        return self.can_run_out
