"""Runs that expire or are deleted, while callers wait for them, retry them and reuse their ids."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from typing import ClassVar

import aion_actors as aion
from aion_actors import events
from aion_actors.history import rows
from tests.simulation import internals
from tests.simulation.followed import Followed
from tests.simulation.tasks import Task, sleep

_KINDS = ("sleep", "tag", "write", "child", "continue", "continue")
_OF_RUNS = (
    *(rows.TIMERS, rows.WORK, rows.INDEX, rows.JOINERS, rows.RUNS_OF_TYPE),
    *(rows.ATTRIBUTE_INDEX, rows.ENDED, rows.OWNED, rows.CHILDREN, rows.DEFERRED),
)
# A node of a cluster may go a minute between two looks.
_LOOK_SECONDS = 65
_HOUR_MICROSECONDS = 3600 * 10**6


@aion.workflow
async def errand(ctx, label, kinds):
    for place, kind in enumerate(kinds):
        if kind == "continue":
            ctx.continue_as_new(label, kinds[place + 1 :])
        elif kind == "sleep":
            await ctx.sleep(2)
        elif kind == "tag":
            ctx.set_attributes(label=label)
        elif kind == "write":
            ctx.stream("s").write(label)
        elif kind == "child":
            await ctx.spawn(errand, label, ["tag"])
        elif kind == "receive":
            await ctx.receive("note")
        else:
            await ctx.sleep(0.1)
            raise aion.Failure(label)
    return label


class Retention(Followed):
    workflows: ClassVar = {"errand": errand}
    # A cluster with a retention is never idle, so waiting out a longer one would cost too much.
    jump_seconds = (0.01, 0.6, 3, 100)

    def __init__(self, seed, trace):
        super().__init__(seed, trace)
        self._seconds = self.plan.policy["retention"] = self.rng.choice((None, 0, 1, 1, 5, 20))
        # By id: the calls of `delete` that may still take effect, and the removals so far.
        self._deletes, self._removals = Counter(), Counter()
        self._labels, self._engines = map(str, itertools.count()), []
        # When the wall clock last leapt ahead, and the hosts that were up.
        self._leap = 0, []

    def new_host(self, name, is_engine):
        host = super().new_host(name, is_engine)
        self._engines += [host] * is_engine
        return host

    def _storm(self):
        for is_engine in [True] * self.plan.engines + [False] * self.plan.clients:
            self._boot_after(self.rng.choice((0, 0, 0.3, 3)), is_engine)
        users = [Task(self, self._use(id)) for id in "xyz"[: self.rng.randint(1, 3)]]
        self.run_until(lambda: all(each.done for each in users))

    async def _use(self, id):
        """One run after another has the id."""
        rng = self.rng
        for _ in range(rng.randint(1, 2)):
            label = next(self._labels)
            kinds = [*rng.choices(_KINDS, k=rng.randint(0, 3)), "receive"]
            kinds += ["fail"] * (rng.random() < 0.3)
            try:
                await self._insist(
                    f"start {id}", lambda verbs, a=(label, kinds): verbs.start(errand, *a, id=id)
                )
            except aion.IdConflict:
                self.reached["retention: an id was still taken"] += 1
                continue
            waiter = Task(self, self._await_result(id, label))
            await self._on(id, "signal", "note", None, label)
            while not waiter.done:
                await sleep(self, 1)
                if id in self.logs and self.logs[id].is_stalled:
                    await self._revive(id)
                elif id in self.logs and not self.logs[id].end and rng.random() < 0.2:
                    await self._delete(id)
            for verb in rng.sample(("wait", "wait", "retry", "delete"), 2):
                if verb == "wait":
                    await sleep(self, rng.choice((0.9, 1, 5)))
                elif verb == "retry":
                    with contextlib.suppress(aion.RetryRefused):
                        await self._on(id, "retry")
                else:
                    await self._delete(id)

    async def _on(self, id, verb, *args):
        async def call(verbs):
            removals = self._removals[id] - (id not in self.logs)
            try:
                with contextlib.suppress(aion.NotRunning):
                    await getattr(await verbs.get(id), verb)(*args)
                    self.reached[f"retention: {verb}"] += 1
                    return True
            except aion.WorkflowNotFound:
                if self._removals[id] == removals:
                    self.fail("a kept run is found", f"{verb} did not find {id}")

        return await self._insist(f"{verb} {id}", call)

    async def _await_result(self, id, label):
        async def wait(verbs):
            log, faults = self.logs.get(id), self.count_faults()
            run, is_waiting = await verbs.get(id), []
            # By then the request has reached the run's owner, unless something has gone wrong.
            self.after(0.5, lambda: is_waiting.append(log and not log.end))
            try:
                return await run.result()
            except aion.WorkflowFailed as error:
                return str(error.failure)
            except aion.WorkflowStalled:
                raise aion.NoEngine("it is asked for again") from None
            except aion.WorkflowNotFound:
                if any(is_waiting) and not faults + self.count_faults():
                    self.fail("a waiting caller gets the outcome", f"{id} was not found")
                raise

        with contextlib.suppress(aion.WorkflowNotFound):
            if (outcome := await self._insist(f"result {id}", wait)) != label:
                self.fail("a result is its own run's", f"{id} gave {outcome} for {label}")

    async def _delete(self, id):
        async def delete(verbs):
            log, removals = self.logs.get(id), self._removals[id]
            was_open, run = log and not log.end, await verbs.get(id)
            self._deletes[id] += 1
            try:
                await run.delete()
            except aion.StillRunning:
                self.reached["retention: an open run was not deleted"] += 1
                if not was_open and not self._repeated:
                    self.fail("an ended run can be deleted", id)
            except aion.WorkflowNotFound:
                pass
            else:
                self.reached["retention: delete"] += 1
                if self._removals[id] == removals:
                    self.fail("nothing leaves before its commit", f"{id} is not deleted")
            self._deletes[id] -= 1

        with contextlib.suppress(aion.WorkflowNotFound):
            await self._insist(f"delete {id}", delete)

    def _cause(self, fault, host):
        before, what = self.clock.offset_microseconds, super()._cause(fault, host)
        if self.clock.offset_microseconds - before > 99e6:
            self._leap = self.clock.elapsed_microseconds, list(self.hosts)
        return what

    def _has_expired(self, end):
        age = self.latest_wall_microseconds() - end.recorded_microseconds
        leapt_at, hosts = self._leap
        is_recent = self.clock.elapsed_microseconds < leapt_at + _HOUR_MICROSECONDS
        # An engine that was up at a leap ahead does not count it yet.
        all_were_up = all(each in hosts for each in self._engines)
        if is_recent and all_were_up and not self.reached["fault: wall clock set back"]:
            self.reached["retention: a leap was ignored"] += 1
            age -= 100e6
        return self._seconds is not None and age >= self._seconds * 1e6

    def on_removal(self, log):
        self._removals[log.id] += 1
        if log.end is None:
            self.fail("an open run is kept", f"{log.id} was removed")
        elif not self._deletes[log.id]:
            self.reached["retention: expired"] += 1
            if not self._has_expired(log.end):
                self.fail("a run is kept for its retention", f"{log.id} went after {log.end}")

    def written(self, commit):
        super().written(commit)
        for id in "xyz":
            if id in self.logs and commit.trims:
                self._check_kept(self.logs[id])

    def _check_kept(self, log):
        """Only runs that have continued as new, and have expired since, may have lost events."""
        # If the clock was set far back, the last run's end shows that those before it are older.
        all_have_expired = log.end is not None and self._has_expired(log.end)
        closings = log.of(events.WorkflowContinuedAsNew)
        kept = [each for each in closings if all_have_expired or self._has_expired(each)]
        first = internals.stored_runs(self.record.store, log.id, earlier=True)[0].started.seq
        self.reached["retention: a closed run expired"] += first > 1
        if first > (kept[-1].seq if kept else 0) + 1:
            self.fail("a run is kept for its retention", f"{log.id} begins at event {first}")

    def _is_planned_failure(self, text, error):
        is_planned = ") has failed" in text and type(error) is aion.Failure
        return is_planned or super()._is_planned_failure(text, error)

    def _calm(self):
        self.stop_faults()
        closer = Task(self, self._end_all())
        self.run_until(lambda: closer.done)
        if self._seconds is not None:
            if any(self.reached[f"fault: wall clock set {way}"] for way in ("back", "forward")):
                self.clock.elapsed_microseconds += 3 * _HOUR_MICROSECONDS
            # An engine may take 100 s to come back, and need several tries.
            if not self.run_for(self._seconds + 500 + _LOOK_SECONDS, lambda: not self.logs):
                self.fail("an expired run goes", f"{list(self.logs)} are still there")
        self.run_for(_LOOK_SECONDS, lambda: not self.record.shards_with_mail)
        if not all(task.done for task in self.tasks):
            self.run_for(200, lambda: all(task.done for task in self.tasks))
        for table in _OF_RUNS:
            if left := list(rows.each_with_prefix(self.record.store, table)):
                self.fail("a deleted run leaves nothing", str(left))

    async def _end_all(self):
        while waiting := [each for each in self.logs.values() if not each.end]:
            for log in waiting:
                await (
                    self._revive(log.id) if log.is_stalled else self._on(log.id, "signal", "note")
                )
            await sleep(self, 3)
        for id in list(self.logs) if self._seconds is None else ():
            await self._delete(id)
