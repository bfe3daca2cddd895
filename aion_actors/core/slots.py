"""The slots of the workflow cache: the run in each, and which idle run gives its slot up first."""

from __future__ import annotations

from collections import OrderedDict

from aion_actors.history.stream import Stream
from aion_actors.supervision.rules import Slot
from aion_actors.supervision.supervisor import SupervisorServer
from aion_actors.workflow.execution import Execution

# An idle run keeps its slot for about ten times what its replay would cost, so that replays
# take a bounded share of the time however many runs compete.
_PATIENCE_PER_EVENT_SECONDS = 0.0002
_LONGEST_PATIENCE_SECONDS = 5.0

# One that waits for an activity is likely to be needed again soon.
_WORKING_PATIENCE_SECONDS = 0.25

_CROWD = 16
SHORT_HISTORY_EVENTS = 64


class CachedRun:
    """A run that is a child of its type's supervisor. It outlasts restarts of its process."""

    __slots__ = (
        "child",
        "crashed_on",
        "execution",
        "group",
        "idle_in",
        "idle_since",
        "is_notified",
        "stream",
        "supervisor",
    )

    child: Slot

    def __init__(self, stream: Stream, supervisor: SupervisorServer, group: SlotGroup) -> None:
        self.stream = stream
        self.supervisor = supervisor
        self.group = group
        self.execution: Execution | None = None
        self.is_notified = True
        """Whether its process will look at its history without being woken."""
        self.crashed_on: int | None = None
        """The number of the message that its code had in hand, if its process last crashed."""
        self.idle_since = 0.0
        self.idle_in: dict[CachedRun, None] | None = None
        """The list of its group that it is in, while it is idle."""

    def notify(self) -> None:
        """Wake the process, unless it will look at its history anyway."""
        if self.idle_in is not None:
            del self.idle_in[self]
            self.idle_in = None
        if not self.is_notified and (pid := self.child.pid) is not None:
            self.is_notified = True
            state = pid._state
            state.scheduler.wake(state)

    def leave_group(self) -> None:
        if self.idle_in is not None:
            del self.idle_in[self]
            self.idle_in = None
        self.group.size -= 1

    def move_to(self, group: SlotGroup) -> None:
        self.leave_group()
        self.group = group
        group.size += 1


class SlotGroup:
    """A share of the slots, with the runs that wait for one."""

    def __init__(self) -> None:
        self.size = 0
        self.queue: OrderedDict[str, None] = OrderedDict()
        # Idle runs, longest idle first: those with steps under way, and the rest.
        self.working: OrderedDict[CachedRun, None] = OrderedDict()
        self.parked: OrderedDict[CachedRun, None] = OrderedDict()
        # Since when a run has been waiting for a slot here without any being given.
        self.held_since: float | None = None

    def victim(self, now: float) -> tuple[CachedRun, float] | None:
        """The idle run that can be evicted soonest, and when."""
        if self.held_since is None:
            self.held_since = now
        if len(self.queue) >= _CROWD and self.parked:
            # In a flood the newest goes. Those that were here keep their slots, and the flood's
            # objects die young, which spares the garbage collector passes over all the others.
            newest = next(reversed(self.parked))
            if newest.stream.replay_size < SHORT_HISTORY_EVENTS:
                return newest, now
        found = []
        for idle in (self.parked, self.working):
            if idle:
                run = next(iter(idle))
                events = max(run.stream.replay_size - SHORT_HISTORY_EVENTS, 0)
                patience = min(events * _PATIENCE_PER_EVENT_SECONDS, _LONGEST_PATIENCE_SECONDS)
                # A run of short steps is never idle for long, and would keep its slot for ever.
                since = min(run.idle_since, self.held_since)
                if idle is self.working and events:
                    # It may seem long idle only because others' replays have slowed everything.
                    since = self.held_since
                elif idle is self.working:
                    patience = _WORKING_PATIENCE_SECONDS
                found.append((run, since + patience))
        return min(found, key=lambda each: each[1], default=None)
