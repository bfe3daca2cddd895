"""A bulk call that faults and its own callback interrupt, and that is repeated until it is done.

It is for the runs of one team. Meanwhile some runs leave the team, and some ids get a new run.
"""

from __future__ import annotations

import contextlib
from typing import ClassVar
from unittest import mock

import aion_actors as aion
from aion_actors import events
from aion_actors.model.times import to_datetime
from tests.simulation import internals
from tests.simulation.scenario import PAUSES, Scenario
from tests.simulation.tasks import Task, sleep

ONCE = "a bulk call acts on each of its runs once"
OTHERS = "a bulk call leaves other runs alone"
COUNTS = "a bulk call counts what it did"
_EFFECTS = {
    "retry": events.WorkflowRetried,
    "cancel": events.WorkflowCancelRequested,
    "terminate": events.WorkflowTerminated,
    "signal": events.SignalReceived,
    "delete": None,
}


@aion.workflow
async def waiter(ctx):
    await ctx.receive("leave")
    ctx.set_attributes(team="theirs")
    await ctx.receive("never")


@aion.workflow
async def failer(ctx):
    await ctx.sleep(0.1)
    raise aion.Failure("as it always does")


class _Impatient(Exception):
    pass


class Bulk(Scenario):
    workflows: ClassVar = {"waiter": waiter, "failer": failer}
    jump_seconds = (0.01, 0.6, 3, 100)

    def run(self):
        with mock.patch(
            "aion_actors.client.selection._RUNS_PER_PAGE", self.rng.choice((1, 2, 200))
        ):
            super().run()

    def new_host(self, name, is_engine):
        host = super().new_host(name, is_engine)
        # Its check knows nothing of ids that begin again. The seeds of `retention` have those.
        host.read_subscription = lambda: None
        return host

    def _begin_callers(self):
        rng = self.rng
        self._verb = rng.choice(list(_EFFECTS))
        self._code = failer if self._verb in ("retry", "delete") else waiter
        teams = rng.choices(("ours", "theirs"), (3, 1), k=rng.randint(2, 6))
        self._teams = {f"run{number}": team for number, team in enumerate(teams)}
        self._filters = {"attributes": {"team": rng.choice(("ours", aion.Range("o", "p")))}}
        if rng.random() < 0.5:
            self._filters["type"] = self._code
        if rng.random() < 0.5:
            self._filters["status"] = "failed" if self._code is failer else ["running", "stalled"]
        self._changed = set()
        Task(self, self._operate())

    async def _start(self, id, team, **options):
        def start(verbs):
            return verbs.start(self._code, id=id, attributes={"team": team}, **options)

        await self._insist(f"start {id}", start)

    async def _operate(self):
        rng, store = self.rng, self.record.store
        starts = [Task(self, self._start(*each)) for each in self._teams.items()]
        await self._until(lambda: all(each.done for each in starts))
        if self._code is failer:
            await self._until(lambda: all(self._status(id) == "failed" for id in self._teams))
        as_of = max(internals.read_stream(store, id).last_microseconds for id in self._teams)
        await sleep(self, 1)
        for id in rng.sample(list(self._teams), rng.randint(0, 2)):
            Task(self, self._change(id))
        for _ in range(rng.choice((1, 2))):
            while not await self._insist(self._verb, lambda verbs: self._call(verbs, as_of)):
                self.reached["bulk: interrupted by its callback"] += 1
        self.reached[f"bulk: {self._verb}"] += 1
        self.reached["bulk: repeated after a fault"] += self._verb in self._repeated

    async def _change(self, id):
        async def leave(verbs):
            with contextlib.suppress(aion.NotRunning):
                await verbs.signal(id, "leave", key="leave")

        self._changed.add(id)
        if self._code is waiter:
            await self._insist(f"{id} leaves", leave)
        else:
            await sleep(self, self.rng.choice(PAUSES))
            await self._start(id, "theirs", reuse="ended")

    async def _call(self, verbs, as_of):
        def on_progress(done, total):
            if self.rng.random() < 0.15:
                raise _Impatient

        options = self._filters | {"on_progress": on_progress}
        options |= {"as_of": to_datetime(as_of)} if self._verb == "retry" else {}
        args = ("note", None, "the key") if self._verb == "signal" else ()
        try:
            result = await getattr(verbs, f"{self._verb}_many")(*args, **options)
        except _Impatient as error:
            if "stopped after" not in "".join(getattr(error, "__notes__", ())):
                self.fail(COUNTS, "its exception does not say how far it got")
            return False
        counts = {name: getattr(result, name) for name in ("done", "refused", "skipped", "queued")}
        self.reached.update({f"bulk: a run was {name}": n for name, n in counts.items()})
        ours = [id for id, team in self._teams.items() if team == "ours"]
        if sum(counts.values()) != result.matched or result.matched > len(ours):
            self.fail(COUNTS, f"it gave {result} for {ours}")
        for id in ours if not self.record.shards_with_mail else ():
            if id not in self._changed and not self._count_effects(id):
                self.fail("nothing leaves before its commit", f"{result} has left out {id}")
        return True

    def _count_effects(self, id):
        if self._verb == "delete":
            return int(self._status(id) is None)
        return sum(map(self._is_effect, self._history(id)))

    def _is_effect(self, event):
        return type(event) is _EFFECTS[self._verb] and getattr(event, "name", "note") == "note"

    def _check_end(self):
        for id, team in self._teams.items():
            count, history = self._count_effects(id), self._history(id)
            # `as_of` goes by the clock.
            is_repeatable = self._verb == "retry" and not self.wall_clock_is_steady()
            if (count > 1 and not is_repeatable) or (
                team == "ours" and id not in self._changed and not count
            ):
                self.fail(ONCE, f"the {self._verb} of {id} was done {count} times")
            if self._verb == "delete" and count and (team == "theirs" or id in self._changed):
                self.fail(OTHERS, f"{id} was deleted")
            for event in history:
                if type(event) is events.SearchAttributesUpdated:
                    team = event.attributes["team"]
                elif team == "theirs" and self._is_effect(event):
                    self.fail(OTHERS, f"{id} has {event}")

    def _is_planned_failure(self, text, error):
        return "as it always does" in text or super()._is_planned_failure(text, error)
