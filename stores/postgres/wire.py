"""PostgreSQL's binary forms of the few types that we send."""

from __future__ import annotations

import struct
from collections.abc import Collection, Sequence

_BYTEA, _INT8 = 17, 20
# Dimensions, whether any element is null, the elements' type, their count and the first index.
_array_header = struct.Struct(">5i").pack
_length = struct.Struct(">i").pack
_sized_int8 = struct.Struct(">iq").pack

int8 = struct.Struct(">q").pack
float8 = struct.Struct(">d").pack
number = int.from_bytes


def seconds(field: bytes) -> float:
    return float(struct.unpack(">d", field)[0])


def bytea_array(values: Sequence[bytes]) -> bytes:
    parts = [_array_header(1, 0, _BYTEA, len(values), 1)] * (2 * len(values) + 1)
    parts[1::2] = map(_length, map(len, values))
    parts[2::2] = values
    return b"".join(parts)


def int8_array(values: Collection[int]) -> bytes:
    header = _array_header(1, 0, _INT8, len(values), 1)
    return header + b"".join([_sized_int8(8, value) for value in values])
