"""Versions that are loaded, routed and unloaded, and a patch that is deployed engine by engine."""

from __future__ import annotations

import contextlib
from typing import ClassVar
from unittest import mock

import aion_actors as aion
from aion_actors import events
from aion_actors.history.reading import stored_routes
from tests.simulation import hosts, internals
from tests.simulation.followed import Followed
from tests.simulation.scenario import UNSURE
from tests.simulation.tasks import Task, sleep

NAME = "order"
_KINDS = ("sleep", "sleep", "child", "continue", "change")
_VERBS = ("start", "start", "start", "route", "route", "load", "unload", "deploy")


@aion.activity
def stamp(version):
    return version


def _order(version, *, is_patched):
    """Each version gives its steps other arguments, so that no other can replay its runs."""

    async def order(ctx, kinds):
        answers = []
        await ctx.run(stamp, version)
        for place, kind in enumerate(kinds):
            if kind == "continue":
                ctx.continue_as_new(kinds[place + 1 :])
            elif kind == "child":
                await ctx.spawn(NAME, ["change"])
            elif kind == "change":
                answers.append(is_patched and ctx.patched("change"))
                await (ctx.run(stamp, "new") if answers[-1] else ctx.sleep(1))
            else:
                await ctx.sleep(3)
        return version, answers

    return aion.workflow(name=NAME, version=version)(order)


_BEFORE, _AFTER = ({v: _order(v, is_patched=each) for v in (1, 2, 3)} for each in (False, True))


class Versions(Followed):
    workflows: ClassVar = {}

    def __init__(self, seed, trace):
        super().__init__(seed, trace)
        self._code, self._opening_versions = _BEFORE, (1, 2)
        # The routes that some node may go by.
        self._routes = {None}
        # The runs whose versions are checked, and those that code without the patch has taken on.
        self._checked, self._unpatched = set(), set()

    def new_host(self, name, is_engine):
        loaded = {version: self._code[version] for version in self._opening_versions}
        with mock.patch.object(hosts, "WORKFLOWS", loaded):
            host = super().new_host(name, is_engine)
        # The versions that it surely has, and those that it may have.
        host.code, host.sure, host.maybe = self._code, set(loaded), set(loaded)
        return host

    def _is_settled(self):
        """A node has no share while another has its versions and more."""
        nodes = [each for each in self.hosts if each.is_engine]
        able = [each for each in nodes if not (each.tickers[1:] and each.machine._placement.lacks)]
        if len(able) == len(nodes):
            return super()._is_settled()
        store = self.record.store
        owned = sum(len(each.machine.shards()) for each in able)
        is_shared_out = owned == store.shard_count and len(store.members()) == len(nodes)
        return is_shared_out and not self._is_down and all(each.is_settled() for each in nodes)

    def _begin_callers(self):
        Task(self, self._operate())

    async def _operate(self):
        verbs = ["start", *self.rng.choices(_VERBS, k=self.rng.randint(3, 8)), "start"]
        for number, verb in enumerate(verbs):
            await getattr(self, f"_{verb}")(f"o{number}")

    async def _start(self, id):
        kinds = self.rng.choices(_KINDS, k=self.rng.randint(1, 4))
        await self._insist(f"start {id}", lambda verbs: verbs.start(NAME, kinds, id=id))

    async def _route(self, _):
        version = self.rng.choice((None, 1, 1, 2, 3))
        try:
            await self._insist(f"route {version}", lambda verbs: verbs.route(NAME, version))
        except aion.InvalidValue:
            if all(version in each.sure for each in self.hosts) and not self.count_faults():
                raise
            return
        self.reached["version: routed"] += 1
        if self._stored_route() == version:
            self._routes = {version}
        elif not self._repeated:
            self.fail("nothing acknowledged is lost", f"the route is not {version}")

    def _engines(self):
        return [each for each in self.hosts if each.takes_calls and each.machine.is_owner]

    async def _load(self, _):
        for host in self._engines():
            host.maybe.add(3)
            self.trace("%s loads version 3", host.name)
            with contextlib.suppress(*UNSURE):
                await host.machine.verbs.load(host.code[3])
                host.sure.add(3)
                self.reached["version: loaded"] += 1

    async def _unload(self, _):
        version = self.rng.choice((1, 2, 3))
        for host in [each for each in self._engines() if each.sure > {version}]:
            before, known = self._open_runs(version), set(self._checked)
            host.sure.discard(version)
            self.trace("%s unloads version %s", host.name, version)
            with contextlib.suppress(*UNSURE):
                try:
                    await host.machine.verbs.unload(NAME, version)
                except aion.StillRunning:
                    self.reached["version: in use"] += 1
                    if not (before or self._open_runs(version) or self._checked != known):
                        self.fail("an unused version can be unloaded", str(version))
                    continue
                host.maybe.discard(version)
                self.reached["version: unloaded"] += 1
                if used := before & self._open_runs(version):
                    self.fail("a version in use stays loaded", f"{used} have version {version}")

    async def _deploy(self, _):
        """Engines with and without the patch are up together meanwhile."""
        self._code = _AFTER
        for host in [each for each in self.hosts if each.is_engine]:
            is_stale = host.code is not _AFTER or not host.sure >= {*self._opening_versions}
            while is_stale and not (host.dead or host.closing or host.stop()):
                await sleep(self, 0.5)
            await sleep(self, self.rng.choice((0, 2)))
        self.reached["version: deployed"] += 1

    def _open_runs(self, version):
        latest = (log.of(events.WorkflowStarted)[-1] for log in self.logs.values() if not log.end)
        return {each.run_id for each in latest if each.version == version}

    def _stored_route(self):
        return stored_routes(self.record.store).get(NAME)

    def may_stall(self, reason):
        """Until the last deploy, an engine may lack a run's version or its patch."""
        if "is not loaded" in reason or "but the code" in reason:
            host = self.running[-1]
            lacks = host.code is _BEFORE if "but the code" in reason else len(host.sure) < 3
            self.reached["version: stalled for its code"] += 1
            return lacks
        return super().may_stall(reason)

    def _is_planned_failure(self, text, error):
        return "crashed" not in text and super()._is_planned_failure(text, error)

    def on_events(self, added):
        self._routes.add(self._stored_route())
        for log, event in added:
            kind, host = type(event), self.running and self.running[-1]
            if kind is events.WorkflowStarted and event.run_id not in self._checked:
                if not internals.read_stream(self.record.store, log.id).reserved:
                    self._checked.add(event.run_id)
                    self._check_version(host, event)
            elif kind is events.TimerStarted and host.code is _BEFORE:
                self._unpatched.add(log.id)
            elif kind is events.WorkflowCompleted:
                self._check_result(log, *event.result)

    def _check_version(self, host, started):
        allowed = self._routes & host.maybe
        if self._routes - host.sure:
            allowed |= {each for each in host.maybe if each >= max(host.sure)}
        self.reached[f"version: a run took {started.version}"] += 1
        if started.version not in allowed:
            self.fail("new runs take the routed version", f"{started} took none of {allowed}")

    def _check_result(self, log, version, answers):
        started = log.of(events.WorkflowStarted)[-1]
        if version != started.version:
            self.fail("a run keeps its version", f"version {version} has ended {started}")
        marks = [each for each in log.of(events.PatchMarked) if each.seq > started.seq]
        self.reached[f"version: patched is {any(answers)}"] += bool(answers)
        if len(set(answers)) > 1 or len(marks) != any(answers):
            self.fail("a run's first answer stands", f"{log.id} had {answers} and {marks}")
        if False in answers and log.id not in self._unpatched:
            self.fail("a new run takes the patch", log.id)

    def _calm(self):
        """No call of `retry` is needed once every engine has the code."""
        self.stop_faults()
        self._opening_versions = (1, 2, 3)
        Task(self, self._deploy(None))
        self._run_until_at_rest()
        for log in self.logs.values():
            if log.is_stalled and not super().may_stall(log.of(events.WorkflowStalled)[-1].reason):
                self.fail("a run goes on with code that fits", f"{log.id} is still stalled")
        super()._calm()

    def _check_end(self):
        if left := [
            id for id, each in self.logs.items() if type(each.end) is not events.WorkflowCompleted
        ]:
            self.fail("every run ends", str(left))
