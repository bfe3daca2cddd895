"""`retry()` while messages are on their way between shards. The seeds leave most of this out."""

import itertools

import pytest

import aion_actors as aion
from aion_actors import events
from aion_actors.history import rows
from aion_actors.model.ids import shard_of
from tests.engine.helpers import failure_of
from tests.simulation.cluster_store import MemoryCluster
from tests.support import PATIENCE_SECONDS, await_delivery, events_of, wait_for, wait_for_event

HOME, FAR, FARTHER = SHARDS = range(3)
BROKEN = []


def id_in(shard, prefix):
    ids = (f"{prefix}{number}" for number in itertools.count())
    return next(id for id in ids if shard_of(id, len(SHARDS)) == shard)


MAIN, OTHER, THIRD = (id_in(shard, "run") for shard in SHARDS)
ACCOUNT = id_in(FAR, "Account/")
KEY = ACCOUNT.partition("/")[2]


@aion.activity
def flaky():
    if BROKEN:
        raise ConnectionError


class Account(aion.Entity):
    state: int

    async def init(self, ctx):
        self.state = 100

    async def handle_call(self, ctx, amount):
        if not await ctx.receive("settle"):
            raise aion.Failure("declined")
        self.state -= amount
        return self.state

    async def handle_cast(self, ctx, amount):
        self.state -= amount

    @aion.query
    def balance(self):
        return self.state


@aion.workflow
async def patient(ctx, child_id=None):
    if child_id:
        return await ctx.spawn(patient, id=child_id, on_parent_close="terminate")
    return await ctx.receive("go")


@aion.workflow
async def fragile(ctx):
    await ctx.run(flaky)
    return "mended"


@aion.workflow
async def main(ctx, kind, *arguments):
    """It takes a step that reaches another shard, and fails before it looks at the answer."""
    steps = {
        "signal": lambda: ctx.signal(OTHER, "note", 1),
        "cast": lambda: ctx.entity(Account, KEY).cast(30),
        "call": lambda: ctx.entity(Account, KEY).call(30),
        "spawn": lambda: ctx.spawn(patient, arguments[1], id=OTHER, on_parent_close=arguments[0]),
    }
    step = steps[kind]()
    await ctx.receive("fail")
    await ctx.run(flaky)
    try:
        return await step
    except (aion.WorkflowNotFound, aion.NotRunning, aion.Failure) as error:
        return type(error).__name__


@aion.workflow
async def parent(ctx):
    return await ctx.spawn(fragile, id=OTHER)


class Rig:
    def __init__(self, engine, store):
        self.engine, self.store, self.withheld = engine, store, store.withheld

    def start(self, kind, *arguments, holding=()):
        self.withheld.update(holding)
        self.run = self.engine.start(main, kind, *arguments, id=MAIN)

    def fail(self):
        self.run.signal("fail")
        assert isinstance(failure_of(self.run), aion.ActivityFailed)

    def deliver(self):
        self.withheld.clear()
        await_delivery(self.engine)

    def retry(self, when):
        """What is withheld is delivered "before" the retry, "after" it, or after a "second"."""
        if when == "before":
            self.deliver()
        if when == "second":
            assert isinstance(failure_of(self.run.retry()), aion.ActivityFailed)
        BROKEN.clear()
        self.run.retry()
        self.deliver()

    def result(self):
        return self.run.result(PATIENCE_SECONDS)


@pytest.fixture
def rig():
    BROKEN[:] = [True]
    store = MemoryCluster(len(SHARDS), lease_seconds=600)
    with aion.Engine(store, [main, parent, patient, fragile, Account]) as engine:
        yield Rig(engine, store)


whenever = pytest.mark.parametrize("when", ["before", "after", "second"])
wherever = pytest.mark.parametrize("held", [FAR, HOME], ids=["message", "answer"])


@whenever
@wherever
def test_a_signal_on_its_way_is_delivered_once(rig, held, when):
    target = rig.engine.start(patient, id=OTHER)
    rig.start("signal", holding=[held])
    rig.fail()
    rig.retry(when)
    assert rig.result() is None
    assert len(events_of(target, events.SignalReceived)) == 1


@whenever
@wherever
def test_a_signal_on_its_way_to_nobody_is_refused(rig, held, when):
    rig.start("signal", holding=[held])
    rig.fail()
    rig.retry(when)
    assert rig.result() == "WorkflowNotFound"


def test_a_signal_that_was_refused_after_the_failure_is_sent_again_once(rig):
    rig.start("signal", holding=[FAR])
    rig.fail()
    rig.deliver()
    target = rig.engine.start(patient, id=OTHER)
    rig.withheld.add(FAR)
    rig.retry("second")
    assert rig.result() is None
    assert len(events_of(target, events.SignalReceived)) == 1


@whenever
@wherever
def test_a_cast_on_its_way_is_handled_once(rig, held, when):
    rig.start("cast", holding=[held])
    rig.fail()
    rig.retry(when)
    assert rig.result() is None
    assert rig.engine.entity(Account, KEY).query("balance") == 70


@whenever
def test_a_call_on_its_way_is_taken_up(rig, when):
    rig.start("call", holding=[FAR])
    rig.fail()
    rig.retry(when)
    for _ in range(2):
        rig.engine.get(ACCOUNT).signal("settle", True)
    assert rig.result() == 70
    assert len(events_of(rig.engine.get(ACCOUNT), events.UpdateRequested)) == 1


@whenever
@pytest.mark.parametrize("succeeds", [True, False])
def test_a_call_whose_answer_is_on_its_way_is_repeated_only_if_known_to_have_failed(
    rig, succeeds, when
):
    rig.start("call", holding=[HOME])
    rig.fail()
    wait_for(lambda: rig.engine.count() == 2)
    account = rig.engine.get(ACCOUNT)
    account.signal("settle", succeeds)
    wait_for_event(account, events.UpdateCompleted)
    rig.retry(when)
    account.signal("settle", True)
    is_repeated = not succeeds and when == "before"
    assert rig.result() == (70 if succeeds or is_repeated else "Failure")
    assert len(events_of(account, events.UpdateRequested)) == 1 + is_repeated


def test_a_call_that_is_taken_up_fails_when_its_entity_is_terminated(rig):
    rig.start("call", holding=[FAR])
    rig.fail()
    rig.retry("after")
    rig.engine.get(ACCOUNT).terminate()
    assert rig.result() == "NotRunning"


@whenever
@pytest.mark.parametrize("held", [FAR, FARTHER, HOME])
@pytest.mark.parametrize("policy", ["cancel", "terminate", "abandon"])
def test_the_children_that_the_failure_stops_go_on(rig, policy, held, when):
    rig.start("spawn", policy, THIRD)
    wait_for(lambda: rig.engine.count() == 3)
    rig.withheld.add(held)
    rig.fail()
    rig.retry(when)
    rig.engine.get(THIRD).signal("go", 1)
    assert rig.result() == 1


@whenever
def test_a_childs_result_that_is_on_its_way_reaches_the_retry(rig, when):
    rig.start("spawn", "cancel", None, holding=[HOME])
    wait_for(lambda: rig.engine.count() == 2)
    child = rig.engine.get(OTHER)
    child.signal("go", 1)
    child.result(PATIENCE_SECONDS)
    rig.fail()
    rig.retry(when)
    assert rig.result() == 1


@whenever
def test_a_join_on_its_way_is_made_by_the_retry_alone(rig, when):
    target = rig.engine.start(patient, None, id=OTHER)
    rig.start("spawn", "cancel", None, holding=[FAR])
    rig.fail()
    rig.retry(when)
    assert len(list(rows.each_with_prefix(rig.store, rows.JOINERS))) == 1
    target.signal("go", 1)
    assert rig.result() == 1


def test_a_failed_child_is_retried_through_its_parent(rig):
    rig.run = rig.engine.start(parent, id=MAIN)
    failure_of(rig.run)
    with pytest.raises(aion.RetryRefused, match="has taken its failure"):
        rig.engine.get(OTHER).retry()
    rig.withheld.add(FAR)
    rig.retry("after")
    assert rig.result() == "mended"
