"""Waking the other processes that use a store's folder, so that none has to poll it.

A process rings by closing a file that it had open for writing, and Linux's inotify tells whoever
watches that file. A process that dies closes its files too, so a ring is not lost with its ringer.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from collections.abc import Callable

from aion_actors.stores.locks import FileLock

_IN_CLOSE_WRITE, _IN_DELETE_SELF = 0x8, 0x400

# Closing an inotify descriptor takes the kernel some 10 ms, so one is kept for the next listener.
_spare: list[int] = []
os.register_at_fork(after_in_child=_spare.clear)


def open_bell(path: str) -> FileLock | None:
    """Return a file whose closing rings. A folder that has lost the file has no listener.

    Only the last copy's closing does, so it is a `FileLock`, of which no forked child keeps one.
    """
    try:
        return FileLock(path, os.O_WRONLY)
    except FileNotFoundError:
        return None


class BellListener:
    """Calls `hint` on a thread of its own. Raises `OSError` where the system cannot do that."""

    def __init__(self, path: str, hint: Callable[[], None]) -> None:
        if sys.platform != "linux":
            raise OSError("this system has no inotify")
        self._libc, self._hint = ctypes.CDLL(None, use_errno=True), hint
        self._watch: int | None = None
        self._is_closed = False
        try:
            self._descriptor = _spare.pop()
        except IndexError:
            self._descriptor = _checked(self._libc.inotify_init1(os.O_CLOEXEC))
        try:
            self.watch(path)
        except OSError:
            os.close(self._descriptor)
            raise
        self._thread = threading.Thread(target=self._run, name="aion-listener", daemon=True)
        self._thread.start()

    def watch(self, path: str) -> None:
        """Listen to that file in place of the one before."""
        add, former = self._libc.inotify_add_watch, self._watch
        self._watch = _checked(add(self._descriptor, os.fsencode(path), _IN_CLOSE_WRITE))
        if former not in (None, self._watch):
            self._libc.inotify_rm_watch(self._descriptor, former)

    def close(self) -> None:
        self._is_closed = True
        # Removing a watch is an event too, which ends the thread's read.
        remove, descriptor = self._libc.inotify_rm_watch, self._descriptor
        if remove(descriptor, self._watch) < 0:  # It has gone with its file.
            remove(
                descriptor, self._libc.inotify_add_watch(descriptor, b"/dev/null", _IN_DELETE_SELF)
            )
        self._thread.join(1.0)

    def _run(self) -> None:
        while os.read(self._descriptor, 4096) and not self._is_closed:
            self._hint()
        if _spare:
            os.close(self._descriptor)
        else:
            _spare.append(self._descriptor)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
