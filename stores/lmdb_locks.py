"""Makes up for three weaknesses in the locks that LMDB keeps in a store's ``lock.mdb``.

1. A process shows that it uses the store, and that its readers are alive, by ``fcntl`` locks on
   byte 0 and on the byte of its process id. It loses those when it closes *any* descriptor of the
   file, as copying the folder does. The next process then takes itself for the only one, and
   resets the write lock and the readers under running transactions. So we hold both bytes with
   locks that belong to one open file, and that nothing else in the process can drop.
2. Processes in different PID namespaces can have the same id. LMDB cannot open the store while
   another holds that id's byte, and on closing it clears all readers with the id. So we share the
   byte, only while reading, and take it alone to open and to close. The kernel too can mistake
   such processes for each other, when it frees a dead thread's mutex. So writers take turns by a
   lock of ours, and never wait for LMDB's.
3. On macOS LMDB's mutexes are semaphores, which a killed process keeps. Whoever has our lock knows
   that no live process holds the semaphore behind it, and frees that.

Doing without LMDB's locks altogether would lose its table of readers, which is what lets commits
go on beside a backup, or beside a reader that is slow or suspended.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import struct
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import TypeVar

import lmdb

from aion_actors.stores.lmdb_folder import is_owned
from aion_actors.stores.locks import FileLock

T = TypeVar("T")

MAX_READERS = 1024
_READER_SLOT_BYTES = 64

_IN_USE_BYTE = 0
# Past every process id.
_WRITER_BYTE, _READERS_BYTE = 2**32, 2**32 + 1

# Where LMDB 0.9 uses semaphores, the file begins with a magic number and a version, the name of the
# readers' semaphore, the id of the last commit, and the name of the writers' semaphore.
_HEADER = struct.Struct("8x32s8x16x32s")
_LAST_COMMIT, _LAST_COMMIT_OFFSET = struct.Struct("N"), 40


def take_alone(file: FileLock) -> bool:
    """Return whether nobody has the store open. If so, nobody can open it until `file` closes."""
    return file.lock_byte_if_free(_WRITER_BYTE) and file.lock_byte_if_free(_IN_USE_BYTE)


class Locks:
    """This process's hold on the lock file at `path`, and on the environment that uses it.

    While the store `is_format_1`, an earlier release may be writing, which takes none of our locks.
    """

    def __init__(self, path: Path, is_format_1: bool) -> None:
        self._path, self._pid = path, os.getpid()
        self._file = FileLock(path, os.O_RDWR)
        self._is_format_1 = is_format_1
        # A lock on a byte is shared by all our threads, so its readers take turns by this.
        self._reader = threading.Lock()
        # A read has its slot until its object is freed, and then clears it, whoever has it now.
        self._reads: set[weakref.ref[lmdb.Transaction[bytes]]] = set()
        self._writers_semaphore: _Semaphore | None = None
        self._readers_semaphore: _Semaphore | None = None
        self._lmdb: lmdb.Environment | None = None

    def open(self, open_lmdb: Callable[[], lmdb.Environment]) -> lmdb.Environment:
        """Open the environment. If that fails, `close` lets go of what has been locked."""
        file = self._file
        # Of LMDB's own kind, since it locks this byte as it opens. It never does so again.
        fcntl.lockf(file.descriptor, fcntl.LOCK_EX, 1, self._pid)
        for byte in (_WRITER_BYTE, _READERS_BYTE):
            file.lock_byte(byte, fcntl.F_WRLCK)
        self._reserve_space()
        self._find_semaphores()
        if self._readers_semaphore is not None:
            self._readers_semaphore.free()
        if self._is_format_1 and is_owned(self._path.parent):
            file.lock_byte(_IN_USE_BYTE, fcntl.F_RDLCK)  # For an owner that may have lost its own.
        # In this order, since LMDB sets the file up afresh only if nobody holds the byte.
        environment = self._lmdb = open_lmdb()
        file.lock_byte(_IN_USE_BYTE, fcntl.F_RDLCK)
        self._find_semaphores()
        environment.reader_check()
        for byte in (_WRITER_BYTE, _READERS_BYTE):
            file.lock_byte(byte, fcntl.F_UNLCK)
        fcntl.lockf(file.descriptor, fcntl.LOCK_UN, 1, self._pid)
        return environment

    def close(self) -> None:
        """No transaction may be under way. It is safe in a forked child."""
        self._file.close()
        self._close_semaphores()
        if self._lmdb is not None:
            environment, self._lmdb = self._lmdb, None
            with ExitStack() as stack:
                with suppress(OSError):  # The folder may have been removed.
                    # Opened anew, since a forked child has no descriptor, and has another id.
                    file = stack.enter_context(closing(FileLock(self._path, os.O_RDWR)))
                    file.lock_byte(os.getpid(), fcntl.F_WRLCK)
                    # The last to close removes the semaphores, so nobody may be opening them.
                    file.lock_byte(_READERS_BYTE, fcntl.F_WRLCK)
                environment.close()

    def as_writer(self, action: Callable[[], T]) -> T:
        """Call `action`, which may begin and end write transactions. One thread at a time."""
        try:
            self._file.lock_byte(_WRITER_BYTE, fcntl.F_WRLCK)
            if self._writers_semaphore is not None and self._writers_semaphore.free():
                # The killed writer may have made its commit without noting that here. The next
                # would then overwrite pages that the data file's header refers to.
                last = _LAST_COMMIT.pack(self._opened.info()["last_txnid"])
                os.pwrite(self._file.descriptor, last, _LAST_COMMIT_OFFSET)
            return action()
        finally:
            self._file.lock_byte(_WRITER_BYTE, fcntl.F_UNLCK)

    def begin_read(self) -> lmdb.Transaction[bytes]:
        """Call `end_read` once the transaction has been freed, and also if this raises."""
        with self._reader:
            if not self._reads:
                self._file.lock_byte(self._pid, fcntl.F_RDLCK)
            begin = self._opened.begin
            txn = begin() if self._readers_semaphore is None else self._change_readers(begin)
            self._reads.add(weakref.ref(txn, self._reads.discard))
            return txn

    def end_read(self) -> None:
        with self._reader:
            if not self._reads:
                self._file.lock_byte(self._pid, fcntl.F_UNLCK)

    def clear_dead_readers(self) -> int:
        with self._reader:
            return self._change_readers(self._opened.reader_check)

    @property
    def _opened(self) -> lmdb.Environment:
        assert self._lmdb is not None
        return self._lmdb

    def _change_readers(self, action: Callable[[], T]) -> T:
        if self._readers_semaphore is None:
            return action()
        try:
            self._file.lock_byte(_READERS_BYTE, fcntl.F_WRLCK)
            self._readers_semaphore.free()
            return action()
        finally:
            self._file.lock_byte(_READERS_BYTE, fcntl.F_UNLCK)

    def _find_semaphores(self) -> None:
        self._close_semaphores()
        header = os.pread(self._file.descriptor, _HEADER.size, 0).ljust(_HEADER.size)
        names = _HEADER.unpack(header)
        if names[0].startswith(b"/MDBr") and not self._is_format_1:
            with suppress(FileNotFoundError):  # The last process to close removes them.
                self._readers_semaphore = _Semaphore(names[0])
                self._writers_semaphore = _Semaphore(names[1])

    def _close_semaphores(self) -> None:
        for semaphore in (self._readers_semaphore, self._writers_semaphore):
            if semaphore is not None:
                semaphore.close()
        self._readers_semaphore = self._writers_semaphore = None

    def _reserve_space(self) -> None:
        """LMDB maps a sparse file, and writing to a hole on a full disk kills the process."""
        if sys.platform != "darwin":
            status = os.fstat(self._file.descriptor)
            # Its size tells other processes how many slots there are, and so must not change.
            size = status.st_size or MAX_READERS * _READER_SLOT_BYTES
            if status.st_blocks * 512 < size:
                try:
                    os.posix_fallocate(self._file.descriptor, 0, size)
                except OSError as error:
                    # Not every file system can reserve space.
                    if error.errno in (errno.ENOSPC, errno.EDQUOT):
                        raise


class _Semaphore:
    """One of LMDB's named semaphores. Python has no public way to open one."""

    def __init__(self, name: bytes) -> None:
        # No call that we make can block, so none gives up the GIL.
        self._libc = ctypes.PyDLL(None, use_errno=True)
        self._libc.sem_open.restype = ctypes.c_void_p
        self._handle = ctypes.c_void_p(self._libc.sem_open(name, 0))
        if self._handle.value in (None, ctypes.c_void_p(-1).value):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def free(self) -> bool:
        """Leave it free for exactly one taker, and return whether it had been taken."""
        was_taken = True
        while self._libc.sem_trywait(self._handle) == 0:
            was_taken = False
        self._libc.sem_post(self._handle)
        return was_taken

    def close(self) -> None:
        self._libc.sem_close(self._handle)
