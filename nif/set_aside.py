"""Signals whose payloads did not fit a receive. They wait here for one that they do fit."""

from __future__ import annotations

import bisect
from typing import NamedTuple

from aion_actors.model.calls import NO_LIMITS
from aion_actors.model.errors import InvalidValue
from aion_actors.model.events import SignalReceived
from aion_actors.model.intake import Intake


class Misfit(NamedTuple):
    tick: int
    signal: SignalReceived
    problem: str


class SetAside:
    """Those of one name, oldest first."""

    __slots__ = ("_tried_up_to", "misfits")

    def __init__(self) -> None:
        self.misfits: list[Misfit] = []
        # For each intake, the tick up to which none fits it. So no payload is read twice by one.
        self._tried_up_to: dict[Intake, int] = {}

    def add(self, misfit: Misfit) -> None:
        if self.misfits and misfit.tick < self.misfits[-1].tick:
            self._tried_up_to.clear()
        bisect.insort(self.misfits, misfit, key=_tick)

    def oldest_for(self, intake: Intake) -> Misfit | None:
        """The oldest whose payload fits `intake`."""
        first = bisect.bisect_right(self.misfits, self._tried_up_to.get(intake, 0), key=_tick)
        for index in range(first, len(self.misfits)):
            misfit = self.misfits[index]
            try:
                # All that a receive does, or it could restore and set aside the same one for ever.
                intake.read(intake.settle(misfit.signal.payload_data, "value", NO_LIMITS))
            except InvalidValue:
                self._tried_up_to[intake] = misfit.tick
            else:
                return misfit
        return None

    def numbered(self, seq: int) -> Misfit | None:
        return next((each for each in self.misfits if each.signal.seq == seq), None)

    def remove(self, misfit: Misfit) -> None:
        del self.misfits[bisect.bisect_left(self.misfits, misfit.tick, key=_tick)]


def _tick(misfit: Misfit) -> int:
    return misfit.tick
