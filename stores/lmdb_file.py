"""Checks an LMDB 0.9 data file with ordinary reads, before it is mapped.

Touching a mapped page beyond the end of the file kills the process with SIGBUS.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from aion_actors.model.errors import StoreDamaged

_MAGIC = 0xBEEFC0DE
_DATA_VERSION = 1
_PAGE_SIZES = {2**power for power in range(9, 17)}
_BRANCH_PAGE = 0x01
_OVERFLOW_NODE = 0x01

_WORD = struct.Struct("N")
_NO_PAGE = 2 ** (8 * _WORD.size) - 1
_PAGE_HEADER = struct.Struct("NHHHH")  # number, padding, flags, start and end of free space
_NODE_HEADER = struct.Struct("HHHH")  # low and high half of a size or page, flags, key size
_TREE = "IHHNNNNN"  # padding, flags, depth, four counts, root page
_META = struct.Struct(f"IIPN{_TREE}{_TREE}NN")


class _Meta(NamedTuple):
    transaction: int
    page_bytes: int
    free_list_root: int
    last_page: int


class _Unreadable(Exception):
    pass


def check_data_file(path: Path) -> None:
    """Raise `StoreDamaged` unless `path` is an LMDB file with all the pages that it uses."""
    with path.open("rb", buffering=0) as file:
        descriptor = file.fileno()
        try:
            meta = _latest_meta(descriptor)
            # A commit in another process may have reused the pages while they were being read.
            while not _is_whole(descriptor, meta):
                previous, meta = meta, _latest_meta(descriptor)
                if meta == previous:
                    raise _Unreadable("has been cut short")
        except _Unreadable as problem:
            raise StoreDamaged(f"{path} {problem}; restore the store from a backup") from None


def _read(descriptor: int, offset: int, size: int) -> bytes:
    if offset + size > os.fstat(descriptor).st_size:
        raise _Unreadable("has been cut short")
    return os.pread(descriptor, size, offset)


def _meta_at(descriptor: int, offset: int) -> _Meta:
    fields = _META.unpack(_read(descriptor, offset + _PAGE_HEADER.size, _META.size))
    magic, version, _, _, page_bytes = fields[:5]
    if (magic, version) != (_MAGIC, _DATA_VERSION) or page_bytes not in _PAGE_SIZES:
        raise _Unreadable("is not an LMDB 0.9 file for this kind of machine")
    return _Meta(fields[-1], page_bytes, free_list_root=fields[11], last_page=fields[-2])


def _latest_meta(descriptor: int) -> _Meta:
    first = _meta_at(descriptor, 0)
    return max(first, _meta_at(descriptor, first.page_bytes))


def _is_whole(descriptor: int, meta: _Meta) -> bool:
    page_count = os.fstat(descriptor).st_size // meta.page_bytes
    if meta.last_page < page_count:
        return True
    # LMDB never writes a page that one transaction both took and freed, so a sound file can end
    # early. The pages it lacks are then all on the free list.
    try:
        free = {page for page in _free_pages(descriptor, meta) if page >= page_count}
    except (_Unreadable, struct.error):
        return False
    return all(page in free for page in range(page_count, meta.last_page + 1))


def _free_pages(descriptor: int, meta: _Meta) -> Iterator[int]:
    pending = [] if meta.free_list_root == _NO_PAGE else [meta.free_list_root]
    visited: set[int] = set()
    while pending:
        number = pending.pop()
        if number in visited:
            raise _Unreadable("has a loop in its free list")
        visited.add(number)
        page = _read(descriptor, number * meta.page_bytes, meta.page_bytes)
        _, _, page_flags, offsets_end, _ = _PAGE_HEADER.unpack_from(page)
        for (offset,) in struct.iter_unpack("H", page[_PAGE_HEADER.size : offsets_end]):
            low, high, flags, key_bytes = _NODE_HEADER.unpack_from(page, offset)
            if page_flags & _BRANCH_PAGE:
                pending.append(low | high << 16 | flags << 32)
                continue
            start, size = offset + _NODE_HEADER.size + key_bytes, low | high << 16
            if flags & _OVERFLOW_NODE:
                (first,) = _WORD.unpack_from(page, start)
                value = _read(descriptor, first * meta.page_bytes + _PAGE_HEADER.size, size)
            else:
                value = page[start : start + size]
            (count,) = _WORD.unpack_from(value)
            yield from struct.unpack_from(f"{count}N", value, _WORD.size)
