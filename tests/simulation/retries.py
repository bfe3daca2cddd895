"""Runs that fail in every way until a cause is put right, and operators who retry them."""

from __future__ import annotations

import contextlib
import itertools
from typing import ClassVar

import aion_actors as aion
from aion_actors import events
from tests.simulation import internals
from tests.simulation.followed import Followed
from tests.simulation.tasks import Task, sleep
from tests.simulation.workflows import Stage

ROOT = "root"
_LEAVES = ("work", "work", "flaky", "flaky", "sleep", "call", "own failure", "timeout", "saga")
_ROUNDS = 40


@aion.activity(retry=aion.Retry(2, initial=0.1, jitter=False))
def labour(name, is_flaky):
    Stage.world.began(name, aion.current_activity())
    if is_flaky and name in Stage.world.broken:
        raise OSError(name)
    return name


class Clerk(aion.Entity):
    async def handle_call(self, ctx, name):
        await ctx.sleep(0.5)
        return name


async def _take(ctx, kind, name, parts):
    if kind in ("work", "flaky"):
        return await ctx.run(labour, name, kind == "flaky")
    if kind == "call":
        return await ctx.entity(Clerk, "clerk").call(name)
    if kind == "receive":
        return await ctx.receive("note", timeout=2)
    if kind == "timeout":
        async with ctx.timeout(2):
            await ctx.run(labour, name, False)
    elif kind == "saga":
        async with ctx.saga() as saga:
            saga.undo(labour, f"undo {name}", False)
            await ctx.run(labour, name, True)
    elif kind == "child":
        await ctx.spawn(project, parts, id=name)
    elif kind == "gather":
        await ctx.gather(*(_take(ctx, *each) for each in parts))
    else:
        await ctx.sleep(1)
        if kind == "own failure" and name in Stage.world.broken:
            raise aion.Failure(name)
    return name


@aion.workflow
async def project(ctx, steps):
    Stage.world.drew(ctx.workflow_id, (ctx.run_id, ctx.random.random(), ctx.now()))
    return [await _take(ctx, *each) for each in steps]


class Retries(Followed):
    workflows: ClassVar = {"project": project, "Clerk": Clerk}

    def __init__(self, seed, trace):
        super().__init__(seed, trace)
        # In the other seeds, a plain retry of the first run has to be enough.
        self._meddles = self.rng.random() < 0.5
        self.broken, self._notes, self._keys, self._drawn = [], [], {}, {}
        self._names = (f"s{number}" for number in itertools.count())
        self._steps = self._some_steps(2)
        for _ in range(self.rng.choice((0, 0, 1, 2))):
            self._steps.insert(self.rng.randint(0, len(self._steps)), ["receive", "", []])
        for step in self._steps:
            if step[0] == "receive":
                step[1] = f"note{len(self._notes)}"
                self._notes.append(step[1])

    def _some_steps(self, depth, *, is_gathered=False):
        steps = []
        kinds = [*_LEAVES, *["child", "child", "gather"] * bool(depth)]
        for kind in self.rng.choices(kinds, k=self.rng.randint(1 + is_gathered, 2 + depth // 2)):
            kind = "flaky" if is_gathered and kind == "own failure" else kind
            # A plain retry is refused once an undo has run.
            kind = "work" if kind == "saga" and not self._meddles else kind
            name, is_nested = next(self._names), kind in ("child", "gather")
            parts = self._some_steps(depth - 1, is_gathered=kind == "gather") if is_nested else []
            if kind in ("flaky", "own failure", "saga"):
                self.broken.append(name)
            steps.append([kind, name, parts])
        return steps

    def _begin_callers(self):
        Task(self, self._operate())

    async def _operate(self):
        rng = self.rng
        await self._insist("start", lambda verbs: verbs.start(project, self._steps, id=ROOT))
        for _ in range(rng.randint(1, 4)):
            await sleep(self, rng.choice((0, 1, 3, 3)))
            if self.broken and rng.random() < 0.7:
                self.broken.pop(rng.randrange(len(self.broken)))
            if rng.random() < 0.4:
                await self._send_a_note()
            id = rng.choice([ROOT, *self._projects()])
            if not self._meddles or rng.random() < 0.3:
                await self._retry(id if self._meddles else ROOT)
                continue
            if rng.random() < 0.5:
                await self._on(id, rng.choice(("cancel", "terminate")))
            await self._retry(id, rng.randint(2, len(self.logs[id].events) + 1))

    def _projects(self):
        return [id for id in self.logs if not id.startswith("Clerk")]

    async def _send_a_note(self):
        """One that is acknowledged while no engine is up can still find the run ended."""
        if self._notes and await self._on(ROOT, "signal", "note", self._notes[0], self._notes[0]):
            arrived = [each.payload for each in self.logs[ROOT].of(events.SignalReceived)]
            self._notes[:] = [each for each in self._notes if each not in arrived]

    async def _on(self, id, verb, *args):
        async def call(verbs):
            with contextlib.suppress(aion.NotRunning):
                await getattr(await verbs.get(id), verb)(*args)
                return True

        return await self._insist(f"{verb} {id} {args}", call)

    async def _retry(self, id, from_seq=None):
        """Return whether it was accepted."""
        log = self.logs[id]
        end, length = log.end, len(log.events)
        try:
            await self._on(id, "retry", from_seq)
        except aion.RetryRefused as refusal:
            self.trace("refused: %s", refusal)
            self.reached["retry: refused"] += 1
            is_due = type(end) is events.WorkflowFailed and not self._meddles
            if is_due and self.logs[id].end is end:
                self.fail("a failed run can be retried", str(refusal))
            return False
        self.reached[f"retry: {'plain' if from_seq is None else 'with from_seq'}"] += 1
        kinds = {type(each) for each in self.logs[id].events[length:]}
        if not kinds & {events.WorkflowRetried, events.WorkflowRevived}:
            self.fail("nothing leaves before its commit", f"no retry of {id} is recorded")
        return True

    def drew(self, id, drawn):
        # A start that was not committed may have been made with another seed.
        is_stored = id in self.logs and drawn[0] == self.logs[id].events[0].run_id
        if is_stored and self._drawn.setdefault(id, drawn) != drawn:
            self.fail("a retry keeps the seed and the times", f"{id} drew {drawn}")

    def began(self, name, attempt):
        id = attempt.workflow_id
        # After `from_seq`, steps are taken again, and by branches perhaps in another order.
        if self._meddles:
            return
        if self._keys.setdefault(name, attempt.idempotency_key) != attempt.idempotency_key:
            self.fail("a retry keeps the idempotency keys", name)
        if self.working.is_current(id) and name in self._done(self.logs[id]):
            self.fail("an inherited step is not run again", name)

    def _done(self, log):
        return [each.result for each in log.of(events.ActivityCompleted)]

    def on_events(self, added):
        for log, event in added:
            if type(event) is events.WorkflowRetried:
                self.reached["retry: of a child"] += log.id != ROOT
                self._check_deadlines(log, event)
                lost = [
                    each for first, last in event.abandoned for each in log.events[first - 1 : last]
                ]
                if not self._meddles and any(type(e) is events.ActivityCompleted for e in lost):
                    self.fail("an inherited step is not run again", f"{event} gives up a result")
            elif type(event) is events.WorkflowCompleted and log.id in self._projects():
                if list(event.result) != [name for _, name, _ in log.events[0].args[0]]:
                    self.fail("a retried run has the right result", f"{log.id} gave {event.result}")
                kept = internals.stored_runs(self.record.store, log.id)[0].events
                done = [each.result for each in kept if type(each) is events.ActivityCompleted]
                if len(done) != len(set(done)):
                    self.fail("an inherited step is not run again", f"{log.id} did {done}")

    def _check_deadlines(self, log, retried):
        # A recorded time can hide that the clock has stepped back.
        if not self.wall_clock_is_steady():
            return
        is_timeout = {each.ordinal: each.is_timeout for each in log.of(events.TimerStarted)}
        for ordinal, due in retried.deadlines:
            if (
                is_timeout[ordinal]
                and not self._meddles
                and due != retried.recorded_microseconds + 2e6
            ):
                self.fail("a retried timeout has its whole time", str(retried))

    def _is_planned_failure(self, text, error):
        return ") has failed" in text or super()._is_planned_failure(text, error)

    def _calm(self):
        self.broken.clear()
        for _ in range(_ROUNDS):
            if type(self.logs[ROOT].end) is events.WorkflowCompleted:
                break
            Task(self, self._put_right())
            self._run_until_at_rest()
        else:
            self.fail("every run ends", f"no retry gets past {self.logs[ROOT].events[-1]}")
        super()._calm()

    async def _put_right(self):
        """As the manual says: a child that has ended badly is retried first, with `from_seq`."""
        for id in reversed(self._projects()):
            log = self.logs[id]
            is_bad = log.end and type(log.end) is not events.WorkflowCompleted
            is_due = log.is_stalled or (is_bad and (self._meddles or id == ROOT))
            if is_due and not await self._retry(id) and self._meddles:
                await self._retry(id, 2)
        while self._notes and not self.logs[ROOT].end:
            await self._send_a_note()

    def _check_end(self):
        if left := [id for id in self._projects() if not self.logs[id].end]:
            self.fail("every run ends", str(left))
        if not self._meddles and "Clerk/clerk" in self.logs:
            calls = [each.args[0] for each in self.logs["Clerk/clerk"].of(events.UpdateRequested)]
            if len(calls) != len(set(calls)):
                self.fail("no message is sent twice", str(calls))
