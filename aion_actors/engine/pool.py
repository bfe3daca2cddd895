"""A share of the places for resident runs, with the runs that wait for one."""

from __future__ import annotations

from collections import OrderedDict
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from aion_actors.engine.resident import Resident

# An idle run keeps its place for about ten times what its replay would cost, so that replays
# take a bounded share of the time however many runs compete.
_PATIENCE_PER_EVENT_SECONDS = 0.0002
_LONGEST_PATIENCE_SECONDS = 5.0

# One that waits for an activity is likely to be needed again soon.
_WORKING_PATIENCE_SECONDS = 0.25

_CROWD = 16
SHORT_HISTORY_EVENTS = 64


class Pool:
    def __init__(self) -> None:
        self.size = 0
        self.queue: OrderedDict[str, None] = OrderedDict()
        # Idle residents, longest idle first: those with steps under way, and the rest.
        self.working: OrderedDict[Resident, None] = OrderedDict()
        self.parked: OrderedDict[Resident, None] = OrderedDict()
        # Since when a run has been waiting for a place here without any being given.
        self.held_since: float | None = None

    def victim(self, now: float) -> tuple[Resident, float] | None:
        """The idle resident that can be evicted soonest, and when."""
        if self.held_since is None:
            self.held_since = now
        if len(self.queue) >= _CROWD and self.parked:
            # In a flood the newest goes. Those that were here keep their places, and the flood's
            # objects die young, which spares the garbage collector passes over all the others.
            newest = next(reversed(self.parked))
            if newest.stream.replay_size < SHORT_HISTORY_EVENTS:
                return newest, now
        found = []
        for idle in (self.parked, self.working):
            if idle:
                resident = next(iter(idle))
                events = max(resident.stream.replay_size - SHORT_HISTORY_EVENTS, 0)
                patience = min(events * _PATIENCE_PER_EVENT_SECONDS, _LONGEST_PATIENCE_SECONDS)
                # A run of short steps is never idle for long, and would keep its place for ever.
                since = min(resident.idle_since, self.held_since)
                if idle is self.working and events:
                    # It may seem long idle only because others' replays have slowed everything.
                    since = self.held_since
                elif idle is self.working:
                    patience = _WORKING_PATIENCE_SECONDS
                found.append((resident, since + patience))
        return min(found, key=lambda each: each[1], default=None)
