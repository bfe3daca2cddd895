"""A small world for one feature: its own workflows, callers and checks, under the usual faults."""

from __future__ import annotations

import contextlib
from unittest import mock

import aion_actors as aion
from tests.simulation import audit, hosts, internals
from tests.simulation.tasks import Died, Task, sleep

UNSURE = (Died, aion.Closed, aion.StoreError, aion.NoEngine)
PAUSES = (0, 0, 0.001, 0.1, 0.5, 2)
# Longer than a seed's faults can hold things up, if its clock jumps by 100 s at most.
_MOST_SECONDS = 5000


class _Commits:
    """What the world needs of a `Record`, whose checks are for other programs."""

    def __init__(self, world, store):
        self._world, self.store, self.commits, self.shards_with_mail = world, store, 0, set()
        self.histories, self.observations = {}, {}

    def written(self, commit, handle):
        self.commits += 1
        if internals.touches_inbox(commit):
            shards = range(self.store.shard_count)
            self.shards_with_mail = {each.shard for each in self.store.inboxes(shards, 10**6)}
        self._world.written(commit)

    def published(self, event):
        pass


class Scenario:
    """Mixed into a `World` or a `Cluster`.

    A subclass has `workflows`, starts its tasks in `_begin_callers`, and checks the store in
    `_check_end`, once all is at rest.
    """

    def __init__(self, seed, trace):
        super().__init__(seed, trace)
        self.record = _Commits(self, self.record.store)
        self.streams.written = lambda commit: None
        self.interceptors.is_on = False
        self._repeated = set()

    def run(self):
        with (
            mock.patch.object(hosts, "WORKFLOWS", self.workflows),
            mock.patch.object(audit, "check_rows", lambda world: None),
        ):
            super().run()

    def written(self, commit):
        """It has just reached the store."""

    def _storm(self):
        for is_engine in [True] * self.plan.engines + [False] * self.plan.clients:
            self._boot_after(self.rng.choice((0, 0, 0.3, 3)), is_engine)
        self._begin_callers()
        self._run_until_at_rest()

    def _calm(self):
        for _ in range(self.plan.most_faults + 1):
            self._before_retries()
            if not (stalled := internals.ids_with_status(self.record.store, "stalled")):
                break
            for id in stalled:
                Task(self, self._revive(id))
            self._run_until_at_rest()
        if stalled:
            self.fail("every run ends", f"{stalled} stall again and again")
        elif not all(task.done for task in self.tasks):
            self.fail("every caller is answered", "all is at rest, and a caller still waits")
        else:
            self._check_end()

    def _before_retries(self):
        """Put right whatever has stalled a run and would only stall it again."""

    def _history(self, id):
        """The events of all its runs that are stored."""
        if self.record.store.head(id) is None:
            return []
        return internals.stored_events(self.record.store, id)

    def _status(self, id):
        return getattr(internals.read_stream(self.record.store, id), "status", None)

    async def _until(self, is_met, check="every run ends"):
        """Wait, where the world cannot come to rest, and retry the runs that stall meanwhile."""
        for _ in range(_MOST_SECONDS):
            if is_met():
                return
            for id in internals.ids_with_status(self.record.store, "stalled"):
                await self._revive(id)
            await sleep(self, 1)
        self.fail(check, f"after {_MOST_SECONDS} s, it is still waited for")

    async def _revive(self, id):
        async def retry(verbs):
            if self._status(id) == "stalled":
                with contextlib.suppress(aion.RetryRefused, aion.WorkflowNotFound):
                    await (await verbs.get(id)).retry()

        await self._insist(f"retry {id}", retry)

    def _replay_everything(self):
        pass

    async def _insist(self, label, call):
        """Repeat it, from whichever process is there, until it is acknowledged."""
        await sleep(self, self.rng.choice(PAUSES))
        while True:
            if open_hosts := [each for each in self.hosts if each.takes_calls]:
                host = self.rng.choice(open_hosts)
                self.trace("%s from %s", label, host.name)
                with contextlib.suppress(*UNSURE):
                    return await call(host.machine.verbs)
                self._repeated.add(label)
            await sleep(self, 0.5)
