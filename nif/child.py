"""Child workflows, and joining any run by its id."""

from __future__ import annotations

from aion_actors.model import events
from aion_actors.model.differences import NO_ORIGIN, Origin
from aion_actors.model.ids import child_id
from aion_actors.model.queues import Placement
from aion_actors.nif.context import RunContext, Source, Step
from aion_actors.nif.outcomes import DONE, Outcome, UnknownStep
from aion_actors.nif.waiting import wait


class ChildStep(Step):
    """Abandoning it does nothing: the child runs on, and can be awaited again."""

    __slots__ = ()

    command: events.ChildWorkflowStarted | events.ChildWorkflowJoined


class SupervisedStep(ChildStep):
    """`running` settles once the child has been started."""

    __slots__ = ("running",)

    def __init__(self, ctx: RunContext, command: events.Command) -> None:
        super().__init__(ctx, command)
        self.running = Source(ctx)


def spawn(
    ctx: RunContext,
    workflow_type: str,
    version: int,
    input_data: bytes,
    workflow_id: str | None = None,
    on_parent_close: str = "cancel",
    origin: Origin = NO_ORIGIN,
    placement: Placement | None = None,
) -> Outcome:
    """Start a child with this turn's commit. Gives its step."""
    if refusal := ctx.refusal():
        return refusal
    ordinal = ctx.next_ordinal
    if workflow_id is None:
        workflow_id = child_id(ctx.workflow_id, ctx.seed, ordinal)
    child = (workflow_id, workflow_type, version, input_data, on_parent_close)
    return _open(
        ctx,
        events.ChildWorkflowStarted(ctx.turn, ordinal, *child, False, placement, ctx.headers_data),
        origin,
    )


def spawn_supervised(
    ctx: RunContext,
    workflow_type: str,
    version: int,
    input_data: bytes,
    workflow_id: str,
    on_parent_close: str = "cancel",
) -> Outcome:
    """Start a child, even if its id has had a run that has ended. Gives its step."""
    if refusal := ctx.refusal():
        return refusal
    child = (workflow_id, workflow_type, version, input_data, on_parent_close)
    command = ctx.issue(
        events.ChildWorkflowStarted(
            ctx.turn, ctx.next_ordinal, *child, True, None, ctx.headers_data
        )
    )
    step = ctx.steps[command.ordinal] = SupervisedStep(ctx, command)
    return ("ok", step)


def note_running(ctx: RunContext, arrival: events.ChildWorkflowRunning) -> None:
    if isinstance(step := ctx.steps.get(arrival.ordinal), SupervisedStep):
        step.running.tick = ctx.tick
        step.running.announce(ctx)


def stop(ctx: RunContext, workflow_id: str, reason: str, *, terminate: bool) -> Outcome:
    """Cancel or terminate a child. The steps that wait for its end go on waiting."""
    if refusal := ctx.refusal():
        return refusal
    position = (ctx.turn, ctx.next_ordinal)
    ctx.issue(events.ChildWorkflowStopRequested(*position, workflow_id, reason, terminate))
    return DONE


def join(ctx: RunContext, workflow_id: str) -> Outcome:
    """Ask to be told how a run ends. Gives the step."""
    return ctx.refusal() or _open(
        ctx, events.ChildWorkflowJoined(ctx.turn, ctx.next_ordinal, workflow_id)
    )


def await_child(ctx: RunContext, step: Step) -> Outcome:
    """Gives the arrival that tells how the run ended, however that was, or the refusal."""
    return wait(ctx, step, ChildStep)


def cancel(ctx: RunContext, step: object) -> Outcome:
    """Ask the run to cancel, and ignore how it ends. Gives whether the step was still open."""
    if refusal := ctx.refusal():
        return refusal
    if not isinstance(step, ChildStep) or step.owner is not ctx:
        return ("error", UnknownStep())
    was_open = step.tick is None
    if was_open:
        target, child = step.command.ordinal, step.command.child_id
        ctx.issue(events.ChildWorkflowCancelRequested(ctx.turn, ctx.next_ordinal, target, child))
        ctx.settle(step, None)
    return ("ok", was_open)


def _open(ctx: RunContext, command: events.Command, origin: Origin = NO_ORIGIN) -> Outcome:
    step = ctx.steps[command.ordinal] = ChildStep(ctx, ctx.issue(command, origin))
    return ("ok", step)
