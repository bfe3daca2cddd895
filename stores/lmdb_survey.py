"""Reads a whole store, to check or copy it, in a process of its own.

That takes long read transactions. In the caller's process they would hold up the map's growth,
and so every commit, as well as any fork; and the checking would compete for the GIL.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import lmdb

from aion_actors.model.errors import StoreDamaged, StoreError
from aion_actors.stores.lmdb_damage import Damage, DamageNote
from aion_actors.stores.lmdb_environment import Environment, open_lmdb, store_error
from aion_actors.stores.lmdb_file import check_data_file, damaged, page_problem, read_headers
from aion_actors.stores.lmdb_folder import DATA_FILE, READERS_FILE, backup_folder, check_folder
from aion_actors.stores.lmdb_records import TABLE_NAMES, BadRecord
from aion_actors.stores.lmdb_tables import Tables, Transaction

_PROGRAM = (
    f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import main; main(*sys.argv[1:3])"
)
_SOUND, _BAD_PAGES, _BAD_RECORDS, _FAILED = "\0sound", "\0pages ", "\0records ", "\0failed "
_DEATHS_BY_DAMAGE = (signal.SIGABRT, signal.SIGBUS, signal.SIGSEGV)
_TRIES_BESIDE_A_WRITER = 3


def find_damage(folder: Path) -> Damage | None:
    try:
        check_folder(folder)
        return Survey(folder).result()
    except StoreDamaged as error:
        return Damage(True, str(error))
    except OSError as error:
        raise store_error(folder, "check", error) from error


def verify(folder: Path) -> None:
    """Raise `StoreDamaged` at any damage. The processes that have the store open hear of it too."""
    damage = find_damage(folder)
    if (folder / READERS_FILE).exists():  # A backup is left as it is.
        DamageNote(folder).write(damage)
    if damage is not None:
        raise StoreDamaged(damage.message)


def back_up(folder: Path, target: Path) -> None:
    try:
        check_folder(folder)
        with backup_folder(target.expanduser().absolute(), source=folder) as data_file:
            if damage := Survey(folder, data_file).result():
                DamageNote(folder).write(damage)
                raise StoreDamaged(damage.message)
    except (OSError, RuntimeError, ValueError) as error:
        raise _cannot_write(target, error) from error


def _cannot_write(target: Path, error: Exception) -> StoreError:
    return StoreError(
        f"cannot write a backup at {target} ({error}); check that this user may write there, "
        "and that the disk has free space"
    )


class Survey:
    """A process that checks the store, and if it is sound copies it into the file `copy`."""

    def __init__(self, folder: Path, copy: Path | None = None) -> None:
        if getattr(sys, "frozen", False):
            raise StoreError("a frozen program has no Python in which to read its whole store")
        self._folder = folder
        self._process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, folder, copy or "", *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            # Whether Ctrl-C ends the work is for the caller to decide.
            start_new_session=True,
        )

    def cancel(self) -> None:
        """From any thread."""
        self._process.kill()

    def result(self) -> Damage | None:
        """Wait for what it finds. Raises `StoreError` if it could not finish."""
        with self._process as process:
            try:
                output = os.fsdecode(process.stdout.read()) if process.stdout else ""
            except BaseException:
                process.kill()
                process.wait()
                raise
        # The outcome is spelled out because a host that ignores SIGCHLD sees every status as 0.
        if _SOUND in output:
            return None
        for sign in (_BAD_PAGES, _BAD_RECORDS):
            if sign in output:
                return Damage(sign == _BAD_PAGES, output.partition(sign)[2])
        if _FAILED in output:
            raise StoreError(output.partition(_FAILED)[2])
        last_words = "".join(f": {line}" for line in output.strip().splitlines()[-1:])
        ending = f"ended with status {process.returncode}{last_words}"
        if -process.returncode in _DEATHS_BY_DAMAGE:
            problem = f"is damaged (the process that was reading it {ending})"
            return Damage(True, str(damaged(self._folder / DATA_FILE, problem)))
        raise StoreError(f"the process that was reading the store at {self._folder} {ending}")


def main(folder: str, copy: str) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    outcome = _SOUND
    try:
        if damage := read_through(Path(folder), Path(copy) if copy else None):
            outcome = f"{_BAD_PAGES if damage.in_pages else _BAD_RECORDS}{damage.message}"
    except StoreError as error:
        outcome = f"{_FAILED}{error}"
    os.write(sys.stdout.fileno(), os.fsencode(outcome))


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def read_through(folder: Path, copy: Path | None) -> Damage | None:
    """The pages come first, since LMDB would follow a damaged one anywhere."""
    data = folder / DATA_FILE
    try:
        with ExitStack() as stack:
            try:
                if copy is None and not os.access(folder / READERS_FILE, os.W_OK):
                    return _read_at_rest(data)
            except (lmdb.Error, OSError, BadRecord) as error:
                raise store_error(folder, "read", error) from error
            environment = Environment.attach(folder, create=False, map_bytes=0)
            stack.callback(environment.detach)
            environment.read(lambda *_: _check_pages_in_use(data))
            damage = _check_records(data, environment.read)
            if copy is not None and damage is None:
                _copy(environment, copy)
            return damage
    except StoreDamaged as error:
        return Damage(True, str(error))


def _read_at_rest(data: Path) -> Damage | None:
    """Check a store whose readers we cannot join, such as a backup, without writing to it."""
    headers = read_headers(data)
    check_data_file(data, every_page=True)
    if read_headers(data) == headers:
        with open_lmdb(data, 0, in_use=False, readonly=True) as environment:
            tables = Tables(environment, create=False)
            with environment.begin() as txn:
                try:
                    damage = _check_records(data, lambda action, *rest: action(tables, txn, *rest))
                except (lmdb.Error, BadRecord):
                    if read_headers(data) == headers:
                        raise
        if read_headers(data) == headers:
            return damage
    raise StoreError(f"{data} is being written; check it as a user who may write to its folder")


def _check_pages_in_use(data: Path) -> None:
    """Call it in a read transaction, so that no page of that commit or a later one is reused.

    The check can still begin just as a commit extends the file, and miss the new pages.
    """
    for _ in range(_TRIES_BESIDE_A_WRITER):
        headers = read_headers(data)
        if (problem := page_problem(data)) is None:
            return
        if read_headers(data) == headers:
            break
    raise damaged(data, problem or "")


def _check_records(data: Path, read: Callable[..., Any]) -> Damage | None:
    """A part at a time, since a busy store's file grows for as long as one read lasts."""
    bad: set[bytes] = set()
    for table in TABLE_NAMES:
        start = b""
        while start is not None:
            start = read(Tables.check_records, table, start, bad)
    if not bad:
        return None
    return Damage(False, str(damaged(data, f"has a damaged record in {min(bad).decode()!r}")))


def _copy(environment: Environment, copy: Path) -> None:
    def write(tables: Tables, txn: Transaction) -> None:
        try:
            with copy.open("r+b", buffering=0) as file:
                tables.copy(txn, file.fileno())
        except (lmdb.Error, OSError) as error:
            raise _cannot_write(copy.parent, error) from error

    environment.read(write)
