"""Waiting on the run's own state."""

from __future__ import annotations

import contextvars
from collections.abc import Callable

from aion_actors.nif.context import RunContext, StateWait, Watcher
from aion_actors.nif.outcomes import DONE, Outcome
from aion_actors.nif.waiting import wait


class Condition(StateWait):
    """Settled whenever its predicate is true. A predicate that raises halts the process."""

    __slots__ = ("_context", "_handling", "_predicate")

    def __init__(self, ctx: RunContext, predicate: Callable[[], object]) -> None:
        super().__init__(ctx)
        self.since = ctx.now_microseconds
        self._predicate = predicate
        self._context = contextvars.copy_context()
        self._handling = None if ctx.branch is None else ctx.branch.handling

    def poll(self, ctx: RunContext) -> int | None:
        ctx.read_only = "a wait_until predicate"
        try:
            return ctx.tick if self._context.run(self._predicate) else None
        except BaseException as error:
            ctx.halt(error, self._handling)
            return None
        finally:
            ctx.read_only = None

    def take(self, ctx: RunContext) -> Outcome:
        return DONE

    def watch(self, ctx: RunContext, watcher: Watcher) -> None:
        super().watch(ctx, watcher)
        ctx.conditions[self] = None

    def unwatch(self, ctx: RunContext, watcher: Watcher) -> None:
        super().unwatch(ctx, watcher)
        if not self.watchers:
            ctx.conditions.pop(self, None)


def wait_until(ctx: RunContext, condition: Condition) -> Outcome:
    """Gives None at a moment when the predicate is true."""
    return wait(ctx, condition, Condition)


def wake_satisfied(ctx: RunContext) -> bool:
    """Once all branches are parked: wake those whose predicates hold, and say if there are any."""
    for condition in ctx.conditions:
        if condition.poll(ctx) is not None:
            condition.announce(ctx)
    return bool(ctx.mailbox) and not ctx.gone
