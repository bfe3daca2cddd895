"""Nodes and their callers while PostgreSQL is away."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import aion_actors as aion
from aion_actors import events
from aion_actors.host.lease import Lease
from aion_actors.model.limits import DEFAULT_LIMITS
from aion_actors.workflow.registry import Registry
from tests.cluster.group import open_group_fixture  # noqa: F401
from tests.cluster.shares import id_on
from tests.postgres.server import Server
from tests.simulation.cluster_store import MemoryCluster
from tests.support import PATIENCE_SECONDS, events_of, wait_for


class Till(aion.Workflow):
    async def run(self, ctx):
        return await ctx.receive("close")

    @aion.update
    async def ring_up(self, ctx):
        await ctx.sleep("1h")

    @aion.query
    def total(self):
        return 0


@pytest.fixture(scope="module")
def module_server():
    with Server() as server:
        yield server


@pytest.fixture
def server(module_server):
    yield module_server
    module_server.restart()


def await_lapse(caplog, nodes):
    wait_for(lambda: caplog.text.count("cannot renew its lease") >= nodes)


@pytest.mark.parametrize("kind", [aion.Engine, aion.Client])
def test_opening_while_the_server_is_down_says_so_and_leaves_no_thread(server, kind):
    server.stop()
    threads = set(threading.enumerate())
    with pytest.raises(aion.StoreError, match=f"cannot connect to .*:{server.port}") as raised:
        kind(server.new_url())
    assert server.password not in str(raised.value)
    assert set(threading.enumerate()) <= threads


def test_new_calls_fail_and_closing_returns_while_the_server_is_down(server, open_group, caplog):
    group = open_group(server, shards=2, lease="1s")
    callers = [
        group.open(Till),
        group.open(Till),
        group.stack.enter_context(aion.Client(group.url)),
    ]
    group.settle()
    ids = [callers[0].start(Till, id=id_on(group.store, shard)).id for shard in range(2)]
    runs = [caller.get(id) for caller in callers for id in ids]
    server.stop()
    await_lapse(caplog, 2)
    for run in runs:
        for call in (
            lambda run=run: run.signal("close"),
            lambda run=run: run.result(timeout=0.05),
            lambda run=run: run.update(Till.ring_up, timeout=0.05),
            lambda run=run: run.query("total", timeout=0.05),
        ):
            with pytest.raises((aion.StoreError, TimeoutError)):
                call()
    for caller in callers:
        with pytest.raises(aion.StoreError, match="cannot connect"):
            caller.start(Till)
        caller.close()
    assert server.password not in caplog.text


def test_waiters_results_and_shards_outlast_an_outage_that_is_logged_briefly(
    server, open_group, caplog
):
    starts, gate = [], threading.Event()

    @aion.activity
    def slow() -> int:
        starts.append(1)
        return int(gate.wait(PATIENCE_SECONDS))

    @aion.workflow
    async def job(ctx):
        return await ctx.run(slow)

    group = open_group(server, shards=2, lease="3s")
    nodes = [group.open(job), group.open(job)]
    epochs = group.settle()
    runs = [nodes[0].start(job, id=id_on(group.store, shard)) for shard in range(2)]
    with ThreadPoolExecutor() as pool:
        results = [pool.submit(run.result, 2 * PATIENCE_SECONDS) for run in runs]
        wait_for(lambda: len(starts) == 2 and nodes[0]._endpoint.remote.is_waiting)
        caplog.clear()
        server.stop()
        gate.set()
        await_lapse(caplog, 2)
        server.start()
        assert [each.result() for each in results] == [1, 1]
    assert group.settle() == epochs
    assert len(starts) == 2
    assert [len(events_of(run, events.ActivityCompleted)) for run in runs] == [1, 1]
    # For each node: the store and the lease, as each goes and as it comes back.
    assert sum(record.levelno >= logging.WARNING for record in caplog.records) <= 8


@pytest.mark.parametrize("was_replaced", [False, True])
def test_a_node_that_is_back_first_gives_the_others_time_to_connect(was_replaced):
    clock = aion.ManualClock()
    store = MemoryCluster(2, 10, clock.monotonic, short_share=0.1)
    lease = Lease(store, Registry([], DEFAULT_LIMITS), clock.monotonic)
    lease.renew()
    lease.acquire(0)
    lease.renew()
    assert not lease.is_just_back

    store.hang_up()
    clock.advance(6)
    assert lease.is_just_back
    if was_replaced:
        assert store.reopen().acquire(0)
    lease.renew()
    clock.advance(2)
    # One that alone was away must not leave the shards that are freed for it without an owner.
    assert lease.is_just_back is not was_replaced
