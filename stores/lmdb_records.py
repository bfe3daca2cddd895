"""The checksum that ends every stored value. This is a stored format.

It covers the table's name and the key too, so a sound record in the wrong place does not pass.
"""

from __future__ import annotations

import struct
from zlib import crc32

TABLE_NAMES = IDS, HEADS, CHUNKS, ROWS, INBOX, META = (
    b"ids",
    b"heads",
    b"chunks",
    b"rows",
    b"inbox",
    b"meta",
)

_CHECKSUM = struct.Struct("<I")
_VALUE = slice(-_CHECKSUM.size)
_pack_checksum = _CHECKSUM.pack
# The CRC-32 of any bytes followed by their own little-endian CRC-32.
_RESIDUE = 0x2144DF1C
# Below this, copying a value costs less than a second call.
_LARGE_BYTES = 2048


class BadRecord(Exception):
    """A table gave something other than what was written to it."""


def seal(table: bytes, key: bytes, value: bytes) -> bytes:
    if len(value) < _LARGE_BYTES:
        return value + _pack_checksum(crc32(table + key + value))
    return value + _pack_checksum(crc32(value, crc32(table + key)))


def is_intact(table: bytes, key: bytes, stored: bytes) -> bool:
    return crc32(stored, crc32(table + key)) == _RESIDUE


def unseal(table: bytes, key: bytes, stored: bytes) -> bytes:
    if crc32(stored, crc32(table + key)) != _RESIDUE:
        raise BadRecord(f"a record in {table.decode()!r} fails its checksum")
    return stored[_VALUE]


def out_of_place(table: bytes) -> BadRecord:
    return BadRecord(f"a record in {table.decode()!r} is missing or out of place")
