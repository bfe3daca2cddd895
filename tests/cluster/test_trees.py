"""The configured trees run on one node of a cluster."""

import contextlib
import threading

import pytest

import aion_actors as aion
from tests.cluster.group import open_group_fixture  # noqa: F401
from tests.cluster.neighbours import shards_of
from tests.engine.helpers import echo
from tests.stores.proxy import Link
from tests.support import PATIENCE_SECONDS, wait_for

running = set()
may_start = threading.Event()


class Sentry(aion.Server):
    async def init(self, ctx, name):
        self.name = name
        running.add(name)
        await ctx.offload(may_start.wait, 2 * PATIENCE_SECONDS)

    async def terminate(self, ctx, reason):
        running.remove(self.name)


@pytest.fixture
def open_node(tmp_path):
    def open_node(group, name, url=None):
        path = tmp_path / f"{name}.toml"
        path.write_text(
            f'store = "{url or group.url}"\n[supervisors.watch]\n'
            f'children = [{{ id = "sentry", start = "{__name__}:Sentry", args = ["{name}"] }}]\n'
        )
        return group.add(aion.Engine.from_config(path))

    running.clear()
    may_start.set()
    return open_node


def test_the_trees_run_on_one_node_and_move_when_it_goes(open_group, open_node):
    group = open_group(shards=4)
    first, second = open_node(group, "first"), open_node(group, "second")
    group.settle()
    wait_for(lambda: running == {"first"})
    with pytest.raises(aion.AionError, match="the node that owns shard 0"):
        second.trees.children()
    group.close(first)
    wait_for(lambda: running == {"second"})
    assert list(second.trees.children()) == ["watch"]


def test_a_tree_that_is_slow_to_start_does_not_keep_shards_from_moving(open_group, open_node):
    group = open_group(shards=4)
    first, _ = open_node(group, "first"), open_node(group, "second")
    may_start.clear()
    try:
        group.close(first)
        wait_for(lambda: running == {"second"})
        open_node(group, "third")
        group.settle()
    finally:
        may_start.set()


def test_a_node_that_is_cut_off_stops_its_trees_and_can_run_them_again(
    open_group, open_node, postgres
):
    group = open_group(shards=4, lease="2s")
    link = group.stack.enter_context(contextlib.closing(Link(postgres.port)))
    # The cut may catch the scheduler in a read, and no tree can stop until that is given up.
    url = f"{link.url(group.url)}&connect_timeout=2&options=-c%20statement_timeout%3D2s"
    first, second = open_node(group, "first", url), open_node(group, "second")
    group.settle()
    link.carrying.clear()
    try:
        wait_for(lambda: running == {"second"})
    finally:
        link.carrying.set()
    wait_for(lambda: 0 not in shards_of(first))
    group.settle()
    assert running == {"second"}
    group.close(second)
    wait_for(lambda: running == {"first"})


def test_a_node_that_lacks_a_workflow_stops_its_trees_before_it_gives_up_the_first_shard(
    open_group, open_node, monkeypatch
):
    group, owners, terminate = open_group(shards=4), [], Sentry.terminate
    first = open_node(group, "first")
    second = open_node(group, "second")
    group.settle()

    async def slow_terminate(self, ctx, reason):
        # All its other shards go meanwhile.
        await ctx.offload(wait_for, lambda: len(shards_of(second)) >= 3)
        owners.append((shards_of(first), set(running)))
        await terminate(self, ctx, reason)

    with monkeypatch.context() as patch:
        patch.setattr(Sentry, "terminate", slow_terminate)
        second.load(echo)
        wait_for(lambda: running == {"second"})
    assert (owners, shards_of(first)) == ([((0,), {"first"})], ())
    first.load(echo)
    group.settle()
    group.close(second)
    wait_for(lambda: running == {"first"})


@aion.workflow
async def waiter(ctx):
    if await ctx.receive("end") == "fail":
        raise aion.Failure("as told")


class Linked(aion.Server):
    async def init(self, ctx):
        ctx.link(await ctx.client.start(waiter, id="linked"))


def test_supervised_and_linked_runs_stay_open_when_the_trees_move(open_group, tmp_path):
    group, path = open_group(shards=4), tmp_path / "aion.toml"
    path.write_text(
        f'store = "{group.url}"\n[supervisors.top]\nmax_restarts = 9\nchildren = [\n'
        f'{{ id = "run", start = "{__name__}:waiter", count = 6 }},\n'
        f'{{ id = "linked", start = "{__name__}:Linked" }}]\n'
    )
    first = group.add(aion.Engine.from_config(path))
    second = group.add(aion.Engine.from_config(path))
    group.settle()
    before = set(second.list(status="running"))
    assert len(before) == 7
    # A node that lacks a workflow hands over its trees, and stays open.
    second.load(echo)
    wait_for(lambda: not first.is_owner and second.runtime.whereis("top.linked"))
    assert set(second.list(status="running")) == before
    for number in range(6):
        first.get(f"top.run.{number}").signal("end", "fail")
    wait_for(lambda: len(set(second.list(status="running")) - before) == 6)
    assert not second.get("linked").describe().cancel_requested
