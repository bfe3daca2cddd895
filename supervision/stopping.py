"""Stopping children: ``shutdown``, a wait, then ``kill``."""

from __future__ import annotations

import math
from collections.abc import Sequence

from aion_actors.runtime import mailbox, requests
from aion_actors.runtime.process import Process
from aion_actors.runtime.replies import ProcessReply
from aion_actors.runtime.state import Pid


async def stop_together(ctx: Process, children: Sequence[tuple[Pid, float | None]]) -> None:
    """Stop each ``(pid, seconds)``, all under the longest timeout. None kills at once."""
    for pid, seconds in children:
        ctx.exit(pid, "kill" if seconds is None else "shutdown")
    longest = max((seconds or 0.0 for _, seconds in children), default=0.0)
    deadline = ctx._scheduler.clock.monotonic() + longest
    for pid, _ in children:
        if not await _ends_by(ctx, pid, deadline):
            ctx.exit(pid, "kill")
            await _ends_by(ctx, pid, math.inf)


async def _ends_by(ctx: Process, pid: Pid, deadline: float) -> bool:
    # Not `ctx.join`, which refuses a child that is at this moment calling its supervisor.
    reply = ProcessReply(ctx._state)
    requests.begin_join(reply, pid._state)
    left = max(deadline - ctx._scheduler.clock.monotonic(), 0.0)
    await ctx._park_until(reply, "stopping a child", None if left == math.inf else left)
    mailbox.withdraw(pid._state, reply)
    return reply.done
