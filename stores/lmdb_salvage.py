"""Copies the intact records of a damaged store, and notes where others may have been lost.

LMDB itself can kill a process that reads damaged pages. `lmdb.verify` walks them safely, but has
no public way to give the records that it passes, so this is the one place that uses its private
parts.
"""

# mypy: allow-untyped-calls
from __future__ import annotations

import bisect
import collections
import contextlib
import mmap
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from lmdb import verify

from aion_actors.model.errors import StoreDamaged, StoreError
from aion_actors.stores.lmdb import LmdbStore
from aion_actors.stores.lmdb_environment import store_error
from aion_actors.stores.lmdb_folder import DATA_FILE, is_owned, read_format
from aion_actors.stores.lmdb_records import IDS, TABLE_NAMES, is_intact, seal
from aion_actors.stores.lmdb_tables import Tables
from aion_actors.stores.lmdb_upgrade import NEW_NAMES

_TABLES = {
    f"main/{name.decode()}": table
    for table in TABLE_NAMES
    for name in (table, NEW_NAMES.get(table, table))
}
_PAST_EVERY_KEY = b"\xff" * 512
_BATCH_BYTES = 4 * 1024 * 1024
_IDS_PER_READ = 500
_NODE_HEADER_BYTES = _PAGE_NUMBER_BYTES = 8


class Gaps:
    """The ranges of a table's keys in which records may have been lost, without their ends."""

    def __init__(self) -> None:
        self._lows: list[bytes] = []
        self._highs: list[bytes] = []

    def __bool__(self) -> bool:
        return bool(self._lows)

    def add(self, low: bytes, high: bytes) -> None:
        while self._highs and self._highs[-1] > low:
            low, high = min(low, self._lows.pop()), max(high, self._highs.pop())
        self._lows.append(low)
        self._highs.append(high)

    def touch(self, prefix: bytes) -> bool:
        """Whether a key that begins with `prefix` could lie in one."""
        index = bisect.bisect_right(self._highs, prefix)
        return index < len(self._lows) and self._lows[index] < prefix + _PAST_EVERY_KEY


class IntactRecords(LmdbStore):
    """A scratch store in the new folder `path`, of the records in `source` that are intact."""

    def __init__(self, source: Path, path: Path) -> None:
        super().__init__(path)
        try:
            walk = self._fill(source)
        except BaseException:
            self.close()
            raise
        self.gaps, self.may_lack_last_commit = walk.gaps, walk.has_lost_a_header

    def ids(self) -> Iterator[str]:
        """Every id, whatever the rows say."""
        start = b""
        while page := self._environment.read(Tables.ids, start, _IDS_PER_READ):
            yield from (key.decode() for key in page)
            start = page[-1] + b"\0"

    def restore_ids(self, streams: Iterable[tuple[bytes, bytes]]) -> None:
        """Of these pairs of an id and its stream, write those that may have been lost."""
        lost = self.gaps[IDS].touch
        self._keep([(IDS, id, seal(IDS, id, stream)) for id, stream in streams if lost(id)])

    def _keep(self, records: list[tuple[bytes, bytes, bytes]]) -> None:
        self._environment.write(Tables.put_sealed, records)

    def _fill(self, source: Path) -> _Walk:
        data = source / DATA_FILE
        try:
            if not data.exists():
                raise StoreError(f"there is no {DATA_FILE} in {source}; check the path")
            with contextlib.suppress(StoreDamaged, FileNotFoundError):
                read_format(source)  # Only a newer format is a reason to stop.
            if is_owned(source):
                raise StoreError(f"an engine is running on the store at {source}; stop it first")
            before = data.stat()
            with data.open("rb") as file:
                walk = _Walk(file, before.st_size, self._keep)
                walk.run()
            if data.stat().st_mtime_ns != before.st_mtime_ns:
                raise StoreError(f"the store at {source} is being written; stop its clients first")
        except verify.VerifyError as error:
            raise StoreDamaged(
                f"nothing can be salvaged from {data} ({error}); restore it from a backup"
            ) from None
        except OSError as error:
            raise store_error(source, "salvage", error) from error
        return walk


class _Walk(verify._Verifier):
    """Any problem opens a gap, from the last intact record to the next."""

    MAX_ERRORS = 2**63

    def __init__(
        self, file: IO[bytes], size: int, keep: Callable[[list[tuple[bytes, bytes, bytes]]], None]
    ) -> None:
        super().__init__(file, size)
        self._keep = keep
        self._batch: list[tuple[bytes, bytes, bytes]] = []
        self._batch_bytes = self._node_bytes = 0
        self.gaps: dict[bytes, Gaps] = collections.defaultdict(Gaps)
        self.has_lost_a_header = False
        self._last_key = b""
        self._gap_from: bytes | None = None
        self._missing: collections.Counter[bytes] = collections.Counter()
        self._knows_free_pages = True

    def run(self) -> None:
        self.verify()
        for table in TABLE_NAMES:
            if table not in self.gaps:
                if not self._knows_free_pages:
                    raise verify.VerifyError("its lists of tables and of free pages are damaged")
                self.gaps[table].add(b"", _PAST_EVERY_KEY)
        if self._knows_free_pages:
            self._walk_lost_leaves()
        self._keep(self._batch)

    def _walk_lost_leaves(self) -> None:
        """A page that is neither reached nor free lies below a damaged one, and may be intact.

        Its records' checksums tell their table. They come in no order, so they close a table's
        gaps only if they make up its count.
        """
        gaps, self.gaps = self.gaps, collections.defaultdict(Gaps)
        tables = {table: name for name, table in _TABLES.items() if gaps[table]}
        counted, in_order = +self._missing, verify._key_cmp(0)
        for number in range(verify.NUM_METAS, self.next_pgno):
            page = None if self.live[number] or self.free[number] else self.read_page(number)
            if page and (self._pg_pgno(page, 0), self._pg_flags(page, 0)) == (
                number,
                verify.P_LEAF,
            ):
                for name in tables.values():
                    ctx = {"name": name, "last_key": None, "key_cmp": in_order, "overflow": 0}
                    self._walk_leaf(ctx, number, page)
        self.gaps = gaps | {table: Gaps() for table in counted if self._missing[table] == 0}

    def err(self, msg: str) -> None:
        if msg.startswith("freeDB"):
            self._knows_free_pages = False
        if self._gap_from is None:
            self._gap_from = self._last_key

    def _read_at(self, off: int, n: int) -> Any:
        """One header stands in for the other. It is of the last commit, or of the one before."""
        data = super()._read_at(off, n)
        if not hasattr(self, "meta") and off in (0, mmap.PAGESIZE) and not any(data):
            self.has_lost_a_header = True
            return super()._read_at(mmap.PAGESIZE - off, n)
        return data

    def _check_counts(self, name: str, db: Any, ctx: dict[str, Any]) -> None:
        """`_verify_tree` checks a table's count, as it is not a problem at the table's end."""
        if name not in _TABLES:
            super()._check_counts(name, db, ctx)

    def _verify_tree(self, name: str, db: Any, *rest: Any, **named: Any) -> Any:
        self._last_key, self._gap_from = b"", None
        result = super()._verify_tree(name, db, *rest, **named)
        if table := _TABLES.get(name):
            gaps = self.gaps[table]
            self._missing[table] += db.entries
            if self._gap_from is not None:
                gaps.add(self._gap_from, _PAST_EVERY_KEY)
            if self._missing[table] and not gaps:
                gaps.add(b"", _PAST_EVERY_KEY)
        return result

    def _walk_leaf(self, ctx: dict[str, Any], pgno: int, buf: bytes) -> None:
        """Records fill the end of a page, so any that its list lacks leave bytes unexplained."""
        self._node_bytes, before = 0, self._last_key
        super()._walk_leaf(ctx, pgno, buf)
        if self._node_bytes != self.psize - self._pg_upper(buf, 0):
            self._gap_from = before if self._gap_from is None else min(before, self._gap_from)

    def _leaf_value(self, ctx: dict[str, Any], *node: Any) -> None:
        if (table := _TABLES.get(ctx["name"])) is None:
            super()._leaf_value(ctx, *node)
            return
        page_number, index, page, offset, flags, key_bytes, size, key = node
        start, is_large = offset + _NODE_HEADER_BYTES + key_bytes, flags & verify.F_BIGDATA
        end = start + (_PAGE_NUMBER_BYTES if is_large else size)
        self._node_bytes += end - offset + (end - offset) % 2
        stored = page[start:end]
        if is_large:
            stored = self._bigdata(ctx, page_number, index, page, start, size, True)
        if not stored or not is_intact(table, key, stored):
            self.err("a record is damaged")
            return
        if self._gap_from is not None and key > self._gap_from:
            self.gaps[table].add(self._gap_from, key)
            self._gap_from = None
        self._last_key = key
        self._missing[table] -= 1
        self._batch.append((table, key, stored))
        self._batch_bytes += len(key) + len(stored)
        if self._batch_bytes >= _BATCH_BYTES:
            self._keep(self._batch)
            self._batch, self._batch_bytes = [], 0
