"""The parts of a running engine, and the requests that callers make of them.

All of it lives on the scheduler's thread.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import attrs

from aion_actors.engine.activities import Activities
from aion_actors.engine.commits import Commits
from aion_actors.engine.config.loading import Config
from aion_actors.engine.endings import Endings
from aion_actors.engine.lifecycle import Lifecycle
from aion_actors.engine.measures import Measures
from aion_actors.engine.policies import WorkflowPolicy
from aion_actors.engine.queries import Queries
from aion_actors.engine.recovery import Recovery
from aion_actors.engine.requests import Request
from aion_actors.engine.residency import Residency
from aion_actors.engine.results import Results
from aion_actors.engine.retention import Retention
from aion_actors.engine.schedules.service import Schedules
from aion_actors.engine.sharing.feed import FeedWriter
from aion_actors.engine.sharing.inbox import Inbox
from aion_actors.engine.starting import take_up
from aion_actors.engine.timers import Timers
from aion_actors.engine.tree import EngineTree
from aion_actors.engine.updates import Updates
from aion_actors.engine.versions import restore_routes
from aion_actors.history import rows
from aion_actors.history.journal import Journal
from aion_actors.model.errors import AionError, Closed
from aion_actors.model.limits import DEFAULT_LIMITS
from aion_actors.runtime.replies import Reply

if TYPE_CHECKING:
    from aion_actors.engine.endpoint import Endpoint
    from aion_actors.engine.tracing.hooks import Tracing


class Node:
    """The owner of a store's shards."""

    def __init__(self, endpoint: Endpoint, epochs: dict[int, int], config: Config) -> None:
        scheduler = self.scheduler = endpoint.scheduler
        self.shards = list(epochs)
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
        self.lifecycle = Lifecycle(self)
        self.endings = Endings(self)
        self.updates = Updates(self)
        self.schedules = Schedules(self)
        self.retention = Retention(self)
        self.subscriptions = endpoint.subscriptions
        self.inbox = Inbox(self)
        self.feed = FeedWriter(self.journal)
        self.activities = Activities(self)
        self.timers = Timers(self)
        self.residency = Residency(self)
        self.queries = Queries(self)
        self.results = Results(self)
        self.recovery = Recovery(self)
        self.tree = EngineTree(self)

    def submit(self, reply: Reply[Any], request: Request) -> None:
        """Make a caller's request, after whatever has to be recorded before it."""
        if self.inbox.catching_up:
            self.inbox.hold(reply, request)
        elif not (request.ordered and self.timers.hold(reply, request)):
            self.handle(reply, request)

    def handle(self, reply: Reply[Any], request: Request) -> None:
        """Make it now. However it goes, the caller is answered."""
        if self.closed:
            reply.fail(Closed("the engine is closed"))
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
        try:
            self._publish_limits()
            restore_routes(self)
            self.recovery.start_up()
            self.inbox.resume()
            for workflow_type in self.registry.names:
                self.retention.watch(workflow_type)
            if self.config.schedules is not None:
                self.schedules.reconcile(self.config.schedules)
            self.commits.flush()
        except Exception as error:
            raise self.commits.abort(error) from error
        self.timers.resume()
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
        if self.tracing is not None:
            self.tracing.close()

    def _publish_limits(self) -> None:
        limits = self.settings.limits
        row = None if limits == DEFAULT_LIMITS else self.journal.pack(attrs.asdict(limits))
        if self.journal.row(rows.LIMITS) != row:
            self.journal.put(rows.LIMITS, row)
