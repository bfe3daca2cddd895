"""The things that a branch can wait for, and the branches themselves."""

from __future__ import annotations

import contextvars
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any, Protocol

import attrs

from aion_actors.model.events import Answer, Command, MessageDiscarded, UpdateRequested
from aion_actors.nif.outcomes import Outcome, StepCancelled

if TYPE_CHECKING:
    from aion_actors.nif.context import ProcessContext


class Watcher(Protocol):
    def notify(self, ctx: ProcessContext, *, first: bool) -> None:
        """What it watches may have settled. With `first`, it is to run before other branches."""


class Source:
    """Something to wait for.

    `tick` says when it settled, on a count that rises with each arrival revealed and each branch
    ended. It is what makes the earliest of several win.
    """

    __slots__ = ("owner", "tick", "watchers")

    def __init__(self, ctx: ProcessContext) -> None:
        self.owner = ctx
        self.tick: int | None = None
        self.watchers: dict[Watcher, None] = {}

    def poll(self, ctx: ProcessContext) -> int | None:
        """When it settled, if it has. This consumes nothing, but may set signals aside."""
        return self.tick

    def peek(self, ctx: ProcessContext) -> int | None:
        """The earliest that `poll` could say, found without consuming or recording anything."""
        return self.poll(ctx)

    def confirm(self, ctx: ProcessContext) -> bool:
        """Whether what `peek` has just seen settles it. If not, that is out of the way now."""
        return True

    def take(self, ctx: ProcessContext) -> Outcome:
        """Its outcome. `poll` has just said that there is one."""
        raise NotImplementedError

    def abandon(self, ctx: ProcessContext) -> None:
        """Its waiter timed out, was cancelled, or saw it lose a race."""

    def watch(self, ctx: ProcessContext, watcher: Watcher) -> None:
        self.watchers[watcher] = None

    def unwatch(self, ctx: ProcessContext, watcher: Watcher) -> None:
        self.watchers.pop(watcher, None)

    def announce(self, ctx: ProcessContext, *, first: bool = False) -> None:
        """Tell its watchers that it may have settled."""
        for watcher in reversed(self.watchers) if first else self.watchers:
            watcher.notify(ctx, first=first)


class Step(Source):
    """A command that an arrival will answer. One that settles without an answer was cancelled."""

    __slots__ = ("answer", "command")

    def __init__(self, ctx: ProcessContext, command: Command) -> None:
        self.owner = ctx
        self.tick = None
        self.watchers = {}
        self.command = command
        self.answer: Answer | None = None

    def take(self, ctx: ProcessContext) -> Outcome:
        ctx.unheeded.pop(self, None)
        return ("error", StepCancelled()) if self.answer is None else ("ok", self.answer)


@attrs.define
class Handling:
    """An update that has begun. Its handler's branch shares this with the tasks that it starts."""

    request: UpdateRequested
    first_turn: int
    done: bool = False
    discarded: MessageDiscarded | None = None


class Branch(Source):
    """One line of control in a run: its main coroutine, or a task."""

    __slots__ = (
        "cancels",
        "context",
        "coroutine",
        "error",
        "handling",
        "interrupts",
        "pin",
        "receipts",
        "shields",
        "value",
        "woken",
    )

    def __init__(self, ctx: ProcessContext, coroutine: Coroutine[Any, Any, Any]) -> None:
        super().__init__(ctx)
        self.coroutine = coroutine
        # Context variables are the run's own, so they are the same on replay. As in asyncio, a
        # task begins with a copy of its creator's.
        self.context = contextvars.Context() if ctx.branch is None else contextvars.copy_context()
        self.handling: Handling | None = None if ctx.branch is None else ctx.branch.handling
        # Set if it is a `gather` or `race` inside another: the receives whose signals it passes on.
        self.receipts: list[Any] | None = None
        # What it is parked on. A NIF that is entered again must be given the same.
        self.pin: Source | None = None
        # Whether its wake marker is in the run's mailbox.
        self.woken = False
        # Causes yet to be raised in it as `Cancelled`, and how many raised are still unwinding.
        self.interrupts: list[object] = []
        self.cancels = 0
        # While above zero, interrupts are held back.
        self.shields = 0
        self.value: object = None
        self.error: BaseException | None = None

    def take(self, ctx: ProcessContext) -> Outcome:
        ctx.unheeded.pop(self, None)
        return ("ok", self)

    def abandon(self, ctx: ProcessContext) -> None:
        self.interrupt(ctx, self)

    def notify(self, ctx: ProcessContext, *, first: bool) -> None:
        ctx.wake(self, first=first)

    def interrupt(self, ctx: ProcessContext, cause: object) -> None:
        """Have the await that it is at, or comes to next, raise `Cancelled`."""
        if self.tick is None and cause not in self.interrupts:
            self.interrupts.append(cause)
            if self.pin is not None:
                ctx.wake(self)
