"""The stored form of a call.

A call is stored as the value ``[[positional, ...], {keyword: value}, [name, ...]]``. The names are
those of the parameters that the positional arguments were meant for, so that a function whose
parameters have since moved still gets the right values. They are left out if they are not known.

The arguments are those that validation has built. If they are not what the caller gave, a fourth
element holds a digest of that, by which the same call is known again. It is None in a call whose
sender did not have the code, and which has yet to be validated.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from hashlib import blake2b
from typing import Any

from msgpack import Packer

from aion_actors.model.codec import decode
from aion_actors.model.errors import InvalidValue
from aion_actors.model.limits import DEFAULT_LIMITS, Limits
from aion_actors.model.value_format import LEAVES, Named, Secret
from aion_actors.model.value_tree import load
from aion_actors.model.value_writer import all_small, pack_native, write

NO_LIMITS = Limits(max_value_bytes=2**32 - 1, max_value_depth=500)
"""For writing again what has been stored once."""


def pack_call(
    args: Sequence[Any], kwargs: dict[str, Any], limits: Limits = DEFAULT_LIMITS
) -> bytes:
    """Return the stored form of a call to a function that is not at hand, and so with no names."""
    if kwargs:
        check_keywords(kwargs)
    data = pack_small(args, kwargs, [], limits)
    if data is not None:
        return data
    return _join(_write_unnamed(args, kwargs, limits), kwargs, [])


def pack_unvalidated(
    args: Sequence[Any], limits: Limits, kwargs: dict[str, Any] | None = None
) -> bytes:
    """Like `pack_call`, for a call that whoever has the function must validate."""
    return _join(_write_unnamed(args, kwargs or {}, limits), kwargs or {}, [], None)


def _write_unnamed(args: Sequence[Any], kwargs: dict[str, Any], limits: Limits) -> list[bytes]:
    parts = [write(value, limits, f"argument {place}") for place, value in enumerate(args, 1)]
    return parts + [write(value, limits, f"argument {key!r}") for key, value in kwargs.items()]


def is_unvalidated(call: Any) -> bool:
    return type(call) is list and call[3:] == [None]


def digest_of(call: list[Any]) -> object:
    """Return the digest of the arguments that the sender gave, from the tree of a call."""
    if len(call) == 4 and call[3] is not None:
        return call[3]
    data = write(_in_key_order(call[:2]), NO_LIMITS, "call")
    # It is masked, since with it a short password could be guessed.
    return Secret(blake2b(data, digest_size=16).digest())


def _in_key_order(node: Any) -> Any:
    """Return a tree that is written as the same bytes whatever the order of its dicts."""
    kind = type(node)
    if kind is Named:
        return Named(node.code, node.name, _in_key_order(node.data))
    if kind is dict:
        keys = sorted(node, key=_sort_key)
        return {key: _in_key_order(node[key]) for key in keys}
    if (kind is list or kind is tuple) and not LEAVES.issuperset(map(type, node)):
        return kind(map(_in_key_order, node))
    return node


def _sort_key(key: Any) -> bytes:
    return pack_native(key) if type(key) is str else write(key, NO_LIMITS, "key")


def unpack_call(data: bytes) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the arguments of a stored call as plain data."""
    args, kwargs, _ = split_call(decode(data))
    return tuple(args), kwargs


def split_call(call: Any) -> tuple[list[Any], dict[str, Any], list[str]]:
    """Return the positional arguments, the keywords and the names in the tree of a call."""
    if type(call) is list and 2 <= len(call) <= 4:
        args, kwargs, names = call[0], call[1], call[2] if len(call) > 2 else []
        if type(args) is list and type(kwargs) is dict and type(names) is list:
            if kwargs:
                check_keywords(kwargs)
            for name in names:
                if type(name) is not str:
                    break
            else:
                return args, kwargs, names
    raise InvalidValue("the bytes are not the arguments of a call")


def join_settled(
    given: list[bytes], settled: list[bytes], kwargs: dict[str, Any], names: list[str]
) -> bytes:
    if given == settled:
        return _join(settled, kwargs, names)
    return _join(settled, kwargs, names, digest_of(load(_join(given, kwargs, []))))


def check_keywords(keywords: Any) -> None:
    for key in keywords:
        if type(key) is not str:
            raise InvalidValue(f"a keyword must be a str, not {type(key).__name__}")


def pack_small(
    args: Sequence[Any], kwargs: dict[str, Any], names: list[str], limits: Limits
) -> bytes | None:
    if all_small(args) and (not kwargs or all_small(kwargs.values())):
        data = pack_native([[*args], {**kwargs}, names] if names else [[*args], {**kwargs}])
        if len(data) <= limits.max_value_bytes:
            return data
    return None


def _join(parts: list[bytes], kwargs: dict[str, Any], names: list[str], *fourth: object) -> bytes:
    """Put a call together from its arguments, which were written apart to limit each by itself."""
    count = len(parts) - len(kwargs)
    before, between, after = framing(count, len(kwargs), tuple(names), len(fourth))
    pieces = [before, *parts[:count], between]
    for index, key in enumerate(kwargs, count):
        pieces += (pack_native(key), parts[index])
    pieces.append(after)
    for each in fourth:
        pieces.append(write(each, NO_LIMITS, "call"))
    return b"".join(pieces)


@functools.lru_cache(maxsize=1024)
def framing(count: int, keywords: int, names: tuple[str, ...], fourth: int) -> tuple[bytes, ...]:
    """Return the bytes before the positional arguments, after those, and after the keywords."""
    packer, third = Packer(buf_size=16), [list(names)] if names or fourth else []
    before = packer.pack_array_header(2 + len(third) + fourth) + packer.pack_array_header(count)
    return before, packer.pack_map_header(keywords), b"".join(map(pack_native, third))
