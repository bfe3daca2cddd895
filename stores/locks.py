"""The kinds of lock behind an LMDB store: between processes, and between threads."""

from __future__ import annotations

import fcntl
import functools
import os
import struct
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# F_OFD_SETLKW, for locks on bytes that belong to an open file. Python names it only if the headers
# that it was built with did, and those of macOS and of old C libraries do not.
_SET_LOCK_AND_WAIT = {"linux": 38, "darwin": 91}
_SET_LOCK = {"linux": 37, "darwin": 90}


def has_byte_locks() -> bool:
    return sys.platform in _SET_LOCK_AND_WAIT


@functools.cache
def _byte_lock(offset: int, kind: int, count: int = 1) -> tuple[int, bytes]:
    """The command for `fcntl`, and its ``struct flock``."""
    if sys.platform == "darwin":
        lock = struct.pack("qqihh", offset, count, 0, kind, os.SEEK_SET)
    else:
        lock = struct.pack("hhqqi0q", kind, os.SEEK_SET, offset, count, 0)
    return _SET_LOCK_AND_WAIT[sys.platform], lock


_open_locks: set[FileLock] = set()
# Held across a fork, so that no child gets a descriptor that is missing from the set.
_open_locks_guard = threading.RLock()


class FileLock:
    """An `flock`, or locks on single bytes, which end with their process.

    A lock belongs to the open file and would live on in any child that had a copy, so the
    descriptor is closed on exec and after a fork.
    """

    def __init__(self, path: Path | str, flags: int) -> None:
        self._has_locked_bytes = False
        with _open_locks_guard:
            self.descriptor = os.open(path, flags | os.O_CLOEXEC, 0o600)
            _open_locks.add(self)

    def wait(self) -> None:
        fcntl.flock(self.descriptor, fcntl.LOCK_EX)

    def take_if_free(self, *, shared: bool = False) -> bool:
        mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        try:
            fcntl.flock(self.descriptor, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def lock_byte(self, offset: int, kind: int) -> None:
        """Wait for a lock of the `kind` ``F_RDLCK`` or ``F_WRLCK``, or drop one by ``F_UNLCK``."""
        self._has_locked_bytes = True
        command, lock = _byte_lock(offset, kind)
        while True:
            try:
                fcntl.fcntl(self.descriptor, command, lock)
            except InterruptedError:  # Before 3.14, Python does not try again by itself.
                continue
            return

    def lock_byte_if_free(self, offset: int) -> bool:
        """Take a byte alone, unless any other open file has a lock on it."""
        self._has_locked_bytes = True
        _, lock = _byte_lock(offset, fcntl.F_WRLCK)
        try:
            fcntl.fcntl(self.descriptor, _SET_LOCK[sys.platform], lock)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def close(self) -> None:
        with _open_locks_guard:
            if self in _open_locks:
                _open_locks.remove(self)
                try:
                    # A child that has only just been forked still has its copy.
                    fcntl.flock(self.descriptor, fcntl.LOCK_UN)
                    if self._has_locked_bytes:
                        fcntl.fcntl(self.descriptor, *_byte_lock(0, fcntl.F_UNLCK, count=0))
                finally:
                    os.close(self.descriptor)


def _drop_inherited_locks() -> None:
    while _open_locks:
        os.close(_open_locks.pop().descriptor)
    _open_locks_guard.release()


os.register_at_fork(
    before=_open_locks_guard.acquire,
    after_in_parent=_open_locks_guard.release,
    after_in_child=_drop_inherited_locks,
)


class Gate:
    """Lets in any number of threads together, or one alone. One that waits to be alone is next."""

    def __init__(self) -> None:
        self._entrance = threading.Lock()
        self._guard = threading.Lock()
        self._emptied = threading.Condition(self._guard)
        self._inside: set[int] = set()

    def enter(self) -> None:
        with self._entrance:
            self._inside.add(threading.get_ident())

    def leave(self) -> None:
        """Harmless without `enter`, so that both can sit in a `try` that may be interrupted."""
        with self._guard:
            self._inside.discard(threading.get_ident())
            if self._entrance.locked():
                self._emptied.notify()

    @contextmanager
    def alone(self) -> Iterator[None]:
        with self._entrance:
            with self._guard:
                self._emptied.wait_for(lambda: not self._inside)
            yield
