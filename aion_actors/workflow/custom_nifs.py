"""``await ctx.nif(function, *args)``."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Coroutine
from typing import Any

from aion_actors.model.errors import InvalidValue, NifError
from aion_actors.model.limits import Limits
from aion_actors.nif import select
from aion_actors.nif.context import RunContext
from aion_actors.nif.custom import NifCall, ProcessContext
from aion_actors.nif.outcomes import SUSPENDED, Outcome
from aion_actors.runtime.exits import brief
from aion_actors.workflow.activity import Activity
from aion_actors.workflow.definition import gives_coroutine
from aion_actors.workflow.handles import blamed, earliest_of


def call_nif(
    ctx: RunContext, limits: Limits, function: Callable[..., Outcome], args: Any, kwargs: Any
) -> Coroutine[Any, Any, Any]:
    if (
        not callable(function)
        or isinstance(function, Activity)
        or gives_coroutine(function)
        or inspect.isgeneratorfunction(function)
    ):
        raise InvalidValue(f"a NIF is a plain def that does not wait, not {brief(function)}")
    named = getattr(function, "__name__", function)
    call = NifCall(ctx, limits, brief(named))
    entry = functools.partial(function, ProcessContext(call), *args, **kwargs)
    return _nif(ctx, call, named if isinstance(named, str) else brief(named), entry)


async def _nif(ctx: RunContext, call: NifCall, name: str, entry: Callable[[], Outcome]) -> Any:
    # Even the first entry follows a wait, so that a loop of calls gives way and can be cancelled.
    sources = [select.settled_now(ctx)]
    calls = ctx.nif_calls = ctx.nif_calls or {}
    calls[call] = (name, ctx.now_microseconds)
    try:
        while True:
            await earliest_of(ctx, sources)
            if (outcome := call.enter(entry)) is not SUSPENDED:
                break
            sources = call.awaited()
    finally:
        del calls[call]
        call.close()
    tag, value = outcome
    if tag == "ok":
        return value
    # A retry of the run then gives the NIF its time again.
    expiry = call.expiry_in_this_turn()
    raise NifError(value) if expiry is None else blamed(ctx, NifError(value), expiry)
