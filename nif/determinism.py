"""Time, ids and random numbers that are the same on every replay."""

from __future__ import annotations

from aion_actors.model.ids import workflow_uuid
from aion_actors.model.times import to_datetime
from aion_actors.nif.context import RunContext
from aion_actors.nif.outcomes import DONE, Outcome


def now(ctx: RunContext) -> Outcome:
    """Gives the time of the last arrival revealed. Queries may ask too."""
    return ("ok", to_datetime(ctx.now_microseconds))


def draw(ctx: RunContext) -> Outcome:
    """Permission to take a value from the run's generator, which a query must not advance."""
    return DONE if ctx.gone and ctx.read_only is None else ctx.refusal() or DONE


def uuid(ctx: RunContext) -> Outcome:
    """Gives the run's next UUID."""
    permission = draw(ctx)
    if permission is not DONE:
        return permission
    ctx.uuids += 1
    return ("ok", workflow_uuid(ctx.seed, ctx.uuids))
