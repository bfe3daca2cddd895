"""Keeping this process's subscriptions supplied from the feed, and the feed kept up."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from aion_actors.host.feed import LEASE_SECONDS, FeedReader
from aion_actors.model.ids import FIRST_SHARD
from aion_actors.protocol.endpoint import unheard_owners
from aion_actors.protocol.requests import Follow, Request
from aion_actors.protocol.subscriptions import Subscriptions
from aion_actors.runtime.replies import Reply
from aion_actors.stores.contract import Store

_RENEWALS_PER_LEASE = 3


class Follower:
    """Once a feed has lapsed, events are lost until every owner has heard from a follower again.

    So it passes nothing on until they all have answered, and only then reports the gap. A reader
    that makes up for `Lagged` from the histories then misses nothing. `submit` sends a request to
    the owner of a shard.
    """

    def __init__(
        self,
        store: Store,
        subscriptions: Subscriptions,
        submit: Callable[[Reply[Any], Request, int], None],
    ) -> None:
        self._store, self._subscriptions, self._submit = store, subscriptions, submit
        self._feed: FeedReader | None = None
        self._renewal_due = 0.0
        # Since the lapse: the owners' replies, by the shard and epoch that each was asked through.
        self._asked: dict[tuple[int, int], Reply[Any]] = {}

    @property
    def is_following(self) -> bool:
        return self._feed is not None

    def follow(self) -> None:
        """Pass on what has been committed so far, so that a new subscription starts from now."""
        if self._feed is None:
            self._feed, self._asked = FeedReader(self._store, self._subscriptions), {}
            self._renewal_due = time.monotonic() + LEASE_SECONDS / _RENEWALS_PER_LEASE
        self._feed.read()

    def ask_for_feed(self) -> None:
        members = self._store.members()
        for shard in [min(each.epochs) for each in members if each.epochs] or [FIRST_SHARD]:
            self._submit(Reply(), Follow(), shard)

    def poll(self) -> bool:
        """Return whether there was anything to pass on."""
        if (feed := self._feed) is None:
            return False
        if feed.has_lapsed and self._is_heard_by_all():
            feed.skip_to_end()
            self._asked = {}
            return True
        if time.monotonic() >= self._renewal_due:
            if not self._subscriptions.any_open():
                self._feed = None
            elif self._store.members():
                self.ask_for_feed()
            self._renewal_due = time.monotonic() + LEASE_SECONDS / _RENEWALS_PER_LEASE
        return feed.read()

    def catch_up(self) -> None:
        """Pass on, or report as missed, all that has been committed so far."""
        if self._feed is not None:
            self._feed.read()
            if self._feed.has_lapsed:
                self._feed.skip_to_end()
                self._asked = {}

    def lose_place(self) -> None:
        """Subscriptions may have had some events by another way, or have missed some."""
        if self._feed is not None:
            self._feed.has_lapsed = True

    def stop(self) -> None:
        self._feed = None

    def _is_heard_by_all(self) -> bool:
        """Ask those that have not been asked. A node that takes shards later reads the store."""
        if not all(reply.done for reply in self._asked.values()):
            return False
        self._asked = {key: reply for key, reply in self._asked.items() if reply.error is None}
        owners = [each.epochs for each in self._store.members() if each.epochs]
        unheard = unheard_owners(owners or [{FIRST_SHARD: 0}], self._asked.keys())
        for shard, epoch in unheard:
            reply = self._asked[shard, epoch] = Reply()
            self._submit(reply, Follow(), shard)
        return not unheard
