"""Updates and entity messages: take the next, record its outcome, and send one."""

from __future__ import annotations

from collections.abc import Callable

from aion_actors.history.run_history import UPDATES
from aion_actors.model import events
from aion_actors.model.differences import NO_ORIGIN, Origin
from aion_actors.nif.context import RunContext, Step
from aion_actors.nif.outcomes import DONE, Outcome
from aion_actors.nif.waiting import wait


class MessageStep(Step):
    """Abandoning it does nothing: the entity handles the message all the same."""

    __slots__ = ()


def take_next(ctx: RunContext) -> events.UpdateRequested | None:
    """Consume the oldest revealed update that has not been begun."""
    queue = ctx.signals.get(UPDATES)
    request = ctx.consume(queue)[1] if queue is not None and queue.signals else None
    if not isinstance(request, events.UpdateRequested):
        return None
    if ctx.open_updates is None:
        ctx.open_updates = {}
    ctx.open_updates[request.seq] = False
    return request


def finishing(ctx: RunContext) -> Callable[[], bool]:
    """Return a test of whether no update is running or waiting to begin.

    Handlers that ask for this do not wait for themselves or each other, which would be for ever.
    """
    own = None if ctx.branch is None else ctx.branch.handling
    is_handler = False
    if own is not None and ctx.open_updates and own.request.seq in ctx.open_updates:
        is_handler = ctx.open_updates[own.request.seq] = True

    def are_finished() -> bool:
        queue, running = ctx.signals.get(UPDATES), ctx.open_updates or {}
        if ctx.begins_updates and queue is not None and queue.signals:
            return False
        return all(running.values()) if is_handler else not running

    return are_finished


def complete(
    ctx: RunContext,
    request: events.UpdateRequested,
    data: bytes,
    *,
    failed: bool,
    origin: Origin = NO_ORIGIN,
) -> Outcome:
    if refusal := ctx.refusal():
        return refusal
    record_outcome(ctx, request, data, failed=failed, origin=origin)
    return DONE


def record_outcome(
    ctx: RunContext,
    request: events.UpdateRequested,
    data: bytes,
    *,
    failed: bool,
    origin: Origin = NO_ORIGIN,
) -> None:
    position = (ctx.turn, ctx.next_ordinal)
    command = ctx.issue(
        events.UpdateCompleted(
            *position, request.seq, failed, data, request.key, request.caller, request.caller_seq
        ),
        origin,
    )
    ctx.size_bytes += len(command.data)
    if ctx.open_updates:
        ctx.open_updates.pop(request.seq, None)


def send(
    ctx: RunContext,
    entity_id: str,
    entity_type: str,
    key_data: bytes,
    handler: str,
    input_data: bytes,
    origin: Origin = NO_ORIGIN,
) -> Outcome:
    """Send an entity a message with this turn's commit. Gives its step."""
    if refusal := ctx.refusal():
        return refusal
    position = (ctx.turn, ctx.next_ordinal)
    command = ctx.issue(
        events.EntityMessageSent(*position, entity_id, entity_type, key_data, handler, input_data),
        origin,
    )
    step = ctx.steps[command.ordinal] = MessageStep(ctx, command)
    return ("ok", step)


def await_answer(ctx: RunContext, step: Step) -> Outcome:
    """Gives `EntityAnswered` or `EntityFailed`; or the entity's end, should that come first."""
    return wait(ctx, step, MessageStep)
