"""Durable timers."""

from __future__ import annotations

from aion_actors.model import events
from aion_actors.model.durations import MAX_SECONDS
from aion_actors.nif.context import RunContext, Step
from aion_actors.nif.outcomes import BadArgument, Outcome
from aion_actors.nif.waiting import wait


class TimerStep(Step):
    __slots__ = ()

    command: events.TimerStarted

    def abandon(self, ctx: RunContext) -> None:
        if self.tick is None:
            ctx.issue(events.TimerCancelled(ctx.turn, ctx.next_ordinal, self.command.ordinal))
            ctx.settle(self, None)


def start(ctx: RunContext, seconds: float, name: str | None = None) -> Outcome:
    """Start a timer that is due `seconds` after the live turn. Gives its step."""
    if not is_duration(seconds):
        return ("error", BadArgument(f"a timer cannot last {seconds!r} seconds"))
    return ctx.refusal() or ("ok", begin(ctx, due_after(ctx, seconds), name, is_timeout=False))


def start_at(ctx: RunContext, due_microseconds: int, name: str | None = None) -> Outcome:
    """Start a timer that is due at a moment, which may have passed. Gives its step."""
    return ctx.refusal() or ("ok", begin(ctx, max(due_microseconds, 0), name, is_timeout=False))


def await_fired(ctx: RunContext, step: Step) -> Outcome:
    """Gives `TimerFired`."""
    return wait(ctx, step, TimerStep)


def is_duration(seconds: object) -> bool:
    return isinstance(seconds, (float, int)) and 0 <= seconds <= MAX_SECONDS


def due_after(ctx: RunContext, seconds: float) -> int:
    # Replay takes the due time from history, and must not read the clock.
    return ctx.clock() + round(seconds * 1e6) if ctx.live else 0


def begin(ctx: RunContext, due: int, name: str | None, *, is_timeout: bool) -> TimerStep:
    command = ctx.issue(events.TimerStarted(ctx.turn, ctx.next_ordinal, name, due, is_timeout))
    step = ctx.steps[command.ordinal] = TimerStep(ctx, command)
    return step
