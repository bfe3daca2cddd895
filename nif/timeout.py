"""Timeout scopes: a timer that interrupts the branch that is inside the scope."""

from __future__ import annotations

from aion_actors.model import events
from aion_actors.nif import timer
from aion_actors.nif.context import Branch, RunContext
from aion_actors.nif.outcomes import BadArgument, Outcome, OutsideTurn, UnknownStep


class Scope:
    __slots__ = ("branch", "cancels_before", "deadline")

    def __init__(self, branch: Branch, deadline: timer.TimerStep) -> None:
        self.branch = branch
        self.deadline = deadline
        self.cancels_before = branch.cancels

    def notify(self, ctx: RunContext, *, first: bool) -> None:
        self.branch.interrupt(ctx, self)


def enter(ctx: RunContext, seconds: float) -> Outcome:
    """Open a scope around what the running branch does next. Gives the scope."""
    if not timer.is_duration(seconds):
        return ("error", BadArgument(f"a timeout cannot last {seconds!r} seconds"))
    if (refusal := ctx.refusal()) or ctx.branch is None:
        return refusal or ("error", OutsideTurn())
    deadline = timer.begin(ctx, timer.due_after(ctx, seconds), None, is_timeout=True)
    scope = Scope(ctx.branch, deadline)
    deadline.watch(ctx, scope)
    return ("ok", scope)


def leave(ctx: RunContext, scope: Scope) -> Outcome:
    """Close the scope. Gives whether its deadline, and nothing else, is unwinding the branch."""
    if refusal := ctx.refusal():
        return refusal
    branch, deadline = scope.branch, scope.deadline
    if deadline.owner is not ctx or scope not in deadline.watchers:
        return ("error", UnknownStep())
    deadline.unwatch(ctx, scope)
    fired = deadline.tick is not None
    if not fired:
        ctx.settle(deadline, None)
    elif scope in branch.interrupts:
        branch.interrupts.remove(scope)
        fired = False
    else:
        branch.cancels -= 1
    ctx.issue(
        events.WithTimeoutCompleted(ctx.turn, ctx.next_ordinal, deadline.command.ordinal, fired)
    )
    return ("ok", fired and branch.cancels <= scope.cancels_before)
