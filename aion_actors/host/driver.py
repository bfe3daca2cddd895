"""When the core is stepped and its batch committed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from aion_actors.runtime.coroutines import PARKED, give_way
from aion_actors.runtime.scheduler import Scheduler
from aion_actors.runtime.state import ProcessState

# An arrival takes a round to reach its run and a round to reach a child, so this many let one
# commit carry a cause with its effects, without letting a busy run hold the commit up.
_GATHERING_ROUNDS = 4


class Work(Protocol):
    @property
    def has_input(self) -> bool:
        """Whether a step now is likely to add to the batch."""

    def step(self) -> bool:
        """Take in what has come, and return whether there is a batch that can be committed now."""

    def commit(self) -> None: ...

    def set_alarms(self) -> None: ...


class Driver:
    """Takes its turn on the scheduler among the processes, so that their work shares a commit.

    It is no process itself: nothing can find it, and so nothing can kill it.
    """

    def __init__(self, scheduler: Scheduler, work: Work, changes: Callable[[], int]) -> None:
        self._scheduler, self._work, self._changes = scheduler, work, changes
        self._is_notified = False
        state = self._state = ProcessState(scheduler, "the engine", None)
        state.coroutine = self._drive()
        state.coroutine.send(None)

    def notify(self) -> None:
        """Have a step taken soon. A needless one is harmless."""
        self._is_notified = True
        self._scheduler.wake(self._state)

    def close(self) -> None:
        coroutine, self._state.coroutine = self._state.coroutine, None
        if coroutine is not None:
            coroutine.close()

    async def _drive(self) -> None:
        work, scheduler = self._work, self._scheduler
        while True:
            if self._is_notified:
                await give_way()
            else:
                self._state.parked = "work"
                await PARKED
            self._is_notified = False
            while work.step():
                await self._gather()
                work.commit()
                self._is_notified = False
                # What was waiting for that commit goes first.
                if not work.step():
                    break
                # Callers are woken only between slices, so a backlog must end this one.
                scheduler.budget = 0
                await give_way()
            work.set_alarms()

    async def _gather(self) -> None:
        for _ in range(_GATHERING_ROUNDS):
            if self._scheduler.handed_over:
                # Threads that have not had the GIL yet may answer in time for this commit.
                self._scheduler.budget = 0
            elif not self._scheduler.ready:
                return
            changes = self._changes()
            await give_way()
            if (self._work.has_input and not self._work.step()) or self._changes() == changes:
                return
