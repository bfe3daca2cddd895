"""Failures are logged with their exceptions, and keep their tracebacks."""

import logging
import traceback

import pytest

import aion_actors as aion
from aion_actors import events
from tests.engine.executors.groups import query
from tests.engine.helpers import failure_of, running
from tests.support import wait_for, wait_for_event


@aion.activity(retry=aion.Retry(3, initial=0))
def fetch():
    raise ConnectionError("no route\x1b[2J")


@aion.workflow
async def child(ctx):
    await ctx.run(query)


@aion.workflow
async def parent(ctx):
    await ctx.spawn(child)


@aion.workflow
async def buggy(ctx):
    return 1 / 0


def reports(caplog):
    return [(each.levelname, type(each.exc_info[1])) for each in caplog.records if each.exc_info]


def test_each_failed_attempt_and_the_failed_run_are_logged_once(open_engine, caplog):
    @aion.workflow
    async def order(ctx):
        ctx.on_query("ping", lambda: "pong")
        await ctx.run(fetch)

    run = open_engine(order).start(order, id="one")
    failure_of(run)
    assert open_engine(order).get("one").query("ping", allow_ended=True) == "pong"
    assert reports(caplog) == [
        ("WARNING", ConnectionError),
        ("WARNING", ConnectionError),
        ("ERROR", ConnectionError),
        ("ERROR", aion.ActivityFailed),
    ]
    first = caplog.records[0]
    assert (first.workflow_id, first.run_id) == ("one", run.run_id)
    assert [each.name for each in traceback.extract_tb(first.exc_info[2])] == ["fetch"]
    assert "\x1b" not in caplog.text


def test_timeouts_and_stalls_are_logged(open_engine, caplog, clock, gate):
    hang = aion.activity(lambda: gate.wait(), name="hang", timeout=1, retry=aion.Retry(2, "1h"))
    engine = open_engine(running(hang), buggy, clock=clock)
    run = engine.start("single", run_timeout=10)
    gate.reached()
    clock.advance(1)
    wait_for_event(run, events.ActivityAttemptFailed)
    clock.advance(10)
    failure_of(run)
    engine.start(buggy)
    expected = [("WARNING", TimeoutError), ("ERROR", TimeoutError), ("ERROR", ZeroDivisionError)]
    wait_for(lambda: reports(caplog) == expected)


def test_a_flood_is_cut_short_and_counted_and_hides_no_other_failure(open_engine, caplog, clock):
    @aion.workflow
    async def flood(ctx):
        once = fetch.options(retry=None)
        await ctx.gather(*(ctx.run(once) for _ in range(50)), return_exceptions=True)
        await ctx.gather(ctx.run(query), return_exceptions=True)

    caplog.set_level(logging.INFO, "aion_actors")
    engine = open_engine(flood, clock=clock)
    one_minute = [("ERROR", ConnectionError)] * 10 + [("INFO", aion.Failure)]
    engine.start(flood).result()
    assert reports(caplog) == one_minute
    clock.advance(60)
    engine.start(flood).result()
    engine.close()
    assert reports(caplog) == one_minute * 2
    assert caplog.text.count("40 more failure(s) were not logged") == 2


def test_the_callers_traceback_leads_from_the_cause_through_each_workflow(open_engine, tmp_path):
    failure_of(open_engine(parent, child).start(parent, id="one"))
    open_engine(parent, child).export_histories(tmp_path / "export")
    with aion.Engine(":memory:", [parent, child]) as engine:
        engine.import_histories(tmp_path / "export")
        with pytest.raises(aion.WorkflowFailed) as raised:
            engine.get("one").result()
        described = engine.get("one").describe().traceback
    for text in ("".join(traceback.format_exception(raised.value)), described):
        places = ["KeyError: 'column'", "from error", "in child", "in parent"]
        assert sorted(places, key=text.index) == places
    assert "handles.py" not in described
    assert vars(raised.value.failure) == {}


def test_a_failure_keeps_the_one_that_was_being_handled(open_engine):
    @aion.workflow
    async def order(ctx):
        try:
            await ctx.run(query)
        except aion.Failure:
            await ctx.run(fetch)

    run = open_engine(order).start(order)
    failure_of(run)
    assert "KeyError: 'column'" in run.describe().traceback
    assert "in fetch" in run.describe().traceback


@pytest.mark.parametrize(("max_value_bytes", "most"), [(2**26, 20_100), (4000, 1000)])
def test_a_long_traceback_is_cut_and_takes_no_room_from_attributes(
    open_engine, caplog, max_value_bytes, most
):
    caplog.set_level(logging.CRITICAL)

    @aion.workflow
    async def order(ctx):
        failure = aion.Failure("short")
        failure.details = "d" * 3000
        raise failure from ValueError("v" * 10**6)

    run = open_engine(order, max_value_bytes=max_value_bytes).start(order)
    assert failure_of(run).details == "d" * 3000
    assert len(text := run.describe().traceback) <= most
    assert "raise failure from" in text
