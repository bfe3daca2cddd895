"""What a caller that waits, or has stopped waiting, means for the others."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

import aion_actors as aion
from aion_actors import events
from tests.cluster.shares import id_on, is_even
from tests.engine.helpers import waiter
from tests.sharing.shop import first_edition, second_edition
from tests.simulation.cluster_store import MemoryCluster
from tests.support import PATIENCE_SECONDS, wait_for, wait_for_event


def test_a_route_reaches_every_node_even_if_its_caller_goes_first():
    store, editions = MemoryCluster(2, lease_seconds=2), [first_edition, second_edition]
    handles = [store.reopen(), store.reopen()]
    with aion.Engine(store, editions) as near, aion.Engine(handles[0], editions) as far:
        wait_for(lambda: is_even(store, 2) and far.is_owner)
        # The second node never hears from the caller.
        store.withheld.add(1)

        async def route_and_go():
            async with aion.Client(handles[1]) as client:
                routing = asyncio.create_task(client.aio.route("edition", 1))
                await asyncio.to_thread(wait_for, lambda: near.start("edition").version == 1)
                routing.cancel()

        asyncio.run(route_and_go())
        wait_for(lambda: far.start("edition").version == 1)


def test_the_newest_wait_for_a_result_does_not_queue_behind_the_old_ones():
    store = MemoryCluster(2, lease_seconds=600)
    handle, polls = store.reopen(), []
    heads = handle.heads
    handle.heads = lambda ids: polls.append(list(ids)) or heads(ids)

    async def wait_for_all(client):
        runs = [await client.aio.start(waiter, id=f"run-{number}") for number in range(1000)]
        waits = [asyncio.create_task(run.result()) for run in runs]
        await asyncio.to_thread(wait_for, lambda: any(runs[-1].id in each for each in polls))
        polls.clear()
        await asyncio.to_thread(wait_for, lambda: len(set().union(*polls[:])) == len(runs))
        assert all(runs[-1].id in each and len(each) <= 100 for each in polls[:])
        for run in runs:
            await run.signal("go", 1)
        assert await asyncio.gather(*waits) == [1] * len(runs)

    with aion.Engine(store, [waiter]), aion.Client(handle) as client:
        asyncio.run(wait_for_all(client))


class Desk(aion.Workflow):
    @aion.update
    async def slowly(self, ctx):
        return await ctx.receive("go")

    async def run(self, ctx):
        await ctx.receive("end")


@pytest.mark.parametrize(
    "fault",
    [aion.StoreError("the server is down"), aion.StoreDamaged("a record fails its checksum")],
    ids=["outage", "damage"],
)
def test_a_recorded_update_is_not_denied_when_its_wait_cannot_follow_the_run(fault):
    store = MemoryCluster(2, lease_seconds=2)
    other, commit = store.reopen(), store.commit

    def fail_to_ask_again(batch):
        if any(b"AwaitUpdate" in message for _, message in batch.posts):
            raise fault
        commit(batch)

    store.commit = fail_to_ask_again
    with aion.Engine(store, [Desk]) as near, ThreadPoolExecutor(1) as pool:
        run = near.start(Desk, id=id_on(store, 1))
        outcome = pool.submit(run.update, "slowly")
        wait_for_event(run, events.UpdateRequested)
        with aion.Engine(other, [Desk]):
            # A plain `StoreError` would tell the caller that it is safe to send it again.
            kind = type(fault) if isinstance(fault, aion.StoreDamaged) else aion.CommitInDoubt
            with pytest.raises(kind, match=f"is recorded.*outcome: {fault}") as raised:
                outcome.result(PATIENCE_SECONDS)
            assert "nothing was recorded" not in str(raised.value)
            run.signal("go", 1)
            wait_for_event(run, events.UpdateCompleted)


def test_a_recorded_update_is_not_denied_when_the_next_owner_finds_its_run_damaged():
    store = MemoryCluster(2, lease_seconds=2)
    other = store.reopen()
    with aion.Engine(store, [Desk]) as near, ThreadPoolExecutor(1) as pool:
        run, intact = near.start(Desk, id=id_on(store, 1)), other.head

        def damaged_head(workflow_id):
            if workflow_id == run.id:
                raise aion.StoreDamaged("a record fails its checksum")
            return intact(workflow_id)

        other.head = damaged_head
        outcome = pool.submit(run.update, "slowly", timeout=PATIENCE_SECONDS)
        wait_for_event(run, events.UpdateRequested)
        with (
            aion.Engine(other, [Desk]),
            pytest.raises(aion.StoreDamaged, match=r"is recorded.*outcome: .*checksum") as raised,
        ):
            outcome.result(PATIENCE_SECONDS)
        assert "nothing was recorded" not in str(raised.value)
