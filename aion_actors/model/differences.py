"""Where a call or a value that was stored differs from the one that the code gives now.

It is no difference to pass an argument by keyword, to spell out a default, to rename or reorder
parameters along with their calls, or to add a field with a default to a class.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterator
from typing import Any

from aion_actors.model.calls import NO_LIMITS, digest_of, split_call
from aion_actors.model.codec import TOO_DEEP_TO_READ
from aion_actors.model.errors import InvalidValue
from aion_actors.model.hints import Names
from aion_actors.model.misfits import Misfit
from aion_actors.model.parameters import has_moved
from aion_actors.model.record_classes import layout_of
from aion_actors.model.shapes import Scope, reader_of
from aion_actors.model.signatures import Signature
from aion_actors.model.value_equality import ABSENT, ANYTHING, Mismatch, mismatch, same
from aion_actors.model.value_format import LEAVES, Named
from aion_actors.model.value_tree import bare, load, plain
from aion_actors.model.value_writer import write

Origin = tuple[Signature | None, object]
"""What the code gave before it was stored: the signature if it is a call, and the objects.

Stored bytes have neither the defaults of parameters nor those of fields.
"""

NO_ORIGIN: Origin = (None, None)

_Arguments = dict[str | int, Any]
"""By the name of the parameter, or else by the place in the call, from 1."""


def call_mismatch(recorded: bytes, actual: bytes, origin: Origin = NO_ORIGIN) -> Mismatch | None:
    """Return the first difference between two stored calls. Its path begins with the argument."""
    if recorded == actual:
        return None
    signature = origin[0]
    old_call, new_call = load(recorded), load(actual)
    old_args, old_kwargs, old_names = split_call(old_call)
    new_args, new_kwargs, new_names = split_call(new_call)
    parameters = new_names if signature is None else signature.parameters.named
    # What validation builds may differ each time, as when a field's default is a new UUID.
    if (
        4 in (len(old_call), len(new_call))
        and not (new_names and has_moved(old_names, new_names, parameters))
        and digest_of(old_call) == digest_of(new_call)
    ):
        return None
    if not old_names and signature is not None:
        # With no names stored, an argument is taken to be for the parameter now in its place.
        places = [each.name for each in signature.parameters.positional]
        old_names = new_names + places[len(new_names) :]
    was = _by_name(old_args, old_kwargs, old_names or new_names)
    now = _by_name(new_args, new_kwargs, new_names or old_names)
    was = _renamed(was, now, parameters)
    classes = _Classes(origin)
    for key in {**was, **now}:
        old, new = (each[key] if key in each else _default(key, signature) for each in (was, now))
        if found := classes.compare(old, new):
            return found.within(f"argument {key!r}")
    return None


def value_mismatch(recorded: bytes, actual: bytes, origin: Origin) -> Mismatch | None:
    """Return the first difference between two stored values."""
    return None if recorded == actual else _Classes(origin).compare(load(recorded), load(actual))


def result_mismatch(recorded: bytes, actual: bytes, origin: Origin) -> Mismatch | None:
    """Like `value_mismatch`, for an answer, which no later step depends on.

    Unchanged code may list a set in another order, and validation may build another value from the
    same plain data, so neither is a difference.
    """
    if recorded == actual:
        return None
    old, built, given = load(recorded), load(actual), load(_write(origin[1]))
    found = _Classes(origin).compare(old, _as_given(built, given))
    if found and any(same(_sorted(old), _sorted(each)) for each in (given, built)):
        return None
    return found


def _sorted(node: Any) -> Any:
    """Return a tree with the items of each list in a fixed order."""
    kind = type(node)
    if kind is Named:
        return Named(node.code, node.name, _sorted(node.data))
    if kind is dict:
        return {key: _sorted(part) for key, part in node.items()}
    return kind(sorted(map(_sorted, node), key=_write)) if kind in (list, tuple) else node


def _as_given(built: Any, given: Any) -> Any:
    """Return `built`, with `ANYTHING` in the place of each part that is not as it was given."""
    if same(built, given):
        return built
    parts, given = bare(built), bare(given)
    if type(parts) is dict and type(given) is dict:
        return {key: _as_given(part, given.get(key, ABSENT)) for key, part in parts.items()}
    if type(parts) is list and type(given) is list and len(parts) == len(given):
        return list(map(_as_given, parts, given))
    return ANYTHING


def same_call(a: bytes, b: bytes) -> bool:
    """Whether two stored calls give the same values to the same parameters."""
    return call_mismatch(a, b) is None


def _by_name(args: list[Any], kwargs: dict[str, Any], names: list[str]) -> _Arguments:
    arguments: _Arguments = {}
    for index, value in enumerate(args):
        name = names[index] if index < len(names) else ""
        # With ``**kwargs``, a keyword can have the name of a positional-only parameter.
        arguments[name if name and name not in kwargs else index + 1] = value
    arguments.update(kwargs.items())
    return arguments


def _renamed(was: _Arguments, now: _Arguments, parameters: Collection[str]) -> _Arguments:
    """Give each argument whose parameter is gone to the next parameter that is new in the call.

    If their values are then equal, the code is making the same call under other names.
    """
    gone = [key for key in was if key not in now and key not in parameters]
    new = [key for key in now if key not in was and (key in parameters or type(key) is int)]
    successors = dict(zip(gone, new, strict=False))
    return {successors.get(key, key): value for key, value in was.items()}


def _default(key: str | int, signature: Signature | None) -> Any:
    parameter = None if signature is None else signature.parameters.named.get(str(key))
    if parameter is not None and parameter.default is not parameter.empty:
        with contextlib.suppress(InvalidValue):  # No stored argument can equal such a default.
            return load(_write(parameter.default))
    return ABSENT


def _write(value: object) -> bytes:
    return write(value, NO_LIMITS, "value")


class _Classes:
    """The record classes among the objects that the code gave."""

    def __init__(self, origin: Origin) -> None:
        self._signature, self._objects = origin

    def compare(self, recorded: Any, actual: Any) -> Mismatch | None:
        try:
            if mismatch(recorded, actual) is None:
                return None
            for record in list(_records(recorded)):
                self._add_defaults(record)
            return mismatch(recorded, actual)
        except RecursionError:
            raise InvalidValue(f"value {TOO_DEEP_TO_READ}") from None

    def _add_defaults(self, record: Named) -> None:
        """Give a stored record the fields that its class has gained, as reading it would."""
        for cls, fields in self._by_name.get(record.name, {}).items():
            if not record.data.keys() < fields:
                continue
            read = reader_of(self._scope.shape(cls), record.name)
            # A field whose annotation cannot be resolved takes only plain data.
            for is_plain in (False, True):
                with contextlib.suppress(InvalidValue, Misfit):  # A new field has no default.
                    data = plain(record.data) if is_plain else record.data
                    stored = _write(Named(record.code, record.name, data, record.unset))
                    first, again = (load(_write(read(stored))).data for _ in range(2))
                    # A default such as a new UUID cannot be told from any other value.
                    defaults = {k: v if same(v, again[k]) else ANYTHING for k, v in first.items()}
                    record.data = defaults | record.data
                    return

    @functools.cached_property
    def _scope(self) -> Scope:
        return Scope(Names()) if self._signature is None else self._signature.scope

    @functools.cached_property
    def _by_name(self) -> dict[str, dict[type, set[str]]]:
        classes: dict[str, dict[type, set[str]]] = {}
        # An undo's arguments may have changed since they were stored, and may even hold a cycle.
        pending, seen = [self._objects], {}
        while pending:
            value = pending.pop()
            if type(value) in LEAVES or id(value) in seen:
                continue
            seen[id(value)] = value
            cls: Any = type(value)
            if (layout := layout_of(cls)) is not None:
                classes.setdefault(layout.name, {})[cls] = set(layout.fields)
                pending += (getattr(value, name, None) for name in layout.fields)
            else:
                pending += _parts(value)
        return classes


def _records(node: Any) -> Iterator[Named]:
    """Yield the records in a tree, each before those that it holds."""
    is_record = type(node) is Named and type(node.data) is dict
    if is_record:
        yield node
    for part in _parts(node.data if is_record else node):
        if type(part) not in LEAVES:
            yield from _records(part)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [*value, *value.values()]
    return list(value) if isinstance(value, list | tuple | set | frozenset) else []
