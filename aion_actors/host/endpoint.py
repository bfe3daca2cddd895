"""One engine's or client's end of a store. It sends each request to whoever owns its shard."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import attrs

from aion_actors.history import rows
from aion_actors.history.chunks import unpack
from aion_actors.host.lease import Lease
from aion_actors.host.remote import Remote
from aion_actors.model.errors import AionError, Closed, StoreError
from aion_actors.model.ids import IdSource
from aion_actors.model.limits import DEFAULT_LIMITS, Limits
from aion_actors.protocol.requests import Place, Request
from aion_actors.protocol.subscriptions import Subscription, Subscriptions
from aion_actors.runtime.replies import Reply
from aion_actors.runtime.scheduler import Scheduler
from aion_actors.runtime.state import Pid
from aion_actors.stores.contract import Store
from aion_actors.transfer.unfinished import refuse_unfinished
from aion_actors.workflow.registry import Registry

if TYPE_CHECKING:
    from aion_actors.host.node import Node

# Every call needs them, and in a cluster reading them is a round trip.
_LIMITS_STAND_SECONDS = 1.0


class StoreEndpoint:
    """A client has no `node`. The methods that take a reply are for the scheduler's thread."""

    def __init__(
        self, scheduler: Scheduler, store: Store, registry: Registry, ids: IdSource
    ) -> None:
        refuse_unfinished(store)
        self.scheduler, self.store, self.registry = scheduler, store, registry
        self.subscriptions = Subscriptions()
        self.lease = Lease(store, registry)
        self.node: Node | None = None
        self.closed = False
        self.trial = b""
        """In a virtual engine: tells its test from others, whose runs may have the same seeds."""
        self.has_crashed = False
        """In a crash test: whether its commits are now thrown away."""
        self.stuck_for: Callable[[], str | None] = lambda: None
        """Returns why the scheduler is stuck, while it is."""
        self._limits, self._limits_stand_until = DEFAULT_LIMITS, -math.inf
        self.remote = Remote(scheduler, store, registry, ids, self.subscriptions, self.read_limits)

    @property
    def is_owner(self) -> bool:
        return self.node is not None and bool(self.node.owned)

    @property
    def is_node(self) -> bool:
        """Whether it runs the store's workflows, or in a cluster is ready to."""
        return self.node is not None and (self.store.is_cluster or bool(self.node.owned))

    @property
    def sees_every_commit(self) -> bool:
        return self.is_owner and not self.store.is_cluster

    def closed_error(self) -> Closed:
        if self.scheduler.closed and not self.closed:
            return self.scheduler.closed_error()
        return Closed(f"the {'client' if self.node is None else 'engine'} is closed")

    def has_engine(self) -> bool:
        return self.is_node or bool(self.store.members())

    def read_limits(self) -> Limits:
        if self.node is not None:
            return self.registry.limits
        if time.monotonic() >= self._limits_stand_until:
            row = rows.read_row(self.store, rows.LIMITS)
            stored, known = unpack(row) if row else {}, attrs.fields_dict(Limits)
            self._limits = Limits(**{name: each for name, each in stored.items() if name in known})
            if self.store.is_cluster:
                self._limits_stand_until = time.monotonic() + _LIMITS_STAND_SECONDS
        return self._limits

    def pid_of(self, workflow_id: str, run_id: str | None) -> Pid | None:
        run = None if self.node is None else self.node.core.cache.runs.get(workflow_id)
        if run is None or run_id not in (None, run.stream.run_id):
            return None
        return run.child.pid

    def submit(self, reply: Reply[Any], request: Request, shard: int | None = None) -> None:
        node = self.node
        if self.closed:
            reply.fail(self.closed_error())
        elif node is not None and self._is_for(node, request, shard):
            node.submit(reply, request)
        else:
            self.remote.submit(reply, request, shard)

    def withdraw(self, reply: Reply[Any], request: Request) -> None:
        self.remote.withdraw(reply, request)
        if self.node is not None:
            self.node.withdraw(reply)

    def subscribe(self, id: str | None, subscription: Subscription) -> bool:
        if self.sees_every_commit:
            self.subscriptions.add(id, subscription)
            return True
        self.scheduler.request(self._follow, Reply(), id, subscription)
        return False

    def adopt(self, reply: Reply[None], epochs: Mapping[int, int]) -> None:
        node, follower = self.node, self.remote.follower
        if node is None:
            return
        if self.store.is_cluster:
            node.adopt(reply, epochs)
        else:
            # A folder's owner publishes its own commits. If it fails to become one, it follows on.
            follower.catch_up()
            follower.lose_place()
            node.adopt(reply, epochs)
            follower.stop()
        self.remote.on_wait()

    def advertise(self) -> None:
        if self.node is not None and self.store.is_cluster:
            # If the store is away, the next renewal does it.
            with contextlib.suppress(StoreError):
                self.lease.renew()
            self.lease.on_doubt()

    def close(self, reply: Reply[None]) -> None:
        if not self.closed:
            self.closed = True
            if self.node is not None:
                self.node.close()
            self.remote.close()
            self.subscriptions.close()
        reply.succeed(None)

    def _follow(self, reply: Reply[Any], id: str | None, subscription: Subscription) -> None:
        try:
            if not (self.sees_every_commit or self.closed):
                self.remote.follower.follow()
                self.remote.on_wait()
            self.subscriptions.add(id, subscription)
            if not self.sees_every_commit:
                self.remote.follower.ask_for_feed()
        except AionError:
            subscription.close()
            raise
        reply.succeed(None)

    def _is_for(self, node: Node, request: Request, shard: int | None) -> bool:
        """Return whether this process's node is to carry it out.

        A query commits nothing, so no epoch would stop a node that had been frozen from answering
        with old state. Once its lease has run out by its own clock, it uses the inbox.
        """
        if not self.store.is_cluster:
            return bool(node.owned)
        if shard is None and request.place is Place.THIS_PROCESS:
            return True
        if shard is None and request.place is Place.ANY_OWNER:
            # One without shards has no inbox, and so hears of no route and no follower.
            return self.lease.is_running and bool(node.owned)
        shard = request.shard(node.shards.count) if shard is None else shard
        return self.lease.covers(shard, node.shards.epochs.get(shard))
