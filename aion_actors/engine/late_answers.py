"""A call to an entity whose caller ended first. A retry takes it up, and does not repeat it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from aion_actors.engine.rollover import stored_backlog
from aion_actors.history import rows
from aion_actors.history.chunks import unpack
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.status import Status

if TYPE_CHECKING:
    from aion_actors.engine.node import Node


def keep(node: Node, entity: Stream, done: events.UpdateCompleted) -> None:
    """Give an outcome to the retry of its caller, or keep it for one."""
    journal = node.journal
    caller = None if done.caller is None else journal.find(done.caller[0])
    if done.caller is None or caller is None or done.caller_seq < caller.run_start:
        return
    key, ordinal = rows.owned_key(caller.key, rows.LATE_ANSWER, done.caller_seq), done.caller[2]
    if journal.row(key) == journal.pack((caller.run_id,)) and not caller.status.ended:
        journal.put(key, None)
        journal.remove_joiner(entity, (caller.workflow_id, caller.run_id, ordinal))
        answer = events.EntityFailed if done.failed else events.EntityAnswered
        node.lifecycle.arrive(caller, answer(ordinal, done.data))
    elif caller.status.ended and caller.status is not Status.COMPLETED:
        journal.put(key, journal.pack((done.failed, done.data)))


def take_up(node: Node, caller: Stream, call: events.EntityMessageSent) -> bool:
    """Say whether the call has had, or will yet have, its effect; if so, see that it is answered.

    One that failed has none, since its entity's state was put back.
    """
    journal = node.journal
    key = rows.owned_key(caller.key, rows.LATE_ANSWER, call.seq)
    kept = list(unpack(row)) if (row := journal.row(key)) else []
    if len(kept) == 2 and not kept[0]:
        node.lifecycle.arrive(caller, events.EntityAnswered(call.ordinal, kept[1]))
        return True
    entity = journal.find_open(call.target_id)
    if entity is None or not _is_pending(node, entity, caller.workflow_id, call.seq):
        return False
    journal.put(key, journal.pack((caller.run_id,)))
    journal.add_joiner(entity, (caller.workflow_id, caller.run_id, call.ordinal))
    return True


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
