"""The default store: one shard in a local folder, which several processes may open at once."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from aion_actors.model.errors import StoreDamaged, StoreError
from aion_actors.stores import checks, lmdb_file, lmdb_survey
from aion_actors.stores.contract import ANY_SIZE, Chunk, Commit, Head, Hints, Store
from aion_actors.stores.lmdb_bell import BellListener, open_bell
from aion_actors.stores.lmdb_damage import DamageNote
from aion_actors.stores.lmdb_environment import Environment, store_error
from aion_actors.stores.lmdb_folder import (
    ALIVE_FILE,
    DATA_FILE,
    MIGRATED_FILE,
    OWNER_FILE,
    is_owned,
    read_format,
    replace_file,
)
from aion_actors.stores.lmdb_tables import Tables
from aion_actors.stores.lmdb_watch import Watch
from aion_actors.stores.locks import FileLock

logger = logging.getLogger("aion_actors")

DEFAULT_MAP_BYTES = 64 * 1024 * 1024


class LmdbStore(Store):
    """A handle on the store in the folder `path`.

    `initial_map_bytes` is address space, not disk, and doubles whenever it runs out. It has no
    effect if this process already has the store open.
    """

    shard_count = 1
    is_migrating = False
    """Set by a migration, which may be repeated, and so may own a store that has been migrated."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        create: bool = True,
        initial_map_bytes: int = DEFAULT_MAP_BYTES,
    ) -> None:
        if not os.fspath(path):
            raise StoreError("the store's path is empty; name a folder")
        try:
            # Absolute, so that the handle outlasts a change of working directory.
            self.path = Path(os.path.realpath(path))
        except (OSError, ValueError) as error:
            raise StoreError(
                f"{os.fspath(path)!r} is not a usable path ({error}); choose another"
            ) from error
        self._note = DamageNote(self.path)
        if (damage := self._note.read()) and damage.in_pages:
            self._check_pages()  # The data file may have been restored since.
        self._environment = Environment.attach(
            self.path, create=create, map_bytes=initial_map_bytes
        )
        self._lock = threading.Lock()
        self._ownership: ExitStack | None = None
        self._epoch = 0
        # The owner listens to the first, and all others to the second.
        self._owners_bell, self._others_bell = (
            str(self.path / OWNER_FILE),
            str(self.path / ALIVE_FILE),
        )
        self._listener: BellListener | None = None
        self._closed = False

    def acquire(self, shard: int) -> int | None:
        self._check_open()
        checks.check_shard(shard, self.shard_count)
        with self._lock, ExitStack() as unless_acquired:
            self._check_open()
            if self._ownership is not None:
                return None
            try:
                ownership = FileLock(self.path / OWNER_FILE, os.O_RDWR | os.O_CREAT)
                unless_acquired.callback(ownership.close)
                if not ownership.take_if_free():
                    return None
                self._refuse_if_migrated()
                self._upgrade()
                # `is_owned` tries this one. Trying the first could turn a new owner away.
                alive = FileLock(self.path / ALIVE_FILE, os.O_RDWR | os.O_CREAT)
                unless_acquired.callback(alive.close)
                alive.wait()
                unless_acquired.callback(Watch(self.path, self._note, ownership.descriptor).close)
                self._epoch = self._environment.write(Tables.raise_epoch)
                if self._listener is not None:
                    self._listener.watch(self._owners_bell)
            except OSError as error:
                raise store_error(self.path, "lock", error) from error
            self._ownership = unless_acquired.pop_all()
            return self._epoch

    def renew(self, label: str) -> dict[int, int]:
        self._check_open()
        return {} if self._ownership is None else {0: self._epoch}

    def listen(self, hint: Callable[[], None]) -> Hints:
        def on_ring() -> None:
            if self._ownership is not None:
                self._note.look_again()
            hint()

        with self._lock:
            self._check_open()
            bell = self._others_bell if self._ownership is None else self._owners_bell
            try:
                self._listener = BellListener(bell, on_ring)
            except OSError as error:
                logger.debug("The store at %s has to be polled: %s", self.path, error)
                return Hints.NONE
            return Hints.SURE

    def release(self, shard: int) -> None:
        self._check_open(even_if_damaged=True)
        checks.check_shard(shard, self.shard_count)
        with self._lock:
            self._disown()

    def is_owned(self, shard: int) -> bool:
        self._check_open()
        checks.check_shard(shard, self.shard_count)
        try:
            return is_owned(self.path)
        except OSError as error:
            raise store_error(self.path, "read", error) from error

    def commit(self, commit: Commit) -> None:
        self._check_open()
        checks.check_commit(commit, self.shard_count)
        if (
            commit.appends
            or commit.rows
            or commit.posts
            or commit.consumed
            or commit.trims
            or commit.removals
        ):
            if self._ownership is None:
                self._refuse_if_migrated()
                self._upgrade()
            self._write(commit)
        else:
            for shard, epoch in commit.epochs.items():
                checks.check_epoch(shard, epoch, self._environment.read(Tables.epoch))

    def head(self, workflow_id: str) -> Head | None:
        self._check_open()
        return self._environment.read(Tables.head, workflow_id)

    def heads(self, workflow_ids: Sequence[str]) -> list[Head | None]:
        self._check_open()
        return self._environment.read(Tables.heads, workflow_ids)

    def chunks(self, stream: bytes, from_seq: int, max_bytes: int) -> list[Chunk]:
        self._check_open()
        return self._environment.read(Tables.chunks, stream, from_seq, max_bytes)

    def scan(
        self, start: bytes, stop: bytes, limit: int, *, reverse: bool = False
    ) -> list[tuple[bytes, bytes]]:
        self._check_open()
        return self._environment.read(Tables.scan, start, stop, limit, reverse)

    def inbox(self, shard: int, limit: int, max_bytes: int = ANY_SIZE) -> list[tuple[int, bytes]]:
        self._check_open()
        checks.check_shard(shard, self.shard_count)
        return self._environment.read(Tables.inbox, limit, max_bytes)

    def backup(self, target: Path) -> None:
        self._check_open()
        self._environment.check_in_place(self.path)
        lmdb_survey.back_up(self.path, Path(target))

    def is_unconverted(self) -> bool:
        return self._environment.is_format_1

    def known_damage(self) -> str | None:
        damage = self._note.read()
        return None if damage is None else damage.message

    def mark_migrated(self) -> None:
        """From now on no engine may own the store, and no client write to it."""
        try:
            replace_file(self.path / MIGRATED_FILE, b"")
        except OSError as error:
            raise store_error(self.path, "write", error) from error

    def close(self) -> None:
        if self._environment.inherited:
            return
        with self._lock:
            if not self._closed:
                self._closed = True
                try:
                    if self._listener is not None:
                        self._listener.close()
                    self._environment.detach()
                finally:
                    self._disown()

    def _write(self, commit: Commit) -> None:
        is_owner, bells = self._ownership is not None, []
        try:
            try:
                bells.append(open_bell(self._others_bell if is_owner else self._owners_bell))
                if is_owner and commit.posts:
                    # A standby's callers may still be sending by the inbox when it takes over.
                    bells.append(open_bell(self._owners_bell))
            except OSError as error:
                raise store_error(self.path, "write", error) from error
            self._environment.write(Tables.apply, commit)
        finally:
            for bell in filter(None, bells):
                bell.close()

    def _refuse_if_migrated(self) -> None:
        if not self.is_migrating and os.access(self.path / MIGRATED_FILE, os.F_OK):
            raise StoreError(
                f"the store at {self.path} has been migrated to PostgreSQL, so use that URL. To "
                f"use the folder again, where its open runs would run twice, remove {MIGRATED_FILE}"
            )

    def _upgrade(self) -> None:
        """Only before a write, so that looking at a store leaves an earlier release able to run."""
        if not self._environment.is_format_1:
            return
        try:
            # In this order, since an engine of this release converts before it shows as the owner.
            was_owned = is_owned(self.path)
            is_unconverted = read_format(self.path) == 1
            is_small = lmdb_file.is_small(self.path / DATA_FILE)
        except OSError as error:
            raise store_error(self.path, "convert", error) from error
        if is_unconverted and was_owned:
            raise StoreError(
                f"an engine of an earlier release is running the store at {self.path}, and this "
                "release can only read it meanwhile; stop that engine, or use its release"
            )
        if is_unconverted and not is_small:
            # Converting copies a table, and a copy of damaged pages would look whole.
            logger.warning("Checking the store at %s, to convert it from format 1", self.path)
            self._check_pages()
            logger.warning("Converting the store at %s from format 1", self.path)
        self._environment.upgrade()

    def _check_pages(self) -> None:
        damage = lmdb_survey.find_damage(self.path)
        self._note.write(damage)
        if damage is not None and damage.in_pages:
            raise StoreDamaged(damage.message)

    def _disown(self) -> None:
        ownership, self._ownership = self._ownership, None
        if ownership is not None:
            ownership.close()

    def _check_open(self, *, even_if_damaged: bool = False) -> None:
        if self._closed:
            raise StoreError(f"the store at {self.path} is closed")
        if self._environment.inherited:
            raise StoreError(
                f"the store at {self.path} was opened before this process was forked; "
                "open it again in this process"
            )
        if (damage := self._note.read()) and damage.in_pages and not even_if_damaged:
            raise StoreDamaged(damage.message)
