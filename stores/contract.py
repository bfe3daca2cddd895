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
import enum
import math
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import attrs

from aion_actors.stores.keyring import Keyring

FORMAT_VERSION = 2
STREAM_KEY_BYTES = 16
MAX_ROW_KEY_BYTES = 500
ANY_SIZE = 2**63 - 1
KEY_STATE_ROW = b"Xk"
"""The row that says which encryption keys the store needs. Only `SealedStore` sees it."""
LAST_OF_FORMAT_1 = b"Xc"
"""The row in which a conversion leaves the greatest stream key that the store then had."""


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

    key_state: bytes | None = None
    """If given, what `KEY_STATE_ROW` must hold beforehand. It is empty for no such row."""


class Mail(NamedTuple):
    """A message in a shard's inbox."""

    shard: int
    position: int
    message: bytes


class Member(NamedTuple):
    """A handle whose lease is running. A local store knows no id, label or age for its owner."""

    id: str
    label: str
    epochs: dict[int, int]
    """The shards that it owns."""
    is_self: bool
    age_seconds: float | None = None
    silent_seconds: float | None = None
    """Since its last `renew`."""


class Hints(enum.Enum):
    """What a handle that listens can count on."""

    NONE = enum.auto()
    LOSSY = enum.auto()
    """One comes soon after another handle has posted or consumed a message, unless it is lost."""
    SURE = enum.auto()
    """The owner gets one after each commit of another handle, and the rest after each of its."""


class Reader(abc.ABC):
    """The part of a store that changes nothing."""

    shard_count: int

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
    def inboxes(self, shards: Collection[int], limit: int, max_bytes: int = ANY_SIZE) -> list[Mail]:
        """`Store.inbox`, for the messages of those shards together, lowest position first."""

    def heads(self, workflow_ids: Sequence[str]) -> list[Head | None]:
        """`head` for each. A back end may read them together."""
        return [self.head(each) for each in workflow_ids]


class Store(Reader):
    """A place where runs are kept. The defaults are for a local one, which has one shard."""

    is_cluster = False
    """Whether it is on a server, where several nodes own shards and each call is a round trip."""
    is_in_memory = False
    """Whether no call can wait for a disk or for another process."""
    lease_seconds = math.inf
    """How long a silent owner keeps its shards."""
    short_lease_seconds = math.inf
    """How long one does whose connection has closed, as it does when its process dies."""
    keyring: Keyring | None = None
    """What its values are encrypted with, and so its exports too."""

    @abc.abstractmethod
    def renew(self, label: str) -> dict[int, int]:
        """Be a member for `lease_seconds` more, and return the epoch of each shard still owned."""

    def members(self) -> list[Member]:
        """As of one moment, oldest first. A local store's only member is its owner."""
        own = self.renew("")
        return [Member("", "", own or {0: 0}, bool(own))] if own or self.is_owned(0) else []

    def inboxes(self, shards: Collection[int], limit: int, max_bytes: int = ANY_SIZE) -> list[Mail]:
        return [Mail(at, *each) for at in shards for each in self.inbox(at, limit, max_bytes)]

    def listen(self, hint: Callable[[], None]) -> Hints:
        """Until `close`, call `hint` on a thread of the store's. Hints may merge or be needless."""
        return Hints.NONE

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
        is not the stream's last, an inbox message that is gone, or another `key_state`: for the
        epoch as its subclass `ShardLost`, and for an id that is taken as `IdTaken`. After
        `CommitInDoubt` the commit may have been made. After any other error it surely has not.
        """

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

    def is_unconverted(self) -> bool:
        """Whether it is in an earlier format, from which the next commit would convert it."""
        return False

    def known_damage(self) -> str | None:
        """What the latest check of the whole store found, if the back end makes such checks."""
        return None

    @abc.abstractmethod
    def close(self) -> None:
        """Release everything. Closing twice is harmless; any other later call is an error."""
