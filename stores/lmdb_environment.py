"""The one LMDB environment that a process may have on a store: sharing, growth and errors."""

from __future__ import annotations

import mmap
import os
import threading
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar

import lmdb

from aion_actors.model.errors import CommitInDoubt, StoreDamaged, StoreError
from aion_actors.stores import lmdb_folder, lmdb_locks, lmdb_upgrade
from aion_actors.stores.contract import FORMAT_VERSION
from aion_actors.stores.lmdb_file import ADVICE
from aion_actors.stores.lmdb_folder import DATA_FILE, READERS_FILE, prepare_folder
from aion_actors.stores.lmdb_records import TABLE_NAMES, BadRecord
from aion_actors.stores.lmdb_tables import Tables
from aion_actors.stores.locks import Gate

T = TypeVar("T")

_LIB_VERSION = 0
_MIN_MAP_BYTES = 16 * mmap.PAGESIZE
_WRITES_PER_READER_CHECK = 64
_DAMAGE = (
    BadRecord,
    lmdb.BadTxnError,
    lmdb.CursorFullError,
    lmdb.PageFullError,
    lmdb.CorruptedError,
    lmdb.IncompatibleError,
    lmdb.InvalidError,
    lmdb.NotFoundError,
    lmdb.PageNotFoundError,
    lmdb.VersionMismatchError,
)

_shared: dict[tuple[int, int], Environment] = {}
_shared_guard = threading.Lock()


def store_error(folder: Path, verb: str, error: Exception) -> StoreError:
    """What to tell the user about an error from LMDB or the operating system."""
    if isinstance(error, _DAMAGE):
        return StoreDamaged(f"the store at {folder} is damaged ({error}); {ADVICE}")
    if isinstance(error, MemoryError | lmdb.MemoryError):
        return StoreError(
            f"cannot {verb} the store at {folder} for lack of memory; free some, or raise the "
            "process's limit on address space (ulimit -v)"
        )
    return StoreError(
        f"cannot {verb} the store at {folder} ({error}); check that it is in a folder "
        "that this user may write, on a local disk with free space"
    )


def open_lmdb(
    path: Path, map_bytes: int, *, in_use: bool = True, readonly: bool = False
) -> lmdb.Environment:
    return lmdb.Environment(
        os.fspath(path),
        map_size=map_bytes,
        subdir=in_use,
        lock=in_use,
        readonly=readonly,
        create=False,
        # The files exist already. On macOS this is the mode of the semaphores, less the umask.
        mode=(path / READERS_FILE if in_use else path).stat().st_mode & 0o666,
        sync=True,
        metasync=True,
        writemap=False,
        max_dbs=len(TABLE_NAMES) + len(lmdb_upgrade.NEW_NAMES),
        max_readers=lmdb_locks.MAX_READERS,
        # A cached transaction keeps its reader slot, which a forked child would then free.
        max_spare_txns=0,
        lib_version=_LIB_VERSION,
    )


def _write_empty_data(path: Path) -> None:
    with open_lmdb(path, _MIN_MAP_BYTES, in_use=False) as environment:
        Tables(environment, create=True)


def _identity(folder: Path) -> tuple[int, int]:
    status = (folder / DATA_FILE).stat()
    return status.st_dev, status.st_ino


class Environment:
    """Runs transactions. Get one from `attach`, and `detach` once for each time you did."""

    def __init__(self, folder: Path, map_bytes: int) -> None:
        self.inherited = False
        """True in a forked child, where no method may be called."""
        self.is_format_1 = False
        """If so, call `upgrade` before writing."""
        self._folder = folder
        self._identity = _identity(folder)
        self._handle_count = 0
        self._write_count = 0
        self._map_bytes = max(map_bytes - map_bytes % mmap.PAGESIZE, _MIN_MAP_BYTES)
        # Transactions pass the gate together. Whatever unmaps the file does so alone.
        self._gate = Gate()
        self._write_lock = threading.Lock()
        self._new_reads = threading.Lock()
        self._locks: lmdb_locks.Locks
        self._lmdb: lmdb.Environment
        self._tables: Tables
        self._open()
        self._usable = True

    @classmethod
    def attach(cls, folder: Path, *, create: bool, map_bytes: int) -> Environment:
        try:
            with _shared_guard:
                prepare_folder(folder, create=create, write_empty_data=_write_empty_data)
                environment = _shared.get(_identity(folder)) or cls(folder, map_bytes)
                _shared[environment._identity] = environment
                environment._handle_count += 1
                return environment
        except (lmdb.Error, OSError) as error:
            raise store_error(folder, "open", error) from error

    def detach(self) -> None:
        with _shared_guard:
            self._handle_count -= 1
            if self._handle_count == 0:
                with self._gate.alone():
                    del _shared[self._identity]
                    self._usable = False
                    self._locks.close()

    def check_in_place(self, folder: Path) -> None:
        """Raise unless opening `folder` again would give this same store."""
        with suppress(OSError):
            if _identity(folder) == self._identity:
                return
        raise StoreError(f"the store at {folder} has been moved or replaced; open it again")

    def read(self, action: Callable[..., T], *arguments: Any) -> T:
        """Call a method of `Tables` on a snapshot."""
        with self._new_reads:
            pass
        return self._transact(action, arguments, write=False)

    def write(self, action: Callable[..., T], *arguments: Any) -> T:
        """Call a method of `Tables`, perhaps more than once, and commit unless it raises."""
        with self._write_lock:
            return self._transact(action, arguments, write=True)

    def upgrade(self) -> None:
        """Convert the store from format 1, unless another thread or process has done so."""
        try:
            while self.is_format_1:
                try:
                    with self._gate.alone():
                        self._convert()
                except (lmdb.MapFullError, lmdb.MapResizedError):
                    self._map_bytes *= 2
                self._remap(None)
        except (lmdb.Error, OSError, MemoryError) as error:
            raise store_error(self._folder, "convert", error) from error

    def _convert(self) -> None:
        if self._usable and self.is_format_1:
            self._usable = False
            self._locks.as_writer(lambda: lmdb_upgrade.rename_tables(self._lmdb))
            # Second, since it also tells `Locks` that no process of format 1 can be writing.
            line = lmdb_folder.format_line(FORMAT_VERSION)
            lmdb_folder.replace_file(self._folder / lmdb_folder.FORMAT_FILE, line)

    def _transact(self, action: Callable[..., T], arguments: tuple[Any, ...], write: bool) -> T:
        try:
            while True:
                wanted_bytes = None
                try:
                    self._gate.enter()
                    if self._usable:
                        return self._attempt(action, arguments, write)
                except lmdb.MapFullError:
                    wanted_bytes = 2 * self._map_bytes
                except lmdb.MapResizedError:
                    wanted_bytes = 0  # LMDB then takes the size that the other process recorded.
                except lmdb.ReadersFullError:
                    if not self._locks.clear_dead_readers():
                        raise
                except lmdb.BadDbiError:
                    if not self._tables.are_format_1:
                        raise
                    self._usable = False  # Another process has converted the store.
                except lmdb.PanicError:
                    self._usable = False
                    raise
                except lmdb.Error as error:
                    if write and not isinstance(error, _DAMAGE) and self._failed_at_header():
                        self._usable = False
                        raise CommitInDoubt(
                            f"the disk of the store at {self._folder} failed in the last write of "
                            f"a commit, which may have been made ({error})"
                        ) from error
                    raise
                finally:
                    self._gate.leave()
                self._remap(wanted_bytes)
        except (lmdb.Error, OSError, MemoryError, BadRecord) as error:
            raise store_error(self._folder, "write" if write else "read", error) from error

    def _failed_at_header(self) -> bool:
        """Return whether a failed commit may have got to the synced write that makes it count.

        The error does not tell, but only after a failure there does LMDB refuse all transactions.
        """
        try:
            self._attempt(Tables.epoch, (), write=False)
        except lmdb.Error as error:
            return not isinstance(error, lmdb.MapResizedError)
        return False

    def _attempt(self, action: Callable[..., T], arguments: tuple[Any, ...], write: bool) -> T:
        if write:
            return self._locks.as_writer(lambda: self._attempt_write(action, arguments))
        try:
            return self._attempt_read(action, arguments)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # They would keep the transaction.
            raise
        finally:
            self._locks.end_read()

    def _attempt_read(self, action: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        """A call of its own, so that the transaction is freed before its locks are left."""
        with self._locks.begin_read() as txn:
            return action(self._tables, txn, *arguments)

    def _attempt_write(self, action: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        # A reader that was killed keeps every page freed since from being used again.
        self._write_count += 1
        if not self._write_count % _WRITES_PER_READER_CHECK:
            self._locks.clear_dead_readers()
        with self._lmdb.begin(write=True) as txn:
            try:
                return action(self._tables, txn, *arguments)
            except BaseException:
                # Aborting a write waits for a moment when no thread is inside LMDB, which never
                # comes while readers overlap.
                with self._new_reads:
                    txn.abort()
                raise

    def _remap(self, wanted_bytes: int | None) -> None:
        with self._gate.alone():
            if self._handle_count == 0:
                raise StoreError(f"the store at {self._folder} is closed")
            if not self._usable:
                self._reopen()
            elif wanted_bytes is not None:
                self._resize(wanted_bytes)

    def _resize(self, wanted_bytes: int) -> None:
        # LMDB unmaps before it maps, so a failure leaves an environment that must be reopened.
        self._usable = False
        try:
            self._lmdb.set_mapsize(wanted_bytes)
        except lmdb.Error as error:
            raise StoreError(
                f"cannot grow the store at {self._folder} beyond {self._map_bytes} bytes "
                f"({error}); raise the process's limit on address space (ulimit -v)"
            ) from error
        self._map_bytes = self._lmdb.info()["map_size"]
        self._usable = True

    def _reopen(self) -> None:
        self.check_in_place(self._folder)
        self._locks.close()
        self._open()
        self._usable = True

    def _open(self) -> None:
        lmdb_folder.make_lock_files(self._folder)
        is_format_1 = lmdb_folder.read_format(self._folder) == 1
        while True:
            try:
                with ExitStack() as on_failure:
                    locks = self._locks = lmdb_locks.Locks(self._folder / READERS_FILE, is_format_1)
                    on_failure.callback(locks.close)
                    self._lmdb = locks.open(lambda: open_lmdb(self._folder, self._map_bytes))
                    # Only now, when no rekeying can replace the file.
                    lmdb_folder.sync_names(self._folder)
                    self._tables = locks.as_writer(lambda: Tables(self._lmdb, create=False))
                    self._attempt(Tables.check_roots, (), write=False)
                    self._map_bytes = self._lmdb.info()["map_size"]
                    self.is_format_1 = is_format_1 or self._tables.are_format_1
                    on_failure.pop_all()
                    return
            except lmdb.MapResizedError:
                # Another process is writing. Leave it room, or it could win this race for ever.
                self._map_bytes = 2 * max(
                    self._map_bytes, (self._folder / DATA_FILE).stat().st_size
                )


# LMDB refuses to open a store in a child until the inherited environment is closed, and closing
# it there would abort the parent's transactions. So a fork waits until there are none.
_held_for_fork = threading.local()


def _before_fork() -> None:
    held = _held_for_fork.locks = ExitStack()
    held.enter_context(_shared_guard)
    for environment in _shared.values():
        held.enter_context(environment._gate.alone())


def _after_fork_in_parent() -> None:
    _held_for_fork.locks.close()


def _after_fork_in_child() -> None:
    with _held_for_fork.locks:
        while _shared:
            _, environment = _shared.popitem()
            environment.inherited = True
            environment._locks.close()


os.register_at_fork(
    before=_before_fork,
    after_in_parent=_after_fork_in_parent,
    after_in_child=_after_fork_in_child,
)
