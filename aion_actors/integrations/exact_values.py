"""Values that keep their classes in history, though no annotation says what those are.

A model's events, a tool's result and a graph's state hold instances at any depth. `pack` turns each
into a tuple that starts with its class's name. `unpack` looks only among the loaded classes.
"""

from __future__ import annotations

import enum
import sys
from collections import deque
from typing import Any

from aion_actors.model.codec import encode
from aion_actors.model.errors import CannotRun
from aion_actors.model.other_types import registration_of
from aion_actors.model.record_classes import Layout, Model, family, layout_of
from aion_actors.model.shapes import reader
from aion_actors.model.value_format import LEAVES

_COLLECTIONS = (tuple, set, frozenset, deque)


def pack(value: Any) -> Any:
    """Return what a step can return in the place of `value`."""
    cls: Any = type(value)
    if cls in LEAVES:
        return value
    if cls is list:
        return [pack(item) for item in value]
    if isinstance(value, dict):
        if all(type(key) in LEAVES for key in value):
            return {key: pack(item) for key, item in value.items()}
        return "builtins:dict", [pack(list(pair)) for pair in value.items()]
    name = f"{cls.__module__}:{cls.__qualname__}"
    if cls in _COLLECTIONS:
        return name, pack(list(value))
    if isinstance(value, enum.Enum):
        return name, pack(value.value)
    if registration_of(cls) is None:
        if layout := layout_of(cls):
            return name, *_take_apart(value, layout)
        slots = getattr(cls, "__slots__", ())
        if slots and not hasattr(value, "__dict__") and not any(each[0] == "_" for each in slots):
            return name, {each: pack(getattr(value, each)) for each in slots}, None
    return name, value


def unpack(data: Any) -> Any:
    """The inverse of `pack`."""
    if type(data) is list:
        return [unpack(item) for item in data]
    if type(data) is dict:
        return {key: unpack(item) for key, item in data.items()}
    if type(data) is not tuple:
        return data
    cls = _class_named(data[0])
    if cls is dict or cls in _COLLECTIONS or issubclass(cls, enum.Enum):
        return cls(unpack(data[1]))
    if len(data) == 2:
        return reader(cls)(encode(data[1]))
    values, layout = unpack(data[1]), layout_of(cls)
    value = layout.restore(values, data[2]) if layout else object.__new__(cls)
    for key, item in (unpack(data[3]) if data[3:] else {} if layout else values).items():
        object.__setattr__(value, key, item)
    return value


def _take_apart(value: Any, layout: Layout) -> tuple[Any, ...]:
    """Return its fields, the names of those that are unset, and any other attributes."""
    record = layout.take_apart(value)
    if not isinstance(layout, Model):
        return pack(record.data), None
    # Most fields of a provider's response were never set.
    unset = [name for name in record.unset or () if not layout.is_default(name, record.data[name])]
    fields = {
        name: item
        for name, item in record.data.items()
        if name in unset or name not in (record.unset or ())
    }
    others = {
        name: item
        for name, item in vars(value).items()
        if name not in layout.fields and not hasattr(layout.cls, name)
    }
    return pack(fields), unset, pack(others)


def _class_named(name: str) -> Any:
    module, _, qualname = name.partition(":")
    found = getattr(sys.modules.get(module), "__dict__", {}).get(qualname)
    if isinstance(found, type):
        return found
    # It is nested or has moved, or its module was the program's main one.
    alike = [cls for cls in family(object) if cls.__qualname__ == qualname]
    alike = [cls for cls in alike if cls.__module__ == module] or alike
    if len({cls.__module__ for cls in alike}) != 1:
        raise CannotRun(
            f"its history holds an instance of {module}.{qualname}, and no such class is loaded. "
            "Import it where the workflow is defined, and restart the engine"
        )
    return alike[-1]
