"""Attempts that are no longer wanted but still run, and the undo steps that wait for them."""

from __future__ import annotations

import itertools
from collections import OrderedDict, deque
from collections.abc import Iterator

import attrs

from aion_actors.engine.attempt import Attempt


@attrs.define
class _Line:
    """One run's, each numbered in the order that it came."""

    stopping: OrderedDict[Attempt, int] = attrs.Factory(OrderedDict)
    undos: deque[tuple[int, Attempt]] = attrs.Factory(deque)


class Stopping:
    """An undo waits for the attempts of its run that were already stopping when it came.

    A run is known here by its seed, which a retry keeps. No undo waits for another undo's attempt.
    """

    def __init__(self) -> None:
        self._lines: dict[bytes, _Line] = {}
        self._numbers = itertools.count()

    def add(self, attempt: Attempt) -> None:
        if not attempt._is_undo:
            self._lines.setdefault(attempt._seed, _Line()).stopping[attempt] = next(self._numbers)

    def remove(self, attempt: Attempt) -> list[Attempt]:
        """Its body has stopped. Returns the undo steps that may now start."""
        line = self._lines.get(attempt._seed)
        if line is None or line.stopping.pop(attempt, None) is None:
            return []
        oldest, free = next(iter(line.stopping.values()), None), []
        while line.undos and (oldest is None or line.undos[0][0] < oldest):
            free.append(line.undos.popleft()[1])
        if oldest is None:
            del self._lines[attempt._seed]
        return free

    def hold(self, undo: Attempt) -> bool:
        """Keep the undo if it has to wait, and say whether it has."""
        line = self._lines.get(undo._seed)
        if line is not None:
            line.undos.append((next(self._numbers), undo))
        return line is not None

    def held(self, seed: bytes) -> Iterator[tuple[Attempt, list[str]]]:
        """A run's waiting undo steps, each with the names of the activities that it waits for."""
        line = self._lines.get(seed) or _Line()
        earliest = {each._activity.name: at for each, at in reversed(line.stopping.items())}
        for number, undo in line.undos:
            yield undo, [name for name, at in earliest.items() if at < number]

    def waited_for(self) -> Iterator[Attempt]:
        for line in self._lines.values():
            if line.undos:
                yield from line.stopping

    def in_sagas(self) -> Iterator[Attempt]:
        """The attempts that an undo waits for, or may come to."""
        for line in self._lines.values():
            yield from (each for each in line.stopping if line.undos or each._in_saga)
