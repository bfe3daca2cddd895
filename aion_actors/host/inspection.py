"""Handling the requests that look at a running engine."""

from __future__ import annotations

import itertools
import os
import socket
from collections.abc import Sequence
from typing import Any

from aion_actors.core.batch import BatchJournal
from aion_actors.core.cache import WorkflowCache
from aion_actors.core.handlers import AFTER_COMMIT, handles
from aion_actors.history import rows
from aion_actors.host.outage import Outage
from aion_actors.host.tree import TypeSupervisor
from aion_actors.protocol import requests
from aion_actors.protocol.measures import Measures, Reading
from aion_actors.protocol.requests import Request
from aion_actors.runtime import mailbox
from aion_actors.runtime.coroutines import suspended_frames, user_line
from aion_actors.runtime.scheduler import Scheduler
from aion_actors.runtime.state import ProcessState
from aion_actors.supervision.rules import Slot
from aion_actors.supervision.supervisor import SupervisorServer, is_supervisor
from aion_actors.workers.hung_pools import HungPool
from aion_actors.workers.workers import Workers

_MAX_NAMED_MAILBOXES = 1000
# Of a supervisor that is not a workflow type's.
_MAX_CHILDREN = 1000
_MAX_DEPTH = 50


class Inspector:
    def __init__(
        self,
        scheduler: Scheduler,
        journal: BatchJournal,
        cache: WorkflowCache,
        workers: Workers,
        measures: Measures,
        outage: Outage,
    ) -> None:
        self._scheduler, self._journal, self._cache = scheduler, journal, cache
        self._workers, self._measures, self._outage = workers, measures, outage
        self._probed_for: Request | None = None
        self.pools: Sequence[HungPool] = ()

    @property
    def commits(self) -> object:
        """Differs after each commit. Any thread may read this."""
        return self._measures.commits.read()

    @handles(requests.Check)
    def check(self, request: requests.Check) -> object:
        if self._outage.problem is None or request is self._probed_for:
            hung = (each.problem for each in self.pools)
            return self._outage.problem or next(filter(None, hung), None)
        # Only a commit shows that the store works again, and an idle engine makes none.
        self._probed_for = request
        self._journal.put(rows.PROBE, b"")
        return AFTER_COMMIT

    @handles(requests.Measure)
    def measure(self, request: requests.Measure) -> Reading:
        measures, states = self._measures, self._scheduler.processes
        depths = list(map(mailbox.depth, states))
        named = (
            (state.name, depth)
            for state, depth in zip(states, depths, strict=True)
            if state.name is not None and _parent_supervises(state)
        )
        return Reading(
            measures.commits.read(),
            measures.failed_commits,
            [(*key, each.read()) for key, each in self._workers.durations.items()],
            self._workers.running,
            len(self._cache.runs),
            len(states),
            sum(depths),
            max(depths, default=0),
            dict(itertools.islice(named, _MAX_NAMED_MAILBOXES)),
            dict(self._scheduler.restarts),
        )

    @handles(requests.Survey)
    def survey(self, request: requests.Survey) -> object:
        states = self._scheduler.processes
        roots = [
            self._describe(state.name or state.label, state, None, 0, request.max_runs)
            for state in states
            if is_supervisor(state) and not _parent_supervises(state)
        ]
        return socket.gethostname(), os.getpid(), len(states), roots

    def _describe(
        self, id: str, state: ProcessState | None, slot: Slot | None, depth: int, max_runs: int
    ) -> tuple[Any, ...]:
        restarts = 0 if slot is None else slot.times_restarted
        run = self._cache.runs.get(id)
        workflow_id = id if run is not None and run.child is slot else None
        if slot is not None and slot.child.is_workflow:
            workflow_id = slot.child.name
            run = self._cache.runs.get(str(workflow_id))
        if state is None or not state.alive:
            waiting = "its restart" if slot is not None and slot.pending else None
            why = None if slot is None else slot.why_down
            return id, None, None, None, workflow_id, None, restarts, 0, waiting, None, why, (), 0
        server = state.ties and state.ties.server
        strategy, children, more = None, [], 0
        if isinstance(server, SupervisorServer) and hasattr(server, "spec"):
            most = max_runs if isinstance(server, TypeSupervisor) else _MAX_CHILDREN
            strategy = server.spec.strategy
            children = [
                self._describe(
                    each.id, each.pid._state if each.pid else None, each, depth + 1, max_runs
                )
                for each in itertools.islice(server.slots, most if depth < _MAX_DEPTH else 0)
            ]
            more = len(server.slots) - len(children)
        coroutine = state.coroutine
        if workflow_id is not None and run is not None and run.execution is not None:
            main = run.execution.process.main
            coroutine = None if main is None else main.coroutine
        location = user_line(list(suspended_frames(coroutine)))
        identity = (id, state.name, state.number, state.label, workflow_id, strategy, restarts)
        return *identity, mailbox.depth(state), state.parked, location, None, children, more


def _parent_supervises(state: ProcessState) -> bool:
    parent = state.ties.parent if state.ties else None
    return parent is not None and parent.alive and is_supervisor(parent)
