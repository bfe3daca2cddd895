"""``ctx.step``: a closure as an activity."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable
from types import FrameType, FunctionType
from typing import Any

from aion_actors.model.calls import pack_call
from aion_actors.model.codec import encode
from aion_actors.model.errors import ActivityFailed, InvalidValue
from aion_actors.model.hints import Names, annotations_of
from aion_actors.model.intake import Intake
from aion_actors.model.limits import Limits
from aion_actors.model.signatures import Signature
from aion_actors.runtime.coroutines import suspended_frames
from aion_actors.runtime.exits import brief
from aion_actors.workflow.activity import Activity, StepOptions, check_function
from aion_actors.workflow.closures import Copy, Scope
from aion_actors.workflow.recorder import Recorder

NO_ARGUMENTS = pack_call((), {})


def step_of(
    ctx: Recorder,
    name: str,
    function: Callable[[], Any],
    returns: Any,
    options: StepOptions,
    caller: FrameType,
) -> Activity[[], Any]:
    if isinstance(function, Activity):
        raise InvalidValue(f"{function.name} is an activity: run it with ctx.run")
    if hasattr(function, "__await__"):
        getattr(function, "close", int)()
        raise InvalidValue(
            f"step {name!r} needs a function, such as `lambda: f(x)`, not a call of one"
        )
    check_function(function)
    signature = _StepSignature(function, name, returns, caller)
    if (
        type(function) is not FunctionType
        or function.__closure__
        or function.__defaults__
        or function.__kwdefaults__
    ):
        process = ctx._process
        will_run = process.live or process.next_ordinal in process.history.pending.activities
        signature.copy = Copy(function, caller.f_globals, scope_of(ctx, caller), has_data=will_run)
        function = signature.copy.function
    return Activity(function, {**options, "name": name}, signature)


class _StepSignature(Signature):
    """That of a call with no arguments, whose result stands only if its `copy` is unchanged."""

    copy: Copy | None = None

    def __init__(self, function: Any, name: str, returns: Any, caller: FrameType) -> None:
        result = None if returns is None else lambda: returns
        super().__init__(function, name, 0, caller.f_locals, trusted=True, returns=result)
        code = function.__code__ if type(function) is FunctionType and not vars(function) else None
        if code is not None:
            hint = annotations_of(function).get("return", Any) if returns is None else returns
            with contextlib.suppress(TypeError):  # The hint cannot be hashed.
                words, intake = _result_of(_Place(function), hint)
                if words.isdisjoint((*caller.f_locals, *code.co_freevars, "locals")):
                    self._result = intake
        if code is None or code.co_argcount or code.co_kwonlyargcount:
            try:
                self.parameters.bindings(0, ())
            except TypeError:
                raise InvalidValue(
                    f"step {name!r} is called with no arguments, which {brief(function)} cannot "
                    "be; use a lambda or functools.partial"
                ) from None

    def unpack(self, data: bytes) -> tuple[list[Any], dict[str, Any]]:
        return [], {}

    def pack_result(self, value: object, limits: Limits) -> bytes:
        if self.copy is not None and (changed := self.copy.changed()) is not None:
            raise ActivityFailed(
                self.name,
                "InvalidValue",
                f"the step has changed the workflow's {changed}, which a replay would not do. "
                "Have the step return the value, and the workflow make the change",
            )
        return (self._result.store_result if self._result.builds else encode)(value, limits)


class _Place:
    """Where a function is defined. The closures that one `def` makes all have the same."""

    def __init__(self, function: FunctionType) -> None:
        self.code, self.module = function.__code__, function.__globals__

    def __hash__(self) -> int:
        return id(self.code)

    def __eq__(self, other: Any) -> bool:
        return self.code is other.code and self.module is other.module


@functools.lru_cache(maxsize=1024)
def _result_of(place: _Place, hint: Any) -> tuple[frozenset[str], Intake]:
    """The words in an annotation, and its intake so long as none of them is a local name."""
    words = frozenset(re.findall(r"\w+", repr(hint)))
    return words, Intake(Names(place.module), hint, checks=False)


def scope_of(ctx: Recorder, caller: FrameType) -> Scope:
    """That of the running branch's frames, and those of the open branches that have led to it."""
    process = ctx._process
    frames, branch = [caller], process.branch
    outermost = getattr(getattr(branch, "coroutine", None), "cr_frame", None) or caller
    while frames[-1] is not outermost and (frame := frames[-1].f_back) is not None:
        frames.append(frame)
    while branch is not None and branch is not process.main:
        branch = branch.parent or process.main
        frames += suspended_frames(getattr(branch, "coroutine", None))
    return Scope(frames, ctx._definition.owner or ctx._definition.function)
