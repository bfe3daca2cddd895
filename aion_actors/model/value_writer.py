"""Checking a value against the limits and turning it into bytes."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Callable, Collection
from itertools import chain, islice
from types import MappingProxyType
from typing import Any

from msgpack import ExtType, Packer

from aion_actors.model import pydantic_types, value_format as codes
from aion_actors.model.errors import InvalidValue
from aion_actors.model.limits import Limits
from aion_actors.model.misfits import Misfit, brief
from aion_actors.model.other_types import FACTORIES, as_builtin, registration_of
from aion_actors.model.record_classes import Model, layout_of
from aion_actors.model.value_format import (
    LEAF_WRITERS,
    LEAVES,
    MAX_NATIVE_INT,
    MIN_NATIVE_INT,
    Named,
    short_name,
)
from aion_actors.model.value_tree import FrozenDict

Substitute = Callable[[BaseException], object]
"""Gives what to store in the place of an exception."""

_Step = Callable[[Any, int], str]

_TAGS = {code: ExtType(code, b"") for code in codes.TAGS}
_SET_TAGS = {set: _TAGS[codes.SET], frozenset: _TAGS[codes.FROZENSET]}
_FIXED_SIZE = frozenset({type(None), bool, float})
_SIZED = frozenset({str, bytes})

SMALL_ITEMS = 16
_SMALL_LENGTH = 4096
_REMEMBERED_BYTES = 32

# A packer is taken out while in use, so neither a thread nor a finalizer can share one.
_idle_packers: list[Any] = []


def _new_packer() -> Any:
    return Packer(strict_types=True, unicode_errors="surrogatepass", buf_size=1024)


def pack_native(value: Any) -> bytes:
    """Pack what msgpack stores exactly by itself. Nothing is checked."""
    try:
        packer = _idle_packers.pop()
    except IndexError:
        packer = _new_packer()
    data: bytes = packer.pack(value)
    if len(data) <= _SMALL_LENGTH:  # A packer's buffer never shrinks.
        _idle_packers.append(packer)
    return data


def all_small(values: Collection[Any]) -> bool:
    """Whether these are a few short scalars, which `pack_native` can take as they are."""
    if len(values) > SMALL_ITEMS:
        return False
    for value in values:
        kind = type(value)
        if kind is str or kind is bytes:
            if len(value) > _SMALL_LENGTH:
                return False
        elif kind is int:
            if not MIN_NATIVE_INT <= value <= MAX_NATIVE_INT:
                return False
        elif kind not in _FIXED_SIZE:
            return False
    return True


def is_small(value: Any) -> bool:
    """Whether it is one short scalar, or a list or a dict of a few."""
    if type(value) is list:
        return all_small(value)
    if type(value) is dict:
        return all_small(value) and all_small(value.values())
    return all_small((value,))


def write(value: Any, limits: Limits, root: str, substitute: Substitute | None = None) -> bytes:
    """Return the bytes of any storable value. Errors call it `root`."""
    walk = _Walk(limits, substitute)
    try:
        data = pack_native(walk.lower(value, 0))
        if len(data) > limits.max_value_bytes:
            del data
            raise walk.too_large()
    except Misfit as misfit:
        # The error may be kept for long, and its frames must not keep what has been written.
        walk.seen.clear()
        misfit.__traceback__ = None
        raise walk.explain(misfit).refusal(root) from misfit.__cause__
    except RecursionError:
        raise InvalidValue(
            f"{root} is nested deeper than Python's stack allows, whatever max_value_depth is"
        ) from None
    except Exception as error:  # A property can raise, and another thread can resize a dict.
        raise InvalidValue(f"{root} cannot be stored: {type(error).__name__}: {error}") from error
    return data


class _Unsupported(Misfit):
    """A value of a type that nothing stores, unless a model that holds it has a way."""


class _Walk:
    """One pass over a value, which gives what msgpack can pack with no hook."""

    __slots__ = ("bytes_left", "limits", "models", "origin", "repeated_bytes", "seen", "substitute")

    def __init__(self, limits: Limits, substitute: Substitute | None) -> None:
        self.limits = limits
        self.substitute = substitute
        # Sizes are underestimated, so this never refuses what the exact check would pass.
        self.bytes_left = limits.max_value_bytes
        self.repeated_bytes = 0
        self.models = 0  # How many of pydantic's records the walk is inside of.
        # By id: the object (which keeps its id taken), its lowered form, its depth and its size.
        self.seen: dict[int, tuple[Any, Any, int, int | None]] = {}
        # The containers that a misfit has unwound through, one for each step of its path.
        self.origin: list[Any] = []

    def lower(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind in LEAVES:
            lowered = self._leaf(value, kind)
        elif id(value) in self.seen and depth <= self.seen[id(value)][2]:
            lowered = self._again(value)
        else:
            left, repeated = self.bytes_left, self.repeated_bytes
            lowered = self._container(value, kind, depth)
            size = left - self.bytes_left
            if size >= _REMEMBERED_BYTES:
                # What is mostly repeats has a good estimate already, and is costly to measure.
                known = self.repeated_bytes - repeated > size * 0.9
                self.seen[id(value)] = (value, lowered, depth, size if known else None)
        if self.bytes_left < 0:
            raise self.too_large()
        return lowered

    def _leaf(self, value: Any, kind: type) -> Any:
        if kind in _SIZED:
            # With its header, one that is only just too long is refused before it is copied.
            self.bytes_left -= len(value) + (5 if len(value) > 0xFFFF else 0)
        elif kind in LEAF_WRITERS and not (
            kind is int and MIN_NATIVE_INT <= value <= MAX_NATIVE_INT
        ):
            code, write_leaf = LEAF_WRITERS[kind]
            payload = write_leaf(value)
            self.bytes_left -= len(payload)
            return ExtType(code, payload)
        return value

    def _again(self, value: Any) -> Any:
        """Charge for a shared part without walking it, since sharing can double at each level."""
        _, lowered, depth, size = self.seen[id(value)]
        if size is None:
            size = len(pack_native(lowered)) - 1  # Its container has paid for the first byte.
            self.seen[id(value)] = (value, lowered, depth, size)
        self.bytes_left -= size
        self.repeated_bytes += size
        return lowered

    def _container(self, value: Any, kind: type, depth: int) -> Any:
        if kind is list:
            return self._each(value, value, depth, _index_step)
        if kind is dict:
            return self._map(value, value, depth, _value_step)
        if kind is tuple:
            return [_TAGS[codes.TUPLE], *self._each(value, value, depth, _index_step)]
        if kind in _SET_TAGS:
            members = self._each(value, value, depth, _member_step)
            return [_SET_TAGS[kind], *sorted(members, key=_new_packer().pack)]
        if kind is FrozenDict:
            return [_TAGS[codes.RECORD], "", self._map(value, dict(value), depth, _value_step)]
        if self.substitute is not None and isinstance(value, BaseException):
            return self.lower(self.substitute(value), depth)
        if kind is Named:
            return self._named(value, value, depth)
        if (registered := registration_of(kind)) is not None:
            dumped = Named(codes.INSTANCE, short_name(registered.cls), registered.dump(value))
            return self._named(value, dumped, depth)
        if isinstance(value, enum.Enum):
            return self._named(value, Named(codes.ENUM, short_name(kind), value._value_), depth)
        layout = layout_of(kind)
        if layout is None:
            return self.lower(self._stand_in(value, kind), depth)
        if layout.is_pydantic:
            return self._model(value, layout.take_apart(value), depth, isinstance(layout, Model))
        return self._named(value, layout.take_apart(value), depth)

    def _named(self, value: Any, record: Named, depth: int) -> list[Any]:
        self.bytes_left -= 4 + len(record.full_name)
        if record.code in codes.BY_VALUE:
            return [_TAGS[record.code], record.full_name, self.lower(record.data, depth)]
        fields = self._map(value, record.data, depth, _field_step)
        lowered = [_TAGS[record.code], record.full_name, fields]
        return [*lowered, record.unset] if record.unset else lowered

    def _model(self, value: Any, record: Named, depth: int, dumps_fields: bool) -> list[Any]:
        """Fields that can be stored as they are do not go through pydantic, and stay exact."""
        left, origin = self.bytes_left, len(self.origin)
        self.models += 1
        try:
            while True:
                try:
                    return self._named(value, record, depth)
                except _Unsupported as misfit:
                    name = misfit.steps[-1].removeprefix(".")
                    dumped = pydantic_types.dump_field(value, name) if dumps_fields else None
                    if dumped is None:
                        raise
                record.data[name] = Named(codes.INSTANCE, "", dumped)
                self.bytes_left = left
                del self.origin[origin:]
        finally:
            self.models -= 1

    def _stand_in(self, value: Any, kind: type) -> Any:
        """Return what to store for a value whose type has no stored form of its own."""
        if pydantic_types.is_secret(kind):
            return pydantic_types.own_secret(value)
        if kind is MappingProxyType:
            return dict(value)
        builtin = as_builtin(value)
        if pydantic_types.has_schema(kind) or (self.models and type(builtin) is kind):
            dumped = pydantic_types.dump(value)
            if dumped is not None:
                return Named(codes.INSTANCE, short_name(kind), dumped)
        if kind is defaultdict and value.default_factory in FACTORIES.values():
            return Named(codes.INSTANCE, f"defaultdict[{value.default_factory.__name__}]", builtin)
        if type(builtin) is not kind:
            return builtin
        raise _Unsupported(
            f"is of type {kind.__qualname__}, which cannot be stored; use plain data, a dataclass, "
            "an attrs class or a pydantic model, or call aion.register_type"
        )

    def _map(self, owner: Any, mapping: dict[Any, Any], depth: int, step: _Step) -> Any:
        if len(mapping) <= SMALL_ITEMS and depth < self.limits.max_value_depth:
            # Most dicts have a few text keys, and one loop is cheaper for them than two calls.
            size, nested = 0, []
            for key, item in mapping.items():
                if type(key) is not str:
                    break
                size += 2 + len(key)
                kind = type(item)
                if kind is str:
                    size += len(item)
                elif kind not in _FIXED_SIZE and not (
                    kind is int and MIN_NATIVE_INT <= item <= MAX_NATIVE_INT
                ):
                    nested.append(key)
            else:
                if size <= self.bytes_left:
                    self.bytes_left -= size
                    lowered = dict(mapping) if nested else mapping
                    try:
                        for key in nested:
                            lowered[key] = self.lower(mapping[key], depth + 1)
                    except Misfit as misfit:
                        self.origin.append(owner)
                        misfit.at(step(mapping, list(mapping).index(key)))
                        raise
                    return lowered
        keys = self._each(owner, mapping, depth, _member_step)
        items = self._each(owner, mapping.values(), depth, lambda _, index: step(mapping, index))
        if list in map(type, keys):  # These keys cannot be hashed, and msgpack packs only dicts.
            return [_TAGS[codes.PAIRS], *chain.from_iterable(zip(keys, items, strict=True))]
        lowered = dict(zip(keys, items, strict=True))
        if len(lowered) < len(keys):
            raise Misfit("has keys that become equal when stored, so one would be lost")
        return lowered

    def _each(self, owner: Any, values: Collection[Any], depth: int, step: _Step) -> list[Any]:
        if depth >= self.limits.max_value_depth:
            limit = self.limits.max_value_depth
            raise Misfit(f"is nested more than {limit} deep (the setting max_value_depth)")
        self.bytes_left -= len(values)
        if self.bytes_left < 0:
            raise self.too_large()
        if len(values) > SMALL_ITEMS and self._charge_uniform(values):
            return list(values)
        lowered: list[Any] = []
        try:
            for value in values:
                kind = type(value)
                if kind is str:
                    self.bytes_left -= len(value)
                    if self.bytes_left < 0:
                        raise self.too_large()
                elif kind not in _FIXED_SIZE and not (
                    kind is int and MIN_NATIVE_INT <= value <= MAX_NATIVE_INT
                ):
                    value = self.lower(value, depth + 1)
                lowered.append(value)
        except Misfit as misfit:
            self.origin.append(owner)
            misfit.at(step(values, len(lowered)))
            raise
        return lowered

    def _charge_uniform(self, values: Collection[Any]) -> bool:
        """Account for scalars of one sort without a loop in Python, if that is what they are."""
        kinds = set(map(type, values))
        if kinds <= _SIZED:
            self.bytes_left -= sum(map(len, values))
        elif kinds == {float}:
            self.bytes_left -= 8 * len(values)
        elif kinds == {int}:
            return bool(min(values) >= MIN_NATIVE_INT and max(values) <= MAX_NATIVE_INT)
        elif not kinds <= _FIXED_SIZE:
            return False
        if self.bytes_left < 0:
            raise self.too_large()
        return True

    def too_large(self) -> Misfit:
        limit = self.limits.max_value_bytes
        return Misfit(f"takes the value past {limit} bytes (the setting max_value_bytes)")

    def explain(self, misfit: Misfit) -> Misfit:
        """Name a cycle as the cause if there is one. It shows up as running into a limit."""
        visited: set[int] = set()
        for steps, container in enumerate(reversed(self.origin)):
            if id(container) in visited:
                cycle = Misfit(
                    "refers back to something that contains it; a cycle cannot be stored"
                )
                cycle.steps = misfit.steps[-steps:]
                return cycle
            visited.add(id(container))
        return misfit


def _index_step(values: Any, index: int) -> str:
    return f"[{index}]"


def _member_step(values: Any, index: int) -> str:
    return f"{{{brief(next(islice(values, index, None)))}}}"


def _value_step(mapping: Any, index: int) -> str:
    return f"[{brief(next(islice(mapping, index, None)))}]"


def _field_step(fields: Any, index: int) -> str:
    return f".{next(islice(fields, index, None))}"
