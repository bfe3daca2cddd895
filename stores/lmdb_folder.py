"""Decides whether a folder holds a store, and makes one where there is none.

The format version has a file of its own because LMDB cannot safely be read without writing its
lock file, and a folder that is refused must stay as it was.
"""

from __future__ import annotations

import os
import re
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from aion_actors.model.errors import StoreDamaged, StoreError
from aion_actors.stores.contract import FORMAT_VERSION
from aion_actors.stores.lmdb_file import check_data_file
from aion_actors.stores.locks import FileLock, has_byte_locks

DATA_FILE = "data.mdb"
FORMAT_FILE = "aion-format"
OWNER_FILE = "owner.lock"
ALIVE_FILE = "alive.lock"
READERS_FILE = "lock.mdb"
MIGRATED_FILE = "aion-migrated"
DAMAGE_FILE = "aion-damage"

_PRIVATE_FOLDER, _PRIVATE_FILE, _SHARED_FILE = 0o700, 0o600, 0o660
_NEW_DATA_FILE = "aion-data.new"
_NEW_FORMAT_FILE = "aion-format.new"
_UNFINISHED_BACKUP_FILE = "aion-backup.unfinished"
_FORMAT_LINE = re.compile(rb"aion-actors store format ([1-9][0-9]{0,8})\s")
_LITTER = frozenset(
    {".DS_Store", ".gitignore", ".gitkeep", ".keep", "Thumbs.db", "desktop.ini", "lost+found"}
)


def prepare_folder(folder: Path, *, create: bool, write_empty_data: Callable[[Path], None]) -> None:
    """Return once `folder` holds a whole store in this format, or raise and leave it alone."""
    if not has_byte_locks():
        raise StoreError(
            "a store in a folder needs the file locks of Linux or macOS (F_OFD_SETLKW); on this "
            "system, give a postgresql:// URL or ':memory:'"
        )
    if not folder.exists():
        if not create:
            raise _no_store(folder)
        folder.mkdir(_PRIVATE_FOLDER, parents=True, exist_ok=True)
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
        read_format(folder)
        if DATA_FILE not in names:
            _finish_creation(folder)
    check_data_file(folder / DATA_FILE)


def check_folder(folder: Path) -> None:
    """Raise unless `folder` already holds a whole store in this format."""
    prepare_folder(folder, create=False, write_empty_data=lambda path: None)


def is_owned(folder: Path) -> bool:
    try:
        with closing(FileLock(folder / ALIVE_FILE, os.O_RDONLY)) as alive:
            return not alive.take_if_free(shared=True)
    except FileNotFoundError:
        return False


def make_lock_files(folder: Path) -> None:
    """Under the folder's lock, so that no other user finds one that is not yet shared with them."""
    with closing(FileLock(folder, os.O_RDONLY)) as lock:
        lock.wait()
        for name in (READERS_FILE, OWNER_FILE, ALIVE_FILE):
            with suppress(FileExistsError):
                _create(folder / name)


def replace_file(path: Path, content: bytes) -> None:
    """Write a file that holds none of the users' data, for whoever may use the store to read."""
    descriptor, draft = tempfile.mkstemp(prefix=f"{path.name}.", dir=path.parent)
    try:
        with open(descriptor, "wb", buffering=0) as file:  # noqa: PTH123
            os.fchmod(descriptor, 0o644)
            file.write(content)
            os.fsync(descriptor)
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)
    _sync(path.parent)


def replace_data_file(data: Path, new: Path) -> None:
    """Once this returns, no power cut can bring back the old file."""
    _sync(new)
    new.replace(data)
    _sync(data.parent)


def sync_names(folder: Path) -> None:
    """Sync all that it takes to find the data file again, which no commit does.

    Whoever put the store there may not have: a creation, backup or rekeying that was killed after
    its rename, or a user who has restored a backup with ``cp`` or ``mv``.
    """
    _sync(folder / FORMAT_FILE)
    _sync(folder)
    _sync_parents(folder)
    if (data := folder / DATA_FILE).is_symlink():
        _sync_parents(data.resolve())


def _create(path: Path) -> None:
    """For its owner alone, or for the folder's group too if that may write to the folder."""
    path.touch(_PRIVATE_FILE, exist_ok=False)
    folder = path.parent.stat()
    if folder.st_mode & stat.S_IWGRP:
        # The umask is passed over, since the usual one would keep the group from writing.
        with suppress(PermissionError):  # This user is not in that group.
            os.chown(path, -1, folder.st_gid)
            path.chmod(_SHARED_FILE)


@contextmanager
def backup_folder(folder: Path, *, source: Path) -> Iterator[Path]:
    """Gives an empty data file to fill, then makes a store of it, or else removes it.

    Until the last step its name stops the folder from being opened, even as a new store.
    """
    data = folder / _UNFINISHED_BACKUP_FILE
    check_backup_target(folder)
    with ExitStack() as undo:
        with suppress(FileExistsError):
            folder.mkdir(_PRIVATE_FOLDER, parents=True)
            undo.callback(_remove_if_empty, folder)
        with closing(FileLock(folder, os.O_RDONLY)) as lock:
            lock.wait()
            check_backup_target(folder)
            _create(data)
            for name in (data.name, _NEW_FORMAT_FILE, FORMAT_FILE, DATA_FILE):
                undo.callback((folder / name).unlink, missing_ok=True)
        _sync(folder)
        yield data
        _sync(data)
        _write_format_file(folder, read_format(source))
        _rename_last(data)
        undo.pop_all()


def check_backup_target(folder: Path) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise StoreError(f"{folder} is a file, and a store is a folder; choose another path")
    if others := {entry.name for entry in folder.iterdir()} - _LITTER:
        raise StoreError(
            f"{folder} is not empty (it holds {min(others)!r}); choose a new or empty folder"
        )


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


def read_format(folder: Path) -> int:
    """The store's format, which is refused if it is newer than this release's."""
    path = folder / FORMAT_FILE
    with path.open("rb") as file:
        line = _FORMAT_LINE.match(file.read(64))
    if line is None:
        raise StoreDamaged(f"{path} does not give a format version; restore it from a backup")
    if (version := int(line[1])) > FORMAT_VERSION:
        raise StoreError(
            f"the store at {path.parent} has format {version}, which is newer than the format "
            f"{FORMAT_VERSION} that this release reads; upgrade aion-actors"
        )
    return version


def format_line(version: int) -> bytes:
    return b"aion-actors store format %d\n" % version


def _write_new_files(folder: Path, write_empty_data: Callable[[Path], None]) -> None:
    """The format file appears last, so that where it exists the new data file is whole."""
    data = folder / _NEW_DATA_FILE
    data.unlink(missing_ok=True)
    _create(data)
    write_empty_data(data)
    _sync(data)
    _write_format_file(folder, FORMAT_VERSION)


def _write_format_file(folder: Path, version: int) -> None:
    marker = folder / _NEW_FORMAT_FILE
    marker.unlink(missing_ok=True)
    _create(marker)
    marker.write_bytes(format_line(version))
    for path in (marker, folder):
        _sync(path)
    _sync_parents(folder)
    marker.rename(folder / FORMAT_FILE)


def _rename_last(data: Path) -> None:
    """The format file's name must be on the disk first, even if a killed process gave it."""
    _sync(data.parent)
    data.rename(data.with_name(DATA_FILE))
    _sync(data.parent)


def _finish_creation(folder: Path) -> None:
    try:
        _rename_last(folder / _NEW_DATA_FILE)
    except FileNotFoundError:
        raise StoreDamaged(
            f"the store at {folder} has lost its {DATA_FILE}; restore it from a backup, "
            "or remove the folder to start again"
        ) from None


def _sync_parents(path: Path) -> None:
    """Any of them may be new, except one that is unreadable or on another file system."""
    # On an overlay file system, a file's device need not be its folder's.
    device = (path if path.is_dir() else path.parent).stat().st_dev
    for parent in path.parents:
        with suppress(OSError):
            if parent.stat().st_dev == device:
                _sync(parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
