"""Stopping children: ``shutdown``, a wait, then ``kill``."""

from __future__ import annotations

import math
from collections.abc import Sequence

from aion_actors.runtime import mailbox, requests
from aion_actors.runtime.process import Process
from aion_actors.runtime.replies import ProcessReply
from aion_actors.runtime.state import Pid


async def stop_together(ctx: Process, children: Sequence[tuple[Pid, float | None]]) -> None:
    """Stop each ``(pid, seconds)``. None kills at once, and the finite share the longest."""
    for pid, seconds in children:
        ctx.exit(pid, "kill" if seconds is None else "shutdown")
    limited = [(pid, seconds or 0.0) for pid, seconds in children if seconds != math.inf]
    deadline = ctx._scheduler.clock.monotonic() + max((each for _, each in limited), default=0.0)
    for pid, _ in limited:
        if not await _ends_by(ctx, pid, deadline):
            ctx.exit(pid, "kill")
    for pid, _ in children:
        await _ends_by(ctx, pid, math.inf)


async def _ends_by(ctx: Process, pid: Pid, deadline: float) -> bool:
    # Not `ctx.join`, which refuses a child that is at this moment calling its supervisor.
    reply = ProcessReply(ctx._state)
    requests.begin_join(reply, pid._state)
    left = max(deadline - ctx._scheduler.clock.monotonic(), 0.0)
    await ctx._park_until(reply, "stopping a child", None if left == math.inf else left)
    mailbox.withdraw(pid._state, reply)
    return reply.done
