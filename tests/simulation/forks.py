"""Forks at random points under the simulator's faults, with checks of their own."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from typing import ClassVar

import aion_actors as aion
from aion_actors import events
from tests.simulation import internals
from tests.simulation.scenario import Scenario
from tests.simulation.tasks import Task
from tests.simulation.workflows import Stage

_KINDS = ("work", "work", "sleep", "child", "call", "continue")


@aion.activity
def work(drawn):
    attempt = aion.current_activity()
    Stage.world.keys[attempt.idempotency_key].add((attempt.workflow_id, drawn[1]))
    return drawn


@aion.workflow
async def helper(ctx, drawn):
    await ctx.sleep(0.5)
    return drawn


class Sink(aion.Entity):
    async def handle_call(self, ctx, drawn):
        await ctx.sleep(0.5)
        return drawn


@aion.workflow
async def script(ctx, kinds):
    """Each step is given the run's identity, so that a replay under another one stalls."""
    seen = []
    for place, kind in enumerate(kinds):
        drawn = [ctx.workflow_id, str(ctx.uuid()), ctx.run_id, ctx.random.random()]
        if kind == "continue":
            ctx.continue_as_new(kinds[place + 1 :])
        elif kind == "sleep":
            await ctx.sleep(1)
        elif kind == "work":
            seen.append(await ctx.run(work, drawn) == drawn)
        elif kind == "child":
            seen.append(await ctx.spawn(helper, drawn) == drawn)
        else:
            seen.append(await ctx.entity(Sink, "sink").call(drawn) == drawn)
    return all(seen), ctx.workflow_id


class Forks(Scenario):
    workflows: ClassVar = {"script": script, "helper": helper, "Sink": Sink}

    def _begin_callers(self):
        self.keys = defaultdict(set)
        self._ids, self._terminated = [], set()
        Task(self, self._start())

    async def _start(self):
        kinds = self.rng.choices(_KINDS, k=self.rng.randint(2, 6))
        await self._insist("start", lambda verbs: verbs.start(script, kinds, id="original"))
        self._ids.append("original")
        for name in "ab":
            Task(self, self._fork_some(name))

    async def _fork_some(self, name):
        rng = self.rng
        for id in (f"{name}{number}" for number in range(rng.randint(1, 3))):
            asked = (rng.choice(self._ids), rng.choice((None, rng.randint(1, 12))), id)
            try:
                await self._fork(*asked)
            except aion.ForkRefused:
                self.reached["fork: refused"] += 1
                continue
            self._ids.append(id)
            self.reached["fork: made"] += 1
            if rng.random() < 0.3:
                await self._fork(*asked)
            if rng.random() < 0.2:
                await self._terminate(id)

    async def _fork(self, original, from_seq, id):
        async def fork(verbs):
            await (await verbs.get(original)).fork(from_seq, id)

        await self._insist(f"fork {id} of {original} from {from_seq}", fork)

    async def _terminate(self, id):
        async def terminate(verbs):
            with contextlib.suppress(aion.NotRunning):
                await (await verbs.get(id)).terminate()

        self._terminated.add(id)
        await self._insist(f"terminate {id}", terminate)

    def _is_planned_failure(self, text, error):
        return bool(self._terminated) and isinstance(error, aion.ChildFailed)

    def _check_end(self):
        store = self.record.store
        for id in set(self._ids) - self._terminated:
            (run,) = internals.stored_runs(store, id)
            end = run.events[-1]
            # A fork of a fork may wait for a child that the latter's termination has cancelled.
            is_cut_off = isinstance(getattr(end, "failure", None), aion.ChildFailed)
            is_excused = is_cut_off and self._terminated and id != "original"
            if not is_excused and list(getattr(end, "result", ())) != [True, id]:
                self.fail("each run completes as itself", f"{id} ended with {end!r}")
            self._check_inherited(id, run.events)
        steps = [each for users in self.keys.values() for each in users]
        if len(steps) != len(self.keys):
            self.fail("no two steps share a key", str(self.keys))
        if store.head("Sink/sink") is not None:
            runs = internals.stored_runs(store, "Sink/sink")
            sent = [e.args[0][1] for e in runs[0].events if type(e) is events.UpdateRequested]
            if len(sent) != len(set(sent)):
                self.fail("no message is sent twice", str(sent))

    def _check_inherited(self, id, history):
        point = next((each.seq for each in history if type(each) is events.WorkflowForked), 0)
        for each in history:
            is_inherited = type(each) is events.ActivityCompleted and each.seq < point
            if is_inherited and {(id, each.result[1])} in self.keys.values():
                self.fail("an inherited step is not run again", f"{id} ran {each!r}")
