"""A run's headers: their limits, and their stored form."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from types import MappingProxyType

from aion_actors.model.codec import decode, encode
from aion_actors.model.errors import InvalidValue
from aion_actors.model.limits import FORBIDDEN, check_name

MAX_HEADERS = 64
MAX_HEADER_BYTES = 16 * 1024
"""For all the names and values together."""

_TOO_LARGE = f"headers may have {MAX_HEADER_BYTES:,} bytes of UTF-8 in all, and these have more"


def check_headers(given: object) -> dict[str, str]:
    """Return a plain copy, or raise `InvalidValue`. No error quotes a value."""
    if not isinstance(given, Mapping):
        raise InvalidValue(f"headers must be a mapping of str to str, not {type(given).__name__}")
    if len(given) > MAX_HEADERS:
        raise InvalidValue(f"a run may have {MAX_HEADERS} headers, not {len(given):,}")
    checked, size = {}, 0
    for key, value in given.items():
        name = check_name(key, "a header's name")
        what = f"the header {reprlib.repr(name)}"
        if not isinstance(value, str):
            raise InvalidValue(f"{what} must be a str, not {type(value).__name__}")
        if len(value) > MAX_HEADER_BYTES:
            raise InvalidValue(_TOO_LARGE)
        if FORBIDDEN.search(value):
            raise InvalidValue(f"{what} has a control character or a lone surrogate")
        checked[name] = str.__str__(value)  # The plain text of a string enum's member.
        size += len(name.encode()) + len(value.encode())
    if size > MAX_HEADER_BYTES:
        raise InvalidValue(_TOO_LARGE)
    return checked


def pack_headers(headers: Mapping[str, str]) -> bytes:
    return encode(dict(headers)) if headers else b""


def read_headers(data: bytes) -> Mapping[str, str]:
    """Return them as a mapping that cannot be changed."""
    return MappingProxyType(decode(data) if data else {})
