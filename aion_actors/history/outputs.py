"""The rows of output streams, which users know simply as streams.

Each entry has an offset, from 1. A few entries that one source adds at one time are one row, a
*piece*. A second row says which source wrote which offsets, so that they can be taken back if it
runs again.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

from aion_actors.history import rows
from aion_actors.history.chunks import unpack
from aion_actors.history.stream import Stream
from aion_actors.model.written import ITEM_OVERHEAD_BYTES
from aion_actors.stores.contract import Reader

_SOURCE = struct.Struct(">QIQ")
_OFFSET_BYTES = 8


class Source(NamedTuple):
    """An activity by its ordinal, or a turn of the workflow's code. For a reset both are 0."""

    run_start: int
    ordinal: int = 0
    turn: int = 0


class Piece(NamedTuple):
    """Either encoded values, or one reset with the first and last offset of each range."""

    values: tuple[bytes, ...]
    discard: tuple[tuple[int, int], ...] = ()

    @property
    def length(self) -> int:
        """How many offsets it takes."""
        return len(self.values) or 1

    @property
    def size_bytes(self) -> int:
        """What it counts for towards the limit."""
        return sum(map(len, self.values)) + ITEM_OVERHEAD_BYTES * self.length


class Span(NamedTuple):
    """Consecutive offsets that one source has written, the last of them after event `seq`."""

    source: Source
    name: str
    first: int
    last: int
    seq: int


def end_key(stream: Stream, name: str = "") -> bytes:
    return rows.owned_key(stream.key, rows.OUTPUT_END, name)


def piece_key(stream: Stream, name: str, last: int) -> bytes:
    return rows.owned_key(stream.key, rows.OUTPUT_PIECE) + _position(name, last)


def run_prefix(stream: Stream) -> bytes:
    """That of the current run's spans."""
    return rows.owned_key(stream.key, rows.OUTPUT_SPAN, stream.run_start)


def source_prefix(stream: Stream, source: Source) -> bytes:
    return rows.owned_key(stream.key, rows.OUTPUT_SPAN) + _SOURCE.pack(*source)


def span_key(stream: Stream, source: Source, name: str, first: int) -> bytes:
    return source_prefix(stream, source) + _position(name, first)


def read_span(key: bytes, row: bytes) -> Span:
    rest = key[rows.OWNED_PREFIX_BYTES :]
    source = Source(*_SOURCE.unpack_from(rest))
    return Span(source, *read_position(rest[_SOURCE.size :]), *unpack(row))


def read_position(data: bytes) -> tuple[str, int]:
    """Return the name and the offset with which a key ends."""
    return data[: -_OFFSET_BYTES - 1].decode(), int.from_bytes(data[-_OFFSET_BYTES:], "big")


def read_pieces(
    store: Reader, stream: Stream, name: str, after: int, limit: int
) -> list[tuple[int, Piece]]:
    """Return the first pieces that go past that offset, each with its last offset."""
    start, stop = piece_key(stream, name, after + 1), piece_key(stream, name, 2**64 - 1)
    return [
        (int.from_bytes(key[-_OFFSET_BYTES:], "big"), Piece(*unpack(row)))
        for key, row in store.scan(start, stop, limit)
    ]


def read_ends(store: Reader, stream: Stream) -> Iterator[tuple[str, int]]:
    """Yield the name of each of the id's output streams, in order, and its last offset."""
    for key, row in rows.each_with_prefix(store, end_key(stream)) if stream.output_writes else ():
        yield key[rows.OWNED_PREFIX_BYTES :].decode(), unpack(row)


def _position(name: str, offset: int) -> bytes:
    # No name has a control character, so none is mistaken for the beginning of another.
    return name.encode() + b"\0" + offset.to_bytes(_OFFSET_BYTES, "big")
