"""The arguments and result of a call: storing them, checking them and reading them back.

A call is stored as the value ``[[positional, ...], {name: value}]``.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple
from uuid import UUID

from msgpack import Packer

from aion_actors.model.codec import decode
from aion_actors.model.errors import InvalidValue
from aion_actors.model.hints import names_of_function, signature_of
from aion_actors.model.limits import DEFAULT_LIMITS, Limits
from aion_actors.model.shape_basics import ANY, Shape, or_none
from aion_actors.model.shapes import Scope, reader_of, rebuild
from aion_actors.model.value_format import LEAVES
from aion_actors.model.value_tree import load
from aion_actors.model.value_writer import all_small, pack_native, write

_Kind = inspect.Parameter
_ANYTHING = inspect.Signature(
    [_Kind("args", _Kind.VAR_POSITIONAL), _Kind("kwargs", _Kind.VAR_KEYWORD)]
)
_IDENTIFYING = (str, bytes, int, UUID)
_MAX_PLANS = 256


class _Slot(NamedTuple):
    """Where one argument goes."""

    exact: frozenset[type]
    shape: Shape
    label: str


class Signature:
    """Checks and rebuilds the calls of `fn`, which errors call `name`.

    `skip` counts the leading parameters that callers do not pass, such as ``self`` and ``ctx``.
    Annotations are resolved at first use, among the variables that `fn` closes over, then in
    `namespace`, then in its module.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        name: str,
        skip: int = 0,
        namespace: Mapping[str, Any] | None = None,
    ) -> None:
        self.name = name
        self._fn = fn
        self._skip = skip
        self._namespace = namespace
        # By the form of a call: its number of positional arguments, and its keywords if any.
        self._plans: dict[int | tuple[Any, ...], list[_Slot]] = {}

    def pack(
        self, args: Sequence[Any], kwargs: dict[str, Any], limits: Limits = DEFAULT_LIMITS
    ) -> bytes:
        """Return the stored form of a call, or raise `InvalidValue` if it does not fit."""
        form = (len(args), *kwargs) if kwargs else len(args)
        plan = self._plans.get(form) or self._plan(form)
        values = (*args, *kwargs.values()) if kwargs else args
        data = _pack_small(args, kwargs, limits)
        if data is not None:
            for index, value in enumerate(values):
                slot = plan[index]
                if type(value) not in slot.exact:
                    rebuild(slot.shape, value, slot.label)  # A scalar is its own tree.
            return data
        parts = []
        for value, (exact, shape, label) in zip(values, plan, strict=True):
            parts.append(write(value, limits, label))
            if shape is not ANY and type(value) not in exact:
                rebuild(shape, value if type(value) in LEAVES else load(parts[-1]), label)
        return _join(parts, kwargs)

    def unpack(self, data: bytes) -> tuple[list[Any], dict[str, Any]]:
        """Return the arguments of a stored call, rebuilt from their annotations."""
        args, kwargs = _split(load(data))
        form = (len(args), *kwargs) if kwargs else len(args)
        plan = self._plans.get(form) or self._plan(form)
        for index, node in enumerate(args):
            slot = plan[index]
            if type(node) not in slot.exact:
                args[index] = rebuild(slot.shape, node, slot.label)
        if kwargs:
            for (key, node), slot in zip(kwargs.items(), plan[len(args) :], strict=True):
                if type(node) not in slot.exact:
                    kwargs[key] = rebuild(slot.shape, node, slot.label)
        return args, kwargs

    def read_result(self, data: bytes) -> Any:
        """Return a stored result, rebuilt from the return annotation."""
        return self.result_reader(data)

    @functools.cached_property
    def result_reader(self) -> Callable[[bytes], Any]:
        """The function behind `read_result`."""
        hint = self._fn if isinstance(self._fn, type) else self._signature.return_annotation
        return reader_of(self._scope.shape(hint), f"{self.name}: result")

    @functools.cached_property
    def _scope(self) -> Scope:
        return Scope(names_of_function(self._fn, self._namespace))

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        try:
            return signature_of(self._fn)
        except ValueError:  # Some functions that are written in C have none.
            return _ANYTHING

    def _plan(self, form: int | tuple[Any, ...]) -> list[_Slot]:
        if form in self._plans:  # The plan of a call without arguments is empty.
            return self._plans[form]
        count, *keywords = (form,) if isinstance(form, int) else form
        _check_keywords(keywords)
        try:
            self._signature.bind(*range(self._skip + count), **dict.fromkeys(keywords))
        except TypeError as error:
            shown = ", ".join(list(self._signature.parameters)[self._skip :])
            raise InvalidValue(f"{self.name}({shown}) cannot take this call: {error}") from None
        parameters = list(self._signature.parameters.values())
        positional = [p for p in parameters if p.kind <= _Kind.VAR_POSITIONAL]
        by_keyword = {
            p.name: p
            for p in parameters
            if p.kind in (_Kind.POSITIONAL_OR_KEYWORD, _Kind.KEYWORD_ONLY)
        }
        plan = []
        for index in range(count):
            parameter = positional[min(self._skip + index, len(positional) - 1)]
            starred = parameter.kind is _Kind.VAR_POSITIONAL
            plan.append(self._slot(parameter, str(index + 1) if starred else repr(parameter.name)))
        plan += [self._slot(by_keyword.get(key, parameters[-1]), repr(key)) for key in keywords]
        if len(self._plans) < _MAX_PLANS:
            self._plans[form] = plan
        return plan

    def _slot(self, parameter: inspect.Parameter, label: str) -> _Slot:
        shape = self._shapes[parameter.name]
        return _Slot(shape.exact, shape, f"{self.name}: argument {label}")

    @functools.cached_property
    def _shapes(self) -> dict[str, Shape]:
        shapes = {}
        for name, parameter in self._signature.parameters.items():
            shape = self._scope.shape(parameter.annotation)
            shapes[name] = or_none(shape) if parameter.default is None else shape
        return shapes


def pack_call(
    args: Sequence[Any], kwargs: dict[str, Any], limits: Limits = DEFAULT_LIMITS
) -> bytes:
    """Return the bytes that `Signature.pack` would, for a function that is not at hand."""
    if kwargs:
        _check_keywords(kwargs)
    data = _pack_small(args, kwargs, limits)
    if data is not None:
        return data
    parts = [write(value, limits, f"argument {place}") for place, value in enumerate(args, 1)]
    parts += [write(value, limits, f"argument {key!r}") for key, value in kwargs.items()]
    return _join(parts, kwargs)


def unpack_call(data: bytes) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the arguments of a stored call as plain data."""
    args, kwargs = _split(decode(data))
    return tuple(args), kwargs


def differing_argument(recorded: bytes, actual: bytes) -> tuple[str, Any, Any] | None:
    """Return the label and both values of the first id-like argument that differs.

    Only a str, bytes, int or UUID counts. Those say which item a call is about, while a float or
    a record can differ between two versions of the code that mean the same step.
    """
    if recorded == actual:
        return None
    old_args, old_kwargs = _split(load(recorded))
    new_args, new_kwargs = _split(load(actual))
    pairs: list[tuple[int | str, Any, Any]] = [
        (place, old, new)
        for place, (old, new) in enumerate(zip(old_args, new_args, strict=False), 1)
    ]
    pairs += [(key, old, new_kwargs[key]) for key, old in old_kwargs.items() if key in new_kwargs]
    for label, old, new in pairs:
        if type(old) in _IDENTIFYING and type(new) in _IDENTIFYING and old != new:
            return f"argument {label!r}", old, new
    return None


def _check_keywords(keywords: Any) -> None:
    for key in keywords:
        if type(key) is not str:
            raise InvalidValue(f"a keyword must be a str, not {type(key).__name__}")


def _pack_small(args: Sequence[Any], kwargs: dict[str, Any], limits: Limits) -> bytes | None:
    if all_small(args) and (not kwargs or all_small(kwargs.values())):
        data = pack_native([[*args], {**kwargs}])
        if len(data) <= limits.max_value_bytes:
            return data
    return None


def _join(parts: list[bytes], kwargs: dict[str, Any]) -> bytes:
    """Put a call together from its arguments, which were written apart to limit each by itself."""
    count = len(parts) - len(kwargs)
    packer = Packer(buf_size=16)
    pieces = [b"\x92", packer.pack_array_header(count), *parts[:count]]
    pieces.append(packer.pack_map_header(len(kwargs)))
    for key, part in zip(kwargs, parts[count:], strict=True):
        pieces += (pack_native(key), part)
    return b"".join(pieces)


def _split(call: Any) -> tuple[list[Any], dict[str, Any]]:
    if type(call) is list and len(call) == 2:
        args, kwargs = call
        if type(args) is list and type(kwargs) is dict:
            if kwargs:
                _check_keywords(kwargs)
            return args, kwargs
    raise InvalidValue("the bytes are not the arguments of a call")
