"""Attempts that are no longer wanted but still run, and the undo steps that wait for them."""

from __future__ import annotations

import itertools
from collections import OrderedDict, deque
from collections.abc import Iterator

import attrs

from aion_actors.workers.attempt import RunningAttempt


@attrs.define
class _Line:
    """One run's, each numbered in the order that it came."""

    stopping: OrderedDict[RunningAttempt, int] = attrs.Factory(OrderedDict)
    undos: deque[tuple[int, RunningAttempt]] = attrs.Factory(deque)


class Stopping:
    """An undo waits for the attempts of its run that were already stopping when it came.

    A run is known here by its seed, which a retry keeps. No undo waits for another undo's attempt.
    """

    def __init__(self) -> None:
        self._lines: dict[bytes, _Line] = {}
        self._numbers = itertools.count()

    def add(self, attempt: RunningAttempt) -> None:
        if not attempt.order.is_undo:
            self._lines.setdefault(attempt.order.seed, _Line()).stopping[attempt] = next(
                self._numbers
            )

    def remove(self, attempt: RunningAttempt) -> list[RunningAttempt]:
        """Its body has stopped. Returns the undo steps that may now start."""
        line = self._lines.get(attempt.order.seed)
        if line is None or line.stopping.pop(attempt, None) is None:
            return []
        oldest, free = next(iter(line.stopping.values()), None), []
        while line.undos and (oldest is None or line.undos[0][0] < oldest):
            free.append(line.undos.popleft()[1])
        if oldest is None:
            del self._lines[attempt.order.seed]
        return free

    def hold(self, undo: RunningAttempt) -> bool:
        """Keep the undo if it has to wait, and say whether it has."""
        line = self._lines.get(undo.order.seed)
        if line is not None:
            line.undos.append((next(self._numbers), undo))
        return line is not None

    def held(self, seed: bytes) -> Iterator[tuple[RunningAttempt, list[str]]]:
        """A run's waiting undo steps, each with the names of the activities that it waits for."""
        line = self._lines.get(seed) or _Line()
        earliest = {each.activity.name: at for each, at in reversed(line.stopping.items())}
        for number, undo in line.undos:
            yield undo, [name for name, at in earliest.items() if at < number]

    def waited_for(self) -> Iterator[RunningAttempt]:
        for line in self._lines.values():
            if line.undos:
                yield from line.stopping

    def in_sagas(self) -> Iterator[RunningAttempt]:
        """The attempts that an undo waits for, or may come to."""
        for line in self._lines.values():
            yield from (each for each in line.stopping if line.undos or each.order.in_saga)
