"""Running one update's handler, and recording how it went."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from aion_actors.model import events
from aion_actors.model.cancellation import outcome_of
from aion_actors.model.errors import CannotRun, Failure, InvalidValue
from aion_actors.model.failures import encode_failure
from aion_actors.model.limits import Limits
from aion_actors.model.signatures import Signature
from aion_actors.nif import update
from aion_actors.nif.context import Branch, Handling, RunContext
from aion_actors.runtime.coroutines import Dropped
from aion_actors.runtime.tracebacks import format_traceback
from aion_actors.workflow.handles import cannot_rebuild


async def handle(
    process: RunContext,
    request: events.UpdateRequested,
    handler: Callable[..., Awaitable[Any]],
    signature: Signature | None,
    limits: Limits,
) -> BaseException | None:
    """Returns the outcome that the handler raised and the caller gets, if it raised one."""
    try:
        if signature is None:
            raise CannotRun(
                f"it has been sent the update {request.name!r}, which its code does not have. "
                "Restore that method and restart the engine, or terminate the run"
            )
        args, _ = signature.unpack(request.input_data)
    except (CannotRun, InvalidValue) as error:
        what = f"the arguments of update {request.name!r}"
        process.halt(cannot_rebuild(what, error) if isinstance(error, InvalidValue) else error)
        raise Dropped from None
    handling = Handling(request, process.turn)
    if (branch := process.branch) is None:
        raise Dropped
    branch.handling = handling
    try:
        value = await handler(*args)
        data = signature.pack_result(value, limits)
    except BaseException as error:
        failure = outcome_of(error)
        if (discarded := handling.discarded) and (failure or isinstance(error, Exception)):
            failure = discarded.failure
        if failure is None:
            raise
        _finish(branch, handling)
        if (
            branch is process.main
            and branch.cancels
            and isinstance(outcome_of(error), asyncio.CancelledError)
        ):
            raise  # It is the entity that has been cancelled.
        if isinstance(failure, asyncio.CancelledError):
            # A BaseException would go past the caller's own handlers.
            failure = Failure(f"{request.name} was cancelled: {failure}")
        trace = format_traceback(error) if process.live else ""
        update.complete(process, request, encode_failure(failure, limits, trace), failed=True)
        return failure
    _finish(branch, handling)
    update.complete(process, request, data, failed=False, origin=(signature, value))
    return None


def _finish(branch: Branch, handling: Handling) -> None:
    """An entity's branch goes on to the next message, which a discard's cancel must not reach."""
    branch.handling, handling.done = None, True
    if handling.discarded is not None:
        if handling.discarded in branch.interrupts:
            branch.interrupts.remove(handling.discarded)
        else:
            branch.cancels -= 1
