"""Answering a call to an entity. If its caller ended first, a retry takes it up unrepeated."""

from __future__ import annotations

from typing import TYPE_CHECKING

from aion_actors.engine.rollover import stored_backlog
from aion_actors.history import rows
from aion_actors.history.chunks import unpack
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.events import StepAddress
from aion_actors.model.status import Status

if TYPE_CHECKING:
    from aion_actors.engine.node import Node


def tell(node: Node, entity_id: str, done: events.UpdateCompleted) -> None:
    """Give an outcome to its caller, whose shard this node owns, or to that one's retry.

    If the caller has ended, it is kept for a retry.
    """
    journal = node.journal
    caller = None if done.caller is None else journal.find_open(done.caller[0], or_ended=True)
    if done.caller is None or caller is None or done.caller_seq < caller.run_start:
        return
    key, ordinal = _key(caller, done.caller_seq), done.caller[2]
    answer = (events.EntityFailed if done.failed else events.EntityAnswered)(ordinal, done.data)
    if caller.status.ended:
        if caller.status is not Status.COMPLETED:
            journal.put(key, journal.pack((done.failed, done.data)))
    elif caller.run_id == done.caller[1]:
        node.lifecycle.arrive(caller, answer)
    elif give_up(node, caller, done.caller_seq):
        if (entity := journal.find_open(entity_id)) is not None:
            journal.remove_joiner(entity, (caller.workflow_id, caller.run_id, ordinal))
        node.lifecycle.arrive(caller, answer)


def take_up(node: Node, caller: Stream, call: events.EntityMessageSent) -> bool:
    """Say whether the call is seen to without being sent again now.

    One that failed has had no effect, since its entity's state was put back.
    """
    journal, key = node.journal, _key(caller, call.seq)
    kept = list(unpack(row)) if (row := journal.row(key)) else []
    if len(kept) == 2 and not kept[0]:
        node.lifecycle.arrive(caller, events.EntityAnswered(call.ordinal, kept[1]))
        return True
    address = (caller.workflow_id, caller.run_id, call.ordinal)
    if node.courier.is_far(caller, call.target_id):
        node.courier.call_taken_up(call.target_id, address, call.seq)
    elif not join_pending(node, call.target_id, address, call.seq):
        return False
    journal.put(key, journal.pack((caller.run_id,)))
    return True


def join_pending(node: Node, entity_id: str, caller: StepAddress, seq: int) -> bool:
    """If the entity has yet to answer that call, have `caller` told should it end first."""
    entity = node.journal.find_open(entity_id)
    if entity is None or not _is_pending(node, entity, caller[0], seq):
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


def _is_pending(node: Node, entity: Stream, caller_id: str, seq: int) -> bool:
    pending = False
    backlog: list[events.Event] = [*stored_backlog(node, entity)]
    for page in (backlog, *node.journal.pages(entity)):
        for event in page:
            if (
                isinstance(event, events.UpdateRequested | events.UpdateCompleted)
                and event.caller is not None
                and (event.caller[0], event.caller_seq) == (caller_id, seq)
            ):
                pending = isinstance(event, events.UpdateRequested)
    return pending
