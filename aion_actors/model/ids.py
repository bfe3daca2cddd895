"""How ids, keys and seeds are derived. All but `IdSource` is part of the stored format."""

from __future__ import annotations

import functools
import os
import uuid
import zlib
from hashlib import blake2b

from aion_actors.model.limits import MAX_NAME_BYTES

FIRST_SHARD = 0
"""Its owner does what has to be done in one place: schedules, retention and configured trees."""

CLOCK_SKEW_MICROSECONDS = 60_000_000
"""Ids and the times of a run's events keep their order when the clock goes back by up to this."""

# What is left of an id once "/", 16 hex digits, "." and an ordinal have their room.
_PARENT_BYTES = MAX_NAME_BYTES - 40


class IdSource:
    """Identities for new runs. They rise with time, which keeps inserts at the end of a tree."""

    def __init__(self, secret: bytes | None = None) -> None:
        self._hash = blake2b(key=secret or os.urandom(32), digest_size=24)
        self._own_key = self._hash.digest()[:16]
        self._last = self._clock_read = 0

    def new_run(self, now_microseconds: int) -> tuple[bytes, str, bytes]:
        """A stream key, a run id in the form of a version 7 UUID, and a secret seed."""
        if now_microseconds < self._clock_read - CLOCK_SKEW_MICROSECONDS:
            # Listings go by the time in the key, so it follows the clock. A moment may now come
            # a second time, and must then give another identity.
            self._last = 0
            self._hash.update(b"set back")
        self._clock_read = now_microseconds
        moment = self._last = max(now_microseconds, self._last + 1)
        prefix = moment.to_bytes(8, "big")
        state = self._hash.copy()
        state.update(prefix)
        digest = state.digest()
        milliseconds, rest = divmod(moment, 1000)
        time, noise = f"{milliseconds:012x}", digest[:8].hex()
        run_id = f"{time[:8]}-{time[8:]}-7{rest:03x}-8{noise[1:4]}-{noise[4:]}"
        return prefix + digest[:8], run_id, digest[8:]

    def own_key(self) -> bytes:
        """Sixteen bytes that no other source has."""
        return self._own_key


def shard_of(workflow_id: str, shard_count: int) -> int:
    """A schedule's stream, whose id begins with a NUL, is in the first."""
    if shard_count == 1 or workflow_id.startswith("\0"):
        return FIRST_SHARD
    return zlib.crc32(workflow_id.encode()) % shard_count


def child_id(parent_id: str, seed: bytes, ordinal: int) -> str:
    """The id of a child that was given none. It fits the limit at any depth."""
    return f"{_family_name(parent_id, seed)}.{ordinal}"


@functools.lru_cache(maxsize=64)
def _family_name(parent_id: str, seed: bytes) -> str:
    parent = parent_id.encode()[:_PARENT_BYTES].decode(errors="ignore")
    return f"{parent}/{_derive(seed, b'child', 0)[:8].hex()}"


def idempotency_key(seed: bytes, ordinal: int) -> str:
    return str(uuid.UUID(bytes=_derive(seed, b"activity", ordinal), version=4))


def workflow_uuid(seed: bytes, count: int) -> uuid.UUID:
    return uuid.UUID(bytes=_derive(seed, b"uuid", count), version=4)


def random_seed(seed: bytes) -> int:
    return int.from_bytes(_derive(seed, b"random", 0), "big")


def _derive(seed: bytes, purpose: bytes, count: int) -> bytes:
    return blake2b(count.to_bytes(8, "big"), key=seed, person=purpose, digest_size=16).digest()
