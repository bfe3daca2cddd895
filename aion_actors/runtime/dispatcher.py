"""What a process or a worker needs of the scheduler, to reach another thread."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

Waker = Callable[[Callable[[], None]], object]


class Dispatcher(Protocol):
    """The part of the scheduler that carries calls to and from other threads."""

    forked: bool
    handed_over: bool

    def post(self, function: Callable[..., object], *args: object) -> None: ...
    def call_soon_on(self, waker: Waker, callback: Callable[[], None]) -> None: ...
