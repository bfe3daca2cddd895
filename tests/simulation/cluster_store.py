"""A `ClusterStore` in memory, whose leases run on the clock that it is given."""

from __future__ import annotations

import copy
import itertools
import time

import attrs

from aion_actors.stores import checks
from aion_actors.stores.cluster import ClusterStore
from aion_actors.stores.contract import ANY_SIZE, Mail, Member
from aion_actors.stores.memory import MemoryStore
from aion_actors.stores.pages import up_to_bytes


@attrs.define
class _Lease:
    id: str
    since: float
    renewed: float
    label: str = ""
    is_connected: bool = True


class MemoryCluster(MemoryStore, ClusterStore):
    """Streams and rows are kept as in a store of one shard, and each message with its shard."""

    def __init__(self, shard_count, lease_seconds, now=time.monotonic, *, short_share=1):
        super().__init__()
        self.short_lease_seconds = short_share * lease_seconds
        self.shard_count, self.lease_seconds, self._now = shard_count, lease_seconds, now
        # All handles share these.
        self.owners = [None] * shard_count
        self.epochs = [0] * shard_count
        self.withheld = set()
        """Shards whose inboxes seem empty, so that their messages stay on their way."""
        self._leases, self._hints, self._numbers = {}, {}, itertools.count()

    def reopen(self):
        handle = copy.copy(self)
        handle._closed = False
        return handle

    def acquire(self, shard):
        with self._contents.lock:
            self._check(shard)
            if self._is_live(self.owners[shard]):
                return None
            self._extend()
            self.owners[shard] = self
            self.epochs[shard] += 1
            return self.epochs[shard]

    def release(self, shard):
        with self._contents.lock:
            self._check(shard)
            if self.owners[shard] is self:
                self.owners[shard] = None

    def is_owned(self, shard):
        with self._contents.lock:
            self._check(shard)
            return self._is_live(self.owners[shard])

    def renew(self, label):
        with self._contents.lock:
            self._check()
            lease = self._extend()
            lease.label, lease.is_connected = label, True
            return self._held_by(self)

    def members(self):
        with self._contents.lock:
            self._check()
            now = self._now()
            return [
                Member(
                    lease.id,
                    lease.label,
                    self._held_by(handle),
                    handle is self,
                    now - lease.since,
                    now - lease.renewed,
                )
                for handle, lease in self._leases.items()
                if self._is_live(handle)
            ]

    def hang_up(self):
        """The server sees this handle's connection close. The handle is not told."""
        if self in self._leases:
            self._leases[self].is_connected = False

    def count_members(self):
        return sum(map(self._is_live, self._leases))

    def commit(self, commit):
        with self._contents.lock:
            contents = self._open_contents()
            checks.check_commit(commit, self.shard_count)
            for shard, epoch in commit.epochs.items():
                checks.check_epoch(shard, epoch, self.epochs[shard])
            plain = attrs.evolve(commit, epochs={}, posts=[(0, each) for each in commit.posts])
            contents.check(plain)
            contents.apply(plain)
            hints = [hint for handle, hint in self._hints.items() if handle is not self]
        for hint in hints if commit.posts or commit.consumed else ():
            hint()

    def heads(self, workflow_ids):
        return [self.head(each) for each in workflow_ids]

    def inbox(self, shard, *limits):
        return [each[1:] for each in self.inboxes([shard], *limits)]

    def inboxes(self, shards, limit, max_bytes=ANY_SIZE):
        with self._contents.lock:
            self._check(*shards)
            found = (
                Mail(shard, position, message)
                for position, (shard, message) in self._contents.inbox.items()
                if shard in shards and shard not in self.withheld
            )
            return up_to_bytes(list(itertools.islice(found, limit)), max_bytes)

    def listen(self, hint):
        with self._contents.lock:
            self._hints[self] = hint

    def close(self):
        with self._contents.lock:
            self._closed = True
            self._leases.pop(self, None)
            self._hints.pop(self, None)

    def _check(self, *shards):
        self._open_contents()
        for shard in shards:
            checks.check_shard(shard, self.shard_count)

    def _extend(self):
        now = self._now()
        lease = self._leases.setdefault(self, _Lease(f"node{next(self._numbers)}", now, now))
        lease.renewed = now
        return lease

    def _is_live(self, handle):
        lease = self._leases.get(handle)
        if lease is None:
            return False
        seconds = self.lease_seconds if lease.is_connected else self.short_lease_seconds
        # In the form that a node uses, so that rounding cannot put the store's end first.
        return self._now() - lease.renewed < seconds

    def _held_by(self, handle):
        return {at: self.epochs[at] for at, owner in enumerate(self.owners) if owner is handle}
