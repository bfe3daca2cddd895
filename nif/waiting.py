"""The one way to wait, which every waiting NIF goes through."""

from __future__ import annotations

import types
from collections.abc import Callable, Generator
from typing import TypeVar

from aion_actors.nif.context import RunContext, Source
from aion_actors.nif.outcomes import SUSPENDED, Interrupted, Outcome, PinMismatch, UnknownStep
from aion_actors.runtime.coroutines import GIVE_WAY, PARK

S = TypeVar("S", bound=Source)


def wait(ctx: RunContext, source: object, kind: type[Source]) -> Outcome:
    """Resolve `source`, which must be a `kind` of this run's, or park the branch on it."""
    branch = ctx.branch
    if branch is None or ctx.read_only is not None or ctx.gone:
        return ctx.refusal() or SUSPENDED
    if not isinstance(source, kind) or source.owner is not ctx:
        return ("error", UnknownStep())
    # A marker that is still in the mailbox is passed over when its turn comes.
    branch.woken = False
    if branch.pin is not None and branch.pin is not source:
        return ("error", PinMismatch())
    interrupted = bool(branch.interrupts) and not branch.shields
    if not interrupted and source.poll(ctx) is None:
        return ctx.request_suspend(source)
    if interrupted:
        cause = branch.interrupts[0]
        error = None if ctx.loop is None else ctx.loop.cancellation(branch, cause)
        outcome: Outcome = ("error", Interrupted(getattr(cause, "reason", None), error))
    else:
        outcome = source.take(ctx)
    if branch.pin is not None:
        branch.pin = None
        source.unwatch(ctx, branch)
    if interrupted:
        del branch.interrupts[0]
        branch.cancels += 1
        source.abandon(ctx)
        ctx.unheeded.pop(source, None)
    return outcome


@types.coroutine
def call(
    ctx: RunContext, nif: Callable[[RunContext, S], Outcome], source: S
) -> Generator[object, None, Outcome]:
    """Call a waiting NIF, again from the top after each wake, until it has an outcome.

    In a process that is being dropped, this never returns.
    """
    ctx.budget -= 1
    if ctx.budget <= 0 and ctx.refusal() is None:
        yield GIVE_WAY
    while (outcome := nif(ctx, source)) is SUSPENDED or ctx.gone:
        yield PARK
    return outcome
