"""What a NIF returns: ``("ok", value)``, ``("error", reason)``, or that its caller is parked."""

from __future__ import annotations

from typing import Any, Final, Literal

import attrs

Outcome = tuple[Literal["ok", "error", "suspended"], Any]
"""What a NIF returns: ``("ok", value)``, ``("error", reason)`` or ``process.request_suspend()``.

`Context.nif` returns the value, or raises `NifError` with the reason. For anything else it raises
`InvalidValue`.
"""

SUSPENDED: Final[Outcome] = ("suspended", None)
"""The outcome of a NIF that is still waiting. Compare it by identity."""

DONE: Final[Outcome] = ("ok", None)


@attrs.frozen
class ReadOnly:
    """A query handler or a predicate is running, and may not record, wait or draw a value."""

    what: str


@attrs.frozen
class Gone:
    """The process is being dropped. Nothing that its code does has any effect."""


@attrs.frozen
class OutsideTurn:
    """The call came from somewhere other than the run's own code."""


@attrs.frozen
class PinMismatch:
    """A parked branch came back with another await than the one it parked on."""


@attrs.frozen
class UnknownStep:
    """The child, activity, timer or task is not one of this run's."""


@attrs.frozen
class BadArgument:
    problem: str


@attrs.frozen
class Interrupted:
    """A timeout or a cancellation cut the wait short. `reason` is a cancel request's.

    In a run that has an event loop, `error` is what to raise.
    """

    reason: str | None = None
    error: BaseException | None = None


@attrs.frozen
class StepCancelled:
    """The step that was awaited had been cancelled."""


@attrs.frozen
class TimedOut:
    """A receive's own deadline came first."""
