"""Branches: start one, await its end, and cancel one or a step."""

from __future__ import annotations

from collections.abc import Coroutine
from typing import Any

from aion_actors.nif.context import Branch, RunContext, Source
from aion_actors.nif.outcomes import DONE, Outcome, UnknownStep
from aion_actors.nif.waiting import wait


def start(ctx: RunContext, coroutine: Coroutine[Any, Any, Any]) -> Outcome:
    """Run `coroutine` as a branch, after those that are already due. Gives the branch."""
    if refusal := ctx.refusal():
        coroutine.close()
        return refusal
    return ("ok", begin(ctx, coroutine))


def await_end(ctx: RunContext, branch: Branch) -> Outcome:
    """Gives the branch once it has its `value` or `error`."""
    return wait(ctx, branch, Branch)


def cancel(ctx: RunContext, source: Source) -> Outcome:
    """Cancel an activity, a timer or a branch. Gives whether it was still open."""
    if refusal := ctx.refusal():
        return refusal
    if source.owner is not ctx:
        return ("error", UnknownStep())
    was_open = source.tick is None
    source.abandon(ctx)
    return ("ok", was_open)


def begin(ctx: RunContext, coroutine: Coroutine[Any, Any, Any]) -> Branch:
    branch = Branch(ctx, coroutine)
    ctx.branches[branch] = None
    ctx.wake(branch)
    if ctx.loop is not None:
        ctx.loop.adopt(branch)
    return branch


def shield(ctx: RunContext, change: int) -> Outcome:
    """With 1, hold back the running branch's interrupts, and the run's end; with -1, let go."""
    if (refusal := ctx.refusal()) or ctx.branch is None:
        return refusal or DONE
    ctx.branch.shields += change
    ctx.shields += change
    return DONE
