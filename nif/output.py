"""A workflow's own writes to its streams."""

from __future__ import annotations

from aion_actors.model.limits import Limits
from aion_actors.model.written import Written, streams_full
from aion_actors.nif.context import RunContext
from aion_actors.nif.outcomes import DONE, Outcome
from aion_actors.runtime.coroutines import Dropped


def write(ctx: RunContext, name: str, data: bytes, limits: Limits) -> Outcome:
    """It commits with its turn, and replay leaves it out. So it happens once, with no event."""
    if refusal := ctx.refusal():
        return refusal
    if ctx.live:
        written = ctx.written = ctx.written or Written()
        written.add(name, data)
        if written.size_bytes > limits.max_stream_bytes:
            ctx.halt(streams_full(limits))
            raise Dropped
    return DONE
