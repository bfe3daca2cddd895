"""What the engine asks, beyond `Store`, of one that several machines share."""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from aion_actors.stores.contract import ANY_SIZE, Head, Store


class Mail(NamedTuple):
    """A message in a shard's inbox."""

    shard: int
    position: int
    message: bytes


class Member(NamedTuple):
    """A handle whose lease is running."""

    id: str
    label: str
    epochs: dict[int, int]
    """The shards that it owns."""
    is_self: bool
    age_seconds: float
    silent_seconds: float
    """Since its last `renew`."""


class ClusterStore(Store):
    """A handle owns its shards for as long as its lease runs, by the store's own clock.

    `acquire` takes a shard whose owner's lease has run out, and renews the caller's. Until that
    happens, the former owner's commits and its next `renew` succeed. `close` ends it at once.
    Every method returns or raises within a bounded time, and a handle that is frozen at any point
    holds up no other.

    Inbox positions are unique across shards. A message that was committed before another's commit
    began has the lower one, and those of one commit keep their order.
    """

    lease_seconds: float
    gives_hints = True
    """False if `listen` does nothing, so that only polling finds a new message."""

    @abc.abstractmethod
    def renew(self, label: str) -> dict[int, int]:
        """Be a member for `lease_seconds` more, and return the epoch of each shard still owned."""

    @abc.abstractmethod
    def members(self) -> list[Member]:
        """As of one moment, oldest first."""

    @abc.abstractmethod
    def heads(self, workflow_ids: Sequence[str]) -> list[Head | None]:
        """`head` for each, in one round trip."""

    @abc.abstractmethod
    def inboxes(self, shards: Collection[int], limit: int, max_bytes: int = ANY_SIZE) -> list[Mail]:
        """`inbox`, for the messages of those shards together, lowest position first."""

    @abc.abstractmethod
    def listen(self, hint: Callable[[], None]) -> None:
        """Until `close`, call `hint` soon after another handle has posted or consumed a message.

        It is called on a thread of the store's. Hints can be lost, merged or needless.
        """


def read_mail(
    store: Store, shards: Collection[int], limit: int, max_bytes: int = ANY_SIZE
) -> list[Mail]:
    """`ClusterStore.inboxes`, for any store."""
    if isinstance(store, ClusterStore):
        return store.inboxes(shards, limit, max_bytes) if shards else []
    return [Mail(shard, *each) for shard in shards for each in store.inbox(shard, limit, max_bytes)]


def read_heads(store: Store, workflow_ids: Sequence[str]) -> list[Head | None]:
    """`ClusterStore.heads`, for any store."""
    if isinstance(store, ClusterStore):
        return store.heads(workflow_ids)
    return [store.head(each) for each in workflow_ids]
