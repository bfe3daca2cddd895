"""Giving each run its own copy of the class attributes and default arguments that it could change.

Data is copied, however deep. A service, such as a client or a lock, stays shared, even if it is
within data.
"""

from __future__ import annotations

import collections
import copy
import dataclasses
import datetime
import decimal
import enum
import functools
import gc
import inspect
import io
import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, MethodType, ModuleType, NoneType
from typing import Any, TypeVar

from aion_actors.model.errors import InvalidValue
from aion_actors.model.hints import signature_of
from aion_actors.workflow.activity import Activity
from aion_actors.workflow.projects import globals_of, is_library, package_of

T = TypeVar("T")

_CONSTANTS = frozenset(
    {NoneType, bool, int, float, str, bytes, decimal.Decimal, datetime.timedelta}
)
_COLLECTIONS = (list, dict, set, tuple, collections.deque, io.StringIO, io.BytesIO)
# Code, and things whose copy would not be them.
_UNIQUE = (type, ModuleType, enum.Enum, logging.Logger, logging.LoggerAdapter, type(os.environ))
# Their callable objects are code too. One of the project's own class is a plain object.
_CODE_PACKAGES = sys.stdlib_module_names | {"aion_actors"}
_RESOURCE_METHODS = ("__enter__", "__aenter__", "__del__")
_BOOKKEEPING = ("__", "_aion_", "_abc_")


def new_instance(cls: Any) -> Any:
    """An instance of a workflow's class that has its own copies before its `__init__` runs."""
    mutable = {}
    for base in cls.__mro__[-2::-1]:
        for name, value in vars(base).items():
            if type(value) in _CONSTANTS or name.startswith(_BOOKKEEPING):
                continue
            if type(value) is not FunctionType or has_mutable_default(value):
                mutable[name] = value
    if not mutable:
        return cls()
    instance = cls.__new__(cls)
    # One copier, so that two names for one list still are.
    copier = _Copier(globals_of(cls))
    for name, value in mutable.items():
        if inspect.getattr_static(cls, name) is value:  # Else a subclass has overridden it.
            is_method = type(value) is FunctionType
            own = MethodType(own_defaults(value), instance) if is_method else copier(value)
            if own is not value:
                vars(instance)[name] = own
    instance.__init__()
    return instance


def own_defaults(function: Callable[..., T]) -> Callable[..., T]:
    """The function with new copies of its mutable default arguments; or itself, if it has none."""
    if not has_mutable_default(function):
        return function
    signature = signature_of(function)
    copier = _Copier(getattr(inspect.unwrap(function), "__globals__", {}))
    copies = {
        name: own
        for name, parameter in signature.parameters.items()
        if (own := copier(parameter.default)) is not parameter.default
    }

    @functools.wraps(function)
    def with_own_defaults(*args: Any, **kwargs: Any) -> T:
        call = signature.bind_partial(*args, **kwargs)
        call.arguments = copies | call.arguments
        return function(*call.args, **call.kwargs)

    return with_own_defaults if copies else function


def has_mutable_default(function: Any) -> bool:
    if hasattr(function, "__wrapped__"):
        function = inspect.unwrap(function)
    defaults = getattr(function, "__defaults__", None) or ()
    if keywords := getattr(function, "__kwdefaults__", None):
        defaults += tuple(keywords.values())
    return bool(defaults) and not _CONSTANTS.issuperset(map(type, defaults))


class _Copier:
    """`copy.deepcopy`, told beforehand which objects to leave shared."""

    def __init__(self, module: Mapping[str, Any]) -> None:
        self._module = module
        self._memo: dict[int, Any] = {}
        self._holds_resource: dict[int, bool] = {}

    def __call__(self, value: Any) -> Any:
        is_shared = self._survey(value)
        if is_shared and isinstance(value, Iterator) and not hasattr(value, "__enter__"):
            raise InvalidValue(
                f"{value!r} is a class attribute or a default argument that cannot be copied, so "
                "each run would use up the items of the next. Make it in `__init__` or in the body"
            )
        return copy.deepcopy(value, self._memo)

    def _survey(self, value: Any) -> bool:
        """Mark what is shared within `value`, and say whether that includes a resource."""
        kind = type(value)
        if kind in _CONSTANTS:
            return False
        if id(value) in self._holds_resource:
            return self._holds_resource[id(value)]
        self._holds_resource[id(value)] = False  # For now, in case it holds itself.
        is_data = issubclass(kind, _COLLECTIONS) or _is_record(kind)
        if _has_activities(kind) or self._is_unique(value, is_data):
            is_shared, holds_resource = True, False
        elif not is_data and _is_resource(value):
            is_shared = holds_resource = True
        else:
            if issubclass(kind, dict | set | frozenset):
                # A copy of a key that is compared by identity would be another key.
                self._memo.update((id(key), key) for key in value)
            parts = (each for each in gc.get_referents(value) if id(each) not in self._memo)
            holds_resource = sum(map(self._survey, parts)) > 0
            is_shared = holds_resource and not is_data
        if is_shared:
            self._memo[id(value)] = value
        self._holds_resource[id(value)] = holds_resource
        return holds_resource

    def _is_unique(self, value: object, is_data: bool) -> bool:
        kind = type(value)
        if is_data:
            # A constant such as `FREE = Plan(0)` may be compared with `is`.
            return _is_record(kind) and self._is_global(value) and _is_frozen(value)
        if kind is object or issubclass(kind, _UNIQUE) or hasattr(kind, "__get__"):
            return True
        if callable(value) and package_of(kind.__module__) in _CODE_PACKAGES:
            return True
        if hasattr(kind, "__setitem__"):
            return False
        own_package = package_of(self._module.get("__name__"))
        return is_library(globals_of(kind), [own_package]) or self._is_global(value)

    def _is_global(self, value: object) -> bool:
        """Whether the module has made it for all of its code to use."""
        return any(each is value for each in list(self._module.values()))


def _is_frozen(record: object) -> bool:
    """Whether it is hashed by its fields, which shows that neither it nor they can change."""
    try:
        return hash(record) != object.__hash__(record)
    except TypeError:
        return False


def _is_record(cls: type) -> bool:
    marks = ("__attrs_attrs__", "__pydantic_validator__", "__struct_fields__")
    return dataclasses.is_dataclass(cls) or any(hasattr(cls, mark) for mark in marks)


def _has_activities(cls: type) -> bool:
    bases = (base for base in cls.__mro__ if base.__module__ != "builtins")
    return any(type(member) is Activity for base in bases for member in vars(base).values())


def _is_resource(value: object) -> bool:
    """Whether it is something like a lock, a file or a connection."""
    if any(hasattr(type(value), name) for name in _RESOURCE_METHODS):
        return True
    try:
        if not hasattr(type(value), "__deepcopy__"):
            copy.copy(value)
    except Exception:
        return True
    return False
