"""Giving a step a copy of an agent's context, and making its changes again in the original."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from aion_actors.model.errors import InvalidValue
from aion_actors.model.value_format import LEAVES
from aion_actors.workflow.closures import data_attributes, is_resource
from aion_actors.workflow.state_watch import attributes_of

Change = tuple[str, list[Any], Any]
"""``"set"``, ``"add"`` or ``"remove"``; the keys that lead to the place; the new value."""

_MISSING = object()
_SEQUENCES = (list, deque, bytearray)


class Snapshot:
    """A copy of `original` as it is now. It shares the objects for which `is_data` is false."""

    def __init__(self, original: Any, is_data: Callable[[Any], bool]) -> None:
        self._original, self._is_data = original, is_data
        self._copies: dict[int, tuple[Any, Any]] = {}
        self.value = self._copy(original)

    def fork(self) -> Snapshot:
        """A copy of the copy, for one attempt to change."""
        own = {id(twin) for _, twin in self._copies.values()}
        return Snapshot(self.value, lambda value: id(value) in own)

    def changes(self) -> list[Change]:
        """What has been done to the copy. A connection that was put in it is no change of data."""
        found = self._changes(self._original, self.value, [], set())
        return [change for change in found if not is_resource(type(change[2]))]

    def apply(self, changes: list[Change]) -> None:
        """Change the original as a fork of this snapshot was changed.

        Additions to a list or a set are merged with any that were made since. Raises `InvalidValue`
        with the place if another change was made there, since one of the two would be lost.
        """
        places = [
            (self._owner(verb, path, new), verb, path[-1], new) for verb, path, new in changes
        ]
        for owner, verb, key, new in places:
            if verb == "add":
                owner.add(key) if isinstance(owner, set) else owner.append(new)
            elif verb == "set":
                _put(owner, key, new)
            elif isinstance(owner, set):
                owner.discard(key)
            elif isinstance(owner, (dict, *_SEQUENCES)):
                del owner[key]
            else:
                delattr(owner, key)

    def _owner(self, verb: str, path: list[Any], new: Any) -> Any:
        """The part of the original that the last key belongs to."""
        now, was = self._original, self.value
        for depth, key in enumerate(path, 1):
            owner, is_last = now, depth == len(path)
            if is_last and (verb == "add" or isinstance(owner, set)):
                break
            now, was = (_parts(each).get(key, _MISSING) for each in (now, was))
            # Two calls may fill a cache or set a flag alike. But two that add 1 are alike too.
            is_sum = type(new) in (int, float, list) or isinstance(owner, _SEQUENCES)
            if self._copy_of(now) is not was and not (
                is_last and verb == "set" and not is_sum and now == new
            ):
                raise InvalidValue(place_of(path[:depth]))
        return owner

    def _copy_of(self, value: Any) -> Any:
        return self._copies.get(id(value), (value, value))[1]

    def _copy(self, value: Any) -> Any:
        if type(value) in LEAVES or id(value) in self._copies:
            return self._copy_of(value)
        twin = value
        if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_make")):
            twin = tuple.__new__(type(value), map(self._copy, value))
            self._copies[id(value)] = value, twin
        elif self._is_data(value):
            twin = copy.copy(value)
            self._copies[id(value)] = value, twin
            for key, part in [] if twin is value else list(_parts(value, attributes_of).items()):
                if (own := self._copy(part)) is not part:
                    _put(twin, key, own)
        return twin

    def _changes(self, old: Any, new: Any, path: list[Any], seen: set[int]) -> Iterator[Change]:
        if old is new or id(old) in seen:
            return
        seen.add(id(old))
        was, now = _parts(old), _parts(new)
        for key, part in now.items():
            if key not in was:
                yield "add" if isinstance(new, (set, *_SEQUENCES)) else "set", [*path, key], part
            elif self._copy_of(was[key]) is part:
                yield from self._changes(was[key], part, [*path, key], seen)
            else:
                yield "set", [*path, key], part
        yield from (("remove", [*path, key], None) for key in reversed([*was]) if key not in now)


def place_of(path: list[Any]) -> str:
    return "".join(f"[{key!r}]" for key in path)


def _parts(
    value: Any, attributes: Callable[[Any], dict[str, object]] = data_attributes
) -> Mapping[Any, Any]:
    """Its items or attributes."""
    if isinstance(value, dict):
        return value
    if isinstance(value, (tuple, *_SEQUENCES)):
        return dict(enumerate(value))
    if isinstance(value, set):
        return dict.fromkeys(value)
    return attributes(value)


def _put(owner: Any, key: Any, part: Any) -> None:
    if isinstance(owner, (dict, *_SEQUENCES)):
        owner[key] = part
    else:
        object.__setattr__(owner, key, part)
