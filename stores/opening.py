"""From the location that a user gives to the store it means."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from aion_actors.model.errors import InvalidValue, StoreError
from aion_actors.stores import lmdb_survey
from aion_actors.stores.contract import Store
from aion_actors.stores.keyring import VARIABLE, Keyring, Keys
from aion_actors.stores.lmdb import LmdbStore
from aion_actors.stores.locations import (
    POSTGRES_PREFIXES,
    is_connection_string,
    is_url,
    scheme_of,
    shown,
)
from aion_actors.stores.sealed import SealedStore

__all__ = [
    "MEMORY",
    "folder_to_check",
    "is_url",
    "open_shared_store",
    "open_store",
    "rekey_store",
    "shown",
    "verify_store",
]

MEMORY = ":memory:"

_CHOICES = f"give the path of a folder, a postgresql:// URL, or {MEMORY!r}"


def open_store(location: str | os.PathLike[str], *, create: bool = True) -> Store:
    """Open the store in a folder or at a PostgreSQL URL, or a new one for ``":memory:"``.

    This is the bare back end. Whoever reads or writes its records puts a `SealedStore` round it.
    """
    text = os.fspath(location)
    if text.startswith(POSTGRES_PREFIXES):
        return _open_postgres(text, create)
    if text == MEMORY:
        from aion_actors.stores.memory import MemoryStore

        return MemoryStore()
    return LmdbStore(_folder(text), create=create)


def open_shared_store(
    location: str | os.PathLike[str], *, create: bool, keys: Keys | None = None
) -> Store:
    """Open a store with `keys` or the environment's, for a process that runs none of its runs."""
    if location == MEMORY:
        raise InvalidValue(f"no engine can share a client's {MEMORY!r} store; give a path")
    keyring = Keyring.load(keys)
    return SealedStore(open_store(location, create=create), keyring)


def verify_store(location: str | os.PathLike[str], *, encryption_keys: Keys | None = None) -> None:
    """Read all of a store, as ``aion verify`` does. Run it on a backup before restoring that.

    Every page must be sound and have exactly one use, and every record must pass its checksum and
    be found by a search. A child process does the reading, so no damage can crash or hang the
    caller. The store may be in use, and its processes then learn the outcome.

    Args:
        location: The store's folder.
        encryption_keys: By default those in ``AION_ENCRYPTION_KEYS``. An encrypted store needs
            them, since each record's seal is checked too, in the calling process.

    Raises:
        StoreDamaged: Anything is damaged.
        StoreError: There is no store in a folder at `location`.
    """
    from aion_actors.stores.lmdb_rekey import check_seals

    keyring = encryption_keys = Keyring.load(encryption_keys)  # Error reports may show locals.
    folder = folder_to_check(location)
    lmdb_survey.verify(folder)
    check_seals(folder, keyring)


def rekey_store(
    location: str | os.PathLike[str],
    encryption_keys: Keys | None = None,
    on_progress: Callable[[int, int], object] | None = None,
) -> int:
    """Encrypt all of a store with the first key, and return how many records it has.

    The other keys can then be dropped. The work holds a few MiB at a time. It can be killed at any
    point and run again, and the store works with the same keys meanwhile.

    A folder is copied to a new file, which needs as much room again and replaces ``data.mdb`` in
    one step. A process that opens it meanwhile waits. The file system may keep the old blocks.

    PostgreSQL is rewritten in place while the nodes run. Then ``VACUUM FULL`` drops the old rows,
    which holds up the nodes, and needs the tables' owner and room for a copy of the largest. Old
    values stay in the WAL, its archives and earlier backups. Samples may stay in ``pg_statistic``,
    until a superuser deletes those tables' rows there and runs ``VACUUM FULL`` on it.

    Args:
        location: A folder's path or a PostgreSQL URL.
        encryption_keys: See `generate_key`. The default is ``AION_ENCRYPTION_KEYS``.
        on_progress: Told how many records are done, and of how many. If it raises, the work stops.

    Raises:
        EncryptionKeyError: The store needs a key that was not given.
        StoreDamaged: A record is damaged.
        StoreError: A process has the folder open. Or on PostgreSQL, an older transaction or a
            replication slot kept the old rows for over a minute, and the call must be repeated.
    """
    keyring = encryption_keys = Keyring.load(encryption_keys)  # Error reports may show locals.
    text = os.fspath(location)
    if keyring is None:
        raise InvalidValue(f"rekeying needs keys, the new one first, in {VARIABLE}")
    if text == MEMORY:
        raise InvalidValue("an in-memory store has nothing to rekey; give a path or a URL")
    if on_progress is not None and not callable(on_progress):
        raise InvalidValue("on_progress must be a function of the records done and their total")
    advance = on_progress or (lambda done, total: None)
    if text.startswith(POSTGRES_PREFIXES):
        _open_postgres(text, create=False).close()  # For its error if psycopg is missing.
        from aion_actors.stores.postgres import rekey

        return rekey.rekey(text, keyring, advance)
    from aion_actors.stores import lmdb_rekey

    return lmdb_rekey.rekey(_folder(text), keyring, advance)


def folder_to_check(location: str | os.PathLike[str]) -> Path:
    text = os.fspath(location)
    if text == MEMORY:
        raise StoreError("an in-memory store has no files to check; give the path of a folder")
    if text.startswith(POSTGRES_PREFIXES):
        raise StoreError(
            f"{shown(text)} has no files of ours to check; use PostgreSQL's pg_amcheck or "
            "pg_dump, or `aion export`, which reads every run"
        )
    return _folder(text)


def _open_postgres(url: str, create: bool) -> Store:
    try:
        from aion_actors.stores.postgres import PostgresStore
    except ImportError as error:
        raise StoreError(
            "a PostgreSQL store needs psycopg: pip install 'aion-actors[postgres]'"
        ) from error
    return PostgresStore(url, create=create)


def _folder(text: str) -> Path:
    if not text.strip():
        raise StoreError(f"the store's location is empty; {_CHOICES}")
    # These may hold a password, so no more than the scheme is repeated.
    if scheme := scheme_of(text):
        if f"{scheme.lower()}://" in POSTGRES_PREFIXES:
            raise StoreError(
                "a postgresql:// URL must begin with exactly that, and be a str rather than a Path"
            )
        raise StoreError(f"a {scheme}:// URL is not a supported store; {_CHOICES}")
    if is_connection_string(text):
        raise StoreError(
            f"a connection string is not a supported store; {_CHOICES}. "
            "A folder with such a name needs its absolute path"
        )
    try:
        return Path(text).expanduser()
    except (RuntimeError, ValueError):
        raise StoreError(f"cannot find the home folder in {text!r}; give the full path") from None
