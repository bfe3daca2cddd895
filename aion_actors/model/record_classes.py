"""Taking apart and putting together attrs classes, dataclasses, pydantic models and named tuples.

Stored fields have been through the class's converters and hooks once. A second pass must not change
them, so `restore` always ends with the stored values in place. Plain data from a caller has not, so
`construct` goes through the constructor.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import sys
from collections.abc import Iterator
from typing import Any

import attrs

from aion_actors.model import value_format as codes
from aion_actors.model.hints import signature_of
from aion_actors.model.misfits import Misfit
from aion_actors.model.value_equality import same
from aion_actors.model.value_format import LEAVES, Named, short_name

# A subclass of one of these holds data that is in none of its fields.
_OPAQUE = (BaseException, enum.Enum, list, dict, set, frozenset, bytearray, *LEAVES)


@attrs.frozen
class Field:
    """One field of a record class."""

    name: str
    required: bool
    defaults_to_none: bool
    alias: str
    """Its name in the constructor."""
    converted: bool = False
    """Whether the constructor takes other types for it than the annotation says."""


class Layout:
    """How the instances of one class are taken apart and put together."""

    code = codes.RECORD
    allows_extra = False
    is_passive = False
    """Whether building an instance only sets its fields, with no check or hook of the user's."""

    def __init__(self, cls: Any, fields: list[Field], declared: bool = True) -> None:
        self.cls = cls
        self.name = short_name(cls)
        self.fields = {field.name: field for field in fields}
        self.is_pydantic = hasattr(cls, "__pydantic_validator__")
        self._declared = declared
        self._stored_name = self.name

    def take_apart(self, value: Any) -> Named:
        if not self._declared:
            self._refuse_undeclared(value)
        data = {}
        for name, field in self.fields.items():
            try:
                data[name] = getattr(value, name)
            except AttributeError:
                if field.required:
                    raise Misfit(f"has no value for its field {name!r}") from None
        return Named(self.code, self._stored_name, data)

    def _refuse_undeclared(self, value: Any) -> None:
        for name in getattr(value, "__dict__", ()):
            cached = isinstance(getattr(self.cls, name, None), functools.cached_property)
            if name not in self.fields and not cached and name != "__orig_class__":
                raise Misfit(
                    f"has the attribute {name!r}, which would be lost "
                    f"because {self.name} does not declare it as a field"
                )

    def restore(self, values: dict[str, Any], unset: list[str] | None) -> Any:
        return self.construct(values)

    def construct(self, values: dict[str, Any]) -> Any:
        return self.cls(**values)


class _NamedTuple(Layout):
    code = codes.NAMED_TUPLE

    def __init__(self, cls: Any) -> None:
        defaults = getattr(cls, "_field_defaults", {})
        fields = [
            Field(name, name not in defaults, defaults.get(name, ...) is None, name)
            for name in cls._fields
        ]
        super().__init__(cls, fields, declared=False)
        self._defaults = defaults

    def restore(self, values: dict[str, Any], unset: list[str] | None) -> Any:
        values = self._defaults | values
        return tuple.__new__(self.cls, [values[name] for name in self.fields])


class _Dataclass(Layout):
    def __init__(self, cls: Any) -> None:
        self._specs = dataclasses.fields(cls)
        fields = [
            Field(spec.name, spec.init and not _has_default(spec), spec.default is None, spec.name)
            for spec in self._specs
        ]
        super().__init__(cls, fields, "__dataclass_fields__" in vars(cls))
        self._in_init = {spec.name for spec in self._specs if spec.init}
        try:
            signature_of(cls).bind(**dict.fromkeys(self._in_init))
            self._callable = True
        except (TypeError, ValueError):  # It has an InitVar, or an __init__ of its own.
            self._callable = False
        # An `__init__` that `dataclass` has written comes from no file.
        code = getattr(cls.__init__, "__code__", None)
        is_generated = code is not None and code.co_filename == "<string>"
        has_hooks = self.is_pydantic or hasattr(cls, "__post_init__")
        self.is_passive = self._declared and self._callable and is_generated and not has_hooks
        sets_as_given = cls.__dataclass_params__.frozen or cls.__setattr__ is object.__setattr__
        takes_all = len(self._in_init) == len(fields)
        self._is_restored_by_init = self.is_passive and sets_as_given and takes_all

    def restore(self, values: dict[str, Any], unset: list[str] | None) -> Any:
        if self._is_restored_by_init:
            return self.cls(**values)
        if self._callable:
            try:
                return _assign(self.construct(values), values)
            except ValueError:
                if not self.is_pydantic:  # Its validators need not take their own output.
                    raise
        instance = object.__new__(self.cls)
        for spec in self._specs:
            if spec.name not in values and _has_default(spec):
                factory = spec.default_factory
                default = spec.default if factory is dataclasses.MISSING else factory()
                object.__setattr__(instance, spec.name, default)
        return _assign(instance, values)

    def construct(self, values: dict[str, Any]) -> Any:
        if values.keys() <= self._in_init:
            return self.cls(**values)
        instance = self.cls(**{name: values[name] for name in values if name in self._in_init})
        return _assign(instance, {n: v for n, v in values.items() if n not in self._in_init})


def _has_default(spec: dataclasses.Field[Any]) -> bool:
    missing = dataclasses.MISSING
    return spec.default is not missing or spec.default_factory is not missing


class _Attrs(Layout):
    def __init__(self, cls: Any) -> None:
        self._specs = attrs.fields(cls)
        fields = [
            Field(
                spec.name,
                spec.init and spec.default is attrs.NOTHING,
                spec.default is None,
                spec.alias,
                spec.converter is not None,
            )
            for spec in self._specs
        ]
        super().__init__(cls, fields, "__attrs_attrs__" in vars(cls))
        self._in_init = {spec.name: spec.alias for spec in self._specs if spec.init}
        self._validated = [spec for spec in self._specs if spec.validator is not None]
        self._post_init = getattr(cls, "__attrs_post_init__", None)
        self.is_passive = self._declared and not self._validated and self._post_init is None

    def restore(self, values: dict[str, Any], unset: list[str] | None) -> Any:
        # The constructor would run the converters, and many cannot take their own output.
        instance = _assign(object.__new__(self.cls), values)
        if self.cls.__hash__ is not None:
            # With cache_hash=True, __hash__ expects the constructor to have cleared this.
            code = getattr(self.cls.__hash__, "__code__", None)
            if code is not None and _HASH_CACHE in code.co_names:
                object.__setattr__(instance, _HASH_CACHE, None)
        for spec in self._specs:
            if spec.name not in values and spec.default is not attrs.NOTHING:
                object.__setattr__(instance, spec.name, _attrs_default(spec, instance))
        for spec in self._validated:
            if hasattr(instance, spec.name):
                spec.validator(instance, spec, getattr(instance, spec.name))
        if self._post_init is not None:
            self._post_init(instance)
            _assign(instance, values)
        return instance

    def construct(self, values: dict[str, Any]) -> Any:
        in_init = self._in_init
        instance = self.cls(**{in_init[name]: values[name] for name in values if name in in_init})
        return _assign(instance, {n: v for n, v in values.items() if n not in in_init})


_HASH_CACHE = "_attrs_cached_hash"


def _attrs_default(spec: Any, instance: Any) -> Any:
    value = spec.default
    if isinstance(value, attrs.Factory):  # type: ignore[arg-type]
        value = value.factory(instance) if value.takes_self else value.factory()
    converter: Any = spec.converter
    if isinstance(converter, attrs.Converter):
        wrapper: Any = converter
        extra = [instance] * wrapper.takes_self + [spec] * wrapper.takes_field
        return wrapper.converter(value, *extra)
    return value if converter is None else converter(value)


class Model(Layout):
    """A pydantic model."""

    def __init__(self, cls: Any) -> None:
        fields = [
            Field(name, spec.is_required(), spec.default is None, _model_alias(name, spec))
            for name, spec in cls.model_fields.items()
        ]
        super().__init__(cls, fields)
        self.allows_extra = cls.model_config.get("extra") == "allow"
        self.is_root = bool(cls.__pydantic_root_model__)
        generic = cls.__pydantic_generic_metadata__
        if generic["origin"] or generic["parameters"]:
            self._stored_name = cls.__name__ if generic["origin"] else f"{self.name}[]"

    def take_apart(self, value: Any) -> Named:
        record = super().take_apart(value)
        given = value.__pydantic_fields_set__
        if not given.issuperset(record.data):
            record.unset = [name for name in record.data if name not in given]
        if value.__pydantic_extra__:
            record.data.update(value.__pydantic_extra__)
        return record

    def restore(self, values: dict[str, Any], unset: list[str] | None) -> Any:
        if self.cls.model_config.get("use_enum_values"):
            values = {n: v.value if isinstance(v, enum.Enum) else v for n, v in values.items()}
        instance = self.cls.model_construct(_fields_set=set(values) - set(unset or ()), **values)
        if self.cls.__private_attributes__:  # They are not stored, and these often compute them.
            for validator in self.cls.__pydantic_decorators__.model_validators.values():
                takes_only_self = len(signature_of(validator.func).parameters) == 1
                if validator.info.mode == "after" and takes_only_self:
                    validator.func(instance)
        vars(instance).update({name: values[name] for name in values if name in self.fields})
        return instance

    def is_default(self, name: str, value: Any) -> bool:
        """Whether `value` is the default of that field."""
        return name in self.fields and same(self.cls.model_fields[name].default, value)


def _model_alias(name: str, spec: Any) -> str:
    choices = getattr(spec.validation_alias, "choices", [spec.validation_alias])
    return next((choice for choice in choices if isinstance(choice, str)), name)


def _assign(instance: Any, values: dict[str, Any]) -> Any:
    for name, value in values.items():
        object.__setattr__(instance, name, value)
    return instance


@functools.lru_cache(maxsize=1024)
def layout_of(cls: type) -> Layout | None:
    """Return the layout of a record class, and None for any other class."""
    if issubclass(cls, tuple):
        return _NamedTuple(cls) if hasattr(cls, "_fields") else None
    if issubclass(cls, _OPAQUE):
        return None
    # No model can exist before its base class is loaded, so pydantic is never imported here.
    base_model = getattr(sys.modules.get("pydantic.main"), "BaseModel", None)
    if base_model is not None and base_model in cls.__mro__[1:]:
        return Model(cls)
    for base in cls.__mro__:
        if "__attrs_attrs__" in vars(base):
            return _Attrs(cls)
        if "__dataclass_fields__" in vars(base):
            return _Dataclass(cls)
    return None


def take_apart(value: Any) -> Named | None:
    """Return the class name and fields of a record, and None for anything else."""
    cls: Any = type(value)
    layout = layout_of(cls)
    return None if layout is None else layout.take_apart(value)


def family(cls: type) -> Iterator[type]:
    """Yield `cls` and its loaded subclasses, each class's in the order they were defined."""
    pending, seen = [cls], set()
    while pending:
        member = pending.pop()
        if id(member) not in seen:
            seen.add(id(member))
            yield member
            pending += reversed(type.__subclasses__(member))
