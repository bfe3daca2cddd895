"""One simulated operating-system process, with its handle on the store and its activity threads."""

from __future__ import annotations

import contextlib

import aion_actors as aion
from tests.simulation import internals
from tests.simulation.tasks import Died, Task, park, sleep
from tests.simulation.workflows import WORKFLOWS

INJECTED = "an injected fault"
TAKEN = "shard: taken from a live node"
LEASES = "a lease runs out at its node first"


class Host:
    def __init__(self, world, name, *, is_engine):
        self.world, self.name, self.is_engine = world, name, is_engine
        self.dead = self.closing = self.closed = self._opened = self._taking_over = False
        self.frozen, self.polls = False, True
        self.tickers = []
        self.handle = world.record.store.reopen()
        is_shared, sealed = self.handle.is_cluster, world.encryption.for_host(self)
        self.store = (_FaultyClusterStore if is_shared else _FaultyStore)(self, sealed)
        self.last_fault = None
        skew = world.plan.skew_seconds and world.plan.skew_seconds * world.rng.uniform(-1, 1)
        self.polled = None
        self._waits = {}
        self._subscription = None
        # By id, the last event that it got; and the ids with none since its last `Lagged`.
        self._published, self._behind = {}, set()
        self.machine = internals.Machine(
            internals.SkewedClock(world.clock, skew) if skew else world.clock,
            self.store,
            world.rng.randbytes(16),
            self._wait,
            {"aion-activity": _Pool(self), "aion-commit": _CommitPool(self)},
            list(WORKFLOWS.values()) if is_engine else (),
            world.plan.settings,
            world.plan.policy,
            world.queues.declared if is_engine else {},
            interceptors=world.interceptors.for_host(self),
        )

    @property
    def is_open(self):
        return self._opened and not self.dead

    @property
    def can_run(self):
        return not (self.dead or self.frozen)

    @property
    def takes_calls(self):
        return self.is_open and not self.frozen

    def is_current(self, workflow_id):
        """Whether no other engine can have run that workflow since this one took it."""
        return not self.dead

    def has_lost_a_shard(self):
        return False

    @property
    def role(self):
        return "owner" if self.machine.is_owner else "standby" if self.is_engine else "client"

    async def open(self):
        with contextlib.suppress(Died, aion.Closed):
            if self.is_engine:
                await self.take_over()
            self._opened = True
            if self.world.rng.random() < 0.3:
                try:
                    self._subscription = await self.machine.verbs.subscribe(capacity=10**6)
                except aion.StoreError as error:
                    # Subscriptions are held weakly, and the collector must decide nothing.
                    self._kept = error

    async def take_over(self):
        if self._taking_over or self.closing or self.dead or self.machine.is_owner:
            return
        self._taking_over = True
        with contextlib.suppress(Died):
            while True:
                try:
                    await self.machine.join()
                    if self.machine.is_owner:
                        await self.machine.catch_up()
                        self.world.trace("%s owns the store", self.name)
                        self.world.reached["takeover by a standby"] += self._opened
                    break
                except aion.StoreError:
                    await self._wait(lambda _: None, 1)
        self._taking_over = False

    def stop(self):
        """Begin a clean stop, and say whether that was possible now."""
        if self._taking_over or self.closing or not self.is_open:
            return False
        self.closing = True
        Task(self.world, self._close())
        return True

    async def _close(self):
        with contextlib.suppress(Died):
            await self.machine.close()
            await sleep(self.world, 0)
            self.closed = True

    def step(self):
        world, idle = self.world, self.machine.idle_runs()
        commits = self.store.attempted_commits
        world.running.append(self)
        try:
            self.machine.run_pending()
        finally:
            world.running.pop()
        self.read_subscription()
        # With no commit, made or pending, only residency can have dropped an idle run.
        if idle and commits == self.store.attempted_commits and not self.machine.has_jobs():
            for id, due in idle.items():
                if self.machine.is_owner and not self.machine.has_process(id):
                    why = "eviction" if world.clock.real_seconds_until(due) else "hibernation"
                    world.reached[f"dropped: {why}"] += 1

    def bury(self):
        """A killed process answers nobody. One that has closed must have answered everybody."""
        self.world.running.append(self)
        try:
            self._opened = False
            self.machine.shut_down()
        finally:
            self.world.running.pop()
        # A dead node's lease has to run out.
        if self.dead and self.tickers:
            self.handle.hang_up()
        else:
            self.store.close()
        if self._waits and not self.dead:
            self.world.fail("every caller is answered", f"{self.name} closed on a waiting caller")
        self.dead = True
        for resume in list(self._waits):
            resume(Died())

    def read_subscription(self):
        world, published = self.world, self._published
        while self._subscription and not self.dead and internals.has_events(self._subscription):
            event = self._subscription.get(0)
            if isinstance(event, aion.Lagged):
                world.reached["subscriber lagged"] += 1
                self._behind = set(published)
                continue
            world.record.published(event)
            world.reached[f"subscription event at: {self.role}"] += 1
            last = published.get(event.workflow_id, event.seq - 1)
            skipped = range(last + 1, event.seq)
            if event.seq <= last or (skipped and event.workflow_id not in self._behind):
                problem = f"{self.name} got event {event.seq} of {event.workflow_id} after {last}"
                world.fail("subscribers get each event once", problem)
            published[event.workflow_id] = event.seq
            self._behind.discard(event.workflow_id)

    async def _wait(self, listen, seconds):
        mine = []

        def arrange(resume):
            mine.append(resume)
            self._waits[resume] = None
            listen(lambda: self.dead or resume())
            if seconds is not None:
                mine.append(self.world.after(seconds, resume))

        try:
            await park(arrange)
        finally:
            del self._waits[mine[0]]
            for deadline in mine[1:]:
                deadline.clear()


class _FaultyStore:
    def __init__(self, host, store):
        self._host, self._store = host, store
        self.attempted_commits = 0

    def __getattr__(self, name):
        value = getattr(self._store, name)
        setattr(self, name, value)
        return value

    def head(self, *args):
        return self._read(self._store.head, *args)

    def chunks(self, *args):
        return self._read(self._store.chunks, *args)

    def scan(self, *args, **options):
        return self._read(self._store.scan, *args, **options)

    def heads(self, *args):
        return self._read(self._store.heads, *args)

    def inboxes(self, *args):
        return self._read(self._store.inboxes, *args)

    def inbox(self, *args):
        return self._read(self._store.inbox, *args)

    def _read(self, read, *args, **options):
        host, world = self._host, self._host.world
        # One that fails as it is made is as if it had never been.
        if host in world.hosts:
            world.in_store_call(host)
            if world.read_fails(host):
                raise aion.StoreError(INJECTED)
        return read(*args, **options)

    def commit(self, commit):
        host, world = self._host, self._host.world
        if host.dead:
            raise aion.StoreError("its process is dead")
        self.attempted_commits += 1
        host.read_subscription()
        world.let_others_run()
        world.in_store_call(host)
        fault = host.last_fault = world.commit_fault(host)
        world.trace("%s commits%s", host.name, f": {fault}" if fault else "")
        if fault not in ("crash before commit", "failed commit"):
            try:
                self._store.commit(commit)
            except aion.StoreError as error:
                world.trace("%s is refused: %r", host.name, error)
                world.reached[f"store refused: {type(error).__name__}"] += 1
                raise
            world.record.written(commit, host.handle)
            world.streams.written(commit)
            world.queues.written()
            world.in_store_call(host)
        if fault is not None:
            world.reached[f"fault: {fault}"] += 1
            host.dead = fault.startswith("crash")
            raise self._failure(fault)

    def _failure(self, fault):
        is_in_doubt = fault != "failed commit" or self._host.world.rng.random() < 0.3
        return (internals.CommitInDoubt if is_in_doubt else aion.StoreError)(INJECTED)


class _FaultyClusterStore(_FaultyStore):
    def members(self):
        return self._read(self._store.members)

    def renew(self, label):
        return self._change(self._store.renew, label)

    def release(self, shard):
        return self._change(self._store.release, shard)

    def acquire(self, shard):
        former = self._host.handle.owners[shard]
        epoch, world = self._change(self._store.acquire, shard), self._host.world
        for host in world.hosts if epoch else ():
            if host.handle is former and not host.dead:
                world.reached[TAKEN] += 1
                if host is not self._host and host.machine.lease.covers(shard, epoch - 1):
                    world.fail(LEASES, f"{host.name} is still sure of shard {shard}")
        return epoch

    def _change(self, change, argument):
        """It can fail before it is made, or after."""
        host = self._host
        if host.dead or host.world.read_fails(host):
            raise aion.StoreError(INJECTED)
        answer = change(argument)
        if host.world.read_fails(host):
            raise aion.StoreError(INJECTED)
        return answer


class _Pool:
    """Work begins and ends after random delays, and so in any order."""

    def __init__(self, host):
        self._host = host

    def run(self, function, done):
        return _Work(self._host, function, done)

    def close(self):
        pass


class _CommitPool(_Pool):
    """A commit to a server is made a little later, while its node goes on with the next batch."""

    def run(self, function, done):
        host, world = self._host, self._host.world

        def commit():
            if host.frozen or host in world.running:
                world.after(0.1, commit)
                return
            world.running.append(host)
            try:
                function()
            finally:
                world.running.pop()
            world.reached["commit beside the scheduler"] += 1
            host.machine.post(done, None, None)

        world.after(world.rng.choice((0, 0, 0, 0.002)), commit)


class _Work:
    def __init__(self, host, function, done):
        self._host, self._function, self._done = host, function, done
        self._queued = True
        # A real thread may begin before the scheduler has taken another step.
        if host.world.rng.random() < 0.6:
            self._begin()
        else:
            host.world.after(host.world.rng.choice((0, 0.01, 0.5)), self._begin)

    def _begin(self):
        host = self._host
        if host.frozen and self._queued:
            host.world.after(0.1, self._begin)
        elif self.withdraw() and not host.dead:
            host.world.working = host
            note_end = host.world.queue_checks.body_began(host, self._function.__self__)
            verdict = self._function()
            seconds = host.world.rng.choice((0, 0, 0, 0.01, 0.1, 0.5, 1, 3))
            write_the_rest = host.world.streams.work(host, self._function.__self__, seconds)

            def end():
                write_the_rest()
                note_end()
                host.machine.post(self._done, verdict, None)

            host.world.after(seconds, end)

    def withdraw(self):
        queued, self._queued = self._queued, False
        return queued

    abandon = withdraw
