"""The shape of the engine's own processes."""

from __future__ import annotations

import abc

from aion_actors.runtime import mailbox
from aion_actors.runtime.process import Process
from aion_actors.runtime.state import ProcessState


class Service(abc.ABC):
    """A process that works whenever it is rung.

    What it has to do is kept in this object and in the store, never in the process, so a process
    that is killed and started again takes up the same work.
    """

    def __init__(self) -> None:
        self._state: ProcessState | None = None
        self._rung = False

    def ring(self) -> None:
        """Have `work` run soon."""
        if not self._rung and self._state is not None:
            self._rung = True
            mailbox.deliver(self._state, "work")

    async def run(self, ctx: Process) -> None:
        self._state = ctx._state
        while True:
            self._rung = False
            await self.work()
            await ctx.receive()

    @abc.abstractmethod
    async def work(self) -> None:
        """Do all there is to do. Being rung for nothing is harmless."""
