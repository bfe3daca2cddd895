"""`gather`, `race` and `map`."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import Any

from aion_actors.model.cancellation import outcome_of
from aion_actors.model.choices import whole_number
from aion_actors.model.errors import InvalidValue, UndoFailed
from aion_actors.nif import collect, outcomes, signal, task, waiting
from aion_actors.nif.context import Branch, RunContext
from aion_actors.runtime.coroutines import awaited, give_way
from aion_actors.runtime.process import is_async
from aion_actors.workflow.handles import Awaited, TaskHandle, exception_for, started

OnResult = Callable[[int, Any], object]


async def race(ctx: RunContext, awaitables: Sequence[Awaitable[Any]]) -> tuple[int, Any]:
    if not awaitables:
        raise InvalidValue("race needs at least one thing to wait for")
    members = _members(ctx, awaitables)
    group = collect.Group(ctx, race=True)
    for index, member in enumerate(members):
        group.add(index, member._source)
    try:
        index, outcome = await _next(ctx, group)
        await _wind_down(ctx, group)
        value = members[index]._unwrap(outcome)
        _hand_over(ctx, [members.pop(index)])
        return index, value
    finally:
        _give_up(ctx, members)


async def gather(
    ctx: RunContext, awaitables: Sequence[Awaitable[Any]], return_exceptions: bool
) -> tuple[Any, ...]:
    members = _members(ctx, awaitables)
    try:
        results = await _collect(ctx, iter(members), None, return_exceptions, None)
    except BaseException:
        _give_up(ctx, members)
        raise
    _hand_over(ctx, members)
    return tuple(results)


_COMBINATORS = (race.__code__, gather.__code__)


async def fan_out(
    ctx: RunContext,
    start: Callable[[Any], Awaited[Any]],
    items: Iterable[Any],
    limit: int | None,
    return_exceptions: bool,
    on_result: OnResult | None,
) -> list[Any]:
    if isinstance(items, set | frozenset):
        raise InvalidValue(
            "map refuses a set, whose order differs between runs; pass sorted(items)"
        )
    try:
        members = map(start, items)
    except TypeError:
        raise InvalidValue(f"map takes a collection of items, not {type(items).__name__}") from None
    if limit is not None:
        whole_number(limit, "limit")
    if on_result is not None and (not callable(on_result) or is_async(on_result)):
        raise InvalidValue("on_result must be a plain function: it is called, not awaited")
    return await _collect(ctx, members, limit, return_exceptions, on_result)


async def _collect(
    ctx: RunContext,
    members: Iterator[Awaited[Any]],
    limit: int | None,
    return_exceptions: bool,
    on_result: OnResult | None,
) -> list[Any]:
    group = collect.Group(ctx)
    in_flight: dict[int, Awaited[Any]] = {}
    results: list[Any] = []
    try:
        while True:
            while len(in_flight) != limit and (member := next(members, None)) is not None:
                in_flight[len(results)] = member
                group.add(len(results), member._source)
                results.append(None)
                ctx.budget -= 1
                if ctx.budget <= 0 or ctx.gone:
                    await give_way()
            if not in_flight:
                return results
            index, outcome = await _next(ctx, group)
            try:
                results[index] = in_flight.pop(index)._unwrap(outcome)
            except BaseException as error:
                if not return_exceptions or outcome_of(error) is None:
                    raise
                results[index] = error
            if on_result is not None:
                on_result(index, results[index])
    except (Exception, asyncio.CancelledError, BaseExceptionGroup):
        # Not only outcomes: the code may catch what `on_result` or a refused item raises.
        await _wind_down(ctx, group)
        raise


async def _next(ctx: RunContext, group: collect.Group) -> tuple[int, outcomes.Outcome]:
    tag, value = await waiting.call(ctx, collect.next_settled, group)
    if tag == "error":
        if type(value) is outcomes.Interrupted:
            await _wind_down(ctx, group)
        raise exception_for(value)
    index, outcome = value
    return index, outcome


async def _wind_down(ctx: RunContext, group: collect.Group) -> None:
    """Cancel what is left of the group, and let the branches among it finish cleaning up."""
    if ctx.refusal() is not None:
        return
    group.abandon(ctx)
    not_undone = None
    while group.abandoned:
        source = group.abandoned.pop()
        if isinstance(source, Branch):
            tag, reason = await waiting.call(ctx, task.await_end, source)
            if tag == "error":
                raise exception_for(reason)
            if isinstance(outcome_of(source.error), UndoFailed):
                not_undone = source.error
    # A loser's failure is of no account, but one that left something undone is.
    if not_undone is not None:
        raise not_undone


def _members(ctx: RunContext, awaitables: Sequence[Awaitable[Any]]) -> list[Awaited[Any]]:
    for awaitable in awaitables:
        if isinstance(awaitable, Awaited) and awaitable._ctx is not ctx:
            problem = exception_for(outcomes.UnknownStep())
        elif not inspect.isawaitable(awaitable):
            problem = InvalidValue(
                f"expected handles and coroutines, each as an argument of its own (use *), "
                f"not a {type(awaitable).__name__}"
            )
        else:
            continue
        for other in awaitables:
            if inspect.iscoroutine(other):
                other.close()
        raise problem
    members = [each if isinstance(each, Awaited) else as_task(ctx, each) for each in awaitables]
    for awaitable, member in zip(awaitables, members, strict=True):
        source = member._source
        if isinstance(source, signal.Receive):
            source.claims += 1
        elif isinstance(source, Branch) and getattr(awaitable, "cr_code", None) in _COMBINATORS:
            source.receipts = []
    return members


def _receipts(members: Iterable[Awaited[Any]]) -> Iterator[signal.Receive]:
    """The receives among `members`, and those of each `gather` and `race` that has ended there."""
    for member in members:
        source = member._source
        if isinstance(source, signal.Receive):
            yield source
        elif isinstance(source, Branch) and source.receipts:
            yield from source.receipts


def _hand_over(ctx: RunContext, members: Iterable[Awaited[Any]]) -> None:
    """Their values go to the code; or to an outer `gather` or `race`, which may yet be given up."""
    if ctx.branch is not None and ctx.branch.receipts is not None:
        ctx.branch.receipts += _receipts(members)
    elif ctx.unseen:
        for wish in _receipts(members):
            signal.hand_over(ctx, wish)


def _give_up(ctx: RunContext, members: Iterable[Awaited[Any]]) -> None:
    """The code will not see their values, so the signals among those go back to the mailbox."""
    if ctx.refusal() is None:
        # Newest first, so that each goes to the very front of its queue.
        for wish in reversed(list(_receipts(members))):
            signal.give_up(ctx, wish)


def as_task(ctx: RunContext, awaitable: Awaitable[Any]) -> TaskHandle[Any]:
    coroutine = awaitable if inspect.iscoroutine(awaitable) else awaited(awaitable)
    return TaskHandle(ctx, started(ctx, task.start(ctx, coroutine)))
