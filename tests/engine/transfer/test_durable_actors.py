"""Durable trees, state machines and NIFs, as their store is moved and as they are deleted."""

import contextlib
import math

import pytest

import aion_actors as aion
from aion_actors import events
from aion_actors.engine import engine as engine_module
from aion_actors.stores.opening import open_store
from aion_actors.workflow import snapshots
from tests.engine.helpers import WatchedStore
from tests.engine.test_retention import leftovers
from tests.support import await_delivery, events_of, wait_for, wait_for_event

TICKS = 220
"""Enough for a machine to take a snapshot."""


@aion.workflow
async def worker(ctx):
    ctx.set_attributes(role="worker")
    if await ctx.receive("end") == "badly":
        raise aion.Failure("badly")
    return "well"


@aion.workflow
async def stubborn(ctx):
    with contextlib.suppress(aion.Cancelled):
        await ctx.receive("never")
    await ctx.receive("never")


@aion.workflow
async def backing_off(ctx):
    children = [aion.Child(id, worker, restart="transient") for id in ("late", "again")]
    tree = aion.Supervisor(children, max_restarts=2, within=math.inf, backoff="10s")
    try:
        await ctx.supervise(tree)
    except aion.SupervisorGaveUp:
        return "gave up"


@aion.workflow
async def stopping(ctx):
    inner = aion.Supervisor([aion.Child("slow", stubborn, shutdown="1m")])
    await ctx.supervise(aion.Supervisor([aion.Child("first", worker), aion.Child("inner", inner)]))


class Door(aion.StateMachine):
    data: int = 0

    async def init(self, ctx):
        return aion.Next("open", timeout="2m")

    @aion.on("open", "tick")
    async def tick(self, ctx):
        self.data += 1

    @aion.on("open", aion.STATE_TIMEOUT)
    async def close(self, ctx):
        return aion.Next("closed")

    @aion.on("closed", "remove")
    async def remove(self, ctx, why: str):
        return aion.Stop([why, self.data])

    @aion.query
    def ticks(self):
        return self.data


@aion.workflow
async def ticker(ctx):
    await ctx.gather(*(ctx.signal("door", "tick") for _ in range(TICKS)))


def quorum(process, votes_needed):
    process.record("opened", lambda: "on the first store")
    votes = process.local.setdefault("votes", [])
    while vote := process.take_signal("vote"):
        votes.append(vote.payload)
    if len(votes) == votes_needed or process.deadline_passed("3m"):
        return "ok", [process.record("opened", lambda: "again"), votes]
    return process.request_suspend()


@aion.workflow
async def ballot(ctx):
    return await ctx.nif(quorum, 3)


WORKFLOWS = (worker, stubborn, backing_off, stopping, Door, ticker, ballot)


@pytest.fixture(autouse=True, params=[False, True], ids=["replayed", "snapshotted"])
def supervisors_take_snapshots(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(snapshots, "AFTER_EVENTS", -1000)


def open_run(engine, id):
    def find():
        with contextlib.suppress(aion.WorkflowNotFound):
            return engine.get(id).status() == "running"

    wait_for(find)
    return engine.get(id)


def children_of(engine, id):
    found = engine.get(f"{id}:supervisor").query("tree")["children"]
    return {each["id"]: (each["status"], each["restarts"]) for each in found}


def crash(engine, child):
    open_run(engine, f"a.{child}").signal("end", "badly", key=f"crash of {child}")
    wait_for(lambda: children_of(engine, "a")[child] == ("restarting", 1))


def populate(engine, clock):
    """Leave a tree in a backoff with an id restarted, one in a stop, a machine and a NIF."""
    engine.start(backing_off, id="a")
    crash(engine, "again")
    clock.advance("10s")
    wait_for(lambda: children_of(engine, "a")["again"] == ("running", 1))
    crash(engine, "late")

    run = engine.start(stopping, id="b")
    slow = open_run(engine, "b.inner.slow")
    wait_for_event(engine.get("b:supervisor"), events.ChildWorkflowRunning, 2)
    run.cancel()
    wait_for_event(slow, events.WorkflowCancelRequested)

    door = engine.start(Door, id="door")
    door.signal("remove", "postponed")
    engine.start(ticker, id="ticker").result()
    assert door.query("ticks") == TICKS
    assert events_of(engine.get("door"), events.WorkflowStarted)[0].snapshot_data

    engine.start(ballot, id="ballot").signal("vote", "first")
    wait_for_event(engine.get("ballot"), events.TimerStarted)
    await_delivery(engine)


def carry_on(engine, clock):
    assert children_of(engine, "a") == {"late": ("restarting", 1), "again": ("running", 1)}
    clock.advance("10s")
    open_run(engine, "a.late").signal("end", "badly")
    assert engine.get("a").result() == "gave up"
    assert engine.get("a.again").status() == "cancelled"

    assert [engine.get(id).status() for id in ("b.first", "b.inner.slow")] == ["running"] * 2
    clock.advance("50s")
    wait_for(lambda: engine.get("b").status() == "cancelled")
    assert engine.get("b.inner.slow").status() == "terminated"
    assert engine.get("b.first").status() == "cancelled"

    assert engine.get("door").query("state") == "open"
    clock.advance("1m")
    assert engine.get("door").result() == ["postponed", TICKS]

    engine.get("ballot").signal("vote", "second")
    clock.advance("1m")
    assert engine.get("ballot").result() == ["on the first store", ["first", "second"]]
    await_delivery(engine)


def test_they_carry_on_after_an_export_and_an_import(tmp_path, store_path, clock):
    with aion.Engine(store_path, WORKFLOWS, clock=clock) as engine:
        populate(engine, clock)
        engine.export_histories(tmp_path / "runs.jsonl")
        first_run = events_of(engine.get("a.again"), events.WorkflowStarted)
    with aion.Client(tmp_path / "other", clock=clock) as client:
        client.import_histories(tmp_path / "runs.jsonl")
    with aion.Engine(tmp_path / "other", WORKFLOWS, clock=clock) as engine:
        assert events_of(engine.get("a.again"), events.WorkflowStarted) == first_run
        carry_on(engine, clock)


def test_they_carry_on_after_a_migration_to_postgres(store_path, postgres_url, clock):
    with aion.Engine(store_path, WORKFLOWS, clock=clock) as engine:
        populate(engine, clock)
    aion.migrate_store(store_path, postgres_url)
    with aion.Engine(postgres_url, WORKFLOWS, clock=clock) as engine:
        carry_on(engine, clock)


def test_delete_leaves_nothing_of_them(store, clock):
    with aion.Engine(store, WORKFLOWS, clock=clock) as engine:
        populate(engine, clock)
        carry_on(engine, clock)
        assert leftovers(store)
        for run in list(engine.list()):
            run.delete()
        assert leftovers(store) == []


def test_retention_leaves_nothing_of_them(tmp_path, store_path, clock, monkeypatch):
    config, store = tmp_path / "aion.toml", WatchedStore(open_store(store_path))
    policy = '[workflows.default]\nretention = "1d"'
    config.write_text(f'store = "test.aion"\nmodules = ["{__name__}"]\n{policy}')
    monkeypatch.setattr(engine_module, "open_store", lambda _: store)
    monkeypatch.syspath_prepend(tmp_path)
    with aion.Engine.from_config(config, clock=clock) as engine:
        populate(engine, clock)
        carry_on(engine, clock)
        assert leftovers(store)
        clock.advance("2d")
        wait_for(lambda: leftovers(store) == [])
