"""What the engine asks of a store.

A store keeps four things and understands none of their contents:

* **Streams.** A workflow id owns one. It is a series of chunks, each holding the events that one
  commit added, and a head: a summary that is replaced by every commit to the stream.
* **Rows.** One ordered map of bytes to bytes, for timers and indexes.
* **Inboxes.** One queue a shard, for writers that do not own the shard.
* **Epochs.** One counter a shard, raised by each new owner, which fences off the former one.

Every method is thread-safe, reads see whole commits only, and every error is a `StoreError`.
"""

from __future__ import annotations

import abc
from pathlib import Path
from typing import NamedTuple

import attrs

FORMAT_VERSION = 2
STREAM_KEY_BYTES = 16
MAX_ROW_KEY_BYTES = 500
ANY_SIZE = 2**63 - 1


class Head(NamedTuple):
    """The end of a stream as last committed."""

    stream: bytes
    last_seq: int
    summary: bytes


class Chunk(NamedTuple):
    """Consecutive events of one stream, the last of which is numbered `last_seq`."""

    last_seq: int
    events: bytes


class Append(NamedTuple):
    """One stream's share of a commit.

    An `expected_seq` of 0 creates the stream and takes the id. When `last_seq` equals
    `expected_seq` there is no chunk, and only the summary changes.
    """

    workflow_id: str
    stream: bytes
    expected_seq: int
    last_seq: int
    events: bytes
    summary: bytes


@attrs.define
class Commit:
    """Changes that take effect together or not at all, in the order of these fields."""

    epochs: dict[int, int] = attrs.Factory(dict)
    """The epoch that the writer holds for each shard it writes as owner."""

    removals: list[str] = attrs.Factory(list)
    """Workflow ids to free, with their streams. An unknown one is ignored."""

    appends: list[Append] = attrs.Factory(list)
    """At most one a stream."""

    trims: list[tuple[bytes, int]] = attrs.Factory(list)
    """For each ``(stream, seq)``, drop the chunks that end before `seq`."""

    rows: dict[bytes, bytes | None] = attrs.Factory(dict)
    """Rows to write, with None for those to delete. Deleting an absent row does nothing."""

    consumed: list[tuple[int, int]] = attrs.Factory(list)
    """``(shard, position)`` of inbox messages to remove. Each must still be there."""

    posts: list[tuple[int, bytes]] = attrs.Factory(list)
    """``(shard, message)`` to add to the end of that shard's inbox."""


class Store(abc.ABC):
    """A place where runs are kept."""

    shard_count: int

    @abc.abstractmethod
    def acquire(self, shard: int) -> int | None:
        """Become the owner of `shard` and return its new epoch; None while it has an owner.

        Ownership ends with `release`, with `close`, or when the owner's process dies.
        """

    @abc.abstractmethod
    def release(self, shard: int) -> None:
        """Give up `shard`, if this handle owns it."""

    @abc.abstractmethod
    def is_owned(self, shard: int) -> bool:
        """Whether any handle, in any process, owns `shard`. Asking never hinders `acquire`."""

    @abc.abstractmethod
    def commit(self, commit: Commit) -> None:
        """Apply `commit` atomically, and return once it would survive a power cut.

        Raises `StoreConflict` for an epoch that is not the shard's latest, an `expected_seq` that
        is not the stream's last, or an inbox message that is gone: for the epoch as its subclass
        `ShardLost`, and for an id that is taken as `IdTaken`.
        """

    @abc.abstractmethod
    def head(self, workflow_id: str) -> Head | None:
        """The head of the id's stream, if it has one."""

    @abc.abstractmethod
    def chunks(self, stream: bytes, from_seq: int, max_bytes: int) -> list[Chunk]:
        """Chunks in order, from the first that ends at or after `from_seq`.

        The list stops with the chunk that brings it to `max_bytes`, so it is empty only at the
        end of the stream.
        """

    @abc.abstractmethod
    def scan(
        self, start: bytes, stop: bytes, limit: int, *, reverse: bool = False
    ) -> list[tuple[bytes, bytes]]:
        """Up to `limit` rows with ``start <= key < stop``, lowest key first unless `reverse`."""

    @abc.abstractmethod
    def inbox(self, shard: int, limit: int, max_bytes: int = ANY_SIZE) -> list[tuple[int, bytes]]:
        """Up to `limit` of the oldest ``(position, message)`` pairs. No position is used twice.

        They end with the message that brings their size to `max_bytes`.
        """

    @abc.abstractmethod
    def backup(self, target: Path) -> None:
        """Make the new or empty folder `target` a store that holds every commit made so far.

        It blocks until the copy is synced, and commits go on meanwhile. A copy that was not
        finished never opens as a store. Raises `StoreDamaged` rather than copy damage, and
        `StoreError` if the back end keeps nothing that a folder could stand in for.
        """

    def known_damage(self) -> str | None:
        """What the latest check of the whole store found, if the back end makes such checks."""
        return None

    @abc.abstractmethod
    def close(self) -> None:
        """Release everything. Closing twice is harmless; any other later call is an error."""
