"""Debounced starts and held signals under the simulator's faults, with checks of their own.

Each debounced call carries a keyed signal, which shows in the history what run has taken it.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from typing import ClassVar
from unittest import mock

import aion_actors as aion
from aion_actors import events
from aion_actors.history import rows
from tests.simulation import audit, hosts, internals
from tests.simulation.cluster import Cluster
from tests.simulation.seeds import is_clustered
from tests.simulation.tasks import Died, Task, sleep
from tests.simulation.world import World

_UNSURE = (Died, aion.Closed, aion.StoreError, aion.NoEngine)
_PAUSES = (0, 0, 0.001, 0.1, 0.5, 2)
# Longer than all the jumps of a seed's clock together.
_LONG = "1000w"


@aion.workflow
async def job(ctx, label, seconds):
    await ctx.sleep(seconds)
    return label


@aion.workflow
async def listener(ctx):
    return [await ctx.receive("note") for _ in range(3)]


class _Commits:
    """What the world needs of a `Record`, whose checks are for other programs."""

    def __init__(self, store):
        self.store, self.commits, self.shards_with_mail, self.histories = store, 0, set(), {}

    def written(self, commit, handle):
        self.commits += 1
        shards = range(self.store.shard_count)
        self.shards_with_mail = {each.shard for each in self.store.inboxes(shards, 10**6)}

    def published(self, event):
        pass


class Scenario:
    """A world with its own `workflows`, callers and checks, under the usual faults."""

    def __init__(self, seed, trace):
        super().__init__(seed, trace)
        self.record = _Commits(self.record.store)
        self.streams.written = lambda commit: None
        # A run that these stall would wait for a retry, which nobody here makes.
        self.plan.other_faults = [each for each in self.plan.other_faults if "kill" not in each]
        self._repeated = set()

    def run(self):
        with (
            mock.patch.object(hosts, "WORKFLOWS", self.workflows),
            mock.patch.object(audit, "check_rows"),
        ):
            super().run()

    def _storm(self):
        for is_engine in [True] * self.plan.engines + [False] * self.plan.clients:
            self._boot_after(self.rng.choice((0, 0, 0.3, 3)), is_engine)
        self._begin_callers()
        self._run_until_at_rest()

    def _replay_everything(self):
        pass

    async def _insist(self, label, call):
        """Repeat it, from whichever process is there, until it is acknowledged."""
        await sleep(self, self.rng.choice(_PAUSES))
        while True:
            if open_hosts := [each for each in self.hosts if each.takes_calls]:
                host = self.rng.choice(open_hosts)
                self.trace("%s from %s", label, host.name)
                with contextlib.suppress(*_UNSURE):
                    return await call(host.machine.verbs)
                self._repeated.add(label)
            await sleep(self, 0.5)


class _Starts(Scenario):
    workflows: ClassVar = {"job": job, "listener": listener}

    def _begin_callers(self):
        self._calls, self._results = defaultdict(list), {}
        for name in "abc":
            Task(self, self._debounce(name))
        Task(self, self._hold())

    def _calm(self):
        store = self.record.store
        if not all(task.done for task in self.tasks):
            self.fail("every caller is answered", "all is at rest, and a caller still waits")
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
            args = (rng.choice((job, "job")), label, rng.choice(_PAUSES))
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
        await sleep(self, self.rng.choice(_PAUSES))
        if any(
            each.takes_calls and each.machine.verbs._gateway is run._gateway for each in self.hosts
        ):
            with contextlib.suppress(*_UNSURE):
                self._results[label] = await run.result()

    async def _hold(self):
        def signal(id, note, hold):
            return self._insist(note, lambda verbs: verbs.signal(id, "note", note, note, hold))

        await signal("never", "expires", 1)
        await signal("held", "first", _LONG)
        await signal("held", "second", _LONG)
        await self._insist("start", lambda verbs: verbs.start(listener, id="held"))
        await signal("held", "late", None)


class _World(_Starts, World):
    pass


class _Cluster(_Starts, Cluster):
    pass


def _notes(run):
    return [each.payload for each in run.events if type(each) is events.SignalReceived]


def simulate(seed, trace=None):
    """Return the world once the seed has run. Its `failure` is the check that failed first."""
    world = (_Cluster if is_clustered(seed) else _World)(seed, trace)
    world.run()
    return world
