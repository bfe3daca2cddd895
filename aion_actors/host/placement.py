"""Taking and giving up shards until this node has its share.

Every node works out the same shares from the store's list of members, so none has to lead. Two
that disagree for a moment only try for the same shard, and the store gives it to one.

A node has no share while another has all its workflows and more. Runs whose code it lacks are
then not stalled, and wait for their shards to pass to a node that has it.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol, TypeVar

from aion_actors.history.reading import stored_routes
from aion_actors.host.endpoint import StoreEndpoint
from aion_actors.host.node import Node
from aion_actors.model.errors import Closed, StoreError
from aion_actors.model.ids import FIRST_SHARD
from aion_actors.model.text import printable
from aion_actors.protocol import requests
from aion_actors.protocol.members import Workflows, lacking, spell, workflows_of
from aion_actors.protocol.requests import Request
from aion_actors.runtime.replies import Reply
from aion_actors.stores.contract import Member
from aion_actors.transfer.unfinished import refuse_unfinished

logger = logging.getLogger("aion_actors")

T = TypeVar("T")

_LOOKS_PER_LEASE = 20
_SHORTEST_SECONDS = 0.05
# How often a standby looks whether a folder is free.
_STANDBY_SECONDS = 0.1
# A shard that the member whose share it is leaves for this much of a lease is anyone's.
_NEGLECT = 0.3
_NAMED_WORKFLOWS = 10


class Link(Protocol):
    """How a thread of the host's reaches the scheduler's."""

    async def call(self, function: Callable[..., object], *args: object) -> Any: ...

    async def ask(self, request: Request) -> Any: ...


def share_of(members: Sequence[Member], shard_count: int) -> int:
    """How many shards this handle should own, if it lacks no workflow.

    Those left over go one each to the first shard's owner, which never gives that up, and then to
    the oldest members.
    """
    members = [each for each in members if each.is_self or not lacking(workflows_of(each), members)]
    each, spare = divmod(shard_count, len(members))
    ranked = sorted(members, key=lambda member: FIRST_SHARD not in member.epochs)
    return each + any(member.is_self for member in ranked[:spare])


class Placement:
    def __init__(
        self, endpoint: StoreEndpoint, node: Node, link: Link, grace_seconds: float
    ) -> None:
        self._endpoint, self._lease, self._store = endpoint, endpoint.lease, endpoint.store
        self._node, self._link, self._grace_seconds = node, link, grace_seconds
        self._free_since: dict[int, float] = {}
        self._leave_by = self._keep_until = self._routes_due = 0.0
        self.lacks: Workflows = frozenset()
        """What keeps this node from having shards, if anything does."""
        self.needs_first_shard: Callable[[], bool] = lambda: False
        """Whether something runs here that must stop before the first shard can go."""
        # Runs whose code is missing. Only the scheduler's thread changes this.
        self._held: dict[str, None] = {}
        if self._store.is_cluster:
            node.core.cache.on_missing_code = self._hold

    @property
    def pause_seconds(self) -> float:
        seconds = self._store.lease_seconds
        return seconds / _LOOKS_PER_LEASE if self._lease.can_run_out else _STANDBY_SECONDS

    async def step(self) -> float | None:
        """Return the seconds until the next, if one is needed. It may raise `StoreError`."""
        lease, node = self._lease, self._node
        if not lease.is_running:
            lease.renew()
        # First, since a node that has joined after the look may start runs that only it can run.
        unrunnable = self._held.copy()
        members = self._store.members()
        held = next((member.epochs for member in members if member.is_self), None)
        if held is None:
            held = lease.renew()
            members.append(Member("", "", held, True))
        epochs = dict(node.shards.epochs)
        if lost := {shard for shard, epoch in epochs.items() if held.get(shard) != epoch}:
            logger.warning("This node's lease ran out, and %d of its shards were taken", len(lost))
            await self._call(node.lose, lost)
        if node.shards.leaving:
            await self._call(node.leave, lease.now() >= self._leave_by)
        for shard in held.keys() - node.owned:
            self._store.release(shard)
        self._compare_code(members)
        if unrunnable and not self.lacks:
            await self._call(self._give_up_on, unrunnable)
        share, free = share_of(members, self._store.shard_count), self._free(members)
        spare = len(node.owned) - len(node.shards.leaving) - share
        if self.lacks:
            await self._step_aside()
        # Even while others are leaving, or a dead node's shards would wait out their grace.
        elif free:
            if not lease.is_just_back:
                await self._take(free, -spare)
        elif spare > 0 and not node.shards.leaving and lease.now() >= self._keep_until:
            self._leave_by = lease.now() + self._grace_seconds
            await self._call(node.begin_leaving, spare)
        if not lease.can_run_out:
            return None if node.owned else self.pause_seconds
        await self._mind_routes()
        has_share = not node.owned if self.lacks else len(node.owned) >= share
        is_settled = has_share and not node.shards.leaving
        return self.pause_seconds if is_settled else min(self.pause_seconds, _SHORTEST_SECONDS)

    def _compare_code(self, members: Sequence[Member]) -> None:
        others = [each for each in members if not each.is_self]
        before, self.lacks = self.lacks, lacking(self._endpoint.registry.versions, others)
        if self.lacks and self.lacks != before:
            names = spell(self.lacks)
            more = len(names) - _NAMED_WORKFLOWS
            logger.warning(
                "This node takes no shards, and serves as a client, while another node has all its "
                "workflows and more. It lacks %s%s",
                printable(", ".join(names[:_NAMED_WORKFLOWS])),
                f" and {more} more" if more > 0 else "",
            )
        elif before and not self.lacks:
            logger.warning("This node takes shards again, as no other has its workflows and more")

    async def _step_aside(self) -> None:
        """Have every shard leave. Their running attempts get the usual grace."""
        node, self._free_since = self._node, {}
        staying = {FIRST_SHARD} if self.needs_first_shard() else set()
        if shards := set(node.owned) - node.shards.leaving - staying:
            self._leave_by = self._lease.now() + self._grace_seconds
            await self._call(self._mark_leaving, shards)

    def _mark_leaving(self, reply: Reply[None], shards: set[int]) -> None:
        self._node.shards.leaving |= shards
        reply.succeed(None)

    def _hold(self, workflow_id: str) -> None:
        is_first, self._held[workflow_id] = not self._held, None
        if is_first:
            self._lease.on_doubt()

    def _give_up_on(self, reply: Reply[None], workflow_ids: Collection[str]) -> None:
        shards = self._node.shards
        for workflow_id in workflow_ids:
            del self._held[workflow_id]
            if shards.of(workflow_id) in shards.epochs:
                self._node.core.cache.give_up_on(workflow_id)
        if self._held:
            self._lease.on_doubt()
        reply.succeed(None)

    async def _call(self, change: Callable[[Reply[None], T], None], argument: T) -> None:
        def unless_closed(reply: Reply[None]) -> None:
            # Closing does not wait for a step that the server is holding up.
            if self._node.closed:
                raise Closed("the engine is closed")
            change(reply, argument)

        await self._link.call(unless_closed)

    async def _mind_routes(self) -> None:
        """It is the caller of `route` who tells the nodes, and it may have gone before it could."""
        if (now := self._lease.now()) >= self._routes_due:
            self._routes_due = now + self._store.lease_seconds
            if dict(self._endpoint.registry.routes) != stored_routes(self._store):
                await self._call(self._node.submit, requests.Rerouted())

    def _free(self, members: Sequence[Member]) -> list[int]:
        taken, now = {shard for member in members for shard in member.epochs}, self._lease.now()
        free = [shard for shard in range(self._store.shard_count) if shard not in taken]
        self._free_since = {shard: self._free_since.get(shard, now) for shard in free}
        return free

    async def _take(self, free: list[int], wanted: int) -> None:
        lease, seconds, epochs = self._lease, self._store.lease_seconds, dict[int, int]()
        # A migration may have begun, and died, since this engine opened the store.
        refuse_unfinished(self._store)
        for shard in free:
            is_neglected = lease.now() - self._free_since[shard] >= _NEGLECT * seconds
            if (len(epochs) < wanted or is_neglected) and (epoch := lease.acquire(shard)):
                epochs[shard] = epoch
                if len(epochs) > wanted:
                    # Its member may be dead, in which case its lease will have run out by then.
                    self._keep_until = lease.now() + seconds
        if epochs:
            try:
                await self._call(self._endpoint.adopt, epochs)
            except StoreError:
                for shard in epochs:
                    self._store.release(shard)
                raise
            logger.info("Shards: this node took %d, and has %d", len(epochs), len(self._node.owned))
