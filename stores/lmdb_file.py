"""Checks a data file without mapping it: briefly before every open, or in full on request."""

from __future__ import annotations

import os
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

from aion_actors.model.errors import StoreDamaged
from aion_actors.stores.lmdb_pages import (
    META_PAGES,
    NO_PAGE,
    WORD,
    Meta,
    Snapshot,
    Tree,
    Unreadable,
    check_metas,
    damaged_page,
    read_metas,
)
from aion_actors.stores.lmdb_records import TABLE_NAMES, is_intact

SMALL_FILE_BYTES = 4 * 1024 * 1024
"""Up to this size, every page is checked at each open. That costs about 25 ms for each MiB."""


@contextmanager
def reading(path: Path) -> Iterator[int]:
    """A descriptor of the data file, with whatever is wrong in it raised as `StoreDamaged`."""
    with path.open("rb", buffering=0) as file:
        try:
            yield file.fileno()
        except Unreadable as problem:
            raise StoreDamaged(f"{path} {problem}; restore the store from a backup") from None


def check_data_file(path: Path) -> None:
    """Raise `StoreDamaged` unless the file has all its pages, and sound headers and roots.

    Touching a mapped page beyond the end of the file kills the process with SIGBUS.
    """
    with reading(path) as descriptor:
        metas = read_metas(descriptor)
        # A commit in another process may have reused the pages while they were being read.
        while not _is_whole(descriptor, max(metas)):
            previous, metas = metas, read_metas(descriptor)
            if metas == previous:
                raise Unreadable("has been cut short")
        try:
            check_metas(*metas)
            if os.fstat(descriptor).st_size <= SMALL_FILE_BYTES:
                # A bad record is left to whoever reads it, since the other runs can go on.
                check_everything(descriptor, max(metas), checksums=False)
            else:
                _check_roots(Snapshot(descriptor, max(metas)))
        except Unreadable:
            # Trying again could lose to a busy writer for ever, and that writer has checked them.
            if read_metas(descriptor) == metas:
                raise


def check_everything(descriptor: int, meta: Meta, *, checksums: bool = True) -> None:
    """Raise `Unreadable` unless every record is intact and every page has exactly one use."""
    if not _is_whole(descriptor, meta):
        raise Unreadable("has been cut short")
    snapshot = Snapshot(descriptor, meta)
    walk = _Walk(snapshot)
    walk.claim(meta.catalogue.root)
    for name, tree in _check_roots(snapshot).items():
        for page, key, stored in walk.records(tree):
            if checksums and not is_intact(name, key, stored):
                raise Unreadable(f"has a damaged record in {name.decode()!r}, at page {page}")
    for page in walk.free_pages():
        walk.claim(page)
    if len(walk.claimed) - META_PAGES != walk.claimed.count(1):
        raise Unreadable(f"has lost track of page {walk.claimed.index(0, META_PAGES)}")


def _check_roots(snapshot: Snapshot) -> dict[bytes, Tree]:
    tables = snapshot.tables()
    if tables.keys() != set(TABLE_NAMES):
        raise Unreadable("does not have the tables of a store")
    for tree in (snapshot.meta.free_list, *tables.values()):
        snapshot.check_root(tree)
    return tables


def _is_whole(descriptor: int, meta: Meta) -> bool:
    page_count = os.fstat(descriptor).st_size // meta.page_bytes
    if meta.last_page < page_count:
        return True
    # LMDB never writes a page that one transaction both took and freed, so a sound file can end
    # early. The pages it lacks are then all on the free list, which takes a word for each.
    if (meta.last_page - page_count) * WORD.size > page_count * meta.page_bytes:
        return False
    try:
        free = _Walk(Snapshot(descriptor, meta)).free_pages()
        lacking = {page for page in free if page_count <= page <= meta.last_page}
    except Unreadable:
        return False
    return len(lacking) == meta.last_page + 1 - page_count


class _Walk:
    """Visits trees, and each page once at most, so that no loop in the file can hold it."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self.claimed = bytearray(snapshot.meta.last_page + 1)

    def claim(self, page: int) -> None:
        if not META_PAGES <= page < len(self.claimed):
            raise Unreadable("refers to a page that it does not have")
        if self.claimed[page]:
            raise Unreadable(f"uses page {page} twice")
        self.claimed[page] = 1

    def free_pages(self) -> Iterator[int]:
        for page, _, value in self.records(self._snapshot.meta.free_list, integer_keys=True):
            try:
                (count,) = WORD.unpack_from(value)
                pages = struct.unpack_from(f"{count}N", value, WORD.size)
            except struct.error:
                raise damaged_page(page) from None
            if any(higher <= lower for higher, lower in pairwise(pages)):
                raise damaged_page(page)
            yield from pages

    def records(
        self, tree: Tree, *, integer_keys: bool = False
    ) -> Iterator[tuple[int, bytes, bytes]]:
        """The page, key and value of each record, if every one is where a search would look."""
        snapshot = self._snapshot
        step = -1 if integer_keys and sys.byteorder == "little" else 1
        pending: list[tuple[int, int, bytes, bytes | None]] = []
        if tree.root != NO_PAGE:
            pending.append((tree.root, tree.depth, b"", None))
        branch_pages = leaf_pages = overflow_pages = record_count = 0
        while pending:
            page, height, low, high = pending.pop()
            self.claim(page)
            if height > 1:
                branch_pages += 1
                children = snapshot.branch(page)
                keys = [low, *(key[::step] for key, _ in children[1:])]
                _check_order(page, keys, low, high)
                spans = zip(children, keys, [*keys[1:], high], strict=True)
                pending += reversed([(child, height - 1, a, b) for (_, child), a, b in spans])
                continue
            leaf_pages += 1
            records = snapshot.leaf(page)
            record_count += len(records)
            _check_order(page, [record.key[::step] for record in records], low, high)
            for record in records:
                value, own_pages = snapshot.value(record)
                for own in own_pages:
                    self.claim(own)
                overflow_pages += len(own_pages)
                yield page, record.key, value
        counted = branch_pages, leaf_pages, overflow_pages, record_count
        if counted != (tree.branch_pages, tree.leaf_pages, tree.overflow_pages, tree.records):
            raise Unreadable("has a table that does not match its description")


def _check_order(page: int, keys: list[bytes], low: bytes, high: bytes | None) -> None:
    bounded = keys if high is None else [*keys, high]
    if keys[0] < low or any(left >= right for left, right in pairwise(bounded)):
        raise damaged_page(page)
