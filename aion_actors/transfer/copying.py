"""Copying a store of one shard to a store of many, and comparing the two.

Heads, chunks and values are copied as bytes. Only what names a shard changes.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from aion_actors.history import rows
from aion_actors.history.chunks import unpack
from aion_actors.model.errors import StoreDamaged, StoreError
from aion_actors.model.ids import FIRST_SHARD, shard_of
from aion_actors.protocol.encoding import read_message, wake_message, write_message
from aion_actors.protocol.requests import Imported
from aion_actors.stores.contract import MAX_ROW_KEY_BYTES, Append, Chunk, Commit, Head, Mail, Store
from aion_actors.transfer import queued
from aion_actors.transfer.exporting import every_id
from aion_actors.transfer.unfinished import UNFINISHED

T = TypeVar("T")
Row = tuple[bytes, bytes]

_BATCH_ITEMS = 500
_BATCH_BYTES = 4 * 1024 * 1024
# A row can hold a value of any size, and a scan is limited only by their number.
_PAGE_ROWS = 100
_PAGE_BYTES = 256 * 1024
_PAST_EVERY_KEY = b"\xff" * (MAX_ROW_KEY_BYTES + 1)
_SHARD_PREFIX_BYTES = len(rows.shard_prefix(rows.TIMERS, FIRST_SHARD))
# These are for processes that have the source open, and they do not come along.
_LEFT_BEHIND = (
    *(rows.ANSWERS, rows.AWAITED, rows.FEED, rows.FEED_ENDS, rows.FOLLOWED),
    *(rows.BLOCKED, rows.IMPORTED_SINCE, rows.PROBE, UNFINISHED),
)
LEFT_BY_A_TRIAL = (rows.LIMITS, rows.QUEUES[:1])
"""What a node writes as it opens. These rows alone do not make a store one that is in use."""
_TABLES = {
    rows.TIMERS: "timer",
    rows.WORK: "pending work",
    rows.JOINERS: "joiner",
    rows.SCHEDULES: "schedule",
    rows.ROUTES: "route",
    rows.QUEUES[:1]: "queue",
    rows.OWNED: "run's own",
    rows.ATTRIBUTE_INDEX: "attribute index",
}


class Difference(StoreError):
    """The target is not a copy of the source."""


def every_row(store: Store) -> Iterator[Row]:
    start = b"\0"
    while page := store.scan(start, _PAST_EVERY_KEY, _PAGE_ROWS):
        yield from page
        start = page[-1][0] + b"\0"


def kept_rows(store: Store) -> Iterator[Row]:
    return (row for row in every_row(store) if not row[0].startswith(_LEFT_BEHIND))


class Copy:
    """`mail` is the source's inbox. `advance` is told of each kept row or stream that is done."""

    def __init__(
        self, source: Store, target: Store, mail: list[Mail], advance: Callable[[int], None]
    ) -> None:
        self._source, self._target, self._mail, self._advance = source, target, mail, advance

    def clearing(self) -> Iterator[Commit]:
        """What empties the target. Streams go first, since they are found by their rows."""
        target = self._target
        for ids in _batches(every_id(target)):
            yield Commit(removals=ids)
        for keys in _batches(key for key, _ in every_row(target) if key != UNFINISHED):
            yield Commit(rows=dict.fromkeys(keys))
        while mail := target.inboxes(range(target.shard_count), _BATCH_ITEMS):
            yield Commit(consumed=[(each.shard, each.position) for each in mail])

    def tidying(self) -> Iterator[Commit]:
        """For a target that was found empty. What a client has added since stays for `compare`."""
        leftovers = (*LEFT_BY_A_TRIAL, *_LEFT_BEHIND)
        found = (key for key, _ in every_row(self._target) if key.startswith(leftovers))
        for keys in _batches(key for key in found if key != UNFINISHED):
            yield Commit(rows=dict.fromkeys(keys))
        mail = queued.all_mail(self._target)
        for asked in _batches(m for m in mail if not queued.is_change(read_message(m.message))):
            yield Commit(consumed=[(each.shard, each.position) for each in asked])

    def writing(self) -> Iterator[Commit]:
        """What fills it. Each commit must be made before the next is asked for."""
        placed = ((self._placed(*row), row[1]) for row in kept_rows(self._source))
        for found in _batches(placed, lambda row: len(row[1])):
            yield Commit(rows=dict(found))
            self._advance(len(found))
        yield from self._streams()
        yield Commit(rows=dict(self._import_rows()))
        for posts in _batches(self._posts(), lambda post: len(post[1])):
            yield Commit(posts=posts)

    def compare(self) -> None:
        """Read all of the target, and raise `Difference` at the first."""
        self._compare_rows()
        for ids in _batches(every_id(self._source)):
            for workflow_id, copied in zip(ids, self._target.heads(ids), strict=True):
                self._compare_stream(workflow_id, copied)
                self._advance(1)
        copies = ((each.shard, each.message) for each in queued.all_mail(self._target))
        for number, (post, copy) in enumerate(itertools.zip_longest(self._posts(), copies), 1):
            if post != copy:
                request = read_message((post or copy)[1]).request
                name = f"queued request {number}, a {type(request).__name__},"
                raise _difference(name, post, copy)

    def _placed(self, key: bytes, value: bytes) -> bytes:
        """A row's key in the target."""
        if key.startswith(rows.TIMERS):
            workflow_id = unpack(value)[0]
        elif key.startswith(rows.WORK):
            workflow_id = value.decode()
        else:
            return key
        return _in_shard(key, shard_of(workflow_id, self._target.shard_count))

    def _streams(self) -> Iterator[Commit]:
        """A commit takes one chunk a stream, so many streams are copied side by side."""
        # By the target's rows, so that it never has a stream which `clearing` would not find.
        # An id that the source lacks is left for `compare` to name.
        heads = ((each, self._source.head(each)) for each in self._ids_without_streams())
        fresh = ((workflow_id, head, 0) for workflow_id, head in heads if head is not None)
        unfinished: deque[tuple[str, Head, int]] = deque()
        while True:
            unfinished.extend(itertools.islice(fresh, _BATCH_ITEMS - len(unfinished)))
            if not unfinished:
                return
            commit, size, before = Commit(), 0, len(unfinished)
            while len(commit.appends) < before and size < _BATCH_BYTES:
                workflow_id, head, seq = unfinished.popleft()
                chunks = self._source.chunks(head.stream, seq + 1, 1)
                if not chunks:
                    raise StoreDamaged(f"{_name(workflow_id)} lacks its events after number {seq}")
                commit.appends.append(
                    Append(workflow_id, head.stream, seq, *chunks[0], head.summary)
                )
                size += len(chunks[0].events)
                if chunks[0].last_seq < head.last_seq:
                    unfinished.append((workflow_id, head, chunks[0].last_seq))
            yield commit
            self._advance(before - len(unfinished))

    def _ids_without_streams(self) -> Iterator[str]:
        for ids in _batches(every_id(self._target)):
            for workflow_id, head in zip(ids, self._target.heads(ids), strict=True):
                if head is not None and self._source.head(workflow_id) is not None:
                    raise Difference(f"{_name(workflow_id)} was started in the target too")
            yield from ids

    def _posts(self) -> Iterator[tuple[int, bytes]]:
        """An owner looks for work as it starts, so it needs no word of reserved or imported runs.

        The place of an import among the requests is kept, as timers are ordered by it.
        """
        count = self._target.shard_count
        for mail in self._mail:
            message = read_message(mail.message)
            if queued.is_change(message):
                yield message.request.shard(count), write_message(message._replace(answer_key=None))
            elif isinstance(message.request, Imported):
                yield from ((shard, wake_message(shard, [])) for shard in range(count))

    def _import_rows(self) -> list[Row]:
        return [
            (rows.shard_prefix(rows.IMPORTED_SINCE, shard), since)
            for _, since in rows.each_with_prefix(self._source, rows.IMPORTED_SINCE)
            for shard in range(self._target.shard_count)
        ]

    def _compare_rows(self) -> None:
        """The target is read in order and the source by key, which is the one that is local."""
        count = 0
        for key, copied in kept_rows(self._target):
            is_sharded = key.startswith((rows.TIMERS, rows.WORK))
            value = rows.read_row(self._source, _in_shard(key, FIRST_SHARD) if is_sharded else key)
            if value != copied or self._placed(key, copied) != key:
                raise _difference(_row_name(key), value, copied)
            count += 1
            self._advance(1)
        if count != sum(1 for _ in kept_rows(self._source)):
            for key, value in kept_rows(self._source):
                self._advance(0)
                if rows.read_row(self._target, self._placed(key, value)) is None:
                    raise _difference(_row_name(key), value, None)
        if list(rows.each_with_prefix(self._target, rows.IMPORTED_SINCE)) != self._import_rows():
            raise Difference("the time of a queued import differs")

    def _compare_stream(self, workflow_id: str, copied: Head | None) -> None:
        head = self._source.head(workflow_id)
        if head is None:
            raise StoreDamaged(f"{_name(workflow_id)} is in the source's index, and has no history")
        if copied != head:
            raise _difference(f"the head of {_name(workflow_id)}", head, copied)
        both = _chunks(self._source, head), _chunks(self._target, head)
        for chunk, copy in itertools.zip_longest(*both):
            if chunk != copy:
                name = f"the history of {_name(workflow_id)} at event {(chunk or copy).last_seq}"
                raise _difference(name, chunk, copy)


def _batches(items: Iterable[T], size_of: Callable[[T], int] = lambda _: 0) -> Iterator[list[T]]:
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if len(batch) == _BATCH_ITEMS or size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _chunks(store: Store, head: Head) -> Iterator[Chunk]:
    seq = 0
    while seq < head.last_seq and (page := store.chunks(head.stream, seq + 1, _PAGE_BYTES)):
        yield from page
        seq = page[-1].last_seq


def _in_shard(key: bytes, shard: int) -> bytes:
    return rows.shard_prefix(key[:1], shard) + key[_SHARD_PREFIX_BYTES:]


def _difference(what: str, original: object, copy: object) -> Difference:
    if original is None:
        return Difference(f"{what} is only in the target")
    return Difference(f"{what} {'is missing' if copy is None else 'differs'}")


def _name(workflow_id: str) -> str:
    if workflow_id.startswith("\0"):
        return f"schedule {workflow_id[1:]!r}"
    return f"workflow {workflow_id!r}"


def _row_name(key: bytes) -> str:
    if key.startswith((rows.SCHEDULES, rows.ROUTES)):
        return f"{_TABLES[key[:1]]} {key[1:].decode(errors='replace')!r}"
    return f"the {_TABLES.get(key[:1], 'index')} row {key.hex()}"
