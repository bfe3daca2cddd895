"""Updates and entity messages on their way in, and the callers who wait for their outcomes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from aion_actors.engine import late_answers
from aion_actors.engine.lifecycle import StartOptions
from aion_actors.engine.results import stalled_error
from aion_actors.history import rows
from aion_actors.history.chunks import unpack
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.codec import decode
from aion_actors.model.errors import Closed, IdConflict, NotRunning
from aion_actors.model.signatures import pack_call
from aion_actors.model.status import Status
from aion_actors.runtime.replies import Reply

if TYPE_CHECKING:
    from aion_actors.engine.node import Node

_Tell = Callable[[Reply[Any]], object]


class Update(NamedTuple):
    """A caller's request. With an `entity`, its type and key, the run is created if need be."""

    workflow_id: str
    name: str
    input_data: bytes
    key: str | None
    waits: bool = True
    entity: tuple[str, bytes] | None = None


class Updates:
    """A reply is settled with ``(failed, data)``.

    It stays here until its outcome is durable. Should that commit fail, the request is still
    recorded and will be handled again, so its caller must not be told that nothing happened.
    """

    def __init__(self, node: Node) -> None:
        self._node = node
        self._journal = node.journal
        # By workflow id and the request's number.
        self._waiting: dict[str, dict[int, list[Reply[Any]]]] = {}

    def request(self, reply: Reply[Any], update: Update) -> None:
        node, journal = self._node, self._journal
        if update.entity is None:
            stream = node.lifecycle.stream(update.workflow_id)
        else:
            stream = self.entity(update.workflow_id, *update.entity)
        key_row = update.key and rows.owned_key(stream.key, rows.UPDATE_KEY, update.key)
        known = unpack(row) if key_row and (row := journal.row(key_row)) else ()
        if known[1:] or (known and not update.waits):
            node.commits.answer(reply, known[1:])
            return
        if update.waits and stream.status is Status.STALLED:
            note = journal.event_at(stream, stream.status_seq)
            if isinstance(note, events.WorkflowStalled):
                raise stalled_error(stream.workflow_id, note)
        if not known:
            request = events.UpdateRequested(update.name, update.input_data, update.key)
            node.lifecycle.queue(stream, request)
            known = (request.seq,)
            if key_row:
                journal.put(key_row, journal.pack(known))
        elif not self._is_pending(stream, known[0]):
            raise _cut_off(stream.workflow_id)
        if update.waits:
            self._waiting.setdefault(stream.workflow_id, {}).setdefault(known[0], []).append(reply)
        else:
            node.commits.answer(reply, ())

    def entity(self, workflow_id: str, entity_type: str, key_data: bytes) -> Stream:
        """The entity's stream, which is begun if this is its first message."""
        stream = self._journal.find(workflow_id)
        if stream is None:
            version = self._node.registry.routed(entity_type).version
            input_data = pack_call((decode(key_data), None), {})
            start = self._node.lifecycle.start
            return start(workflow_id, entity_type, version, input_data, StartOptions())[0]
        if stream.workflow_type != entity_type:
            raise IdConflict(f"workflow {workflow_id!r} is a {stream.workflow_type!r}")
        return stream

    def completed(self, stream: Stream, command: events.UpdateCompleted) -> None:
        node, journal, seq = self._node, self._journal, command.request_seq
        outcome = (command.failed, command.data)
        if command.key is not None:
            key_row = rows.owned_key(stream.key, rows.UPDATE_KEY, command.key)
            journal.put(key_row, journal.pack((seq, *outcome)))
        if command.caller is not None:
            journal.remove_joiner(stream, command.caller)
            answer = events.EntityFailed if command.failed else events.EntityAnswered
            if not node.lifecycle.answer(command.caller, answer(command.caller[2], command.data)):
                late_answers.keep(node, stream, command)
        self._once_durable(stream, (seq,), lambda reply: reply.succeed(outcome))

    def run_closed(self, stream: Stream, only: Iterable[int] | None) -> None:
        """Refuse the callers of these updates, or of all."""
        self._once_durable(stream, only, lambda reply: reply.fail(_cut_off(stream.workflow_id)))

    def run_stalled(self, stream: Stream, note: events.WorkflowStalled) -> None:
        self._once_durable(
            stream, None, lambda reply: reply.fail(stalled_error(stream.workflow_id, note))
        )

    def rolled_back(self, stream: Stream, error: Callable[[], BaseException]) -> None:
        """Fail those whose requests were in the lost batch. The others are still recorded."""
        waiting = self._waiting.get(stream.workflow_id, ())
        lost = [seq for seq in waiting if seq > stream.committed_seq]
        self._settle(stream.workflow_id, lost, lambda reply: reply.fail(error()))

    def close(self) -> None:
        problem = "the engine closed first; the update is recorded, and will still be handled"
        for workflow_id, waiting in list(self._waiting.items()):
            self._settle(workflow_id, list(waiting), lambda reply: reply.fail(Closed(problem)))

    def _once_durable(self, stream: Stream, only: Iterable[int] | None, tell: _Tell) -> None:
        if (waiting := self._waiting.get(stream.workflow_id)) is not None:
            seqs = list(waiting if only is None else only)
            self._node.commits.after(lambda: self._settle(stream.workflow_id, seqs, tell))

    def _settle(self, workflow_id: str, seqs: list[int], tell: _Tell) -> None:
        waiting = self._waiting.get(workflow_id, {})
        for seq in seqs:
            for reply in waiting.pop(seq, ()):
                tell(reply)
        if not waiting:
            self._waiting.pop(workflow_id, None)

    def _is_pending(self, stream: Stream, seq: int) -> bool:
        backlog_row = rows.owned_key(stream.key, rows.BACKLOG, seq)
        return not stream.status.ended and (
            seq > stream.run_start or self._journal.row(backlog_row) is not None
        )


def _cut_off(workflow_id: str) -> NotRunning:
    return NotRunning(f"the run of workflow {workflow_id!r} ended before the update was done")
