"""The msgpack extension types. Stores hold these bytes for ever, so codes are only ever added.

A leaf is an extension with a payload. A container is an array that starts with a tag, which is an
extension without one. Nesting containers inside payloads would copy the bytes once per level.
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

BIG_INT = 1
DECIMAL = 2
UUID_ = 3
DATE = 4
TIME = 5
DATETIME = 6
TIMEDELTA = 7
PATH = 8
PURE_POSIX_PATH = 9
PURE_WINDOWS_PATH = 10
SECRET = 11

TUPLE = 16
SET = 17
FROZENSET = 18
PAIRS = 19
RECORD = 20
NAMED_TUPLE = 21
ENUM = 22
FAILURE = 23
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
    """A value that is stored and given to the code, but masked wherever it is shown.

    It holds a scalar, or lists and dicts of scalars. The store and its exports hold it unmasked.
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
