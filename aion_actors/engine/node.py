"""The parts of a running engine, and the requests that callers make of them.

All of it lives on the scheduler's thread.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from aion_actors.engine.activities import Activities
from aion_actors.engine.cluster.shards import Shards
from aion_actors.engine.commits import Commits
from aion_actors.engine.config.loading import Config
from aion_actors.engine.endings import Endings
from aion_actors.engine.failure_log import FailureLog
from aion_actors.engine.lifecycle import Lifecycle
from aion_actors.engine.measures import Measures
from aion_actors.engine.moved import Moved
from aion_actors.engine.policies import WorkflowPolicy
from aion_actors.engine.queries import Queries
from aion_actors.engine.recovery import Recovery
from aion_actors.engine.requests import Request
from aion_actors.engine.residency import Residency
from aion_actors.engine.results import Results
from aion_actors.engine.retention import Retention
from aion_actors.engine.schedules.service import Schedules
from aion_actors.engine.sharing.courier import Courier
from aion_actors.engine.sharing.feed import FeedWriter
from aion_actors.engine.sharing.inbox import Inbox
from aion_actors.engine.starting import take_up
from aion_actors.engine.timers import Timers
from aion_actors.engine.tree import EngineTree
from aion_actors.engine.updates import Updates
from aion_actors.history.journal import Journal
from aion_actors.model.errors import AionError, Closed
from aion_actors.runtime.replies import Reply
from aion_actors.stores.cluster import ClusterStore

if TYPE_CHECKING:
    from aion_actors.engine.endpoint import Endpoint
    from aion_actors.engine.tracing.hooks import Tracing


class Node:
    """The owner of a store's shards."""

    def __init__(self, endpoint: Endpoint, epochs: dict[int, int], config: Config) -> None:
        scheduler = self.scheduler = endpoint.scheduler
        self.epochs = epochs
        """Of the shards that it owns. In a cluster they change."""
        self.lease = endpoint.lease
        self.is_clustered = isinstance(endpoint.store, ClusterStore)
        self.config = config
        self.registry = config.registry
        settings = self.settings = config.settings
        self.now_microseconds = scheduler.clock.wall_microseconds
        self.ids = endpoint.ids
        self.closed = False
        # What activities are given.
        self.deps: Any = None
        self.client: Any = None

        self.measures = Measures()
        self.failure_log = FailureLog(scheduler.clock)
        self.tracing: Tracing | None = None
        if settings.tracing is not False:
            from aion_actors.engine.tracing import hooks

            self.tracing = hooks.Tracing(
                self, None if settings.tracing is True else settings.tracing
            )
        self.commits = Commits(self)
        self.journal = Journal(
            endpoint.store,
            epochs,
            settings.limits,
            self.now_microseconds,
            self.commits.ring,
            functools.partial(take_up, self),
        )
        self.shards = Shards(self)
        self.courier = Courier(self)
        self.lifecycle = Lifecycle(self)
        self.endings = Endings(self)
        self.updates = Updates(self)
        self.schedules = Schedules(self)
        self.retention = Retention(self)
        self.subscriptions = endpoint.subscriptions
        self.inbox = Inbox(self)
        self.feed = FeedWriter(self.journal, endpoint.ids.own_key() if self.is_clustered else b"")
        self.activities = Activities(self)
        self.timers = Timers(self)
        self.residency = Residency(self)
        self.queries = Queries(self)
        self.results = Results(self)
        self.recovery = Recovery(self)
        self.tree = EngineTree(self)

    def submit(self, reply: Reply[Any], request: Request) -> None:
        """Make a caller's request, after whatever has to be recorded before it."""
        if self.is_clustered:
            self.shards.mind_lapse()
        if self.inbox.catching_up:
            self.inbox.hold(reply, request)
        elif not (request.ordered and self.timers.hold(reply, request)):
            self.handle(reply, request)

    def handle(self, reply: Reply[Any], request: Request) -> None:
        """Make it now. However it goes, the caller is answered."""
        if self.closed:
            reply.fail(Closed("the engine is closed"))
            return
        if self.is_clustered and not self._is_for_us(request):
            reply.fail(Moved())
            return
        changes = self.journal.changes
        try:
            request.perform(self, reply)
        except Exception as error:
            unchanged = self.journal.changes == changes or not self.journal.dirty
            if isinstance(error, AionError) and unchanged:
                self.commits.answer(reply, None, error)
            else:
                # It may have left half of its changes in the batch.
                reply.fail(self.commits.abort(error))

    def policy(self, workflow_type: str) -> WorkflowPolicy:
        return self.config.policies.get(workflow_type, self.config.default_policy)

    def open(self, reply: Reply[None]) -> None:
        self.shards.take_up(self.epochs)
        reply.succeed(None)

    def drain(self, reply: Reply[None]) -> None:
        """The first step of closing: start no more attempts, and wait for those that run."""
        self.activities.drain(reply)

    def close(self) -> None:
        self.closed = True
        self.inbox.close()
        self.timers.close()
        self.residency.close()
        self.activities.close()
        self.commits.commit()
        self.queries.close()
        self.results.close()
        self.updates.close()
        self.failure_log.flush()
        if self.tracing is not None:
            self.tracing.close()

    def _is_for_us(self, request: Request) -> bool:
        """It may have been held while its shard left."""
        return request.place != "shard" or request.shard(self.shards.count) in self.epochs
