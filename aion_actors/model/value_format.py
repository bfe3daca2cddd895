"""The msgpack extension types. Stores hold these bytes for ever, so codes are only ever added.

A leaf is an extension with a payload. A container is an array that starts with a tag, which is an
extension without one (``c7 00`` and the code). Nesting containers inside payloads would copy the
bytes once per level. The comment at each code gives its payload, or the rest of its array. Numbers
are big-endian, and text is UTF-8 in which lone surrogates are allowed.

A zone is nothing (naive), ``Z`` and an IANA key, ``O`` and an i64 offset in microseconds, or ``N``,
that offset and a name.

A call's arguments are ``[[positional, ...], {name: value}]``, without the defaults. A third element
names the parameters of the positional ones. A fourth is a masked digest of the arguments as they
were given, if validation has changed them, or nil if the call has yet to be validated.
"""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, Generic, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

from msgpack import ExtType, packb, unpackb

from aion_actors.model.misfits import Misfit

T_co = TypeVar("T_co", covariant=True)

BIG_INT = 1  # Two's complement; only outside msgpack's own range.
DECIMAL = 2  # Its text.
UUID_ = 3  # 16 bytes.
DATE = 4  # u16 year, u8 month, u8 day.
TIME = 5  # u8 hour, minute and second, u32 microsecond, u8 fold, zone.
DATETIME = 6  # The payload of a date, then that of a time.
TIMEDELTA = 7  # i32 days, u32 seconds, u32 microseconds.
PATH = 8  # Its text, as for the next two.
PURE_POSIX_PATH = 9
PURE_WINDOWS_PATH = 10
SECRET = 11  # The stored value that it hides.

TUPLE = 16  # The items.
SET = 17  # The members, sorted by their stored bytes.
FROZENSET = 18  # The same.
PAIRS = 19  # A dict's keys and values in turn; only when a key is itself an array.
# Class name (empty for a read-only dict, and with brackets for a generic model), a map of fields,
# and for a model an array of its unset fields, if it has any.
RECORD = 20
NAMED_TUPLE = 21  # Class name, a map of fields.
ENUM = 22  # Class name, value.
# Class name, and a map of base, module, qualname, message, args, shown (the reprs of the args),
# attributes and, if it has one, traceback.
FAILURE = 23
# Class name (empty for a field that its model dumped), and the value that the class is loaded from.
INSTANCE = 24

TAGS = range(TUPLE, INSTANCE + 1)
BY_VALUE = (ENUM, INSTANCE)
"""These hold one value, which the class checks at every reading. The others hold trusted fields."""

MASK = "**********"

MIN_NATIVE_INT = -(2**63)
MAX_NATIVE_INT = 2**64 - 1

_DATE = struct.Struct(">HBB")
_TIME = struct.Struct(">BBBIB")
_TIMEDELTA = struct.Struct(">iII")
_OFFSET = struct.Struct(">q")
_MICROSECOND = timedelta(microseconds=1)


class Named:
    """An instance of a user's class as it is stored: the class's short name, and its data.

    It hashes by identity, so that it can be a set member or a dict key whatever it holds.
    """

    __slots__ = ("code", "data", "full_name", "name", "unset")

    def __init__(self, code: int, name: str, data: Any, unset: list[str] | None = None) -> None:
        self.code = code
        self.full_name = name  # With its type arguments, as in "Page[Cat]".
        self.name = name.partition("[")[0]
        self.data = data
        self.unset = unset  # The fields of a pydantic model that were left to their defaults.

    def __repr__(self) -> str:
        return f"{self.name}(...)"


def short_name(cls: type) -> str:
    """Return a class's name without the type arguments that pydantic puts in it."""
    return cls.__name__.partition("[")[0]


class Secret(Generic[T_co]):
    """Holds a ``value`` that reaches your code intact, and is masked wherever it is shown.

    That is a scalar, or lists and dicts of scalars. With no annotation, any secret arrives as one
    of these, even one of pydantic's. Masking is not encryption: without an encryption key, the
    store, its backups and its exports hold the value as it is.

    Plain text that is given for a secret parameter, or for a secret field in a dict, is masked
    before it is stored. An instance is trusted, so put secret objects in its fields.

    A signal's type is known only when the run receives it, so plain text in a signal is shown until
    then. Once a receive has found a secret in plain data, history masks the whole payload of every
    ``SignalReceived`` of that name and workflow id, and ``SignalValidated`` shows the other fields.
    Subscribers see the text if the run was not waiting for the signal as it came. To have it masked
    from the start, send a secret, which in JSON is ``{"$secret": "hunter2"}``. Do the same when you
    start a run with neither its code nor a running engine.
    """

    __slots__ = ("_value",)

    def __init__(self, value: T_co) -> None:
        self._value = value

    def get_secret_value(self) -> T_co:
        """Return what it hides."""
        return self._value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Secret) and bool(self._value == other._value)

    def __hash__(self) -> int:
        return 0 if isinstance(self._value, list | dict) else hash(self._value)

    def __repr__(self) -> str:
        return f"Secret({MASK!r})"

    def __str__(self) -> str:
        return MASK


def _write_secret(secret: Secret[Any]) -> bytes:
    def extension(value: object) -> ExtType:
        if type(value) not in LEAF_WRITERS:
            raise Misfit(
                f"is a secret with a {type(value).__name__} in it; a secret can hold only "
                "scalars, lists and dicts"
            )
        code, write = LEAF_WRITERS[type(value)]
        return ExtType(code, write(value))

    value = secret.get_secret_value()
    data: bytes = packb(value, default=extension, strict_types=True, unicode_errors="surrogatepass")
    return data


def _read_secret(data: bytes) -> Secret[Any]:
    return Secret(
        unpackb(data, ext_hook=read_leaf, strict_map_key=False, unicode_errors="surrogatepass")
    )


def _write_text(value: object) -> bytes:
    return str(value).encode("utf-8", "surrogatepass")


def _read_text(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def _write_zone(zone: tzinfo | None) -> bytes:
    if zone is None:
        return b""
    if isinstance(zone, ZoneInfo) and zone.key is not None:
        return b"Z" + _write_text(zone.key)
    offset = zone.utcoffset(None)  # Only a zone whose offset never changes answers this.
    if offset is None:
        raise Misfit(
            f"has a time zone of type {type(zone).__name__}, which cannot be stored; "
            "use zoneinfo.ZoneInfo(key) or datetime.timezone"
        )
    name = zone.tzname(None)
    packed = _OFFSET.pack(offset // _MICROSECOND)
    if name is None or name == timezone(offset).tzname(None):
        return b"O" + packed
    return b"N" + packed + _write_text(name)


def _read_zone(data: bytes) -> tzinfo | None:
    if not data:
        return None
    form, rest = data[:1], data[1:]
    if form == b"Z":
        return ZoneInfo(_read_text(rest))
    if form == b"O":
        return timezone(_OFFSET.unpack(rest)[0] * _MICROSECOND)
    if form == b"N":
        name = _read_text(rest[_OFFSET.size :])
        return timezone(_OFFSET.unpack_from(rest)[0] * _MICROSECOND, name)
    raise ValueError(f"unknown form of time zone {form!r}")


def _write_date(value: date) -> bytes:
    return _DATE.pack(value.year, value.month, value.day)


def _read_date(data: bytes) -> date:
    return date(*_DATE.unpack(data))


def _in_standard_zone(moment: datetime) -> datetime:
    """Return the same instant and clock time, with a `ZoneInfo` for a zone of pytz or dateutil."""
    zone = moment.tzinfo
    key = getattr(zone, "key", None) or getattr(zone, "zone", None)
    if (
        zone is None
        or isinstance(zone, ZoneInfo)
        or key is None
        or zone.utcoffset(None) is not None
    ):
        return moment
    offset = moment.utcoffset() or timedelta()
    with contextlib.suppress(LookupError, ValueError):
        for fold in (moment.fold, 1 - moment.fold):  # pytz says which hour it is in another way.
            standard = moment.replace(tzinfo=ZoneInfo(key), fold=fold)
            if standard.utcoffset() == offset:
                return standard
    # The library's rules differ from the system's, as those of pytz do after 2037.
    return moment.replace(tzinfo=timezone(offset))


def _write_datetime(value: datetime) -> bytes:
    return _write_date(value) + _write_time(_in_standard_zone(value))


def _write_time(value: time | datetime) -> bytes:
    clock = _TIME.pack(value.hour, value.minute, value.second, value.microsecond, value.fold)
    return clock + _write_zone(value.tzinfo)


def _read_time(data: bytes) -> time:
    hour, minute, second, microsecond, fold = _TIME.unpack_from(data)
    return time(hour, minute, second, microsecond, _read_zone(data[_TIME.size :]), fold=fold)


def _read_datetime(data: bytes) -> datetime:
    return datetime.combine(_read_date(data[: _DATE.size]), _read_time(data[_DATE.size :]))


LEAF_WRITERS: dict[type, tuple[int, Callable[[Any], bytes]]] = {
    int: (BIG_INT, lambda value: value.to_bytes(value.bit_length() // 8 + 1, "big", signed=True)),
    # The letter case of the exponent follows the thread's decimal context.
    Decimal: (DECIMAL, lambda value: str(value).replace("e", "E").encode()),
    UUID: (UUID_, lambda value: value.bytes),
    date: (DATE, _write_date),
    time: (TIME, _write_time),
    datetime: (DATETIME, _write_datetime),
    timedelta: (
        TIMEDELTA,
        lambda value: _TIMEDELTA.pack(value.days, value.seconds, value.microseconds),
    ),
    type(Path()): (PATH, _write_text),
    PurePosixPath: (PURE_POSIX_PATH, _write_text),
    PureWindowsPath: (PURE_WINDOWS_PATH, _write_text),
    Secret: (SECRET, _write_secret),
}

_LEAF_READERS: dict[int, Callable[[bytes], Any]] = {
    BIG_INT: lambda data: int.from_bytes(data, "big", signed=True),
    DECIMAL: lambda data: Decimal(data.decode("ascii")),
    UUID_: lambda data: UUID(bytes=data),
    DATE: _read_date,
    TIME: _read_time,
    DATETIME: _read_datetime,
    TIMEDELTA: lambda data: timedelta(*_TIMEDELTA.unpack(data)),
    PATH: lambda data: Path(_read_text(data)),
    PURE_POSIX_PATH: lambda data: PurePosixPath(_read_text(data)),
    PURE_WINDOWS_PATH: lambda data: PureWindowsPath(_read_text(data)),
    SECRET: _read_secret,
}

LEAVES: frozenset[type] = frozenset({type(None), bool, float, str, bytes, *LEAF_WRITERS})
"""The types that hold no other value."""


def read_leaf(code: int, data: bytes) -> Any:
    """Return the value that an extension with a payload stands for."""
    read = _LEAF_READERS.get(code)
    if read is None or not data:
        raise ValueError(f"extension {code} is damaged, or was written by a newer version")
    return read(data)
