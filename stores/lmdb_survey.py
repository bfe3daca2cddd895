"""Reads a whole store, to check or copy it, in a process of its own.

That takes one long read transaction. In the caller's process it would hold up the map's growth,
and so every commit, as well as any fork; and the checking would compete for the GIL.
"""

from __future__ import annotations

import os
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import lmdb

from aion_actors.model.errors import StoreDamaged, StoreError
from aion_actors.stores.lmdb_environment import open_lmdb, store_error
from aion_actors.stores.lmdb_file import check_everything, reading
from aion_actors.stores.lmdb_folder import DATA_FILE, READERS_FILE, backup_folder, check_folder
from aion_actors.stores.lmdb_pages import Unreadable, read_metas

_PROGRAM = (
    f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import main; main(*sys.argv[1:3])"
)
_SOUND, _DAMAGED, _FAILED = "\0sound", "\0damaged ", "\0failed "
_SPARE_MAP_BYTES = 16 * 1024 * 1024


def verify(folder: Path) -> None:
    try:
        check_folder(folder)
        _survey(folder, None)
    except OSError as error:
        raise store_error(folder, "check", error) from error


def back_up(folder: Path, target: Path) -> None:
    try:
        check_folder(folder)
        with backup_folder(target.expanduser().absolute()) as data_file:
            _survey(folder, data_file)
    except (OSError, RuntimeError, ValueError) as error:
        raise _cannot_write(target, error) from error


def _cannot_write(target: Path, error: Exception) -> StoreError:
    return StoreError(
        f"cannot write a backup at {target} ({error}); check that this user may write there, "
        "and that the disk has free space"
    )


def _survey(folder: Path, copy: Path | None) -> None:
    with subprocess.Popen(
        [sys.executable, "-c", _PROGRAM, folder, copy or "", *map(str, sys.path)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        # Whether Ctrl-C ends the work is for the caller to decide.
        start_new_session=True,
    ) as process:
        try:
            output = os.fsdecode(process.stdout.read()) if process.stdout else ""
        except BaseException:
            process.kill()
            process.wait()
            raise
    # The verdict is spelled out because a host that ignores SIGCHLD sees every status as 0.
    if _DAMAGED in output:
        raise StoreDamaged(output.partition(_DAMAGED)[2])
    if _FAILED in output:
        raise StoreError(output.partition(_FAILED)[2])
    if _SOUND not in output:
        last_words = "".join(f": {line}" for line in output.strip().splitlines()[-1:])
        raise StoreError(
            f"the process that was reading the store at {folder} ended with status "
            f"{process.returncode}{last_words}"
        )


def main(folder: str, copy: str) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    verdict = _SOUND
    try:
        try:
            read_through(Path(folder), Path(copy) if copy else None)
        except (lmdb.Error, OSError) as error:
            raise store_error(Path(folder), "read", error) from error
    except StoreError as error:
        verdict = f"{_DAMAGED if isinstance(error, StoreDamaged) else _FAILED}{error}"
    os.write(sys.stdout.fileno(), os.fsencode(verdict))


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def read_through(folder: Path, copy: Path | None) -> None:
    with reading(folder / DATA_FILE) as descriptor:
        if copy is None and _check_at_rest(folder, descriptor):
            return
        while not _read_snapshot(folder, descriptor, copy):
            pass


def _check_at_rest(folder: Path, descriptor: int) -> bool:
    """Check a store whose readers we cannot join, such as a backup, without writing to it."""
    if os.access(folder / READERS_FILE, os.W_OK):
        return False
    metas = read_metas(descriptor)
    try:
        check_everything(descriptor, max(metas))
    except Unreadable:
        if read_metas(descriptor) == metas:
            raise
        return False
    return True


def _read_snapshot(folder: Path, descriptor: int, copy: Path | None) -> bool:
    """False if writers moved on before the snapshot was in hand."""
    map_bytes = os.fstat(descriptor).st_size + _SPARE_MAP_BYTES
    with ExitStack() as stack:
        try:
            environment = stack.enter_context(open_lmdb(folder, map_bytes, readonly=True))
            environment.reader_check()
            txn = stack.enter_context(environment.begin())
        except lmdb.MapResizedError:
            return False
        meta, again = (read_metas(descriptor)[txn.id() % 2] for _ in range(2))
        if meta != again or meta.transaction > txn.id():
            return False
        if meta.transaction < txn.id():
            raise Unreadable("has been overwritten with an older version while in use")
        # First, since LMDB's copy would follow a damaged page anywhere.
        check_everything(descriptor, meta)
        if copy is not None:
            try:
                with copy.open("r+b", buffering=0) as file:
                    environment.copyfd(file.fileno(), compact=True, txn=txn)
            except (lmdb.Error, OSError) as error:
                raise _cannot_write(copy.parent, error) from error
    return True
