"""What one node does for runs of another: schedules, retention, timeouts, code and traces."""

import functools
import sys

import pytest

import aion_actors as aion
from aion_actors import events
from aion_actors.stores.opening import open_store
from tests.cluster.neighbours import open_nodes_fixture  # noqa: F401
from tests.engine.desk import ending
from tests.engine.helpers import WatchedStore, deadline, echo, waiter
from tests.engine.test_retention import exists
from tests.engine.test_schedules_durability import hourly_ids, triggered
from tests.engine.tracing import programs
from tests.engine.tracing.conftest import Collector, is_under
from tests.sharing.shop import buggy, first_edition, second_edition
from tests.support import wait_for, wait_for_event


@aion.workflow(run_timeout="1h")
async def limited(ctx):
    await ctx.receive("go")


@aion.workflow
async def guardian(ctx, child_id):
    await ctx.spawn(limited, id=child_id)


@pytest.fixture
def pair(open_nodes, clock):
    return open_nodes(2, echo, waiter, limited, guardian, clock=clock)


def tick(group, clock, count):
    clock.advance("1h")
    wait_for(lambda: len(triggered(group.client)) >= count)


def start_a_run_elsewhere(group, clock, overlap):
    """Let ticks pass until one's run is not on the schedule's node. Returns it, and their count."""
    group.nodes[1].schedules.create("job", waiter, every="1h", overlap=overlap)
    for count, id in enumerate(hourly_ids(50), 1):
        tick(group, clock, count)
        run = group.client.get(id)
        if group.owner(id) is group.nodes[1]:
            return run, count
        run.terminate()
    raise AssertionError("every tick's run is on the first node")


def test_each_tick_starts_one_run_as_the_schedule_changes_hands(open_nodes, clock):
    group = open_nodes(3, echo, clock=clock)
    group.client.schedules.create("job", echo, 1, every="1h", overlap="allow", catch_up="all")
    for count in range(1, 10):
        if count in (4, 7):
            leaving = group.owner("\0job")
            clock.advance("1h")
            group.close(leaving)
        else:
            clock.advance("1h")
        wait_for(lambda count=count: group.client.count(status="completed") >= count)
    assert triggered(group.client) == hourly_ids(9)
    assert group.client.count() == 9


def test_a_tick_is_skipped_while_the_run_on_another_node_is_open(pair, clock):
    run, count = start_a_run_elsewhere(pair, clock, "skip")
    tick(pair, clock, count + 1)
    run.terminate()
    tick(pair, clock, count + 2)
    assert triggered(pair.client)[count:] == [None, hourly_ids(count + 2)[-1]]


def test_a_buffered_tick_starts_when_the_run_on_another_node_ends(pair, clock):
    run, count = start_a_run_elsewhere(pair, clock, "buffer_one")
    clock.advance("1h")
    assert pair.client.schedules.trigger("job") is None
    run.signal("go")
    wait_for(lambda: triggered(pair.client)[count:] == [None, hourly_ids(count + 1)[-1]])


def test_a_buffered_tick_goes_first_even_if_word_of_the_end_comes_late(open_nodes, clock):
    group = open_nodes(0, waiter, clock=clock)
    store = WatchedStore(open_store(group.url))
    first = group.join(make=lambda: aion.Engine(store, [waiter], clock=clock))
    group.join()
    run, count = start_a_run_elsewhere(group, clock, "buffer_one")
    clock.advance("1h")
    assert first.schedules.trigger("job") is None
    store.inboxes = lambda *_: []
    run.terminate()
    tick(group, clock, count + 2)
    assert triggered(first)[count:] == [None, hourly_ids(count + 1)[-1]]


def test_a_tick_cancels_the_previous_run_on_another_node(pair, clock):
    run, count = start_a_run_elsewhere(pair, clock, "cancel_previous")
    tick(pair, clock, count + 1)
    assert ending(run).status == "cancelled"
    assert triggered(pair.client) == hourly_ids(count + 1)


def test_runs_that_another_node_created_time_out(pair, clock):
    near, far = pair.nodes
    runs = [
        near.start(waiter, id=pair.id_on(far), run_timeout="1h"),
        near.start(limited, id=pair.id_on(far)),
    ]
    parent = near.start(guardian, child_id := pair.id_on(far), id=pair.id_on(near))
    wait_for_event(parent, events.ChildWorkflowStarted)
    clock.advance("1h")
    assert [ending(run).status for run in [*runs, near.get(child_id)]] == ["timed_out"] * 3
    assert isinstance(ending(parent).failure, aion.ChildFailed)


@pytest.fixture
def retaining(open_nodes, clock, tmp_path, monkeypatch):
    group, config = open_nodes(0), tmp_path / "aion.toml"
    config.write_text(
        f'store = "{group.url}"\nmodules = ["{echo.__module__}", "{__name__}"]\n'
        '[workflows.default]\nretention = "1d"'
    )
    monkeypatch.setattr("sys.path", [*sys.path])
    group.join(2, functools.partial(aion.Engine.from_config, config, clock=clock))
    return group


def test_retention_removes_every_nodes_runs_each_at_its_time(retaining, clock):
    group = retaining
    client, days = group.client, [group.ids_on_every_shard() for _ in range(2)]
    # The first node has no ended run of its own to tell it of the type.
    days[0] = [id for id in days[0] if group.owner(id) is group.nodes[1]]
    for ids in days:
        for id in ids:
            group.nodes[0].start(echo, 1, id=id).result()
        clock.advance("12h")
    wait_for(lambda: not any(exists(client, id) for id in days[0]))
    assert {run.id for run in client.list()} == set(days[1])
    group.close(group.nodes[0])
    clock.advance("12h")
    wait_for(lambda: client.count() == 0)


@aion.workflow
async def supervises(ctx):
    await ctx.supervise(aion.Supervisor([aion.Child("only", echo, (1,), "temporary")]))


def test_retention_removes_a_durable_supervisor_that_ends_on_another_node(retaining, clock):
    group = retaining
    ids = (f"tree{number}" for number in range(100))
    id = next(each for each in ids if group.owner(f"{each}:supervisor") is group.nodes[1])
    group.nodes[0].start(supervises, id=id).result()
    clock.advance("2d")
    wait_for(lambda: group.client.count() == 0)


def test_retention_removes_a_retried_run_that_expires_with_its_first(retaining, clock):
    far = retaining.nodes[1]
    run = far.start(waiter, id=retaining.id_on(far))
    run.terminate()
    run.retry(from_seq=2).terminate()
    clock.advance("1d")
    # Far less than another day, however long this waits.
    wait_for(lambda: far.count() == 0 or clock.advance(10))


def unlike_nodes(open_nodes, *shared):
    """Each has code that the other lacks, so neither leaves its shards to the other."""
    group = open_nodes(1, deadline, *shared)
    group.join(make=lambda: aion.Engine(group.url, [buggy, *shared], shutdown_grace=0))
    return group


def test_a_run_waits_for_its_own_node_to_load_its_code(open_nodes):
    group = unlike_nodes(open_nodes)
    near, far = group.nodes
    near.load(waiter)
    run = near.start(waiter, id=group.id_on(far))
    wait_for(lambda: run.status() == "stalled")
    far.load(waiter)
    with pytest.raises(aion.StillRunning):
        near.unload("waiter", 1)
    run.signal("go", 1)
    assert run.result() == 1
    near.unload("waiter", 1)
    assert far.start(waiter, id=group.id_on(far)).describe().status == "running"


def test_an_entity_whose_node_lacks_its_code_takes_the_senders_version(open_nodes):
    class Mirror(aion.Entity, version=2):
        async def handle_call(self, ctx, message):
            return message

    @aion.workflow
    async def visitor(ctx, key):
        return await ctx.entity(Mirror, key).call("hello")

    group = unlike_nodes(open_nodes, visitor)
    near, far = group.nodes
    near.load(Mirror)
    keys = (str(number) for number in range(100))
    key = next(each for each in keys if group.owner(near.entity(Mirror, each).id) is far)
    run = near.start(visitor, key, id=group.id_on(near))
    wait_for(lambda: near.count("Mirror", status="stalled"))
    assert [each.version for each in near.list("Mirror")] == [2]
    far.load(Mirror)
    assert run.result() == "hello"


def test_unloading_a_routed_version_leaves_all_nodes_with_one_route(open_nodes):
    group = unlike_nodes(open_nodes, first_edition, second_edition)
    near, far = group.nodes
    near.route("edition", 1)
    far.unload("edition", 1)
    runs = [node.start("edition", id=group.id_on(far)) for node in group.nodes]
    assert [run.result() for run in runs] == [2, 2]


def test_a_node_that_joins_follows_the_route(open_nodes):
    group = open_nodes(1, first_edition, second_edition)
    group.client.route("edition", 1)
    newcomer = group.join()
    assert newcomer.start("edition", id=group.id_on(newcomer)).result() == 1


def test_a_trace_holds_together_across_nodes(open_nodes):
    @aion.workflow
    async def parent(ctx, child_id):
        await ctx.spawn(programs.child, id=child_id)

    spans = Collector()
    group = open_nodes(2, parent, programs.child, tracing=spans.provider)
    near, far = group.nodes
    with spans.tracer.start_as_current_span("request"):
        near.start(parent, group.id_on(near), id=group.id_on(far)).result()
    names = ["activity awaited", "workflow child", "workflow parent", "request"]
    found = [spans.one(name) for name in names]
    assert all(map(is_under, found, found[1:]))
    assert len(spans.all()) == 4
