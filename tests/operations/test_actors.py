"""What operators are told of durable trees, state machines, NIFs and snapshots."""

import asyncio

import pytest

import aion_actors as aion
from aion_actors.operations.verbs import Operations
from tests import actor_world as world
from tests.actor_world import break_device, cycle, start_fleet
from tests.cli.support import ROOT, output_of
from tests.support import wait_for


@pytest.fixture
def engine(tmp_path):
    with aion.Engine(tmp_path / "test.aion", world.WORKFLOWS, shutdown_grace=0) as engine:
        yield engine


def describe(opened, id):
    return asyncio.run(Operations(opened.aio).runs.describe(id))


def summaries(opened, id):
    page = asyncio.run(Operations(opened.aio).histories.page(id))
    return [(each.event, each.summary) for each in page.events]


def answered_tree(overview, most=20):
    """On a busy machine, a supervisor may miss the time that it has to answer."""

    def read():
        tree = asyncio.run(overview.tree(most))
        return not any(each.problem for each in tree.durable) and tree

    return wait_for(read)


def test_of_too_many_trees_and_children_the_troubled_are_shown_and_the_rest_counted(engine):
    for id in ("oldest", "old", "new"):
        start_fleet(engine, id, 4)
    break_device(engine, "new.d3")
    engine.get("oldest:supervisor").pause()
    engine.get("oldest.d0").terminate()

    tree = answered_tree(Operations(engine.aio).overview, 2)

    paused, newest = tree.durable
    assert (paused.parent_id, paused.run_status, tree.more_durable) == ("oldest", "paused", 1)
    assert paused.children[0].run_status == "terminated"
    assert [(each.workflow_id, each.restarts, each.last_exit) for each in newest.children] == [
        ("new.d0", 0, None),
        ("new.d3", 1, "Failure: overheated"),
    ]
    assert newest.more == 3


def test_a_tree_that_hibernates_is_shown_and_follows_its_restarts():
    with aion.Engine(":memory:", world.WORKFLOWS, hibernate_after=0) as engine:
        overview = Operations(engine.aio).overview
        start_fleet(engine, "eu")
        for restarts in (1, 2):
            break_device(engine, "eu.d0")
            assert answered_tree(overview).durable[0].children[0].restarts == restarts


def test_with_no_engine_a_supervisor_has_its_planned_children_and_no_restarts(engine, tmp_path):
    start_fleet(engine, "eu", 1)
    break_device(engine, "eu.d0")
    engine.close()
    with aion.Client(tmp_path / "test.aion") as client:
        tree = describe(client, "eu:supervisor").tree
    device, spares = tree.children
    assert tree.problem == "no engine is running"
    assert (device.run_status, device.restarts) == ("running", None)
    assert (spares.strategy, spares.children[0].workflow_id) == ("one_for_all", "eu.spares.s")


def test_a_stalled_supervisor_says_so_and_its_children_keep_their_statuses(engine, tmp_path):
    start_fleet(engine, "eu", 1)
    engine.close()
    # Without the child's code, the supervisor cannot restart it.
    with aion.Engine(tmp_path / "test.aion", [world.fleet]) as lacking:
        lacking.get("eu.d0").terminate()
        wait_for(lambda: lacking.get("eu:supervisor").describe().status == "stalled")
        (tree,) = asyncio.run(Operations(lacking.aio).overview.tree()).durable
    assert "has stalled" in tree.problem
    assert (tree.children[0].run_status, tree.children[0].restarts) == ("terminated", None)


def test_a_restarted_id_lists_its_earlier_runs_and_a_stop_names_its_child(engine):
    start_fleet(engine, "eu", 1)
    first = engine.get("eu.d0").run_id
    break_device(engine, "eu.d0")
    (earlier,) = describe(engine, "eu.d0").earlier_runs
    assert (earlier.run_id, earlier.ending) == (first, "failed")
    engine.get("eu").cancel()
    stop = ("ChildWorkflowStopRequested", "cancel eu.d0: its supervisor is stopping it")
    wait_for(lambda: stop in summaries(engine, "eu:supervisor"))


def test_an_ended_machines_counts_span_its_snapshots_with_no_engine(engine, tmp_path):
    door = engine.start(world.Door, "secret", id="door")
    cycle(door, 55)
    door.signal("remove")
    door.result()
    engine.close()
    with aion.Client(tmp_path / "test.aion") as client:
        run, events = describe(client, "door"), summaries(client, "door")
    assert (run.machine.state, run.machine.states) == ("locked", ["locked", "open", "jammed"])
    assert [tuple(vars(each).values()) for each in run.machine.transitions] == [
        ("locked", "open", "open", 55, False),
        ("open", None, "locked", 55, True),
    ]
    assert run.snapshot == "secret"
    assert events[0] == ("WorkflowStarted", 'Door from a snapshot "secret"')
    assert ("StateEntered", "open -> locked on its timeout") in events


def test_a_workflow_with_the_attribute_state_is_no_machine(engine):
    engine.start(world.device, id="plain", attributes={"state": "NY"})
    assert describe(engine, "plain").machine is None


def test_a_run_in_a_nif_names_it_beside_what_it_waits_for(engine):
    run = engine.start(world.ballot, id="vote")
    waits = wait_for(lambda: run.describe().waiting_for)
    assert {(each.kind, each.name) for each in waits} == {
        ("nif", "quorum"),
        ("signal", "vote"),
        ("timeout", None),
    }
    assert ("ValueRecorded", "needed 1") in summaries(engine, "vote")


@pytest.mark.slow
def test_the_command_prints_them_and_finds_that_they_replay(engine, tmp_path):
    (tmp_path / "aion.toml").write_text('store = "test.aion"\nmodules = ["tests.actor_world"]\n')
    here = {"cwd": tmp_path, "env": {"PYTHONPATH": str(ROOT)}}
    start_fleet(engine, "eu", 1)
    break_device(engine, "eu.d0", "hot\x1b[31m")
    engine.start(world.ballot)
    door = engine.start(world.Door, id="door")
    cycle(door, 55)
    wait_for(lambda: describe(engine, "door").machine.transitions[1].count == 55)

    lines = output_of("tree", **here).splitlines()
    assert lines[1] == "eu:supervisor  durable, one_for_one, of workflow eu"
    assert (
        lines[2] == r"  d0  workflow eu.d0 (running), restarts 1, last exit: Failure: hot\x1b[31m"
    )
    assert "locked -> open on signal open, 55 times" in output_of("describe", "door", **here)
    assert "6 open runs: no problems" in output_of("check", **here)
