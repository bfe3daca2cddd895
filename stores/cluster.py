"""What the engine asks, beyond the contract of `Store`, of one that several machines share."""

from __future__ import annotations

from aion_actors.stores.contract import Store


class ClusterStore(Store):
    """A handle owns its shards for as long as its lease runs, by the store's own clock.

    `acquire` takes a shard whose owner's lease has run out, and renews the caller's. Until that
    happens, the former owner's commits and its next `renew` succeed. `close` ends it at once.
    A handle that has lost its connection has only the short lease, counted from its last renewal.
    Every method returns or raises within a bounded time, and a handle that is frozen at any point
    holds up no other.

    Inbox positions are unique across shards. A message that was committed before another's commit
    began has the lower one, and those of one commit keep their order.
    """

    is_cluster = True
