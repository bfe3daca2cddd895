"""The parts of a running engine, and the requests that callers make of them.

All of it lives on the scheduler's thread.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from aion_actors.engine.activities import Activities
from aion_actors.engine.commits import Commits
from aion_actors.engine.config.loading import Config
from aion_actors.engine.endings import Endings
from aion_actors.engine.lifecycle import Lifecycle, StartOptions
from aion_actors.engine.policies import WorkflowPolicy
from aion_actors.engine.queries import Queries
from aion_actors.engine.recovery import Recovery
from aion_actors.engine.residency import Residency
from aion_actors.engine.results import Results
from aion_actors.engine.retention import Retention
from aion_actors.engine.schedules.service import Schedules
from aion_actors.engine.subscriptions import Subscriptions
from aion_actors.engine.timers import Timers
from aion_actors.engine.tree import EngineTree
from aion_actors.engine.updates import Updates
from aion_actors.engine.versions import restore_routes
from aion_actors.history.journal import Journal
from aion_actors.history.stream import Stream
from aion_actors.model.errors import AionError, Closed, InvalidValue
from aion_actors.model.ids import IdSource
from aion_actors.runtime.replies import Reply
from aion_actors.runtime.scheduler import Scheduler
from aion_actors.stores.contract import Store
from aion_actors.workflow.definition import Definition

Request = Callable[..., None]
"""Called with a reply and the caller's arguments. It arranges for the reply, or raises."""


class RunIdentity(NamedTuple):
    workflow_id: str
    run_id: str
    workflow_type: str
    version: int
    stream: bytes

    @classmethod
    def of(cls, stream: Stream) -> RunIdentity:
        return cls(
            stream.workflow_id, stream.run_id, stream.workflow_type, stream.version, stream.key
        )


class Node:
    """The owner of a store's shards."""

    def __init__(
        self, scheduler: Scheduler, store: Store, epochs: dict[int, int], config: Config
    ) -> None:
        self.scheduler = scheduler
        self.shards = list(epochs)
        self.config = config
        self.registry = config.registry
        settings = self.settings = config.settings
        self.now_microseconds = scheduler.clock.wall_microseconds
        self.ids = IdSource()
        self.closed = False
        # What activities are given.
        self.deps: Any = None
        self.client: Any = None

        self.commits = Commits(self)
        self.journal = Journal(
            store, epochs, settings.limits, self.now_microseconds, self.commits.ring
        )
        self.lifecycle = Lifecycle(self)
        self.endings = Endings(self)
        self.updates = Updates(self)
        self.schedules = Schedules(self)
        self.retention = Retention(self)
        self.subscriptions = Subscriptions()
        self.activities = Activities(self)
        self.timers = Timers(self)
        self.residency = Residency(self)
        self.queries = Queries(self)
        self.results = Results(self)
        self.recovery = Recovery(self)
        self.tree = EngineTree(self)

    def handle(self, reply: Reply[Any], request: Request, *args: object) -> None:
        """Make a caller's request. However it goes, the caller is answered."""
        if self.closed:
            reply.fail(Closed("the engine is closed"))
            return
        changes = self.journal.changes
        try:
            request(reply, *args)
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
        restore_routes(self)
        self.recovery.start_up()
        for workflow_type in self.registry.names:
            self.retention.watch(workflow_type)
        if self.config.schedules is not None:
            self.schedules.reconcile(self.config.schedules)
        self.timers.resume()
        self.commits.answer(reply, None)

    def perform(self, reply: Reply[Any], change: Callable[[], object]) -> None:
        """The request that makes a change, and answers with its value."""
        self.commits.answer(reply, change())

    def start(
        self,
        reply: Reply[Any],
        definition: Definition,
        runs: Sequence[tuple[str | None, bytes]],
        options: StartOptions,
    ) -> None:
        name, version, start = definition.name, definition.version, self.lifecycle.start
        if self.registry.find(name, version) is None:
            raise InvalidValue(f"version {version} of workflow {name!r} has just been unloaded")
        started = [RunIdentity.of(start(id, name, version, data, options)[0]) for id, data in runs]
        self.commits.answer(reply, started)

    def drain(self, reply: Reply[None]) -> None:
        """The first step of closing: start no more attempts, and wait for those that run."""
        self.activities.drain(reply)

    def close(self, reply: Reply[None]) -> None:
        self.closed = True
        self.timers.close()
        self.residency.close()
        self.activities.close()
        self.commits.commit()
        self.queries.close()
        self.results.close()
        self.updates.close()
        self.subscriptions.close()
        reply.succeed(None)
