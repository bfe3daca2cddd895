"""A world of several nodes on a store of several shards, and the faults that only it can have."""

from __future__ import annotations

import contextlib
import math

import aion_actors as aion
from tests.simulation import internals
from tests.simulation.callers import Caller
from tests.simulation.cluster_store import MemoryCluster
from tests.simulation.hosts import TAKEN, Host
from tests.simulation.tasks import Died, Task, sleep
from tests.simulation.world import World

CLUSTER_FAULTS = ("freeze", "freeze in a store call", "freeze of all", "store down", "node added")
_MOST_NODES = 4


class Cluster(World):
    """Leases have a clock of their own, which stands still while every node has its share.

    Otherwise a day's sleep would be a day of renewals.
    """

    reaching_weight = 4

    def __init__(self, seed, trace):
        self._skipped_microseconds = 0
        super().__init__(seed, trace)
        rng, plan = self.rng, self.plan
        plan.engines, plan.clients = rng.choice((2, 2, 3, 4)), rng.choice((0, 1, 1))
        plan.skew_seconds = rng.choice((0, 0, 0.002, 0.3))
        plan.other_faults += [each for each in CLUSTER_FAULTS if rng.random() < 0.6]
        # A cluster takes more ticks to do the same.
        plan.other_fault_rate /= 2
        self._is_down = self._freezes_in_call = False
        self._nodes = plan.engines

    def lease_now(self):
        return (self.clock.elapsed_microseconds - self._skipped_microseconds) / 1e6

    def new_store(self):
        plan, rng = self.plan, self.rng
        plan.shards, plan.lease_seconds = rng.choice((2, 3, 4, 8)), rng.choice((1, 1, 2))
        share = rng.choice((1, 0.5))
        return MemoryCluster(plan.shards, plan.lease_seconds, self.lease_now, short_share=share)

    def new_host(self, name, is_engine):
        return (Node if is_engine else Host)(self, name, is_engine=is_engine)

    def commit_fault(self, host):
        return "failed commit" if self._is_down else super().commit_fault(host)

    def read_fails(self, host):
        return self._is_down or super().read_fails(host)

    def in_store_call(self, host):
        """The rest of the world goes on from here, while `host` is in the middle of its step."""
        is_due = self._freezes_in_call and self.running == [host] and host.is_engine
        if is_due and not host.dead and self.rng.random() < 0.3:
            self._freezes_in_call = False
            self._freeze(host, self._some_leases())
            while host.frozen and self.failure is None and self._tick():
                pass

    def may_stall(self, reason):
        lost = "max_activity_crashes" in reason and self.reached[TAKEN]
        return lost or super().may_stall(reason)

    def _is_planned_failure(self, text, error):
        # A node that has lost a shard unawares can look for events that a snapshot has dropped.
        is_behind = "a history lacks events" in text and self.running[-1].has_lost_a_shard()
        return is_behind or super()._is_planned_failure(text, error)

    def _choices(self):
        due = [each for each in self._tickers() if each.due <= self.lease_now()]
        return super()._choices() + [each.run for each in due]

    def _tickers(self):
        return [each for host in self.hosts if host.can_run for each in host.tickers]

    def _news(self):
        return super()._news(), self._is_down, self.record.store.count_members()

    def _move_to_next_deadline(self):
        clock, before = self.clock, self.clock.elapsed_microseconds
        if not self._is_settled():
            due = min((each.due for each in self._tickers()), default=math.inf)
            seconds = min(due - self.lease_now(), self.plan.lease_seconds)
            self.after(seconds + 1e-6, lambda: None)
            return super()._move_to_next_deadline()
        has_moved = super()._move_to_next_deadline()
        self._skipped_microseconds += clock.elapsed_microseconds - before
        return has_moved

    def _is_settled(self):
        """So nothing is at rest until every shard has an owner, and the shares are even."""
        store, nodes = self.record.store, [host for host in self.hosts if host.is_engine]
        shares = [len(member.epochs) for member in store.members()]
        if self._is_down or len(shares) != len(nodes):
            return False
        return not nodes or (
            sum(shares) == store.shard_count
            and max(shares) - min(shares) <= 1
            and all(node.is_settled() for node in nodes)
        )

    def _cause(self, fault, host):
        if fault == "freeze":
            return host.is_engine and self._freeze(host, self._some_leases())
        if fault == "freeze of all":
            seconds = self._some_leases()
            nodes = [each for each in self.hosts if each.is_engine and each.can_run]
            return ", ".join(self._freeze(each, seconds) for each in nodes)
        if fault == "freeze in a store call":
            self._freezes_in_call = True
            return "soon"
        if fault == "store down":
            seconds = self._some_leases()
            self._is_down = True
            self.after(seconds, lambda: setattr(self, "_is_down", False))
            return f"{seconds} s"
        if fault == "node added":
            if self._nodes == _MOST_NODES:
                return None
            self._nodes += 1
            self._boot_after(0, True)
            return "now"
        return super()._cause(fault, host)

    def _some_leases(self):
        return self.plan.lease_seconds * self.rng.choice((0.1, 0.9, 1.02, 1.5, 2.5))

    def _freeze(self, host, seconds):
        host.frozen = True
        if self.rng.random() < 0.5:
            host.handle.hang_up()
        self.trace("%s is frozen for %s s", host.name, seconds)
        Task(self, self._thaw(host, seconds))
        return host.name

    async def _thaw(self, host, seconds):
        """It is asked at once about a run of its own that has just been signalled elsewhere."""
        caller = Caller(self, f"t{next(self._numbers)}")
        await sleep(self, max(seconds - 0.01, 0))
        histories = self.record.histories.values()
        ids = [h.id for h in histories if not (h.ended or h.is_entity) and host.machine.owns(h.id)]
        if id := ids and self.rng.choice(ids):
            Task(self, caller.do("signal", id))
        for _ in range(self.rng.choice((1, 2, 2))):
            await sleep(self, self.rng.choice((0.01, 0.3)))
        self.trace("%s thaws", host.name)
        host.frozen = False
        if self.rng.random() < 0.5:
            # Its other threads can be quicker than its poller.
            host.polls = False
            self.after(0.2, lambda: setattr(host, "polls", True))
        if id:
            await sleep(self, self.rng.choice((0, 0, 0.001)))
            self.reached["query at a thawed node"] += 1
            await Caller(self, f"{caller.name}q", host).do("query", id)


class Node(Host):
    async def take_over(self):
        if self.tickers or self.dead:
            return
        machine = self.machine
        lease = machine.lease
        lease.now = self.world.lease_now

        async def renew():
            return lease.keep_up()

        self.tickers = [_Ticker(self, renew)]
        try:
            await machine.join()
        except aion.StoreError:
            self.world.trace("%s could not open", self.name)
            self.closing = True
            await self._close()
            raise Died from None
        self.tickers.append(placing := _Ticker(self, self._keep_place))
        lease.on_doubt = placing.ring
        await machine.catch_up()

    def is_settled(self):
        store = self.world.record.store
        held = {at: store.epochs[at] for at, by in enumerate(store.owners) if by is self.handle}
        return self.is_open and self.can_run and not self.closing and self.machine.holds(held)

    def has_lost_a_shard(self):
        epochs = enumerate(self.world.record.store.epochs)
        return any(self.machine.epoch(shard) not in (None, epoch) for shard, epoch in epochs)

    def is_current(self, workflow_id):
        store = self.world.record.store
        shard = internals.shard_of(workflow_id, store.shard_count)
        return not self.dead and self.machine.epoch(shard) == store.epochs[shard]

    async def _keep_place(self):
        if self.closing:
            return math.inf
        before = self.machine.shards()
        epochs = {each: self.machine.epoch(each) for each in before}
        seconds = await self.machine.keep_place()
        if (after := self.machine.shards()) != before:
            self.world.trace("%s has the shards %s", self.name, after)
        # One that is lost and taken back in the same round has a new epoch.
        left = sum(self.machine.epoch(each) != epoch for each, epoch in epochs.items())
        self.world.reached["shard: left its node"] += left
        return seconds


class _Ticker:
    """Stands for a thread that does `work`, and waits as many seconds as that returns."""

    def __init__(self, host, work):
        self._world, self._work = host.world, work
        self.due = 0.0

    def ring(self):
        self._is_rung = True
        if self.due < math.inf:
            self.due = 0.0

    def run(self):
        Task(self._world, self._once())

    async def _once(self):
        self.due, self._is_rung = math.inf, False
        with contextlib.suppress(Died, aion.Closed):
            seconds = await self._work()
            self.due = self._world.lease_now() + (0 if self._is_rung else seconds)
