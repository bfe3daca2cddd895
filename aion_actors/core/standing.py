"""Answering `describe` from what a run's process holds in memory."""

from __future__ import annotations

import heapq

from aion_actors.core.activities import Activities
from aion_actors.history.run_history import UPDATES
from aion_actors.history.unhandled import MAX_LISTED
from aion_actors.model.shape_basics import ANY
from aion_actors.nif.context import RunContext
from aion_actors.nif.signal import Receive
from aion_actors.protocol.standing import Standing


def standing_of(
    run_id: str, process: RunContext, activities: Activities, pending_requests: int
) -> Standing:
    held = activities.held_undos(run_id, process) if process.history.pending.busy else {}
    claims = {
        ordinal: (claim.queue, claim.ticket, claim.group, claim.priority)
        for ordinal in process.history.pending.activities
        if (claim := activities.claim_of(run_id, ordinal)) is not None
    }
    seqs, waits = _step_seqs(process), _waits(process)
    return Standing(run_id, seqs, waits, held, _set_aside(process), claims, pending_requests)


def _step_seqs(process: RunContext) -> list[int]:
    """A paused run's code has not seen every recorded answer, so history says what is open."""
    pending, seqs = process.history.pending, list[int]()
    for ordinal, step in process.steps.items():
        if (activity := pending.activities.get(ordinal)) is not None:
            seqs += (activity.command.seq, *activity.retry_seqs)
        elif any(
            ordinal in each
            for each in (pending.due, pending.children, pending.joins, pending.promises)
        ):
            seqs.append(step.command.seq)
    return seqs


def _waits(process: RunContext) -> list[tuple[str, str | None, int, str | None]]:
    waits: list[tuple[str, str | None, int, str | None]] = [
        ("message", None, wish.since, None)
        if name == UPDATES
        else ("signal", name, wish.since, _payload_type(wish))
        for name, queue in process.signals.items()
        for wish in queue.receivers
        if isinstance(wish, Receive)
    ]
    waits += [("nif", name, since, None) for name, since in (process.nif_calls or {}).values()]
    waits += [("condition", None, each.since, None) for each in process.conditions if each.is_shown]
    return waits


def _payload_type(wish: Receive) -> str | None:
    return None if wish.intake.given is ANY else wish.intake.given.label


def _set_aside(process: RunContext) -> list[tuple[int, str, str]]:
    discarded = {note.message_seq for _, _, note in process.history.discards}
    misfits = (
        (each.signal.seq, name, each.problem)
        for name, aside in process.set_aside.items()
        for each in aside.misfits
        if each.signal.seq not in discarded
    )
    return heapq.nsmallest(MAX_LISTED, misfits)
