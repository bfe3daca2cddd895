"""Reading bytes into a tree, and a tree into plain data.

A tree is the stored value with a `Named` in the place of each instance of a user's class.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from typing import Any

from msgpack import unpackb

from aion_actors.model import value_format as codes
from aion_actors.model.errors import InvalidValue
from aion_actors.model.misfits import Misfit, brief
from aion_actors.model.other_types import registration_named
from aion_actors.model.value_format import LEAVES, Named, Secret, read_leaf

# These bytes can also occur inside a string or a number, which only costs the slower route.
_find_tag = re.compile(b"\xc7\x00[%c-%c]" % (codes.TAGS[0], codes.TAGS[-1])).search
may_hold_named = re.compile(b"\xc7\x00[%c-%c]" % (codes.RECORD, codes.INSTANCE)).search

_COLLECTIONS: dict[int, type] = {codes.TUPLE: tuple, codes.SET: set, codes.FROZENSET: frozenset}

# msgpack reads its own timestamp type without asking the hook. This makes it a datetime.
_AS_DATETIME = 3
# The first bytes of nil, booleans, numbers and bytes, which are read twice as fast with no options.
_PLAIN_SCALARS = frozenset(
    (*range(0x80), 0xC0, *range(0xC2, 0xC7), *range(0xCA, 0xD4), *range(0xE0, 0x100))
)


class FrozenDict(dict[Any, Any]):
    """The fields of a record that is a set member or a dict key, and so has to be hashable."""

    __slots__ = ()

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset((key, _freeze(item)) for key, item in self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("a set member or dict key cannot be changed; copy it with dict()")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse


class _Tag(int):
    __slots__ = ()


_TAGS = {code: _Tag(code) for code in codes.TAGS}


def load(data: bytes) -> Any:
    """Return the tree that `data` holds."""
    try:
        if data[0] in _PLAIN_SCALARS:
            return unpackb(data)
        if _find_tag(data):
            return _load_tagged(data)
        return unpackb(
            data,
            ext_hook=read_leaf,
            strict_map_key=False,
            unicode_errors="surrogatepass",
            timestamp=_AS_DATETIME,
        )
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        raise InvalidValue(f"the bytes are not a readable value ({reason})") from error


def _load_tagged(data: bytes) -> Any:
    unused_tags = 0

    def extension(code: int, payload: bytes) -> Any:
        nonlocal unused_tags
        if payload or code not in _TAGS:
            return read_leaf(code, payload)
        unused_tags += 1
        return _TAGS[code]

    def array(items: list[Any]) -> Any:
        nonlocal unused_tags
        if not items or type(items[0]) is not _Tag:
            return items
        unused_tags -= 1
        collection = _COLLECTIONS.get(items[0])
        if collection is not None:
            return collection(items[1:])
        if items[0] == codes.PAIRS:
            return dict(zip(items[1::2], items[2::2], strict=True))
        if type(items[1]) is not str:
            raise ValueError("a record has no name")
        node = Named(*items)
        if (node.code not in codes.BY_VALUE and type(node.data) is not dict) or (
            node.unset is not None and type(node.unset) is not list
        ):
            raise ValueError("a record is malformed")
        return node

    tree = unpackb(
        data,
        ext_hook=extension,
        list_hook=array,
        strict_map_key=False,
        unicode_errors="surrogatepass",
        timestamp=_AS_DATETIME,
    )
    if unused_tags:
        raise ValueError("a tag is not at the start of an array")
    return tree


def bare(node: Any) -> Any:
    """Return `node` without its class. What it contains is still a tree."""
    while type(node) is Named:
        node = tuple(node.data.values()) if node.code == codes.NAMED_TUPLE else node.data
    return node


def plain(node: Any) -> Any:
    """Return a tree as plain data, in which a registered type needs no annotation."""
    kind = type(node)
    if kind is Named:
        if node.code == codes.INSTANCE and (registered := registration_named(node.name)):
            return registered.read(plain(node.data))
        node = bare(node)
        kind = type(node)
    if kind is dict:
        if not LEAVES.issuperset(map(type, node)):
            keys = distinct(node, list(map(plain, node)))
            return dict(zip(keys, map(plain, node.values()), strict=True))
        if not LEAVES.issuperset(map(type, node.values())):
            return dict(zip(node, map(plain, node.values()), strict=True))
    elif kind is list or kind is tuple:
        if not LEAVES.issuperset(map(type, node)):
            return kind(map(plain, node))
    elif (kind is set or kind is frozenset) and not LEAVES.issuperset(map(type, node)):
        return kind(distinct(node, list(map(plain, node))))
    return node


def distinct(nodes: Collection[Any], values: list[Any]) -> list[Any]:
    """Make `values`, which were read from `nodes`, fit to be set members or dict keys."""
    try:
        values = list(map(_freeze, values))
        if len(set(values)) < len(values):
            # Members of two enums can share a value, and only their classes tell them apart.
            values = [
                (node.name, value) if type(node) is Named and _is_plain(value) else value
                for node, value in zip(nodes, values, strict=True)
            ]
            if len(set(values)) < len(values):
                raise Misfit(
                    "has members or keys that become equal when read, so one would be lost"
                )
    except TypeError as error:
        raise Misfit(f"has a member or key that cannot be hashed ({error})") from error
    return values


def _is_plain(value: Any) -> bool:
    return type(value) in LEAVES or type(value) in (FrozenDict, tuple, frozenset)


def _freeze(value: Any) -> Any:
    kind = type(value)
    if kind is dict:
        return FrozenDict(value)
    if kind is list or kind is tuple:
        return tuple(map(_freeze, value))
    return frozenset(value) if kind is set else value


def named_within(node: Any) -> Iterator[Named]:
    """Yield the outermost instances of users' classes in a tree."""
    pending = [node]
    while pending:
        node = pending.pop()
        kind = type(node)
        if kind is Named:
            if node.name:
                yield node
            else:
                pending.append(node.data)
        elif kind is dict:
            pending += node
            pending += node.values()
        elif kind in (list, tuple, set, frozenset):
            pending += node


def holds_secret(node: Any) -> bool:
    """Whether there is a secret anywhere in a tree."""
    node = bare(node)
    if type(node) in LEAVES:
        return type(node) is Secret
    return any(map(holds_secret, node.items() if type(node) is dict else node))


def describe(node: Any) -> str:
    """Say what a node is, for an error message."""
    if node is None:
        return "None"
    if type(node) is Named:
        return f"an instance of {node.name or 'dict'}"
    return f"the {type(node).__name__} {brief(node)}"
