"""Adding the histories of an export file to a store, which an engine may be running on."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections import Counter
from collections.abc import Iterator
from typing import IO

from aion_actors.history import rows
from aion_actors.history.chunks import new_packer, unpack
from aion_actors.history.event_json import event_to_json
from aion_actors.history.stream import Stream, read_stream
from aion_actors.model.errors import IdConflict, IdTaken, StoreError
from aion_actors.model.ids import FIRST_SHARD
from aion_actors.model.limits import DEFAULT_LIMITS, Limits
from aion_actors.protocol.between import Enqueue
from aion_actors.protocol.encoding import Message, wake_message, write_message
from aion_actors.protocol.queues import enqueue_of
from aion_actors.stores.contract import Append, Commit, Store
from aion_actors.stores.keyring import Keyring
from aion_actors.stores.memory import MemoryStore
from aion_actors.transfer import queued
from aion_actors.transfer.exporting import Progress
from aion_actors.transfer.history import History, stored_events
from aion_actors.transfer.lines import File
from aion_actors.transfer.reading import Reader

_SPOOLED = b"spooled"
_IDS_PER_COMMIT = 500
_BYTES_PER_COMMIT = 4 * 1024 * 1024


def import_histories(
    store: Store,
    source: File,
    on_progress: Progress | None = None,
    limits: Limits = DEFAULT_LIMITS,
) -> int:
    """Add what the store lacks of a file, and return how many workflow ids that was.

    Ended ids go first, a batch at a time. All that can run goes last and in one commit, since any
    run may signal, join or call any other the moment it is there.
    """
    reader = Reader(source, limits, store.shard_count, store.keyring)
    try:
        with tempfile.TemporaryFile() as spool:
            plan = _Plan(store, reader, spool)
            count = 0
            for commit in plan.commits():
                count += _commit(store, commit)
                if on_progress is not None:
                    on_progress(count)
            return count
    except OSError as error:
        raise StoreError(f"the import has failed: {error}") from error


def check_export(source: File) -> None:
    """Raise what an import into a new store would, and write nothing."""
    with contextlib.closing(MemoryStore()) as store, open(os.devnull, "wb") as spool:  # noqa: PTH123
        _Plan(store, Reader(source, DEFAULT_LIMITS, store.shard_count, Keyring.load()), spool)


class _Plan:
    """What is to be written, once the whole file has been checked. The file is read only once."""

    def __init__(self, store: Store, reader: Reader, spool: IO[bytes]) -> None:
        self._store = store
        self._lines = reader.lines
        self._spool = spool
        self._spooled_sizes: list[int] = []
        self._last = Commit()
        self._pack = new_packer()
        self._last_seqs: dict[str, int] = {}
        # By each shard whose owner has to hear of the import. The first runs retention.
        self._to_wake: dict[int, list[str]] = {FIRST_SHARD: []}
        self._oldest_request: dict[int, int] = {}
        self._has_open = self._was_imported = False
        self._there: set[str] = set()
        self._keys: set[bytes] = set()
        self._awaited: dict[str, tuple[str, int]] = {}
        self._tickets: list[Enqueue] = []
        for history in reader.histories():
            self._take(history)
        # A repeated import must not undo what an operator has done to the queues since.
        restored = () if self._was_imported else reader.queues.values()
        # Those that had places go first, or others would be given them as well.
        self._tickets.sort(key=lambda each: (not each.has_place, each.ticket))
        for request in (*restored, *self._tickets):
            self._last.posts.append((FIRST_SHARD, write_message(Message(0, None, request))))
        self._check_awaited()
        for name, version in reader.routes.items():
            key = rows.ROUTES + name.encode()
            if rows.read_row(store, key) is None:
                self._last.rows[key] = b"%d" % version
                self._to_wake = {each: [] for each in range(store.shard_count)} | self._to_wake
        self._take_requests(reader.requests)

    def commits(self) -> Iterator[Commit]:
        self._spool.seek(0)
        commit, size = Commit(), 0
        for length in self._spooled_sizes:
            packed, keyring = self._spool.read(length), self._store.keyring
            append, found = unpack(packed if keyring is None else keyring.open(packed, _SPOOLED))
            commit.appends.append(Append(*append))
            commit.rows.update(found)
            size += length
            if len(commit.appends) == _IDS_PER_COMMIT or size >= _BYTES_PER_COMMIT:
                yield commit
                commit, size = Commit(), 0
        commit.appends += self._last.appends
        commit.rows.update(self._last.rows)
        if self._spooled_sizes or commit.appends or commit.rows or self._last.posts:
            # First, and dated before any deadline, so that the owner knows the new timers when it
            # puts the requests in order with them.
            commit.posts = [
                (shard, wake_message(shard, ids)) for shard, ids in self._to_wake.items()
            ]
            commit.posts += self._last.posts
            for shard, oldest in self._oldest_request.items():
                commit.rows[rows.shard_prefix(rows.IMPORTED_SINCE, shard)] = b"%d" % oldest
            yield commit

    def _take(self, history: History) -> None:
        stream = history.stream
        if stream.workflow_id in self._last_seqs or stream.key in self._keys:
            problem = f"{_name(stream)} has the id or the stream of an earlier history"
            raise self._lines.refusal(problem, history.line)
        self._last_seqs[stream.workflow_id] = stream.last_seq
        self._keys.add(stream.key)
        is_there = self._is_there(history)
        # The requests are written with the open runs, or if there are none with the last ended one.
        if not stream.status.ended:
            self._was_imported = is_there or (self._has_open and self._was_imported)
            self._has_open = True
        elif not self._has_open:
            self._was_imported = is_there
        if is_there:
            self._there.add(stream.workflow_id)
            return
        if stream.status.ended:
            packed = self._pack((history.append(), list(history.rows.items())))
            if self._store.keyring is not None:
                packed = self._store.keyring.seal(packed, _SPOOLED)
            self._spooled_sizes.append(self._spool.write(packed))
            return
        self._last.appends.append(history.append())
        self._last.rows.update(history.rows)
        to_wake = self._to_wake.setdefault(stream.shard, [])
        if (entry := enqueue_of(stream)) is not None:
            self._tickets.append(entry)
        if stream.has_work:
            to_wake.append(stream.workflow_id)
        if not self._lines.whole_store:
            for _, other_id in history.awaited.values():
                self._awaited[other_id] = (stream.workflow_id, history.line)

    def _take_requests(self, messages: list[Message]) -> None:
        """Leave out one that waits here already, or whose target may since have had it."""
        # The inbox is read before the heads, so one that is being carried out shows in either.
        here = Counter(map(write_message, queued.waiting(self._store) if messages else ()))
        for message in messages:
            data = write_message(message)
            if here[data]:
                here[data] -= 1
            elif not self._may_have_come(message):
                shard, sent = (
                    message.request.shard(self._store.shard_count),
                    message.sent_microseconds,
                )
                self._last.posts.append((shard, data))
                self._to_wake.setdefault(shard, [])
                self._oldest_request[shard] = min(sent, self._oldest_request.get(shard, sent))

    def _may_have_come(self, message: Message) -> bool:
        if self._was_imported and queued.asker_of(message) in self._there:
            # It came with its sender, and may have left no trace in its target.
            return True
        target = queued.target_of(message) or ""
        head = self._store.head(target)
        if head is None:
            return False
        if target in self._last_seqs:
            return head.last_seq != self._last_seqs[target]
        # An entity that the request was to create: it has done so here, or the store had its own.
        return self._was_imported or not self._last_seqs

    def _is_there(self, history: History) -> bool:
        """One that has gone on since is there too: an import may be repeated after it has run."""
        stream, existing = history.stream, read_stream(self._store, history.workflow_id)
        if existing is None:
            if self._store.chunks(stream.key, 1, 1):
                raise IdConflict(f"the store has the stream of {_name(stream)} under another id")
            return False
        if existing.key != stream.key or not self._agrees(existing, history):
            raise IdConflict(f"{_name(stream)} exists and has another history")
        if existing.last_seq < stream.last_seq:
            raise IdConflict(
                f"{_name(stream)} exists with {existing.last_seq} events, and the file has "
                f"{stream.last_seq}; delete it first to import the later history"
            )
        return True

    def _agrees(self, existing: Stream, history: History) -> bool:
        """Whether the events that both have are the same."""
        given = history.events
        # An owner rewrites a start that another process has reserved.
        from_seq = 2 if existing.reserved or history.stream.reserved else given[0].seq
        for event in stored_events(self._store, existing, max(from_seq, given[0].seq)):
            if event.seq > given[-1].seq:
                break
            other = given[event.seq - given[0].seq]
            event.workflow_id, event.run_id = other.workflow_id, other.run_id
            if event != other and event_to_json(event) != event_to_json(other):
                return False
        return True

    def _check_awaited(self) -> None:
        for other_id, (waiter_id, line) in self._awaited.items():
            if other_id not in self._last_seqs and self._store.head(other_id) is None:
                raise self._lines.refusal(
                    f"workflow {waiter_id!r} would wait for ever for {other_id!r}, which "
                    "is in neither the file nor the store; export the two together",
                    line,
                )


def _commit(store: Store, commit: Commit) -> int:
    ids = [append.workflow_id for append in commit.appends]
    try:
        store.commit(commit)
    except IdTaken as taken:
        raise IdConflict(f"{taken}, since the import began") from None
    return sum(not each.startswith("\0") for each in ids)


def _name(stream: Stream) -> str:
    if stream.workflow_type:
        return f"workflow {stream.workflow_id!r}"
    return f"schedule {stream.workflow_id[1:]!r}"
