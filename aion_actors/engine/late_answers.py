"""Answers to a call to an entity, and to any message for another shard.

If its sender ended first, a retry takes the message up unrepeated.
"""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

from aion_actors.engine.rollover import stored_backlog
from aion_actors.history import rows
from aion_actors.history.chunks import read_page, unpack
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.codec import encode
from aion_actors.model.errors import StoreDamaged
from aion_actors.model.events import StepAddress
from aion_actors.model.status import Status

if TYPE_CHECKING:
    from aion_actors.engine.node import Node


def tell(node: Node, entity_id: str, done: events.UpdateCompleted) -> None:
    """Give an outcome to its caller, whose shard this node owns, or to that one's retry."""
    if done.caller is None:
        return
    caller_id, run_id, ordinal = done.caller
    answer = (events.EntityFailed if done.failed else events.EntityAnswered)(ordinal, done.data)
    retry = deliver(node, caller_id, run_id, done.caller_seq, answer)
    if retry is not None and (entity := node.journal.find_open(entity_id)) is not None:
        node.journal.remove_joiner(entity, (caller_id, retry.run_id, ordinal))


def deliver(
    node: Node, sender_id: str, run_id: str, seq: int, answer: events.Answer
) -> Stream | None:
    """Answer the sender's event `seq`, and return its stream if a retry has had the answer.

    If the sender has ended, the answer is kept for a retry.
    """
    journal = node.journal
    sender = journal.find_open(sender_id, or_ended=True)
    if sender is None or seq < sender.run_start or not descends_from(node, sender, run_id):
        return None
    if sender.status.ended:
        if sender.status is not Status.COMPLETED:
            failure_data = getattr(answer, "failure_data", None)
            data = failure_data or getattr(answer, "result_data", encode(None))
            journal.put(_key(sender, seq), journal.pack((failure_data is not None, data)))
    elif sender.run_id == run_id:
        node.lifecycle.arrive(sender, answer)
    elif give_up(node, sender, seq):
        node.lifecycle.arrive(sender, answer)
        return sender
    return None


def take_up(
    node: Node, sender: Stream, step: events.SignalSent | events.EntityMessageSent, unheard: bool
) -> bool:
    """Say whether the step is seen to without being sent again now.

    One that failed has had no effect: it was refused, or its entity's state was put back.
    """
    journal, key = node.journal, _key(sender, step.seq)
    kept = list(unpack(row)) if (row := journal.row(key)) else []
    is_signal = isinstance(step, events.SignalSent)
    if len(kept) == 2 and not kept[0]:
        delivered = events.SignalDelivered(step.ordinal)
        answer = delivered if is_signal else events.EntityAnswered(step.ordinal, kept[1])
        node.lifecycle.arrive(sender, answer)
        return True
    address = (sender.workflow_id, sender.run_id, step.ordinal)
    is_call = not is_signal and step.name == "handle_call"
    is_pending = unheard and len(kept) < 2
    # Any other message is sure of an answer, whatever becomes of its target.
    if is_call and not node.courier.is_far(sender, step.target_id):
        is_pending = join_pending(node, step.target_id, address, step.seq, sender)
    elif is_call and is_pending:
        node.courier.call_taken_up(step.target_id, address, step.seq)
    if is_pending or kept:
        journal.put(key, journal.pack((sender.run_id,)) if is_pending else None)
    return is_pending


def join_pending(
    node: Node, entity_id: str, caller: StepAddress, seq: int, sender: Stream | None = None
) -> bool:
    """If the entity has yet to answer that call, have `caller` told should it end first.

    `sender` is the caller's stream, unless its own shard has vouched that the call was sent.
    """
    # Damage must be raised: a call that was taken for not pending would be sent a second time.
    entity = node.journal.find(entity_id)
    if entity is None or entity.status.ended:
        return False
    if not any(
        sender is None or descends_from(node, sender, run_id)
        for run_id in _runs_awaiting(node, entity, caller[0], seq)
    ):
        return False
    node.journal.add_joiner(entity, caller)
    return True


def give_up(node: Node, caller: Stream, seq: int) -> bool:
    """Stop waiting for a call that the current run has taken up, and say whether it had."""
    journal, key = node.journal, _key(caller, seq)
    if journal.row(key) != journal.pack((caller.run_id,)):
        return False
    journal.put(key, None)
    return True


def _key(caller: Stream, seq: int) -> bytes:
    return rows.owned_key(caller.key, rows.LATE_ANSWER, seq)


def descends_from(node: Node, sender: Stream, run_id: str) -> bool:
    """Whether its run is that one or a retry of it, and not of a later use of a deleted id."""
    if sender.run_id == run_id or not sender.retry_seq:
        return sender.run_id == run_id
    if node.journal.row(rows.owned_key(sender.key, rows.CLOSED_RUN, run_id)) is not None:
        return True
    # Retention may have taken that row. A retry may have abandoned the note of an earlier one.
    beginnings = (events.WorkflowStarted, events.WorkflowRetried)
    with contextlib.suppress(StoreDamaged):
        seq = sender.run_start
        while seq <= min(sender.retry_seq, sender.committed_seq):
            page = read_page(node.journal.store, sender.key, seq)
            if any(isinstance(each, beginnings) and each.run_id == run_id for each in page):
                return True
            seq += len(page)
    return False


def _runs_awaiting(node: Node, entity: Stream, caller_id: str, seq: int) -> list[str]:
    # By run, since one that had the id before a delete may have a call of the same number.
    pending: dict[str, bool] = {}
    backlog: list[events.Event] = [*stored_backlog(node, entity)]
    for page in (backlog, *node.journal.pages(entity)):
        for event in page:
            if (
                isinstance(event, events.UpdateRequested | events.UpdateCompleted)
                and event.caller is not None
                and (event.caller[0], event.caller_seq) == (caller_id, seq)
            ):
                pending[event.caller[1]] = isinstance(event, events.UpdateRequested)
    return [run_id for run_id, is_pending in pending.items() if is_pending]
