"""Workflows and activities that write past ``max_stream_bytes``, until an operator raises it."""

from __future__ import annotations

from typing import ClassVar

import aion_actors as aion
from tests.simulation import internals, streams
from tests.simulation.scenario import Scenario
from tests.simulation.tasks import Task, sleep

LIMIT = "streams keep to their limit"
WHOLE = "a full stream loses nothing"
_PADDING = "." * 300
_HIGHER = 10**6


@aion.activity
def write_some(place, count):
    for index in range(count):
        aion.current_activity().stream("s").write([place, index, _PADDING])


@aion.workflow
async def writer(ctx, parts):
    for place, (is_activity, count) in enumerate(parts):
        if is_activity:
            await ctx.run(write_some, place, count)
            continue
        for index in range(count):
            ctx.stream("s").write([place, index, _PADDING])
        await ctx.sleep(0.1)


class FullStreams(Scenario):
    workflows: ClassVar = {"writer": writer}

    def __init__(self, seed, trace):
        super().__init__(seed, trace)
        self.streams.some_writes = lambda key, is_current: []
        self.plan.settings["max_stream_bytes"] = self.rng.choice((1024, 1500, 2500))
        self._limits = {}

    def new_host(self, name, is_engine):
        host = super().new_host(name, is_engine)
        self._limits[host] = self.plan.settings["max_stream_bytes"]
        return host

    def _begin_callers(self):
        rng = self.rng
        self._parts = {
            id: [(rng.random() < 0.5, rng.choice((1, 2, 4))) for _ in range(rng.randint(2, 5))]
            for id in "xy"
        }
        for id, parts in self._parts.items():
            Task(self, self._insist(id, lambda v, id=id, p=parts: v.start(writer, p, id=id)))

    def written(self, commit):
        most = max(self._limits.values())
        for each in commit.appends:
            items = streams.entries_in(self.record.store, each.workflow_id, "s")
            size = sum(len(_PADDING) + 50 for item in items if type(item) is aion.StreamItem)
            if size > most:
                self.fail(LIMIT, f"{each.workflow_id} has over {size} bytes, and may have {most}")

    def _before_retries(self):
        """No retry is needed for a run to go on in an engine that has a higher limit."""
        if full := self._full():
            self.reached["stream: full"] += len(full)
            self.plan.settings["max_stream_bytes"] = _HIGHER
            Task(self, self._restart_engines())
            self._run_until_at_rest()
            if full := self._full():
                self.fail(WHOLE, f"{full} do not go on under a higher limit")

    def _full(self):
        stalled = internals.ids_with_status(self.record.store, "stalled")
        reasons = {id: [getattr(e, "reason", None) for e in self._history(id)] for id in stalled}
        return [id for id in stalled if "max_stream_bytes" in [*filter(None, reasons[id])][-1]]

    async def _restart_engines(self):
        while behind := [e for e in self.hosts if e.is_engine and self._limits[e] < _HIGHER]:
            self.restart(behind[0])
            await sleep(self, 0.5)

    def may_stall(self, reason):
        return "max_stream_bytes" in reason or super().may_stall(reason)

    def _check_end(self):
        for id, parts in self._parts.items():
            kept = streams.standing(streams.entries_in(self.record.store, id, "s"))
            wanted = [[at, index] for at, (_, count) in enumerate(parts) for index in range(count)]
            if self._status(id) != "completed" or [each[:2] for each in kept] != wanted:
                self.fail(WHOLE, f"{id} is {self._status(id)} with {[each[:2] for each in kept]}")
