"""Refusing a class with a method that is meant to be called by us, and never would be."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Collection, Iterator, Mapping
from types import CodeType, FunctionType

from aion_actors.model.errors import InvalidValue
from aion_actors.model.hints import signature_of

QUERY_MARK = "_aion_query"
UPDATE_MARK = "_aion_update"
ON_MARK = "_aion_on"

_DECORATORS = {QUERY_MARK: "@aion.query", UPDATE_MARK: "@aion.update", ON_MARK: "@aion.on"}
# Those of our own behaviours, and those that a reader of Erlang might expect.
_ALL_HOOKS = (
    *("init", "run", "terminate", "handle_call", "handle_cast", "handle_info"),
    *("handle_continue", "handle_event", "handle_signal"),
)
_CONTEXT_NAMES = ("ctx", "_ctx", "context", "_")


def check_hooks(
    cls: type,
    kind: str,
    hooks: Mapping[str, str | None],
    marks: Collection[str] = (),
    *,
    is_base: bool = False,
) -> None:
    """Raise `InvalidValue` for a method of `cls` that `kind`, such as "a Server", cannot call.

    `hooks` has the parameters that each hook is called with, or None if the class chooses them.
    `marks` are those of the decorators that mean something here. A class that `is_base` may have
    methods for its subclasses to call.
    """
    for name, method in vars(cls).items():
        if not isinstance(method, FunctionType):
            continue
        place, used = (
            f"{cls.__name__}.{name}",
            [each for each in _DECORATORS if hasattr(method, each)],
        )
        if stray := [each for each in used if each not in marks]:
            raise InvalidValue(
                f"{place} would never be called: {kind} has no {_DECORATORS[stray[0]]}"
            )
        if (parameters := hooks.get(name)) is not None:
            if not takes(method, len(parameters.split(",")) + 1):
                raise InvalidValue(
                    f"{place} is called as {name}(self, {parameters}), and must take those"
                )
        elif name not in hooks and not used and _takes_context(method):
            meant = name if name in _ALL_HOOKS and not is_base else _misspelled(cls, name, hooks)
            if meant is not None and not is_called_within(cls, name):
                hint = f"did you mean {meant}?" if meant in hooks else f"it has {', '.join(hooks)}."
                raise InvalidValue(
                    f"{place} would never be called, as {kind} has no such hook; {hint} If the "
                    "method is a helper, give it another name"
                )


def takes(function: FunctionType, count: int) -> bool:
    """Whether it can be called with that many arguments."""
    try:
        signature_of(function, follow_wrapped=False).bind(*range(count))
    except TypeError:
        return False
    return True


def is_called_within(cls: type, name: str) -> bool:
    """Whether a method of the class mentions that name, or looks names up as it runs."""
    members = (each for base in cls.__mro__ for each in vars(base).values())
    functions = (inspect.unwrap(each) for each in members if isinstance(each, FunctionType))
    return any(
        name in code.co_names or "getattr" in code.co_names
        for function in functions
        if hasattr(function, "__code__") and not _is_ours(function)
        for code in _nested(function.__code__)
    )


def is_misspelling(word: str, of: str) -> bool:
    """Whether the two differ by no more than case, underscores and one slip of the fingers."""
    one, other = (each.lower().replace("_", "") for each in (word, of))
    shared = sum(
        each.size for each in difflib.SequenceMatcher(None, one, other).get_matching_blocks()
    )
    return max(len(one), len(other)) - shared <= 1


def _misspelled(cls: type, name: str, hooks: Collection[str]) -> str | None:
    """Return the hook that the class lacks, and that `name` is nearly the name of."""
    lacking = (each for each in hooks if not hasattr(cls, each) or _is_ours(getattr(cls, each)))
    found = (each for each in lacking if is_misspelling(name, each))
    return None if name.startswith("_") else next(found, None)


def _is_ours(function: object) -> bool:
    return str(getattr(function, "__module__", "")).startswith("aion_actors.")


def _takes_context(method: FunctionType) -> bool:
    return any(name in _CONTEXT_NAMES for name in list(signature_of(method).parameters)[1:2])


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
