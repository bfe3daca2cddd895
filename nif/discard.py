"""Giving up a signal or an update that would otherwise hold its run up for good."""

from __future__ import annotations

import heapq

from aion_actors.history.run_history import Queued
from aion_actors.model import events
from aion_actors.nif import signal, update
from aion_actors.nif.context import RunContext


def apply_due(ctx: RunContext) -> None:
    """Carry out the discards that were recorded before this turn was first taken.

    A discard is recorded after the arrival that crashes the run, and yet has to act before it.
    """
    discards = ctx.history.discards
    while discards and discards[0][0] < ctx.turn:
        note = heapq.heappop(discards)[2]
        message = _take_out(ctx, note.message_seq)
        if isinstance(message, events.UpdateRequested):
            update.record_outcome(ctx, message, note.failure_data, failed=True)
        elif message is None:
            _cancel_handler(ctx, note)


def _take_out(ctx: RunContext, seq: int) -> Queued | None:
    """Remove the message from wherever it waits, if the code has not taken it."""
    for aside in ctx.set_aside.values():
        if (misfit := aside.numbered(seq)) is not None:
            signal.restore(ctx, misfit)
            break
    for queue in ctx.signals.values():
        for index, (_, message) in enumerate(queue.signals):
            if message.seq == seq:
                del queue.signals[index]
                ctx.count_consumed(message)
                signal.offer_all(ctx)
                return message
    arrivals = ctx.history.arrivals
    for index, arrival in enumerate(arrivals if seq > ctx.turn else ()):
        if arrival.seq == seq and isinstance(arrival, Queued):
            del arrivals[index]
            ctx.count_consumed(arrival)
            return arrival
    return None


def _cancel_handler(ctx: RunContext, note: events.MessageDiscarded) -> None:
    """Cancel every branch of an update that has begun, since any of them may be what crashes."""
    for branch in ctx.branches:
        if branch.handling is not None and branch.handling.request.seq == note.message_seq:
            branch.handling.discarded = note
            branch.interrupt(ctx, note)
