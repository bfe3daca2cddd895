"""Values to bytes and back. Nothing is pickled, and nothing is imported by a stored name."""

from __future__ import annotations

from typing import Any

from aion_actors.model.errors import InvalidValue
from aion_actors.model.limits import DEFAULT_LIMITS, Limits
from aion_actors.model.misfits import Misfit, brief
from aion_actors.model.value_equality import same
from aion_actors.model.value_format import LEAVES, MAX_NATIVE_INT, MIN_NATIVE_INT
from aion_actors.model.value_tree import load, may_hold_named, plain
from aion_actors.model.value_writer import is_small, pack_native, write

TOO_DEEP_TO_READ = "is nested deeper than Python's stack allows"


def encode(value: object, limits: Limits = DEFAULT_LIMITS) -> bytes:
    """Return the stored form of `value`, or raise `InvalidValue` with the path to what is wrong."""
    is_native = value is None or (type(value) is int and MIN_NATIVE_INT <= value <= MAX_NATIVE_INT)
    if is_native or (is_small(value) and limits.max_value_depth > 0):
        data = pack_native(value)
        if len(data) <= limits.max_value_bytes:
            return data
    return write(value, limits, "value")


def decode(data: bytes) -> Any:
    """Return plain data: records as dicts, named tuples as tuples and enums as their values."""
    tree = load(data)
    if type(tree) in LEAVES or not may_hold_named(data):
        return tree
    try:
        return plain(tree)
    except Misfit as misfit:
        raise misfit.refusal("value") from None
    except RecursionError:
        raise InvalidValue(f"value {TOO_DEEP_TO_READ}") from None


def masked(data: bytes) -> str:
    """Return a short text for a stored value, in which no secret shows as it does in the bytes."""
    try:
        return f"<{brief(load(data))}>"
    except InvalidValue:
        return f"<{len(data)} bytes>"


def same_value(a: bytes, b: bytes) -> bool:
    """Whether two stored values are equal, whatever the order of their dicts and sets.

    NaN equals NaN, while 1, 1.0 and True all differ, as do instances of different classes.
    """
    try:
        return a == b or same(load(a), load(b))
    except RecursionError:
        raise InvalidValue(f"value {TOO_DEEP_TO_READ}") from None
