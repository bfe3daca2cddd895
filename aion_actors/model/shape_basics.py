"""Shapes, which check a tree and rebuild a value from it: scalars, collections and unions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import timedelta
from decimal import Decimal
from typing import Any

from aion_actors.model.flat_records import FlatRecord
from aion_actors.model.misfits import Misfit, brief
from aion_actors.model.other_types import FACTORIES
from aion_actors.model.spelling import as_key, spelt
from aion_actors.model.value_format import LEAVES, Named
from aion_actors.model.value_tree import bare, describe, distinct, named_within, plain


class Shape:
    """What one annotation asks for."""

    __slots__ = ("class_name", "exact", "flat", "is_literal", "label", "native", "rebuild")

    def __init__(
        self,
        label: str,
        rebuild: Callable[[Any], Any],
        native: Iterable[type] = (),
        exact: Iterable[type] = (),
        class_name: str | None = None,
        is_literal: bool = False,
        flat: FlatRecord | None = None,
    ) -> None:
        self.label = label
        self.rebuild = rebuild
        # The types of node that it takes without conversion. A union tries such members first.
        self.native = frozenset(native)
        # The types of node that `rebuild` would return untouched, so that the call can be skipped.
        self.exact = frozenset(exact)
        self.class_name = class_name
        self.is_literal = is_literal
        self.flat = flat


ANY = Shape("Any", plain, exact=LEAVES)


def mismatch(node: Any, label: str) -> Misfit:
    """Return the misfit for a node that is given for a scalar, and is of the wrong type."""
    return Misfit(f"should be {label}, but is {describe(node)}")


def wrong_form(node: Any, label: str) -> Misfit:
    """Like `mismatch`, for a record or a collection. It hides the value, which may hold secrets."""
    if node is None or type(node) is Named:
        return mismatch(node, label)
    length = "" if type(node) in LEAVES else f" and length {len(node)}"
    return Misfit(f"should be {label}, but is of type {type(node).__name__}{length}")


def scalar(cls: type) -> Shape:
    """Return the shape of one of the `LEAVES`."""
    label = "None" if cls is type(None) else cls.__name__

    def rebuild(node: Any) -> Any:
        value = bare(node)
        if isinstance(value, cls) and (cls is bool or type(value) is not bool):
            return value
        if cls is float and type(value) is int:
            if value.bit_length() < 1024 and float(value) == value:
                return float(value)
            raise Misfit(f"should be float, and no float is exactly {brief(value)}")
        if (read := spelt(cls, node)) is not None:
            return read
        if cls is Decimal and type(value) is float:
            raise Misfit(f'should be Decimal, but is a float; in JSON, write "{value}" in quotes')
        raise mismatch(node, label)

    return Shape(label, rebuild, [cls], [cls])


def unresolved(text: str, error: Exception) -> Shape:
    """Return the shape of an annotation that cannot be evaluated."""
    reason = f"{type(error).__name__}: {error}"

    def rebuild(node: Any) -> Any:
        for record in named_within(node):
            raise Misfit(
                f"holds an instance of {record.name}, which cannot be rebuilt because the "
                f"annotation {text!r} cannot be resolved ({reason}); define or import its names "
                "at the top level of the module, outside `if TYPE_CHECKING`"
            )
        return plain(node)

    return Shape(text, rebuild, exact=LEAVES)


def or_none(shape: Shape) -> Shape:
    """Let None through as well, for the likes of ``limit: int = None``."""
    if type(None) in shape.exact:
        return shape
    return Shape(
        shape.label,
        lambda node: None if node is None else shape.rebuild(node),
        exact=shape.exact | {type(None)},
    )


def _each(shape: Shape, nodes: Iterable[Any], step: Callable[[int], str]) -> list[Any]:
    values: list[Any] = []
    rebuild, exact = shape.rebuild, shape.exact
    try:
        for node in nodes:
            values.append(node if type(node) in exact else rebuild(node))
    except Misfit as misfit:
        misfit.at(step(len(values)))
        raise
    return values


def _members(shape: Shape, nodes: Collection[Any]) -> list[Any]:
    return distinct(nodes, _each(shape, nodes, lambda index: f"{{{brief(list(nodes)[index])}}}"))


def collection(name: str, item: Shape, native: Collection[type]) -> Shape:
    """Return the shape of a collection of `item`s that may be any of the `native` types."""
    label = name if item is ANY else f"{name}[{item.label}]"
    wants_tuple = list not in native and tuple in native

    def rebuild(node: Any) -> Any:
        items = node if type(node) is list else bare(node)
        kind = type(items)
        if wants_tuple and kind is list:
            items, kind = tuple(items), tuple
        if kind is list and list not in native and (set in native or frozenset in native):
            return _set_of(set if set in native else frozenset, item, items)
        if kind not in native:
            raise wrong_form(node, label)
        if kind is dict:
            return mapping(name, item, ANY).rebuild(items)
        if item.exact.issuperset(map(type, items)):
            return items
        if kind is list or kind is tuple:
            return kind(_each(item, items, "[{}]".format))
        if kind is set or kind is frozenset:
            return kind(_members(item, items))
        raise wrong_form(node, label)

    return Shape(label, rebuild, native)


def _set_of(kind: type, item: Shape, nodes: list[Any]) -> Any:
    """JSON has no sets, so a list will do if no item is lost."""
    try:
        members = kind(_each(item, nodes, "[{}]".format))
    except TypeError:
        raise Misfit("has an item that cannot be in a set") from None
    if len(members) < len(nodes):
        raise Misfit("has an item twice, and a set would lose one")
    return members


def fixed_tuple(shapes: Sequence[Shape]) -> Shape:
    """Return the shape of a tuple with one shape for each place."""
    label = f"tuple[{', '.join(shape.label for shape in shapes) or '()'}]"

    def rebuild(node: Any) -> Any:
        items = bare(node)
        if type(items) not in (tuple, list) or len(items) != len(shapes):
            raise wrong_form(node, label)
        values: list[Any] = []
        try:
            for shape, item in zip(shapes, items, strict=True):
                values.append(shape.rebuild(item))
        except Misfit as misfit:
            misfit.at(f"[{len(values)}]")
            raise
        return tuple(values)

    return Shape(label, rebuild, [tuple])


def mapping(name: str, key: Shape, item: Shape) -> Shape:
    """Return the shape of a dict."""
    label = name if key is item is ANY else f"{name}[{key.label}, {item.label}]"

    def rebuild(node: Any) -> Any:
        entries = node if type(node) is dict else bare(node)
        if type(entries) is not dict:
            raise wrong_form(node, label)
        if int in key.exact and str not in key.exact and str in map(type, entries):
            # The keys of a JSON object are text.
            numbered = {as_key(each): value for each, value in entries.items()}
            entries = numbered if len(numbered) == len(entries) else entries
        keys = entries if key.exact.issuperset(map(type, entries)) else _members(key, entries)
        if keys is entries and item.exact.issuperset(map(type, entries.values())):
            return entries
        values = _each(item, entries.values(), lambda index: f"[{brief(list(keys)[index])}]")
        return dict(zip(keys, values, strict=True))

    return Shape(label, rebuild, [dict])


def lookalike(cls: type, builtin: Shape) -> Shape:
    """Return the shape of a collection that is stored as a list or a dict, such as a `deque`."""

    def rebuild(node: Any) -> Any:
        if cls is not defaultdict:
            return cls(builtin.rebuild(node))
        factory = node.full_name.partition("[")[2][:-1] if type(node) is Named else None
        if factory not in FACTORIES:
            raise Misfit(
                "should be a defaultdict whose factory is a built-in type, such as list; "
                "annotate it as a dict to take any other"
            )
        return defaultdict(FACTORIES[factory], builtin.rebuild(node))

    return Shape(cls.__name__, rebuild)


def literal(choices: Sequence[Any], shapes: Sequence[Shape]) -> Shape:
    """Return the shape of a `Literal`, given the shape of each choice's class."""
    label = " or ".join(map(repr, choices))
    known = {(type(choice), choice) for choice in choices}

    def rebuild(node: Any) -> Any:
        if type(node) is str and (str, node) in known:
            return node
        for choice, shape in zip(choices, shapes, strict=True):
            try:
                if shape.rebuild(node) == choice:
                    return choice
            except Misfit:
                continue
        raise mismatch(node, label)

    native = {kind for shape in shapes for kind in shape.native}
    return Shape(label, rebuild, native, is_literal=True)


def union(members: Iterable[Shape]) -> Shape:
    """Return the shape of a union.

    ``A | B`` equals ``B | A``, and typing's caches swap one for the other, so the order in which
    the members were written must not decide anything.
    """
    ordered = sorted(members, key=lambda member: (member.label == "None", member.label))
    label = " | ".join(member.label for member in ordered)
    checked = [member for member in ordered if member.exact != LEAVES]
    unchecked = [member for member in ordered if member.exact == LEAVES]
    exact = frozenset().union(*(member.exact for member in ordered))
    names = [member.class_name for member in checked]
    by_name = {m.class_name: m for m in checked if names.count(m.class_name) == 1}

    def rebuild(node: Any) -> Any:
        kind = type(node)
        if kind in exact:
            return node
        if kind is Named and node.name in by_name:
            return by_name[node.name].rebuild(node)
        misfits: list[Misfit] = []
        for native in (True, False):
            fits = []
            for member in checked:
                if (kind in member.native) is native:
                    try:
                        fits.append(member.rebuild(node))
                    except Misfit as misfit:
                        misfits.append(misfit)
                    if fits and native and kind is not Named:
                        break
            if len(fits) > 1:
                best = max(_closeness(fit, node) for fit in fits)
                fits = [fit for fit in fits if _closeness(fit, node) == best]
            if len(set(map(type, fits))) > 1:
                fitting = " and ".join(type(fit).__qualname__ for fit in fits)
                raise Misfit(f"fits {fitting} alike; a Literal field would tell them apart")
            if fits:
                return fits[0]
            if unchecked:
                return unchecked[0].rebuild(node)
        # A member that objected to more than the type is the one that the sender meant.
        near = [m for m in misfits if m.steps or not m.problem.startswith("should be ")]
        if near:
            raise max(near, key=lambda misfit: len(misfit.steps))
        is_scalar = all(member.native and member.native <= LEAVES for member in checked)
        raise mismatch(node, label) if is_scalar else wrong_form(node, label)

    return Shape(label, rebuild, {kind for member in ordered for kind in member.native}, exact)


def _closeness(fit: Any, node: Any) -> tuple[int, int]:
    """Rank what the members of a union have made of a node: the less they changed, the higher."""
    data = bare(node)
    if type(data) is not dict:
        return (0, -1 if type(fit) is timedelta else 0)  # Any number would do for a duration.
    # A model may ignore keys that it does not know, and may turn "1" into 1.
    used = len(getattr(fit, "model_fields_set", data))
    return used, sum(type(getattr(fit, str(key), ...)) is type(item) for key, item in data.items())
