"""How streams, rows, the inbox and the epoch are laid out in LMDB. This is a stored format.

Every LMDB call gives up the GIL, which a busy thread may then keep for milliseconds, so these
methods make as few as they can.

Numbers are unsigned, big-endian and 8 bytes long. A stream key is 16 bytes, ordered by time. Each
value ends in the checksum that `lmdb_records` describes: the little-endian CRC-32 of the table's
name without its ``2``, the key and the value.

* ``ids``: a workflow id in UTF-8, to its stream key.
* ``heads``: a stream key, to the last sequence number and then the summary.
* ``chunks``: a stream key and the number of the chunk's last event, to what one commit added.
* ``rows2``: 1 to 500 bytes, to a timer or an index entry. In an encrypted store the row ``Xk``
  lists the ids of the keys that are needed, and `keyring` describes how values are sealed.
* ``inbox``: a position, from 1, to a message for the owner.
* ``meta2``: the latest owner's ``epoch``, and the inbox's ``last_position``. Both start at 0.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from itertools import islice
from typing import TypeAlias

import lmdb

from aion_actors.stores import checks
from aion_actors.stores.contract import (
    KEY_STATE_ROW,
    MAX_ROW_KEY_BYTES,
    STREAM_KEY_BYTES,
    Append,
    Chunk,
    Commit,
    Head,
)
from aion_actors.stores.lmdb_records import (
    CHUNKS,
    HEADS,
    IDS,
    INBOX,
    META,
    ROWS,
    TABLE_NAMES,
    BadRecord,
    is_intact,
    out_of_place,
    seal,
    unseal,
)
from aion_actors.stores.lmdb_upgrade import stored_name

Transaction: TypeAlias = "lmdb.Transaction[bytes]"

_NUMBER_BYTES = 8
_EPOCH = b"epoch"
_LAST_POSITION = b"last_position"
_CHECKED_PER_READ = 5000
_BYTES_PER_READ = 4 * 1024 * 1024
_PAST_THE_END = checks.MAX_NUMBER + 1


_NUMBER = struct.Struct(">Q")
_pack, _number = _NUMBER.pack, _NUMBER.unpack_from


def _pack_bound(number: int) -> bytes:
    """Pack a number that is only looked for, and so may lie outside the stored range."""
    return _pack(min(max(number, 0), _PAST_THE_END))


class Tables:
    """The named databases of one environment. The caller supplies each transaction."""

    def __init__(self, environment: lmdb.Environment, *, create: bool) -> None:
        self._environment = environment
        # Only handles opened in a write transaction outlive it. If it creates nothing, it
        # writes nothing. Where there can be none, py-lmdb opens each in a way that lasts.
        may_write = not environment.flags()["readonly"]
        with environment.begin(write=may_write) as txn:
            self._by_name = {
                table: environment.open_db(
                    stored_name(txn, table), txn=txn if may_write else None, create=create
                )
                for table in TABLE_NAMES
            }
            self._ids, self._heads, self._chunks, self._rows, self._inbox, self._meta = (
                self._by_name.values()
            )
            self.are_format_1 = stored_name(txn, ROWS) == ROWS
            if create:
                # So that a counter that is absent can only be damage.
                self._set_counter(txn, _EPOCH, 0)
                self._set_counter(txn, _LAST_POSITION, 0)

    def check_roots(self, txn: Transaction) -> None:
        """LMDB checks each page on its way down to a table's first record."""
        for database in self._by_name.values():
            txn.cursor(database).first()

    def check_records(
        self, txn: Transaction, table: bytes, start: bytes, bad: set[bytes]
    ) -> bytes | None:
        """Check some records from `start` on, and return the key to go on from.

        `table` is added to `bad` if one fails its checksum. One that a search misses is an error.
        """
        database = self._by_name[table]
        cursor = txn.cursor(database)
        if cursor.set_range(start):
            for count, key in enumerate(cursor.iternext(values=False)):
                if count == _CHECKED_PER_READ:
                    return key
                stored = txn.get(key, None, database)
                if not is_intact(table, key, cursor.value() if stored is None else stored):
                    bad.add(table)
                elif stored is None:
                    raise out_of_place(table)
        return None

    def copy(self, txn: Transaction, descriptor: int) -> None:
        self._environment.copyfd(descriptor, compact=True, txn=txn)

    def put_sealed(self, txn: Transaction, records: list[tuple[bytes, bytes, bytes]]) -> None:
        """Write records as another store held them: each one's table, key and stored value."""
        for table, key, stored in records:
            txn.put(key, stored, db=self._by_name[table])

    def ids(self, txn: Transaction, start: bytes, limit: int) -> list[bytes]:
        cursor = txn.cursor(self._ids)
        return list(islice(cursor.iternext(values=False), limit)) if cursor.set_range(start) else []

    def records(self, txn: Transaction, table: bytes, start: bytes) -> list[tuple[bytes, bytes]]:
        """Some of a table's keys and values, from `start` on."""
        found, size, cursor = [], 0, txn.cursor(self._by_name[table])
        for key, stored in islice(cursor, _CHECKED_PER_READ) if cursor.set_range(start) else ():
            found.append((key, unseal(table, key, stored)))
            if (size := size + len(stored)) >= _BYTES_PER_READ:
                break
        return found

    def count(self, txn: Transaction, tables: Sequence[bytes]) -> int:
        return sum(txn.stat(self._by_name[table])["entries"] for table in tables)

    def key_state(self, txn: Transaction) -> bytes:
        stored = txn.get(KEY_STATE_ROW, None, self._rows)
        return b"" if stored is None else unseal(ROWS, KEY_STATE_ROW, stored)

    def raise_epoch(self, txn: Transaction) -> int:
        epoch = self.epoch(txn) + 1
        self._set_counter(txn, _EPOCH, epoch)
        return epoch

    def epoch(self, txn: Transaction) -> int:
        return self._counter(txn, _EPOCH)

    def apply(self, txn: Transaction, commit: Commit) -> None:
        """Write `commit`. A conflict can show midway, and the caller must then abort."""
        if commit.key_state is not None:
            checks.check_key_state(commit, self.key_state(txn))
        for shard, epoch in commit.epochs.items():
            checks.check_epoch(shard, epoch, self.epoch(txn))
        for workflow_id in commit.removals:
            self._remove(txn, workflow_id)
        if commit.appends:
            self._append(txn, commit.appends)
        for stream, seq in commit.trims:
            self._trim(txn, stream, seq)
        if commit.rows:
            self._write_rows(txn, commit.rows)
        for shard, position in commit.consumed:
            if not txn.delete(_pack_bound(position), db=self._inbox):
                raise checks.message_gone(shard, position)
        if commit.posts:
            position = self._counter(txn, _LAST_POSITION)
            for _, message in commit.posts:
                position += 1
                key = _pack(position)
                txn.put(key, seal(INBOX, key, message), db=self._inbox)
            self._set_counter(txn, _LAST_POSITION, position)

    def head(self, txn: Transaction, workflow_id: str) -> Head | None:
        key = checks.id_key(workflow_id)
        if key is None:
            return None
        stored = txn.get(key, None, self._ids)
        if stored is None:
            self._check_gap(txn, key)
            return None
        stream = unseal(IDS, key, stored)
        head = txn.get(stream, None, self._heads)
        if head is None:
            raise BadRecord(f"the stream of workflow {workflow_id!r} is missing")
        head = unseal(HEADS, stream, head)
        return Head(stream, _number(head)[0], head[_NUMBER_BYTES:])

    def heads(self, txn: Transaction, workflow_ids: Sequence[str]) -> list[Head | None]:
        return [self.head(txn, each) for each in workflow_ids]

    def chunks(self, txn: Transaction, stream: bytes, from_seq: int, max_bytes: int) -> list[Chunk]:
        """One that has gone missing is for the caller to notice, from the sequence numbers."""
        found: list[Chunk] = []
        cursor = txn.cursor(self._chunks)
        if len(stream) == STREAM_KEY_BYTES and cursor.set_range(stream + _pack_bound(from_seq)):
            previous = b""
            # Keys alone, since the value after the stream's last may be large and is not wanted.
            for key in cursor.iternext(values=False):
                if key <= previous:
                    raise out_of_place(CHUNKS)
                if not key.startswith(stream):
                    break
                previous, events = key, unseal(CHUNKS, key, cursor.value())
                found.append(Chunk(_number(key, STREAM_KEY_BYTES)[0], events))
                max_bytes -= len(events)
                if max_bytes <= 0:
                    break
        return found

    def scan(
        self, txn: Transaction, start: bytes, stop: bytes, limit: int, reverse: bool
    ) -> list[tuple[bytes, bytes]]:
        """The rows just outside the range are checked too: a damaged key may have left it."""
        if limit <= 0 or start >= stop:
            return []
        cursor = txn.cursor(self._rows)
        # LMDB limits the keys it will look for. One byte more than any row's key sorts the same.
        edge = (stop if reverse else start)[: MAX_ROW_KEY_BYTES + 1]
        on_row = cursor.set_range(edge)
        # An iterator over a cursor that is on no row starts from its end of the table.
        if reverse:
            outside, rows = on_row, cursor.iterprev()
        else:
            outside, rows = cursor.prev() if on_row else cursor.last(), cursor.iternext()
        found: list[tuple[bytes, bytes]] = []
        first = previous = None
        for key, stored in rows:
            value = unseal(ROWS, key, stored)
            before_range = key >= edge if reverse else key < edge
            in_order = previous is None or (key < previous if reverse else key > previous)
            if before_range != outside or not in_order:
                raise out_of_place(ROWS)
            previous = key
            if outside:
                outside, first = False, key
                continue
            if not start <= key < stop:
                break
            found.append((key, value))
            if len(found) == limit:
                break
        for end in {first, previous}:
            if end is not None:
                _check_place(txn, self._rows, ROWS, end)
        return found

    def inbox(self, txn: Transaction, limit: int, max_bytes: int) -> list[tuple[int, bytes]]:
        found: list[tuple[int, bytes]] = []
        for key, stored in islice(txn.cursor(self._inbox), max(limit, 0)):
            message, position = unseal(INBOX, key, stored), _number(key)[0]
            if found and position <= found[-1][0]:
                raise out_of_place(INBOX)
            found.append((position, message))
            if (max_bytes := max_bytes - len(message)) <= 0:
                break
        if found:
            _check_place(txn, self._inbox, INBOX, _pack(found[-1][0]))
        return found

    def _counter(self, txn: Transaction, name: bytes) -> int:
        stored = txn.get(name, db=self._meta)
        if stored is None:
            raise out_of_place(META)
        return int(_number(unseal(META, name, stored))[0])

    def _set_counter(self, txn: Transaction, name: bytes, number: int) -> None:
        txn.put(name, seal(META, name, _pack(number)), db=self._meta)

    def _append(self, txn: Transaction, appends: list[Append]) -> None:
        # A cursor looks first in the page that it is on, and the keys of one commit lie close.
        take_id, replace_head = txn.cursor(self._ids).put, txn.cursor(self._heads).replace
        chunks = []
        for append in appends:
            workflow_id, stream, expected_seq, last_seq, events, summary = append
            if expected_seq == 0:
                key = workflow_id.encode()
                if not take_id(key, seal(IDS, key, stream), overwrite=False):
                    raise checks.id_taken(workflow_id)
            end = _pack(last_seq)
            former = replace_head(stream, seal(HEADS, stream, end + summary))
            former_seq = None if former is None else _number(unseal(HEADS, stream, former))[0]
            if former_seq != (expected_seq or None):
                checks.check_sequence(append, former_seq)
            if last_seq > expected_seq:
                key = stream + end
                chunks.append((key, seal(CHUNKS, key, events)))
        txn.cursor(self._chunks).putmulti(chunks)

    def _write_rows(self, txn: Transaction, changes: dict[bytes, bytes | None]) -> None:
        written, rows = [], self._rows
        for key, value in sorted(changes.items()):
            if value is None:
                txn.delete(key, b"", rows)
            else:
                written.append((key, seal(ROWS, key, value)))
        txn.cursor(rows).putmulti(written)

    def _remove(self, txn: Transaction, workflow_id: str) -> None:
        key = checks.id_key(workflow_id)
        if key is not None and (stored := txn.pop(key, db=self._ids)) is not None:
            stream = unseal(IDS, key, stored)
            txn.delete(stream, db=self._heads)
            self._trim(txn, stream, _PAST_THE_END)

    def _trim(self, txn: Transaction, stream: bytes, seq: int) -> None:
        stop = stream + _pack_bound(seq)
        cursor = txn.cursor(self._chunks)
        if len(stream) == STREAM_KEY_BYTES and cursor.set_range(stream):
            while stream < cursor.key() < stop:
                cursor.delete()

    def _check_gap(self, txn: Transaction, key: bytes) -> None:
        """A search for an id ends between two. If damage misled it, one of the two shows it."""
        cursor = txn.cursor(self._ids)
        after = cursor.item() if cursor.set_range(key) else None
        on_id = cursor.last() if after is None else cursor.prev()
        before = cursor.item() if on_id else None
        if (before is not None and before[0] >= key) or (after is not None and after[0] <= key):
            raise out_of_place(IDS)
        for neighbour in (before, after):
            if neighbour is not None:
                unseal(IDS, *neighbour)
                _check_place(txn, self._ids, IDS, neighbour[0])


def _check_place(txn: Transaction, database: lmdb._Database, table: bytes, key: bytes) -> None:
    """A cursor also meets the records of a page that is in the wrong place. A search does not."""
    if txn.get(key, db=database) is None:
        raise out_of_place(table)
