"""Waiting until one of several things could be taken, and leaving the taking to the caller."""

from __future__ import annotations

import heapq
from collections.abc import Sequence

from aion_actors.history.run_history import UPDATES
from aion_actors.nif.context import RunContext, Source, Watcher
from aion_actors.nif.outcomes import Outcome
from aion_actors.nif.waiting import wait


class AnyOf(Source):
    """Unlike a race, it consumes nothing of the earliest source and cancels none of the others."""

    __slots__ = ("_earliest", "_sources")

    def __init__(self, ctx: RunContext, sources: Sequence[Source]) -> None:
        super().__init__(ctx)
        self._sources = sources

    def poll(self, ctx: RunContext) -> int | None:
        while True:
            ticks = [(source.peek(ctx), index) for index, source in enumerate(self._sources)]
            settled = [(tick, index) for tick, index in ticks if tick is not None]
            if not settled:
                return None
            tick, index = min(settled)
            self._earliest = self._sources[index]
            if self._earliest.confirm(ctx):
                return tick

    def take(self, ctx: RunContext) -> Outcome:
        return ("ok", self._earliest)

    def watch(self, ctx: RunContext, watcher: Watcher) -> None:
        super().watch(ctx, watcher)
        for source in self._sources:
            source.watch(ctx, self)

    def unwatch(self, ctx: RunContext, watcher: Watcher) -> None:
        super().unwatch(ctx, watcher)
        for source in self._sources:
            source.unwatch(ctx, self)

    def notify(self, ctx: RunContext, *, first: bool) -> None:
        self.announce(ctx, first=first)


class AnySignal(Source):
    """Settled while a signal of any name is queued. `name` is then that of the oldest."""

    __slots__ = ("_heap", "_listed", "name")

    def __init__(self, ctx: RunContext) -> None:
        super().__init__(ctx)
        # Each queue that may have signals, under a tick that is no later than that of its first.
        self._listed: dict[str, int] = {}
        self._heap: list[tuple[int, str]] = []
        ctx.on_queued = self._list
        for name, queue in ctx.signals.items():
            if queue.signals:
                self._list(name, queue.signals[0][0])

    def poll(self, ctx: RunContext) -> int | None:
        while self._heap:
            tick, self.name = self._heap[0]
            queue = ctx.signals.get(self.name)
            first = queue.signals[0][0] if queue and queue.signals else None
            if first == tick:
                return tick
            heapq.heappop(self._heap)
            if self._listed.get(self.name) == tick:
                del self._listed[self.name]
                if first is not None:
                    self._add(self.name, first)
        return None

    def _list(self, name: str, tick: int) -> None:
        if name != UPDATES and tick < self._listed.get(name, tick + 1):
            self._add(name, tick)
            self.announce(self.owner)

    def _add(self, name: str, tick: int) -> None:
        self._listed[name] = tick
        heapq.heappush(self._heap, (tick, name))


def settled_now(ctx: RunContext) -> Source:
    """Return a source that comes after all that has been revealed, and before all that has not."""
    source = Source(ctx)
    source.tick = ctx.tick + 1
    return source


def earliest(ctx: RunContext, any_of: AnyOf) -> Outcome:
    """Gives the source that has settled first, ready to be taken."""
    return wait(ctx, any_of, AnyOf)
