"""Updates and entity messages on their way in, and the callers who wait for their outcomes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from aion_actors.engine import late_answers
from aion_actors.engine.lifecycle import check_current
from aion_actors.engine.results import stalled_error
from aion_actors.engine.starting import StartOptions
from aion_actors.history import rows
from aion_actors.history.chunks import PAGE_BYTES, events_of, unpack
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.codec import decode
from aion_actors.model.errors import (
    AionError,
    Closed,
    IdConflict,
    NotRunning,
    StoreError,
    WorkflowStalled,
)
from aion_actors.model.signatures import pack_call
from aion_actors.model.status import Status
from aion_actors.runtime.replies import Reply

if TYPE_CHECKING:
    from aion_actors.engine.node import Node
    from aion_actors.engine.requests import Update

_Tell = Callable[[Reply[Any]], object]


class Updates:
    """A reply is settled with ``(failed, data)``.

    It stays here until its outcome is durable. Should that commit fail, the request is still
    recorded and will be handled again, so its caller must not be told that nothing happened.
    """

    def __init__(self, node: Node) -> None:
        self._node = node
        self._journal = node.journal
        # By workflow id and the request's number.
        self.waiting: dict[str, dict[int, list[Reply[Any]]]] = {}
        self._stream_keys: dict[str, bytes] = {}
        # Ids whose waiters' outcomes may be recorded already, as by a commit that reported failure.
        self._doubtful: set[str] = set()

    def request(self, reply: Reply[Any], update: Update) -> int | None:
        """Returns the number of the request, if `reply` is left waiting for its outcome."""
        node, journal = self._node, self._journal
        if update.entity is None:
            stream = node.lifecycle.stream(update.workflow_id)
        else:
            entity_type, key_data, version = update.entity
            stream = self.entity(update.workflow_id, entity_type, key_data, version or 1)
        key = update.key and update.key_at(journal, stream, must_keep=node.inbox.is_unattended)
        key_row = key and rows.owned_key(stream.key, rows.UPDATE_KEY, key)
        known = unpack(row) if key_row and (row := journal.row(key_row)) else ()
        if known[1:] or (known and not update.waits):
            node.commits.answer(reply, known[1:])
            return None
        if not known:
            check_current(stream, update.run_id)
            # One whose caller may have stopped waiting was promised that it would be handled.
            if update.waits and not node.inbox.is_unattended:
                self._refuse_if_stalled(stream)
            request = events.UpdateRequested(update.name, update.input_data, key)
            node.lifecycle.queue(stream, request, admitted=update.admitted)
            if key and key_row:
                journal.put(key_row, journal.pack((request.seq,)))
                update.claim_key(journal, stream, key)
            if not update.waits:
                node.commits.answer(reply, ())
                return None
            if (stalled := self._stall_of(stream)) is not None:
                node.commits.answer(reply, None, stalled)
                return None
            self._add_waiter(reply, stream, request.seq)
            return request.seq
        seq: int = known[0]
        self.wait(reply, stream, seq)
        return seq

    def wait(self, reply: Reply[Any], stream: Stream, seq: int) -> None:
        """Have `reply` wait for the outcome of an update that was recorded earlier."""
        if self._is_pending(stream, seq) and stream.status is not Status.STALLED:
            self._add_waiter(reply, stream, seq)
        elif (outcome := self._outcomes(stream, seq).get(seq)) is not None:
            self._node.commits.answer(reply, outcome)
        else:
            self._refuse_if_stalled(stream)
            raise self._without_outcome(stream)

    def wait_again(self, reply: Reply[Any], stream: Stream, seq: int) -> None:
        """`wait`, for one who waited at another node. The outcome may have come meanwhile."""
        self.wait(reply, stream, seq)
        if stream.workflow_id in self.waiting:
            self._doubtful.add(stream.workflow_id)
            # Later, so that all who come together share one reading of the history.
            self._node.scheduler.post(self._settle_doubt, stream.workflow_id)

    def look_again(self, workflow_id: str) -> None:
        """Tell the waiters what the history says of their updates."""
        if workflow_id in self.waiting and (stream := self._journal.find(workflow_id)):
            self._tell_outcomes(stream)
            seqs = self.waiting.get(workflow_id, ())
            over = [seq for seq in seqs if not self._is_pending(stream, seq)]
            self._once_durable(
                stream, over, lambda reply: reply.fail(self._without_outcome(stream))
            )
            if stream.status is Status.STALLED:
                note = self._journal.event_at(stream, stream.status_seq)
                if isinstance(note, events.WorkflowStalled):
                    self.run_stalled(stream, note)
        self._doubtful.discard(workflow_id)

    def entity(
        self, workflow_id: str, entity_type: str, key_data: bytes, senders_version: int = 0
    ) -> Stream:
        """The entity's stream, which is begun if this is its first message.

        A sender in another process may have code that we lack, and its message must be kept.
        """
        stream, registry = self._journal.find(workflow_id), self._node.registry
        if stream is None:
            is_foreign = senders_version and entity_type not in registry.names
            version = senders_version if is_foreign else registry.routed(entity_type).version
            input_data = pack_call((decode(key_data), b""), {})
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
            if node.courier.is_far(stream, command.caller[0]):
                node.courier.call_answered(stream, command.caller[0], command)
            else:
                late_answers.tell(node, stream.workflow_id, command)
        self._once_durable(stream, (seq,), lambda reply: reply.succeed(outcome))

    def run_closed(self, stream: Stream, only: Iterable[int] | None) -> None:
        """Refuse the callers of these updates, or of all."""
        if stream.workflow_id in self._doubtful:
            self._tell_outcomes(stream)
        self._once_durable(stream, only, lambda reply: reply.fail(_cut_off(stream.workflow_id)))

    def run_stalled(self, stream: Stream, note: events.WorkflowStalled) -> None:
        self._once_durable(
            stream, None, lambda reply: reply.fail(stalled_error(stream.workflow_id, note))
        )

    def rolled_back(self, stream: Stream, error: Callable[[], BaseException]) -> None:
        """Fail those whose requests were in the lost batch. The others are still recorded."""
        waiting = self.waiting.get(stream.workflow_id, ())
        if waiting:
            self._doubtful.add(stream.workflow_id)
        lost = [seq for seq in waiting if seq > stream.committed_seq]
        self._settle(stream.workflow_id, lost, lambda reply: reply.fail(error()))

    def forget(self, workflow_id: str) -> tuple[bytes, dict[int, list[Reply[Any]]]]:
        """The id's shard has gone. Returns its stream's key, and those who waited."""
        self._doubtful.discard(workflow_id)
        return self._stream_keys.pop(workflow_id), self.waiting.pop(workflow_id)

    def close(self) -> None:
        problem = "the engine closed first; the update is recorded, and will still be handled"
        for workflow_id, waiting in list(self.waiting.items()):
            self._settle(workflow_id, list(waiting), lambda reply: reply.fail(Closed(problem)))

    def _settle_doubt(self, workflow_id: str) -> None:
        node = self._node
        try:
            if workflow_id in self._doubtful:
                self.look_again(workflow_id)
        except StoreError as error:
            node.commits.abort(error)
            node.recovery.failed(error, [workflow_id])

    def _without_outcome(self, stream: Stream) -> AionError:
        definition = self._node.registry.find(stream.workflow_type, stream.version)
        if stream.status.ended or definition is None or not definition.is_entity:
            return _cut_off(stream.workflow_id)
        return AionError(
            f"entity {stream.workflow_id!r} has handled the call, but a snapshot has since "
            "replaced its answer; that of a call with a key is kept"
        )

    def _once_durable(self, stream: Stream, only: Iterable[int] | None, tell: _Tell) -> None:
        if (waiting := self.waiting.get(stream.workflow_id)) is not None:
            seqs = list(waiting if only is None else only)
            for seq in seqs:
                for reply in waiting.get(seq, ()):
                    if reply.in_batch:
                        tell(reply)
            self._node.commits.after(lambda: self._settle(stream.workflow_id, seqs, tell))

    def _tell_outcomes(self, stream: Stream) -> None:
        if seqs := set(self.waiting.get(stream.workflow_id, ())):
            for seq, outcome in self._outcomes(stream, min(seqs)).items():
                if seq in seqs:
                    self._once_durable(stream, (seq,), operator.methodcaller("succeed", outcome))

    def _outcomes(self, stream: Stream, seq: int) -> dict[int, tuple[bool, bytes]]:
        """Those recorded from event `seq` on, in any run that is kept, by the request's number."""
        store, found = self._journal.store, list(stream.tail)
        while chunks := store.chunks(stream.key, seq, PAGE_BYTES):
            page = (event for chunk in chunks for event in events_of(chunk))
            found += [event for event in page if type(event) is events.UpdateCompleted]
            seq = chunks[-1].last_seq + 1
        return {
            each.request_seq: (each.failed, each.data)
            for each in found
            if type(each) is events.UpdateCompleted
        }

    def _add_waiter(self, reply: Reply[Any], stream: Stream, seq: int) -> None:
        self.waiting.setdefault(stream.workflow_id, {}).setdefault(seq, []).append(reply)
        self._stream_keys[stream.workflow_id] = stream.key

    def _refuse_if_stalled(self, stream: Stream) -> None:
        if (stalled := self._stall_of(stream)) is not None:
            raise stalled

    def _stall_of(self, stream: Stream) -> WorkflowStalled | None:
        if stream.status is Status.STALLED:
            note = self._journal.event_at(stream, stream.status_seq)
            if isinstance(note, events.WorkflowStalled):
                return stalled_error(stream.workflow_id, note)
        return None

    def _settle(self, workflow_id: str, seqs: list[int], tell: _Tell) -> None:
        waiting = self.waiting.get(workflow_id, {})
        for seq in seqs:
            for reply in waiting.pop(seq, ()):
                tell(reply)
        if not waiting:
            self.waiting.pop(workflow_id, None)
            self._stream_keys.pop(workflow_id, None)

    def _is_pending(self, stream: Stream, seq: int) -> bool:
        backlog_row = rows.owned_key(stream.key, rows.BACKLOG, seq)
        return not stream.status.ended and (
            seq > stream.run_start or self._journal.row(backlog_row) is not None
        )


def _cut_off(workflow_id: str) -> NotRunning:
    return NotRunning(f"the run of workflow {workflow_id!r} ended before the update was done")
