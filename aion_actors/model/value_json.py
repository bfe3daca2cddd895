"""Stored values as JSON and back, exactly, with none of the user's classes.

What every JSON reader keeps as it is stays plain. The rest is an object with one key that begins
with ``$``, its tag. Many readers hold each number as a double, so a whole float and a large int
are tagged too.
"""

from __future__ import annotations

import base64
import json
import math
import re
import struct
from collections.abc import Callable, Iterable
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from aion_actors.model import value_format as codes
from aion_actors.model.codec import TOO_DEEP_TO_READ
from aion_actors.model.errors import InvalidValue
from aion_actors.model.limits import DEFAULT_LIMITS, Limits
from aion_actors.model.misfits import Misfit, brief
from aion_actors.model.value_format import Named, Secret
from aion_actors.model.value_tree import load
from aion_actors.model.value_writer import write

MAX_SAFE_INT = 2**53 - 1
MAX_READABLE_BYTES = 4 * 1024 * 1024
"""A larger value is given as its stored bytes, since its JSON could be ten times as long."""

# Decimal digits take quadratic time, and Python can be set to refuse more than 640 of them.
_MAX_DECIMAL_BITS = 2000
_DOUBLE = struct.Struct(">d")
_USUAL_NAN = "7ff8000000000000"
_SURROGATE = re.compile("([\ud800-\udfff])")
# `fromisoformat` drops an offset of less than a second, and digits past the sixth.
_CLOCK = re.compile(
    r"(\d\d:\d\d:\d\d(?:\.\d{1,6})?)(?:(Z)|([+-])(\d\d):([0-5]\d)(?::([0-5]\d)(?:\.(\d{6}))?)?)?"
)

_COLLECTIONS: dict[type, str] = {tuple: "$tuple", set: "$set", frozenset: "$frozenset"}
_AS_TEXT: dict[type, str] = {
    Decimal: "$decimal",
    UUID: "$uuid",
    date: "$date",
    type(Path()): "$path",
    PurePosixPath: "$posix_path",
    PureWindowsPath: "$windows_path",
}
_NAMED = {
    codes.RECORD: "$record",
    codes.NAMED_TUPLE: "$named_tuple",
    codes.ENUM: "$enum",
    codes.FAILURE: "$failure",
    codes.INSTANCE: "$instance",
}


def value_to_json(data: bytes) -> Any:
    """Return what `json.dumps` takes for a stored value. Bad bytes raise `InvalidValue`."""
    if len(data) > MAX_READABLE_BYTES:
        return {"$stored": _base64(data)}
    try:
        return _dump(load(data))
    except RecursionError:
        return {"$stored": _base64(data)}


def value_from_json(form: Any, limits: Limits = DEFAULT_LIMITS, root: str = "value") -> bytes:
    """Return the stored value that parsed JSON stands for. Errors call it `root`."""
    try:
        if type(form) is dict and list(form) == ["$stored"]:
            return _stored(form["$stored"], limits)
        return write(_read(form), limits, root)
    except Misfit as misfit:
        raise misfit.refusal(root) from None
    except RecursionError:
        raise InvalidValue(f"{root} {TOO_DEEP_TO_READ}") from None


def tree_to_json(node: Any) -> Any:
    """`value_to_json` for a value that has been loaded."""
    return _dump(node)


def read_form(form: Any, root: str = "value") -> Any:
    """Return what can be stored for parsed JSON, with its tags read."""
    try:
        return _read(form)
    except Misfit as misfit:
        raise misfit.refusal(root) from None
    except RecursionError:
        raise InvalidValue(f"{root} {TOO_DEEP_TO_READ}") from None


def text_to_json(text: str) -> Any:
    """Readers replace a lone surrogate or join two, so each is given as its number."""
    if text.isascii() or not _SURROGATE.search(text):
        return text
    parts = enumerate(_SURROGATE.split(text))
    return {"$str": [ord(part) if index % 2 else part for index, part in parts if part]}


def text_from_json(form: Any) -> str:
    """The inverse of `text_to_json`. Raises `Misfit`."""
    text = _read(form) if type(form) is dict and "$str" in form else form
    if type(text) is not str:
        raise Misfit(f"must be text, not {brief(form)}")
    return text


def int_to_json(number: int) -> Any:
    if -MAX_SAFE_INT <= number <= MAX_SAFE_INT:
        return number
    return {"$int": str(number) if number.bit_length() <= _MAX_DECIMAL_BITS else hex(number)}


def int_from_json(form: Any) -> int:
    """The inverse of `int_to_json`. Raises `Misfit`."""
    number = _read(form) if type(form) is dict and "$int" in form else form
    if type(number) is not int:
        raise Misfit(f"must be a whole number, not {brief(form)}")
    return number


def dump_json(form: Any, *, ascii_only: bool = False) -> str:
    """One line of JSON. Nothing in it is taken for a line break or a terminal's control."""
    text = json.dumps(form, ensure_ascii=ascii_only, allow_nan=False, separators=(",", ":"))
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def parse_json(text: str | bytes) -> Any:
    """Parse JSON, refusing with `InvalidValue` what readers disagree on, such as a repeated key."""
    try:
        return json.loads(text, object_pairs_hook=_object, parse_constant=_constant)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if error.lineno > 1 else ""
        raise InvalidValue(f"not JSON: {error.msg} ({line}column {error.colno})") from None
    except UnicodeDecodeError as error:
        raise InvalidValue(f"not JSON: byte {error.start} is not {error.encoding}") from None
    except RecursionError:
        raise InvalidValue(f"the JSON {TOO_DEEP_TO_READ}") from None
    except ValueError as error:
        raise InvalidValue(f"not usable JSON: {error}") from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        for key, _ in pairs:
            if key not in found:
                raise ValueError(f"the key {brief(key)} is repeated")
            del found[key]
    return found


def _constant(name: str) -> None:
    raise ValueError(f'write {name} as {{"$float": "{float(name)}"}}')


_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029]")


def _dump(node: Any) -> Any:
    kind = type(node)
    if kind is str:
        return text_to_json(node)
    if kind is int:
        return int_to_json(node)
    if node is None or kind is bool:
        return node
    if kind is list:
        return list(map(_dump, node))
    if kind is dict:
        if all(map(_is_plain_key, node)):
            return dict(zip(node, map(_dump, node.values()), strict=True))
        return {"$dict": [[_dump(key), _dump(item)] for key, item in node.items()]}
    if kind is float:
        return _dump_float(node)
    if kind is bytes:
        return {"$bytes": _base64(node)}
    if kind in _COLLECTIONS:
        items = list(map(_dump, node))
        return {_COLLECTIONS[kind]: items if kind is tuple else sorted(items, key=repr)}
    if kind in _AS_TEXT:
        text = str(node).replace("e", "E") if kind is Decimal else str(node)
        return {_AS_TEXT[kind]: text_to_json(text)}
    if kind is timedelta:
        return {"$timedelta": [node.days, node.seconds, node.microseconds]}
    if kind is Secret:
        return {"$secret": _dump(node.get_secret_value())}
    if kind is Named:
        part = "value" if node.code in codes.BY_VALUE else "fields"
        form = {_NAMED[node.code]: text_to_json(node.full_name), part: _dump(node.data)}
        return {**form, "unset": _dump(node.unset)} if node.unset else form
    return _dump_moment(node)


def _is_plain_key(key: Any) -> bool:
    return type(key) is str and not key.startswith("$") and text_to_json(key) is key


def _dump_float(number: float) -> Any:
    if math.isnan(number):
        bits = _DOUBLE.pack(number).hex()
        return {"$float": "nan" if bits == _USUAL_NAN else f"nan:{bits}"}
    return {"$float": repr(number)} if math.isinf(number) or number.is_integer() else number


def _dump_moment(moment: datetime | time) -> dict[str, Any]:
    tag, zone = "$datetime" if type(moment) is datetime else "$time", moment.tzinfo
    if isinstance(zone, ZoneInfo):
        # No offset is stored: it follows from the zone's rules, wherever the value is read.
        form: dict[str, Any] = {tag: moment.replace(tzinfo=None).isoformat(), "zone": zone.key}
    else:
        form = {tag: moment.isoformat()}
        offset, name = moment.utcoffset(), moment.tzname()
        if offset is not None and name is not None and name != timezone(offset).tzname(None):
            form["offset_name"] = text_to_json(name)
    return {**form, "fold": 1} if moment.fold else form


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _stored(form: Any, limits: Limits) -> bytes:
    try:
        data = _read_bytes(form)
        if len(data) > limits.max_value_bytes:
            raise ValueError(f"over {limits.max_value_bytes} bytes, the setting max_value_bytes")
        load(data)
    except ValueError as error:
        raise Misfit(f"is not a valid $stored: {error}") from None
    return data


def _read(form: Any) -> Any:
    kind = type(form)
    if kind is list:
        return _read_all(enumerate(form))
    if kind is dict:
        tag = next((key for key in form if type(key) is not str or key.startswith("$")), _PLAIN)
        if tag is _PLAIN:
            return dict(zip(form, _read_all(form.items()), strict=True))
        return _read_tagged(tag, form)
    if kind is float and not math.isfinite(form):
        raise Misfit("is a number too large for a float")
    if form is None or kind in (str, int, float, bool):
        return form
    raise Misfit(f"is of type {kind.__name__}, which is not JSON")


def _read_all(entries: Iterable[tuple[Any, Any]]) -> list[Any]:
    nodes = []
    for key, form in entries:
        try:
            nodes.append(_read(form))
        except Misfit as misfit:
            raise misfit.at(f"[{brief(key)}]") from None
    return nodes


def _read_tagged(tag: Any, form: dict[str, Any]) -> Any:
    if tag not in _READERS:
        raise Misfit(f"has the unknown tag {brief(tag)}; write a dict with such a key as a $dict")
    read, allowed = _READERS[tag]
    extras = {key: item for key, item in form.items() if key != tag}
    for key in extras.keys() - allowed:
        raise Misfit(f"is a {tag}, which has no part {brief(key)}")
    try:
        return read(form[tag], **extras)
    except (ValueError, TypeError, LookupError, ArithmeticError, OSError, struct.error) as error:
        raise Misfit(f"is not a valid {tag}: {brief(form[tag])} ({str(error)[:200]})") from None


def _items(form: Any) -> list[Any]:
    if type(form) is not list:
        raise ValueError("it must be an array")
    return _read_all(enumerate(form))


def _read_str(form: Any) -> str:
    parts = _items(form)
    return "".join(chr(part) if type(part) is int else part for part in parts)


def _read_bytes(form: Any) -> bytes:
    return base64.b64decode(text_from_json(form), validate=True)


def _read_int(form: Any) -> int:
    text = text_from_json(form)
    return int(text, 16 if "x" in text[:3] else 10)


def _read_float(form: Any) -> float:
    text = text_from_json(form)
    if text == "nan" or text.startswith("nan:"):
        return float(_DOUBLE.unpack(bytes.fromhex(text[4:] or _USUAL_NAN))[0])
    return float(text)


def _read_timedelta(form: Any) -> timedelta:
    days, seconds, microseconds = map(int_from_json, _items(form))
    return timedelta(days, seconds, microseconds)


def _read_time(form: Any, zone: Any = None, offset_name: Any = None, fold: Any = 0) -> time:
    found = _CLOCK.fullmatch(text_from_json(form))
    if found is None:
        raise ValueError("a time is HH:MM:SS, with up to six decimals and an optional offset")
    clock, utc, sign, *parts = found.groups()
    has_offset = bool(utc or sign)
    if (zone is not None and has_offset) or (offset_name is not None and not has_offset):
        raise ValueError("a zone goes without an offset, and an offset_name with one")
    info: tzinfo | None = None
    if zone is not None:
        info = _read_zone(text_from_json(zone))
    elif has_offset:
        hours, minutes, seconds, rest = (int(part or 0) for part in parts)
        offset = timedelta(hours=hours, minutes=minutes, seconds=seconds, microseconds=rest)
        name = () if offset_name is None else (text_from_json(offset_name),)
        info = timezone(-offset if sign == "-" else offset, *name)
    return time.fromisoformat(clock).replace(tzinfo=info, fold=int_from_json(fold))


def _read_zone(key: str) -> ZoneInfo:
    try:
        return ZoneInfo(key)
    except Exception:  # The key is looked up as a path and as a package, each with its errors.
        raise ValueError(f"no time zone is named {brief(key)}") from None


def _read_datetime(form: Any, **extras: Any) -> datetime:
    day, _, clock = text_from_json(form).replace(" ", "T").partition("T")
    return datetime.combine(date.fromisoformat(day), _read_time(clock, **extras))


def _read_dict(form: Any) -> dict[Any, Any]:
    pairs = _items(form)
    if any(type(pair) is not list or len(pair) != 2 for pair in pairs):
        raise ValueError("each entry must be [key, value]")
    found: dict[Any, Any] = _without_loss(dict, pairs)
    return found


def _without_loss(kind: type, items: list[Any]) -> Any:
    collection = kind(items)
    if len(collection) < len(items):
        raise ValueError("two of its keys or members are equal")
    return collection


def _from_text(parse: Callable[[str], Any]) -> _Reader:
    return lambda form: parse(text_from_json(form)), ()


def _collection(kind: type) -> _Reader:
    return lambda form: _without_loss(kind, _items(form)), ()


def _named(code: int) -> _Reader:
    part = "value" if code in codes.BY_VALUE else "fields"

    def read(name: Any, **parts: Any) -> Named:
        if part not in parts:
            raise ValueError(f"it lacks its {part}")
        data = _read(parts[part])
        if code not in codes.BY_VALUE and type(data) is not dict:
            raise ValueError("its fields must be an object")
        return Named(code, text_from_json(name), data, _items(parts.get("unset", [])))

    return read, (part,) if code in codes.BY_VALUE else (part, "unset")


_PLAIN = object()
_Reader = tuple[Callable[..., Any], tuple[str, ...]]
_OF_A_MOMENT = ("zone", "offset_name", "fold")
_READERS: dict[str, _Reader] = {
    "$str": (_read_str, ()),
    "$bytes": (_read_bytes, ()),
    "$int": (_read_int, ()),
    "$float": (_read_float, ()),
    "$dict": (_read_dict, ()),
    "$time": (_read_time, _OF_A_MOMENT),
    "$datetime": (_read_datetime, _OF_A_MOMENT),
    "$timedelta": (_read_timedelta, ()),
    "$secret": (lambda form: Secret(_read(form)), ()),
    **{tag: _from_text(getattr(kind, "fromisoformat", kind)) for kind, tag in _AS_TEXT.items()},
    **{tag: _collection(kind) for kind, tag in _COLLECTIONS.items()},
    **{tag: _named(code) for code, tag in _NAMED.items()},
}
