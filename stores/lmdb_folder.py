"""Decides whether a folder holds a store, and makes one where there is none.

The format version has a file of its own because LMDB cannot safely be read without writing its
lock file, and a folder that is refused must stay as it was.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from aion_actors.model.errors import StoreDamaged, StoreError
from aion_actors.stores.contract import FORMAT_VERSION
from aion_actors.stores.lmdb_file import check_data_file
from aion_actors.stores.locks import FileLock

DATA_FILE = "data.mdb"
FORMAT_FILE = "aion-format"
OWNER_FILE = "owner.lock"
ALIVE_FILE = "alive.lock"
READERS_FILE = "lock.mdb"

_NEW_DATA_FILE = "aion-data.new"
_NEW_FORMAT_FILE = "aion-format.new"
_UNFINISHED_BACKUP_FILE = "aion-backup.unfinished"
_FORMAT_LINE = re.compile(rb"aion-actors store format ([1-9][0-9]{0,8})\s")
_LITTER = frozenset(
    {".DS_Store", ".gitignore", ".gitkeep", ".keep", "Thumbs.db", "desktop.ini", "lost+found"}
)


def prepare_folder(folder: Path, *, create: bool, write_empty_data: Callable[[Path], None]) -> None:
    """Return once `folder` holds a whole store in this format, or raise and leave it alone."""
    if not folder.exists():
        if not create:
            raise _no_store(folder)
        folder.mkdir(parents=True, exist_ok=True)
    if not folder.is_dir():
        raise StoreError(f"{folder} is a file, and a store is a folder; choose another path")
    # Locking the folder itself makes creators take turns without leaving a file behind.
    with closing(FileLock(folder, os.O_RDONLY)) as lock:
        lock.wait()
        names = {entry.name for entry in folder.iterdir()}
        _check_finished(folder, names)
        if FORMAT_FILE not in names:
            _check_empty(folder, names)
            if not create:
                raise _no_store(folder)
            _write_new_files(folder, write_empty_data)
        _check_format(folder / FORMAT_FILE)
        if DATA_FILE not in names:
            _finish_creation(folder)
    check_data_file(folder / DATA_FILE)


def check_folder(folder: Path) -> None:
    """Raise unless `folder` already holds a whole store in this format."""
    prepare_folder(folder, create=False, write_empty_data=lambda path: None)


@contextmanager
def backup_folder(folder: Path) -> Iterator[Path]:
    """Gives an empty data file to fill, then makes a store of it, or else removes it.

    Until the last step its name stops the folder from being opened, even as a new store.
    """
    data = folder / _UNFINISHED_BACKUP_FILE
    if folder.exists() and not folder.is_dir():
        raise StoreError(f"{folder} is a file, and a backup is a folder; choose another path")
    with ExitStack() as undo:
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            undo.callback(_remove_if_empty, folder)
        with closing(FileLock(folder, os.O_RDONLY)) as lock:
            lock.wait()
            if others := {entry.name for entry in folder.iterdir()} - _LITTER:
                raise StoreError(
                    f"{folder} is not empty (it holds {min(others)!r}); "
                    "back up to a new or empty folder"
                )
            data.touch(exist_ok=False)
            for name in (data.name, _NEW_FORMAT_FILE, FORMAT_FILE, DATA_FILE):
                undo.callback((folder / name).unlink, missing_ok=True)
        _sync(folder)
        yield data
        _sync(data)
        _write_format_file(folder)
        data.rename(folder / DATA_FILE)
        _sync(folder)
        undo.pop_all()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _check_finished(folder: Path, names: set[str]) -> None:
    if _UNFINISHED_BACKUP_FILE in names:
        raise StoreError(
            f"{folder} holds a backup that has not finished; unless it is still being written, "
            "remove the folder and use another backup"
        )


def _no_store(folder: Path) -> StoreError:
    return StoreError(
        f"there is no store at {folder}; check the path, or start an engine there to create one"
    )


def _check_empty(folder: Path, names: set[str]) -> None:
    if DATA_FILE in names:
        raise StoreError(
            f"{folder} holds an LMDB database that is not an aion-actors store; choose another "
            f"folder or, if this is a copy of a store, copy its {FORMAT_FILE} file too"
        )
    if others := names - _LITTER - {_NEW_DATA_FILE, _NEW_FORMAT_FILE}:
        raise StoreError(
            f"{folder} is not a store and is not empty (it holds {min(others)!r}); "
            "choose a new or empty folder"
        )


def _check_format(path: Path) -> None:
    with path.open("rb") as file:
        line = _FORMAT_LINE.match(file.read(64))
    if line is None:
        raise StoreDamaged(f"{path} does not give a format version; restore it from a backup")
    if (version := int(line[1])) > FORMAT_VERSION:
        raise StoreError(
            f"the store at {path.parent} has format {version}, which is newer than the format "
            f"{FORMAT_VERSION} that this release reads; upgrade aion-actors"
        )


def _write_new_files(folder: Path, write_empty_data: Callable[[Path], None]) -> None:
    """The format file appears last, so that where it exists the new data file is whole."""
    data = folder / _NEW_DATA_FILE
    data.unlink(missing_ok=True)
    write_empty_data(data)
    _sync(data)
    _write_format_file(folder)


def _write_format_file(folder: Path) -> None:
    marker = folder / _NEW_FORMAT_FILE
    marker.write_bytes(b"aion-actors store format %d\n" % FORMAT_VERSION)
    for path in (marker, folder):
        _sync(path)
    # An earlier attempt may have made any of the parents. One that cannot be synced, being
    # unreadable or on a read-only file system, is not among those.
    for parent in folder.parents:
        with suppress(OSError):
            _sync(parent)
    marker.rename(folder / FORMAT_FILE)
    _sync(folder)


def _finish_creation(folder: Path) -> None:
    try:
        (folder / _NEW_DATA_FILE).rename(folder / DATA_FILE)
    except FileNotFoundError:
        raise StoreDamaged(
            f"the store at {folder} has lost its {DATA_FILE}; restore it from a backup, "
            "or remove the folder to start again"
        ) from None
    _sync(folder)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
