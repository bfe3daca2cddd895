"""The shapes of users' classes: records, enums, typed dicts and their base classes."""

from __future__ import annotations

import enum
import sys
from collections.abc import Callable
from typing import Any

from aion_actors.model import value_format as codes
from aion_actors.model.codec import encode
from aion_actors.model.misfits import Misfit, brief
from aion_actors.model.record_classes import Layout, Model, family, layout_of, short_name
from aion_actors.model.shape_basics import Shape, mismatch
from aion_actors.model.spelling import spelt
from aion_actors.model.value_equality import same
from aion_actors.model.value_format import LEAVES, Named
from aion_actors.model.value_tree import bare, describe, load, plain

FieldShapes = Callable[[], dict[str, Shape]]
"""Called at first use, which is what lets a class refer to itself."""


def class_shape(
    cls: type, fields: FieldShapes, shape_of_subclass: Callable[[type], Shape]
) -> Shape:
    """Return the shape that takes instances of `cls` and of its loaded subclasses."""
    name = short_name(cls)
    layout = layout_of(cls)
    own: Callable[[Any], Any]
    if layout is not None:
        own = _Record(layout, fields).rebuild
    elif issubclass(cls, enum.Enum):
        own = lambda node: _member(cls, node)  # noqa: E731
    else:
        own = lambda node: _instance(cls, node)  # noqa: E731

    def rebuild(node: Any) -> Any:
        if type(node) is not Named or not node.name:
            return own(node)
        misfit = None
        if node.name == name:
            try:
                return own(node)
            except Misfit as error:
                misfit = error  # A subclass may have its base's name.
        subclasses = [sub for sub in family(cls) if short_name(sub) == node.name and sub is not cls]
        if misfit is not None:
            # The parametrised forms of a generic pydantic model are subclasses too.
            subclasses = [sub for sub in subclasses if sub.__name__ == name]
        elif layout is None and not subclasses and isinstance(bare(node), cls):
            return plain(node)
        # A name that is defined again, as by a reload, replaces the earlier definition.
        latest = {(sub.__module__, sub.__qualname__.partition("[")[0]): sub for sub in subclasses}
        for sub in reversed(latest.values()):
            try:
                return shape_of_subclass(_generic_origin(sub)).rebuild(node)
            except Misfit as error:
                misfit = misfit or error
        raise misfit or Misfit(
            f"should be {name}, but is {describe(node)}, and no loaded subclass has that name"
        )

    return Shape(name, rebuild, [Named], class_name=name)


def _generic_origin(cls: type) -> type:
    return getattr(cls, "__pydantic_generic_metadata__", {}).get("origin") or cls


class _Record:
    def __init__(self, layout: Layout, fields: FieldShapes) -> None:
        self._layout = layout
        self._resolve = fields
        self._shapes: dict[str, Shape] | None = None
        self._required = {name for name, field in layout.fields.items() if field.required}
        self._aliases = {
            field.alias: name
            for name, field in layout.fields.items()
            if field.alias not in layout.fields
        }

    def rebuild(self, node: Any) -> Any:
        layout = self._layout
        stored = type(node) is Named and bool(node.name) and node.code != codes.ENUM
        values = self._fields(node.data if stored else self._from_plain(node), stored)
        try:
            return layout.restore(values, node.unset) if stored else layout.construct(values)
        except RecursionError:
            raise
        except Exception as error:
            raise Misfit(
                f"was refused by {layout.name} ({type(error).__name__}: {error})"
            ) from error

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
        raise mismatch(node, layout.name)

    def _fields(self, data: dict[Any, Any], stored: bool) -> dict[str, Any]:
        layout = self._layout
        shapes = self._shapes
        if shapes is None:
            shapes = self._shapes = self._resolve()
        if data.keys() != shapes.keys():
            for name in data:
                if name not in shapes and not (layout.allows_extra and type(name) is str):
                    raise Misfit(f"has the field {brief(name)}, which {layout.name} does not")
            if missing := self._required - data.keys():
                raise Misfit(f"lacks the field {min(missing)!r}, which {layout.name} requires")
        values = dict(data)
        for name, node in data.items() if stored else _scalars_first(data):
            shape = shapes.get(name)
            if shape is None:
                values[name] = plain(node)
            elif type(node) not in shape.exact:
                try:
                    values[name] = shape.rebuild(node)
                except Misfit as misfit:
                    if stored or not layout.fields[name].converted:
                        misfit.at(f".{name}")
                        raise
                    values[name] = plain(node)
        return values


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
    """Check plain data against a class that is no record, such as `PathLike` or `Number`."""
    value = plain(node)
    if isinstance(value, cls):
        return value
    if (read := spelt(cls, node)) is not None:
        return read
    pydantic = sys.modules.get("pydantic")
    if pydantic is not None and cls.__module__.startswith("pydantic."):
        # The likes of AwareDatetime are classes only in name: their values are plain data.
        try:
            return pydantic.TypeAdapter(cls).validate_python(value, strict=True)
        except Exception as error:
            raise mismatch(node, cls.__name__) from error
    raise mismatch(node, cls.__name__)


def typed_dict(name: str, resolve: Callable[[], tuple[dict[str, Shape], set[str]]]) -> Shape:
    """Return the shape of a `TypedDict`. Keys that it does not list are kept, as typing allows."""
    resolved: tuple[dict[str, Shape], set[str]] | None = None

    def rebuild(node: Any) -> Any:
        nonlocal resolved
        data = bare(node)
        if type(data) is not dict or not LEAVES.issuperset(map(type, data)):
            raise mismatch(node, name)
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
