"""How streams, rows, the inbox and the epoch are laid out in LMDB. This is a stored format.

Every LMDB call gives up the GIL, which a busy thread may then keep for milliseconds, so these
methods make as few as they can.
"""

from __future__ import annotations

from itertools import islice
from typing import TypeAlias

import lmdb

from aion_actors.model.errors import StoreDamaged
from aion_actors.stores import checks
from aion_actors.stores.contract import (
    MAX_ROW_KEY_BYTES,
    STREAM_KEY_BYTES,
    Append,
    Chunk,
    Commit,
    Head,
)

Transaction: TypeAlias = "lmdb.Transaction[bytes]"

TABLE_NAMES = (b"ids", b"heads", b"chunks", b"rows", b"inbox", b"meta")

_NUMBER_BYTES = 8
_EPOCH = b"epoch"
_LAST_POSITION = b"last_position"
_PAST_THE_END = checks.MAX_NUMBER + 1


def _pack(number: int) -> bytes:
    return number.to_bytes(_NUMBER_BYTES, "big")


def _pack_bound(number: int) -> bytes:
    """Pack a number that is only looked for, and so may lie outside the stored range."""
    return _pack(min(max(number, 0), _PAST_THE_END))


def _unpack(packed: bytes) -> int:
    return int.from_bytes(packed[:_NUMBER_BYTES], "big")


class Tables:
    """The named databases of one environment. The caller supplies each transaction."""

    def __init__(self, environment: lmdb.Environment, *, create: bool) -> None:
        # Only handles opened in a write transaction outlive it. If it creates nothing, it
        # writes nothing.
        with environment.begin(write=True) as txn:
            self._ids, self._heads, self._chunks, self._rows, self._inbox, self._meta = (
                environment.open_db(name, txn=txn, create=create) for name in TABLE_NAMES
            )

    def raise_epoch(self, txn: Transaction) -> int:
        epoch = self.epoch(txn) + 1
        txn.put(_EPOCH, _pack(epoch), db=self._meta)
        return epoch

    def epoch(self, txn: Transaction) -> int:
        return self._counter(txn, _EPOCH)

    def apply(self, txn: Transaction, commit: Commit) -> None:
        """Write `commit`. A conflict can show midway, and the caller must then abort."""
        for shard, epoch in commit.epochs.items():
            checks.check_epoch(shard, epoch, self.epoch(txn))
        for workflow_id in commit.removals:
            self._remove(txn, workflow_id)
        for append in commit.appends:
            self._append(txn, append)
        for stream, seq in commit.trims:
            self._trim(txn, stream, seq)
        for key, value in commit.rows.items():
            if value is None:
                txn.delete(key, db=self._rows)
            else:
                txn.put(key, value, db=self._rows)
        for shard, position in commit.consumed:
            if not txn.delete(_pack_bound(position), db=self._inbox):
                raise checks.message_gone(shard, position)
        if commit.posts:
            position = self._counter(txn, _LAST_POSITION)
            for _, message in commit.posts:
                position += 1
                txn.put(_pack(position), message, db=self._inbox)
            txn.put(_LAST_POSITION, _pack(position), db=self._meta)

    def head(self, txn: Transaction, workflow_id: str) -> Head | None:
        key = checks.id_key(workflow_id)
        stream = None if key is None else txn.get(key, db=self._ids)
        if stream is None:
            return None
        head = txn.get(stream, db=self._heads)
        if head is None:
            raise StoreDamaged(
                f"the stream of workflow {workflow_id!r} is missing; "
                "restore the store from a backup"
            )
        return Head(stream, _unpack(head), head[_NUMBER_BYTES:])

    def chunks(self, txn: Transaction, stream: bytes, from_seq: int, max_bytes: int) -> list[Chunk]:
        found: list[Chunk] = []
        cursor = txn.cursor(self._chunks)
        if len(stream) == STREAM_KEY_BYTES and cursor.set_range(stream + _pack_bound(from_seq)):
            # Keys alone, since the value after the stream's last may be large and is not wanted.
            for key in cursor.iternext(values=False):
                if not key.startswith(stream):
                    break
                events = cursor.value()
                found.append(Chunk(_unpack(key[STREAM_KEY_BYTES:]), events))
                max_bytes -= len(events)
                if max_bytes <= 0:
                    break
        return found

    def scan(
        self, txn: Transaction, start: bytes, stop: bytes, limit: int, reverse: bool
    ) -> list[tuple[bytes, bytes]]:
        if limit <= 0 or start >= stop:
            return []
        cursor = txn.cursor(self._rows)
        # LMDB limits the keys it will look for. One byte more than any row's key sorts the same.
        on_row = cursor.set_range((stop if reverse else start)[: MAX_ROW_KEY_BYTES + 1])
        if reverse:
            on_row = cursor.prev() if on_row else cursor.last()
        found: list[tuple[bytes, bytes]] = []
        # An iterator over a cursor that is on no row would start again from the end.
        if on_row:
            for row in islice(cursor.iterprev() if reverse else cursor.iternext(), limit):
                if not start <= row[0] < stop:
                    break
                found.append(row)
        return found

    def inbox(self, txn: Transaction, limit: int) -> list[tuple[int, bytes]]:
        oldest = islice(txn.cursor(self._inbox), max(limit, 0))
        return [(_unpack(position), message) for position, message in oldest]

    def _counter(self, txn: Transaction, name: bytes) -> int:
        return _unpack(txn.get(name, b"", db=self._meta))

    def _append(self, txn: Transaction, append: Append) -> None:
        workflow_id, stream, expected_seq, last_seq, events, summary = append
        if expected_seq == 0 and not txn.put(
            workflow_id.encode(), stream, overwrite=False, db=self._ids
        ):
            raise checks.id_taken(workflow_id)
        end = _pack(last_seq)
        former = txn.replace(stream, end + summary, db=self._heads)
        checks.check_sequence(append, None if former is None else _unpack(former))
        if last_seq > expected_seq:
            txn.put(stream + end, events, db=self._chunks)

    def _remove(self, txn: Transaction, workflow_id: str) -> None:
        key = checks.id_key(workflow_id)
        if key is not None and (stream := txn.pop(key, db=self._ids)):
            txn.delete(stream, db=self._heads)
            self._trim(txn, stream, _PAST_THE_END)

    def _trim(self, txn: Transaction, stream: bytes, seq: int) -> None:
        stop = stream + _pack_bound(seq)
        cursor = txn.cursor(self._chunks)
        if len(stream) == STREAM_KEY_BYTES and cursor.set_range(stream):
            while stream < cursor.key() < stop:
                cursor.delete()
