"""Giving a step its own copy of a workflow's data, and making its changes again in the workflow.

Data is dicts, lists, sets, records and the objects of the project's own classes. Anything else is a
service, such as a client or a lock, which is shared and not looked into.
"""

from __future__ import annotations

import copy
import enum
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from aion_actors.model.errors import InvalidValue
from aion_actors.model.record_classes import layout_of
from aion_actors.workflow.projects import globals_of
from aion_actors.workflow.state_watch import attributes_of, holds_state

Change = tuple[str, list[Any], Any]
"""``"set"``, ``"add"`` or ``"remove"``; the keys that lead to the place; the new value."""

_MISSING = object()
_RESOURCE_METHODS = ("__enter__", "__aenter__", "__del__")


class Snapshot:
    """A copy of `original` as it is now."""

    def __init__(self, original: Any) -> None:
        self._original = original
        self._copies: dict[int, tuple[Any, Any]] = {}
        self.value = self._copy(original)

    def changes(self) -> list[Change]:
        """What has been done to the copy. The original must have been left alone."""
        return list(self._changes(self._original, self.value, [], set()))

    def apply(self, changes: list[Change]) -> None:
        """Change the original as a copy of this snapshot was changed.

        Additions to a list or a set are merged with any that were made since. Raises `InvalidValue`
        if another change was made to the same place, since one of the two would be lost.
        """
        places = [(self._owner(verb, path), verb, path[-1], new) for verb, path, new in changes]
        for owner, verb, key, new in places:
            if verb == "add":
                owner.add(key) if isinstance(owner, set) else owner.append(new)
            elif verb == "set":
                _put(owner, key, new)
            elif isinstance(owner, set):
                owner.discard(key)
            elif isinstance(owner, dict | list | deque):
                del owner[key]
            else:
                delattr(owner, key)

    def _owner(self, verb: str, path: list[Any]) -> Any:
        """The part of the original that the last key belongs to."""
        now, was = self._original, self.value
        for depth, key in enumerate(path, 1):
            owner = now
            if depth == len(path) and (verb == "add" or isinstance(owner, set)):
                break
            now, was = ((_parts(each) or {}).get(key, _MISSING) for each in (now, was))
            if self._copy_of(now) is not was:
                raise InvalidValue(f"context{''.join(f'[{each!r}]' for each in path[:depth])}")
        return owner

    def _copy_of(self, value: Any) -> Any:
        return self._copies.get(id(value), (value, value))[1]

    def _copy(self, value: Any) -> Any:
        if id(value) in self._copies or (parts := _parts(value)) is None:
            return self._copy_of(value)
        if isinstance(value, tuple):
            twin: Any = tuple.__new__(type(value), map(self._copy, value))
            self._copies[id(value)] = value, twin
        elif (twin := copy.copy(value)) is not value:
            self._copies[id(value)] = value, twin
            for key, part in list(parts.items()):
                if (own := self._copy(part)) is not part:
                    _put(twin, key, own)
        return twin

    def _changes(self, old: Any, new: Any, path: list[Any], seen: set[int]) -> Iterator[Change]:
        if old is new or id(old) in seen:
            return
        seen.add(id(old))
        was, now = _parts(old) or {}, _parts(new) or {}
        for key, part in now.items():
            if key not in was:
                yield "add" if isinstance(new, list | deque | set) else "set", [*path, key], part
            elif self._copy_of(was[key]) is part:
                yield from self._changes(was[key], part, [*path, key], seen)
            else:
                yield "set", [*path, key], part
        yield from (("remove", [*path, key], None) for key in reversed([*was]) if key not in now)


def _parts(value: Any) -> Mapping[Any, Any] | None:
    """Its items or attributes, if it is data."""
    cls: Any = type(value)
    if isinstance(value, dict):
        return value
    if isinstance(value, list | deque) or cls is tuple or hasattr(cls, "_make"):
        return dict(enumerate(value))
    if isinstance(value, set):
        return dict.fromkeys(value)
    if isinstance(value, tuple | enum.Enum):
        return None
    if layout_of(cls) is None and (
        not holds_state(cls, "")
        or any(hasattr(cls, name) for name in _RESOURCE_METHODS)
        or any(each is value for each in list(globals_of(cls).values()))
    ):
        return None
    return attributes_of(value)


def _put(owner: Any, key: Any, part: Any) -> None:
    if isinstance(owner, dict | list | deque):
        owner[key] = part
    else:
        object.__setattr__(owner, key, part)
