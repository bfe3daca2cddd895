"""What a process or a worker needs of the scheduler, to reach another thread."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Protocol

Waker = Callable[[Callable[[], None]], object]

Outbound = dict[Waker, list[Callable[[], None]]]
"""What is to be called on each asyncio loop, by the function that wakes it."""


class Dispatcher(Protocol):
    """The part of the scheduler that carries calls to and from other threads."""

    forked: bool
    handed_over: bool

    def post(self, function: Callable[..., object], *args: object) -> None: ...
    def call_soon_on(self, waker: Waker, callback: Callable[[], None]) -> None: ...


def wake_loops(outbound: Outbound) -> None:
    for waker, callbacks in outbound.items():
        # A loop that has closed has nobody left to tell.
        with contextlib.suppress(RuntimeError):
            waker(functools.partial(_call_each, callbacks))


def _call_each(callbacks: list[Callable[[], None]]) -> None:
    for callback in callbacks:
        callback()
