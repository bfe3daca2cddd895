"""A durable tree that one node is starting while its parent goes on at another."""

import threading

import aion_actors as aion
from aion_actors.stores.opening import open_store
from tests.cluster.neighbours import open_nodes_fixture  # noqa: F401
from tests.engine.helpers import WatchedStore, waiter
from tests.support import PATIENCE_SECONDS, await_delivery, wait_for


@aion.workflow
async def moves_on(ctx, is_first=True):
    if is_first:
        ctx.task(ctx.supervise(aion.Supervisor([aion.Child("only", waiter)])))
        await ctx.receive("continue")
        ctx.continue_as_new(False)


def test_it_does_not_outlive_a_parent_that_continues_as_new_meanwhile(open_nodes):
    group = open_nodes(1, moves_on, waiter)
    near, store = group.nodes[0], WatchedStore(open_store(group.url))
    far = group.join(1, lambda: aion.Engine(store, [moves_on, waiter], shutdown_grace=0))
    ids = iter(lambda: group.id_on(near), None)
    id = next(each for each in ids if group.owner(f"{each}:supervisor") is far)
    is_starting, may_commit = threading.Event(), threading.Event()

    def hold_the_start(commit):
        if any(each.workflow_id == f"{id}:supervisor" for each in commit.appends):
            is_starting.set()
            may_commit.wait(PATIENCE_SECONDS)
        return False

    store.fails = hold_the_start
    run = near.start(moves_on, id=id)
    assert is_starting.wait(PATIENCE_SECONDS)
    run.signal("continue")
    run.result()
    may_commit.set()
    await_delivery(near)
    wait_for(lambda: near.get(f"{id}:supervisor").status() == "cancelled")
    assert near.count(status="running") == 0
