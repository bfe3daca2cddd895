"""Signals whose payloads did not fit a receive. They wait here for one that they do fit."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from typing import NamedTuple

from aion_actors.model.errors import InvalidValue
from aion_actors.model.events import SignalReceived

Reader = Callable[[bytes], object]


class Misfit(NamedTuple):
    tick: int
    signal: SignalReceived
    problem: str


class SetAside:
    """Those of one name, oldest first."""

    __slots__ = ("_tried_up_to", "misfits")

    def __init__(self) -> None:
        self.misfits: list[Misfit] = []
        # For each reader, the tick up to which none fits it. So no payload is read twice by one.
        self._tried_up_to: dict[Reader, int] = {}

    def add(self, misfit: Misfit) -> None:
        if self.misfits and misfit.tick < self.misfits[-1].tick:
            self._tried_up_to.clear()
        bisect.insort(self.misfits, misfit, key=_tick)

    def oldest_for(self, read: Reader) -> Misfit | None:
        """The oldest whose payload fits `read`."""
        first = bisect.bisect_right(self.misfits, self._tried_up_to.get(read, 0), key=_tick)
        for index in range(first, len(self.misfits)):
            misfit = self.misfits[index]
            try:
                read(misfit.signal.payload_data)
            except InvalidValue:
                self._tried_up_to[read] = misfit.tick
            else:
                return misfit
        return None

    def numbered(self, seq: int) -> Misfit | None:
        return next((each for each in self.misfits if each.signal.seq == seq), None)

    def remove(self, misfit: Misfit) -> None:
        del self.misfits[bisect.bisect_left(self.misfits, misfit.tick, key=_tick)]


def _tick(misfit: Misfit) -> int:
    return misfit.tick
