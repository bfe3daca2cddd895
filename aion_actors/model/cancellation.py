"""`Cancelled`, and which exceptions are outcomes. Unlike the other errors, these need asyncio."""

from __future__ import annotations

import asyncio

from aion_actors.model.errors import FAILURES, UndoFailed, members_of


class Cancelled(asyncio.CancelledError):
    """Raised in a workflow, at an await that `Run.cancel` or ``ctx`` has cancelled.

    Clean up if you must, which may await, and then let it pass: the run ends as ``cancelled``. A
    run that catches it carries on, and a second cancel does nothing. A cancel of the run is raised
    in its main branch, and also cancels the activity, timer or task being awaited there. A task
    gets to clean up first. A paused or stalled run gets its cancel when it goes on.

    This is a ``BaseException``. What asyncio cancels gets its base class, ``CancelledError``.
    """


OUTCOMES = (*FAILURES, asyncio.CancelledError)
"""The exceptions that end a run when they leave its code. Any other is a crash."""


def outcome_of(error: BaseException | None) -> BaseException | None:
    """The outcome that `error` is or stands for, or None if it is a crash.

    A group that holds only outcomes stands for the first of them, except that an `UndoFailed`
    goes before the rest and a `Cancelled` after them.
    """
    if error is None or isinstance(error, OUTCOMES):
        return error
    members = members_of(error)
    if not all(isinstance(each, OUTCOMES) for each in members):
        return None
    return min(
        members,
        key=lambda each: (
            not isinstance(each, UndoFailed),
            isinstance(each, asyncio.CancelledError),
        ),
    )
