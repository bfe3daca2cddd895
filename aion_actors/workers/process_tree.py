"""Ending a worker process together with everything that it has started.

Run as a script, this is the worker's keeper, which does that once the engine is gone. The worker
cannot do it for itself, since an activity may hold its GIL for ever. So that the keeper is small
and quick to start, this file imports nothing of the package's.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from pathlib import Path


def kill_tree(leader: int) -> list[int]:
    """Kill the leader of a session, all else in that session, and all their descendants.

    Where there is no ``/proc``, as on macOS, only the leader's process group can be found.
    Returns the ids of the others that were found and killed.
    """
    doomed = [leader]
    children: dict[int, list[int]] = {}
    for pid, parent, session in _processes():
        children.setdefault(parent, []).append(pid)
        if session == leader:
            doomed.append(pid)
    for pid in doomed:
        doomed += children.pop(pid, [])
    # The group goes last, with whatever has joined it since the list was made, and with the keeper.
    killed = []
    for target in [*(pid for pid in doomed if pid != os.getpid()), -leader]:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(target, signal.SIGKILL)
            killed.append(target)
    return [pid for pid in killed if abs(pid) != leader]


def _processes() -> list[tuple[int, int, int]]:
    """The id, the parent and the session of each process."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, ValueError):  # It has just ended.
            after_name = (folder / "stat").read_bytes().rpartition(b")")[2]
            _state, parent, _group, session, *_ = after_name.split()
            found.append((int(folder.name), int(parent), int(session)))
    return found


if __name__ == "__main__":
    # A service manager's stop reaches every process, and the engine may outlast it for a while.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sys.stdin.buffer.read()  # Only the engine holds the other end of this pipe.
    kill_tree(int(sys.argv[1]))
