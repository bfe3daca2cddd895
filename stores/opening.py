"""From the location that a user gives to the store it means."""

from __future__ import annotations

import os
import re
from pathlib import Path

from aion_actors.model.errors import StoreError
from aion_actors.stores import lmdb_survey
from aion_actors.stores.contract import Store
from aion_actors.stores.lmdb import LmdbStore
from aion_actors.stores.memory import MemoryStore

MEMORY = ":memory:"

_CHOICES = f"give the path of a folder, or {MEMORY!r}"
# One slash is enough, because a URL that has been through pathlib has lost the other.
_URL = re.compile(r"\s*([a-z][a-z0-9+._-]+)(:[a-z0-9+]+)?:/", re.IGNORECASE)
_CONNECTION_STRING = re.compile(r"://|(^|[\s;])(password|dbname)\s*=", re.IGNORECASE)


def open_store(location: str | os.PathLike[str], *, create: bool = True) -> Store:
    """Open the store in the folder `location`, or a new one in memory for ``":memory:"``."""
    text = os.fspath(location)
    return MemoryStore() if text == MEMORY else LmdbStore(_folder(text), create=create)


def verify_store(location: str | os.PathLike[str]) -> None:
    """Read all of the store in the folder `location`, and raise `StoreDamaged` at any damage.

    The store may be in use. No damage can crash or hang the caller.
    """
    text = os.fspath(location)
    if text == MEMORY:
        raise StoreError("an in-memory store has no files to check; give the path of a folder")
    lmdb_survey.verify(_folder(text))


def _folder(text: str) -> Path:
    if not text.strip():
        raise StoreError(f"the store's location is empty; {_CHOICES}")
    # These may hold a password, so no more than the scheme is repeated.
    if url := _URL.match(text):
        raise StoreError(f"a {url[1]}:// URL is not a supported store; {_CHOICES}")
    if _CONNECTION_STRING.search(text):
        raise StoreError(f"a connection string is not a supported store; {_CHOICES}")
    try:
        return Path(text).expanduser()
    except (RuntimeError, ValueError):
        raise StoreError(f"cannot find the home folder in {text!r}; give the full path") from None
