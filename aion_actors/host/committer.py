"""Making one commit at a time, and letting the core read as if that were made already."""

from __future__ import annotations

import bisect
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence

from aion_actors.core.batch import Batch
from aion_actors.model.errors import StoreError
from aion_actors.runtime.dirty import Pool
from aion_actors.stores.contract import ANY_SIZE, Chunk, Commit, Head, Mail, Reader, Store


class Flight:
    """A sealed batch on its way to the store. Whichever thread comes first makes the commit."""

    def __init__(self, store: Store, batch: Batch, commit: Commit) -> None:
        self.batch, self.commit = batch, commit
        self.error: Exception | None = None
        self.seconds = 0.0
        self.is_over = not batch.dirty
        self._store = store
        self._lock = threading.Lock()
        self._keys: list[bytes] | None = None

    def changes_rows(self, start: bytes, stop: bytes) -> bool:
        if self._keys is None:
            self._keys = sorted(self.commit.rows)
        return bisect.bisect_left(self._keys, start) < bisect.bisect_left(self._keys, stop)

    def finish(self) -> None:
        """Return once the commit has been made, or has failed."""
        with self._lock:
            if not self.is_over:
                began = time.perf_counter()
                try:
                    self._store.commit(self.commit)
                except Exception as error:
                    self.error = error
                self.seconds, self.is_over = time.perf_counter() - began, True


class Committer(Reader):
    """With a `pool`, commits are made on its thread, and `on_done` is called after each.

    A local store has none. LMDB gives up the GIL at every put, and a thread would wait to get it
    back each time behind a busy scheduler, which costs more than waiting for the sync.
    """

    def __init__(self, store: Store, pool: Pool | None, on_done: Callable[[], None]) -> None:
        self._store, self._pool, self._on_done = store, pool, on_done
        self.shard_count = store.shard_count
        self.flight: Flight | None = None

    @property
    def reader(self) -> Reader:
        """What the core reads through. A read waits for any commit that could change it."""
        return self._store if self._pool is None else self

    def begin(self, batch: Batch, commit: Commit, *, wait: bool) -> None:
        flight = self.flight = Flight(self._store, batch, commit)
        if wait or self._pool is None or flight.is_over:
            flight.finish()
        else:
            self._pool.run(flight.finish, lambda *_: self._on_done())

    def land(self) -> Flight | None:
        """Wait for the commit that is under way, if one is, and return it."""
        flight, self.flight = self.flight, None
        if flight is not None:
            flight.finish()
            if flight.error is None:
                # Whoever the batch wakes makes copies of large values, so this one goes first.
                del flight.commit
        return flight

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()

    def head(self, workflow_id: str) -> Head | None:
        self._wait_for([workflow_id])
        return self._store.head(workflow_id)

    def heads(self, workflow_ids: Sequence[str]) -> list[Head | None]:
        self._wait_for(workflow_ids)
        return self._store.heads(workflow_ids)

    def chunks(self, stream: bytes, from_seq: int, max_bytes: int) -> list[Chunk]:
        if self.flight and any(each.stream == stream for each in self.flight.commit.appends):
            self._wait()
        return self._store.chunks(stream, from_seq, max_bytes)

    def scan(
        self, start: bytes, stop: bytes, limit: int, *, reverse: bool = False
    ) -> list[tuple[bytes, bytes]]:
        if self.flight and self.flight.changes_rows(start, stop):
            self._wait()
        return self._store.scan(start, stop, limit, reverse=reverse)

    def inboxes(self, shards: Collection[int], limit: int, max_bytes: int = ANY_SIZE) -> list[Mail]:
        if self.flight and self.flight.commit.consumed:
            self._wait()
        return self._store.inboxes(shards, limit, max_bytes)

    def _wait_for(self, workflow_ids: Iterable[str]) -> None:
        batch = self.flight and self.flight.batch
        if batch and any(id in batch.streams or id in batch.removed for id in workflow_ids):
            self._wait()

    def _wait(self) -> None:
        if self.flight is not None:
            self.flight.finish()
            if self.flight.error is not None:
                raise StoreError(f"an earlier commit has failed: {self.flight.error}")
