"""The code of a real `Worker`, in each client's process, with simulated threads.

Those processes die, freeze and stop like any other. `workers` has the engine's side under queues'
limits; here the checks are of what a worker does with its attempts.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from typing import ClassVar
from unittest import mock

import aion_actors as aion
from aion_actors import events
from aion_actors.protocol.leases import Offer
from aion_actors.workers import serving
from aion_actors.workers.leased_attempt import Provisions
from aion_actors.workflow.interception import Interceptors
from tests.simulation import streams
from tests.simulation.hosts import Host
from tests.simulation.interceptors import Unruly
from tests.simulation.scenario import Scenario
from tests.simulation.tasks import Died, Task, sleep
from tests.simulation.workflows import Declined, Stage

OWN = "a step has the result and the items of one body"
ROOM = "a worker keeps to its concurrency"
TOLD = "a body hears that it is not wanted"
DRAINED = "a worker that stops finishes what it has"
_QUEUE = "served"
_MOST_LOOKS = 40


@aion.activity(queue=_QUEUE, retry=aion.Retry(20, initial=0.1, factor=1, jitter=False))
def serve(mode):
    """`_Body` makes its later writes, and takes its time."""
    attempt, world = aion.current_activity(), Stage.world
    body = world.body
    body.mode = mode
    if dict(attempt.headers) != {"of": attempt.workflow_id}:
        world.fail("headers follow a run", f"{attempt.workflow_id} has {dict(attempt.headers)}")
    attempt.heartbeat(body.number)
    if mode == "flaky" and attempt.attempt == 1:
        raise OSError(mode)
    if mode == "declined":
        raise Declined(mode)
    return body.number


@aion.workflow
async def served(ctx, modes):
    async def step(mode):
        with contextlib.suppress(Declined, TimeoutError):
            async with ctx.timeout(1 if mode == "endless" else None):
                await ctx.run(serve, mode)

    await ctx.gather(*map(step, modes))


class Serving(Scenario):
    workflows: ClassVar = {"served": served}
    jump_seconds = (0.01, 0.6, 3, 100)

    def __init__(self, seed, trace):
        super().__init__(seed, trace)
        self.plan.clients = self.rng.choice((1, 2))
        self.plan.other_faults.append("worker freezes")
        self.queues.declared = {_QUEUE: aion.Queue(_QUEUE, workers=True)}
        self.queue_checks.written = lambda commit, added: None
        self.bodies, self.body, self.is_over = [], None, False
        self.losses_left = self.rng.choice((0, 3, 6))

    def new_host(self, name, is_engine):
        return super().new_host(name, True) if is_engine else _Worker(self, name, is_engine=False)

    def _cause(self, fault, host):
        if fault != "worker freezes":
            return super()._cause(fault, host)
        if host.is_engine:
            return None
        host.frozen = True
        self.after(self.rng.choice((0.5, 1.9, 2.1, 5)), lambda: setattr(host, "frozen", False))
        return host.name

    def _begin_callers(self):
        modes = ("ok", "ok", "ok", "flaky", "declined", "endless")
        self._modes = {id: self.rng.choices(modes, k=self.rng.randint(1, 3)) for id in "xy"}
        Task(self, self._operate())

    async def _operate(self):
        for id, modes in self._modes.items():
            options = {"id": id, "headers": {"of": id}}
            await self._insist(id, lambda v, m=modes, o=options: v.start(served, m, **o))
        await self._until(lambda: all(self._status(id) == "completed" for id in self._modes))
        await self._until(lambda: not any(each.is_running for each in self.bodies))
        self.is_over = True
        for host in [each for each in self.hosts if not each.is_engine]:
            Task(self, host.stop_serving())

    def _check_end(self):
        for id in self._modes:
            items = defaultdict(list)
            for ordinal, *item in streams.standing(streams.entries_in(self.record.store, id, "s")):
                items[ordinal].append(item)
            for event in self._history(id):
                if type(event) is events.ActivityCompleted:
                    body = self.bodies[event.result]
                    wanted = [[body.number, index] for index in range(body.writes)]
                    is_own = body.attempt.workflow_id == id and not body.was_cancelled
                    if not is_own or items[body.attempt.idempotency_key] != wanted:
                        self.fail(OWN, f"{id} has {event} and {dict(items)}, and wrote {wanted}")
                    self.reached["real worker: a result"] += 1


class _Worker(Host):
    """A client that serves the queue, as `aion.Worker` does."""

    _serving = None
    _is_draining = False

    async def open(self):
        await super().open()
        world, machine = self.world, self.machine
        if not (self.dead or self.closing or world.is_over):
            self.offer = Offer(self.name, [_QUEUE], ["serve"], world.rng.choice((1, 2, 4)))
            provisions = Provisions(interceptors=Interceptors([Unruly(world, world.rng)]))
            with mock.patch.object(serving, "ThreadPool", lambda _, name, __: _Pool(self, name)):
                self._serving = serving.Serving(
                    machine._scheduler, machine.work, self.offer, {"serve": serve}, provisions
                )
            self._serving.notify()

    async def stop_serving(self):
        served, self._serving = self._serving, None
        with contextlib.suppress(Died, aion.Closed):
            if served is None or self.dead:
                return
            self._is_draining = True
            if await self._wait_for(served.drain, self.world.plan.settings["shutdown_grace"]):
                self.world.reached["real worker: drained"] += 1
                if any(e.is_running and not e.attempt.cancelled for e in self.running_bodies()):
                    self.world.fail(DRAINED, f"{self.name} has left a body running")
            else:
                self.world.reached["real worker: gave up"] += 1
                await self._wait_for(served.give_up, 5)
            self.machine.post(served.close)
            self._is_draining = False

    def stop(self):
        """A worker closes its client only once it has drained."""
        return not self._is_draining and super().stop()

    def lose_at_times(self, what):
        world = self.world
        if world.losses_left and world.rng.random() < 0.25:
            world.losses_left -= 1
            world.reached[f"fault: a worker's {what} is lost"] += 1
            raise TimeoutError(f"its {what} was lost")

    def running_bodies(self):
        return [each for each in self.world.bodies if each.host is self and each.is_running]

    async def _wait_for(self, function, seconds):
        with contextlib.suppress(TimeoutError):
            await self.machine._gateway.call(function, timeout_seconds=seconds)
            return True
        return False

    async def _close(self):
        await self.stop_serving()
        if not self.dead:
            await super()._close()


class _Pool:
    def __init__(self, host, name):
        self._host, self._is_for_bodies = host, name == "aion-activity"

    def run(self, function, done):
        if self._is_for_bodies:
            return _Body(self._host, function, done)
        return Task(self._host.world, self._call(function, done))

    async def _call(self, function, done):
        """The transport's methods are coroutines here. A call or its answer may be lost."""
        host = self._host
        try:
            host.lose_at_times("call")
            outcome = await function(), None
            host.lose_at_times("answer")
        except (aion.AionError, TimeoutError) as error:
            outcome = None, error
        except Died:
            return
        if not host.dead:
            host.machine.post(done, *outcome)

    def close(self):
        pass


class _Body:
    def __init__(self, host, function, done):
        self.host, self.attempt, self.mode = host, function.__self__, None
        self._has_begun = self._has_ended = self._is_withdrawn = self.was_cancelled = False
        self.writes = host.world.rng.choice((0, 1, 3))
        Task(host.world, self._run(function, done))

    is_running = property(lambda self: self._has_begun and not (self._has_ended or self.host.dead))

    def abandon(self):
        self._is_withdrawn = not self._has_begun
        return self._is_withdrawn

    async def _pause(self, *seconds):
        await sleep(self.host.world, self.host.world.rng.choice(seconds))
        while self.host.frozen and not self.host.dead:
            await sleep(self.host.world, 0.1)
        return not self.host.dead

    async def _run(self, function, done):
        host, world, attempt = self.host, self.host.world, self.attempt
        if not await self._pause(0, 0, 0.01, 0.5) or self._is_withdrawn:
            return
        self._has_begun, self.number, world.body = True, len(world.bodies), self
        world.bodies.append(self)
        world.trace("%s runs body %s for %s", host.name, self.number, attempt.workflow_id)
        if sum(not e.attempt.cancelled for e in host.running_bodies()) > host.offer.concurrency:
            world.fail(ROOM, f"{host.name} has too many bodies")
        outcome = function()
        for index in range(self.writes):
            if await self._pause(0, 0.01, 0.3, 1):
                attempt.stream("s").write([attempt.idempotency_key, self.number, index])
        if self.mode == "endless":
            await self._wait_to_be_told()
        await self._pause(0, 0, 0.1, 3)
        self._has_ended, self.was_cancelled = True, attempt.cancelled
        if not host.dead:
            host.machine.post(done, outcome, None)

    async def _wait_to_be_told(self):
        world, looks = self.host.world, itertools.count()
        while not self.attempt.cancelled and await self._pause(0.5):
            is_unwanted = world._status(self.attempt.workflow_id) == "completed"
            if is_unwanted and next(looks) > _MOST_LOOKS:
                world.fail(TOLD, f"body {self.number} still runs on {self.host.name}")
                return
        world.reached["real worker: a body was cancelled"] += self.attempt.cancelled
