"""Whether two trees hold the same value."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from datetime import datetime
from decimal import Decimal
from typing import Any

from aion_actors.model.value_format import Named
from aion_actors.model.value_tree import bare


def same(a: Any, b: Any) -> bool:
    """Compare by type and value, whatever the order of dicts and sets, with NaN equal to NaN.

    A record equals the plain data that stands for it, but not a record of another class:
    ``Approve()`` and ``Reject()`` have the same fields.
    """
    if type(a) is Named and type(b) is Named and a.name and b.name and a.name != b.name:
        return False
    a, b = bare(a), bare(b)
    kind = type(a)
    if kind is not type(b):
        return False
    if kind is list or kind is tuple:
        return len(a) == len(b) and all(map(same, a, b))
    if kind is dict:
        return len(a) == len(b) and _same_entries(a.items(), b.items())
    if kind is set or kind is frozenset:
        return len(a) == len(b) and same(dict.fromkeys(a), dict.fromkeys(b))
    return _leaf_key(a) == _leaf_key(b)


def _same_entries(a: Iterable[tuple[Any, Any]], b: Iterable[tuple[Any, Any]]) -> bool:
    unmatched: dict[Hashable, list[tuple[Any, Any]]] = {}
    for entry in b:
        unmatched.setdefault(_bucket(entry[0]), []).append(entry)
    for key, item in a:
        candidates = unmatched.get(_bucket(key), [])
        for index, (other_key, other_item) in enumerate(candidates):
            if same(key, other_key) and same(item, other_item):
                del candidates[index]
                break
        else:
            return False
    return True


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
