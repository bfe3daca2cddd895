"""How shards spread over nodes, and what becomes of their attempts when they move."""

import collections
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import aion_actors as aion
from aion_actors import events
from aion_actors.host.placement import Placement
from tests.cluster.group import open_group_fixture  # noqa: F401
from tests.cluster.neighbours import shards_of
from tests.cluster.shares import id_on
from tests.support import PATIENCE_SECONDS, events_of, wait_for


@pytest.fixture
def watch_steps(monkeypatch):
    """Waits until every node has looked at its shards a few more times, and gives the pauses."""
    pauses, step = collections.defaultdict(list), Placement.step

    async def noted(self):
        seconds = await step(self)
        pauses[self].append(seconds)
        return seconds

    def watch(group):
        pauses.clear()
        wait_for(lambda: sum(len(each) >= 4 for each in [*pauses.values()]) == len(group.nodes))
        return {each[-1] for each in [*pauses.values()]}

    monkeypatch.setattr(Placement, "step", noted)
    return watch


class Held:
    """A workflow whose activity runs until its id is let go."""

    def __init__(self):
        self.starts, self.gates = collections.Counter(), {}

        @aion.activity
        def hold(id: str) -> str:
            self.starts[id] += 1
            self.gates[id].wait(2 * PATIENCE_SECONDS)
            return id

        @aion.workflow
        async def holding(ctx, id: str) -> str:
            return await ctx.run(hold, id)

        self.workflow = holding

    def start(self, group, node):
        """One on each of the node's shards, by shard."""
        ids = {shard: id_on(group.store, shard) for shard in shards_of(node)}
        for id in ids.values():
            self.gates[id] = threading.Event()
        group.stack.callback(self.let_go)
        runs = {shard: node.start(self.workflow, id, id=id) for shard, id in ids.items()}
        wait_for(lambda: len(self.starts) == len(ids))
        return runs

    def let_go(self):
        for gate in self.gates.values():
            gate.set()


def leaving(node):
    return node._node.shards.leaving


def test_a_node_that_joins_or_leaves_moves_only_its_own_share(open_group):
    group = open_group(shards=12)
    first = group.open()
    assert len(shards_of(first)) == 12
    group.open()
    before = group.settle()
    third = group.open()
    joined = group.settle()
    share = set(shards_of(third))
    assert len(share) == 4
    assert {shard for shard in joined if joined[shard] != before[shard]} == share
    group.close(third)
    left = group.settle()
    assert {shard for shard in left if left[shard] != joined[shard]} == share
    assert 0 in shards_of(first)


@pytest.mark.parametrize("shards", [2, 10])
def test_nodes_that_start_together_reach_even_shares_and_keep_them(open_group, watch_steps, shards):
    group = open_group(shards=shards)
    with ThreadPoolExecutor(4) as pool:
        for opening in [pool.submit(group.open) for _ in range(4)]:
            opening.result()
    group.settle()
    watch_steps(group)
    epochs = group.settle()
    assert watch_steps(group) == {0.2}
    assert group.epochs() == epochs


def test_a_node_without_a_shard_has_the_verbs_and_steps_in_for_one_that_goes(open_group):
    @aion.workflow
    async def echo(ctx):
        return await ctx.receive("say")

    group = open_group(shards=1)
    owner, spare = group.open(echo), group.open(echo)
    assert (owner.is_owner, spare.is_owner) == (True, False)
    answered, waiting = spare.start(echo), spare.start(echo)
    answered.signal("say", 1)
    assert answered.result(PATIENCE_SECONDS) == 1
    group.close(owner)
    waiting.signal("say", 2)
    assert waiting.result(PATIENCE_SECONDS) == 2
    assert spare.is_owner


def test_a_node_rests_when_a_younger_one_has_the_only_shard(open_group, watch_steps, postgres):
    group = open_group(shards=1, schema="younger")
    younger = group.bare_member()
    younger.acquire(0)
    group.open()
    postgres.sql("UPDATE younger.members SET joined = now(), lease = '1h' WHERE label = 'bare'")
    assert watch_steps(group) == {0.2}


def test_a_node_that_opens_beside_a_dead_owner_of_every_shard_takes_over(open_group):
    group = open_group(shards=2, lease="1s")
    dead = group.bare_member()
    for shard in range(2):
        dead.acquire(shard)
    group.open()
    assert group.settle() == {0: 2, 1: 2}


def test_the_share_of_a_member_that_takes_none_is_not_left_idle(open_group):
    group = open_group(shards=4, lease="1s")
    idle = group.bare_member()
    node = group.open()
    wait_for(lambda: idle.renew("bare") or len(shards_of(node)) == 4)


def test_a_node_whose_runtime_has_been_closed_loses_its_shards(open_group):
    group = open_group(shards=2, lease="1s")
    broken, heir = group.open(), group.open()
    group.settle()
    broken.runtime.close()
    wait_for(lambda: len(shards_of(heir)) == 2)


def test_an_attempt_on_a_leaving_shard_gets_its_grace_and_runs_once(open_group):
    group, held = open_group(shards=4), Held()
    first = group.open(held.workflow, shutdown_grace="5m")
    runs = held.start(group, first)
    second = group.open(held.workflow)
    for shard in sorted(wait_for(lambda: leaving(first))):
        assert shard in shards_of(first)
        held.gates[runs[shard].id].set()
        assert runs[shard].result(PATIENCE_SECONDS) == runs[shard].id
        wait_for(lambda shard=shard: shard in shards_of(second))
    held.let_go()
    for run in runs.values():
        assert run.result(PATIENCE_SECONDS) == run.id
        assert len(events_of(run, events.ActivityStarted)) == held.starts[run.id] == 1


def test_an_attempt_that_outlasts_its_grace_runs_again_and_those_that_stay_do_not(open_group):
    group, held = open_group(shards=4), Held()
    runs = held.start(group, group.open(held.workflow, shutdown_grace="50ms"))
    second = group.open(held.workflow)
    group.settle()
    wait_for(lambda: held.starts.total() == 6)
    held.let_go()
    for shard, run in runs.items():
        has_moved = shard in shards_of(second)
        assert run.result(PATIENCE_SECONDS) == run.id
        assert held.starts[run.id] == 1 + has_moved
        assert len(events_of(run, events.ActivityInterrupted)) == has_moved
        assert len(events_of(run, events.ActivityCompleted)) == 1


def test_a_takeover_does_not_wait_for_the_grace_of_a_leaving_shard(open_group):
    group, held = open_group(shards=4), Held()
    first = group.open(held.workflow, shutdown_grace="5m")
    runs = held.start(group, first)
    second = group.open(held.workflow)
    shard = min(wait_for(lambda: leaving(first)))
    held.gates[runs[shard].id].set()
    wait_for(lambda: shard in shards_of(second))
    group.close(second)
    wait_for(lambda: shard in shards_of(first))
    assert leaving(first)
