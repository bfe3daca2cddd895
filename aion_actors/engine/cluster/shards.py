"""What a node does as a shard comes to it or goes."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import attrs

from aion_actors.engine.moved import Moved
from aion_actors.engine.requests import AwaitUpdate
from aion_actors.engine.versions import restore_routes
from aion_actors.history import rows
from aion_actors.model.errors import StoreError
from aion_actors.model.ids import FIRST_SHARD, shard_of
from aion_actors.model.limits import DEFAULT_LIMITS
from aion_actors.runtime.replies import Reply

if TYPE_CHECKING:
    from aion_actors.engine.node import Node


class Shards:
    def __init__(self, node: Node) -> None:
        self._node = node
        self.count = node.journal.store.shard_count
        self.owned: tuple[int, ...] = tuple(node.epochs)
        """Any thread may read this."""
        self.leaving: frozenset[int] = frozenset()
        """Those that are to go once their running attempts have ended. They start no others."""
        self._member_until = -math.inf
        self._is_lapsed = False

    def of(self, workflow_id: str) -> int:
        return shard_of(workflow_id, self.count)

    def owns(self, workflow_id: str) -> bool:
        return self.of(workflow_id) in self._node.epochs

    def mind_lapse(self) -> None:
        """Put the inbox before callers and timers, if the lease may have run out since last time.

        With no member, requests are acknowledged as queued, though the shards may still be ours.
        """
        if (lease := self._node.lease) is None:
            return
        now, seconds_left = lease.now(), lease.seconds_left
        was_lapsed, self._is_lapsed = self._is_lapsed, seconds_left <= 0
        if lease.now() >= self._member_until and not (was_lapsed and self._is_lapsed):
            self._node.inbox.catch_up()
        self._member_until = now + seconds_left

    def take_up(self, shards: Collection[int]) -> None:
        """Carry on the work of shards that the node now owns. This may be repeated if it fails."""
        node = self._node
        try:
            if FIRST_SHARD in shards:
                self._publish_limits()
            restore_routes(node)
            node.recovery.start_up(shards)
            node.inbox.resume()
            for workflow_type in node.registry.names:
                node.retention.watch(workflow_type)
            if FIRST_SHARD in shards and node.config.schedules is not None:
                node.schedules.reconcile(node.config.schedules)
            node.commits.flush()
        except Exception as error:
            raise node.commits.abort(error) from error
        node.timers.resume()

    def adopt(self, reply: Reply[None], epochs: Mapping[int, int]) -> None:
        node = self._node
        # A run that the batch creates was told to its shard's owner by the inbox.
        node.commits.flush()
        node.epochs.update(epochs)
        self.owned = tuple(node.epochs)
        node.inbox.adopt()
        node.timers.adopt(epochs)
        node.retention.survey()
        try:
            node.feed.adopt()
            self.take_up(epochs)
        except StoreError:
            self.lose(Reply(), epochs)
            raise
        reply.succeed(None)

    def begin_leaving(self, reply: Reply[None], count: int) -> None:
        """Choose that many, idle ones first. The first shard stays, and its trees with it."""
        busy = self._node.activities.open_by_shard()
        choice = sorted(set(self.owned) - {FIRST_SHARD}, key=lambda each: (busy[each], -each))
        self.leaving = frozenset(choice[:count])
        reply.succeed(None)

    def leave(self, reply: Reply[None], at_once: bool) -> None:
        """Let go of those that are leaving and have no attempt open, or else of all."""
        node = self._node
        busy = node.activities.open_by_shard()
        shards = {each for each in self.leaving if at_once or not busy[each]}
        node.activities.hand_over(shards)
        self.lose(reply, shards)

    def lose(self, reply: Reply[None], shards: Collection[int]) -> None:
        """Forget all that is held of these. Their callers ask the next owner."""
        node = self._node
        with contextlib.suppress(StoreError):
            node.commits.flush()
        for shard in shards:
            node.epochs.pop(shard, None)
        self.owned, self.leaving = tuple(node.epochs), self.leaving.difference(shards)

        def gone(held: Mapping[str, Any]) -> list[str]:
            return [workflow_id for workflow_id in held if self.of(workflow_id) in shards]

        for workflow_id in gone(node.residency.residents):
            node.residency.drop(workflow_id)
        node.activities.forget(shards)
        node.timers.forget(shards)
        for workflow_id in gone(node.queries.waiting):
            for query in node.queries.waiting.pop(workflow_id):
                query.reply.fail(Moved())
        for workflow_id in gone(node.results.waiting):
            for waiter in node.results.waiting.pop(workflow_id):
                waiter.fail(Moved())
        for workflow_id in gone(node.updates.waiting):
            stream_key, waiting = node.updates.forget(workflow_id)
            for seq, waiters in waiting.items():
                for waiter in waiters:
                    waiter.fail(Moved(AwaitUpdate(workflow_id, seq, stream_key)))
        node.inbox.forget(shards)
        reply.succeed(None)

    def _publish_limits(self) -> None:
        journal, limits = self._node.journal, self._node.settings.limits
        row = None if limits == DEFAULT_LIMITS else journal.pack(attrs.asdict(limits))
        if journal.row(rows.LIMITS) != row:
            journal.put(rows.LIMITS, row)
