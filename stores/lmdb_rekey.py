"""Goes through every value of a folder: to check its seal, or to seal it anew in a new file.

Rewriting in place would leave the old values in freed pages. The new file takes the old one's
place in one rename, so a kill or a power cut leaves the store wholly as it was or wholly rekeyed.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import lmdb

from aion_actors.model.errors import StoreError
from aion_actors.stores import lmdb_locks, lmdb_survey
from aion_actors.stores.contract import KEY_STATE_ROW, STREAM_KEY_BYTES, Commit
from aion_actors.stores.key_state import KeyState, chunk_place, head_place, inbox_place, row_place
from aion_actors.stores.keyring import Keyring
from aion_actors.stores.lmdb import LmdbStore
from aion_actors.stores.lmdb_environment import Environment, open_lmdb, store_error
from aion_actors.stores.lmdb_folder import DATA_FILE, READERS_FILE, replace_data_file
from aion_actors.stores.lmdb_records import CHUNKS, HEADS, IDS, INBOX, META, ROWS, BadRecord, seal
from aion_actors.stores.lmdb_tables import Tables, Transaction
from aion_actors.stores.locks import FileLock
from aion_actors.stores.sealed import SealedStore

_NEW_FILE = "aion-rekey.unfinished"
_WALKED = (META, IDS, CHUNKS, ROWS, INBOX)
"""A head comes with its id."""

Read = Callable[..., Any]
"""Calls a function of `Tables`, a transaction and its other arguments."""


class _Record(NamedTuple):
    table: bytes
    key: bytes
    plain: bytes
    """The part of the value that is never sealed. The rest is `stored`, if it has a `place`."""
    stored: bytes = b""
    place: bytes | None = None


def check_seals(folder: Path, keyring: Keyring | None) -> None:
    """Open every record of a store whose pages are sound, if it may be encrypted."""
    with _translated(folder, "check"), ExitStack() as stack:
        if os.access(folder / READERS_FILE, os.W_OK):
            environment = Environment.attach(folder, create=False, map_bytes=0)
            stack.callback(environment.detach)
            read: Read = environment.read
        else:
            read = stack.enter_context(_at_rest(folder / DATA_FILE))
        if _state(read, keyring).needed or keyring is not None:
            for page in _pages(read):
                state = _state(read, keyring)  # An engine may have brought in a key meanwhile.
                for record in page:
                    if record.place is not None:
                        state.open(record.stored, record.place, keyring)


def rekey(folder: Path, keyring: Keyring, advance: Callable[[int, int], object]) -> int:
    """Return how many records were sealed."""
    with closing(SealedStore(store := LmdbStore(folder, create=False), keyring)):
        # A copy of damaged pages would look whole.
        lmdb_survey.verify(folder)
        if store.is_unconverted():
            store.is_migrating = True
            store.commit(Commit(rows={KEY_STATE_ROW: None}, key_state=b""))
    with _translated(folder, "rekey"), _alone_with(folder):
        data = (folder / DATA_FILE).resolve()
        new = data.with_name(_NEW_FILE)
        try:
            _create_like(new, data)
            with _at_rest(data) as read:
                count = _copy(read, new, keyring, advance)
            replace_data_file(data, new)
        finally:
            new.unlink(missing_ok=True)
    return count


def _copy(read: Read, new: Path, keyring: Keyring, advance: Callable[[int, int], object]) -> int:
    state, key_id = _state(read, keyring), keyring.ids[0]
    rekeyed = state.rekeyed_to(key_id)
    done, total = 0, read(Tables.count, (HEADS, CHUNKS, ROWS, INBOX)) - bool(state.needed)
    with open_lmdb(new, 2**20, in_use=False) as environment:
        tables = Tables(environment, create=True)

        def write(records: list[tuple[bytes, bytes, bytes]]) -> None:
            checked = [(table, key, seal(table, key, value)) for table, key, value in records]
            while True:
                try:
                    with environment.begin(write=True) as txn:
                        return tables.put_sealed(txn, checked)
                except lmdb.MapFullError:
                    environment.set_mapsize(2 * environment.info()["map_size"])

        for page in _pages(read):
            opened = [(state.open(r.stored, r.place, keyring), r.place) for r in page if r.place]
            take = iter(keyring.seal_all(opened, key_id, rekeyed.store_id)).__next__
            write([(r.table, r.key, r.plain + take() if r.place else r.plain) for r in page])
            done += len(opened)
            advance(done, total)
        write([(ROWS, KEY_STATE_ROW, rekeyed.row(keyring))])
    return done


def _state(read: Read, keyring: Keyring | None) -> KeyState:
    return KeyState.read(read(Tables.key_state), keyring)


def _pages(read: Read) -> Iterator[list[_Record]]:
    for table in _WALKED:
        start = b""
        while found := read(_page, table, start):
            page, start = found
            yield page


def _page(
    tables: Tables, txn: Transaction, table: bytes, start: bytes
) -> tuple[list[_Record], bytes] | None:
    """Return some records from `start` on, and the key to go on from."""
    page, found = [], tables.records(txn, table, start)
    for key, value in found:
        if table == CHUNKS:
            place = chunk_place(key[:STREAM_KEY_BYTES], int.from_bytes(key[STREAM_KEY_BYTES:]))
            page.append(_Record(table, key, b"", value, place))
        elif table == INBOX:
            page.append(_Record(table, key, b"", value, inbox_place(0)))
        elif table != ROWS:
            page.append(_Record(table, key, value))
        elif key != KEY_STATE_ROW:
            page.append(_Record(table, key, b"", value, row_place(key)))
        if table == IDS and (head := tables.head(txn, key.decode())):
            place = head_place(key.decode(), head.stream, head.last_seq)
            page.append(_Record(HEADS, head.stream, head.last_seq.to_bytes(8), head.summary, place))
    return (page, found[-1][0] + b"\0") if found else None


@contextmanager
def _at_rest(data: Path) -> Iterator[Read]:
    with open_lmdb(data, 0, in_use=False, readonly=True) as environment:
        tables = Tables(environment, create=False)
        with environment.begin() as txn:
            yield lambda action, *arguments: action(tables, txn, *arguments)


@contextmanager
def _alone_with(folder: Path) -> Iterator[None]:
    """A process that had the old file open would commit to it unseen. New ones wait meanwhile."""
    with (
        closing(FileLock(folder, os.O_RDONLY)) as opening,
        closing(FileLock(folder / READERS_FILE, os.O_RDWR)) as users,
    ):
        opening.wait()
        if not lmdb_locks.take_alone(users):
            raise StoreError(
                f"the store at {folder} is open elsewhere; stop its engines, clients and workers "
                "before rekeying it"
            )
        yield


def _create_like(new: Path, old: Path) -> None:
    """With the old file's owner and mode, even if another user does the rekeying."""
    new.unlink(missing_ok=True)
    new.touch(0o600, exist_ok=False)
    status = old.stat()
    os.chown(new, status.st_uid if os.geteuid() == 0 else -1, status.st_gid)
    new.chmod(status.st_mode & 0o777)


@contextmanager
def _translated(folder: Path, verb: str) -> Iterator[None]:
    try:
        yield
    except (lmdb.Error, OSError, BadRecord) as error:
        raise store_error(folder, verb, error) from error
