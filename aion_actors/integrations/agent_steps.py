"""Running a framework's calls of models, tools and nodes as steps."""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Callable, Mapping
from types import FunctionType
from typing import Any, Literal

import tenacity

from aion_actors.integrations.exact_values import pack, unpack
from aion_actors.integrations.snapshots import Change, Snapshot, place_of
from aion_actors.model.codec import encode
from aion_actors.model.errors import ActivityFailed, InvalidValue
from aion_actors.model.limits import check_name
from aion_actors.model.record_classes import layout_of
from aion_actors.workflow.activity import StepOptions, activity
from aion_actors.workflow.closures import Copy, Scope
from aion_actors.workflow.current import current_activity
from aion_actors.workflow.execution import current_context
from aion_actors.workflow.projects import globals_of
from aion_actors.workflow.retry import Retry
from aion_actors.workflow.steps import scope_of

ByName = Mapping[str, StepOptions | Literal[False]]
"""The options of single tools or nodes. One that has False is workflow code, and no step."""

_SERVICE_ADVICE = "If it belongs to a service, such as a cache, make that a global"


def retry_if(is_worth_it: Callable[[BaseException], bool]) -> tenacity.BaseRetrying:
    """Ten attempts, over about three minutes."""
    return Retry(attempts=10).retrying().copy(retry=tenacity.retry_if_exception(is_worth_it))


def is_transient(error: BaseException) -> bool:
    """Whether it is a lost connection, a timeout or a busy server, in the terms of any client."""
    if status := _http_status(error):
        return status in (408, 409, 429) or status >= 500
    words = ("Connection", "Timeout", "TransportError")
    return any(word in cls.__name__ for cls in type(error).__mro__ for word in words)


def is_refusal(error: BaseException) -> bool:
    """Whether a server has said no for good, as it does to a bad key."""
    return _http_status(error) is not None and not is_transient(error)


def _http_status(error: BaseException) -> int | None:
    holders = (error, getattr(error, "response", None))
    found = (getattr(each, name, None) for name in ("status_code", "code") for each in holders)
    return next((each for each in found if isinstance(each, int) and 400 <= each < 600), None)


class Settings:
    """What the user has chosen. `kinds` has the options of each kind of step."""

    def __init__(self, stream: str | None, by_name: ByName | None, **kinds: StepOptions) -> None:
        self.stream = None if stream is None else check_name(stream, "stream name")
        self.by_name, self.kinds = dict(by_name or {}), kinds
        for name, options in (*kinds.items(), *self.by_name.items()):
            if options is not False:
                if not isinstance(options, Mapping):
                    raise InvalidValue(
                        f"steps[{name!r}] must be a dict of the options of ctx.step, or False, "
                        f"not {options!r}"
                    )
                activity(lambda: None, **options)  # It refuses a bad option now, not in a run.

    def options(self, kind: str, name: str) -> StepOptions | None:
        """The options of a step, or None for what is to be workflow code."""
        own = self.by_name.get(name, {})
        return None if own is False else {**self.kinds.get(kind, {}), **own}

    def write(self, text: str) -> None:
        """In a step, add to the stream if there is one."""
        if self.stream is not None and text:
            current_activity().stream(self.stream).write(text)


async def run_step(
    name: str,
    options: StepOptions,
    call: Callable[[Any], Awaitable[Any]],
    context: object = None,
    code: object = None,
) -> Any:
    """Run `call` as a step, with a copy of `context`, whose changes are recorded too.

    `code` is the user's function that it calls. As in ``ctx.step``, that may change no other data
    of the workflow. Outside a workflow, this only makes the call.
    """
    if (ctx := current_context()) is None:
        return await call(context)
    scope, turn = scope_of(ctx, sys._getframe()), ctx._process.turn
    before = Snapshot(context, lambda value: _is_data(value, context, scope))
    is_own = type(code) is FunctionType or scope.is_local(getattr(code, "__self__", None))
    held = Copy(code if is_own else None, getattr(code, "__globals__", {}), scope, has_data=True)

    async def attempt() -> Any:
        own = before.fork()
        held.watch_original()  # The framework calls `code` itself, and not a copy.
        result = await call(own.value)
        # Once the run has had another turn, the change may be its own.
        if (variable := held.changed()) and ctx._process.turn == turn:
            raise _refusal(
                name,
                f"the workflow's {variable}, which a replay would not do. Have it return the "
                "value, or keep that in the context",
            )
        return [pack(result), [_packed(name, change) for change in own.changes()]]

    result, changes = unpack(await ctx.step(name, attempt, **options))
    try:
        before.apply(changes)
    except InvalidValue as place:
        raise _refusal(
            name,
            f"context{place}, and so has other code while it ran, so one change would be lost. "
            f"Calls that run in parallel can add to one list, set or dict. {_SERVICE_ADVICE}",
        ) from None
    return result


def _is_data(value: object, context: object, scope: Scope) -> bool:
    """As for ``ctx.step``. But the context and its records mix data with clients, so they count."""
    cls: Any = type(value)
    if layout_of(cls) is not None:
        is_data = value is context or scope.is_plain(cls)
    else:
        is_data = scope.is_data(value) or (value is context and scope.is_plain(cls))
        if is_data and scope.is_plain(cls):  # Its module may keep it, for a `get_pool()`.
            is_data = not any(each is value for each in list(globals_of(cls).values()))
    return is_data and not scope.is_shared(value)


def _packed(name: str, change: Change) -> Any:
    try:
        encode(packed := pack(list(change)))
    except InvalidValue:
        what = f"context{place_of(change[1])} to a value of type {type(change[2]).__name__}"
        raise _refusal(name, f"{what}, which cannot be stored. {_SERVICE_ADVICE}") from None
    return packed


def _refusal(name: str, change: str) -> ActivityFailed:
    return ActivityFailed(name, InvalidValue.__name__, f"the step has changed {change}")
