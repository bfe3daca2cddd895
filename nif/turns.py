"""A turn: reveal one arrival, then run the branches, in order, until all are parked."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from aion_actors.history import resolver
from aion_actors.history.run_history import tick_of
from aion_actors.model import events
from aion_actors.model.cancellation import Cancelled, outcome_of
from aion_actors.model.errors import InvalidValue
from aion_actors.nif import child, condition, discard, signal
from aion_actors.nif.context import REDUCTIONS, Branch, RunContext
from aion_actors.runtime.coroutines import (
    GIVE_WAY,
    PARK,
    explain_missing_loop,
    foreign_await,
    suspended_frames,
    user_line,
)

_ADVICE = {"": "`await ctx.run(activity, *args)` or `await ctx.step(name, function)`"}


def reveal(ctx: RunContext) -> None:
    """Begin the turn of the next arrival."""
    history = ctx.history
    arrival = history.arrivals.popleft()
    seq = ctx.turn = arrival.seq
    ctx.live = seq > history.watermark
    # Recorded times follow the clock when it is set far back, but the run's own never goes back.
    if arrival.recorded_microseconds > ctx.now_microseconds:
        ctx.now_microseconds = arrival.recorded_microseconds
    ctx.consumed_signals = 0
    ctx.last_taken = None
    ctx.budget -= 1
    ctx.tick = tick_of(arrival)
    ctx.turns += 1
    if ctx.commands:
        ctx.commands = []
    if isinstance(arrival, events.Answer):
        # A step that was cancelled is no longer open, and what comes for it is ignored.
        step = ctx.steps.get(arrival.ordinal)
        ctx.size_bytes += len(getattr(arrival, "result_data", b""))
        if step is not None:
            ctx.settle(step, arrival)
    elif isinstance(arrival, events.SignalReceived):
        ctx.size_bytes += len(arrival.payload_data)
        signal.arrive(ctx, arrival)
    elif isinstance(arrival, events.UpdateRequested):
        ctx.size_bytes += len(arrival.input_data)
        signal.arrive(ctx, arrival)
    elif isinstance(arrival, events.SignalsOffered):
        for wish in signal.waiting_for_set_aside(ctx):
            wish.announce(ctx)
    elif isinstance(arrival, events.ChildWorkflowRunning):
        child.note_running(ctx, arrival)
    elif ctx.main is not None:
        if isinstance(arrival, events.WorkflowCancelRequested):
            ctx.main.interrupt(ctx, arrival)
        elif isinstance(arrival, events.WorkflowStarted) and arrival.cancel is not None:
            ctx.main.interrupt(ctx, events.WorkflowCancelRequested(*arrival.cancel))
    if history.discards:
        discard.apply_due(ctx)


def run_branches(
    ctx: RunContext, main: Branch, begin_update: Callable[[], bool] | None = None
) -> bool:
    """Go on with the turn. True means that others should have a go, and it be called again.

    Whenever all are parked, `begin_update` may add a branch, and says whether it has.
    A crash in any branch, or a fault, is raised from here.
    """
    mailbox, branch = ctx.mailbox, ctx.giving_way
    if branch is not None:
        ctx.giving_way = None
        if _resume(ctx, branch):
            return True
    while (main.tick is None or ctx.shields) and not ctx.gone:
        if not (
            mailbox
            or (ctx.conditions and condition.wake_satisfied(ctx))
            or (begin_update is not None and begin_update())
        ):
            break
        branch = mailbox.popleft()
        if branch.woken:
            branch.woken = False
            if _resume(ctx, branch):
                return True
    if ctx.fault is not None:
        raise ctx.fault
    return False


def check_complete(ctx: RunContext, main: Branch) -> None:
    """At the end of a turn: raise if it has not taken exactly the steps recorded for it."""
    if not ctx.live and (missing := ctx.expected()) is not None:
        parked = user_line(list(suspended_frames(main.coroutine)))
        idle = resolver.Difference(resolver.describe(missing), "waiting for something else", "is")
        ctx.diverge(missing.ordinal, idle, parked)
    if ctx.fault is not None:
        raise ctx.fault


def _resume(ctx: RunContext, branch: Branch) -> bool:
    """Run the branch as far as it goes, and say whether it only gave way."""
    if branch.tick is not None:
        return False
    ctx.branch, task = branch, branch.task
    yielded = PARK
    try:
        if task is not None:
            yielded = branch.context.run(task.advance)
        else:
            # If this is where the run first uses asyncio, the branch has a task by the end of it.
            try:
                yielded = branch.context.run(branch.coroutine.send, None)
            except BaseException as ending:
                if branch.task is not None:
                    ctx.loop.take_over(branch, PARK, ending)
                raise
            if ctx.offered_loop is not None and (
                branch.task is not None or (yielded is not PARK and yielded is not GIVE_WAY)
            ):
                yielded = ctx.offered_loop.take_over(branch, yielded, None)
    except StopIteration as stop:
        branch.value = stop.value
        _end(ctx, branch)
    except BaseException as error:
        if (outcome := outcome_of(error)) is None:
            _crash(ctx, branch, explain_missing_loop(error, _ADVICE))
        else:
            branch.error = error
            if not isinstance(outcome, asyncio.CancelledError):
                ctx.unheeded[branch] = None
            _end(ctx, branch)
    ctx.branch = None
    if yielded is PARK:
        if branch.pin is None and branch.tick is None and not ctx.gone:
            ctx.halt(_stranded(branch))
    elif yielded is not GIVE_WAY:
        ctx.halt(foreign_await(branch.coroutine, _ADVICE))
    if ctx.fault is not None:
        raise ctx.fault
    if yielded is not GIVE_WAY:
        return False
    ctx.budget, ctx.giving_way = REDUCTIONS, branch
    return True


def _crash(ctx: RunContext, branch: Branch, error: BaseException) -> None:
    handling = branch.handling
    if handling is None or ctx.gone or not isinstance(error, Exception):
        ctx.halt(error)
    elif handling.discarded is None:
        ctx.halt(error, handling)
    else:
        # The update has been given up, so it does not matter that its task crashes as it unwinds.
        branch.error = Cancelled()
        _end(ctx, branch)


def _stranded(branch: Branch) -> InvalidValue:
    """The error for a branch that has parked where nothing of this run's will wake it."""
    place = user_line(list(suspended_frames(branch.coroutine)))
    return InvalidValue(
        f"a context and its handles work only in their own run's code ({place}); "
        "do not keep them in a global or on a class"
    )


def _end(ctx: RunContext, branch: Branch) -> None:
    del ctx.branches[branch]
    ctx.tick += 1
    branch.tick, branch.parent = ctx.tick, None
    # Its awaiter goes next, so that a race is settled before a loser can consume anything.
    branch.announce(ctx, first=True)
