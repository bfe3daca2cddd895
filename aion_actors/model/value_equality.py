"""Whether two trees hold the same value, and where they differ if not."""

from __future__ import annotations

import enum
import itertools
import reprlib
from collections.abc import Callable, Hashable
from datetime import datetime
from decimal import Decimal
from typing import Any, NamedTuple

from aion_actors.model.value_format import NAMED_TUPLE, RECORD, Named
from aion_actors.model.value_tree import bare

_RECORDS = (RECORD, NAMED_TUPLE)
_SHORT_BYTES = 16
_SHORT_TEXT = 70


class _Mark(enum.Enum):
    ABSENT = "nothing"
    ANYTHING = "a default"
    MEMBER = "a member"

    def __repr__(self) -> str:
        return self.value


ABSENT, ANYTHING, _MEMBER = _Mark
"""`ABSENT` stands for an item, a field or a member that only the other value has.

`ANYTHING` matches whatever the other value has in its place.
"""


class Mismatch(NamedTuple):
    """The parts of two values that differ, and the way to them, such as ``.lines[2]``."""

    a: Any
    b: Any
    path: str = ""

    def within(self, step: str) -> Mismatch:
        return self._replace(path=step + self.path)


def same(a: Any, b: Any) -> bool:
    """Whether `mismatch` finds none."""
    return mismatch(a, b) is None


def mismatch(a: Any, b: Any) -> Mismatch | None:
    """Compare by type and value, whatever the order of dicts and sets, with NaN equal to NaN.

    A record equals the plain data that stands for it, but not a record of another class:
    ``Approve()`` and ``Reject()`` have the same fields.
    """
    if type(a) is Named and type(b) is Named and a.name and b.name:
        if a.name != b.name:
            return Mismatch(a, b)
        if a.code == b.code and a.code in _RECORDS:
            return _in_entries(a.data, b.data, ".{}".format)
    one, other = bare(a), bare(b)
    kind = type(one)
    if kind is not type(other):
        return None if a is ANYTHING or b is ANYTHING else Mismatch(a, b)
    if kind is list or kind is tuple:
        for index, pair in enumerate(itertools.zip_longest(one, other, fillvalue=ABSENT)):
            if found := mismatch(*pair):
                return found.within(f"[{index}]")
        return None
    if kind is dict:
        return _in_entries(one, other, lambda key: f"[{show(key)}]")
    if kind is set or kind is frozenset:
        return _in_entries(
            dict.fromkeys(one, _MEMBER), dict.fromkeys(other, _MEMBER), lambda m: f"{{{show(m)}}}"
        )
    return None if _leaf_key(one) == _leaf_key(other) else _in_leaves(a, b)


def _in_leaves(a: Any, b: Any) -> Mismatch:
    """Two long texts would look alike once shortened, so these are cut to where they part."""
    if type(a) is str and type(b) is str and max(len(a), len(b)) > _SHORT_TEXT:
        start = next(n for n, (x, y) in enumerate(itertools.zip_longest(a, b)) if x != y)
        end = start + _SHORT_TEXT
        return Mismatch(a[start:end], b[start:end], f"[{start}:{end}]")
    return Mismatch(a, b)


def _in_entries(
    a: dict[Any, Any], b: dict[Any, Any], step: Callable[[Any], str]
) -> Mismatch | None:
    unmatched: dict[Hashable, list[tuple[Any, Any]]] = {}
    for entry in b.items():
        unmatched.setdefault(_bucket(entry[0]), []).append(entry)
    for key, item in a.items():
        candidates = unmatched.get(_bucket(key), [])
        found: Mismatch | None = Mismatch(item, ABSENT)
        for index, (other_key, other_item) in enumerate(candidates):
            if same(key, other_key) and (found := mismatch(item, other_item)) is None:
                del candidates[index]
                break
        if found is not None:
            return found.within(step(key))
    for key, item in itertools.chain.from_iterable(unmatched.values()):
        return Mismatch(ABSENT, item, step(key))
    return None


class _Repr(reprlib.Repr):
    def repr_Named(self, node: Named, level: int) -> str:
        if node.code not in _RECORDS:
            return f"{node.name}({self.repr1(node.data, level)})"
        fields = itertools.islice(node.data.items(), self.maxdict if level > 0 else 0)
        shown = [f"{name}={self.repr1(item, level - 1)}" for name, item in fields]
        return f"{node.name}({', '.join(shown + ['...'] * (len(shown) < len(node.data)))})"

    def repr_bytes(self, data: bytes, level: int) -> str:
        # Long ones may be a stored value with a secret in it, as an entity's snapshot is.
        return repr(data) if len(data) <= _SHORT_BYTES else f"<{len(data):,} bytes>"

    def repr_int(self, number: int, level: int) -> str:
        bits = number.bit_length()  # Python refuses to print a huge one.
        return super().repr_int(number, level) if bits < 1024 else f"<an int of {bits:,} bits>"


def show(node: Any) -> str:
    """Return a short text for a tree."""
    short = _Repr()
    short.maxlevel, short.maxstring, short.maxother = 2, 80, 120
    return short.repr(node)


def _bucket(node: Any) -> Hashable:
    """Return something hashable that is equal for nodes that are the same."""
    node = bare(node)
    kind = type(node)
    if kind is list or kind is tuple:
        return tuple(map(_bucket, node))
    if kind is dict:
        return frozenset(map(_bucket, node.items()))
    if kind is set or kind is frozenset:
        return frozenset(map(_bucket, node))
    return _leaf_key(node)


def _leaf_key(leaf: Any) -> object:
    kind = type(leaf)
    if (kind is float and leaf != leaf) or (kind is Decimal and leaf.is_nan()):
        return "NaN"
    if kind is datetime and leaf.tzinfo is not None:
        # Within one zone, == takes the two instants of a repeated hour for one.
        return leaf.replace(tzinfo=None) - datetime.min - leaf.utcoffset()
    return leaf
