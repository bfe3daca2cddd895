"""Values as the JSON that people and scripts expect, which unlike an export's is not exact.

A record is an object, a tuple or a set an array, and a time, UUID, Decimal or path a string; an
annotation turns those back. An int keeps its digits. What has no such form keeps its export's tag,
and any tag may be given as input.
"""

from __future__ import annotations

import dataclasses
import json
import math
from datetime import date, datetime, time
from decimal import Decimal
from pathlib import PurePath
from typing import Any
from uuid import UUID

from aion_actors.model import value_format, value_json
from aion_actors.model.codec import TOO_DEEP_TO_READ
from aion_actors.model.errors import InvalidValue
from aion_actors.model.limits import Limits
from aion_actors.model.value_format import MASK, Named, Secret
from aion_actors.model.value_tree import load, named_within
from aion_actors.model.value_writer import write
from aion_actors.operations.forms import Json

# What has come out of a store is not refused on its way to a screen.
_NO_LIMITS = Limits(2**62, 200)
# Python refuses to print an int of more than 4,300 digits.
_MAX_DECIMAL_BITS = 14_000


def stored_to_json(data: bytes, max_bytes: int | None = None) -> Json:
    """A stored value. One over `max_bytes` is ``{"$omitted": its size}``."""
    if max_bytes is not None and len(data) > max_bytes:
        return {"$omitted": len(data)}
    return _simple(load(data))


def to_json(value: object) -> Json:
    """A value that can be stored."""
    return stored_to_json(write(value, _NO_LIMITS, "value"))


def from_json(form: Json, what: str = "value") -> Any:
    """What to give a verb for parsed JSON. Raises `InvalidValue` for a bad tag."""
    value = value_json.read_form(form, what)
    _distrust(value)
    return value


def _distrust(value: Any) -> None:
    """Have each record that a tag spells validated like a dict. Its name only picks the class."""
    for record in (pending := list(named_within(value))):
        pending += named_within(record.data)
        if record.code == value_format.NAMED_TUPLE:
            record.data = Named(record.code, "", record.data)  # So that it stays a tuple.
        if record.code != value_format.ENUM:
            record.code, record.unset = value_format.INSTANCE, None


def dumps(form: object, *, indent: int | None = None) -> str:
    """JSON, in which nothing is taken for a terminal's control. `form` may hold our dataclasses."""
    separators = (",", ":") if indent is None else None
    try:
        text = json.dumps(
            form, ensure_ascii=False, indent=indent, separators=separators, default=_own
        )
    except RecursionError:
        raise InvalidValue(f"the value {TOO_DEEP_TO_READ}") from None
    if text.isprintable():
        return text
    # json has escaped the line breaks inside strings, so any that is left is its own.
    return "\n".join(map(_escaped, text.split("\n")))


def _escaped(line: str) -> str:
    if line.isprintable():
        return line
    return "".join(each if each.isprintable() else json.dumps(each)[1:-1] for each in line)


def _own(value: object) -> object:
    if isinstance(value, datetime):
        return value.isoformat(timespec="microseconds").replace("+00:00", "Z")
    if dataclasses.is_dataclass(value):
        return vars(value)
    raise TypeError(f"{type(value).__name__} has no JSON form")


def _simple(node: Any) -> Json:
    kind = type(node)
    if node is None or kind is str or kind is bool:
        return node
    if kind is int and node.bit_length() <= _MAX_DECIMAL_BITS:
        return node
    if kind is float and math.isfinite(node):
        return node
    if kind is list or kind is tuple:
        return list(map(_simple, node))
    if kind is set or kind is frozenset:
        return sorted(map(_simple, node), key=lambda each: (type(each).__name__, _order(each)))
    if kind is dict:
        return _simple_dict(node)
    if kind is Named:
        return _simple_failure(node) if node.code == value_format.FAILURE else _simple(node.data)
    if kind is Secret:
        return MASK
    if isinstance(node, date | time):
        return node.isoformat()
    if isinstance(node, Decimal | UUID | PurePath):
        return str(node)
    return value_json.tree_to_json(node)


def _order(item: Json) -> Any:
    return item if type(item) in (int, float, str) else repr(item)


def _simple_dict(node: dict[Any, Any]) -> Json:
    keys = list(map(_simple, node))
    names = [str(key) for key in keys if type(key) is int or (type(key) is str and key[:1] != "$")]
    values = map(_simple, node.values())
    if len(set(names)) == len(keys):
        return dict(zip(names, values, strict=True))
    return {"$dict": [list(pair) for pair in zip(keys, values, strict=True)]}


def _simple_failure(node: Named) -> Json:
    parts = node.data
    attributes = _simple(parts.get("attributes", {}))
    failure = {"type": node.name, "message": parts.get("message", ""), "attributes": attributes}
    return failure | {"traceback": parts["traceback"]} if "traceback" in parts else failure
