"""Types with no stored form of their own: registered ones, and those that equal a built-in one."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar
from uuid import UUID

from aion_actors.model.errors import InvalidValue
from aion_actors.model.misfits import Misfit, brief
from aion_actors.model.value_format import LEAVES, short_name

T = TypeVar("T")

_CONTAINERS = (list, tuple, set, frozenset, dict)
FACTORIES = {cls.__name__: cls for cls in (*_CONTAINERS, int, float, str, bool, Decimal)}
"""The factories that a `defaultdict` is stored with."""
_STAND_INS: dict[type, type] = {bytearray: bytes, deque: list, MappingProxyType: dict}


class Registration(NamedTuple):
    """What `register_type` was given."""

    cls: type
    dump: Callable[[Any], object]
    load: Callable[[Any], object]

    def read(self, data: Any) -> Any:
        """Return the instance that plain data stands for, or raise `Misfit`."""
        try:
            return self.load(data)
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
            raise Misfit(f"was refused by the load of {self.cls.__name__} ({reason})") from error


_registered: dict[type, Registration] = {}
# By short name, and then by module and qualified name, so that a reloaded class replaces itself.
_by_name: dict[str, dict[tuple[str, str], Registration]] = {}


def register_type(cls: type[T], dump: Callable[[T], object], load: Callable[[Any], T]) -> None:
    """Let instances of a class, and of its subclasses, be stored anywhere in a value.

    Call it at the top level of a module that the workflows and activities import. Where the type is
    not registered, as in the command line, you see what ``dump`` returned.

    Args:
        cls: The class.
        dump: Turns an instance into a value that can be stored.
        load: Turns that value back, with the same result at each replay. It also gets what callers
            send as JSON, so it should raise for what makes no sense.

    Raises:
        InvalidValue: If the class can be stored already.
    """
    if not isinstance(cls, type):
        raise InvalidValue(f"register_type takes a class, not {brief(cls)}")
    if any(issubclass(own, cls) for own in (*LEAVES, *_CONTAINERS)):
        raise InvalidValue(f"{cls.__name__} is stored already, and cannot be registered")
    if not callable(dump) or not callable(load):
        raise InvalidValue(f"the dump and load of {cls.__name__} must be functions")
    registration = _registered[cls] = Registration(cls, dump, load)
    _by_name.setdefault(short_name(cls), {})[cls.__module__, cls.__qualname__] = registration


def registration_of(cls: type) -> Registration | None:
    """Return the registration of `cls`, or of its nearest base that has one."""
    if not _registered:
        return None
    for base in cls.__mro__:
        if base in _registered:
            return _registered[base]
    return None


def registration_named(name: str) -> Registration | None:
    """Return the registration that a stored name stands for, unless several classes have it."""
    found = list(_by_name.get(name, {}).values())
    return found[0] if len(found) == 1 else None


def as_builtin(value: Any) -> Any:
    """Return `value` as the storable type that holds it without loss, or else unchanged."""
    kind = type(value)
    if kind in LEAVES:
        return value
    if _is_numpy_scalar(kind):
        item = value.item()
        # A time with nanoseconds gives a bare int, and "not a time" gives None.
        is_lost = value.dtype.kind in "mM" and not isinstance(item, date | timedelta)
        return value if is_lost or value.dtype.kind == "V" else item
    if kind in _STAND_INS and getattr(value, "maxlen", None) is None:
        return _STAND_INS[kind](value)
    base = next((base for base in kind.__mro__[1:] if base in LEAVES or base in _CONTAINERS), None)
    if base is None or _has_attributes(value, base):
        return value
    copy = _equal_copy(base, value)
    return value if copy is None else copy


def from_builtin(cls: type, value: Any) -> Any:
    """The inverse of `as_builtin`: return the instance of `cls` that equals `value`, or None."""
    if _STAND_INS.get(cls) is type(value):
        return cls(value)
    if issubclass(cls, type(value)) or (_is_numpy_scalar(cls) and type(value) in LEAVES):
        return _equal_copy(cls, value)
    return None


def _is_numpy_scalar(cls: type) -> bool:
    # No scalar can exist before numpy is loaded, so it is never imported here.
    return issubclass(cls, getattr(sys.modules.get("numpy"), "generic", ()))


def _has_attributes(value: Any, base: type) -> bool:
    names = list(getattr(value, "__dict__", ()))
    for cls in set(type(value).__mro__) - set(base.__mro__):
        names += vars(cls).get("__slots__", ())
    # Libraries cache the parts of a time in private attributes, and `==` says all about a time.
    is_time = base in (date, datetime, time, timedelta)
    return any(not name.startswith("_" if is_time else "__") for name in names)


def _equal_copy(cls: Any, value: Any) -> Any:
    try:
        if isinstance(value, datetime | time):
            day = (value.year, value.month, value.day) if isinstance(value, datetime) else ()
            clock = (value.hour, value.minute, value.second, value.microsecond)
            copy = cls(*day, *clock, tzinfo=value.tzinfo, fold=value.fold)
        elif isinstance(value, date):
            copy = cls(value.year, value.month, value.day)
        elif isinstance(value, timedelta):
            copy = cls(microseconds=timedelta.__floordiv__(value, timedelta.resolution))
        elif isinstance(value, UUID):
            copy = cls(str(value))
        else:
            copy = cls(value)
        both_nan = isinstance(value, float | Decimal) and value != value and copy != copy
        # Compared as a built-in value, since numpy would round the other side to its own type.
        mine = copy.item() if _is_numpy_scalar(cls) else copy
        return copy if both_nan or value == mine else None
    except Exception:  # A subclass is free to have another constructor.
        return None
