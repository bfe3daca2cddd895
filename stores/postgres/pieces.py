"""Values that are too large for a commit's one statement, singly or together.

They are sent ahead in pieces, and the commit holds a reference in the place of each. So no size of
value makes a statement long, and no lock is held while they travel.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

import attrs

from aion_actors.model.errors import StoreError
from aion_actors.stores.contract import Commit
from aion_actors.stores.postgres.connection import Lost, Rejected
from aion_actors.stores.postgres.pool import Pool
from aion_actors.stores.postgres.routines import revised
from aion_actors.stores.postgres.wire import bytea_array, int8, int8_array, number

MARK = b"\xc1pieces\xc1"
"""A reference is this, 16 random bytes and the value's size. The triggers know it too."""
_REFERENCE_BYTES = 32

_STAGE = revised(b"SELECT stage_pieces($1, $2, $3)")
_ABANDON = b"""
UPDATE pieces SET spare_from = now() WHERE reference = ANY ($1) AND spare_from IS NOT NULL
"""
_PIECE = b"SELECT data FROM pieces WHERE reference = $1 AND start = $2"

# The most that stays in its row, which bounds a page of rows too; and the most for all of a commit.
_VALUE_BYTES = 1024 * 1024
_COMMIT_BYTES = 16 * 1024 * 1024
PIECE_BYTES = 4 * 1024 * 1024
_ABANDONING_SECONDS = 2.0


class Parcel:
    """The values that go ahead of one commit."""

    def __init__(self, commit: Commit) -> None:
        self._values: dict[bytes, bytes] = {}
        self.rest = commit
        """The commit, with references in their places."""
        values = [each.events for each in commit.appends]
        values += filter(None, commit.rows.values())
        values += [message for _, message in commit.posts]
        if sum(map(len, values)) > _VALUE_BYTES or MARK in b"".join(values):
            self.rest = self._take_from(commit, _largest_kept(values))

    def __bool__(self) -> bool:
        return bool(self._values)

    def claim(self) -> list[bytes]:
        """What the commit must find: the references, and how many bytes they have in all."""
        return [bytea_array(list(self._values)), int8(sum(map(len, self._values.values())))]

    def send(self, pool: Pool) -> None:
        for message in self._messages():
            references, starts, data = zip(*message, strict=True)
            pool.call(_STAGE, [bytea_array(references), int8_array(starts), bytea_array(data)])

    def abandon(self, pool: Pool) -> None:
        """Let the pieces be swept now, rather than after a day, unless their commit was made."""
        with contextlib.suppress(Lost, Rejected, StoreError):
            pool.once(_ABANDON, [bytea_array(list(self._values))], _ABANDONING_SECONDS)

    def _take_from(self, commit: Commit, largest_kept: int) -> Commit:
        def stand_in(value: bytes) -> bytes:
            if len(value) <= largest_kept and not is_reference(value):
                return value
            reference = MARK + os.urandom(16) + int8(len(value))
            self._values[reference] = value
            return reference

        return attrs.evolve(
            commit,
            appends=[
                each._replace(
                    events=stand_in(each.events) if each.last_seq > each.expected_seq else b""
                )
                for each in commit.appends
            ],
            rows={key: value and stand_in(value) for key, value in commit.rows.items()},
            posts=[(shard, stand_in(message)) for shard, message in commit.posts],
        )

    def _messages(self) -> Iterator[list[tuple[bytes, int, bytes]]]:
        message: list[tuple[bytes, int, bytes]] = []
        size = 0
        for reference, value in self._values.items():
            for start in range(0, len(value), PIECE_BYTES):
                piece = value[start : start + PIECE_BYTES]
                if size + len(piece) > PIECE_BYTES:
                    yield message
                    message, size = [], 0
                message.append((reference, start, piece))
                size += len(piece)
        if message:
            yield message


def _largest_kept(values: list[bytes]) -> int:
    """The size up to which values stay in the commit, the smallest having the first right."""
    total = 0
    for size in sorted(map(len, values)):
        if (total := total + size) > _COMMIT_BYTES:
            return min(max(size - 1, _REFERENCE_BYTES), _VALUE_BYTES)
    return _VALUE_BYTES


def is_reference(stored: bytes) -> bool:
    return len(stored) == _REFERENCE_BYTES and stored.startswith(MARK)


def size_of(stored: bytes) -> int:
    """The size of the value that a row holds or refers to."""
    return number(stored[-8:]) if is_reference(stored) else len(stored)


def fetch(pool: Pool, reference: bytes) -> bytes | None:
    """The value, or None if a piece of it is gone."""
    found: list[bytes] = []
    start, size = 0, size_of(reference)
    while start < size:
        result = pool.call(_PIECE, (reference, int8(start)))
        if not (result.ntuples and (piece := result.get_value(0, 0))):
            return None
        found.append(piece)
        start += len(piece)
    return b"".join(found)
