"""Children that log their starts and stops, and the means to disturb them."""

from collections import Counter

import aion_actors as aion
from tests.runtime.actors import reason_of
from tests.support import PATIENCE_SECONDS


class Worker(aion.Server):
    async def init(self, ctx, stage, id):
        self.stage, self.id = stage, id
        # A supervisor that did not wait for `init` would start the next child meanwhile.
        await ctx.sleep(0)
        if stage.failures[id]:
            stage.failures[id] -= 1
            stage.log.append(f"!{id}")
            raise ValueError(id)
        stage.began(id, ctx.pid)

    async def handle_info(self, ctx, message):
        raise aion.Exit(message)

    async def terminate(self, ctx, reason):
        await ctx.sleep(0)
        self.stage.reasons[self.id] = reason
        self.stage.log.append(f"-{self.id}")


class Lingerer(Worker):
    """Takes three seconds to stop."""

    async def terminate(self, ctx, reason):
        await ctx.sleep(3)
        await super().terminate(ctx, reason)


async def function(ctx, stage, id):
    stage.began(id, ctx.pid)
    try:
        raise aion.Exit(await ctx.receive())
    finally:
        stage.log.append(f"-{id}")


async def stubborn(ctx, stage, id):
    """Ends only when it is killed."""
    ctx.trap_exit = True
    stage.began(id, ctx.pid)
    try:
        while True:
            stage.reasons[id] = (await ctx.receive()).reason
    finally:
        stage.log.append(f"-{id}")


class Stage:
    """In the log, ``+a`` is a start, ``-a`` a stop and ``!a`` an `init` that failed."""

    def __init__(self, runtime, clock):
        self.runtime, self.clock = runtime, clock
        self.log = []
        self.pids = {}
        self.reasons = {}
        self.failures = Counter()

    def began(self, id, pid):
        self.pids[id] = pid
        self.log.append(f"+{id}")

    def child(self, id, start=Worker, **options):
        return aion.Child(id, start, (self, id), **options)

    def spec(self, *children, **options):
        """A child that is given as an id is a permanent `Worker`."""
        children = [self.child(each) if isinstance(each, str) else each for each in children]
        return aion.Supervisor(children, **options)

    def supervise(self, *children, **options):
        """Start a tree, and leave its start out of the log."""
        tree = self.runtime.supervise(self.spec(*children, **options))
        self.events()
        return tree

    def events(self):
        """What has been logged since the last look, once no process has anything left to do."""
        self.runtime.join(self.runtime.spawn(_until_idle, self.runtime), PATIENCE_SECONDS)
        events, self.log = self.log, []
        return " ".join(events)

    def end(self, id, reason="boom"):
        self.runtime.send(self.pids[id], reason)
        return self.events()

    def exit_reason(self, tree):
        return reason_of(self.runtime, tree.pid)

    def kill(self, pid):
        self.runtime.exit(pid, "kill")
        return self.events()

    def advance(self, seconds):
        self.clock.advance(seconds)
        # Alarms ring between slices, and a second look cannot share a slice with the first.
        return f"{self.events()} {self.events()}".strip()

    def kill_all(self):
        try:
            while processes := self.runtime.processes():
                for info in processes:
                    self.runtime.exit(info.pid, "kill")
        except aion.Closed:
            pass


async def _until_idle(ctx, runtime):
    while any(info.waiting is None and info.pid is not ctx.pid for info in runtime.processes()):
        for _ in range(10):
            await ctx.sleep(0)
