"""Workers that lease a queue's attempts through any process, and that die or freeze with them.

They make a worker's two calls, miss some of the answers, and stand in for its threads. They ask
only while work waits, so that the world can come to rest. `streams` checks what they write.
"""

from __future__ import annotations

import contextlib
import types

from aion_actors.model.codec import encode
from aion_actors.model.failures import encode_failure
from aion_actors.model.headers import read_headers
from aion_actors.protocol.leases import Offer, Raised, Report
from tests.simulation import internals
from tests.simulation.callers import UNSURE
from tests.simulation.tasks import Task, sleep
from tests.simulation.workflows import LEASED, LEASED_VARIANTS, Declined, outcome_of, work

WORKER_FAULTS = ("worker dies", "worker freezes", "worker gives back")
LATE = "a late report is dropped"
ONCE = "a ticket goes to one worker"


class Worker:
    """`given` has the tickets that any worker has got."""

    def __init__(self, world, rng, name, given):
        self._given = given
        self._world, self._rng, self._is_asking = world, rng, False
        names = [each.name for each in LEASED_VARIANTS.values()]
        self._offer = Offer(name, [LEASED], names, rng.choice((1, 3)))
        self._tickets, self._faults_left = set(), rng.choice((0, 3, 6))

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
        if not self._faults_left or self._rng.random() < 0.5:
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
        world, rng, lease = self._world, self._rng, _Lease(self._world, task, asked)
        ((job,), _), note_end = work.signature.unpack(task.input_data), lambda: None
        world.trace("%s runs attempt %s of %s", self._offer.name, task.attempt, job)
        if task.ticket in self._given:
            world.fail(ONCE, f"{self._offer.name} has been given {task} again")
        self._given.add(task.ticket)
        is_current, headers = False, read_headers(task.headers_data)
        for host, attempt in lease.holders():
            world.working, is_current = host, host.is_current(task.workflow_id)
            world.record.attempt_began(
                job, types.SimpleNamespace(**task._asdict(), headers=headers)
            )
            note_end = world.queue_checks.body_began(host, attempt, lease.is_sure)
        writes = world.streams.some_writes(task.idempotency_key, is_current)
        writes = [(name, encode(value)) for name, value in writes]
        fault = self._some_fault()
        for _ in range(rng.choice((0, 1, 1, 6))):
            await self._report(lease, writes[: lease.writes_heard + rng.randrange(3)])
            await sleep(world, rng.choice((0.01, task.lease_seconds / 3)))
        if fault == "worker freezes":
            await sleep(world, task.lease_seconds * rng.choice((0.9, 1.1, 2, 4)))
        note_end()
        if fault != "worker dies":
            outcome = ("returned", None) if fault == "worker gives back" else _outcome(job, task)
            while (is_wanted := await self._report(lease, writes, outcome)) is None:
                await sleep(world, 0.5)
            world.reached[f"worker: a result was {'taken' if is_wanted else 'dropped'}"] += 1
        self._tickets.discard(task.ticket)

    async def _report(self, lease, writes, outcome=None):
        """One that is sure to be late has a wrong result, which its workflow would notice."""
        world, task, first = self._world, lease.task, lease.writes_heard
        sent, is_late = world.clock.monotonic(), not lease.holders()
        if is_late:
            outcome = outcome and ("result", encode("late"))
            world.reached["worker: a late write"] += len(writes) > first
        news = {"first_write": first, "writes": writes[first:], "outcome": outcome}
        report = Report(task.workflow_id, task.ticket, **news)
        (is_wanted,) = await self._call("report", [LEASED], [report], 1) or [None]
        if is_wanted and is_late:
            world.fail(LATE, f"{report} was wanted")
        if is_wanted is None or self._rng.random() < 0.3:
            world.reached["worker: an answer was lost"] += 1
            return None
        lease.writes_heard = len(writes)
        if is_wanted and lease.is_sure():
            lease.renewed = sent
        return is_wanted


class _Lease:
    def __init__(self, world, task, renewed):
        self._world, self.task, self.renewed, self.writes_heard = world, task, renewed, 0

    def is_sure(self):
        return self._world.clock.monotonic() < self.renewed + self.task.lease_seconds

    def holders(self):
        """The node that still has the attempt, if one does, and the attempt."""
        found = ((host, host.machine.attempt_with(self.task.ticket)) for host in self._world.hosts)
        return [(host, attempt) for host, attempt in found if attempt is not None]


def _outcome(job, task):
    try:
        return "result", encode(outcome_of(job, task.attempt))
    except Declined as failure:
        return "failure", encode_failure(failure, internals.DEFAULT_LIMITS)
    except OSError:
        return "error", Raised("OSError", job, classes=["builtins:OSError"])
