"""Steps that met damage in the run that they are for, and so had no effect.

Workflow code never sees a store's error. The sender stalls, and takes them again when it goes on.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from aion_actors.engine import effects, late_answers
from aion_actors.history import rows
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.errors import CannotRun, StoreDamaged
from aion_actors.model.status import Status

if TYPE_CHECKING:
    from aion_actors.engine.node import Node


def hold(node: Node, sender_id: str, run_id: str, seq: int, problem: str) -> None:
    """Keep the step that is the sender's event `seq`, unless no run will ever wait for it."""
    sender = node.journal.find_open(sender_id, or_ended=True)
    if sender is None or sender.status is Status.COMPLETED:
        return
    if seq < sender.run_start or not late_answers.descends_from(node, sender, run_id):
        return
    is_retry = sender.run_id != run_id and not sender.status.ended
    # A retry takes a spawn or a join afresh, and waits for a message that it has not abandoned.
    if is_retry and not late_answers.give_up(node, sender, seq):
        return
    _keep(node, sender, [seq], problem)


def release(node: Node, sender: Stream) -> set[int]:
    """Forget the sender's steps, and return their events' numbers."""
    if seqs := _held(node, sender):
        node.journal.put(_key(sender), None)
    return seqs


def take_again(node: Node, sender: Stream) -> None:
    """If the damage is still there, and in its own shard, it stalls again before any turn."""
    try:
        commands = _to_repeat(node, sender)
    except StoreDamaged:
        return  # Its own history is damaged too, and must not keep an engine from starting.
    if commands:
        node.journal.put(_key(sender), None)
    seqs, problem = [], ""
    for command in commands:
        if isinstance(command, events.ChildWorkflowCancelRequested):
            node.endings.cancel_from(sender, command.child_id, None, only_its_child=True)
            continue
        try:
            effects.take_step(node, sender, command)
        except StoreDamaged as damage:
            seqs.append(command.seq)
            problem = problem or effects.report_damage(sender.workflow_id, command, damage)
    if seqs:
        _keep(node, sender, seqs, problem)


def _to_repeat(node: Node, sender: Stream) -> list[events.Command]:
    """The blocked steps, and their cancellations, which found no run to cancel at the time."""
    seqs, ordinals, found = _held(node, sender), set(), []
    for page in node.journal.pages(sender) if seqs else ():
        for event in page:
            if isinstance(event, events.Command) and event.seq in seqs:
                ordinals.add(event.ordinal)
                found.append(event)
            elif type(event) is events.ChildWorkflowCancelRequested and event.target in ordinals:
                found.append(event)
    return found


def _keep(node: Node, sender: Stream, seqs: list[int], problem: str) -> None:
    journal, key = node.journal, _key(sender)
    journal.put(key, (journal.row(key) or b"") + rows.pack_numbers(seqs))
    if sender.status is Status.RUNNING:
        node.residency.drop(sender.workflow_id)
        advice = "Restore the store from a backup, or terminate this run"
        node.lifecycle.stall(sender, CannotRun(f"{problem}. {advice}"))


def _held(node: Node, sender: Stream) -> set[int]:
    return set(rows.unpack_numbers(node.journal.row(_key(sender)) or b""))


def _key(sender: Stream) -> bytes:
    return rows.owned_key(sender.key, rows.BLOCKED_STEPS)
