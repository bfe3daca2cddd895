"""Noticing that a query handler has changed its workflow's state, with bounded effort.

The state is not copied. Each container and object in it is noted with the identities of its
parts, breadth first until the budget is spent, and the same parts must be there afterwards.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import operator
import sys
import types
from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import Any

from aion_actors.workflow.activity import Activity
from aion_actors.workflow.projects import globals_of, is_library, package_of

_MAX_OBJECTS = 1000
_MAX_PARTS = 50_000
_MAX_PARTS_OF_ONE = 5000

_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_SEQUENCES = (list, tuple, set, frozenset, deque, bytearray)
ASYNCIO_STATE = (asyncio.Queue, asyncio.Event)
"""These hold state that can be changed with no call to their loop, which would refuse it."""


class StateWatch:
    """The attributes of `instance` and the variables that `handler` closes over, as of now."""

    def __init__(self, instance: object, handler: Callable[..., Any]) -> None:
        self._instance, self._handler = instance, handler
        self._package = package_of(getattr(handler, "__module__", None))
        self._variables = self._read_variables()
        self._noted: list[tuple[str, object, list[object]]] = []
        waiting, seen, budget = deque(self._variables.items()), {id(instance)}, _MAX_PARTS
        while waiting and budget > 0 and len(self._noted) < _MAX_OBJECTS:
            name, value = waiting.popleft()
            if id(value) not in seen and (parts := self._parts(value)) is not None:
                seen.add(id(value))
                self._noted.append((name, value, parts))
                budget -= len(parts)
                waiting += [(name, part) for part in parts[1:] if type(part) not in _ATOMS]

    def changed(self) -> str | None:
        """The name of a variable that has changed since, if one has."""
        before, after, missing = self._variables, self._read_variables(), object()
        for name in {**before, **after}:
            if before.get(name, missing) is not after.get(name, missing):
                return name
        for name, value, was in self._noted:
            now = self._parts(value)
            if now is None or now[0] != was[0] or not all(map(operator.is_, was[1:], now[1:])):
                return name
        return None

    def _read_variables(self) -> dict[str, object]:
        attributes = {} if self._instance is None else attributes_of(self._instance)
        found = {f"self.{name}": value for name, value in attributes.items()}
        if isinstance(self._handler, types.FunctionType):
            return found | _closure(self._handler)
        return found | {"the handler's object": self._handler}

    def _parts(self, value: object) -> list[object] | None:
        """Its size, and then its first parts; None if it is not looked into."""
        if isinstance(value, _SEQUENCES):
            return [len(value), *islice(value, _MAX_PARTS_OF_ONE)]
        if isinstance(value, types.MethodType | types.BuiltinMethodType):
            return [1, value.__self__]
        if isinstance(value, functools.partial):
            return [3, value.func, value.args, value.keywords]
        if isinstance(value, types.FunctionType):
            value = _closure(value)
        elif not isinstance(value, dict):
            cls: type = type(value)
            if not (holds_state(cls, self._package) or issubclass(cls, ASYNCIO_STATE)):
                return None
            value = attributes_of(value)
        most = _MAX_PARTS_OF_ONE // 2
        return [len(value), *islice(value, most), *islice(value.values(), most)]


@functools.lru_cache(maxsize=1024)
def holds_state(cls: type, own_package: str) -> bool:
    """A library's objects keep caches, and a service is shared with activities that change it."""
    if cls is types.SimpleNamespace:
        return True
    package = package_of(cls.__module__)
    return not (
        package in sys.stdlib_module_names
        or package == "aion_actors"
        or issubclass(cls, type)
        or is_library(globals_of(cls), (own_package,))
        or any(isinstance(each, Activity) for base in cls.__mro__ for each in vars(base).values())
    )


def attributes_of(value: object) -> dict[str, object]:
    found = dict(getattr(value, "__dict__", {}))
    cls: type = type(value)
    for slot in _slots(cls):
        with contextlib.suppress(AttributeError):  # It is not set.
            found[slot.__name__] = slot.__get__(value)
    return found


@functools.lru_cache(maxsize=1024)
def _slots(cls: type) -> list[types.MemberDescriptorType]:
    members = (each for base in cls.__mro__ for each in vars(base).values())
    return [each for each in members if isinstance(each, types.MemberDescriptorType)]


def _closure(function: types.FunctionType) -> dict[str, object]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It is not assigned yet.
            found[name] = cell.cell_contents
    return found
