"""Nodes that have different workflows, as in a rolling deploy."""

import json
import subprocess
import sys
import threading

import pytest

import aion_actors as aion
from aion_actors import events
from aion_actors.stores.opening import open_store
from tests.cluster.group import open_group_fixture  # noqa: F401
from tests.cluster.neighbours import shards_of
from tests.cluster.shares import id_on
from tests.engine.helpers import echo, running, waiter
from tests.sharing.shop import first_edition, second_edition
from tests.support import PATIENCE_SECONDS, events_of, wait_for

SHARDS = 8


@pytest.fixture
def group(open_group):
    group = open_group(shards=SHARDS)
    # Engines that are given the same URL in one process refuse to start each other's versions.
    group.open = lambda *code, **settings: group.add(
        aion.Engine(open_store(group.url), code, **settings)
    )
    return group


def start_on_every_shard(group, node, workflow, prefix):
    return [node.start(workflow, id=id_on(group.store, at, prefix)) for at in range(SHARDS)]


def has_all(*nodes):
    return wait_for(lambda: {len(shards_of(each)) for each in nodes} == {SHARDS // len(nodes)})


def assert_never_stalled(runs):
    assert [run.id for run in runs if events_of(run, events.WorkflowStalled)] == []


def test_a_node_that_lacks_a_workflow_takes_no_shards_and_serves_as_a_client(group, caplog):
    full = group.open(echo, waiter)
    runs, epochs = start_on_every_shard(group, full, waiter, "a"), group.epochs()
    lesser = group.open(echo)
    assert "takes no shards" in caplog.text
    assert "It lacks waiter v1" in caplog.text

    def nodes(*options):
        command = [sys.executable, "-m", "aion_actors", "nodes", "--store", group.url, *options]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    assert "a client, as it lacks waiter v1" in nodes()
    listed = json.loads(nodes("--json"))["nodes"]
    assert [(each["lacks"], "\n" in each["label"]) for each in listed] == [
        ([], False),
        (["waiter v1"], False),
    ]
    assert lesser.start(echo, 1).result(PATIENCE_SECONDS) == 1
    for run in runs:
        lesser.get(run.id).signal("go", 2)
        assert lesser.get(run.id).result(PATIENCE_SECONDS) == 2
    assert (group.epochs(), lesser.is_owner) == (epochs, False)
    group.close(full)
    has_all(lesser)


@pytest.mark.parametrize(
    ("old", "added"), [([echo], second_edition), ([echo, first_edition], second_edition)]
)
def test_a_deploy_that_adds_a_type_or_a_version_stalls_nothing(group, old, added):
    olds, news, runs = [group.open(*old), group.open(*old)], [], []
    group.settle()
    for number, node in enumerate(olds):
        news.append(group.open(*old, added))
        runs += start_on_every_shard(group, news[-1], added, f"step{number}")
        # A start that an old node takes up has the version that is routed there.
        assert {run.result(PATIENCE_SECONDS) for run in runs} <= {1, 2}
        has_all(*news)
        group.close(node)
    assert_never_stalled(news[0].list())


def test_a_deploy_that_drops_a_type_stalls_nothing(group):
    olds = [group.open(echo, waiter), group.open(echo, waiter)]
    runs = start_on_every_shard(group, olds[1], waiter, "a")
    news = [group.open(echo)]
    group.close(olds[0])
    has_all(olds[1])
    news.append(group.open(echo))
    for run in runs:
        run.signal("go", 1)
        assert run.result(PATIENCE_SECONDS) == 1
    group.close(olds[1])
    has_all(*news)
    assert_never_stalled(news[0].list())


@pytest.mark.parametrize("shared", [[], [first_edition]])
def test_a_run_waits_unstalled_while_its_shard_is_kept_by_a_running_attempt(group, shared):
    began, may_end = threading.Event(), threading.Event()

    @aion.activity
    def hold():
        began.set()
        return may_end.wait(PATIENCE_SECONDS)

    holding = running(hold)
    old = group.open(holding, *shared, shutdown_grace=PATIENCE_SECONDS)
    group.stack.callback(may_end.set)
    held = old.start(holding, id=id_on(group.store, 3, "held"))
    assert began.wait(PATIENCE_SECONDS)
    new = group.open(holding, *shared, second_edition)
    wait_for(lambda: len(shards_of(new)) == SHARDS - 1)
    run = new.start(second_edition, id=id_on(group.store, 3))
    wait_for(lambda: not group.store.inbox(3, 1))
    assert run.status() == "running"
    may_end.set()
    assert (held.result(PATIENCE_SECONDS), run.result(PATIENCE_SECONDS)) == (True, 2)
    assert len(events_of(held, events.ActivityInterrupted)) == 0
    assert_never_stalled([run])


def test_code_that_one_node_has_just_loaded_stalls_on_no_other(group):
    first, second = group.open(echo), group.open(echo)
    group.settle()
    second.load(second_edition)
    runs = start_on_every_shard(group, second, second_edition, "a")
    assert {run.result(PATIENCE_SECONDS) for run in runs} == {2}
    assert_never_stalled(runs)
    has_all(second)
    second.unload("edition", 2)
    has_all(first, second)


def test_nodes_that_each_lack_something_share_the_shards_and_stall_what_they_cannot_run(group):
    first, second = group.open(echo), group.open(waiter)
    group.settle()
    run = second.start(waiter, id=id_on(group.store, shards_of(first)[0]))
    with pytest.raises(aion.WorkflowStalled, match="is not loaded"):
        run.result(PATIENCE_SECONDS)
    has_all(group.open(echo, waiter))
    run.signal("go", 1)
    assert run.result(PATIENCE_SECONDS) == 1
