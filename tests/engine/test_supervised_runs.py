"""A workflow as the child of a supervisor process. tests/supervision has the restart rules."""

import contextlib

import pytest

import aion_actors as aion
from aion_actors.testing import VirtualEngine
from tests.engine.test_config import kill, project_fixture  # noqa: F401
from tests.support import PATIENCE_SECONDS, wait_for


@aion.workflow
async def sync(ctx, region: str):
    ctx.set_attributes(**{region: True})
    if await ctx.receive("end") == "fail":
        raise aion.Failure("as told")


@aion.workflow
async def stubborn(ctx):
    while True:
        with contextlib.suppress(aion.Cancelled):
            await ctx.receive("never")


class Broken(aion.Server):
    async def init(self, ctx):
        raise ValueError("no database")


def billing(engine, *more, region="eu", **options):
    child = aion.Child("sync", sync, (region,), **options)
    return engine.runtime.supervise(aion.Supervisor([child, *more], max_restarts=5), "billing")


def next_run(engine, run):
    return wait_for(lambda: (new := engine.get(run.id)).run_id != run.run_id and new)


@pytest.fixture
def engine():
    with VirtualEngine([sync, stubborn]) as engine:
        yield engine


def test_a_restart_is_a_new_run_of_the_id_and_a_new_engine_adopts_the_open_one(open_engine):
    engine = open_engine(sync)
    billing(engine)
    first = engine.get("billing.sync")
    first.signal("other")
    first.signal("end", "fail")
    second = next_run(engine, first)
    assert engine.get(first.id, first.run_id).status() == "failed"
    assert second.describe().pending_signals == 0
    assert [run.id for run in engine.list(status="running")] == [first.id]
    engine = open_engine(sync)
    billing(engine)
    adopted = engine.get(first.id)
    assert (adopted.run_id, adopted.status()) == (second.run_id, "running")
    assert engine.start(sync, "eu", id=first.id) == adopted


def test_a_waiter_in_another_process_gets_the_end_of_the_run_that_it_waited_for(
    location, open_engine, threads
):
    engine = open_engine(sync)
    billing(engine)
    with aion.Client(location) as client:
        result = threads.submit(client.get("billing.sync").result, PATIENCE_SECONDS)
        wait_for(
            lambda: any(
                each.stream_key for each in list(client._endpoint.remote._runs.waiting.values())
            )
        )
        engine.get("billing.sync").signal("end", "fail")
        assert "as told" in str(result.exception())


def test_changed_arguments_apply_from_the_next_run_which_inherits_no_attributes(engine, caplog):
    billing(engine)
    engine.restart()
    billing(engine, region="us")
    run = engine.get("billing.sync")
    assert run.attributes == {"eu": True}
    assert "goes on with the arguments that it was started with" in caplog.text
    run.signal("end")
    engine.settle()
    assert run.attributes == {"us": True}
    assert list(engine.list(attributes={"eu": True})) == []


def test_terminate_child_cancels_the_run_and_restart_child_begins_another(engine):
    tree = billing(engine)
    tree.terminate_child("sync")
    assert engine.get("billing.sync").status() == "cancelled"
    tree.restart_child("sync")
    assert engine.get("billing.sync").status() == "running"
    tree.stop()
    assert engine.get("billing.sync").status() == "cancelled"


@pytest.mark.parametrize(("shutdown", "seconds"), [(None, 5), ("1h", 3600), ("brutal_kill", 0)])
def test_a_run_that_ignores_the_cancel_is_terminated_after_its_shutdown(engine, shutdown, seconds):
    child = aion.Child("late", stubborn, shutdown=shutdown)
    tree = engine.runtime.supervise(aion.Supervisor([child]))
    engine.runtime.exit(tree.pid, "shutdown")
    if seconds:
        engine.advance(seconds - 0.1)
        assert engine.get("late").status() == "running"
    engine.advance(0.1)
    found = engine.get("late").describe()
    assert (found.status, found.cancel_requested) == ("terminated", bool(seconds))


def test_a_tree_that_fails_to_start_stops_only_the_runs_that_it_began(engine):
    adopted = engine.start(sync, "eu", id="billing.sync")
    with pytest.raises(aion.ChildStartError, match="no database"):
        billing(engine, aion.Child("new", sync, ("us",)), aion.Child("broken", Broken))
    assert adopted.status() == "running"
    assert engine.get("billing.new").status() == "cancelled"


def test_ids_come_from_names_and_else_from_the_path(engine):
    inner = aion.Supervisor([aion.Child("a", stubborn), aion.Child("b", stubborn, name="mine")])
    engine.runtime.supervise(aion.Supervisor([aion.Child("inner", inner)]), "top")
    assert {run.id for run in engine.list()} == {"top.inner.a", "mine"}
    with pytest.raises(aion.ChildStartError, match="already registered as 'mine'"):
        engine.runtime.supervise(aion.Supervisor([aion.Child("mine", stubborn)]))
    assert not engine.get("mine").describe().cancel_requested


@pytest.mark.parametrize(
    ("child", "cause"),
    [
        (aion.Child("a", sync, (1,)), "argument 'region'"),
        (aion.Child("a", aion.workflow("absent")(stubborn.__wrapped__)), "is not loaded"),
        (aion.Child("taken", sync, ("eu",)), "is a 'stubborn', not a 'sync'"),
    ],
)
def test_a_child_that_cannot_start_says_why(engine, child, cause):
    engine.start(stubborn, id="taken")
    with pytest.raises(aion.ChildStartError, match=cause):
        engine.runtime.supervise(aion.Supervisor([child]))


def test_a_runtime_without_an_engine_refuses_a_workflow(runtime):
    with pytest.raises(aion.ChildStartError, match="needs an engine"):
        runtime.supervise(aion.Supervisor([aion.Child("a", stubborn)]))


def test_an_outage_of_the_store_uses_up_no_restarts(open_watched, clock):
    engine, store = open_watched(sync, clock=clock)
    tree = engine.runtime.supervise(aion.Supervisor(max_restarts=0))

    async def add(ctx):
        await tree.aio.start_child(aion.Child("sync", sync, ("eu",)))

    with store.broken():
        pid = engine.runtime.spawn(add)
        wait_for(lambda: clock.advance(1) or store.failures > 2)
    wait_for(lambda: clock.advance(1) or not engine.runtime.alive(pid))
    assert engine.get("sync").status() == "running"


CONFIG = """
[supervisors.billing]
strategy = "rest_for_one"
max_restarts = 3
children = [
  { id = "feed", start = "APP:idle" },
  { id = "sync", start = "APP:Wait" },
]
"""


def test_a_configured_tree_loads_its_workflow_and_keeps_its_run_unless_a_sibling_restarts(project):
    engine = project.open(CONFIG, head='store = "data"\n')
    run = engine.get("billing.sync")
    for name in ("billing.sync", "billing", "aion.trees", "aion.engine"):
        old = wait_for(lambda: engine.runtime.whereis("billing.sync"))
        kill(engine, name)
        wait_for(lambda old=old: engine.runtime.whereis("billing.sync") not in (old, None))
    engine = project.start()
    assert (engine.get(run.id).run_id, engine.get(run.id).status()) == (run.run_id, "running")
    kill(engine, "billing.feed")
    next_run(engine, run)
    assert engine.get(run.id, run.run_id).status() == "cancelled"
