"""``ctx.step``: a closure as an activity."""

from __future__ import annotations

import contextlib
import dis
import functools
from collections.abc import Callable
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

from aion_actors.model.calls import pack_call
from aion_actors.model.errors import InvalidValue
from aion_actors.model.signatures import Signature
from aion_actors.runtime.exits import brief
from aion_actors.workflow.activity import Activity, StepOptions, check_function

NO_ARGUMENTS = pack_call((), {})


def step_of(
    name: str, function: Callable[[], Any], returns: Any, options: StepOptions, caller: FrameType
) -> Activity[[], Any]:
    if isinstance(function, Activity):
        raise InvalidValue(f"{function.name} is an activity: run it with ctx.run")
    if hasattr(function, "__await__"):
        getattr(function, "close", int)()
        raise InvalidValue(
            f"step {name!r} needs a function, such as `lambda: f(x)`, not a call of one"
        )
    check_function(function)
    function = _with_present_values(function, caller)
    result = None if returns is None else lambda: returns
    signature = Signature(function, name, namespace=caller.f_locals, trusted=True, returns=result)
    try:
        signature.parameters.bindings(0, ())
    except TypeError:
        raise InvalidValue(
            f"step {name!r} is called with no arguments, which {brief(function)} cannot be; use a "
            "lambda or functools.partial"
        ) from None
    return Activity(function, {**options, "name": name}, signature)


def _with_present_values(function: Callable[[], Any], caller: FrameType) -> Callable[[], Any]:
    """Return the function with its own copy of each variable of `caller` that it only reads.

    It runs after the turn, by when a loop's variable would have its last value in every step.
    """
    if type(function) is not FunctionType or not function.__closure__:
        return function
    code, cells = function.__code__, list(function.__closure__)
    if not any(each is code for each in caller.f_code.co_consts):
        return function
    # A comprehension of Python 3.11 is a function, whose free variables are its caller's own.
    own = caller.f_code.co_cellvars
    if caller.f_code.co_name.startswith("<") and caller.f_back is not None:
        own += caller.f_back.f_code.co_cellvars
    for index, name in enumerate(code.co_freevars):
        if name in own and name not in _assigned(code):
            with contextlib.suppress(ValueError):  # It has no value yet.
                cells[index] = CellType(cells[index].cell_contents)
    twin = FunctionType(code, function.__globals__, None, function.__defaults__, tuple(cells))
    twin.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(twin, function)


@functools.lru_cache(maxsize=1024)
def _assigned(code: CodeType) -> frozenset[str]:
    nested = (_assigned(each) for each in code.co_consts if isinstance(each, CodeType))
    own = (each.argval for each in dis.get_instructions(code) if each.opname == "STORE_DEREF")
    return frozenset(own).union(*nested)
