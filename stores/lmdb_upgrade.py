"""Converts a store from format 1, whose records are all valid in format 2 as they are.

The conversion only has to stop the release that wrote format 1. The folder's format file refuses
its next open. A process that has the store open already looks its tables up by name in every
transaction, and each of its commits uses ``rows`` or ``meta``, so those two get new names.
"""

from __future__ import annotations

import lmdb

from aion_actors.stores.contract import LAST_OF_FORMAT_1
from aion_actors.stores.lmdb_records import HEADS, META, ROWS, seal

NEW_NAMES = {ROWS: b"rows2", META: b"meta2"}


def stored_name(txn: lmdb.Transaction[bytes], table: bytes) -> bytes:
    """The name that `table` has in this store, which is read as it is until it is written to."""
    name = NEW_NAMES.get(table, table)
    return table if txn.get(table) is not None else name


def rename_tables(environment: lmdb.Environment) -> None:
    """One commit, so a kill leaves either format. Does nothing to a store that is converted.

    LMDB cannot rename, so the records are copied. Afterwards the environment must be opened again.
    """
    with environment.begin(write=True) as txn:
        for table, name in NEW_NAMES.items():
            if stored_name(txn, table) != name:
                old = environment.open_db(table, txn=txn, create=False)
                new = environment.open_db(name, txn=txn)
                txn.cursor(new).putmulti(txn.cursor(old), append=True)
                txn.drop(old, delete=True)
                if table == ROWS:
                    _note_last_stream(environment, txn, new)


def _note_last_stream(
    environment: lmdb.Environment, txn: lmdb.Transaction[bytes], rows: lmdb._Database
) -> None:
    heads = txn.cursor(environment.open_db(HEADS, txn=txn, create=False))
    if heads.last():
        txn.put(LAST_OF_FORMAT_1, seal(ROWS, LAST_OF_FORMAT_1, heads.key()), db=rows)
