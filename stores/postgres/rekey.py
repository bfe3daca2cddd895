"""Seals every value of a schema anew, in place, while its nodes and clients go on.

The old keys are retired first, so nothing more is written with them. They stay needed until the
last value is done, and so the work can stop at any point.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import accumulate
from typing import Any, NamedTuple

import psycopg
from psycopg import sql

from aion_actors.model.errors import StoreDamaged, StoreError
from aion_actors.stores.contract import KEY_STATE_ROW, Commit
from aion_actors.stores.key_state import KeyState, chunk_place, head_place, inbox_place, row_place
from aion_actors.stores.keyring import MARK, Keyring
from aion_actors.stores.postgres import address, pieces
from aion_actors.stores.postgres.connection import connect
from aion_actors.stores.postgres.routines import revised
from aion_actors.stores.postgres.store import PostgresStore
from aion_actors.stores.postgres.wire import int8
from aion_actors.stores.sealed import SealedStore


class _Table(NamedTuple):
    name: str
    value: str
    key: str
    """The columns that it is walked by. `before_all` sorts before any row's."""
    before_all: tuple[object, ...]
    place_columns: str
    place: Callable[..., bytes]


def _head_place(workflow_id: bytes, stream: bytes, last_seq: int) -> bytes:
    return head_place(workflow_id.decode(), stream, last_seq)


_TABLES = (
    _Table("heads", "summary", "id", (b"",), "id, stream, last_seq", _head_place),
    _Table("chunks", "events", "stream, last_seq", (b"", 0), "stream, last_seq", chunk_place),
    _Table("entries", "value", "key", (b"",), "key", row_place),
    _Table("inbox", "message", "shard, position", (-1, 0), "shard", inbox_place),
)
_REWRITTEN = (*(table.name for table in _TABLES), "pieces")

_PAGE_BYTES = 4 * 1024 * 1024
_PAGE = """
SELECT ctid::text, {value}, {key}, {place_columns} FROM (
    SELECT *, sum(octet_length({value})) OVER (ORDER BY {key}) - octet_length({value}) AS before
    FROM (SELECT ctid, * FROM {name} WHERE ({key}) > ({marks}) ORDER BY {key} LIMIT 1000) AS page
) AS sized WHERE before < {max_bytes} ORDER BY {key}
"""
_UPDATE = """
UPDATE {name} SET {value} = new.value FROM unnest(%s::tid[], %b::bytea[]) AS new (place, value)
WHERE ctid = new.place AND ctid = ANY (%s::tid[])
"""
# Those that a commit is about to claim are sealed with the new key, and stay.
_DROP_SPARE_PIECES = """
DELETE FROM pieces AS p WHERE spare_from IS NOT NULL AND NOT EXISTS (
    SELECT FROM pieces WHERE reference = p.reference AND start = 0 AND substr(data, 1, 8) = %s)
"""
# VACUUM keeps the old versions of rows for as long as any of these might ask for them.
_IS_HELD_BACK = """
SELECT EXISTS (
    SELECT FROM pg_stat_activity WHERE pid <> pg_backend_pid() AND (age(backend_xid) >= age(mark)
        OR age(backend_xmin) >= age(mark) AND coalesce(datname = current_database(), true))
    UNION ALL SELECT FROM pg_replication_slots WHERE age(xmin) >= age(mark)
    UNION ALL SELECT FROM pg_prepared_xacts WHERE age(transaction) >= age(mark))
FROM (SELECT %s::text::xid) AS given (mark)
"""
_FILES = "SELECT pg_relation_filenode(name::regclass) FROM unnest(%s::text[]) AS name"
_PATIENCE_SECONDS = 60
_LOOK_AGAIN_SECONDS = 0.1


def rekey(url: str, keyring: Keyring, advance: Callable[[int, int], object]) -> int:
    """Return how many records the store has."""
    place = address.parse(url)
    with closing(SealedStore(store := PostgresStore(url, create=False), keyring)):
        found = store.scan(KEY_STATE_ROW, KEY_STATE_ROW + b"\0", 1)
        before = found[0][1] if found else b""
        state = KeyState.read(before, keyring)
        if keyring.ids[0] not in state.needed and store.members():
            raise StoreError(
                "the nodes that run the store do not write with the first key yet; restart them "
                "with it first"
            )
        state = state.retiring_all_but(keyring.ids[0])
        row = state.row(keyring)
        store.commit(Commit(rows={KEY_STATE_ROW: row}, key_state=before))
        try:
            with connect(place, None) as session:
                session.prepare_threshold = None  # For a pooler.
                work = _Rekeying(session, place.schema, keyring, state, row)
                count = work.seal_all(advance)
                done = state.rekeyed_to(keyring.ids[0]).row(keyring)
                store.commit(Commit(rows={KEY_STATE_ROW: done}, key_state=row))
                work.drop_old_versions()
        except psycopg.Error as error:
            problem = error.diag.message_primary or str(error)
            raise StoreError(f"rekeying {place.shown} stopped, run it again: {problem}") from None
    return count


class _Rekeying:
    def __init__(
        self,
        session: psycopg.Connection[Any],
        schema: str,
        keyring: Keyring,
        state: KeyState,
        state_row: bytes,
    ) -> None:
        self._session, self._schema, self._keyring = session, schema, keyring
        self._state, self._state_row = state, state_row
        self._new_prefix = MARK + bytes.fromhex(keyring.ids[0])

    def seal_all(self, advance: Callable[[int, int], object]) -> int:
        with self._transaction():
            total = sum(self._one(f"SELECT count(*) FROM {each.name}") for each in _TABLES) - 1
        done = 0
        for table in _TABLES:
            # What is added from now on has the new key, and following it might never end.
            after, last = table.before_all, self._last_key(table)
            while after < last and (page := self._seal_page(table, after)):
                after, done = page[0], done + page[1]
                advance(done, max(done, total))
        with self._transaction():
            self._session.execute(_DROP_SPARE_PIECES, [self._new_prefix])
        return done

    def drop_old_versions(self) -> None:
        """Write the tables to new files, without the dead rows, and sample their values afresh."""
        mark = str(self._one("SELECT txid_current()") % 2**32)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self._one(_IS_HELD_BACK, mark):
            if time.monotonic() > deadline:
                raise _old_versions_stay("an older transaction or a replication slot holds them")
            time.sleep(_LOOK_AGAIN_SECONDS)
        names = [sql.Identifier(self._schema, each).as_string() for each in _REWRITTEN]
        before = set(self._session.execute(_FILES, [names]))
        self._session.execute("VACUUM (FULL, ANALYZE) " + ", ".join(names))
        if not before.isdisjoint(self._session.execute(_FILES, [names])):
            raise _old_versions_stay("only the role that owns the tables may vacuum them")

    def _last_key(self, table: _Table) -> tuple[object, ...]:
        order = table.key.replace(",", " DESC,") + " DESC"
        query = f"SELECT {table.key} FROM {table.name} ORDER BY {order} LIMIT 1"
        with self._transaction():
            return next(self._session.execute(query), table.before_all)

    def _seal_page(
        self, table: _Table, after: tuple[object, ...]
    ) -> tuple[tuple[object, ...], int] | None:
        """Return the page's last key and how many records it has. No commit is made meanwhile."""
        run, names = self._session.execute, table._asdict()
        with self._transaction():
            run(revised(b"SELECT pg_advisory_xact_lock(fence_space(), key_fence())"))
            state_row = self._one("SELECT value FROM entries WHERE key = %s", KEY_STATE_ROW)
            if state_row != self._state_row:
                raise StoreError("another process has changed the store's keys; rekey it again")
            query = _PAGE.format(
                **names, marks=", ".join(["%s"] * len(after)), max_bytes=_PAGE_BYTES
            )
            page = run(query, after, binary=True).fetchall()
            # The query counts a large value by the size of its reference.
            sizes = accumulate(pieces.size_of(row[1]) for row in page)
            page = page[: 1 + sum(size < _PAGE_BYTES for size in sizes)]
            records = [row for row in page if (table.name, row[2]) != ("entries", KEY_STATE_ROW)]
            changed = {
                ctid: self._resealed(stored, table.place(*columns[len(after) :]))
                for ctid, stored, *columns in records
                if not stored.startswith(self._new_prefix)
            }
            if changed:
                run(_UPDATE.format(**names), [list(changed), list(changed.values()), list(changed)])
        return (page[-1][2 : 2 + len(after)], len(records)) if page else None

    def _resealed(self, stored: bytes, place: bytes) -> bytes:
        if not pieces.is_reference(stored):
            return self._with_new_key(stored, place)
        taken = "DELETE FROM pieces WHERE reference = %s RETURNING start, data"
        found = sorted(self._session.execute(taken, [stored], binary=True))
        whole = b"".join(data for _, data in found)
        if len(whole) != pieces.size_of(stored):
            raise StoreDamaged("a large value lacks rows of the table pieces")
        whole = self._with_new_key(whole, place)
        reference = pieces.MARK + os.urandom(16) + int8(len(whole))
        for start in range(0, len(whole), pieces.PIECE_BYTES):
            self._session.execute(
                "INSERT INTO pieces (reference, start, data) VALUES (%s, %s, %b)",
                [reference, start, whole[start : start + pieces.PIECE_BYTES]],
            )
        return reference

    def _with_new_key(self, stored: bytes, place: bytes) -> bytes:
        keyring, state = self._keyring, self._state
        record = state.open(stored, place, keyring), place
        return keyring.seal_all([record], keyring.ids[0], state.store_id)[0]

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        """The server ends it if this process freezes, since commits may be waiting for it."""
        with self._session.transaction():
            self._session.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
            self._session.execute(
                "SELECT set_config('search_path', quote_ident(%s), true), "
                "set_config('idle_in_transaction_session_timeout', '20s', true)",
                [self._schema],
            )
            yield

    def _one(self, query: str, *values: object) -> Any:
        return next(self._session.execute(query, values), (None,))[0]


def _old_versions_stay(reason: str) -> StoreError:
    return StoreError(
        f"every record has the new key, but their old versions are still in the server's files: "
        f"{reason}. See to that, and rekey again"
    )
