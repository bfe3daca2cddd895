"""Promises: steps that anybody who has their token can answer."""

from __future__ import annotations

from aion_actors.model import events
from aion_actors.model.intake import Intake
from aion_actors.model.shape_basics import ANY
from aion_actors.nif.context import RunContext, Step
from aion_actors.nif.outcomes import Outcome, UnknownStep
from aion_actors.nif.waiting import wait


class PromiseStep(Step):
    """Abandoning it does nothing: it stays open, and can be awaited again."""

    __slots__ = ("intake",)

    intake: Intake


def create(ctx: RunContext, intake: Intake) -> Outcome:
    """Gives its step. `intake` says which values it can be resolved with."""
    if refusal := ctx.refusal():
        return refusal
    is_typed = intake.given is not ANY
    created = events.PromiseCreated(ctx.turn, ctx.next_ordinal, is_typed, ctx.history.retry_seq)
    command = ctx.issue(created)
    step = ctx.steps[command.ordinal] = PromiseStep(ctx, command)
    step.intake = intake
    return ("ok", step)


def await_settled(ctx: RunContext, step: Step) -> Outcome:
    """Gives `PromiseResolved` or `PromiseRejected`."""
    return wait(ctx, step, PromiseStep)


def cancel(ctx: RunContext, step: object) -> Outcome:
    """Make its token useless. Gives whether it was still open."""
    if refusal := ctx.refusal():
        return refusal
    if not isinstance(step, PromiseStep) or step.owner is not ctx:
        return ("error", UnknownStep())
    was_open = step.tick is None
    if was_open:
        ctx.issue(events.PromiseCancelled(ctx.turn, ctx.next_ordinal, step.command.ordinal))
        ctx.settle(step, None)
    return ("ok", was_open)
