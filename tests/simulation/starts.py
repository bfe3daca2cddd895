"""Debounced starts and held signals under the simulator's faults, with checks of their own.

Each debounced call carries a keyed signal, which shows in the history what run has taken it.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from typing import ClassVar

import aion_actors as aion
from aion_actors import events
from aion_actors.history import rows
from tests.simulation import internals
from tests.simulation.scenario import PAUSES, UNSURE, Scenario
from tests.simulation.tasks import Task, sleep

# Longer than all the jumps of a seed's clock together.
_LONG = "1000w"


@aion.workflow
async def job(ctx, label, seconds):
    await ctx.sleep(seconds)
    return label


@aion.workflow
async def listener(ctx):
    return [await ctx.receive("note") for _ in range(3)]


class Starts(Scenario):
    workflows: ClassVar = {"job": job, "listener": listener}

    def _begin_callers(self):
        self._calls, self._results = defaultdict(list), {}
        for name in "abc":
            Task(self, self._debounce(name))
        Task(self, self._hold())

    def _check_end(self):
        store = self.record.store
        for table in (rows.KEPT, rows.KEPT_TALLIES, rows.EXPECTED, rows.TIMERS):
            if left := list(rows.each_with_prefix(store, table)):
                self.fail("nothing stays kept", str(left))
        (listening,) = internals.stored_runs(store, "held")
        if (heard := _notes(listening)) != ["first", "second", "late"]:
            self.fail("held signals come first", str(heard))
        for id, labels in self._calls.items():
            self._check_runs(internals.stored_runs(store, id, earlier=True), labels)

    def _check_runs(self, runs, labels):
        taken = [_notes(run) for run in runs]
        if sorted(itertools.chain(*taken)) != sorted(labels) or not all(taken):
            self.fail("each call is taken by one run", f"{labels} were taken as {taken}")
            return
        results = [getattr(run.events[-1], "result", None) for run in runs]
        self.reached["debounce: calls shared a run"] += len(labels) > len(runs)
        for place, (notes, result) in enumerate(zip(taken, results, strict=True)):
            # A repeat replaces a kept start's arguments again, while its signal keeps its place.
            if result not in (notes[-1], *self._repeated.intersection(notes)):
                self.fail("the last arguments win", f"a run took {notes} and gave {result}")
            for label in notes:
                allowed = results[place : None if label in self._repeated else place + 1]
                if self._results.get(label, result) not in allowed:
                    self.fail("a handle has its own run", f"{label} got {self._results[label]}")

    async def _debounce(self, name):
        rng = self.rng
        for number in range(rng.randint(2, 5)):
            id, label = rng.choice("xxy"), f"{name}{number}"
            args = (rng.choice((job, "job")), label, rng.choice(PAUSES))
            options = {
                "id": id,
                "signal": ("note", label, label),
                "debounce": rng.choice((0, 0.1, 1)),
                "debounce_max": rng.choice((None, 1)),
            }
            run = await self._insist(label, lambda verbs, a=args, o=options: verbs.start(*a, **o))
            self._calls[id].append(label)
            self.reached["debounce: waited for an engine"] += not run.run_id
            Task(self, self._await_result(label, run))

    async def _await_result(self, label, run):
        await sleep(self, self.rng.choice(PAUSES))
        if any(
            each.takes_calls and each.machine.verbs._gateway is run._gateway for each in self.hosts
        ):
            try:
                self._results[label] = await run.result()
            except UNSURE:
                pass
            except aion.WorkflowStalled as stall:
                if not self.may_stall(str(stall)):
                    raise

    async def _hold(self):
        def signal(id, note, hold):
            return self._insist(note, lambda verbs: verbs.signal(id, "note", note, note, hold))

        await signal("never", "expires", 1)
        await signal("held", "first", _LONG)
        await signal("held", "second", _LONG)
        await self._insist("start", lambda verbs: verbs.start(listener, id="held"))
        await signal("held", "late", None)


def _notes(run):
    return [each.payload for each in run.events if type(each) is events.SignalReceived]
