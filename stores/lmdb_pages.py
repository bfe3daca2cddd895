"""Parses an LMDB 0.9 data file with ordinary reads, trusting none of it.

LMDB follows whatever a mapped page says, and a wrong number there can kill the process.
"""

from __future__ import annotations

import os
import struct
from typing import NamedTuple

META_PAGES = 2
WORD = struct.Struct("N")
NO_PAGE = 2 ** (8 * WORD.size) - 1

_MAGIC = 0xBEEFC0DE
_DATA_VERSION = 1
_PAGE_SIZES = {2**power for power in range(9, 17)}
_BRANCH_PAGE, _LEAF_PAGE, _OVERFLOW_PAGE, _META_PAGE = 0x01, 0x02, 0x04, 0x08
_OVERFLOW_NODE, _TABLE_NODE = 0x01, 0x02
_ORDER_FLAGS, _INTEGER_KEYS = 0x7F, 0x08
_MAX_DEPTH = 32

_PAGE_HEADER = struct.Struct("NHHHH")  # number, padding, flags, start and end of free space
_OVERFLOW_HEADER = struct.Struct("NHHI")  # number, padding, flags, pages
_NODE_HEADER = struct.Struct("HHHH")  # low and high half of a size or page, flags, key size
_TREE = struct.Struct("IHHNNNNN")
_META = struct.Struct(f"IIPN{_TREE.format}{_TREE.format}NN")


class Unreadable(Exception):
    """What is wrong with the file, worded to follow its name."""


class Tree(NamedTuple):
    padding: int
    flags: int
    depth: int
    branch_pages: int
    leaf_pages: int
    overflow_pages: int
    records: int
    root: int


class Meta(NamedTuple):
    """One of the two headers, which commits overwrite in turn."""

    transaction: int
    page_bytes: int
    last_page: int
    free_list: Tree
    catalogue: Tree


class Record(NamedTuple):
    key: bytes
    size: int
    inline: bytes
    overflow_page: int | None


def read_metas(descriptor: int) -> tuple[Meta, Meta]:
    """Both headers in the order of the file. A commit may be halfway through writing one."""
    size = _PAGE_HEADER.size + _META.size
    page_bytes = _meta_at(_read(descriptor, 0, size), 0).page_bytes
    both = _read(descriptor, 0, page_bytes + size)
    return _meta_at(both, 0), _meta_at(both, page_bytes)


def check_metas(even: Meta, odd: Meta) -> None:
    """LMDB believes the higher transaction, so a wrong one would silently undo a commit."""
    older, newer = sorted((even, odd))
    if (
        even.transaction % 2
        or newer.transaction - older.transaction != 1
        or newer.last_page < older.last_page
        or newer.page_bytes != older.page_bytes
        or newer.free_list.flags & _ORDER_FLAGS != _INTEGER_KEYS
        or newer.catalogue.flags
    ):
        raise Unreadable("has a damaged header")


def _meta_at(data: bytes, offset: int) -> Meta:
    fields = _META.unpack_from(data, offset + _PAGE_HEADER.size)
    magic, version, _, _, page_bytes = fields[:5]
    _, _, kind, _, _ = _PAGE_HEADER.unpack_from(data, offset)
    if (kind, magic, version) != (
        _META_PAGE,
        _MAGIC,
        _DATA_VERSION,
    ) or page_bytes not in _PAGE_SIZES:
        raise Unreadable("is not an LMDB 0.9 file for this kind of machine")
    return Meta(fields[-1], page_bytes, fields[-2], Tree(*fields[4:12]), Tree(*fields[12:20]))


def _read(descriptor: int, offset: int, size: int) -> bytes:
    # A damaged size must not become a huge allocation.
    if size <= max(_PAGE_SIZES) or offset + size <= os.fstat(descriptor).st_size:
        data = os.pread(descriptor, size, offset)
        # One read gives at most 2 GiB.
        while len(data) < size and (
            more := os.pread(descriptor, size - len(data), offset + len(data))
        ):
            data += more
        if len(data) == size:
            return data
    raise Unreadable("has been cut short")


def damaged_page(number: int) -> Unreadable:
    return Unreadable(f"is damaged at page {number}")


class Snapshot:
    """The pages of one commit. Unless a reader holds it, later commits may overwrite them."""

    def __init__(self, descriptor: int, meta: Meta) -> None:
        self._descriptor = descriptor
        self.meta = meta

    def tables(self) -> dict[bytes, Tree]:
        """The named databases, which are few enough to be listed on one page."""
        catalogue = self.meta.catalogue
        records = self.leaf(catalogue.root, _TABLE_NODE)
        if catalogue.depth != 1 or any(record.size != _TREE.size for record in records):
            raise damaged_page(catalogue.root)
        tables = {record.key: Tree(*_TREE.unpack(record.inline)) for record in records}
        if list(tables) != sorted(tables) or any(tree.flags for tree in tables.values()):
            raise damaged_page(catalogue.root)
        return tables

    def check_root(self, tree: Tree) -> None:
        if tree.root == NO_PAGE:
            sound = tree.depth == tree.records == 0
        elif tree.depth == 1:
            sound = len(self.leaf(tree.root)) == tree.records
        else:
            children = {child for _, child in self.branch(tree.root)}
            sound = len(children) == tree.leaf_pages or 2 < tree.depth <= _MAX_DEPTH
        if not sound:
            raise Unreadable("has a table that does not match its description")

    def branch(self, number: int) -> list[tuple[bytes, int]]:
        """The lowest key and the page of each child. The first key means nothing."""
        page, nodes = self._nodes(number, _BRANCH_PAGE)
        children = []
        for start, end in nodes:
            low, high, top, key_bytes = _NODE_HEADER.unpack_from(page, start)
            start += _NODE_HEADER.size
            if not 0 <= end - start - key_bytes <= 1:
                raise damaged_page(number)
            children.append((page[start : start + key_bytes], low | high << 16 | top << 32))
        return children

    def leaf(self, number: int, plain_flags: int = 0) -> list[Record]:
        page, nodes = self._nodes(number, _LEAF_PAGE)
        records = []
        for start, end in nodes:
            low, high, flags, key_bytes = _NODE_HEADER.unpack_from(page, start)
            size, middle = low | high << 16, start + _NODE_HEADER.size + key_bytes
            key, spare = page[start + _NODE_HEADER.size : middle], end - middle
            if flags == plain_flags and 0 <= spare - size <= 1:
                records.append(Record(key, size, page[middle : middle + size], None))
            elif flags == _OVERFLOW_NODE and not plain_flags and 0 <= spare - WORD.size <= 1:
                records.append(Record(key, size, b"", WORD.unpack_from(page, middle)[0]))
            else:
                raise damaged_page(number)
        return records

    def value(self, record: Record) -> tuple[bytes, range]:
        """The record's value, and the pages that it has to itself."""
        first = record.overflow_page
        if first is None:
            return record.inline, range(0)
        data = self._from_page(first, _OVERFLOW_HEADER.size + record.size)
        number, _, flags, count = _OVERFLOW_HEADER.unpack_from(data)
        fits = len(data) <= count * self.meta.page_bytes
        if (number, flags) != (first, _OVERFLOW_PAGE) or not fits:
            raise damaged_page(first)
        return data[_OVERFLOW_HEADER.size :], range(first, first + count)

    def _from_page(self, number: int, size: int) -> bytes:
        if not META_PAGES <= number <= self.meta.last_page:
            raise Unreadable("refers to a page that it does not have")
        return _read(self._descriptor, number * self.meta.page_bytes, size)

    def _nodes(self, number: int, kind: int) -> tuple[bytes, list[tuple[int, int]]]:
        """The page, and where each node starts and ends. Nodes fill its end without gaps."""
        page = self._from_page(number, self.meta.page_bytes)
        found, _, flags, lower, upper = _PAGE_HEADER.unpack_from(page)
        if (found, flags) != (number, kind) or not _PAGE_HEADER.size < lower <= upper < len(page):
            raise damaged_page(number)
        count, odd = divmod(lower - _PAGE_HEADER.size, 2)
        starts = struct.unpack_from(f"{count}H", page, _PAGE_HEADER.size)
        ordered = sorted(set(starts))
        if (
            odd
            or len(ordered) != count
            or ordered[0] != upper
            or ordered[-1] + _NODE_HEADER.size > len(page)
        ):
            raise damaged_page(number)
        ends = dict(zip(ordered, [*ordered[1:], len(page)], strict=True))
        return page, [(start, ends[start]) for start in starts]
