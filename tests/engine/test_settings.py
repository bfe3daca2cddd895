import pytest

import aion_actors as aion
from aion_actors import events
from tests.engine.helpers import Collector, double, echo, waiter
from tests.support import events_of, wait_for_event


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_residents": 1}, "did you mean 'max_resident'"),
        ({"zzz": 1}, "the choices are"),
        ({"max_resident": 0}, "max_resident"),
        ({"activity_threads": True}, "activity_threads"),
        ({"hibernate_after": "soon"}, "hibernate_after"),
        ({"shutdown_grace": -1}, "shutdown_grace"),
        ({"check_arguments": "no"}, "check_arguments"),
        ({"max_value_bytes": 2**31}, "at most"),
        ({"max_value_depth": 201}, "at most"),
        ({"warn_events": 1.5}, "warn_events"),
        ({"max_events": 2**32}, "at most"),
        ({"max_pending_signals": None}, "max_pending_signals"),
        ({"lifespan": 1}, "lifespan"),
        ({"workflows": echo}, "list of workflows"),
        ({"workflows": [double]}, "not a workflow"),
        ({"workflows": [echo, aion.workflow("echo")(waiter.__wrapped__)]}, "two workflows"),
        ({"store": None}, "store must be a path"),
    ],
)
def test_a_bad_option_is_refused_before_the_store_is_made(store_path, options, message):
    with pytest.raises(aion.InvalidValue, match=message):
        aion.Engine(**{"store": store_path, **options})
    assert not store_path.exists()


@pytest.mark.parametrize(
    ("setting", "fits", "too_much"),
    [
        ({"max_value_bytes": 1000}, b"x" * 900, b"x" * 1001),
        ({"max_value_depth": 3}, [[[1]]], [[[[1]]]]),
    ],
)
def test_value_limits_apply_to_inputs_and_signals(open_engine, setting, fits, too_much):
    engine = open_engine(echo, waiter, **setting)
    run = engine.start(waiter)
    with pytest.raises(aion.InvalidValue):
        engine.start(echo, too_much)
    with pytest.raises(aion.InvalidValue):
        run.signal("go", too_much)
    run.signal("go", fits)
    assert run.result() == engine.start(echo, fits).result() == fits


def test_a_long_history_warns_once_then_stalls_until_the_limit_is_raised(open_engine, caplog):
    @aion.workflow
    async def long(ctx):
        return [await ctx.run(double, number) for number in range(10)]

    run = open_engine(long, warn_events=10, max_events=20).start(long, id="long")
    with pytest.raises(aion.WorkflowStalled, match="max_events"):
        run.result()
    run = open_engine(long, warn_events=10).get("long")
    assert run.result() == list(range(0, 20, 2))
    assert len(events_of(run, events.ActivityStarted)) == 10
    assert caplog.text.count("warn_events") == 1


def test_senders_are_refused_while_too_many_signals_are_unconsumed(open_engine):
    @aion.workflow
    async def sender(ctx):
        try:
            await ctx.signal("full", "other")
        except aion.TooManySignals:
            return "refused"

    run = open_engine(waiter, max_pending_signals=2).start(waiter, id="full")
    run.signal("other")
    run.signal("other")
    engine = open_engine(waiter, sender, max_pending_signals=2)
    with pytest.raises(aion.TooManySignals):
        engine.get("full").signal("other")
    assert engine.start(sender).result() == "refused"


def test_a_consumed_signal_frees_its_place_once_however_often_it_is_replayed(open_engine):
    open_engine(Collector).start(Collector, id="one")
    for number in range(3):
        run = open_engine(Collector, max_pending_signals=1).get("one")
        run.signal("add", number)
        assert run.query("seen") == list(range(number + 1))
    run.signal("other")
    with pytest.raises(aion.TooManySignals):
        run.signal("other")


def test_changed_arguments_stall_a_run_unless_check_arguments_is_off(open_engine):
    def doubling(text):
        @aion.workflow
        async def code(ctx):
            result = await ctx.run(double, text)
            await ctx.receive("go")
            return result

        return code

    wait_for_event(open_engine(doubling("a")).start("code", id="one"), events.ActivityCompleted)
    run = open_engine(doubling("b")).get("one")
    run.signal("go")
    with pytest.raises(aion.WorkflowStalled, match="'a', but the code gave 'b'"):
        run.result()
    assert open_engine(doubling("b"), check_arguments=False).get("one").result() == "aa"
