"""Steps that met damage in the run that they are for, and so had no effect.

Workflow code never sees a store's error. The sender stalls, and takes them again when it goes on.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from aion_actors.engine import effects, late_answers
from aion_actors.history import rows
from aion_actors.history.chunks import unpack
from aion_actors.history.stream import Stream
from aion_actors.model.errors import CannotRun, StoreDamaged
from aion_actors.model.status import Status

if TYPE_CHECKING:
    from aion_actors.engine.node import Node


def hold(node: Node, sender_id: str, run_id: str, seq: int, problem: str) -> None:
    """Keep the step that is the sender's event `seq`, unless no run will ever wait for it."""
    journal = node.journal
    sender = journal.find_open(sender_id, or_ended=True)
    if sender is None or sender.status is Status.COMPLETED:
        return
    if seq < sender.run_start or not late_answers.descends_from(node, sender, run_id):
        return
    is_retry = sender.run_id != run_id and not sender.status.ended
    # A retry takes a spawn or a join afresh, and waits for a message that it has not abandoned.
    if is_retry and not late_answers.give_up(node, sender, seq):
        return
    journal.put(_key(sender), journal.pack((*_held(node, sender), seq)))
    if sender.status is Status.RUNNING:
        node.residency.drop(sender_id)
        advice = "Restore the store from a backup, or terminate this run"
        node.lifecycle.stall(sender, CannotRun(f"{problem}. {advice}"))


def release(node: Node, sender: Stream) -> tuple[int, ...]:
    """Forget the sender's steps, and return their events' numbers."""
    if seqs := _held(node, sender):
        node.journal.put(_key(sender), None)
    return seqs


def take_again(node: Node, sender: Stream) -> None:
    try:
        steps: list[Any] = [node.journal.event_at(sender, seq) for seq in _held(node, sender)]
    except StoreDamaged:
        return  # Its own history is damaged too, and must not keep an engine from starting.
    if steps:
        node.journal.put(_key(sender), None)
    for step in steps:
        effects.perform(node, sender, step)


def _held(node: Node, sender: Stream) -> tuple[int, ...]:
    return tuple(unpack(row)) if (row := node.journal.row(_key(sender))) else ()


def _key(sender: Stream) -> bytes:
    return rows.owned_key(sender.key, rows.BLOCKED_STEPS)
