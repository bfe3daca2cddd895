"""Activities: schedule one, await its result, cancel it."""

from __future__ import annotations

from aion_actors.model import events
from aion_actors.nif.context import ProcessContext
from aion_actors.nif.outcomes import Outcome
from aion_actors.nif.sources import Step
from aion_actors.nif.waiting import wait


class ActivityStep(Step):
    """`job` is the code to run. History never names it, so only a replay can supply it."""

    __slots__ = ("job",)

    job: object

    def abandon(self, ctx: ProcessContext) -> None:
        if self.tick is None:
            ctx.issue(events.ActivityCancelled(ctx.turn, ctx.next_ordinal, self.command.ordinal))
            ctx.settle(self, None)


def schedule(ctx: ProcessContext, name: str, input_data: bytes, job: object) -> Outcome:
    """Start an activity. Gives its step."""
    if refusal := ctx.refusal():
        return refusal
    command = ctx.issue(events.ActivityScheduled(ctx.turn, ctx.next_ordinal, name, input_data))
    step = ctx.steps[command.ordinal] = ActivityStep(ctx, command)
    step.job = job
    return ("ok", step)


def await_result(ctx: ProcessContext, step: Step) -> Outcome:
    """Gives `ActivityCompleted` or `ActivityFailed`."""
    return wait(ctx, step, ActivityStep)
