"""Following committed events."""

import asyncio
import contextlib
import gc
import weakref
from concurrent.futures import Future

import pytest

import aion_actors as aion
from aion_actors import events
from tests.engine.helpers import Collector, double, echo, running, waiter
from tests.support import PATIENCE_SECONDS, wait_for


def catch_up(engine):
    """A cluster's events come by a feed, which a new subscription first reads to its end."""
    engine.subscribe().close()


def drained(engine, subscription):
    catch_up(engine)
    subscription.close()
    return list(subscription)


@pytest.mark.parametrize("options", [{}, {"hibernate_after": 0}], ids=["resident", "hibernating"])
def test_a_subscription_gives_what_history_does_filtered_by_id_and_family(open_engine, options):
    single = running(double, 2)
    engine = open_engine(single, echo, **options)
    everything, one = engine.subscribe(), engine.subscribe("a")
    activities = engine.subscribe(family="activity")
    several = engine.subscribe("b", None, [events.Family.WORKFLOW, "Timer"])
    runs = [engine.start(single, id=name) for name in "ab"]
    assert [run.result() for run in runs] == [4, 4]
    a, b = (run.history() for run in runs)
    assert drained(engine, one) == a
    assert drained(engine, several) == [b[0], b[-1]]
    assert sorted(drained(engine, everything), key=lambda each: each.workflow_id) == a + b
    assert (
        sorted(drained(engine, activities), key=lambda each: each.workflow_id) == a[1:-1] + b[1:-1]
    )


def test_an_id_is_followed_through_continue_as_new_and_a_run_is_not(open_engine):
    @aion.workflow
    async def twice(ctx, first):
        if first:
            await ctx.receive("go")
            ctx.continue_as_new(False)

    engine = open_engine(twice)
    run = engine.start(twice, True, id="a")
    by_id, by_run = engine.subscribe("a"), engine.subscribe(run_id=run.run_id)
    run.signal("go")
    run.result()
    assert drained(engine, by_run) == run.history()[1:]
    assert drained(engine, by_id) == run.history()[1:] + engine.get("a").history()


def test_after_a_restart_nothing_that_is_replayed_comes_again(open_engine):
    engine = open_engine(Collector)
    before = engine.subscribe()
    engine.start(Collector, id="a").signal("add", 1)
    engine = open_engine(Collector)
    after = engine.subscribe()
    run = engine.get("a")
    run.signal("add")
    assert run.result() == [1]
    assert list(before) + drained(engine, after) == run.history()


def test_a_slow_reader_is_told_exactly_how_many_of_its_events_it_missed(open_engine):
    engine = open_engine(Collector, echo)
    run = engine.start(Collector)
    slow = engine.subscribe(family="signal", capacity=3)
    for count, missed in [(10, [aion.Lagged(7)]), (3, []), (4, [aion.Lagged(1)])]:
        for number in range(count):
            run.signal("add", number)
        engine.start(echo, 0).result()
        catch_up(engine)
        assert [slow.get(0) for _ in missed] == missed
        assert [slow.get(0).payload for _ in range(3)] == list(range(count))[-3:]
    assert drained(engine, slow) == []


def test_a_reader_that_races_the_engine_accounts_for_every_event(open_engine, threads):
    engine = open_engine(echo)
    with engine.subscribe(capacity=5) as subscription:
        reading = threads.submit(list, subscription)
        for run in engine.start_many(echo, range(500)):
            run.result()
        catch_up(engine)
    items = reading.result(PATIENCE_SECONDS)
    assert sum(getattr(item, "skipped", 1) for item in items) == 1000


def test_an_event_comes_only_once_it_is_committed(open_watched, threads):
    engine, store = open_watched(waiter)
    subscription = engine.subscribe()
    with store.broken(), pytest.raises(aion.StoreError):
        engine.start(waiter, id="lost")
    with store.held() as gate:
        threads.submit(engine.start, waiter, id="kept")
        gate.reached()
        with pytest.raises(TimeoutError):
            subscription.get(0)
    first = subscription.get(PATIENCE_SECONDS)
    engine.get(first.workflow_id).signal("go")
    assert (first.workflow_id, type(first)) == ("kept", events.WorkflowStarted)


async def follow(client, seen):
    async with await client.subscribe("a") as subscription:
        seen.append("ready")
        async for event in subscription:
            seen.append(event)
    seen.append("ended")


@pytest.mark.parametrize("reader", ["task", "process"])
def test_async_readers_are_woken_by_each_event(open_engine, threads, reader):
    engine, seen = open_engine(waiter), []

    async def process(ctx):
        await follow(ctx.client, seen)

    if reader == "task":
        threads.submit(asyncio.run, follow(engine.aio, seen))
    else:
        engine.runtime.spawn(process)
    wait_for(lambda: seen)
    run = engine.start(waiter, id="a")
    wait_for(lambda: len(seen) == 2)
    run.signal("go")
    wait_for(lambda: len(seen) == 4)
    assert seen[1:] == run.history()
    engine.close()
    if reader == "task":
        wait_for(lambda: seen[-1] == "ended")


def test_a_process_may_not_block_on_a_subscription(open_engine):
    engine, errors = open_engine(), []

    async def process(ctx):
        try:
            next(ctx.client.subscribe())
        except aion.Deadlock as error:
            errors.append(str(error))

    engine.runtime.join(engine.runtime.spawn(process))
    assert "async for" in errors[0]


def test_waits_that_are_given_up_lose_no_event_and_keep_no_memory(open_engine):
    engine = open_engine(waiter)

    def futures():
        gc.collect()
        return sum(type(each) in (Future, asyncio.Event) for each in gc.get_objects())

    async def poll():
        subscription, before = engine.aio.subscribe(), futures()
        for _ in range(100):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0):
                    await anext(subscription)
        assert futures() - before < 10
        await engine.aio.start(waiter)
        return await anext(subscription)

    assert type(asyncio.run(poll())) is events.WorkflowStarted


def test_closing_ends_a_waiting_reader_and_takes_no_more(open_engine, threads):
    engine = open_engine(echo)
    subscription = engine.subscribe()
    reading = threads.submit(list, subscription)
    subscription.close()
    engine.start(echo, 1).result()
    assert reading.result(PATIENCE_SECONDS) == []
    with pytest.raises(aion.Closed):
        subscription.get()
    engine.close()
    with pytest.raises(aion.Closed):
        engine.subscribe()


def test_the_engine_does_not_keep_a_forgotten_subscription(open_engine):
    engine = open_engine(echo)
    forgotten = weakref.ref(engine.subscribe())
    assert engine.start(echo, 1).result() == 1
    assert forgotten() is None


def test_bad_arguments_are_refused(open_engine):
    engine = open_engine()
    for name, values in {
        "workflow_id": ["", 1],
        "run_id": ["", 1],
        "family": ["timers", 1, ["timer", None]],
        "capacity": [0, 1.5, None, 2**70],
    }.items():
        for value in values:
            with pytest.raises(aion.InvalidValue):
                engine.subscribe(**{name: value})
    with pytest.raises(aion.InvalidValue):
        engine.subscribe().get("soon")
