"""One engine's or client's end of a store. It sends each request to whoever owns that store."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from typing import Any

import attrs

from aion_actors.engine.cluster.lease import Lease
from aion_actors.engine.config.loading import Config
from aion_actors.engine.neighbours import Neighbours
from aion_actors.engine.node import Node
from aion_actors.engine.registry import Registry
from aion_actors.engine.requests import Request, Result
from aion_actors.engine.sharing.remote import Remote
from aion_actors.engine.subscriptions import Subscription, Subscriptions
from aion_actors.engine.transfer.unfinished import refuse_unfinished
from aion_actors.engine.versions import stored_route
from aion_actors.history import rows
from aion_actors.history.chunks import unpack
from aion_actors.model.errors import AionError, Closed
from aion_actors.model.events import Trace
from aion_actors.model.ids import IdSource
from aion_actors.model.limits import DEFAULT_LIMITS, Limits, check_name
from aion_actors.runtime.replies import Reply
from aion_actors.runtime.scheduler import Scheduler
from aion_actors.stores.cluster import ClusterStore
from aion_actors.stores.contract import Store
from aion_actors.workflow.definition import Definition, definition_of, stand_in

# Every call needs them, and in a cluster reading them is a round trip.
_LIMITS_STAND_SECONDS = 1.0


class Endpoint:
    """A client has no `config`. The methods that take a reply are for the scheduler's thread."""

    def __init__(
        self, scheduler: Scheduler, store: Store, config: Config | None, ids: IdSource | None = None
    ) -> None:
        refuse_unfinished(store)
        self.scheduler = scheduler
        self.store = store
        self.config = config
        self.ids = ids or IdSource()
        self.registry = Registry((), DEFAULT_LIMITS) if config is None else config.registry
        self.neighbours = Neighbours()
        self.subscriptions = Subscriptions()
        self.closed = False
        self.node: Node | None = None
        """Set once this process owns the store and has opened it."""
        self.lease: Lease | None = None
        """An engine's, in a cluster."""
        self.stir: Callable[[], None] = lambda: None
        """Called when there is something new to poll the store for."""
        self.query_readers: dict[tuple[Definition, str], Callable[[bytes], Any]] = {}
        self.callers_trace: Callable[[], Trace] | None = None
        """With tracing on, it reads the current span of the thread or task that starts a run."""
        if config is not None and config.settings.tracing is not False:
            self.follow_callers()
        self._limits, self._limits_stand_until = DEFAULT_LIMITS, -math.inf
        self._learning = threading.Lock()
        self.remote = Remote(self)

    def follow_callers(self) -> None:
        from aion_actors.engine.tracing.contexts import callers_trace

        self.callers_trace = callers_trace

    def closed_error(self) -> Closed:
        if self.scheduler.closed and not self.closed:
            return self.scheduler.closed_error()
        return Closed(f"the {'client' if self.config is None else 'engine'} is closed")

    def limits(self) -> Limits:
        """An engine's own. A client keeps to those of the store's latest owner."""
        if self.config is not None:
            return self.config.settings.limits
        if time.monotonic() >= self._limits_stand_until:
            row = rows.read_row(self.store, rows.LIMITS)
            stored, known = unpack(row) if row else {}, attrs.fields_dict(Limits)
            self._limits = Limits(**{name: each for name, each in stored.items() if name in known})
            if isinstance(self.store, ClusterStore):
                self._limits_stand_until = time.monotonic() + _LIMITS_STAND_SECONDS
        return self._limits

    def startable(self, workflow: object) -> Definition:
        """What to check a new run's arguments with. A client has only a stand-in for a name."""
        if self.config is None:
            if isinstance(workflow, str):
                return stand_in(check_name(workflow, "a workflow's name"))
            return self.learn(definition_of(workflow))
        definition = self.registry.startable(workflow)
        if not self.sees_every_commit:
            if not (self.node and self.node.epochs):
                definition = self.routed(definition.name)
            self.neighbours.check(definition)
        return definition

    def routed(self, name: str) -> Definition:
        """Only the owner's registry follows the routes as they change."""
        version = None if self.node and self.node.epochs else stored_route(self.store, name)
        return self.registry.find(name, version or 0) or self.registry.routed(name)

    def learn(self, definition: Definition) -> Definition:
        """Check a caller's code. A client keeps it too, to give results their types."""
        if self.config is not None:
            self.registry.check(definition)
        if not self.sees_every_commit:
            self.neighbours.check(definition)
        if (
            self.config is None
            and self.registry.find(definition.name, definition.version) is not definition
        ):
            with self._learning:
                self.registry.replace(definition)
        return definition

    @property
    def sees_every_commit(self) -> bool:
        return self.node is not None and self.lease is None

    def submit(self, reply: Reply[Any], request: Request, shard: int | None = None) -> None:
        """For the owner of `shard`, if that is given. However it goes, the caller is answered."""
        node, lease = self.node, self.lease
        if self.closed:
            reply.fail(self.closed_error())
        elif node is not None and (lease is None or _is_for(node, lease, request, shard)):
            node.submit(reply, request)
        else:
            self.remote.submit(reply, request, shard)

    def withdraw(self, reply: Reply[Any], request: Request) -> None:
        self.remote.withdraw(reply, request)
        if self.node is not None and isinstance(request, Result):
            self.node.results.withdraw(reply, request.workflow_id)

    def subscribe(self, reply: Reply[Any], id: str | None, subscription: Subscription) -> None:
        try:
            if not (self.sees_every_commit or self.closed):
                self.remote.follow()
            self.subscriptions.add(id, subscription)
            if not self.sees_every_commit:
                self.remote.ask_for_feed()
        except AionError:
            subscription.close()
            raise
        reply.succeed(None)

    def become_owner(self, reply: Reply[None], node: Node) -> None:
        """Open `node`, whose tree has started. After a `StoreError` this can be tried again."""
        if self.lease is None:
            self.remote.stop_following()
        node.open(reply)
        self.node = node
        # A type may have been loaded since the tree started.
        for workflow_type in self.registry.names:
            node.tree.supervise_type(workflow_type)
        self.stir()

    def close(self, reply: Reply[None], node: Node | None = None) -> None:
        self.closed = True
        if node is not None:
            node.close()
        self.remote.close()
        self.subscriptions.close()
        reply.succeed(None)


def _is_for(node: Node, lease: Lease, request: Request, shard: int | None) -> bool:
    if shard is None and request.place != "shard":
        # One without shards has no inbox, and so hears of no route and no follower.
        return request.place == "this process" or (lease.is_running and bool(node.epochs))
    shard = request.shard(node.shards.count) if shard is None else shard
    return lease.covers(shard, node.epochs.get(shard))
