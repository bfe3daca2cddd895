import contextlib
import io
import itertools
import threading
from unittest import mock

import pytest

import aion_actors as aion
from aion_actors.model.limits import DEFAULT_LIMITS
from aion_actors.stores.opening import open_store
from aion_actors.testing import VirtualEngine, replay
from aion_actors.workflow.registry import Registry
from aion_actors.workflow.replaying import replay_stream
from tests.testing.shop import Daily, Receipt, Tally, charge, gate, notify, pay, relay


@aion.workflow(name="pay")
async def pay_and_tell(ctx, amount: int):
    await ctx.run(notify, "paying")
    return await ctx.run(charge, amount)


@aion.workflow
async def checkout(ctx):
    await ctx.run(charge, 1)
    await ctx.run(notify, await ctx.receive("go"))
    await ctx.receive("end")


def export(engine):
    engine.export_histories(file := io.StringIO())
    return io.StringIO(file.getvalue())


@pytest.fixture(params=["events", "run", "export"])
def recorded(request):
    """Gives a run's history in each of the forms."""
    return {
        "events": lambda engine, run: run.history(),
        "run": lambda engine, run: run,
        "export": lambda engine, run: export(engine),
    }[request.param]


def test_changed_code_is_refused_with_the_steps_and_the_line(aion_engine, recorded):
    engine = aion_engine([pay], {charge: (fake := mock.Mock(return_value=Receipt(1)))})
    run = engine.start(pay, 1)
    run.result()
    history = recorded(engine, run)
    with mock.patch.object(threading.Thread, "start", side_effect=AssertionError):
        assert replay(history, [pay]) == 1
    with pytest.raises(aion.NonDeterminism, match=r"'charge'.*'notify'.*:\d+ in pay_and_tell"):
        replay(recorded(engine, run), [pay_and_tell])
    assert fake.call_count == 1


def test_an_early_return_or_a_crash_names_the_workflows_line(aion_engine):
    @aion.workflow(name="pay")
    async def lazy(ctx, amount): ...

    @aion.workflow(name="pay")
    async def broken(ctx, amount):
        return {}[amount]

    run = aion_engine([pay]).start(pay, 1)
    run.result()
    with pytest.raises(aion.NonDeterminism, match=r"return.* in lazy"):
        replay(run, [lazy])
    with pytest.raises(aion.NonDeterminism, match=r"KeyError.* in broken"):
        replay(run, [broken])


@pytest.mark.parametrize("state", ["open", "paused", "terminated", "cancelled", "stalled"])
def test_no_state_gives_a_false_alarm(aion_engine, recorded, state):
    engine = aion_engine([checkout])
    run = engine.start(checkout)
    engine.settle()
    if state in ("paused", "terminated"):
        run.pause()
    run.signal("go", 5 if state == "stalled" else "text")
    if state in ("terminated", "cancelled"):
        run.terminate() if state == "terminated" else run.cancel()
    engine.advance("1m")
    assert run.status() == state.replace("open", "running")
    assert replay(recorded(engine, run), [checkout]) == 1


def test_a_retried_run_replays(aion_engine, recorded):
    engine = aion_engine([pay], {charge: mock.Mock(side_effect=aion.Failure("no"))})
    run = engine.start(pay, 1)
    for fake in (mock.Mock(side_effect=aion.Failure("still no")), None):
        with pytest.raises(aion.WorkflowFailed):
            run.result()
        engine.mock(charge, fake)
        run.retry()
    assert run.result() == Receipt(1)
    assert replay(recorded(engine, run), [pay]) == 1


def test_a_patch_fits_the_runs_from_both_sides_of_it(aion_engine, recorded):
    @aion.workflow(name="checkout")
    async def patched(ctx):
        if ctx.patched("greet"):
            await ctx.run(notify, "hello")
        await checkout(ctx)

    engine = aion_engine([checkout])
    old = engine.start(checkout)
    engine.restart([patched])
    new = engine.start(patched)
    engine.settle()
    assert all(replay(recorded(engine, run), [patched]) for run in (old, new))


def carrying(engine):
    run = engine.start(relay, 0, 4)
    run.pause()
    for number in (1, 2, 3, 4):
        run.signal("add", number)
    run.resume()
    assert run.result() == 10
    return engine.get(run.id)


def test_carried_signals_are_replayed_for_every_run(aion_engine):
    @aion.workflow(name="relay")
    async def changed(ctx, total, left):
        await ctx.run(notify, str(await ctx.receive("add", timeout="1d") * 2))

    engine = aion_engine([relay])
    run = carrying(engine)
    assert replay(run, [relay]) == replay(export(engine), [relay]) == 4
    with pytest.raises(aion.NonDeterminism):
        replay(run, [changed])


def test_events_without_their_carried_signals_are_checked_as_far_as_they_can_be(
    aion_engine, caplog
):
    @aion.workflow(name="relay")
    async def changed(ctx, total, left):
        await ctx.sleep(1)

    history = carrying(aion_engine([relay])).history()
    assert replay(history, [relay]) == 0
    assert "only in part" in caplog.text
    with pytest.raises(aion.NonDeterminism):
        replay(history, [changed])


def test_entities_and_updates_replay(aion_engine, recorded):
    engine = aion_engine([Tally, Daily])
    tally, daily = engine.entity(Tally, "t"), engine.start(Daily)
    tally.call(1)
    engine.get(tally.id).pause()
    for _ in range(450):
        tally.cast(1)
    engine.get(tally.id).resume()
    assert (tally.call(1), daily.update("wait", 2)) == (452, 2)
    for run in (engine.get(tally.id), daily):
        replay(recorded(engine, run), [Tally, Daily])


def test_open_only_passes_over_ended_runs(aion_engine, tmp_path):
    engine = aion_engine([pay, gate])
    engine.start(gate), engine.start(pay, 1).result()
    engine.export_histories(tmp_path / "all.jsonl")
    assert replay(tmp_path / "all.jsonl", [gate, pay_and_tell], open_only=True) == 1
    assert replay(engine.list(), [gate, pay]) == 2
    with pytest.raises(aion.InvalidValue, match="'pay' version 1, which is not among"):
        replay(tmp_path / "all.jsonl", [gate])


@pytest.mark.parametrize("history", [None, [], [1], b"x", [aion.events.WorkflowPaused()]])
def test_what_is_not_a_history_is_refused(history):
    with pytest.raises(aion.InvalidValue):
        replay(history, [pay])


def test_a_stream_of_a_store_replays_with_no_engine(store_path):
    with aion.Engine(store_path, [pay]) as engine:
        engine.start(pay, 1, id="p").result()
    with contextlib.closing(open_store(store_path)) as store:
        replay_stream(store, "p", Registry([pay], DEFAULT_LIMITS))
        with pytest.raises(aion.NonDeterminism):
            replay_stream(store, "p", Registry([pay_and_tell], DEFAULT_LIMITS))


COUNTER = itertools.count()


@aion.workflow
async def fickle(ctx):
    await ctx.run(charge, next(COUNTER))


def test_closing_finds_non_determinism_once():
    engine = VirtualEngine([fickle])
    engine.start(fickle, id="f").result()
    with pytest.raises(aion.NonDeterminism, match=r"'f'.*in fickle"):
        engine.close()
    engine.close()


def test_closing_does_not_hide_the_tests_own_error():
    with pytest.raises(KeyError), VirtualEngine([fickle]) as engine:
        engine.start(fickle).result()
        raise KeyError


def test_a_run_that_ended_is_not_held_to_later_code():
    with VirtualEngine([pay]) as engine:
        engine.start(pay, 1).result()
        engine.restart([pay_and_tell])
        engine.start(pay_and_tell, 1).result()
