"""The arguments and result of a call: storing them, checking them and reading them back.

A call is stored as the value ``[[positional, ...], {keyword: value}, [name, ...]]``. The names are
those of the parameters that the positional arguments were meant for, so that a function whose
parameters have since moved still gets the right values. They are left out if they are not known.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from msgpack import Packer

from aion_actors.model.codec import decode
from aion_actors.model.errors import InvalidValue
from aion_actors.model.hints import names_of_function
from aion_actors.model.limits import DEFAULT_LIMITS, Limits
from aion_actors.model.parameters import Binding, Parameters
from aion_actors.model.shape_basics import ANY, Shape, or_none
from aion_actors.model.shapes import Scope, reader_of, rebuild
from aion_actors.model.value_format import LEAVES
from aion_actors.model.value_tree import load, named_within
from aion_actors.model.value_writer import all_small, pack_native, write

_MAX_FORMS = 256

NO_LIMITS = Limits(max_value_bytes=2**32 - 1, max_value_depth=500)
"""For writing again what has been stored once."""

_Form = int | tuple[Any, ...]
"""The number of a call's positional arguments, and then its keywords if it has any."""


class _Slot(NamedTuple):
    """Where one argument goes."""

    exact: frozenset[type]
    shape: Shape
    label: str


class _Plan(NamedTuple):
    """Where all the arguments of a call go, and the names to store for the positional ones."""

    slots: list[_Slot]
    names: list[str]


class Signature:
    """Checks and rebuilds the calls of `fn`, which errors call `name`.

    `skip` counts the leading parameters that callers do not pass, such as ``self`` and ``ctx``.
    Annotations are resolved at first use, among the variables that `fn` closes over, then in
    `namespace`, then in its module.

    If `fn` is under a wrapper that takes ``*args``, a call that does not fit may be one that the
    wrapper completes. That is always assumed if its callers are `trusted`, as an activity's are.
    A call that may come from outside has to give all the plain data that the function asks for.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        name: str,
        skip: int = 0,
        namespace: Mapping[str, Any] | None = None,
        *,
        trusted: bool = False,
    ) -> None:
        self.name = name
        self._fn = fn
        self._skip = skip
        self._namespace = namespace
        self._trusted = trusted
        # The likeliest plan comes first. Only a wrapped function has more than one.
        self._plans: dict[_Form, list[_Plan]] = {}

    def pack(
        self, args: Sequence[Any], kwargs: dict[str, Any], limits: Limits = DEFAULT_LIMITS
    ) -> bytes:
        """Return the stored form of a call, or raise `InvalidValue` if it does not fit."""
        form = (len(args), *kwargs) if kwargs else len(args)
        plans = self._plans.get(form) or self._plan(form)
        values = (*args, *kwargs.values()) if kwargs else args
        slots, names = plans[0] if len(plans) == 1 else _choose(plans, values, limits)
        data = _pack_small(args, kwargs, names, limits)
        if data is not None:
            for index, value in enumerate(values):
                slot = slots[index]
                if type(value) not in slot.exact:
                    rebuild(slot.shape, value, slot.label)  # A scalar is its own tree.
            return data
        return _join(_write_each(slots, values, limits), kwargs, names)

    def unpack(self, data: bytes) -> tuple[list[Any], dict[str, Any]]:
        """Return the arguments of a stored call, rebuilt from their annotations.

        An argument whose parameter has moved is moved with it. Only an activity's may so become a
        keyword, since workflows and their handlers are called by position.
        """
        args, kwargs, names = split_call(load(data))
        plans = self._plans.get((len(args), *kwargs) if kwargs else len(args))
        if plans is not None and (plans[0].names == names or (not names and len(plans) == 1)):
            slots = plans[0].slots
        else:
            args, kwargs, slots = self._fit(args, kwargs, names)
        for index, node in enumerate(args):
            slot = slots[index]
            if type(node) not in slot.exact:
                args[index] = rebuild(slot.shape, node, slot.label)
        if kwargs:
            for (key, node), slot in zip(kwargs.items(), slots[len(args) :], strict=True):
                if type(node) not in slot.exact:
                    kwargs[key] = rebuild(slot.shape, node, slot.label)
        return args, kwargs

    def read_result(self, data: bytes) -> Any:
        """Return a stored result, rebuilt from the return annotation."""
        return self.result_reader(data)

    @functools.cached_property
    def result_reader(self) -> Callable[[bytes], Any]:
        """The function behind `read_result`."""
        hint = self._fn if isinstance(self._fn, type) else self.parameters.returns
        return reader_of(self.scope.shape(hint), f"{self.name}: result")

    @functools.cached_property
    def scope(self) -> Scope:
        return Scope(names_of_function(self._fn, self._namespace))

    @functools.cached_property
    def parameters(self) -> Parameters:
        return Parameters(self._fn, self._skip)

    def _fit(
        self, args: list[Any], kwargs: dict[str, Any], names: list[str]
    ) -> tuple[list[Any], dict[str, Any], list[_Slot]]:
        """Return a stored call as the function takes it now, and where its arguments go."""
        if names:
            try:
                plans = self._plan((len(args), *kwargs) if kwargs else len(args))
            except InvalidValue:
                plans = []
            for plan in plans:
                if plan.names == names:
                    return args, kwargs, plan.slots
            try:
                args, moved = self.parameters.rearrange(args, kwargs, names)
            except TypeError as error:
                raise self._refusal(error) from None
            if not self._trusted and (stranded := moved.keys() - kwargs.keys()):
                raise self._refusal(f"{min(stranded)!r} can no longer be given by position")
            kwargs = moved
        plans = self._plan((len(args), *kwargs) if kwargs else len(args))
        plan = plans[0] if len(plans) == 1 else _choose(plans, [*args, *kwargs.values()], NO_LIMITS)
        return args, kwargs, plan.slots

    def _plan(self, form: _Form) -> list[_Plan]:
        if form in self._plans:
            return self._plans[form]
        count, *keywords = (form,) if isinstance(form, int) else form
        _check_keywords(keywords)
        try:
            bindings = self.parameters.bindings(count, keywords)
        except TypeError as error:
            raise self._refusal(error) from None
        bindings.sort(key=lambda each: (each.changes, sum(map(self._is_unchecked, each.takers))))
        if not self._trusted:
            bindings = self._cautious(bindings, count, keywords)
        plans = [self._plan_of(each, count, keywords) for each in bindings]
        if len(self._plans) < _MAX_FORMS:
            self._plans[form] = plans
        return plans

    def _cautious(self, bindings: list[Binding], count: int, keywords: list[str]) -> list[Binding]:
        """Keep those that assume the least of a wrapper, and excuse no missing or stray data."""
        kept, problem = [], "too many arguments"
        for binding in (each for each in bindings if each.changes == bindings[0].changes):
            takers = binding.takers
            stray = [key for key, each in zip(keywords, takers[count:], strict=True) if not each]
            missing = [
                each.name
                for each in binding.injected
                if not self._is_unchecked(each) and self._shape(each).class_name is None
            ]
            if missing:
                problem = f"missing a required argument: {missing[0]!r}"
            elif self.parameters.declares(takers[:count].count(None), stray):
                kept.append(binding)
        if not kept:
            raise self._refusal(problem)
        return kept

    def _plan_of(self, binding: Binding, count: int, keywords: list[str]) -> _Plan:
        names = [
            "" if taker is None or taker.kind is taker.VAR_POSITIONAL else taker.name
            for taker in binding.takers[:count]
        ]
        labels = [name or place for place, name in enumerate(names, 1)] + keywords
        slots = [
            _Slot(shape.exact, shape, f"{self.name}: argument {label!r}")
            for shape, label in zip(map(self._shape, binding.takers), labels, strict=True)
        ]
        while names and not names[-1]:
            names.pop()
        return _Plan(slots, names)

    def _shape(self, parameter: inspect.Parameter | None) -> Shape:
        return ANY if parameter is None else self._shapes[parameter.name]

    def _is_unchecked(self, parameter: inspect.Parameter | None) -> bool:
        return self._shape(parameter).exact == LEAVES

    @functools.cached_property
    def _shapes(self) -> dict[str, Shape]:
        shapes = {}
        for parameter in self.parameters.all:
            shape = self.scope.shape(parameter.annotation)
            shapes[parameter.name] = or_none(shape) if parameter.default is None else shape
        return shapes

    def _refusal(self, problem: object) -> InvalidValue:
        shown = ", ".join(each.name for each in self.parameters.all)
        return InvalidValue(f"{self.name}({shown}) cannot take this call: {problem}")


def pack_call(
    args: Sequence[Any], kwargs: dict[str, Any], limits: Limits = DEFAULT_LIMITS
) -> bytes:
    """Return the stored form of a call to a function that is not at hand, and so with no names."""
    if kwargs:
        _check_keywords(kwargs)
    data = _pack_small(args, kwargs, [], limits)
    if data is not None:
        return data
    parts = [write(value, limits, f"argument {place}") for place, value in enumerate(args, 1)]
    parts += [write(value, limits, f"argument {key!r}") for key, value in kwargs.items()]
    return _join(parts, kwargs, [])


def unpack_call(data: bytes) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the arguments of a stored call as plain data."""
    args, kwargs, _ = split_call(decode(data))
    return tuple(args), kwargs


def split_call(call: Any) -> tuple[list[Any], dict[str, Any], list[str]]:
    """Return the positional arguments, the keywords and the names in the tree of a call."""
    if type(call) is list and 2 <= len(call) <= 3:
        args, kwargs, names = call if len(call) == 3 else (*call, [])
        if type(args) is list and type(kwargs) is dict and type(names) is list:
            if kwargs:
                _check_keywords(kwargs)
            for name in names:
                if type(name) is not str:
                    break
            else:
                return args, kwargs, names
    raise InvalidValue("the bytes are not the arguments of a call")


def _choose(plans: list[_Plan], values: Sequence[Any], limits: Limits) -> _Plan:
    """Return the likeliest plan that the values fit. If there is none, the first says why."""
    fitting = []
    for plan in plans:
        try:
            parts = _write_each(plan.slots, values, limits)
        except InvalidValue:
            continue
        # A record that would arrive as a dict has more likely been put in the wrong place.
        pairs = zip(parts, plan.slots, strict=True)
        if not any(slot.shape is ANY and any(named_within(load(part))) for part, slot in pairs):
            return plan
        fitting.append(plan)
    return (fitting or plans)[0]


def _write_each(slots: list[_Slot], values: Sequence[Any], limits: Limits) -> list[bytes]:
    parts = []
    for value, (exact, shape, label) in zip(values, slots, strict=True):
        parts.append(write(value, limits, label))
        if shape is not ANY and type(value) not in exact:
            rebuild(shape, value if type(value) in LEAVES else load(parts[-1]), label)
    return parts


def _check_keywords(keywords: Any) -> None:
    for key in keywords:
        if type(key) is not str:
            raise InvalidValue(f"a keyword must be a str, not {type(key).__name__}")


def _pack_small(
    args: Sequence[Any], kwargs: dict[str, Any], names: list[str], limits: Limits
) -> bytes | None:
    if all_small(args) and (not kwargs or all_small(kwargs.values())):
        data = pack_native([[*args], {**kwargs}, names] if names else [[*args], {**kwargs}])
        if len(data) <= limits.max_value_bytes:
            return data
    return None


def _join(parts: list[bytes], kwargs: dict[str, Any], names: list[str]) -> bytes:
    """Put a call together from its arguments, which were written apart to limit each by itself."""
    count = len(parts) - len(kwargs)
    packer = Packer(buf_size=16)
    pieces = [b"\x93" if names else b"\x92", packer.pack_array_header(count), *parts[:count]]
    pieces.append(packer.pack_map_header(len(kwargs)))
    for key, part in zip(kwargs, parts[count:], strict=True):
        pieces += (pack_native(key), part)
    if names:
        pieces.append(pack_native(names))
    return b"".join(pieces)
