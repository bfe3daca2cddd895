"""Refusing a class with a method that is meant to be called by us, and never would be."""

from __future__ import annotations

import difflib
import dis
import inspect
import itertools
import sys
from collections.abc import Collection, Iterator, Mapping
from types import CodeType, FunctionType

from aion_actors.model.errors import InvalidValue
from aion_actors.model.hints import signature_of

QUERY_MARK = "_aion_query"
UPDATE_MARK = "_aion_update"
VALIDATOR_MARK = "_aion_validates"
ON_MARK = "_aion_on"

_DECORATORS = {QUERY_MARK: "@aion.query", UPDATE_MARK: "@aion.update", ON_MARK: "@aion.on"}
# Those of our own behaviours, and those that a reader of Erlang might expect.
_ALL_HOOKS = (
    *("init", "run", "terminate", "handle_call", "handle_cast", "handle_info"),
    *("handle_continue", "handle_event", "handle_signal"),
)
_NOT_USERS = ("aion_actors.", "abc", "typing")
_CONTEXT_NAMES = ("ctx", "_ctx", "context", "process", "_")


def check_hooks(
    cls: type,
    kind: str,
    hooks: Mapping[str, str],
    marks: Collection[str] = (),
    *,
    is_base: bool = False,
) -> None:
    """Raise `InvalidValue` for a method of `cls` that `kind`, such as "a Server", cannot call.

    `hooks` has the parameters that each hook is called with, and `marks` are those of the
    decorators that mean something here. A class that `is_base` may have any method for its
    subclasses to call, so there only a near miss of a hook is refused.
    """
    for name, method in _methods(cls).items():
        place = f"{cls.__name__}.{name}"
        used = [each for each in _DECORATORS if hasattr(method, each)]
        if name in vars(cls) and (stray := [each for each in used if each not in marks]):
            problem = f"{kind} has no {_DECORATORS[stray[0]]}"
            raise InvalidValue(f"{place} would never be called: {problem}")
        if name in hooks:
            parameters = hooks[name].split(", ")
            is_open = parameters[-1] == "*args"
            if not takes(method, len(parameters) + 1 - is_open, or_more=is_open):
                call = f"{name}(self, {hooks[name]})"
                raise InvalidValue(f"{place} must take {hooks[name]}: it is called as {call}")
        elif not used and (name.startswith("hand") or _takes_context(method)):
            meant = name if name in _ALL_HOOKS and not is_base else _misspelled(cls, name, hooks)
            if meant is not None and not is_mentioned(cls, name):
                hint = f"did you mean {meant}?" if meant in hooks else f"it has {', '.join(hooks)}."
                raise InvalidValue(
                    f"{place} would never be called, as {kind} has no such hook; {hint} If the "
                    "method is a helper, give it another name"
                )


def takes(function: FunctionType, count: int, *, or_more: bool = False) -> bool:
    """Whether it can be called with that many arguments."""
    signature = signature_of(function, follow_wrapped=False)
    try:
        (signature.bind_partial if or_more else signature.bind)(*range(count))
    except TypeError:
        return False
    return True


def is_mentioned(cls: type, name: str) -> bool:
    """Whether the code that is now defining the class, or that of a base class, may call `name`."""
    frame = sys._getframe()
    while frame.f_back is not None and str(frame.f_globals.get("__name__")).startswith(_NOT_USERS):
        frame = frame.f_back
    if any(
        each.argval == "getattr" and "self" in str(following.argval)
        for each, following in itertools.pairwise(instructions_of(cls))
    ):
        return True
    # `ctx.run` is no mention of a method named run.
    return any(
        each.opname.startswith("LOAD")
        and each.argval == name
        and before.argval not in _CONTEXT_NAMES
        for before, each in itertools.pairwise(
            itertools.chain(instructions_of(cls), _instructions(frame.f_code))
        )
    )


def instructions_of(cls: type) -> Iterator[dis.Instruction]:
    """Yield those of the methods that users have given the class and its bases."""
    for method in _methods(cls).values():
        if hasattr(function := inspect.unwrap(method), "__code__"):
            yield from _instructions(function.__code__)


def is_misspelling(word: str, of: str) -> bool:
    """Whether the two differ by no more than case, underscores and one slip of the fingers."""
    one, other = (each.lower().replace("_", "") for each in (word, of))
    blocks = difflib.SequenceMatcher(None, one, other).get_matching_blocks()
    return max(len(one), len(other)) - sum(each.size for each in blocks) <= 1


def _methods(cls: type) -> dict[str, FunctionType]:
    members = {name: each for base in reversed(cls.__mro__) for name, each in vars(base).items()}
    return {
        name: each
        for name, each in members.items()
        if isinstance(each, FunctionType) and not _is_ours(each)
    }


def _misspelled(cls: type, name: str, hooks: Collection[str]) -> str | None:
    """Return the hook that the class lacks, and that `name` is nearly the name of."""
    lacking = (each for each in hooks if not hasattr(cls, each) or _is_ours(getattr(cls, each)))
    found = (each for each in lacking if is_misspelling(name, each))
    return None if name.startswith("_") else next(found, None)


def _is_ours(function: object) -> bool:
    return str(getattr(function, "__module__", "")).startswith("aion_actors.")


def _takes_context(method: FunctionType) -> bool:
    return any(name in _CONTEXT_NAMES for name in list(signature_of(method).parameters)[1:2])


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
