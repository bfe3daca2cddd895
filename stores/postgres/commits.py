"""Making a commit exactly once, over connections that can be lost at any moment."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Sequence
from typing import Any

from psycopg import sql

from aion_actors.model.errors import CommitInDoubt, StoreConflict, StoreError
from aion_actors.stores import checks
from aion_actors.stores.contract import KEY_STATE_ROW, Append, Commit
from aion_actors.stores.postgres.address import Address
from aion_actors.stores.postgres.connection import READ_ONLY, Lost, Rejected
from aion_actors.stores.postgres.pieces import Parcel
from aion_actors.stores.postgres.pool import MAX_TRIES, RACES, Pool
from aion_actors.stores.postgres.routines import revised
from aion_actors.stores.postgres.wire import bytea_array, int8, int8_array

_WRITE = revised(b"write(%s)" % b", ".join(b"$%d" % place for place in range(1, 27)))
_SETTLE = revised(b"SELECT settle($1, $2)")
_ROW = b"SELECT value FROM entries WHERE key = $1"

_REFUSED = "AI001"
# Errors that cannot come from the notification that follows a commit, and so mean it was not made.
_BEFORE_COMMIT = (READ_ONLY, "22", "23", "3F", "40", "42", "P0")
# The server hangs up on a message of 1 GiB, which would look like a lost connection. Large values
# go ahead, so it takes millions of keys to come near this.
_MAX_BYTES = 1023 * 1024 * 1024
_SETTLING_SECONDS = 2.0
_PAUSE_SECONDS = 0.05
# The server forgets a writer after a day.
_MEMORY_SECONDS = 12 * 3600


class _Writer:
    """Makes one commit at a time, so that the number of its last says which were made."""

    def __init__(self) -> None:
        self.id = os.urandom(16)
        self.number = 0

    def values(self) -> list[bytes]:
        return [self.id, int8(self.number)]


class Committer:
    def __init__(self, pool: Pool, address: Address, sender: bytes) -> None:
        self._pool, self._shown = pool, address.shown
        # With its schema, since through a pooler the procedure sets the search path itself.
        self._write = b"CALL %s.%s" % (sql.Identifier(address.schema).as_bytes(), _WRITE)
        self._notice = [address.channel.encode(), sender]
        self._idle: list[_Writer] = []
        self.doubts: list[_Writer] = []
        """Those whose last commit could still be made."""

    def commit(self, commit: Commit) -> None:
        parcel = Parcel(commit)
        try:
            self._commit(parcel.rest, parcel)
        except StoreError as error:
            if parcel and not isinstance(error, CommitInDoubt):
                parcel.abandon(self._pool)
            raise

    def _commit(self, commit: Commit, parcel: Parcel) -> None:
        appends = [each for each in commit.appends if not each.expected_seq]
        new_ids = [each.workflow_id.encode() for each in appends]
        appends += [each for each in commit.appends if each.expected_seq]
        values = self._notice + _encode(commit, new_ids, appends) + parcel.claim()
        if (size := sum(map(len, values))) > _MAX_BYTES:
            raise StoreError(
                f"a commit's ids and keys take {size:,} bytes, which is over PostgreSQL's limit of "
                f"{_MAX_BYTES:,}; change fewer runs at a time"
            )
        if parcel:
            # Pieces go ahead of the commit's own check, and must not be plain by mistake.
            found = self._pool.call(_ROW, [KEY_STATE_ROW])
            checks.check_key_state(commit, found.get_value(0, 0) if found.ntuples else None)
            parcel.send(self._pool)
        try:
            writer = self._idle.pop()
        except IndexError:
            writer = _Writer()
        try:
            refusal = self._send(writer, values)
        except BaseException as error:
            # An interruption, too, leaves the server at work.
            is_settled = isinstance(error, StoreError) and not isinstance(error, CommitInDoubt)
            (self._idle if is_settled else self.doubts).append(writer)
            raise
        self._idle.append(writer)
        if refusal:
            _explain(refusal, commit, appends)

    def end_doubts(self) -> None:
        """See that no commit in doubt is made from now on, so that what is read next is final."""
        for writer in list(self.doubts):
            self._pool.call(_SETTLE, writer.values(), _SETTLING_SECONDS)
            with contextlib.suppress(ValueError):
                self.doubts.remove(writer)

    def finished_writers(self) -> list[bytes]:
        """The rows that can go. Those that bar a commit which may be on its way have to stay."""
        return [writer.id for writer in self._idle]

    def _send(self, writer: _Writer, values: list[bytes]) -> str | None:
        """Return the server's reason if it refuses the commit."""
        losses = races = 0
        while True:
            writer.number += 1
            sent = time.time()
            try:
                self._pool.once(self._write, writer.values() + values)
            except Lost as error:
                if self._was_made(writer, sent, error):
                    return None
                # Its row now bars the lost attempt, and so must outlast this handle.
                writer.id = os.urandom(16)
                if (losses := losses + 1) > 2:
                    raise self._pool.failure(error) from None
            except Rejected as error:
                if error.state == _REFUSED:
                    return error.detail
                if not error.state.startswith(_BEFORE_COMMIT) and self._was_made(
                    writer, sent, error
                ):
                    return None
                if error.state not in RACES or (races := races + 1) == MAX_TRIES:
                    raise self._pool.failure(error) from None
            else:
                return None

    def _was_made(self, writer: _Writer, sent: float, cause: Exception) -> bool:
        deadline = time.monotonic() + _SETTLING_SECONDS
        while (left := deadline - time.monotonic()) > 0 and time.time() - sent < _MEMORY_SECONDS:
            try:
                return any(self._pool.once(_SETTLE, writer.values(), left).get_value(0, 0))
            except (Lost, Rejected, StoreError):
                time.sleep(_PAUSE_SECONDS)
        raise CommitInDoubt(
            f"the store at {self._shown} was lost in a commit, which may have been made: {cause}"
        ) from None


def bounded(number: int) -> int:
    """The nearest that the server can take. No stored number is negative or as high."""
    return max(-1, min(number, checks.MAX_NUMBER))


def _columns(rows: Sequence[Sequence[Any]], width: int) -> list[Sequence[Any]]:
    return list(zip(*rows, strict=True)) if rows else [()] * width


def _encode(commit: Commit, new_ids: list[bytes], appends: list[Append]) -> list[bytes]:
    seen = set()
    for shard, position in commit.consumed:
        if position in seen:
            raise checks.message_gone(shard, position)
        seen.add(position)
    owned, epochs = _columns(sorted(commit.epochs.items()), 2)
    _, streams, expected_seqs, last_seqs, events, summaries = _columns(appends, 6)
    trim_streams, trim_seqs = _columns(commit.trims, 2)
    put = {key: value for key, value in commit.rows.items() if value is not None}
    consumed_shards, positions = _columns(commit.consumed, 2)
    post_shards, posts = _columns(commit.posts, 2)
    return [
        int8_array(owned),
        _any_numbers(epochs),
        bytea_array([key for key in map(checks.id_key, commit.removals) if key]),
        bytea_array(new_ids),
        bytea_array(streams),
        int8_array(expected_seqs),
        int8_array(last_seqs),
        bytea_array(events),
        bytea_array(summaries),
        bytea_array(trim_streams),
        _any_numbers(trim_seqs),
        bytea_array([key for key, value in commit.rows.items() if value is None]),
        bytea_array(list(put)),
        bytea_array(list(put.values())),
        int8_array(consumed_shards),
        _any_numbers(positions),
        int8_array(post_shards),
        bytea_array(posts),
        bytea_array([] if commit.key_state is None else [KEY_STATE_ROW, commit.key_state]),
    ]


def _any_numbers(numbers: Sequence[int]) -> bytes:
    if numbers and not 0 <= min(numbers) <= max(numbers) <= checks.MAX_NUMBER:
        numbers = list(map(bounded, numbers))
    return int8_array(numbers)


def _explain(refusal: str, commit: Commit, appends: list[Append]) -> None:
    """Raise what any other store would."""
    kind, place, *rest = refusal.split()
    index, found = int(place) - 1, int(rest[0]) if rest else None
    if kind == "epoch":
        shard = sorted(commit.epochs)[index]
        checks.check_epoch(shard, commit.epochs[shard], found or 0)
    elif kind == "keys":
        raise checks.KeyStateChanged
    elif kind == "id":
        raise checks.id_taken(appends[index].workflow_id)
    elif kind == "message":
        raise checks.message_gone(*commit.consumed[index])
    else:
        checks.check_sequence(appends[index], found)
    raise StoreConflict("another writer changed a stream while the commit was being made")
