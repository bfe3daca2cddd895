"""The threads that keep an engine's lease, its shards and the configured trees.

A folder is a cluster of one shard, whose lease lasts as long as its owner's process. Each duty has
a thread, since each can wait for long on something that must not hold up the others: the server,
the scheduler, or a user's ``init``. A duty that is done for good needs none.
"""

from __future__ import annotations

import contextlib
import logging
import threading

from aion_actors.host.configured_trees import ConfiguredTrees
from aion_actors.host.endpoint import StoreEndpoint
from aion_actors.host.node import Node
from aion_actors.host.placement import Link, Placement
from aion_actors.model.errors import Closed, StoreError
from aion_actors.model.ids import FIRST_SHARD
from aion_actors.protocol import requests
from aion_actors.runtime.blocking import finish
from aion_actors.runtime.threads import Ticker, keep_ticking

logger = logging.getLogger("aion_actors")


_AFTER_FAILURE_SECONDS = 1.0
# The trees are told to stop with this much of the lease left, to be gone before others start.
_STOPPING_MARGIN = 0.2


class Membership:
    """`closing` is held while the engine closes, and so keeps the trees from starting then."""

    def __init__(
        self,
        endpoint: StoreEndpoint,
        node: Node,
        link: Link,
        trees: ConfiguredTrees,
        grace_seconds: float,
        closing: threading.Lock,
    ) -> None:
        self._scheduler, self._lease, self._node = endpoint.scheduler, endpoint.lease, node
        self._link, self._trees, self._closing = link, trees, closing
        self._placement = Placement(endpoint, node, link, grace_seconds)
        self._minding = Ticker("aion-trees", self._mind_trees)
        # True from before the trees may be started until they have stopped.
        self._may_run_trees = trees.are_configured
        self._placement.needs_first_shard = lambda: self._may_run_trees

    def keep_lease(self, stack: contextlib.ExitStack) -> None:
        """This must last until the node has stopped, or its last commits could be fenced off."""
        if self._lease.can_run_out:
            keep_ticking(stack, Ticker("aion-lease", self._renew))

    def begin(self, stack: contextlib.ExitStack) -> None:
        """Become a node, with as much of its share as is free now."""
        has_more = finish(self._placement.step()) is not None
        if has_more:
            placing = Ticker("aion-placement", self._keep_place)
            self._lease.on_doubt = placing.notify
            keep_ticking(stack, placing)
        # Without shards it would wait for another node, which may be dead.
        if self._node.owned:
            self._catch_up()
        if self._is_on_duty():
            self._start_trees(at_open=True)
        if has_more and self._trees.are_configured:
            keep_ticking(stack, self._minding)

    def _catch_up(self) -> None:
        """Wait for what was queued to be recorded. If the store fails, that is tried again."""
        with contextlib.suppress(StoreError):
            finish(self._link.ask(requests.Ping()))

    def _renew(self) -> float | None:
        # A node that can do no more work must not hold on to its shards.
        if self._scheduler.turn_timeout.block is not None:
            return self._placement.pause_seconds
        return None if self._scheduler.closed else self._lease.keep_up()

    def _keep_place(self) -> float | None:
        if self._scheduler.closed:
            return None
        if self._scheduler.turn_timeout.block is not None:
            return self._placement.pause_seconds
        try:
            seconds = finish(self._placement.step())
        except StoreError as error:
            if self._lease.can_run_out:  # Then it is the lease that tells of an outage.
                logger.debug("This node could not look after its shards: %s", error)
                return self._placement.pause_seconds
            logger.error("This engine could not take over, and will keep trying: %s", error)
            return _AFTER_FAILURE_SECONDS
        except Closed:
            return None
        except Exception:
            logger.exception("This node failed to look after its shards, and will try again")
            return _AFTER_FAILURE_SECONDS
        if self._trees.are_configured and self._is_on_duty() != self._trees.are_started:
            self._minding.notify()
        return seconds

    def _is_on_duty(self) -> bool:
        lease, node = self._lease, self._node
        return (
            not self._placement.lacks
            and FIRST_SHARD not in node.shards.leaving
            and FIRST_SHARD in node.owned
            and lease.had(FIRST_SHARD, node.shards.epochs.get(FIRST_SHARD))
            # By the whole lease, or they would stop whenever a renewal was a little late.
            and lease.silent_seconds < (1 - _STOPPING_MARGIN) * lease.store.lease_seconds
        )

    def _start_trees(self, *, at_open: bool) -> None:
        self._trees.start(self._is_on_duty if self._lease.can_run_out else None, at_open=at_open)

    def _mind_trees(self) -> float | None:
        self._may_run_trees = True
        try:
            return self._start_or_stop_trees()
        finally:
            self._may_run_trees = self._trees.are_started

    def _start_or_stop_trees(self) -> float | None:
        trees, seconds = self._trees, self._placement.pause_seconds
        if self._is_on_duty() == trees.are_started:
            return seconds if self._lease.can_run_out else None
        if not self._closing.acquire(blocking=False):
            return seconds
        try:
            if trees.are_started:
                why = "it lacks workflows" if self._placement.lacks else "its lease is running out"
                logger.warning("This node stops the configured trees, as %s", why)
                trees.stop()
            else:
                self._start_trees(at_open=False)
        except Closed:
            return None
        except Exception:
            logger.exception("This node failed to start or stop the configured trees")
        finally:
            self._closing.release()
        return seconds
