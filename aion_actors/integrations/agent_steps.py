"""Running a framework's calls of models, tools and nodes as steps."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Awaitable, Callable, Mapping
from types import FrameType, SimpleNamespace
from typing import Any, Literal

import tenacity

from aion_actors.integrations.exact_values import pack, unpack
from aion_actors.integrations.snapshots import Snapshot
from aion_actors.model.errors import Failure, InvalidValue
from aion_actors.model.limits import check_name
from aion_actors.model.value_format import LEAVES
from aion_actors.workflow.activity import StepOptions, activity
from aion_actors.workflow.context import Context
from aion_actors.workflow.current import current_activity
from aion_actors.workflow.retry import Retry
from aion_actors.workflow.state_watch import StateWatch

ByName = Mapping[str, StepOptions | Literal[False]]
"""The options of single tools or nodes. One that has False is workflow code, and no step."""


def retry_if(is_worth_it: Callable[[BaseException], bool]) -> tenacity.BaseRetrying:
    """Ten attempts, over about three minutes."""
    return Retry(attempts=10).retrying().copy(retry=tenacity.retry_if_exception(is_worth_it))


def is_transient(error: BaseException) -> bool:
    """Whether it is a lost connection, a timeout or a busy server, in the terms of any client."""
    if status := http_status(error):
        return status in (408, 409, 429) or status >= 500
    words = ("Connection", "Timeout", "TransportError")
    return any(word in cls.__name__ for cls in type(error).__mro__ for word in words)


def http_status(error: BaseException) -> int | None:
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


class Steps:
    """Makes the steps of one call of an agent or a graph, by the workflow code that creates it."""

    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
        self._objects: dict[int, object] = {}
        self._variables: set[str] = set()
        frame: FrameType | None = sys._getframe(1)
        while frame and not str(frame.f_globals.get("__name__")).startswith("aion_actors.nif."):
            if not str(frame.f_globals.get("__name__")).startswith("aion_actors."):
                free = frame.f_code.co_freevars
                self._objects |= {id(v): v for k, v in frame.f_locals.items() if k not in free}
                self._variables.update(frame.f_code.co_cellvars)
            frame = frame.f_back

    async def run(
        self,
        name: str,
        options: StepOptions,
        call: Callable[[Any], Awaitable[Any]],
        context: object = None,
        code: object = None,
    ) -> Any:
        """Run `call` as a step, with a copy of `context`, whose changes are recorded too.

        `code` is the user's function that it calls. That may change no object of the workflow.
        """
        before, process = Snapshot(context), self.ctx._process
        # ``ctx.step`` would copy a function that `attempt` held directly, and that copy never runs.
        turn, watch = process.turn, functools.partial(self._watch, code)

        async def attempt() -> Any:
            own, changed = Snapshot(before.value), watch()
            result = await call(own.value)
            # Once the run has had another turn, the change may be its own.
            if (variable := changed()) and process.turn == turn:
                raise Failure(
                    f"{name} has changed the workflow's variable {variable!r}, which a replay "
                    "would not do. Have it return the value or put it in the context, or make it "
                    f"workflow code with steps={{{name.partition(':')[2]!r}: False}}"
                )
            return [pack(result), [pack(list(change)) for change in own.changes()]]

        result, changes = unpack(await self.ctx.step(name, attempt, **options))
        try:
            before.apply(changes)
        except InvalidValue as place:
            raise Failure(
                f"{name} has changed {place}, and so has other code while it ran, so one change "
                "would be lost. Calls that run in parallel can add to one list, set or dict"
            ) from None
        return result

    def _watch(self, code: Any) -> Callable[[], str | None]:
        """Return a function that names an object of the workflow that `code` holds and changed."""

        def variables() -> dict[str, object]:
            found = {"self": code.__self__} if hasattr(code, "__self__") else {}
            for index, cell in enumerate(getattr(code, "__closure__", None) or ()):
                with contextlib.suppress(ValueError):  # It has no value yet.
                    found[code.__code__.co_freevars[index]] = cell.cell_contents
            return found

        held = {
            name: value
            for name, value in variables().items()
            # Anybody's variable may be None or 0.
            if id(value) in self._objects and (name in self._variables or type(value) not in LEAVES)
        }
        holder = SimpleNamespace(**held)
        watch = StateWatch(holder, lambda: None)

        def changed() -> str | None:
            vars(holder).update({k: value for k, value in variables().items() if k in held})
            return (name := watch.changed()) and name.removeprefix("self.")

        return changed
