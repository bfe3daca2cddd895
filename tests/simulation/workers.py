"""Workers that lease a queue's attempts through any process, and that die or freeze with them.

They make a worker's two calls, and stand in for its threads. They ask only while work waits, so
that the world can come to rest.
"""

from __future__ import annotations

import contextlib
import types

from aion_actors.model.codec import encode
from aion_actors.model.failures import encode_failure
from aion_actors.protocol.leases import Offer, Raised, Report
from tests.simulation import internals
from tests.simulation.callers import UNSURE
from tests.simulation.tasks import Task, sleep
from tests.simulation.workflows import LEASED, LEASED_VARIANTS, Declined, outcome_of, work

WORKER_FAULTS = ("worker dies", "worker freezes", "worker gives back")


class Worker:
    def __init__(self, world, rng, name):
        self._world, self._rng, self._is_asking = world, rng, False
        names = [each.name for each in LEASED_VARIANTS.values()]
        self._offer = Offer(name, [LEASED], names, rng.choice((1, 3)))
        self._tickets, self._faults_left = set(), rng.choice((0, 1, 4))

    def notice_work(self):
        if not self._is_asking and self._has_work():
            self._is_asking = True
            self._world.after(self._rng.choice((0, 0, 1)), lambda: Task(self._world, self._ask()))

    def _has_work(self):
        return getattr(self._world.queue_checks.records.get(LEASED), "depth", 0)

    async def _ask(self):
        world = self._world
        while self._has_work():
            asked, room = world.clock.monotonic(), self._offer.concurrency - len(self._tickets)
            tasks = room and await self._call("take", self._offer, room, 1)
            for task in tasks or ():
                self._tickets.add(task.ticket)
                Task(world, self._run(task, asked))
            await sleep(world, 0 if tasks else 0.3)
        self._is_asking = False

    def _some_fault(self):
        if not self._faults_left or self._rng.random() < 0.6:
            return None
        self._faults_left -= 1
        fault = self._rng.choice(WORKER_FAULTS)
        self._world.reached[f"fault: {fault}"] += 1
        self._world.trace("fault: %s: %s", fault, self._offer.name)
        return fault

    async def _call(self, verb, *args):
        if hosts := [each for each in self._world.hosts if each.takes_calls]:
            with contextlib.suppress(*UNSURE):
                return await getattr(self._rng.choice(hosts).machine.work, verb)(*args)
        return None

    async def _run(self, task, asked):
        world, rng, renewed = self._world, self._rng, [asked]
        ((job,), _), note_end = work.signature.unpack(task.input_data), lambda: None
        world.trace("%s runs attempt %s of %s", self._offer.name, task.attempt, job)
        for host in world.hosts:
            if (attempt := host.machine.attempt_with(task.ticket)) is not None:
                world.working = host
                world.record.attempt_began(job, types.SimpleNamespace(**task._asdict()))
                note_end = world.queue_checks.body_began(
                    host, attempt, lambda: world.clock.monotonic() < renewed[0] + task.lease_seconds
                )

        async def report(outcome=None):
            sent, news = world.clock.monotonic(), Report(task.workflow_id, task.ticket)
            reports = [news._replace(outcome=outcome)]
            (is_wanted,) = await self._call("report", [LEASED], reports, 1) or [None]
            if is_wanted and world.clock.monotonic() < renewed[0] + task.lease_seconds:
                renewed[0] = sent
            return is_wanted

        fault = self._some_fault()
        for _ in range(rng.choice((0, 1, 1, 6))):
            await report()
            await sleep(world, rng.choice((0.01, task.lease_seconds / 3)))
        if fault == "worker freezes":
            await sleep(world, task.lease_seconds * rng.choice((0.9, 1.1, 2)))
        note_end()
        if fault != "worker dies":
            outcome = ("returned", None) if fault == "worker gives back" else _outcome(job, task)
            while (is_wanted := await report(outcome)) is None:
                await sleep(world, 0.5)
            world.reached[f"worker: a result was {'taken' if is_wanted else 'dropped'}"] += 1
        self._tickets.discard(task.ticket)


def _outcome(job, task):
    try:
        return "result", encode(outcome_of(job, task.attempt))
    except Declined as failure:
        return "failure", encode_failure(failure, internals.DEFAULT_LIMITS)
    except OSError:
        return "error", Raised("OSError", job, classes=["builtins:OSError"])
