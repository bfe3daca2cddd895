"""Reading a stored value as what an annotation asks for."""

from __future__ import annotations

import dataclasses
import inspect
import types
import typing
from collections import Counter, OrderedDict, abc, defaultdict, deque
from collections.abc import Callable, Mapping
from datetime import date, datetime
from typing import Any, ForwardRef, TypeVar, get_args, get_origin

import attrs

from aion_actors.model import pydantic_types, shape_basics as basics, shape_pydantic
from aion_actors.model.caching import by_annotation
from aion_actors.model.codec import TOO_DEEP_TO_READ, decode
from aion_actors.model.errors import InvalidValue
from aion_actors.model.hints import Names, annotations_of, text_of, type_parameters
from aion_actors.model.misfits import Misfit
from aion_actors.model.other_types import registration_of
from aion_actors.model.record_classes import Model, layout_of
from aion_actors.model.shape_basics import ANY, Shape
from aion_actors.model.shape_classes import class_shape, typed_dict
from aion_actors.model.value_format import LEAVES, RECORD, Named, Secret
from aion_actors.model.value_tree import load, plain

_SEQUENCES = (list, tuple, str, bytes)
_ITERABLES = (*_SEQUENCES, set, frozenset, dict)
_COLLECTIONS: dict[type, tuple[type, ...]] = {
    list: (list,),
    set: (set,),
    frozenset: (frozenset,),
    abc.MutableSequence: (list,),
    abc.MutableSet: (set,),
    abc.Set: (set, frozenset),
    abc.Sequence: _SEQUENCES,
    abc.Reversible: (*_SEQUENCES, dict),
    abc.Collection: _ITERABLES,
    abc.Container: _ITERABLES,
    abc.Iterable: _ITERABLES,
}
_MAPPINGS = (dict, abc.Mapping, abc.MutableMapping)
_LOOKALIKES: dict[type, type] = {deque: list, Counter: dict, OrderedDict: dict, defaultdict: dict}
# What some of pydantic's types are once validated. A moment in the future does not stay there.
_ONCE_VALIDATED: dict[str, Any] = {
    "FutureDate": date,
    "FutureDatetime": datetime,
    "Json": Any,
    "PastDate": date,
    "PastDatetime": datetime,
}
_SCALARS = {cls: basics.scalar(cls) for cls in LEAVES}

# Matched by name, since typing_extensions has its own copies of some.
_WRAPPERS = {"Annotated", "ClassVar", "Final", "NotRequired", "ReadOnly", "Required"}


@by_annotation
def reader(annotation: Any) -> Callable[[bytes], Any]:
    """Return a function that reads stored bytes as `annotation`, or raises `InvalidValue`."""
    return reader_of(Scope(Names()).shape(annotation), "value")


def reader_of(shape: Shape, root: str) -> Callable[[bytes], Any]:
    """Return a function that reads stored bytes as `shape`. Errors call the value `root`."""
    if shape is ANY:
        return decode
    exact, flat = shape.exact, shape.flat

    def read(data: bytes) -> Any:
        if flat is not None and (record := flat.read(data)) is not None:
            return record
        node = load(data)
        return node if type(node) in exact else rebuild(shape, node, root)

    return read


def rebuild(shape: Shape, node: Any, root: str) -> Any:
    """Return the value of a tree, or raise `InvalidValue` with a path that starts at `root`."""
    try:
        return shape.rebuild(node)
    except Misfit as misfit:
        raise misfit.refusal(root) from misfit.__cause__
    except RecursionError:
        raise InvalidValue(f"{root} {TOO_DEEP_TO_READ}") from None


@attrs.frozen
class Scope:
    """Turns the annotations of one definition into shapes."""

    names: Names
    variables: Mapping[Any, Shape] = attrs.field(factory=dict)
    """What each type variable, and `Self`, stands for."""
    classes: dict[Any, Shape] = attrs.field(factory=dict)
    """Shared with every scope that is reached from here, so that a recursive class ends."""
    expanding: Mapping[Any, list[Shape]] = attrs.field(factory=dict)
    """The aliases that this annotation is inside of, each with a place for its finished shape."""
    checks: bool = False
    """Whether values have yet to be validated, so that `Annotated` constraints apply."""
    met: set[str] = attrs.field(factory=set)
    """Gains "class" and "constraint" when an annotation has one, which may change a value."""

    def shape(self, hint: Any) -> Shape:
        """Return the shape of an annotation. One that cannot be checked gives plain data."""
        if isinstance(hint, ForwardRef):
            return self._for(hint)._text(text_of(hint))
        if isinstance(hint, str):
            return self._text(hint)
        if hint is None:
            return _SCALARS[type(None)]
        if isinstance(hint, TypeVar) or hint is typing.Self:
            return self.variables.get(hint, ANY)
        if hint is typing.LiteralString:
            return _SCALARS[str]
        if isinstance(hint, dataclasses.InitVar):
            return self.shape(hint.type)
        origin, args = get_origin(hint) or hint, get_args(hint)
        if args and _form(origin) in _WRAPPERS:
            inner = self.shape(args[0])
            if self.checks and any(map(pydantic_types.is_constraint, args[1:])):
                self.met.add("constraint")
                return shape_pydantic.constrained(hint, inner)
            return inner
        if args and _form(origin) == "Literal":
            return basics.literal(args, [self.shape(type(choice)) for choice in args])
        if args and (origin is typing.Union or origin is types.UnionType):
            return basics.union(map(self.shape, args))
        if type(origin).__name__ == "TypeAliasType":
            return self._alias(origin, tuple(map(self.shape, args)))
        if isinstance(origin, type):
            return self._class(origin, hint, args)
        return self.shape(hint.__supertype__) if hasattr(hint, "__supertype__") else ANY

    def _for(self, reference: ForwardRef) -> Scope:
        module = reference.__forward_module__
        if module is None or module == self.names.module.get("__name__"):
            return self
        return attrs.evolve(self, names=self.names.in_module(module, {}))

    def _text(self, text: str) -> Shape:
        try:
            hint = self.names.evaluate(text)
        except Exception as error:
            return self._retried(text, basics.unresolved(text, error))
        return self._expand((text, id(self.names.module)), text, hint)

    def _retried(self, text: str, unresolved: Shape) -> Shape:
        """The first use may come while the module that defines the name is still loading."""
        found: list[Shape] = []

        def rebuild(node: Any) -> Any:
            if not found:
                try:
                    self.names.evaluate(text)
                except Exception:
                    return unresolved.rebuild(node)
                found.append(self._text(text))
            return found[0].rebuild(node)

        return Shape(text, rebuild, exact=LEAVES)

    def _alias(self, alias: Any, args: tuple[Shape, ...]) -> Shape:
        try:
            hint = alias.__value__
        except Exception as error:
            return basics.unresolved(alias.__name__, error)
        own = {alias.__name__: alias, **type_parameters(alias)}
        scope = attrs.evolve(
            self,
            names=self.names.in_module(alias.__module__, own),
            variables=dict(zip(alias.__type_params__, args, strict=False)),
        )
        return scope._expand((alias, tuple(arg.label for arg in args)), alias.__name__, hint)

    def _expand(self, key: Any, label: str, hint: Any) -> Shape:
        if key in self.expanding:
            outer = self.expanding[key]
            return Shape(label, lambda node: outer[0].rebuild(node))
        place: list[Shape] = []
        place.append(attrs.evolve(self, expanding={**self.expanding, key: place}).shape(hint))
        return place[0]

    def _class(self, cls: type, hint: Any, args: tuple[Any, ...]) -> Shape:
        if cls is Secret or pydantic_types.is_secret(cls):
            return self._secret(cls, hint, args)
        if cls in _SCALARS:
            return _SCALARS[cls]
        if (
            cls.__module__ == "pydantic.types"
            and cls.__name__ in _ONCE_VALIDATED
            and not self.checks
        ):
            return self.shape(_ONCE_VALIDATED[cls.__name__])
        if cls in _LOOKALIKES and registration_of(cls) is None:
            args = (*args, Any) if cls is Counter else args
            return basics.lookalike(cls, self._class(_LOOKALIKES[cls], hint, args))
        if cls in _COLLECTIONS:
            item = self.shape(args[0]) if args else ANY
            return basics.collection(cls.__name__, item, _COLLECTIONS[cls])
        if cls in _MAPPINGS:
            key, item = map(self.shape, args) if len(args) == 2 else (ANY, ANY)
            return basics.mapping(cls.__name__, key, item)
        if cls is tuple:
            if args[1:] == (...,):
                return basics.collection("tuple", self.shape(args[0]), [tuple])
            if not hasattr(hint, "__args__") or any(map(_is_unpacked, args)):
                return basics.collection("tuple", ANY, [tuple])
            return basics.fixed_tuple([self.shape(arg) for arg in args])
        if args and cls in (abc.Awaitable, abc.Coroutine):
            return self.shape(args[-1])
        if cls in (object, Any, inspect.Parameter.empty) or getattr(cls, "_is_protocol", False):
            return ANY
        return self._user_class(cls, tuple(map(self.shape, args)))

    def _secret(self, cls: type, hint: Any, args: tuple[Any, ...]) -> Shape:
        self.met.add("class")
        if cls is not Secret:
            return shape_pydantic.secret(
                cls.__name__, lambda n: pydantic_types.load(hint, plain(n))
            )
        inner = self.shape(args[0]) if args else ANY
        return shape_pydantic.secret("Secret", lambda node: Secret(inner.rebuild(node)))

    def _user_class(self, cls: type, args: tuple[Shape, ...]) -> Shape:
        self.met.add("class")
        shape = self.classes.get((cls, args, self.checks))
        if shape is not None:
            return shape
        if issubclass(cls, dict) and hasattr(cls, "__required_keys__"):
            shape = typed_dict(cls.__name__, lambda: self._keys(cls, args))
        else:
            shape = class_shape(
                cls,
                lambda stored: self._fields(cls, args, stored),
                lambda sub, node: self._subclass(sub, node, cls, args),
                is_open=not args and bool(shape_pydantic.model_parameters(cls)),
            )
        return self.classes.setdefault((cls, args, self.checks), shape)

    def _subclass(self, sub: type, node: Named, cls: type, args: tuple[Shape, ...]) -> Shape:
        """Return the shape that reads `node` as `sub`, where the annotation asks for `cls`."""
        if not isinstance(layout_of(sub), Model):
            return self._user_class(sub, _inherited_arguments(sub, cls, args))
        sub = shape_pydantic.with_arguments_of(cls, sub)
        count = len(shape_pydantic.model_parameters(sub))
        if not count or node.code != RECORD or node.full_name == node.name:
            return self._user_class(sub, ())
        if (sub, "variable") not in self.classes:
            near = (sub.__module__, self.names.module.get("__name__"))
            self.classes[sub, "variable"] = shape_pydantic.any_loaded(self.shape, near)
        return self._user_class(sub, (self.classes[sub, "variable"],) * count)

    def inside(self, cls: type, args: tuple[Shape, ...] = ()) -> dict[type, Scope]:
        """Return the scope of the body of `cls` and of each of its bases."""
        arguments = {cls: args}
        scopes = {}
        itself = {
            typing.Self: Shape(cls.__name__, lambda n: self._user_class(cls, args).rebuild(n))
        }
        for owner in cls.__mro__:
            given = zip(_parameters(owner), arguments.get(owner, ()), strict=False)
            variables = {**itself, **dict(given)}
            scope = Scope(self.names.in_class(owner), variables, self.classes, checks=self.checks)
            scopes[owner] = scope
            for base in vars(owner).get("__orig_bases__", ()):
                if isinstance(origin := get_origin(base), type):
                    arguments.setdefault(origin, tuple(map(scope.shape, get_args(base))))
        return scopes

    def _fields(self, cls: Any, args: tuple[Shape, ...], stored: bool) -> dict[str, Shape]:
        layout = layout_of(cls)
        # The fields of an instance have been validated, and pydantic validates those of its own.
        checks = self.checks and not stored and not (layout and layout.is_pydantic)
        scopes = attrs.evolve(self, checks=checks).inside(cls, args)
        shapes = {}
        for name, field in layout.fields.items() if layout else ():
            owner = next((base for base in scopes if name in annotations_of(base)), None)
            scope = scopes[owner or cls]
            if isinstance(layout, Model):
                # pydantic has put an inherited field in terms of this class's type variables.
                hint = cls.model_fields[name].annotation
                scope = attrs.evolve(scope, variables=scopes[cls].variables)
            elif owner is not None:
                hint = annotations_of(owner)[name]
            else:
                spec = attrs.fields_dict(cls).get(name) if attrs.has(cls) else None
                hint = Any if spec is None or spec.type is None else spec.type
            shape = scope.shape(hint)
            shapes[name] = basics.or_none(shape) if field.defaults_to_none else shape
        return shapes

    def _keys(self, cls: Any, args: tuple[Shape, ...]) -> tuple[dict[str, Shape], set[str]]:
        scope = self.inside(cls, args)[cls]
        shapes = {}
        required = set(cls.__required_keys__)
        for key, hint in annotations_of(cls).items():
            shapes[key] = scope.shape(hint)
            if isinstance(hint, ForwardRef):  # TypedDict does not look inside a string.
                words = [part.rpartition(".")[2] for part in text_of(hint).split("[")[:-1]]
                if "NotRequired" in words:
                    required.discard(key)
                elif "Required" in words:
                    required.add(key)
        return shapes, required


def _form(origin: Any) -> str | None:
    if getattr(origin, "__module__", None) in ("typing", "typing_extensions"):
        return getattr(origin, "_name", None) or getattr(origin, "__name__", None)
    return None


def _is_unpacked(hint: Any) -> bool:
    return getattr(hint, "__unpacked__", False) is True or _form(get_origin(hint)) == "Unpack"


def _parameters(cls: type) -> tuple[Any, ...]:
    parameters = shape_pydantic.model_parameters(cls) or vars(cls).get("__parameters__", ())
    return parameters if isinstance(parameters, tuple) else ()


def _inherited_arguments(sub: type, cls: type, args: tuple[Shape, ...]) -> tuple[Shape, ...]:
    """Return the arguments of ``Sub[T]`` where it stands in for ``Base[int]``."""
    known: dict[Any, Shape] = {}
    for owner in reversed(sub.__mro__):
        for base in vars(owner).get("__orig_bases__", ()):
            origin = get_origin(base)
            if origin is not None and cls in getattr(origin, "__mro__", ()):
                given = args if origin is cls else [known.get(p, ANY) for p in _parameters(origin)]
                pairs = zip(get_args(base), given, strict=False)
                known |= {arg: shape for arg, shape in pairs if isinstance(arg, TypeVar)}
    return tuple(known.get(parameter, ANY) for parameter in _parameters(sub))
