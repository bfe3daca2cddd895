"""Search attributes: which values they may have, and their rows in the index."""

from __future__ import annotations

import math
import reprlib
import struct
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from aion_actors.history import rows
from aion_actors.history.journal import AnyJournal
from aion_actors.history.stream import Stream
from aion_actors.model.codec import decode, encode
from aion_actors.model.errors import InvalidValue
from aion_actors.model.limits import MAX_NAME_BYTES, check_name
from aion_actors.model.other_types import as_builtin
from aion_actors.model.times import to_microseconds

MAX_ATTRIBUTES = 64
MAX_LIST_ITEMS = 100


def encode_attributes(values: Mapping[str, Any]) -> bytes:
    """Check a change of attributes, in which None removes one, and return its stored form."""
    if not isinstance(values, Mapping) or len(values) > MAX_ATTRIBUTES:
        raise InvalidValue(f"attributes must be a mapping of up to {MAX_ATTRIBUTES} names")
    checked = {}
    for name, value in values.items():
        value = str.__str__(value) if isinstance(value, str) else as_builtin(value)
        if isinstance(value, list | tuple):
            if len(value) > MAX_LIST_ITEMS:
                raise InvalidValue(f"attribute {name!r} has more than {MAX_LIST_ITEMS} items")
            value = [str.__str__(item) if isinstance(item, str) else item for item in value]
        checked[check_name(name, "an attribute's name")] = value
        prefixes(name, value)
    return encode(checked)


def prefixes(name: str, value: object) -> set[bytes]:
    """With a stream key after them: the index rows of a run whose attribute has that value."""
    if value is None:
        return set()
    if isinstance(value, list):
        return {item_prefix(name, item) for item in value}
    return {value_prefix(name, value)}


def item_prefix(name: str, item: object) -> bytes:
    if not isinstance(item, str):
        raise InvalidValue(f"attribute {name!r}: a list holds only text, not {reprlib.repr(item)}")
    return _name_prefix(name) + b"l" + _text(name, item)


def value_prefix(name: str, value: object) -> bytes:
    """Its first ten bytes give the name and the type, and the rest sorts as the values do."""
    value = value if isinstance(value, str) else as_builtin(value)
    if isinstance(value, bool):
        ordered = b"b" + bytes([value])
    elif isinstance(value, str):
        ordered = b"t" + _text(name, value)
    elif isinstance(value, datetime):
        ordered = b"d" + (to_microseconds(value) + 2**63).to_bytes(8, "big")
    elif (type(value) is float and math.isfinite(value)) or (
        type(value) is int and -(2**63) <= value < 2**63
    ):
        ordered = b"n" + _number(value)
    else:
        raise InvalidValue(
            f"attribute {name!r} must be text, a finite float, a 64-bit int, a bool, an aware "
            f"datetime or a list of text, not this {type(value).__name__}"
        )
    return _name_prefix(name) + ordered


def read_attributes(row: bytes | None) -> dict[str, Any]:
    return {} if row is None else dict(decode(row))


def update_attributes(journal: AnyJournal, stream: Stream, changes: Mapping[str, Any]) -> None:
    key = rows.owned_key(stream.key, rows.ATTRIBUTES)
    values = read_attributes(journal.row(key))
    for name, value in changes.items():
        old, new = prefixes(name, values.pop(name, None)), prefixes(name, value)
        for prefix in old - new:
            journal.put(prefix + stream.key, None)
        for prefix in new - old:
            journal.put(prefix + stream.key, stream.workflow_id.encode())
        if value is not None:
            values[name] = value
    journal.put(key, encode(values) if values else None)


def _name_prefix(name: str) -> bytes:
    return rows.ATTRIBUTE_INDEX + rows.name_hash(check_name(name, "an attribute's name"))


def _text(name: str, text: str) -> bytes:
    data = text[: MAX_NAME_BYTES + 1].encode(errors="surrogatepass")
    if len(data) > MAX_NAME_BYTES or b"\0" in data:
        raise InvalidValue(
            f"attribute {name!r}: text is at most {MAX_NAME_BYTES} bytes, with no NUL"
        )
    return data + b"\0"


def _number(value: float) -> bytes:
    """The nearest float, and how far an int is from it, so 1 equals 1.0 and no digit is lost."""
    nearest = float(value) + 0.0  # Adding turns -0.0 into 0.0.
    (bits,) = struct.unpack(">Q", struct.pack(">d", nearest))
    bits ^= 2**64 - 1 if nearest < 0 else 2**63
    rest = value - int(nearest) if isinstance(value, int) else 0
    return struct.pack(">QH", bits, rest + 2**15)
