"""Retry and continue-as-new, together with entities, updates, children and schedules."""

import pytest

import aion_actors as aion
from aion_actors import events
from tests.engine.helpers import Collector, failure_of
from tests.support import PATIENCE_SECONDS, await_delivery, wait_for, wait_for_event


@pytest.fixture
def down():
    """While it has an item, `flaky` fails."""
    return [True]


@pytest.fixture
def flaky(down):
    @aion.activity
    def flaky():
        if down:
            raise ConnectionError

    return flaky


class Account(aion.Entity):
    state: int

    async def init(self, ctx):
        self.state = 100

    async def handle_call(self, ctx, amount):
        await ctx.receive("settle")
        self.state -= amount
        return self.state

    @aion.query
    def balance(self):
        return self.state


@aion.workflow
async def patient(ctx, roll=False):
    if roll:
        await ctx.receive("roll")
        ctx.continue_as_new()
    return await ctx.receive("go")


@pytest.mark.parametrize("settled", ["before the retry", "after the retry"])
def test_a_retry_takes_up_an_entity_call_and_does_not_repeat_it(open_engine, flaky, down, settled):
    @aion.workflow
    async def pay(ctx):
        return (await ctx.gather(ctx.entity(Account, "a").call(30), ctx.run(flaky)))[0]

    engine = open_engine(pay, Account)
    assert isinstance(failure_of(engine.start(pay, id="pay")), aion.ActivityFailed)
    await_delivery(engine)
    if settled == "before the retry":
        engine.get("Account/a").signal("settle")
        assert engine.entity(Account, "a").query("balance") == 70
    down.clear()
    open_engine(pay, Account).get("pay").retry()
    engine = open_engine(pay, Account)
    for _ in range(2):
        engine.get("Account/a").signal("settle")
    assert engine.get("pay").result(PATIENCE_SECONDS) == 70
    assert engine.entity(Account, "a").query("balance") == 70


def test_a_retry_that_would_send_a_signal_again_is_refused(open_engine):
    @aion.workflow
    async def sender(ctx):
        ctx.signal("sink", "add", 1)
        raise aion.Failure("no")

    engine = open_engine(sender, Collector)
    sink, run = engine.start(Collector, id="sink"), engine.start(sender)
    failure_of(run)
    with pytest.raises(aion.RetryRefused, match="repeat a message"):
        run.retry()
    await_delivery(engine)
    assert sink.query("seen") == [1]


def test_a_child_spawned_as_its_parent_failed_is_revived(open_engine, down):
    @aion.workflow
    async def parent(ctx):
        child = ctx.spawn(patient, id="child")
        if down:
            raise aion.Failure("no")
        return await child

    engine = open_engine(parent, patient)
    run = engine.start(parent)
    failure_of(run)
    failure_of(engine.get("child"))
    down.clear()
    run.retry()
    engine.get("child").signal("go", 1)
    assert run.result(PATIENCE_SECONDS) == 1


def test_the_key_of_an_update_that_a_retry_drops_is_free_again(open_engine, threads):
    class Fragile(aion.Workflow):
        broken = True

        async def run(self, ctx):
            await ctx.receive("go")
            if Fragile.broken:
                raise aion.Failure("no")
            await ctx.receive("end")

        @aion.update
        async def double(self, ctx, number):
            return number * 2

    run = open_engine(Fragile).start(Fragile)
    run.pause()
    run.signal("go")
    first = threads.submit(run.update, "double", 2, key="k")
    wait_for_event(run, events.UpdateRequested)
    run.resume()
    assert isinstance(first.exception(), aion.NotRunning)
    Fragile.broken = False
    assert run.retry().update("double", 2, key="k", timeout=PATIENCE_SECONDS) == 4


def test_a_retry_revives_the_children_that_its_run_inherited(open_engine, flaky, down):
    @aion.workflow
    async def fragile(ctx):
        await ctx.receive("go")
        await ctx.run(flaky)

    @aion.workflow
    async def parent(ctx, first=True):
        if first:
            ctx.spawn(fragile, id="fragile")
            ctx.spawn(patient, id="sibling")
            ctx.continue_as_new(False)
        await ctx.join("fragile")
        return await ctx.join("sibling")

    engine = open_engine(parent, fragile, patient)
    run = engine.start(parent, id="parent")
    wait_for(lambda: engine.get("parent").run_id != run.run_id)
    engine.get("fragile").signal("go")
    failure_of(run)
    failure_of(engine.get("sibling"))
    down.clear()
    run.retry()
    engine.get("sibling").signal("go", 1)
    assert run.result(PATIENCE_SECONDS) == 1


def test_a_retry_does_not_start_a_deleted_child_afresh(open_engine, flaky):
    @aion.workflow
    async def child(ctx):
        await ctx.run(flaky)

    @aion.workflow
    async def parent(ctx):
        await ctx.spawn(child, id="child")

    engine = open_engine(parent, child)
    run = engine.start(parent)
    failure_of(run)
    engine.get("child").delete()
    with pytest.raises(aion.RetryRefused, match="'child' has been deleted"):
        run.retry()


@pytest.mark.parametrize("child_is", ["paused", "continued"])
def test_a_retry_withdraws_the_cancel_of_a_sibling(open_engine, flaky, down, child_is):
    @aion.workflow
    async def parent(ctx):
        child = ctx.spawn(patient, True, id="child")
        await ctx.receive("go")
        await ctx.run(flaky)
        return await child

    engine = open_engine(parent, patient)
    run = engine.start(parent, id="parent")
    wait_for_event(run, events.ChildWorkflowStarted)
    child = engine.get("child")
    child.pause()
    child.signal("roll")
    run.signal("go")
    failure_of(run)
    if child_is == "continued":
        child.resume()
        failure_of(child)
    down.clear()
    run.retry()
    assert child.status() == ("paused" if child_is == "paused" else "running")
    engine = open_engine(parent, patient)
    engine.get("child").resume()
    engine.get("child").signal("go", 1)
    assert engine.get("parent").result(PATIENCE_SECONDS) == 1


def test_carried_signals_do_not_overtake_a_carried_update(open_engine, threads):
    class Log(aion.Workflow):
        async def run(self, ctx, log):
            self.log = log
            while (item := await ctx.receive("add")) is not None:
                log.append(item)
                if item == "roll":
                    ctx.continue_as_new(log)
            return log

        @aion.update
        async def add(self, ctx, item):
            self.log.append(item)

    run = open_engine(Log).start(Log, [])
    run.pause()
    run.signal("add", "roll")
    run.signal("add", "before")
    updated = threads.submit(run.update, "add", "update")
    wait_for_event(run, events.UpdateRequested)
    run.signal("add", "after")
    run.signal("add")
    run.resume()
    assert run.result(PATIENCE_SECONDS) == ["roll", "before", "update", "after"]
    assert updated.result() is None


@pytest.mark.parametrize(("given", "seconds"), [(None, 900), (5, 5)])
def test_a_continued_run_takes_its_new_versions_timeout(open_engine, clock, given, seconds):
    old, new = (
        aion.workflow(name="w", version=version, run_timeout=timeout)(patient.__wrapped__)
        for version, timeout in ((1, 1), (2, 900))
    )
    engine = open_engine(old, clock=clock)
    run = engine.start(old, True, id="w", run_timeout=given)
    engine.load(new)
    run.signal("roll")
    wait_for(lambda: engine.get("w").version == 2)
    assert engine.get("w").history()[0].timeout_microseconds == seconds * 1_000_000


def test_a_catch_up_tick_is_not_skipped_for_a_run_that_had_timed_out(open_engine, clock):
    job = aion.workflow(run_timeout="90m")(patient.__wrapped__)
    engine = open_engine(job, clock=clock)
    engine.schedules.create("s", job, every="1h")
    clock.advance("1h")
    wait_for(engine.count)
    engine.close()
    clock.advance("630m")
    engine = open_engine(job, clock=clock)
    wait_for(lambda: engine.count() == 2)
    assert [run.status() for run in engine.list()] == ["running", "timed_out"]


def test_a_cast_that_is_refused_is_logged(open_engine, caplog):
    class Sink(aion.Entity):
        async def handle_cast(self, ctx, message): ...

    @aion.workflow
    async def flood(ctx):
        for number in range(3):
            ctx.entity(Sink, "s").cast(number)

    engine = open_engine(flood, Sink, max_pending_signals=2)
    engine.start(flood).result()
    await_delivery(engine)
    assert caplog.text.count("had a message refused") == 1
