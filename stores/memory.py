"""A store that lasts as long as its process, for tests and experiments."""

from __future__ import annotations

import threading
from bisect import bisect_left
from collections import OrderedDict
from itertools import islice
from operator import attrgetter
from pathlib import Path

from sortedcontainers import SortedDict  # type: ignore[import-untyped, unused-ignore]

from aion_actors.model.errors import StoreError
from aion_actors.stores import checks
from aion_actors.stores.contract import ANY_SIZE, KEY_STATE_ROW, Chunk, Commit, Head, Store
from aion_actors.stores.pages import up_to_bytes

_last_seq = attrgetter("last_seq")


class _Contents:
    """What the handles on one store share. Everything here is used under `lock`."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.owner: MemoryStore | None = None
        self.epoch = 0
        self.ids: dict[str, bytes] = {}
        self.heads: dict[bytes, Head] = {}
        self.chunks: dict[bytes, list[Chunk]] = {}
        self.rows = SortedDict()
        # A plain dict would walk over every consumed slot to find its oldest entry.
        self.inbox: OrderedDict[int, bytes] = OrderedDict()
        self.last_position = 0

    def check(self, commit: Commit) -> None:
        """Raise every conflict before anything changes, so that `apply` needs no undoing."""
        if commit.key_state is not None:
            checks.check_key_state(commit, self.rows.get(KEY_STATE_ROW))
        for shard, epoch in commit.epochs.items():
            checks.check_epoch(shard, epoch, self.epoch)
        removed = {self.ids.get(workflow_id) for workflow_id in commit.removals}
        created: set[str] = set()
        for append in commit.appends:
            if append.expected_seq == 0:
                holder = self.ids.get(append.workflow_id)
                if append.workflow_id in created or (holder and holder not in removed):
                    raise checks.id_taken(append.workflow_id)
                created.add(append.workflow_id)
            head = None if append.stream in removed else self.heads.get(append.stream)
            checks.check_sequence(append, head.last_seq if head else None)
        consumed: set[int] = set()
        for shard, position in commit.consumed:
            if position in consumed or position not in self.inbox:
                raise checks.message_gone(shard, position)
            consumed.add(position)

    def apply(self, commit: Commit) -> None:
        for workflow_id in commit.removals:
            if stream := self.ids.pop(workflow_id, None):
                del self.heads[stream], self.chunks[stream]
        for workflow_id, stream, expected_seq, last_seq, events, summary in commit.appends:
            if expected_seq == 0:
                self.ids[workflow_id] = stream
                self.chunks[stream] = []
            self.heads[stream] = Head(stream, last_seq, summary)
            if last_seq > expected_seq:
                self.chunks[stream].append(Chunk(last_seq, events))
        for stream, seq in commit.trims:
            chunks = self.chunks.get(stream, [])
            del chunks[: bisect_left(chunks, seq, key=_last_seq)]
        for key, value in commit.rows.items():
            if value is None:
                self.rows.pop(key, None)
            else:
                self.rows[key] = value
        for _, position in commit.consumed:
            del self.inbox[position]
        for _, message in commit.posts:
            self.last_position += 1
            self.inbox[self.last_position] = message


class MemoryStore(Store):
    """One shard, in memory."""

    shard_count = 1
    is_in_memory = True

    def __init__(self) -> None:
        self._contents = _Contents()
        self._closed = False

    def reopen(self) -> MemoryStore:
        """A new handle on the same data, whether or not this one is closed."""
        handle = MemoryStore()
        handle._contents = self._contents
        return handle

    def acquire(self, shard: int) -> int | None:
        with self._contents.lock:
            contents = self._open_contents()
            checks.check_shard(shard, self.shard_count)
            if contents.owner is not None:
                return None
            contents.owner = self
            contents.epoch += 1
            return contents.epoch

    def release(self, shard: int) -> None:
        with self._contents.lock:
            contents = self._open_contents()
            checks.check_shard(shard, self.shard_count)
            if contents.owner is self:
                contents.owner = None

    def renew(self, label: str) -> dict[int, int]:
        with self._contents.lock:
            contents = self._open_contents()
            return {0: contents.epoch} if contents.owner is self else {}

    def is_owned(self, shard: int) -> bool:
        with self._contents.lock:
            checks.check_shard(shard, self.shard_count)
            return self._open_contents().owner is not None

    def commit(self, commit: Commit) -> None:
        with self._contents.lock:
            contents = self._open_contents()
            checks.check_commit(commit, self.shard_count)
            contents.check(commit)
            contents.apply(commit)

    def head(self, workflow_id: str) -> Head | None:
        with self._contents.lock:
            contents = self._open_contents()
            stream = contents.ids.get(workflow_id)
            return None if stream is None else contents.heads[stream]

    def chunks(self, stream: bytes, from_seq: int, max_bytes: int) -> list[Chunk]:
        with self._contents.lock:
            chunks = self._open_contents().chunks.get(stream, [])
            first = bisect_left(chunks, from_seq, key=_last_seq)
            for index in range(first, len(chunks)):
                max_bytes -= len(chunks[index].events)
                if max_bytes <= 0:
                    return chunks[first : index + 1]
            return chunks[first:]

    def scan(
        self, start: bytes, stop: bytes, limit: int, *, reverse: bool = False
    ) -> list[tuple[bytes, bytes]]:
        with self._contents.lock:
            rows = self._open_contents().rows
            keys = rows.irange(start, stop, inclusive=(True, False), reverse=reverse)
            return [(key, rows[key]) for key in islice(keys, max(limit, 0))]

    def inbox(self, shard: int, limit: int, max_bytes: int = ANY_SIZE) -> list[tuple[int, bytes]]:
        with self._contents.lock:
            contents = self._open_contents()
            checks.check_shard(shard, self.shard_count)
            return up_to_bytes(list(islice(contents.inbox.items(), max(limit, 0))), max_bytes)

    def backup(self, target: Path) -> None:
        with self._contents.lock:
            self._open_contents()
        raise StoreError("an in-memory store cannot be backed up; keep the store in a folder")

    def close(self) -> None:
        with self._contents.lock:
            self._closed = True
            if self._contents.owner is self:
                self._contents.owner = None

    def _open_contents(self) -> _Contents:
        if self._closed:
            raise StoreError("the in-memory store is closed")
        return self._contents
