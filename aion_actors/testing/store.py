"""The store under a virtual engine."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable

from aion_actors.stores.contract import Commit
from aion_actors.stores.memory import MemoryStore


class WatchedStore(MemoryStore):
    """Another handle on the data of `store`, which tells of each commit before and after it."""

    def __init__(self, store: MemoryStore) -> None:
        super().__init__()
        self._contents = store._contents
        self.before: Callable[[Commit], None] = lambda _: None
        self.after: Callable[[Commit], None] = lambda _: None

    def commit(self, commit: Commit) -> None:
        self.before(commit)
        super().commit(commit)
        self.after(commit)

    def snapshot(self) -> MemoryStore:
        """What would be left if the process died now."""
        store, own = MemoryStore(), self._contents
        with own.lock:
            contents = store._contents = copy.copy(own)
            contents.lock, contents.owner = threading.Lock(), None
            contents.ids, contents.heads = own.ids.copy(), own.heads.copy()
            contents.rows, contents.inbox = own.rows.copy(), own.inbox.copy()
            contents.chunks = {stream: chunks.copy() for stream, chunks in own.chunks.items()}
        return store
