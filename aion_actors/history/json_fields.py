"""The fields of the engine's own records as JSON, going by their names and annotations."""

from __future__ import annotations

import functools
import sys
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import Any, NamedTuple

import attrs

from aion_actors.model import value_json
from aion_actors.model.calls import split_call
from aion_actors.model.errors import InvalidValue
from aion_actors.model.failures import describe_failure
from aion_actors.model.headers import check_headers
from aion_actors.model.limits import Limits, check_name
from aion_actors.model.misfits import Misfit, brief
from aion_actors.model.times import to_datetime, to_microseconds
from aion_actors.model.value_tree import load

# A call and a failure each wrap their values in a few containers of their own.
_WRAPPING_DEPTH = 4
_CALL_KEYS = ("args", "kwargs", "names", "given")


class Form(NamedTuple):
    """How one kind of field is written and read. `read` raises `Misfit`."""

    dump: Callable[[Any], Any]
    read: Callable[[Any, Limits], Any]


class Field(NamedTuple):
    """`key` is its name in JSON. One with a default may be left out there."""

    key: str
    form: Form
    default: Any = attrs.NOTHING


def dump_fields(fields: Iterable[Field], values: Iterable[Any]) -> dict[str, Any]:
    return {each.key: each.form.dump(value) for each, value in zip(fields, values, strict=True)}


def read_fields(fields: Iterable[Field], given: Mapping[str, Any], limits: Limits) -> list[Any]:
    """The value of each field, in order. Raises `Misfit`, also for a key that names none."""
    values, unread = [], dict(given)
    for key, form, default in fields:
        if key in unread:
            try:
                values.append(form.read(unread.pop(key), limits))
            except Misfit as misfit:
                raise misfit.at(f".{key}") from None
        elif default is attrs.NOTHING:
            raise Misfit(f"lacks the key {key!r}")
        else:
            values.append(default)
    for key in unread:
        raise Misfit(f"has the unknown key {brief(key)}")
    return values


def fields_of(cls: type, **special: Field) -> dict[str, Field]:
    """By name, the fields that an attrs class is constructed from."""
    hints, found = typing.get_type_hints(cls), {}
    for field in attrs.fields(cls):
        name = field.name
        if not field.init:
            continue
        if name in special:
            key, form, _ = special[name]
        elif name.endswith("data"):
            key = name.removesuffix("_data")
            form = _DATA_FORMS.get(key, VALUE)
        else:
            key, form = name, form_of(hints[name])
        found[name] = Field(key, form, field.default)
    return found


def form_of(hint: Any) -> Form:
    parts = typing.get_args(hint)
    if isinstance(hint, types.UnionType):
        return optional(form_of(parts[0]))
    if parts[1:] == (...,):
        return many(form_of(parts[0]))
    if parts:
        return array(*map(form_of, parts))
    return {int: INT, str: TEXT, bool: BOOL, bytes: HEX}[hint]


def optional(form: Form) -> Form:
    return Form(
        lambda value: None if value is None else form.dump(value),
        lambda given, limits: None if given is None else form.read(given, limits),
    )


def array(*forms: Form) -> Form:
    """A tuple of a fixed length."""

    def read(given: Any, limits: Limits) -> tuple[Any, ...]:
        if type(given) is not list or len(given) != len(forms):
            raise Misfit(f"must be an array of {len(forms)}, not {brief(given)}")
        return tuple(form.read(item, limits) for form, item in zip(forms, given, strict=True))

    return Form(lambda value: [f.dump(item) for f, item in zip(forms, value, strict=True)], read)


def record(cls: type, fields: Mapping[str, Field]) -> Form:
    """An instance of an attrs class, as an object."""

    def read(given: Any, limits: Limits) -> Any:
        if type(given) is not dict:
            raise Misfit(f"must be an object, not {brief(given)}")
        return cls(*read_fields(fields.values(), given, limits))

    return Form(
        lambda value: dump_fields(fields.values(), (getattr(value, n) for n in fields)), read
    )


def many(form: Form) -> Form:
    """A tuple of any length."""

    def read(given: Any, limits: Limits) -> tuple[Any, ...]:
        if type(given) is not list:
            raise Misfit(f"must be an array, not {brief(given)}")
        return tuple(form.read(item, limits) for item in given)

    return Form(lambda value: list(map(form.dump, value)), read)


def _read_int(given: Any, limits: Limits) -> int:
    number = value_json.int_from_json(given)
    if not -(2**63) <= number < 2**63:
        raise Misfit("does not fit in 64 bits")
    return number


def _read_bool(given: Any, limits: Limits) -> bool:
    if type(given) is not bool:
        raise Misfit(f"must be true or false, not {brief(given)}")
    return given


def _read_hex(given: Any, limits: Limits) -> bytes:
    try:
        return bytes.fromhex(given)
    except (TypeError, ValueError):
        raise Misfit(f"must be pairs of hex digits, not {brief(given)}") from None


def _read_name(given: Any, limits: Limits) -> str:
    try:
        return check_name(given, "a name")
    except InvalidValue as error:
        raise Misfit(f"is refused: {error}") from None


def _dump_time(microseconds: int) -> Any:
    try:
        return to_datetime(microseconds).isoformat(timespec="microseconds")[:-6] + "Z"
    except OverflowError:  # A timer can be due after the last year that a datetime has.
        return value_json.int_to_json(microseconds)


def _read_time(given: Any, limits: Limits) -> int:
    if type(given) is not str:
        return _read_int(given, limits)
    try:
        return to_microseconds(datetime.fromisoformat(given))
    except ValueError:
        raise Misfit(f"must be a time such as 2030-01-31T12:00:00Z, not {brief(given)}") from None


@functools.lru_cache(maxsize=8)
def _with_wrapping(limits: Limits) -> Limits:
    """A call's arguments each have the size limit to themselves, so the whole has none."""
    return Limits(sys.maxsize, limits.max_value_depth + _WRAPPING_DEPTH)


def _read_value(given: Any, limits: Limits, check: Callable[[bytes], object] = len) -> bytes:
    try:
        data = value_json.value_from_json(given, _with_wrapping(limits))
        check(data)
    except InvalidValue as error:
        raise Misfit(f"is refused: {error}") from None
    return data


def _read_headers(given: Any, limits: Limits) -> bytes:
    if given == {}:
        return b""
    return _read_value(given, limits, lambda data: check_headers(load(data)))


def _dump_call(data: bytes) -> Any:
    form = value_json.value_to_json(data)
    is_call = type(form) is list and 2 <= len(form) <= len(_CALL_KEYS)
    return dict(zip(_CALL_KEYS, form, strict=False)) if is_call else form


def _read_call(given: Any, limits: Limits) -> bytes:
    if type(given) is dict and given.keys() - {"names", "given"} == {"args", "kwargs"}:
        given = [given[key] for key in _CALL_KEYS if key in given]
    return _read_value(given, limits, _check_call)


def _check_call(data: bytes) -> None:
    try:
        split_call(load(data))
    except InvalidValue:
        raise InvalidValue(
            'a call is {"args": [...], "kwargs": {...}}, with "names": [...] if they are known'
        ) from None


INT = Form(value_json.int_to_json, _read_int)
TEXT = Form(value_json.text_to_json, lambda given, _: value_json.text_from_json(given))
NAME = Form(str, _read_name)
BOOL = Form(bool, _read_bool)
HEX = Form(bytes.hex, _read_hex)
TIME = Form(_dump_time, _read_time)
VALUE = Form(value_json.value_to_json, _read_value)
CALL = Form(_dump_call, _read_call)
FAILURE = Form(value_json.value_to_json, functools.partial(_read_value, check=describe_failure))
SNAPSHOT = Form(
    lambda data: VALUE.dump(data) if data else None,
    lambda given, limits: b"" if given is None else VALUE.read(given, limits),
)
HEADERS = Form(lambda data: VALUE.dump(data) if data else {}, _read_headers)
_DATA_FORMS = {"input": CALL, "failure": FAILURE, "snapshot": SNAPSHOT, "headers": HEADERS}
