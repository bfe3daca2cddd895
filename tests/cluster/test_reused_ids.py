"""An id is deleted, and perhaps used again, while another node or shard still deals with it."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

import aion_actors as aion
from aion_actors import events
from tests.cluster.shares import id_on, is_even
from tests.engine.helpers import echo, waiter
from tests.simulation.cluster_store import MemoryCluster
from tests.support import PATIENCE_SECONDS, await_delivery, events_of, wait_for, wait_for_event

HOME, FAR = range(2)


@aion.workflow
async def adopter(ctx, child_id):
    try:
        return await ctx.spawn(echo, 1, id=child_id)
    except aion.IdConflict:
        return "conflict"


@pytest.fixture
def store():
    return MemoryCluster(2, lease_seconds=600)


@pytest.fixture
def engine(store):
    with aion.Engine(store, [adopter, echo, waiter]) as engine:
        yield engine


def spawn_on_its_way(store, engine):
    """A spawn has found its id's run in another shard, which has yet to hear of that."""
    old = engine.start(echo, 1, id=id_on(store, FAR))
    old.result()
    store.withheld.add(FAR)
    run = engine.start(adopter, old.id, id=id_on(store, HOME))
    wait_for_event(run, events.ChildWorkflowStarted)
    return run, old


def test_a_spawn_starts_its_child_if_the_run_that_it_found_is_deleted(store, engine):
    run, old = spawn_on_its_way(store, engine)
    old.delete()
    store.withheld.clear()
    assert run.result(PATIENCE_SECONDS) == 1
    assert engine.get(old.id).history()[0].parent[0] == run.id


def test_a_spawn_does_not_take_the_result_of_a_stranger_with_its_id(store, engine):
    run, old = spawn_on_its_way(store, engine)
    old.delete()
    engine.start(echo, 2, id=old.id).result()
    store.withheld.clear()
    assert run.result(PATIENCE_SECONDS) == "conflict"


@pytest.fixture
def pair():
    """Two nodes, and an id of the second's that is deleted as the first reads its events."""
    store = MemoryCluster(2, lease_seconds=4)
    other = store.reopen()
    with aion.Engine(store, [adopter, echo]) as near, aion.Engine(other, [adopter, echo]) as far:
        wait_for(lambda: is_even(store, 2))
        old = far.start(echo, 1, id=id_on(store, FAR))
        old.result(PATIENCE_SECONDS)
        key = store.head(old.id).stream

        def chunks(stream, *rest):
            if stream == key:
                del store.chunks
                pool.submit(old.delete).result(PATIENCE_SECONDS)
            return store.chunks(stream, *rest)

        with ThreadPoolExecutor(1) as pool:
            store.chunks = chunks
            yield near, old, id_on(store, HOME)


def test_a_start_meets_no_damage_when_its_id_is_deleted_as_it_is_read(pair):
    near, old, _ = pair
    run = near.start(echo, 1, id=old.id)
    assert run.run_id != old.run_id
    assert run.result(PATIENCE_SECONDS) == 1


def test_a_spawn_costs_no_batch_when_its_id_is_deleted_as_it_is_read(pair, caplog):
    near, old, parent_id = pair
    assert near.start(adopter, old.id, id=parent_id).result(PATIENCE_SECONDS) == 1
    assert near.get(old.id).run_id != old.run_id
    assert "The store failed" not in caplog.text


class Clerk(aion.Entity):
    state: int

    async def init(self, ctx):
        self.state = 0

    async def handle_call(self, ctx, message):
        if message != "at once":
            await ctx.receive("go")
        self.state += 1
        return message

    @aion.query
    def calls(self):
        return self.state


@contextlib.contextmanager
def cut_off(store):
    def refuse(*_):
        raise aion.StoreError("the server is out of reach")

    store.renew = refuse
    try:
        yield
    finally:
        del store.renew


def test_a_caller_at_a_node_that_comes_back_gets_no_strangers_answer():
    store = MemoryCluster(1, lease_seconds=1)
    other = store.reopen()
    with (
        ThreadPoolExecutor(1) as pool,
        aion.Engine(store, [Clerk]) as first,
        aion.Engine(other, [Clerk]) as second,
    ):
        clerk = second.entity(Clerk, "a")
        call = pool.submit(first.entity(Clerk, "a").call, "mine")
        wait_for(lambda: second.count() == 1)
        with cut_off(store):
            wait_for(lambda: second.is_owner)
            clerk.delete()
            assert clerk.call("at once") == "at once"
        with pytest.raises(aion.WorkflowNotFound, match="deleted"):
            call.result(PATIENCE_SECONDS)


@aion.workflow
async def caller(ctx, message):
    return await ctx.entity(Clerk, "a").call(message)


@pytest.mark.parametrize("shards", [1, 64])
@pytest.mark.parametrize("answered", ["before", "after"])
def test_a_retry_gets_no_answer_that_was_for_a_deleted_run_of_its_id(shards, answered):
    with aion.Engine(MemoryCluster(shards, lease_seconds=600), [Clerk, caller]) as engine:
        clerk = engine.entity(Clerk, "a")
        clerk.call("at once")
        desk = engine.get(clerk.id)
        for count, message in enumerate(["old", "new"], 2):
            run = engine.start(caller, message, id="job")
            wait_for_event(desk, events.UpdateRequested, count)
            run.terminate()
            if message == "old":
                run.delete()

        def answer(count):
            desk.signal("go")
            wait_for_event(desk, events.UpdateCompleted, count)
            await_delivery(engine)

        if answered == "before":
            answer(2)
        run.retry(from_seq=run.history()[-1].seq)
        if answered == "after":
            answer(2)
        answer(3)
        assert run.result(PATIENCE_SECONDS) == "new"
        assert len(events_of(desk, events.UpdateRequested)) == 3


def test_a_retry_gets_the_answer_for_an_earlier_run_that_retention_has_taken(tmp_path, clock):
    config = tmp_path / "aion.toml"
    config.write_text(
        f'store = ":memory:"\nmodules = ["{__name__}"]\n[workflows.caller]\nretention = "1h"\n'
    )
    with aion.Engine.from_config(config, clock=clock) as engine:
        run = engine.start(caller, "mine", id="job")
        wait_for(lambda: engine.count() == 2)
        first_run_id = run.run_id
        run.terminate()
        run.retry(from_seq=run.history()[-1].seq)

        def is_taken():
            clock.advance("1h")
            try:
                engine.get("job", first_run_id)
            except aion.WorkflowNotFound:
                return True

        wait_for(is_taken)
        engine.get(engine.entity(Clerk, "a").id).signal("go")
        assert run.result(PATIENCE_SECONDS) == "mine"


def test_a_retry_does_not_wait_for_the_call_of_a_deleted_run():
    with aion.Engine(":memory:", [Clerk, caller], max_pending_signals=2) as engine:
        clerk = engine.entity(Clerk, "a")
        clerk.call("at once")
        desk = engine.get(clerk.id)
        desk.pause()
        old = engine.start(caller, "at once", id="job")
        engine.start(caller, "at once", id="takes the last place")
        wait_for_event(desk, events.UpdateRequested, 3)
        old.terminate()
        old.delete()
        run = engine.start(caller, "at once", id="job")
        with pytest.raises(aion.WorkflowFailed):
            run.result(PATIENCE_SECONDS)
        # The new run's call is refused again, and not left waiting for an answer to the old one's.
        run.retry()
        with pytest.raises(aion.WorkflowFailed):
            run.result(PATIENCE_SECONDS)
        desk.resume()
        wait_for_event(desk, events.UpdateCompleted, 3)
        run.retry()
        assert run.result(PATIENCE_SECONDS) == "at once"
