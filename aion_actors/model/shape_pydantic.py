"""The shapes that pydantic has a part in: constraints, secrets and generic models."""

from __future__ import annotations

import contextlib
import enum
import functools
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from aion_actors.model import pydantic_types, value_format as codes
from aion_actors.model.misfits import Misfit
from aion_actors.model.other_types import registration_named
from aion_actors.model.record_classes import family, layout_of
from aion_actors.model.shape_basics import ANY, Shape, collection, mapping
from aion_actors.model.value_format import LEAVES, Named, Secret
from aion_actors.model.value_tree import named_within, plain


def constrained(hint: Any, inner: Shape) -> Shape:
    """Return the shape of an `Annotated` whose metadata pydantic applies. `inner` is its type's."""

    @functools.cache
    def validators() -> tuple[pydantic_types.Validate | None, pydantic_types.Validate | None]:
        whole = pydantic_types.validator(hint)
        return whole, whole or pydantic_types.constraints_validator(hint.__metadata__)

    def rebuild(node: Any) -> Any:
        whole, after = validators()
        if whole is None or any(named_within(node)):
            value = inner.rebuild(node)
            return value if after is None else after(value)
        try:
            return whole(plain(node))
        except Misfit:
            with contextlib.suppress(Misfit):  # It may be in a spelling of ours, such as "1h".
                return whole(inner.rebuild(node))
            raise

    return Shape(inner.label, rebuild, inner.native)


def secret(label: str, build: Callable[[Any], Any]) -> Shape:
    """Return the shape of a secret. `build` makes one of what it hides, given masked or not."""

    def rebuild(node: Any) -> Any:
        try:
            return build(node.get_secret_value() if type(node) is Secret else node)
        except Misfit:
            raise Misfit(f"is not a valid {label}") from None  # The reason may show the value.

    return Shape(label, rebuild, [Secret])


def _generic(cls: type, part: str) -> Any:
    return getattr(cls, "__pydantic_generic_metadata__", {}).get(part)


def generic_origin(cls: type) -> type:
    """Return ``Page`` for ``Page[Cat]``, which pydantic makes a class of its own."""
    return _generic(cls, "origin") or cls


def model_parameters(cls: type) -> tuple[Any, ...]:
    """Return the type variables that a model leaves open."""
    return _generic(cls, "parameters") or ()


def with_arguments_of(base: type, sub: Any) -> type:
    """Return ``Sub[Cat]`` for the generic model ``Sub``, where it stands in for ``Base[Cat]``."""
    origin, parameters = generic_origin(base), model_parameters(sub)
    if origin is base or not parameters:
        return sub  # type: ignore[no-any-return]
    known = dict(zip(model_parameters(origin), _generic(base, "args"), strict=False))
    for owner in reversed(sub.__mro__):
        if owner is not base and _generic(owner, "origin") and issubclass(owner, origin):
            # A base such as Base[U] gives the variable another name.
            names = zip(
                model_parameters(generic_origin(owner)), _generic(owner, "args"), strict=False
            )
            known = {new: known[old] for old, new in names if old in known and type(new) is TypeVar}
    try:
        return sub[tuple(known.get(each, each) for each in parameters)]  # type: ignore[no-any-return]
    except TypeError as error:
        raise Misfit(f"cannot be a {base.__name__} ({error})") from None


def any_loaded(shape_of: Callable[[type], Shape], near: Collection[object]) -> Shape:
    """Return the shape of a type variable that the sender has filled in and the receiver has not.

    Each instance is rebuilt as the loaded class of its name, from one of the modules `near` if
    there is one there.
    """
    found: dict[str, list[type]] = {}

    def rebuild(node: Any) -> Any:
        kind = type(node)
        if kind is dict:
            return mapping("dict", shape, shape).rebuild(node)
        if kind in (list, tuple, set, frozenset):
            return collection(kind.__name__, shape, [kind]).rebuild(node)
        if kind is not Named or not node.name or registration_named(node.name):
            return ANY.rebuild(node)
        classes = found[node.name] = found.get(node.name) or _classes_named(node, near)
        fits, misfit = {}, Misfit(f"is an instance of {node.name}, and no such class is loaded")
        for cls in classes:
            try:
                fits[cls.__module__] = shape_of(cls).rebuild(node)
            except Misfit as error:
                misfit = error
        if len(fits) > 1:
            raise Misfit(f"may be the {node.name} of {' or of '.join(fits)}; annotate which")
        for fit in fits.values():
            return fit
        raise misfit

    shape = Shape("Any", rebuild, exact=LEAVES)
    return shape


def _classes_named(node: Named, near: Collection[object]) -> list[type]:
    classes = [cls for cls in family(object) if cls.__name__ == node.name]
    if node.code != codes.INSTANCE:
        classes = [*filter(layout_of, classes), *(c for c in classes if issubclass(c, enum.Enum))]
    return [cls for cls in classes if cls.__module__ in near] or classes
