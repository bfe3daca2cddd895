"""Waiting on several things at once: what `gather`, `race` and `map` are made of."""

from __future__ import annotations

import heapq

from aion_actors.nif.context import RunContext, Source
from aion_actors.nif.outcomes import Outcome
from aion_actors.nif.waiting import wait


class _Member:
    __slots__ = ("group", "index", "source", "watching")

    def __init__(self, group: Group, index: int, source: Source) -> None:
        self.group = group
        self.index = index
        self.source = source
        self.watching = False

    def notify(self, ctx: RunContext, *, first: bool) -> None:
        self.group._stirred[self] = None
        self.group.announce(ctx, first=first)


class Group(Source):
    """Settles once for each member, earliest first, at a cost that ignores the other members.

    In a `race` only the winner's outcome is taken, so the others consume nothing.
    """

    __slots__ = ("_members", "_race", "_settled", "_stirred", "abandoned")

    def __init__(self, ctx: RunContext, *, race: bool = False) -> None:
        super().__init__(ctx)
        self._race = race
        self._members: dict[int, _Member] = {}
        # Members that are new or have been notified: the only ones worth a look.
        self._stirred: dict[_Member, None] = {}
        self._settled: list[tuple[int, int, Outcome]] = []
        self.abandoned: list[Source] = []

    def add(self, index: int, source: Source) -> None:
        member = self._members[index] = _Member(self, index, source)
        self._stirred[member] = None

    def poll(self, ctx: RunContext) -> int | None:
        while self._stirred and not (self._race and self._settled):
            stirred, self._stirred = self._stirred, {}
            members = [member for member in stirred if member.index in self._members]
            if self._race:
                self._take_earliest(ctx, members)
            else:
                self._take_all(ctx, members)
        return self._settled[0][0] if self._settled else None

    def take(self, ctx: RunContext) -> Outcome:
        _, index, outcome = heapq.heappop(self._settled)
        return ("ok", (index, outcome))

    def abandon(self, ctx: RunContext) -> None:
        members, self._members = self._members, {}
        for member in members.values():
            if member.watching:
                member.source.unwatch(ctx, member)
            member.source.abandon(ctx)
            ctx.unheeded.pop(member.source, None)
            self.abandoned.append(member.source)
        self._stirred.clear()

    def _take_all(self, ctx: RunContext, members: list[_Member]) -> None:
        for member in members:
            tick = member.source.poll(ctx)
            if tick is None:
                self._watch(ctx, member)
            else:
                self._take(ctx, member, tick)

    def _take_earliest(self, ctx: RunContext, members: list[_Member]) -> None:
        # Polling them all would let a loser set aside a signal that it has no claim to.
        while True:
            ticks = [(member.source.peek(ctx), member.index) for member in members]
            settled = [(tick, index) for tick, index in ticks if tick is not None]
            if not settled:
                break
            tick, index = min(settled)
            if self._members[index].source.confirm(ctx):
                self._take(ctx, self._members[index], tick)
                return
        for member in members:
            self._watch(ctx, member)

    def _take(self, ctx: RunContext, member: _Member, tick: int) -> None:
        del self._members[member.index]
        heapq.heappush(self._settled, (tick, member.index, member.source.take(ctx)))
        if member.watching:
            member.source.unwatch(ctx, member)

    def _watch(self, ctx: RunContext, member: _Member) -> None:
        if not member.watching:
            member.watching = True
            member.source.watch(ctx, member)


def next_settled(ctx: RunContext, group: Group) -> Outcome:
    """Gives ``(index, outcome)`` of the earliest member that has settled and not been given."""
    return wait(ctx, group, Group)
