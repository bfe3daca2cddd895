"""`gather`, `race` and `map`."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import Any

from aion_actors.model.choices import whole_number
from aion_actors.model.errors import Cancelled, InvalidValue, UndoFailed, outcome_of
from aion_actors.nif import collect, outcomes, task, waiting
from aion_actors.nif.context import ProcessContext
from aion_actors.nif.sources import Branch
from aion_actors.runtime.coroutines import awaited, give_way
from aion_actors.runtime.process import is_async
from aion_actors.workflow.handles import Awaited, TaskHandle, exception_for, started

OnResult = Callable[[int, Any], object]


async def race(ctx: ProcessContext, awaitables: Sequence[Awaitable[Any]]) -> tuple[int, Any]:
    if not awaitables:
        raise InvalidValue("race needs at least one thing to wait for")
    members = _members(ctx, awaitables)
    group = collect.Group(ctx, race=True)
    for index, member in enumerate(members):
        group.add(index, member._source)
    index, outcome = await _next(ctx, group)
    await _wind_down(ctx, group)
    return index, members[index]._unwrap(outcome)


async def gather(
    ctx: ProcessContext, awaitables: Sequence[Awaitable[Any]], return_exceptions: bool
) -> tuple[Any, ...]:
    members = iter(_members(ctx, awaitables))
    return tuple(await _collect(ctx, members, None, return_exceptions, None))


async def fan_out(
    ctx: ProcessContext,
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
    ctx: ProcessContext,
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
    except (Exception, Cancelled, BaseExceptionGroup):
        # Not only outcomes: the code may catch what `on_result` or a refused item raises.
        await _wind_down(ctx, group)
        raise


async def _next(ctx: ProcessContext, group: collect.Group) -> tuple[int, outcomes.Outcome]:
    tag, value = await waiting.call(ctx, collect.next_settled, group)
    if tag == "error":
        if type(value) is outcomes.Interrupted:
            await _wind_down(ctx, group)
        raise exception_for(value)
    index, outcome = value
    return index, outcome


async def _wind_down(ctx: ProcessContext, group: collect.Group) -> None:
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


def _members(ctx: ProcessContext, awaitables: Sequence[Awaitable[Any]]) -> list[Awaited[Any]]:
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
    return [each if isinstance(each, Awaited) else as_task(ctx, each) for each in awaitables]


def as_task(ctx: ProcessContext, awaitable: Awaitable[Any]) -> TaskHandle[Any]:
    coroutine = awaitable if inspect.iscoroutine(awaitable) else awaited(awaitable)
    return TaskHandle(ctx, started(ctx, task.start(ctx, coroutine)))
