"""``ctx.step``: a closure as an activity."""

from __future__ import annotations

import contextlib
import dis
import functools
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

from aion_actors.model.calls import pack_call
from aion_actors.model.errors import InvalidValue
from aion_actors.model.signatures import Signature
from aion_actors.runtime.exits import brief
from aion_actors.workflow.activity import Activity, StepOptions, check_function

NO_ARGUMENTS = pack_call((), {})
_RESUMERS = "aion_actors.nif."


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
    function = _PresentValues(name, caller).of(function)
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


class _PresentValues:
    """Gives a step's closure its own copy of the variables of the workflow code that made it.

    A step runs after the turn, by when a loop's variable would have its last value in every step.
    """

    def __init__(self, name: str, caller: FrameType) -> None:
        self._name = name
        self._codes = [each.f_code for each in _frames_of_branch(caller)]
        self._variables = {name for code in self._codes for name in code.co_cellvars}
        self._twins: dict[FunctionType, FunctionType] = {}

    def of(self, function: Any) -> Any:
        if type(function) is not FunctionType or not function.__closure__:
            return function
        if function in self._twins:
            return self._twins[function]
        code, cells = function.__code__, list(function.__closure__)
        if not any(each is code for maker in self._codes for each in maker.co_consts):
            return function
        copies = []
        for index, name in enumerate(code.co_freevars):
            if name in self._variables:
                if name in _assigned(code):
                    raise InvalidValue(
                        f"step {self._name!r} assigns the workflow's variable {name!r}, which a "
                        "replay would not do. Have the step return the value"
                    )
                with contextlib.suppress(ValueError):  # It has no value yet.
                    cells[index] = CellType(cells[index].cell_contents)
                    copies.append(cells[index])
        twin = FunctionType(code, function.__globals__, None, function.__defaults__, tuple(cells))
        twin.__kwdefaults__ = function.__kwdefaults__
        self._twins[function] = twin
        for cell in copies:
            cell.cell_contents = self.of(cell.cell_contents)
        return functools.update_wrapper(twin, function)


def _frames_of_branch(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield that frame and its callers, as far as the engine's code that has resumed them."""
    while frame is not None and not str(frame.f_globals.get("__name__")).startswith(_RESUMERS):
        yield frame
        frame = frame.f_back


@functools.lru_cache(maxsize=1024)
def _assigned(code: CodeType) -> frozenset[str]:
    nested = (_assigned(each) for each in code.co_consts if isinstance(each, CodeType))
    own = (each.argval for each in dis.get_instructions(code) if each.opname == "STORE_DEREF")
    return frozenset(own).union(*nested)
