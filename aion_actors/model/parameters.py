"""Which parameter of a function takes each argument of a call.

For a plain function Python has the answer. A wrapper that takes ``*args`` may add arguments or
keep some for itself, and nothing that it shows says which, so there can be several answers.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from inspect import Parameter
from itertools import zip_longest
from typing import Any, NamedTuple

from aion_actors.model.hints import signature_of

_STARRED = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_ANYTHING = inspect.Signature(
    [Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)]
)


class Binding(NamedTuple):
    """One way in which a call can reach the function."""

    takers: list[Parameter | None]
    """The parameter for each argument, or None for one that a wrapper keeps."""
    injected: list[Parameter]
    """The parameters that a wrapper has to fill."""

    @property
    def changes(self) -> int:
        return self.takers.count(None) + len(self.injected)


class Parameters:
    """The parameters of `fn`, of which callers do not pass the first `skip`."""

    def __init__(self, fn: Callable[..., Any], skip: int) -> None:
        self._skip = skip
        self._signature = _signature(fn)
        self.returns = self._signature.return_annotation
        # The signature of a wrapper that does not say what it passes on.
        self._wrapper: inspect.Signature | None = None
        if hasattr(fn, "__wrapped__") and not hasattr(fn, "__signature__"):
            self._allow_for(_signature(fn, follow_wrapped=False))
        every = list(self._signature.parameters.values())
        leading = [each for each in every if each.kind < Parameter.VAR_POSITIONAL][:skip]
        self.all = every[len(leading) :]
        self.named = {each.name: each for each in self.all if each.kind not in _STARRED}
        self.positional = [each for each in self.all if each.kind < Parameter.VAR_POSITIONAL]
        self._starred = {each.kind: each for each in every if each.kind in _STARRED}

    def bindings(self, count: int, keywords: Sequence[str]) -> list[Binding]:
        """Return the ways to take `count` positional arguments and these keywords.

        Raises `TypeError` if there is none.
        """
        signature = self._signature if self._wrapper is None else self._wrapper
        signature.bind(*range(self._skip + count), **dict.fromkeys(keywords))
        shifts = [*range(len(self.positional) + 1), *range(-1, -count - 1, -1)]
        found = list(self._shifted([0] if self._wrapper is None else shifts, count, keywords))
        if not found:
            raise TypeError("it gives a parameter two values")
        return found

    def declares(self, count: int, keywords: Collection[str]) -> bool:
        """Whether the wrapper has parameters of its own for that many arguments and keywords."""
        return count <= self._wrappers_own() and all(
            self._wrapper is not None and key in self._wrapper.parameters for key in keywords
        )

    def rearrange(
        self, args: list[Any], kwargs: dict[str, Any], names: list[str]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Return a call that gives each argument to the parameter whose name it was stored under.

        Raises `TypeError` if one of those parameters is gone.
        """
        given, extra = dict(kwargs), args[len(names) :]
        for name, value in zip(names, args, strict=False):
            if name not in self.named:
                raise TypeError(f"it has an argument for {name!r}, and no parameter has that name")
            if name in given:
                raise TypeError(f"it gives {name!r} two values")
            given[name] = value
        ordered = []
        for parameter in self.positional:
            if parameter.name not in given:
                if extra:
                    raise TypeError(f"it has no argument for {parameter.name!r}")
                break
            ordered.append(given.pop(parameter.name))
        return ordered + extra, given

    def _allow_for(self, wrapper: inspect.Signature) -> None:
        own, inner = wrapper.parameters, self._signature.parameters
        is_open = any(each.kind in _STARRED for each in own.values())
        if is_open or not (own.keys() <= inner.keys() or own.keys() >= inner.keys()):
            self._wrapper = wrapper
            return
        # It lists what it takes, under the function's own names.
        self._signature = wrapper.replace(
            parameters=[
                each.replace(annotation=inner[name].annotation) if name in inner else each
                for name, each in own.items()
            ]
        )

    def _shifted(self, shifts: list[int], count: int, keywords: Sequence[str]) -> Iterator[Binding]:
        """A wrapper that puts `shift` arguments in front moves the caller's along by that many."""
        by_keyword = list(map(self._for_keyword, keywords))
        # Any more, and a wrapper would be an excuse for every argument of the wrong type.
        may_keep = max(self._wrappers_own(), sum(self._at(n) is None for n in range(count)))
        for shift in shifts:
            by_place = [self._at(index + shift) for index in range(count)]
            takers = by_place + by_keyword
            filled = [each.name for each in takers if each and each.kind not in _STARRED]
            passed_over = {each.name for each in self.positional[: max(shift, 0)]}
            if (
                by_place.count(None) <= may_keep
                and len(set(filled)) == len(filled)
                and passed_over.isdisjoint(filled)
            ):
                injected = [
                    each
                    for name, each in self.named.items()
                    if name in passed_over or (each.default is each.empty and name not in filled)
                ]
                yield Binding(takers, injected)

    def _at(self, index: int) -> Parameter | None:
        if index >= len(self.positional):
            return self._starred.get(Parameter.VAR_POSITIONAL)
        return self.positional[index] if index >= 0 else None

    def _for_keyword(self, key: str) -> Parameter | None:
        found = self.named.get(key)
        if found is None or found.kind is Parameter.POSITIONAL_ONLY:
            return self._starred.get(Parameter.VAR_KEYWORD)
        return found

    def _wrappers_own(self) -> int:
        own = () if self._wrapper is None else self._wrapper.parameters.values()
        return max(sum(each.kind < Parameter.VAR_POSITIONAL for each in own) - self._skip, 0)


def has_moved(stored: list[str], now: list[str], parameters: Collection[str]) -> bool:
    """Whether a name stored for a positional argument is now that of another of the `parameters`.

    If none is, the arguments go by position, and a new name in an old one's place is a renaming.
    """
    return any(old != new and old in parameters for old, new in zip_longest(stored, now))


def _signature(fn: Callable[..., Any], follow_wrapped: bool = True) -> inspect.Signature:
    try:
        return signature_of(fn, follow_wrapped=follow_wrapped)
    except ValueError:  # Some functions that are written in C have none.
        return _ANYTHING
