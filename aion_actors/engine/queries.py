"""Queries on their way to a run's process. They wait here, so they outlive any one process."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import attrs

from aion_actors.engine.lifecycle import check_current, not_running
from aion_actors.engine.results import stalled_error
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.codec import decode, encode
from aion_actors.model.errors import Closed, QueryFailed
from aion_actors.model.status import Status
from aion_actors.nif import query_pump
from aion_actors.runtime.replies import Reply
from aion_actors.workflow.execution import Execution

if TYPE_CHECKING:
    from aion_actors.engine.node import Node

HELD_UNDOS_QUERY = "\0held undos"
"""What `describe` asks of the activity service. No user's query can have this name."""


@attrs.define(eq=False)
class Query:
    reply: Reply[Any]
    name: str
    input_data: bytes
    allow_ended: bool
    after_seq: int
    run_id: str | None
    """The only run that may answer it, if its caller has named one."""


class Queries:
    def __init__(self, node: Node) -> None:
        self._node = node
        self.waiting: dict[str, deque[Query]] = {}

    def ask(
        self,
        reply: Reply[Any],
        stream: Stream,
        name: str,
        input_data: bytes,
        allow_ended: bool,
        run_id: str | None,
    ) -> None:
        node, workflow_id = self._node, stream.workflow_id
        if stream.status is Status.STALLED:
            note = node.journal.event_at(stream, stream.status_seq)
            if isinstance(note, events.WorkflowStalled):
                raise stalled_error(workflow_id, note)
        query = Query(reply, name, input_data, allow_ended, stream.last_arrival, run_id)
        self.waiting.setdefault(workflow_id, deque()).append(query)
        if stream.status is Status.RUNNING:
            node.residency.wake(stream)
        else:
            self.run_stopped(stream)

    def serve(self, stream: Stream, execution: Execution) -> None:
        """Answer those whose arrivals the execution has seen."""

        def answer(query: Query) -> object:
            check_current(stream, query.run_id)
            if query.name == HELD_UNDOS_QUERY:
                held = self._node.activities.held_undos(stream.run_id, execution.process)
                return encode(held), decode
            return execution.answer(query.name, query.input_data)

        queries = self.waiting[stream.workflow_id]
        tag, served = query_pump.pump(execution.process, queries, answer)
        if not queries:
            del self.waiting[stream.workflow_id]
        for query, (outcome, value) in served if tag == "ok" else ():
            error = value.error if outcome == "error" else None
            self._node.commits.answer(query.reply, value, error)

    def run_rewound(self, stream: Stream) -> None:
        for query in self.waiting.get(stream.workflow_id, ()):
            query.after_seq = min(query.after_seq, stream.last_arrival)

    def run_stopped(self, stream: Stream) -> None:
        """The run has ended or is paused. Those that allow it get the state that it stopped in."""
        allowed: deque[Query] = deque()
        for query in self.waiting.pop(stream.workflow_id, ()):
            if stream.mark and (query.allow_ended or not stream.status.ended):
                query.after_seq = stream.mark
                allowed.append(query)
            elif stream.status.ended:
                self._node.commits.answer(query.reply, None, not_running(stream))
            else:
                problem = f"workflow {stream.workflow_id!r} was paused before its first step"
                self._node.commits.answer(query.reply, None, QueryFailed(problem))
        if allowed:
            self.waiting[stream.workflow_id] = allowed
            self._node.residency.wake(stream)

    def run_stalled(self, stream: Stream, note: events.WorkflowStalled) -> None:
        self.refuse(stream.workflow_id, lambda: stalled_error(stream.workflow_id, note))

    def refuse(self, workflow_id: str, error: Callable[[], BaseException]) -> None:
        for query in self.waiting.pop(workflow_id, ()):
            self._node.commits.answer(query.reply, None, error())

    def close(self) -> None:
        for workflow_id in list(self.waiting):
            self.refuse(workflow_id, lambda: Closed("the engine closed before it could answer"))
