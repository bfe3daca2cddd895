"""Being a node of a cluster: the threads that keep its lease, its shards and the trees.

Each has its own, since each can wait for long on something that must not hold up the others: the
server, the scheduler, or a user's ``init``.
"""

from __future__ import annotations

import contextlib
import logging
import threading

from aion_actors.engine.cluster.lease import Lease
from aion_actors.engine.cluster.placement import Placement
from aion_actors.engine.host import Host, keep_ticking
from aion_actors.model.errors import Closed, StoreError
from aion_actors.model.ids import FIRST_SHARD
from aion_actors.runtime.blocking import finish
from aion_actors.runtime.threads import Ticker
from aion_actors.stores.cluster import ClusterStore

logger = logging.getLogger("aion_actors")

_AFTER_FAILURE_SECONDS = 1.0
# The trees are told to stop with this much of the lease left, to be gone before others start.
_STOPPING_MARGIN = 0.2


class Membership:
    """`closing` is held while the engine closes, and so keeps the trees from starting then."""

    def __init__(self, host: Host, store: ClusterStore, closing: threading.Lock) -> None:
        self._host, self._closing = host, closing
        self._lease = host.endpoint.lease = Lease(store)
        self.renewing = Ticker("aion-lease", self._keep_lease)
        """To run until the node has stopped, or its last commits could be fenced off."""
        self._placing = Ticker("aion-placement", self._keep_place)
        self._minding = Ticker("aion-trees", self._mind_trees)

    def begin(self, stack: contextlib.ExitStack) -> None:
        """Become a node, with as much of its share as is free now."""
        host = self._host
        node = self._node = host.make_node({})
        host.open_node()
        self._placement = Placement(self._lease, host.gateway, node)
        finish(self._placement.step())
        self._lease.on_doubt = self._placing.ring
        keep_ticking(stack, self._placing)
        # Without shards it would wait for another node, which may be dead.
        if node.shards.owned:
            host.catch_up()
        if node.config.trees:
            if self._is_on_duty():
                host.trees.start(at_open=True)
            keep_ticking(stack, self._minding)

    def _keep_lease(self) -> float | None:
        # A node that can do no more work must not hold on to its shards.
        return None if self._host.endpoint.scheduler.closed else self._lease.keep_up()

    def _keep_place(self) -> float | None:
        if self._host.endpoint.scheduler.closed:
            return None
        try:
            return finish(self._placement.step())
        except StoreError as error:
            logger.debug("This node could not look after its shards: %s", error)
            return self._placement.pause_seconds
        except Closed:
            return None
        except Exception:
            logger.exception("This node failed to look after its shards, and will try again")
            return _AFTER_FAILURE_SECONDS

    def _is_on_duty(self) -> bool:
        lease = self._lease
        return (
            lease.covers(FIRST_SHARD, self._node.epochs.get(FIRST_SHARD))
            and lease.seconds_left > _STOPPING_MARGIN * lease.store.lease_seconds
        )

    def _mind_trees(self) -> float | None:
        trees, seconds = self._host.trees, self._placement.pause_seconds
        if self._is_on_duty() == trees.are_started or not self._closing.acquire(blocking=False):
            return seconds
        try:
            if trees.are_started:
                logger.warning("This node stops the configured trees, as its lease is running out")
                trees.stop()
            else:
                trees.start(at_open=False)
        except Closed:
            return None
        except Exception:
            logger.exception("This node failed to start or stop the configured trees")
        finally:
            self._closing.release()
        return seconds
