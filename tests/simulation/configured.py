"""The trees and schedules of a config file, which follow the first shard from engine to engine."""

from __future__ import annotations

import contextlib
import threading
from typing import ClassVar
from unittest import mock

import attrs

import aion_actors as aion
from aion_actors import events
from aion_actors.history import rows
from aion_actors.host.configured_trees import ConfiguredTrees
from aion_actors.host.membership import Membership
from aion_actors.model.limits import DEFAULT_LIMITS
from aion_actors.protocol.schedules import Record, Spec
from aion_actors.runtime import runtime
from aion_actors.runtime.replies import Reply
from aion_actors.supervision.tree import Runtime
from tests.simulation import executors, threads
from tests.simulation.followed import Followed
from tests.simulation.tasks import Died, Task, sleep
from tests.simulation.workflows import Stage

_KEEPER = "front.keeper"
# The trees' own supervisor gives up after more.
_MOST_KILLS = 3


@aion.workflow
async def keeper(ctx):
    await ctx.receive("end")


async def till(ctx):
    world = Stage.world
    with world.till_open(world.running[-1]):
        await ctx.receive()


_TREE = aion.Supervisor(
    [aion.Child("till", till), aion.Child("keeper", keeper, name=_KEEPER)], max_restarts=100
)
_NO_ARGUMENTS = keeper._aion_definition.signature.pack((), {}, DEFAULT_LIMITS)
_YEARLY = [Spec("keeper", _NO_ARGUMENTS, f"0 0 1 {month} *") for month in (6, 7)]


class _ThreadReply(Reply):
    def __init__(self):
        super().__init__()
        self._thread = threads.current()

    def wait(self, timeout_seconds):
        if not self.done:
            self._thread.wait(timeout_seconds)
        self._thread = None
        return self.done

    def _notify(self):
        if self._thread is not None:
            self._thread.wake()


class _Minder:
    """An engine's own `Membership`, as far as that minds the trees."""

    def __init__(self, host):
        self._host, machine = host, host.machine
        node, grace = machine._node, host.world.plan.settings["shutdown_grace"]
        bare = Runtime.__new__(Runtime)
        bare._scheduler = machine._scheduler
        self._trees = ConfiguredTrees(bare, {"front": _TREE}, node.tree.configured, grace)
        parts = (machine._endpoint, node, machine._gateway, self._trees, grace, threading.Lock())
        self._membership = Membership(*parts)
        self._is_busy = False
        self._close_node, machine.close = machine.close, self._close

    def look(self):
        host, membership = self._host, self._membership
        if self._is_busy or host.closing or not (host.takes_calls and host.machine._placement):
            return
        membership._placement = host.machine._placement
        if membership._is_on_duty() != self._trees.are_started:
            self._on_thread(membership._mind_trees)

    def _on_thread(self, work):
        def perform():
            work()
            self._is_busy = False

        self._is_busy = True
        threads.Thread(self._host, perform)

    async def _close(self):
        await self._until_idle()
        self._host.machine._scheduler.is_closing = True
        self._on_thread(self._trees.stop)
        await self._until_idle()
        await self._close_node()

    async def _until_idle(self):
        while self._is_busy and not self._host.dead:
            await sleep(self._host.world, 0.05)
        if self._host.dead:
            raise Died


class Configured(Followed):
    workflows: ClassVar = {"keeper": keeper}
    # No schedule is to fall due.
    jump_seconds = (0.01, 0.6, 3, 100)

    def __init__(self, seed, trace):
        super().__init__(seed, trace)
        # The hosts that have a till, and those that have been held up for longer than a moment.
        self._tills, self._held_up = [], set()

    def run(self):
        with executors.simulated(self), mock.patch.object(runtime, "ThreadReply", _ThreadReply):
            super().run()

    def new_host(self, name, is_engine):
        host = super().new_host(name, is_engine)
        if is_engine:
            names = self.rng.sample("abc", self.rng.randint(0, 2))
            host.schedules = {each: self.rng.choice(_YEARLY) for each in names}
            node = host.machine._node
            node._config = attrs.evolve(node._config, schedules=host.schedules)
            host.minder = _Minder(host)
        return host

    def _tick(self):
        for host in self.hosts:
            if host.frozen:
                self._held_up.add(host)
            elif host.is_engine:
                host.minder.look()
        return super()._tick()

    def _cause(self, fault, host):
        if fault == "kill of a service" and self.reached[f"fault: {fault}"] == _MOST_KILLS:
            return None
        if fault == "clock jump":
            self._held_up.update(self.hosts)
        return super()._cause(fault, host)

    @contextlib.contextmanager
    def till_open(self, host):
        self.trace("%s opens a till", host.name)
        self.reached["configured tree: started"] += 1
        others = [each for each in self._tills if not each.dead]
        if host in others or (host not in self._held_up and set(others) - self._held_up):
            self.fail("a tree runs in one engine", f"{[each.name for each in others]} have it too")
        self._tills.append(host)
        try:
            yield
        finally:
            self.trace("%s closes its till", host.name)
            self._tills.remove(host)

    def _is_planned_failure(self, text, error):
        is_cut_short = "failed to start or stop" in text and isinstance(error, aion.ProcessExited)
        return (is_cut_short and self._has_killed()) or super()._is_planned_failure(text, error)

    def on_events(self, added):
        stops = (events.WorkflowCancelRequested, events.WorkflowTerminated)
        for _, event in added:
            if isinstance(event, stops) and not self.reached["fault: kill of a service"]:
                self.fail("a tree that moves leaves its runs open", str(event))

    def _storm(self):
        for is_engine in [True] * self.plan.engines + [False] * self.plan.clients:
            self._boot_after(self.rng.choice((0, 0, 0.3, 3)), is_engine)
        operator = Task(self, self._operate())
        self.run_until(lambda: operator.done)

    async def _operate(self):
        async def end(verbs):
            with contextlib.suppress(aion.NotRunning, aion.WorkflowNotFound):
                await verbs.signal(_KEEPER, "end")

        for _ in range(self.rng.randint(2, 4)):
            await sleep(self, self.rng.choice((0.1, 1, 3)))
            await self._insist("end the keeper", end)
            if self.rng.random() < 0.5:
                self.upset(self.rng.choice(("crash", "clean restart")))

    def _calm(self):
        self.stop_faults()
        # An engine may take 100 s to come back, and need several tries.
        self.run_for(600)
        if self.logs[_KEEPER].is_stalled:
            Task(self, self._revive(_KEEPER))
            self.run_for(10)
        tills = [each for each in self._tills if not each.dead]
        if len(tills) != 1 or not tills[0].machine.epoch(0):
            self.fail("a tree runs in one engine", f"{[each.name for each in tills]} have it")
            return
        if self.logs[_KEEPER].end:
            self.fail("a tree keeps its workflow running", str(self.logs[_KEEPER].end))
        found = (
            Record.read(row) for _, row in rows.each_with_prefix(self.record.store, rows.SCHEDULES)
        )
        if (stored := {each.name: each.spec for each in found}) != tills[0].schedules:
            self.fail("schedules are as the file says", f"{tills[0].name} has left {stored}")
