"""A store that can be watched, held and broken, and workflows that many engine tests run."""

import contextlib
import sys
import threading

import aion_actors as aion
from aion_actors.history import rows
from aion_actors.history.chunks import events_of
from aion_actors.stores.contract import Chunk, Store
from tests.support import PATIENCE_SECONDS, wait_for


class Gate:
    """A place where other threads wait until the test lets them on."""

    def __init__(self):
        self.arrivals = []
        self._open = threading.Event()

    def wait(self, arrival=None):
        self.arrivals.append(arrival)
        assert self._open.wait(PATIENCE_SECONDS)

    def reached(self, count=1):
        wait_for(lambda: len(self.arrivals) >= count)

    def open(self):
        self._open.set()


class WatchedStore(Store):
    """A real store whose commits can be counted, failed and held."""

    def __init__(self, real):
        self.real = real
        self.shard_count, self.is_cluster = real.shard_count, real.is_cluster
        self.lease_seconds, self.short_lease_seconds = real.lease_seconds, real.short_lease_seconds
        self.commits = []
        self.failures = 0
        self.bytes_read = 0
        self.fails = lambda commit: False
        self._gate = None

    @contextlib.contextmanager
    def broken(self):
        self.fails = lambda commit: True
        yield
        self.fails = lambda commit: False

    @contextlib.contextmanager
    def held(self):
        gate = self._gate = Gate()
        try:
            yield gate
        finally:
            self._gate = None
            gate.open()

    def keys(self, *tables):
        return [key for table in tables for key, _ in rows.each_with_prefix(self.real, table)]

    def mail(self):
        return self.real.inboxes(range(self.shard_count), 10_000)

    def commit(self, commit):
        if (gate := self._gate) is not None:
            gate.wait()
        if self.fails(commit):
            self.failures += 1
            raise aion.StoreError("the disk is full")
        self.real.commit(commit)
        self.commits.append(commit)

    def chunks(self, stream, from_seq, max_bytes):
        chunks = self.real.chunks(stream, from_seq, max_bytes)
        self.bytes_read += sum(len(chunk.events) for chunk in chunks)
        return chunks

    def acquire(self, shard):
        return self.real.acquire(shard)

    def release(self, shard):
        self.real.release(shard)

    def is_owned(self, shard):
        return self.real.is_owned(shard)

    def head(self, workflow_id):
        return self.real.head(workflow_id)

    def scan(self, start, stop, limit, *, reverse=False):
        return self.real.scan(start, stop, limit, reverse=reverse)

    def inbox(self, *args):
        return self.real.inbox(*args)

    def renew(self, label):
        return self.real.renew(label)

    def members(self):
        return self.real.members()

    def heads(self, workflow_ids):
        return self.real.heads(workflow_ids) if self.is_cluster else super().heads(workflow_ids)

    def inboxes(self, *args):
        return self.real.inboxes(*args)

    def listen(self, hint):
        return self.real.listen(hint)

    def is_unconverted(self):
        return self.real.is_unconverted()

    def backup(self, target):
        self.real.backup(target)

    def close(self):
        self.real.close()


def for_a_victim(location):
    """The same store for a process that is killed, whose shards are then soon free."""
    return f"{location}&aion_lease=1s" if isinstance(location, str) else location


def lands_but_fails(store, kind):
    """Have the next commit with an event of that class be written, and reported as failed."""

    def fails(commit):
        chunks = [Chunk(each.last_seq, each.events) for each in commit.appends if each.events]
        if not any(isinstance(event, kind) for chunk in chunks for event in events_of(chunk)):
            return False
        store.fails = lambda commit: False
        store.real.commit(commit)
        store.failures += 1
        raise aion.CommitInDoubt("the disk failed")

    store.fails = fails


class Approval(aion.Workflow):
    async def run(self, ctx):
        return await ctx.receive("end")

    @aion.update
    async def ask(self, ctx):
        return await ctx.receive("approve")


class Declined(aion.Failure):
    def __init__(self, code):
        super().__init__(f"declined with {code}")
        self.code = code


@aion.activity
def double(number):
    return number * 2


@aion.workflow
async def echo(ctx, value):
    return value


@aion.workflow
async def waiter(ctx):
    return await ctx.receive("go")


@aion.workflow
async def deadline(ctx, seconds):
    try:
        return await ctx.receive("go", timeout=seconds)
    except TimeoutError:
        return f"late {await ctx.receive('go')}"


class Collector(aion.Workflow):
    """Gathers the payloads of "add" until one is None."""

    def __init__(self):
        self.items = []

    async def run(self, ctx):
        while (item := await ctx.receive("add")) is not None:
            self.items.append(item)
        return self.items

    @aion.query
    def seen(self):
        return self.items


def running(activity, *args):
    """A workflow that runs the activity, and returns what that returns."""

    @aion.workflow
    async def single(ctx):
        return await ctx.run(activity, *args)

    return single


def failure_of(run):
    try:
        result = run.result()
    except aion.WorkflowFailed as error:
        return error.failure
    raise AssertionError(f"the run returned {result!r}")


def hibernate(run, clock):
    """Move the clock on, a second at a time, until the run has no process."""
    wait_for(lambda: run.pid is None or clock.advance(1))


def scheduler_calls(engine, action):
    """How much work the scheduler's thread does during `action()`, in calls and returns."""
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += 1

    async def profile(ctx, profiler):
        sys.setprofile(profiler)

    engine.runtime.join(engine.runtime.spawn(profile, count))
    action()
    engine.runtime.join(engine.runtime.spawn(profile, None))
    return calls
