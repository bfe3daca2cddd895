"""The default store: one shard in a local folder, which several processes may open at once."""

from __future__ import annotations

import os
import threading
from contextlib import ExitStack, closing
from pathlib import Path

from aion_actors.model.errors import StoreError
from aion_actors.stores import checks, lmdb_survey
from aion_actors.stores.contract import ANY_SIZE, Chunk, Commit, Head, Store
from aion_actors.stores.lmdb_environment import Environment, store_error
from aion_actors.stores.lmdb_folder import ALIVE_FILE, OWNER_FILE
from aion_actors.stores.lmdb_tables import Tables
from aion_actors.stores.locks import FileLock

DEFAULT_MAP_BYTES = 64 * 1024 * 1024


class LmdbStore(Store):
    """A handle on the store in the folder `path`.

    `initial_map_bytes` is address space, not disk, and doubles whenever it runs out. It has no
    effect if this process already has the store open.
    """

    shard_count = 1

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
        self._environment = Environment.attach(
            self.path, create=create, map_bytes=initial_map_bytes
        )
        self._lock = threading.Lock()
        self._ownership: ExitStack | None = None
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
                # `is_owned` tries this one. Trying the first could turn a new owner away.
                alive = FileLock(self.path / ALIVE_FILE, os.O_RDWR | os.O_CREAT)
                unless_acquired.callback(alive.close)
                alive.wait()
            except OSError as error:
                raise store_error(self.path, "lock", error) from error
            epoch = self._environment.write(Tables.raise_epoch)
            self._ownership = unless_acquired.pop_all()
            return epoch

    def release(self, shard: int) -> None:
        self._check_open()
        checks.check_shard(shard, self.shard_count)
        with self._lock:
            self._disown()

    def is_owned(self, shard: int) -> bool:
        self._check_open()
        checks.check_shard(shard, self.shard_count)
        try:
            with closing(FileLock(self.path / ALIVE_FILE, os.O_RDONLY)) as alive:
                return not alive.take_if_free(shared=True)
        except FileNotFoundError:
            return False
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
            self._environment.write(Tables.apply, commit)
        else:
            for shard, epoch in commit.epochs.items():
                checks.check_epoch(shard, epoch, self._environment.read(Tables.epoch))

    def head(self, workflow_id: str) -> Head | None:
        self._check_open()
        return self._environment.read(Tables.head, workflow_id)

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

    def close(self) -> None:
        if self._environment.inherited:
            return
        with self._lock:
            if not self._closed:
                self._closed = True
                try:
                    self._environment.detach()
                finally:
                    self._disown()

    def _disown(self) -> None:
        ownership, self._ownership = self._ownership, None
        if ownership is not None:
            ownership.close()

    def _check_open(self) -> None:
        if self._closed:
            raise StoreError(f"the store at {self.path} is closed")
        if self._environment.inherited:
            raise StoreError(
                f"the store at {self.path} was opened before this process was forked; "
                "open it again in this process"
            )
