"""Requests that look at a running engine and change nothing. With no engine, the answer is None."""

from __future__ import annotations

import itertools
import os
import socket
from typing import TYPE_CHECKING, Any

import attrs

from aion_actors.engine.measures import Reading
from aion_actors.engine.requests import Ping
from aion_actors.engine.tree import TypeSupervisor
from aion_actors.history import rows
from aion_actors.runtime import mailbox
from aion_actors.runtime.coroutines import suspended_frames, user_line
from aion_actors.runtime.state import ProcessState
from aion_actors.supervision.supervisor import Slot, SupervisorServer, is_supervisor

if TYPE_CHECKING:
    from aion_actors.engine.node import Node

_MAX_NAMED_MAILBOXES = 1000
# Of a supervisor that is not a workflow type's.
_MAX_CHILDREN = 1000
_MAX_DEPTH = 50


@attrs.define
class Check(Ping):
    """The answer is what is wrong with the engine, if anything is."""

    place = "this process"

    def apply(self, node: Node) -> str | None:
        if node.recovery.problem is not None:
            # Only a commit shows that the store works again, and an idle engine makes none.
            node.journal.put(rows.PROBE, b"")
            node.commits.flush()
        return node.recovery.problem


@attrs.define
class Measure(Ping):
    """The answer is a `Reading`."""

    place = "this process"

    def apply(self, node: Node) -> Reading:
        measures, states = node.measures, node.scheduler.processes
        depths = list(map(mailbox.depth, states))
        named = (
            (state.name, depth)
            for state, depth in zip(states, depths, strict=True)
            if state.name is not None and _parent_supervises(state)
        )
        return Reading(
            measures.commits.read(),
            measures.failed_commits,
            [(*key, each.read()) for key, each in measures.attempts.items()],
            node.activities.running,
            len(node.residency.residents),
            len(states),
            sum(depths),
            max(depths, default=0),
            dict(itertools.islice(named, _MAX_NAMED_MAILBOXES)),
            dict(node.scheduler.restarts),
        )


@attrs.define
class Survey(Ping):
    """The answer is the host, the process's id, the number of processes, and each tree's root."""

    place = "this process"
    max_runs: int

    def apply(self, node: Node) -> object:
        states = node.scheduler.processes
        roots = [
            self._describe(node, state.name or state.label, state, None, 0)
            for state in states
            if is_supervisor(state) and not _parent_supervises(state)
        ]
        return socket.gethostname(), os.getpid(), len(states), roots

    def _describe(
        self, node: Node, id: str, state: ProcessState | None, slot: Slot | None, depth: int
    ) -> tuple[Any, ...]:
        restarts = 0 if slot is None else slot.times_restarted
        resident = node.residency.residents.get(id)
        workflow_id = id if resident is not None and resident.slot is slot else None
        if state is None or not state.alive:
            waiting = "its restart" if slot is not None and slot.pending else None
            return id, None, None, None, workflow_id, None, restarts, 0, waiting, None, (), 0
        server = state.ties and state.ties.server
        strategy, children, more = None, [], 0
        if isinstance(server, SupervisorServer) and hasattr(server, "spec"):
            most = self.max_runs if isinstance(server, TypeSupervisor) else _MAX_CHILDREN
            strategy = server.spec.strategy
            children = [
                self._describe(
                    node, each.id, each.pid._state if each.pid else None, each, depth + 1
                )
                for each in itertools.islice(server.slots, most if depth < _MAX_DEPTH else 0)
            ]
            more = len(server.slots) - len(children)
        coroutine = state.coroutine
        if workflow_id is not None and resident is not None and resident.execution is not None:
            main = resident.execution.process.main
            coroutine = None if main is None else main.coroutine
        location = user_line(list(suspended_frames(coroutine)))
        identity = (id, state.name, state.number, state.label, workflow_id, strategy, restarts)
        return *identity, mailbox.depth(state), state.parked, location, children, more


def _parent_supervises(state: ProcessState) -> bool:
    parent = state.ties.parent if state.ties else None
    return parent is not None and parent.alive and is_supervisor(parent)
