"""Whether anyone runs a store's workflows, and how to reach each who does."""

from __future__ import annotations

import math
import time

from aion_actors.model.errors import StoreDamaged, StoreError
from aion_actors.model.ids import FIRST_SHARD
from aion_actors.stores.cluster import ClusterStore
from aion_actors.stores.contract import Store

# A yes that is out of date only makes a caller wait that much longer to be told it is queued.
_YES_STANDS_SECONDS = 0.25


class Owners:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._yes_until = -math.inf

    def exist(self) -> bool:
        """In a cluster any member will do, since a shard that has no owner soon gets one."""
        if not isinstance(self._store, ClusterStore):
            return self._store.is_owned(FIRST_SHARD)
        if time.monotonic() >= self._yes_until:
            if not self._store.members():
                return False
            self._yes_until = time.monotonic() + _YES_STANDS_SECONDS
        return True

    def one_shard_each(self) -> list[int]:
        """A shard of each owner; or the first, if there is none."""
        members = self._store.members() if isinstance(self._store, ClusterStore) else []
        return [min(member.epochs) for member in members if member.epochs] or [FIRST_SHARD]


def may_pass(store: Store, error: BaseException) -> bool:
    """Whether those who wait should wait on. A server restarts; a local file does not mend."""
    is_outage = isinstance(error, StoreError) and not isinstance(error, StoreDamaged)
    return is_outage and isinstance(store, ClusterStore)
