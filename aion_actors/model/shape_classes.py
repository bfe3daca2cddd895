"""The shapes of users' classes: records, enums, typed dicts and their base classes."""

from __future__ import annotations

import enum
import sys
from collections.abc import Callable
from typing import Any

from aion_actors.model import pydantic_types, value_format as codes
from aion_actors.model.codec import encode
from aion_actors.model.flat_records import FlatRecord
from aion_actors.model.misfits import Misfit, brief
from aion_actors.model.other_types import from_builtin, registration_of
from aion_actors.model.record_classes import Layout, Model, family, layout_of
from aion_actors.model.shape_basics import ANY, Shape, mismatch, wrong_form
from aion_actors.model.shape_pydantic import generic_origin, model_parameters
from aion_actors.model.spelling import spelt
from aion_actors.model.value_equality import same
from aion_actors.model.value_format import LEAVES, Named, short_name
from aion_actors.model.value_tree import bare, describe, load, named_within, plain

FieldShapes = Callable[[bool], dict[str, Shape]]
"""Gives those of a stored record if passed True, and else those of plain data.

It is called at first use, which is what lets a class refer to itself.
"""


def class_shape(
    cls: type, fields: FieldShapes, shape_for: Callable[[type, Named], Shape], is_open: bool
) -> Shape:
    """Return the shape that takes instances of `cls` and of its loaded subclasses.

    `shape_for` gives the shape that reads a node as one of those. A generic model `is_open` if the
    annotation gives it no arguments.
    """
    name = short_name(cls)
    layout = layout_of(cls)
    unregistered: Callable[[Any], Any]
    if layout is not None:
        unregistered = _Record(layout, fields).rebuild
    elif issubclass(cls, enum.Enum):
        unregistered = lambda node: _member(cls, node)  # noqa: E731
    else:
        unregistered = lambda node: _instance(cls, node)  # noqa: E731

    def own(node: Any) -> Any:
        is_stored = type(node) is Named and node.code != codes.INSTANCE
        registered = None if is_stored else registration_of(cls)
        if registered is None:
            return unregistered(node)
        value = registered.read(plain(node.data if type(node) is Named else node))
        if not isinstance(value, cls):
            raise Misfit(f"should be {name}, but is loaded as a {type(value).__name__}")
        return value

    def rebuild(node: Any) -> Any:
        if type(node) is not Named or not node.name:
            return own(node)
        misfit = None
        if node.name == name:
            try:
                if is_open and node.code == codes.RECORD and node.full_name != name:
                    return shape_for(cls, node).rebuild(node)
                return own(node)
            except Misfit as error:
                misfit = error  # A subclass may have its base's name.
        subclasses = _subclasses_named(cls, node.name)
        if layout is None and not subclasses and misfit is None:
            if node.code == codes.INSTANCE and not issubclass(cls, enum.Enum):
                return own(node)  # The likes of IPvAnyAddress are no base of their values.
            if isinstance(bare(node), cls):
                return plain(node)
        for sub in subclasses:
            try:
                return shape_for(sub, node).rebuild(node)
            except Misfit as error:
                misfit = misfit or error
        raise misfit or Misfit(
            f"should be {name}, but is {describe(node)}, and no loaded subclass has that name"
        )

    flat = FlatRecord(layout, lambda: fields(True)) if layout and layout.is_passive else None
    return Shape(name, rebuild, [Named], class_name=name, flat=flat)


def _subclasses_named(cls: type, name: str) -> list[type]:
    """The newest come first. A name that is defined again, as by a reload, replaces the earlier."""
    origin = generic_origin(cls)
    latest = {
        (sub.__module__, sub.__qualname__): sub
        for sub in family(origin)
        # To pydantic, Sub[Cat] is a subclass of Sub and of Base, but not of Base[Cat].
        if sub.__name__ == name
        and sub is not origin
        and (origin is cls or model_parameters(sub) or issubclass(sub, cls))
    }
    return list(reversed(latest.values()))


class _Record:
    def __init__(self, layout: Layout, fields: FieldShapes) -> None:
        self._layout = layout
        self._resolve = fields
        self._shapes: dict[bool, dict[str, Shape]] = {}
        self._required = {name for name, field in layout.fields.items() if field.required}
        self._aliases = {
            field.alias: name
            for name, field in layout.fields.items()
            if field.alias not in layout.fields
        }

    def rebuild(self, node: Any) -> Any:
        layout = self._layout
        if type(node) is Named and node.name and node.code not in codes.BY_VALUE:
            return self._call(layout.restore, self._fields(node.data, True), node.unset)
        if layout.is_pydantic:
            return self._validate(node)
        return self._call(layout.construct, self._fields(self._from_plain(node), False))

    def _call(self, build: Callable[..., Any], *args: Any) -> Any:
        try:
            return build(*args)
        except (Misfit, RecursionError):
            raise
        except Exception as error:
            raise Misfit(
                f"was refused by {self._layout.name} ({type(error).__name__}: {error})"
            ) from error

    def _validate(self, node: Any) -> Any:
        """Give pydantic the data as it came, but for the instances in it, which it cannot read."""
        layout, shapes = self._layout, self._shapes_of(False)
        data = bare(node)
        is_root = isinstance(layout, Model) and layout.is_root
        if type(data) is not dict and not is_root:
            return pydantic_types.validate_record(layout.cls, plain(data))
        data = self._from_plain(node) if is_root else data
        given, built = dict(data), set()
        for key, item in _scalars_first(data):
            name = self._aliases.get(key, key)
            # The wrong member of a recursive union must fail on its tag, before its children.
            if shapes.get(name, ANY).is_literal and any(named_within(data)):
                self._field(name, item, False)
            if any(named_within(item)):
                given[key] = self._field(name, item, False)
                built.add(key)
            else:
                given[key] = plain(item)

        def validate() -> Any:
            return pydantic_types.validate_record(layout.cls, given["root"] if is_root else given)

        try:
            return validate()
        except pydantic_types.Refused as refusal:
            # What it refuses may be in a spelling that only we read, such as "1h" for a timedelta.
            refused = {self._aliases.get(key, key) for key in refusal.fields}
            for key, item in _scalars_first(data):
                name = self._aliases.get(key, key)
                if key not in built and (name in refused or is_root or not refused):
                    try:
                        given[key] = self._field(name, item, False)
                    except Misfit:
                        raise refusal from None
            return validate()

    def _from_plain(self, node: Any) -> dict[Any, Any]:
        layout = self._layout
        data = bare(node)
        is_root = isinstance(layout, Model) and layout.is_root
        if is_root and not (type(data) is dict and data.keys() == {"root"}):
            return {"root": node}
        if type(data) is dict:
            named = {self._aliases.get(key, key): item for key, item in data.items()}
            if len(named) < len(data):
                raise Misfit(f"gives a field of {layout.name} both by its name and by its alias")
            return named
        is_sequence = layout.code == codes.NAMED_TUPLE and type(data) in (list, tuple)
        if is_sequence and len(data) <= len(layout.fields):
            return dict(zip(layout.fields, data, strict=False))
        raise wrong_form(node, layout.name)

    def _shapes_of(self, stored: bool) -> dict[str, Shape]:
        shapes = self._shapes.get(stored)
        if shapes is None:
            shapes = self._shapes[stored] = self._resolve(stored)
        return shapes

    def _fields(self, data: dict[Any, Any], stored: bool) -> dict[str, Any]:
        layout, shapes = self._layout, self._shapes_of(stored)
        if data.keys() != shapes.keys():
            for name in data:
                if name not in shapes and not (layout.allows_extra and type(name) is str):
                    raise Misfit(f"has the field {brief(name)}, which {layout.name} does not")
            if missing := self._required - data.keys():
                raise Misfit(f"lacks the field {min(missing)!r}, which {layout.name} requires")
        values = dict(data)
        for name, node in data.items() if stored else _scalars_first(data):
            if type(node) not in shapes.get(name, ANY).exact:
                values[name] = self._field(name, node, stored)
        return values

    def _field(self, name: str, node: Any, stored: bool) -> Any:
        layout = self._layout
        try:
            if stored and type(node) is Named and node.code == codes.INSTANCE and not node.name:
                return self._call(pydantic_types.load_field, layout.cls, name, plain(node))
            return self._shapes_of(stored).get(name, ANY).rebuild(node)
        except Misfit as misfit:
            if stored and isinstance(layout, Model) and layout.is_default(name, node):
                return plain(node)  # pydantic does not hold a default to its annotation.
            if stored or name not in layout.fields or not layout.fields[name].converted:
                misfit.at(f".{name}")
                raise
            return plain(node)


def _scalars_first(data: dict[Any, Any]) -> list[tuple[Any, Any]]:
    """Let the wrong member of a recursive union fail on its tag, before it reads its children."""
    return sorted(data.items(), key=lambda entry: type(entry[1]) not in LEAVES)


def _member(cls: type[enum.Enum], node: Any) -> enum.Enum:
    value = bare(node)
    if type(value) in LEAVES:
        try:
            member = cls(value)
            if member._value_ != value or type(member._value_) is type(value):
                return member
        except (
            Exception
        ):  # `_missing_` is the user's code, and the search below says what is wrong.
            pass
    for member in cls:
        if type(member._value_) not in LEAVES:
            try:
                stored = bare(load(encode(member._value_)))
            except ValueError:
                continue
            if same(stored, value) or (type(value) is list and same(stored, tuple(value))):
                return member
    raise Misfit(f"should be a value of {cls.__name__}, but is {describe(value)}")


def _instance(cls: type, node: Any) -> Any:
    """Check plain data against a class that is no record, such as `PathLike` or `HttpUrl`."""
    value = plain(node)
    if isinstance(value, cls):
        return value
    if (read := spelt(cls, node)) is not None:
        return read
    is_dumped = type(node) is Named and node.code == codes.INSTANCE and "pydantic" in sys.modules
    if is_dumped or pydantic_types.has_schema(cls):
        return pydantic_types.load(cls, value)
    if (read := from_builtin(cls, value)) is not None:
        return read
    raise mismatch(node, cls.__name__)


def typed_dict(name: str, resolve: Callable[[], tuple[dict[str, Shape], set[str]]]) -> Shape:
    """Return the shape of a `TypedDict`. Keys that it does not list are kept, as typing allows."""
    resolved: tuple[dict[str, Shape], set[str]] | None = None

    def rebuild(node: Any) -> Any:
        nonlocal resolved
        data = bare(node)
        if type(data) is not dict or not LEAVES.issuperset(map(type, data)):
            raise wrong_form(node, name)
        shapes, required = resolved = resolved or resolve()
        if missing := required - data.keys():
            raise Misfit(f"lacks the key {min(missing)!r}, which {name} requires")
        values = dict(data)
        for key, item in _scalars_first(data):
            try:
                values[key] = shapes[key].rebuild(item) if key in shapes else plain(item)
            except Misfit as misfit:
                misfit.at(f"[{brief(key)}]")
                raise
        return values

    return Shape(name, rebuild, [dict])
