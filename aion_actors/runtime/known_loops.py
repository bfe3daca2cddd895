"""Remembers where calls have overrun, so that the next call in the same loop is stopped sooner."""

from __future__ import annotations

import types
from collections import deque

from aion_actors.runtime.coroutines import is_ours_or_pythons

SHORT_SHARE = 0.1
"""The share of the limit that a call gets while it is in a loop that is known."""

_REMEMBERED_SECONDS = 600.0
_KEPT_SAMPLES = 20
_MOST_FINITE = 1000

# The user's frames with their lines. It begins with the workflow's, so it tells types apart.
_Stack = tuple[tuple[types.CodeType, int], ...]


class KnownLoops:
    """For the watchdog's thread, which samples each call that outlasts a tick.

    Nothing can tell an endless loop from a long one, so the short limit is kept narrow. It holds
    only at the very stacks at which a call has lately used up the whole limit. It does not hold at
    one that a slow call has ever got out of, nor for a process that has been stopped before, so a
    retry has the whole limit, and lifts the short one for the others if it gets through.
    """

    def __init__(self) -> None:
        self._endless: set[_Stack] = set()
        self._finite: dict[_Stack, None] = {}
        self._stopped: set[str] = set()
        self._forget_at = 0.0
        self._samples: deque[_Stack] = deque(maxlen=_KEPT_SAMPLES)
        self._is_slow = False

    def limit_at(
        self, frames: list[types.FrameType], label: str, seconds: float, limit: float, now: float
    ) -> float:
        """Return the limit for the call of the process `label`, which has lasted `seconds`."""
        if now >= self._forget_at:
            self._endless.clear()
            self._stopped.clear()
        stack = tuple(
            (each.f_code, each.f_lineno) for each in frames if not is_ours_or_pythons(each)
        )
        short = limit * SHORT_SHARE
        self._samples.append(stack)
        self._is_slow = seconds >= short / 2
        is_known = stack in self._endless and stack not in self._finite
        return short if stack and is_known and label not in self._stopped else limit

    def stopped(self, label: str, now: float, *, had_whole_limit: bool) -> None:
        if had_whole_limit:
            self._endless.update(self._samples)
        self._stopped.add(label)
        self._forget_at = now + _REMEMBERED_SECONDS
        self._samples.clear()

    def call_ended(self) -> None:
        if self._is_slow:
            self._finite.update(dict.fromkeys(self._samples))
            while len(self._finite) > _MOST_FINITE:
                del self._finite[next(iter(self._finite))]
        self._samples.clear()
