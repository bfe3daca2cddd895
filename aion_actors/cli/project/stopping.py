"""SIGTERM and Ctrl-C: the first unwinds the command, and the second ends the process."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Iterator

import typer

_SHELL_SIGNAL_BASE = 128


class Stopped(KeyboardInterrupt):
    """Raised in the main thread, so that even an import or a lifespan that hangs is left."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.exit_code = _SHELL_SIGNAL_BASE + number


class StopSignals:
    """Its handlers stay until the process ends, since Python may yet wait for a user's thread."""

    def __init__(self) -> None:
        self._received: int | None = None
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._handle)

    def check(self) -> None:
        """Raise `Stopped` again, in case it landed in code that swallows everything."""
        if self._received is not None:
            raise Stopped(self._received)

    def _handle(self, number: int, frame: object) -> None:
        if self._received is not None:
            os._exit(_SHELL_SIGNAL_BASE + number)
        self._received = number
        raise Stopped(number)


@contextlib.contextmanager
def stoppable() -> Iterator[None]:
    """For work that a signal leaves unfinished. It cleans up, and exits as a shell would say."""
    try:
        StopSignals()
        yield
    except Stopped as stop:
        raise typer.Exit(stop.exit_code) from None
