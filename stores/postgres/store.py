"""The store contract on PostgreSQL. But for large values, every call is one statement."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, TypeVar

from aion_actors.model.errors import StoreDamaged, StoreError
from aion_actors.stores import checks
from aion_actors.stores.cluster import ClusterStore
from aion_actors.stores.contract import (
    ANY_SIZE,
    FORMAT_VERSION,
    Chunk,
    Commit,
    Head,
    Hints,
    Mail,
    Member,
)
from aion_actors.stores.pages import up_to_bytes
from aion_actors.stores.postgres import address, pieces, schema, wire
from aion_actors.stores.postgres.commits import Committer, bounded
from aion_actors.stores.postgres.connection import Connection, Lost, Rejected, Result
from aion_actors.stores.postgres.listener import Listener, listening
from aion_actors.stores.postgres.pool import Connector, Pool
from aion_actors.stores.postgres.routines import revised
from aion_actors.stores.postgres.wire import int8, number

_HEAD = b"SELECT stream, last_seq, summary FROM heads WHERE id = $1"
_HEADS = b"SELECT stream, last_seq, summary, id FROM heads WHERE id = ANY ($1)"
_CHUNKS = revised(b"SELECT * FROM read_chunks($1, $2, $3)")
_SCAN = b"SELECT key, value FROM entries WHERE key >= $1 AND key < $2 ORDER BY key LIMIT $3"
_SCAN_BACK = _SCAN.replace(b"LIMIT", b"DESC LIMIT")
_INBOXES = b"""
SELECT mail.* FROM unnest($1::bigint[]) AS wanted, LATERAL (
    SELECT shard, position, message FROM inbox WHERE shard = wanted ORDER BY position LIMIT $2
) AS mail ORDER BY position LIMIT $2
"""
_ACQUIRE = revised(b"SELECT acquire($1, $2, $3, $4)")
_RELEASE = b"UPDATE shards SET owner = NULL WHERE owner = $1 AND shard = $2"
_IS_OWNED = revised(b"SELECT is_owned($1)")
_RENEW = revised(b"SELECT * FROM renew($1, $2, $3, $4, $5)")
# There is a row for each shard, and a label can be long, so only a member's first row has it.
_MEMBERS = revised(b"""
SELECT member, CASE WHEN member = lag(member) OVER () THEN '' ELSE member_label END,
    age, silence, owned, owned_epoch
FROM live_members()
""")
_FORMAT = b"SELECT version::bigint FROM aion_format"
_LEAVE = revised(b"SELECT leave($1, $2)")

_BRIEF_SECONDS = 2.0
_SHORT_LEASES_PER_LEASE = 10
_LEAST_SHORT_LEASE_SECONDS = 1.0

Row = TypeVar("Row", bound=Sequence[bytes])


class PostgresStore(ClusterStore):
    """A schema of a PostgreSQL database."""

    def __init__(self, url: str, *, create: bool = True) -> None:
        self._address = place = address.parse(url)
        connection = Connection(place)
        try:
            self._format, self.shard_count = schema.prepare(connection, place, create)
        except BaseException:
            connection.close()
            raise
        # Through a pooler, LISTEN would outlast its transaction.
        self.gives_hints = not connection.is_pooled
        self.lease_seconds = place.lease_seconds
        # A pooler's sessions say nothing of whether its clients are alive.
        if not connection.is_pooled:
            self.short_lease_seconds = max(
                self.lease_seconds / _SHORT_LEASES_PER_LEASE, _LEAST_SHORT_LEASE_SECONDS
            )
        self.short_lease_seconds = min(self.short_lease_seconds, self.lease_seconds)
        self._id = os.urandom(8).hex().encode()
        self._lease = (self._id, wire.float8(self.lease_seconds))
        # A renewal on a dead connection is given up in time to make another.
        self._renewal_seconds = max(self.lease_seconds / 3, _BRIEF_SECONDS)
        self._claims = itertools.count(1)
        connector = Connector(place)
        # Apart, so that no kind of work waits for a connection behind a slower kind.
        self._reads, self._writes, self._leases = (Pool(connector, size) for size in (4, 3, 2))
        self._reads.keep(connection)
        self._committer = Committer(self._writes, place, self._id)
        self._listeners: list[Listener] = []
        self._lock = threading.Lock()
        self._pid = os.getpid()
        self._closed = self._has_joined = False

    def __repr__(self) -> str:
        return f"PostgresStore({self._address.shown!r})"

    def acquire(self, shard: int) -> int | None:
        self._check_shard(shard)
        self._convert()
        self._has_joined = True
        values = (*self._lease, int8(shard), int8(next(self._claims)))
        epoch = self._writes.call(_ACQUIRE, values).get_value(0, 0)
        return None if epoch is None else number(epoch)

    def release(self, shard: int) -> None:
        self._check_shard(shard)
        self._writes.call(_RELEASE, (self._id, int8(shard)))

    def is_owned(self, shard: int) -> bool:
        self._check_shard(shard)
        return any(self._reads.call(_IS_OWNED, (int8(shard),)).get_value(0, 0))

    def renew(self, label: str) -> dict[int, int]:
        self._check_open()
        self._convert()
        self._has_joined = True
        text = label.replace("\0", " ").encode(errors="replace")
        values = (
            *self._lease,
            wire.float8(self.short_lease_seconds),
            text,
            listening(self._address),
        )
        found = self._leases.call(_RENEW, values, self._renewal_seconds)
        return {number(shard): number(epoch) for shard, epoch in _rows(found)}

    def members(self) -> list[Member]:
        self._check_open()
        members: dict[bytes, Member] = {}
        found = self._leases.call(_MEMBERS, (), self._renewal_seconds)
        for key, label, age, silence, shard, epoch in _rows(found):
            if key not in members:
                times = wire.seconds(age), wire.seconds(silence)
                members[key] = Member(key.decode(), label.decode(), {}, key == self._id, *times)
            if shard:
                members[key].epochs[number(shard)] = number(epoch)
        return list(members.values())

    def commit(self, commit: Commit) -> None:
        self._check_settled()
        checks.check_commit(commit, self.shard_count)
        # A client that converted the store would stop the older nodes, and replace none of them.
        self._convert(if_no_node_runs=True)
        self._committer.commit(commit)

    def head(self, workflow_id: str) -> Head | None:
        found = self._read(_HEAD, checks.id_key(workflow_id) or b"")
        if not found.ntuples:
            return None
        field = found.get_value
        return Head(field(0, 0), number(field(0, 1)), field(0, 2))

    def heads(self, workflow_ids: Sequence[str]) -> list[Head | None]:
        keys = [checks.id_key(each) or b"" for each in workflow_ids]
        found = _rows(self._read(_HEADS, wire.bytea_array(keys)))
        heads = {key: Head(stream, number(seq), summary) for stream, seq, summary, key in found}
        return [heads.get(key) for key in keys]

    def chunks(self, stream: bytes, from_seq: int, max_bytes: int) -> list[Chunk]:
        def read() -> list[list[bytes]]:
            found = _rows(self._read(_CHUNKS, stream, _count(from_seq), _count(max_bytes)))
            # The server has counted a reference as the few bytes that it is.
            return up_to_bytes(found, max_bytes, pieces.size_of)

        return [Chunk(number(seq), events) for seq, events in self._whole(read)]

    def scan(
        self, start: bytes, stop: bytes, limit: int, *, reverse: bool = False
    ) -> list[tuple[bytes, bytes]]:
        def read() -> list[tuple[bytes, bytes]]:
            found = self._read(_SCAN_BACK if reverse else _SCAN, start, stop, _count(limit))
            field = found.get_value
            return [(field(row, 0), field(row, 1)) for row in range(found.ntuples)]

        return self._whole(read)

    def inbox(self, shard: int, limit: int, max_bytes: int = ANY_SIZE) -> list[tuple[int, bytes]]:
        return [
            (position, message) for _, position, message in self.inboxes([shard], limit, max_bytes)
        ]

    def inboxes(self, shards: Collection[int], limit: int, max_bytes: int = ANY_SIZE) -> list[Mail]:
        if not shards:
            return []
        for each in (min(shards), max(shards)):
            self._check_shard(each)
        values = wire.int8_array(set(shards)), _count(limit)
        found = self._whole(
            lambda: up_to_bytes(_rows(self._read(_INBOXES, *values)), max_bytes, pieces.size_of)
        )
        return [Mail(number(shard), number(place), message) for shard, place, message in found]

    def listen(self, hint: Callable[[], None]) -> Hints:
        # Before the lock too, which a forked child may have inherited held.
        self._check_open()
        with self._lock:
            self._check_open()
            if self.gives_hints:
                self._listeners.append(Listener(self._address, self._id, hint))
        return Hints.LOSSY if self.gives_hints else Hints.NONE

    def backup(self, target: Path) -> None:
        self._check_open()
        raise StoreError(
            f"{self._address.shown} cannot be backed up to a folder; use pg_dump with --schema, "
            "or `aion export`"
        )

    def is_unconverted(self) -> bool:
        if self._format < FORMAT_VERSION:
            self._format = number(self._read(_FORMAT).get_value(0, 0))
        return self._format < FORMAT_VERSION

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            if self._closed:
                return
            self._closed = True
        try:
            for listener in self._listeners:
                listener.close()
            self._leave()
        finally:
            for pool in (self._reads, self._writes, self._leases):
                pool.close()

    def _convert(self, *, if_no_node_runs: bool = False) -> None:
        """Left until the first write, so that a reader does not lock out an older release."""
        if self._format < FORMAT_VERSION:
            schema.convert(self._address, refuse=if_no_node_runs and bool(self.members()))
            self._format = FORMAT_VERSION

    def _leave(self) -> None:
        # A renewal that ended after this would begin a new lease.
        deadline = time.monotonic() + _BRIEF_SECONDS
        self._leases.await_calls(deadline)
        self._writes.await_calls(deadline)
        writers = self._committer.finished_writers()
        if self._has_joined or writers:
            # If the server is away, the lease runs out and the rows are swept.
            with contextlib.suppress(Lost, Rejected, StoreError):
                self._writes.once(_LEAVE, (self._id, wire.bytea_array(writers)), _BRIEF_SECONDS)

    def _read(self, statement: bytes, *values: bytes) -> Result:
        self._check_settled()
        return self._reads.call(statement, values)

    def _whole(self, read: Callable[[], list[Row]]) -> list[Row]:
        """The rows of `read`, with the value in the place of a reference in their last column."""
        gone: set[bytes] = set()
        while True:
            found: list[Any] = read()
            for place, row in enumerate(found):
                if pieces.is_reference(row[-1]):
                    if row[-1] in gone:
                        raise StoreDamaged(
                            f"a large value at {self._address.shown} lacks rows of the table pieces"
                        )
                    if (value := pieces.fetch(self._reads, row[-1])) is None:
                        # Unless it is damaged, its row has gone too since it was read.
                        gone.add(row[-1])
                        break
                    found[place] = type(row)((*row[:-1], value))
            else:
                return found

    def _check_settled(self) -> None:
        self._check_open()
        if self._committer.doubts:
            self._committer.end_doubts()

    def _check_shard(self, shard: int) -> None:
        self._check_open()
        checks.check_shard(shard, self.shard_count)

    def _check_open(self) -> None:
        if self._closed:
            raise StoreError(f"the store at {self._address.shown} is closed")
        if os.getpid() != self._pid:
            raise StoreError(
                f"the store at {self._address.shown} was opened before this process was forked; "
                "open it again in the child"
            )


def _count(value: int) -> bytes:
    return int8(max(bounded(value), 0))


def _rows(result: Result) -> list[list[bytes]]:
    field, columns = result.get_value, range(result.nfields)
    return [[field(row, column) for column in columns] for row in range(result.ntuples)]
