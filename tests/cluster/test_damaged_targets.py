"""A step meets damage in the run that it is for, in the sender's shard or in another."""

import contextlib

import pytest

import aion_actors as aion
from aion_actors import events
from aion_actors.stores.memory import MemoryStore
from tests.cluster.shares import id_on
from tests.engine.helpers import echo, waiter
from tests.simulation.cluster_store import MemoryCluster
from tests.support import PATIENCE_SECONDS, await_delivery, events_of, wait_for, wait_for_event

HOME, FAR = range(2)
STEPS = {
    "spawn": events.ChildWorkflowStarted,
    "signal": events.SignalSent,
    "call": events.EntityMessageSent,
}


class Counter(aion.Entity):
    state: int

    async def init(self, ctx):
        self.state = 0

    async def handle_call(self, ctx, amount):
        self.state += amount
        return self.state


@aion.workflow
async def sender(ctx, verb, target):
    await ctx.receive("begin")
    try:
        if verb == "spawn":
            return await ctx.spawn(echo, 1, id=target)
        if verb == "call":
            return await ctx.entity(Counter, target).call(1)
        await ctx.signal(target, "go", 1)
        return 1
    except aion.Failure:
        return "compensated"


@aion.workflow
async def hasty(ctx, child_id):
    ctx.spawn(waiter, id=child_id).cancel()
    await ctx.receive("end")


WORKFLOWS = [sender, hasty, Counter, echo, waiter]


class Scene:
    """A sender that is about to take its step, and the run that the step is for."""

    def __init__(self, store, engine, verb, shard):
        self.store, self.engine, self.verb, self.is_damaged = store, engine, verb, False
        name = id_on(store, shard, "target")
        if verb == "call":
            prefix = engine.entity(Counter, "target").id
            name = id_on(store, shard, prefix).replace(prefix, "target")
            engine.entity(Counter, name).call(0)
            self.target = engine.get(engine.entity(Counter, name).id)
        elif verb == "signal":
            self.target = engine.start(waiter, id=name)
        else:
            self.target = engine.start(echo, 1, id=name)
        if verb == "spawn":
            self.target.result(PATIENCE_SECONDS)
            self.damage("chunks", store.head(name).stream)
        else:
            # Only a run that is not in memory is read from the store.
            self.target.pause()
            self.damage("head", self.target.id)
        self.run = engine.start(sender, verb, name, id=id_on(store, HOME))

    def damage(self, name, key):
        intact = getattr(self.store, name)

        def read(asked, *rest):
            if self.is_damaged and asked == key:
                raise aion.StoreDamaged("a record fails its checksum")
            return intact(asked, *rest)

        setattr(self.store, name, read)

    def begin(self):
        self.is_damaged = True
        self.run.signal("begin")

    def expect_stall(self):
        with pytest.raises(aion.WorkflowStalled, match=f"{self.target.id}.*checksum"):
            self.run.result(PATIENCE_SECONDS)

    def expect_one_delivery(self):
        if self.verb == "call":
            self.target.resume()
        assert self.run.result(PATIENCE_SECONDS) == 1
        await_delivery(self.engine)
        assert len(events_of(self.target, events.SignalReceived)) == (self.verb == "signal")
        assert len(events_of(self.target, events.UpdateRequested)) == 2 * (self.verb == "call")


@pytest.fixture(params=list(STEPS))
def verb(request):
    return request.param


@pytest.fixture(params=[(1, HOME), (2, HOME), (2, FAR)], ids=["one shard", "near", "far"])
def scene(request, verb):
    count, shard = request.param
    store = MemoryCluster(count, lease_seconds=600) if count > 1 else MemoryStore()
    with aion.Engine(store, WORKFLOWS) as engine:
        yield Scene(store, engine, verb, shard)


def test_the_sender_stalls_and_takes_its_step_again_at_each_retry(scene):
    scene.begin()
    scene.expect_stall()
    assert scene.engine.start(echo, 2).result(PATIENCE_SECONDS) == 2
    scene.run.retry()
    scene.expect_stall()
    assert len(events_of(scene.run, events.WorkflowStalled)) == 2
    scene.is_damaged = False
    scene.run.retry()
    scene.expect_one_delivery()


def test_a_sender_that_was_terminated_takes_its_step_again_when_it_is_retried(scene):
    scene.begin()
    scene.expect_stall()
    scene.run.terminate()
    scene.is_damaged = False
    scene.run.retry(from_seq=scene.run.history()[-1].seq)
    scene.expect_one_delivery()


def test_a_step_that_a_retry_has_abandoned_is_not_taken_again(scene):
    scene.begin()
    scene.expect_stall()
    scene.run.retry(from_seq=events_of(scene.run, events.SignalReceived)[0].seq)
    scene.expect_stall()
    scene.is_damaged = False
    scene.run.retry()
    scene.expect_one_delivery()


@pytest.mark.parametrize("meanwhile", ["pause", "terminate", "terminate and retry"])
def test_the_news_of_the_damage_may_come_late(verb, meanwhile):
    store = MemoryCluster(2, lease_seconds=600)
    with aion.Engine(store, WORKFLOWS) as engine:
        scene = Scene(store, engine, verb, FAR)
        run = scene.run
        store.withheld.add(FAR)
        scene.begin()
        wait_for_event(run, STEPS[verb])
        run.pause() if meanwhile == "pause" else run.terminate()
        if meanwhile == "terminate and retry":
            run.retry(from_seq=run.history()[-1].seq)
        store.withheld.clear()
        await_delivery(engine)
        scene.is_damaged = False
        if meanwhile == "pause":
            run.resume()
        else:
            run.retry(from_seq=run.history()[-1].seq if meanwhile == "terminate" else None)
        scene.expect_one_delivery()


@pytest.mark.parametrize("verb", ["call"])
def test_a_call_that_was_recorded_before_the_damage_is_not_sent_again(scene):
    run = scene.run
    run.signal("begin")
    wait_for_event(scene.target, events.UpdateRequested, 2)
    run.terminate()
    scene.is_damaged = True
    # Within a shard the retry meets the damage itself.
    with contextlib.suppress(aion.StoreDamaged):
        run.retry(from_seq=run.history()[-1].seq)
    await_delivery(scene.engine)
    scene.is_damaged = False
    if run.describe().status == "terminated":
        run.retry(from_seq=run.history()[-1].seq)
    scene.expect_one_delivery()


@pytest.mark.parametrize("verb", ["signal"])
@pytest.mark.parametrize("is_a_strangers", [False, True])
def test_a_spawn_that_was_cancelled_while_blocked_cancels_only_its_child(scene, is_a_strangers):
    engine = scene.engine
    child_id = scene.target.id if is_a_strangers else "child"
    scene.damage("head", child_id)
    scene.is_damaged = True
    run = engine.start(hasty, child_id, id=id_on(scene.store, HOME, "hasty"))
    wait_for_event(run, events.WorkflowStalled)
    scene.is_damaged = False
    run.retry()
    await_delivery(engine)
    cancels = events_of(engine.get(child_id), events.WorkflowCancelRequested)
    assert len(cancels) == (not is_a_strangers)


def test_a_retry_takes_no_turn_while_the_damage_is_still_in_its_shard(verb):
    store = MemoryStore()
    with aion.Engine(store, WORKFLOWS) as engine:
        scene = Scene(store, engine, verb, HOME)
        scene.begin()
        scene.expect_stall()
        scene.run.cancel()
        scene.run.retry()
        scene.expect_stall()


def test_an_export_has_the_step_that_is_to_be_taken_again(scene, tmp_path):
    scene.begin()
    scene.expect_stall()
    scene.is_damaged = False
    scene.engine.export_histories(tmp_path / "runs.jsonl")
    with aion.Client(tmp_path / "copy") as client:
        client.import_histories(tmp_path / "runs.jsonl")
    # An engine's start tries every stalled run again.
    with aion.Engine(tmp_path / "copy", WORKFLOWS) as engine:
        run = engine.get(scene.run.id)
        if scene.verb == "call":
            engine.get(scene.target.id).resume()
        wait_for(lambda: run.describe().status == "completed")
        assert run.result() == 1
