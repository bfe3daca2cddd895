"""What `describe` reads, and the retry that it suggests for code that has left its history."""

import attrs
import pytest

import aion_actors as aion
from aion_actors import events
from tests.engine.deploys import stall_of
from tests.support import events_of, wait_for, wait_for_event

done = []


@aion.activity
def step(name: str) -> None:
    done.append(name)


@aion.activity(retry=aion.Retry(3, initial="1h", max_delay="1h"))
def flaky() -> None:
    raise ConnectionError("no route")


@aion.workflow
async def long_lived(ctx, steps: int):
    waits = [ctx.task(ctx.sleep("9d")), ctx.run(flaky)]
    for _ in range(steps):
        await ctx.run(step, "x" * 100)
    await ctx.receive("end", int)
    return len(waits)


def start_long_lived(engine, steps):
    run = engine.start(long_lived, steps)
    run.signal("end", "no number")
    wait_for_event(run, events.ActivityAttemptFailed)
    wait_for(lambda: run.describe().unhandled)
    return run


def test_a_long_run_costs_no_more_to_describe_than_a_short_one(open_watched):
    engine, store = open_watched(long_lived)

    def bytes_read(run):
        store.bytes_read = 0
        run.describe()
        return store.bytes_read

    short, long = start_long_lived(engine, 5), start_long_lived(engine, 500)
    assert bytes_read(long) < 2 * bytes_read(short)
    for run in (short, long):
        run.signal("end", 1)
        run.result()
    assert bytes_read(long) < 2 * bytes_read(short)


@pytest.mark.parametrize("is_paused", [False, True])
def test_history_alone_tells_the_same_as_the_process(open_engine, location, is_paused):
    engine = open_engine(long_lived)
    run = start_long_lived(engine, 2)
    if is_paused:
        run.pause()
    told = run.describe()
    assert sorted(each.kind for each in told.waiting_for) == ["activity", "signal", "timer"]
    assert told.event_count == len(run.history())
    engine.close()
    with aion.Client(location) as client:
        read = client.get(run.id).describe()
    assert read == attrs.evolve(told, waiting_for=told.waiting_for[:2])


@aion.activity
def unlock() -> None:
    done.append("unlock")


def order(*, has_bug, waits_to_clean_up=False):
    @aion.workflow(name="order")
    async def code(ctx):
        try:
            await ctx.run(step, "charge")
            if has_bug:
                raise KeyError("address")
            await ctx.run(step, "ship")
        finally:
            await (ctx.receive("go") if waits_to_clean_up else ctx.run(unlock))

    return code


def stall_and_deploy_the_fix(open_engine, id="order", **how):
    done.clear()
    run = open_engine(order(has_bug=True, **how)).start("order", id=id)
    if how:
        wait_for_event(run, events.ActivityCompleted)
        run.signal("go")
    assert "KeyError" in stall_of(run)
    assert run.describe().suggested_retry is None
    run = open_engine(order(has_bug=False, **how)).get(id)
    wait_for(lambda: run.describe().suggested_retry)
    return run


def test_the_suggested_retry_drops_what_a_finally_did_for_a_crash(open_engine):
    run = stall_and_deploy_the_fix(open_engine, "-my order")
    seq = events_of(run, events.ActivityScheduled)[-1].seq
    assert run.describe().suggested_retry == aion.SuggestedRetry(
        seq, f"aion retry --from-seq {seq} -- '-my order'", [f"activity 'unlock' (event {seq})"]
    )
    run.retry(seq).result()
    assert done == ["charge", "unlock", "ship", "unlock"]
    told = run.describe()
    assert (told.suggested_retry, told.event_count) == (None, len(run.history()))


def test_a_step_that_must_lose_its_result_is_listed_as_repeated(open_engine):
    run = stall_and_deploy_the_fix(open_engine, waits_to_clean_up=True)
    retry = run.describe().suggested_retry
    assert retry.repeats == ["activity 'step' (event 2)"]
    run.retry(retry.from_seq).result()
    assert done == ["charge", "charge", "ship"]
