"""Callers who wait for a run to end, and what they are told."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from aion_actors.history.stream import STATUS_AFTER, Stream
from aion_actors.model import events
from aion_actors.model.errors import Closed, WorkflowFailed, WorkflowStalled
from aion_actors.model.events import Event
from aion_actors.model.failures import describe_failure
from aion_actors.model.status import Status
from aion_actors.runtime.replies import Reply

if TYPE_CHECKING:
    from aion_actors.engine.node import Node


class Results:
    """Each reply is settled with the event that ended or stalled the run, and its version."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self.waiting: dict[str, dict[Reply[Any], None]] = {}

    def wait(self, reply: Reply[Any], workflow_id: str) -> None:
        node = self._node
        stream = node.lifecycle.stream(workflow_id)
        if is_settled(stream) and stream.status_seq <= stream.committed_seq:
            reply.succeed((node.journal.event_at(stream, stream.status_seq), stream.version))
        else:
            self.waiting.setdefault(workflow_id, {})[reply] = None

    def look_again(self, workflow_id: str) -> None:
        journal = self._node.journal
        stream = journal.find(workflow_id) if workflow_id in self.waiting else None
        if stream is not None and is_settled(stream):
            self.publish(stream, journal.event_at(stream, stream.status_seq))

    def withdraw(self, reply: Reply[Any], workflow_id: str) -> None:
        replies = self.waiting.get(workflow_id)
        if replies is not None:
            replies.pop(reply, None)
            if not replies:
                del self.waiting[workflow_id]

    def publish(self, stream: Stream, event: Event) -> None:
        """Tell those who are waiting when `event` has been committed."""

        def tell() -> None:
            for reply in self.waiting.pop(stream.workflow_id, ()):
                reply.succeed((event, stream.version))

        self._node.commits.after(tell)

    def close(self) -> None:
        waiting, self.waiting = self.waiting, {}
        for workflow_id, replies in waiting.items():
            for reply in replies:
                reply.fail(Closed(f"the engine closed before workflow {workflow_id!r} ended"))


def is_settled(stream: Stream) -> bool:
    return stream.status.ended or stream.status is Status.STALLED


def result_of(workflow_id: str, event: Event, read: Callable[[bytes], Any]) -> Any:
    """Return the result that `event` holds, or raise what it tells of."""
    if isinstance(event, events.WorkflowCompleted):
        return read(event.result_data)
    if isinstance(event, events.WorkflowStalled):
        raise stalled_error(workflow_id, event)
    status = STATUS_AFTER[type(event)]
    if isinstance(event, events.WorkflowFailed):
        failure = event.failure
        message = f"workflow {workflow_id!r} failed: {describe_failure(event.failure_data)}"
        raise WorkflowFailed(message, status, failure) from failure
    if status is Status.TIMED_OUT:
        raise WorkflowFailed(f"workflow {workflow_id!r} timed out: its run_timeout passed", status)
    reason = getattr(event, "reason", None)
    raise WorkflowFailed(
        f"workflow {workflow_id!r} was {status}{f': {reason}' if reason else ''}", status
    )


def stalled_error(workflow_id: str, note: events.WorkflowStalled) -> WorkflowStalled:
    message = f"workflow {workflow_id!r} has stalled: {note.reason}\n{note.traceback}"
    return WorkflowStalled(message.rstrip(), note.reason, note.traceback)
