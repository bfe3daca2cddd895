"""Activities: schedule one, await its result, cancel it."""

from __future__ import annotations

import copy
from contextvars import ContextVar

from aion_actors.model import events
from aion_actors.model.differences import NO_ORIGIN, Origin, same_call
from aion_actors.model.errors import CannotRun, InvalidValue
from aion_actors.model.signatures import Signature
from aion_actors.nif.context import RunContext, Step
from aion_actors.nif.outcomes import Outcome
from aion_actors.nif.waiting import wait


class SagaBlock:
    """Counts the open activities that a saga's block has started, itself or through its tasks.

    An undo is recorded at once, like any activity, but gets no attempt while one of those is open.
    The workflow's code sees nothing of that, so it has no bearing on replay.
    """

    __slots__ = ("has_undos", "open_steps", "undo")

    def __init__(self) -> None:
        self.has_undos = False
        """Whether the block is still open, and has something to undo."""
        self.open_steps = 0
        self.undo: int | None = None
        """The ordinal of its latest undo step."""

    def notify(self, ctx: RunContext, *, first: bool) -> None:
        self.open_steps -= 1
        if not self.open_steps and self.undo is not None and ctx.live:
            ctx.ready_undos += (self.undo,)


saga_blocks: ContextVar[tuple[SagaBlock, ...]] = ContextVar("saga_blocks", default=())
"""The blocks that the running branch is in. A task inherits its creator's."""


class ActivityStep(Step):
    """`job` is the code to run. History never names it, so only a replay can supply it."""

    __slots__ = ("in_saga", "job", "undoes")

    command: events.ActivityScheduled
    job: object
    in_saga: bool
    undoes: SagaBlock | None

    def abandon(self, ctx: RunContext) -> None:
        if self.tick is None:
            ctx.issue(events.ActivityCancelled(ctx.turn, ctx.next_ordinal, self.command.ordinal))
            ctx.settle(self, None)


def schedule(
    ctx: RunContext, name: str, input_data: bytes, job: object, origin: Origin = NO_ORIGIN
) -> Outcome:
    """Start an activity. Gives its step."""
    if refusal := ctx.refusal():
        return refusal
    given = events.ActivityScheduled(ctx.turn, ctx.next_ordinal, name, input_data)
    command = ctx.issue(given, origin)
    if command is not given and command.ordinal in ctx.history.pending.activities and origin[0]:
        command = _runnable(ctx, command, input_data, origin[0])
    step = ctx.steps[command.ordinal] = ActivityStep(ctx, command)
    step.job, step.in_saga, step.undoes = job, False, None
    for block in saga_blocks.get():
        step.in_saga = True
        block.open_steps += 1
        step.watch(ctx, block)
    return ("ok", step)


def _runnable(
    ctx: RunContext, recorded: events.ActivityScheduled, input_data: bytes, signature: Signature
) -> events.ActivityScheduled:
    """Return an open step with arguments that its function can take, or else halt."""
    if recorded.input_data == input_data:
        return recorded
    # Replay may have found the values equal in a call of another form. If so, only the code's own
    # call says which parameter each is for now.
    if not ctx.check_arguments or same_call(recorded.input_data, input_data):
        try:
            signature.unpack(recorded.input_data)
            return recorded
        except InvalidValue as error:
            if not ctx.check_arguments:
                problem = f"step {recorded.ordinal} cannot run: {error}. Make the code fit"
                ctx.halt(CannotRun(problem))
    recorded = copy.copy(recorded)
    recorded.input_data = input_data
    return recorded


def mark_as_undo(step: object, block: SagaBlock) -> None:
    """Say what a step of this turn undoes. A process that is being dropped has no real steps."""
    if isinstance(step, ActivityStep):
        step.undoes, block.undo = block, step.command.ordinal


def await_result(ctx: RunContext, step: Step) -> Outcome:
    """Gives `ActivityCompleted` or `ActivityFailed`."""
    return wait(ctx, step, ActivityStep)
