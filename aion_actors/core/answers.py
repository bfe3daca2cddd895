"""Giving a run the answers to its steps, though it may have ended or been retried meanwhile.

A retry must not send a message twice. So an answer that comes after the run's end is kept for the
retry, and a retry that finds a message still unanswered waits for that one's answer.
"""

from __future__ import annotations

import contextlib

from aion_actors.core.batch import BatchJournal
from aion_actors.core.handlers import handles
from aion_actors.core.outbox import Outbox
from aion_actors.core.rollover import stored_backlog
from aion_actors.core.runs import Runs
from aion_actors.core.shards import Shards
from aion_actors.history import rows
from aion_actors.history.chunks import event_of, read_page, unpack
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.codec import encode
from aion_actors.model.errors import StoreDamaged
from aion_actors.model.events import Arrival, Event, StepAddress
from aion_actors.model.status import Status
from aion_actors.protocol import between


class Answers:
    def __init__(self, journal: BatchJournal, shards: Shards, outbox: Outbox, runs: Runs) -> None:
        self._journal, self._shards, self._outbox, self._runs = journal, shards, outbox, runs
        outbox.take_answer = self.take

    @handles(between.StepAnswered)
    def step_answered(self, message: between.StepAnswered) -> None:
        self.take(message.workflow_id, message.run_id, event_of(message.event), message.seq)

    def take(self, workflow_id: str, run_id: str, answer: Arrival, seq: int) -> None:
        if seq:
            self._deliver(workflow_id, run_id, seq, answer)
        elif (stream := self._journal.find_open(workflow_id)) and stream.run_id == run_id:
            self._runs.arrive(stream, answer)

    @handles(between.CallAnswered)
    def call_answered(self, message: between.CallAnswered) -> None:
        done = event_of(message.event)
        caller_id, run_id, ordinal = done.caller
        answer = (events.EntityFailed if done.failed else events.EntityAnswered)(ordinal, done.data)
        retry = self._deliver(caller_id, run_id, done.caller_seq, answer)
        if retry is not None and (entity := self._journal.find_open(message.entity_id)):
            self._journal.remove_joiner(entity, (caller_id, retry.run_id, ordinal))

    @handles(between.CallTakenUp)
    def call_taken_up(self, message: between.CallTakenUp) -> None:
        if not self._join_pending(message.workflow_id, message.caller, message.seq, None):
            reply = between.CallNotPending(*message.caller[:2], message.seq)
            self._outbox.send(self._shards.of(message.workflow_id), reply)

    def take_up(
        self, sender: Stream, step: events.SignalSent | events.EntityMessageSent, unheard: bool
    ) -> bool:
        """Return whether a retry's step is answered or in flight, and so must not be sent again.

        One that failed has had no effect: it was refused, or its entity's state was put back.
        """
        journal, key = self._journal, _key(sender, step.seq)
        kept = list(unpack(row)) if (row := journal.row(key)) else []
        is_signal = isinstance(step, events.SignalSent)
        if len(kept) == 2 and not kept[0]:
            delivered = events.SignalDelivered(step.ordinal)
            answer = delivered if is_signal else events.EntityAnswered(step.ordinal, kept[1])
            self._runs.arrive(sender, answer)
            return True
        address = (sender.workflow_id, sender.run_id, step.ordinal)
        is_call = not is_signal and step.name == "handle_call"
        is_pending = unheard and len(kept) < 2
        # Any other message is sure of an answer, whatever becomes of its target.
        if is_call and self._shards.of(step.target_id) == sender.shard:
            is_pending = self._join_pending(step.target_id, address, step.seq, sender)
        elif is_call and is_pending:
            self._outbox.post(between.CallTakenUp(step.target_id, address, step.seq))
        if is_pending or kept:
            journal.put(key, journal.pack((sender.run_id,)) if is_pending else None)
        return is_pending

    def stop_waiting(self, sender: Stream, seq: int) -> bool:
        """Forget a message that the current run has taken up, and return whether it had."""
        journal, key = self._journal, _key(sender, seq)
        if journal.row(key) != journal.pack((sender.run_id,)):
            return False
        journal.put(key, None)
        return True

    def find_sender(self, sender_id: str, run_id: str, seq: int) -> Stream | None:
        """Return the stream if that run, or a retry, may yet need the answer to event `seq`."""
        sender = self._journal.find_open(sender_id, or_ended=True)
        if sender is None or sender.status is Status.COMPLETED or seq < sender.run_start:
            return None
        return sender if self._descends_from(sender, run_id) else None

    def _deliver(self, sender_id: str, run_id: str, seq: int, answer: Arrival) -> Stream | None:
        """Answer the sender's event `seq`, and return its stream if a retry has had the answer."""
        journal, sender = self._journal, self.find_sender(sender_id, run_id, seq)
        if sender is None:
            return None
        if sender.status.ended:
            failure_data = getattr(answer, "failure_data", None)
            data = failure_data or getattr(answer, "result_data", encode(None))
            journal.put(_key(sender, seq), journal.pack((failure_data is not None, data)))
        elif sender.run_id == run_id:
            self._runs.arrive(sender, answer)
        elif self.stop_waiting(sender, seq):
            self._runs.arrive(sender, answer)
            return sender
        return None

    def _join_pending(
        self, entity_id: str, caller: StepAddress, seq: int, sender: Stream | None
    ) -> bool:
        """If the entity has yet to answer that call, have `caller` told should it end first.

        `sender` is the caller's stream, unless its own shard has vouched that the call was sent.
        """
        # Damage must be raised: a call that was taken for not pending would be sent a second time.
        entity = self._journal.find(entity_id)
        if entity is None or entity.status.ended:
            return False
        if not any(
            sender is None or self._descends_from(sender, run_id)
            for run_id in self._runs_awaiting(entity, caller[0], seq)
        ):
            return False
        self._journal.add_joiner(entity, caller)
        return True

    def _descends_from(self, sender: Stream, run_id: str) -> bool:
        """Return whether its run is that one or a retry of it, not a later use of a deleted id."""
        if sender.run_id == run_id or not sender.retry_seq:
            return sender.run_id == run_id
        if self._journal.row(rows.owned_key(sender.key, rows.CLOSED_RUN, run_id)) is not None:
            return True
        # Retention may have taken that row. A retry may have abandoned the note of an earlier one.
        beginnings = (events.WorkflowStarted, events.WorkflowRetried)
        with contextlib.suppress(StoreDamaged):
            seq = sender.run_start
            while seq <= min(sender.retry_seq, sender.committed_seq):
                page = read_page(self._journal.store, sender.key, seq)
                if any(isinstance(each, beginnings) and each.run_id == run_id for each in page):
                    return True
                seq += len(page)
        return False

    def _runs_awaiting(self, entity: Stream, caller_id: str, seq: int) -> list[str]:
        # By run, since one that had the id before a delete may have a call of the same number.
        pending: dict[str, bool] = {}
        backlog: list[Event] = [*stored_backlog(self._journal, entity)]
        for page in (backlog, *self._journal.pages(entity)):
            for event in page:
                if (
                    isinstance(event, events.UpdateRequested | events.UpdateCompleted)
                    and event.caller is not None
                    and (event.caller[0], event.caller_seq) == (caller_id, seq)
                ):
                    pending[event.caller[1]] = isinstance(event, events.UpdateRequested)
        return [run_id for run_id, is_pending in pending.items() if is_pending]


def _key(sender: Stream, seq: int) -> bytes:
    return rows.owned_key(sender.key, rows.LATE_ANSWER, seq)
