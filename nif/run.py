"""Steps that concern the run itself: patches, attributes, and continuing as new."""

from __future__ import annotations

from aion_actors.model import events
from aion_actors.model.cancellation import outcome_of
from aion_actors.model.differences import NO_ORIGIN, Origin
from aion_actors.nif import signal
from aion_actors.nif.context import RunContext
from aion_actors.nif.outcomes import DONE, Outcome

_LARGE_HISTORY_BYTES = 32 * 1024 * 1024


def patched(ctx: RunContext, name: str) -> Outcome:
    """Gives whether the run takes the new path. Its first answer stands for the whole run."""
    if name in ctx.patches:
        return ("ok", ctx.patches[name])
    if refusal := ctx.refusal():
        return refusal
    return ("ok", takes_new_path(ctx, name))


def takes_new_path(ctx: RunContext, name: str) -> bool:
    """`patched`, for the engine's own decisions between a turn's branches."""
    marked_in = ctx.history.patches.get(name)
    if marked_in is not None and marked_in > ctx.turn:
        # The call has been added at a place that the run passed before it met the marker.
        return False
    taken = ctx.patches[name] = ctx.live or marked_in is not None
    if marked_in is None:
        ctx.note(events.PatchMarked(ctx.turn, 0, name))
    return taken


def unwinding(ctx: RunContext, error: BaseException | None) -> BaseException | None:
    """The outcome that a saga or a timeout is to act on as `error` leaves it, if there is one.

    Acting on a group is recorded, so that a history in which one passed unheeded replays that way.
    """
    outcome = outcome_of(error)
    if outcome is None or outcome is error:
        return outcome
    marked = patched(ctx, f"aion.exception-group.{ctx.turn}.{ctx.next_ordinal}")
    return outcome if marked == ("ok", True) else None


def set_attributes(ctx: RunContext, attributes_data: bytes) -> Outcome:
    if refusal := ctx.refusal():
        return refusal
    ctx.note(events.SearchAttributesUpdated(ctx.turn, 0, attributes_data))
    return DONE


def is_long(ctx: RunContext, events_limit: int) -> Outcome:
    """Gives whether the revealed history is long or large, which is the same on every replay."""
    is_large = ctx.size_bytes >= _LARGE_HISTORY_BYTES
    # The next run would set the same signals aside again, so they are no reason to begin one.
    length = ctx.turns + ctx.next_ordinal - (ctx.count_set_aside() if ctx.set_aside else 0)
    return ("ok", is_large or length > events_limit)


def continue_as_new(
    ctx: RunContext, input_data: bytes, origin: Origin = NO_ORIGIN, snapshot_data: bytes = b""
) -> Outcome:
    """End the run with this turn. Nothing that its code does from here on has any effect."""
    if refusal := ctx.refusal():
        return refusal
    signal.return_all(ctx)
    for aside in list(ctx.set_aside.values()):
        for misfit in aside.misfits[::-1]:
            signal.restore(ctx, misfit)
    position = (ctx.turn, ctx.next_ordinal)
    ctx.issue(events.WorkflowContinuedAsNew(*position, input_data, snapshot_data), origin)
    ctx.gone = True
    return DONE
