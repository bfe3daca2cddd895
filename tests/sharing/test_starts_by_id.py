"""Starts with `signal`, `reuse` and `debounce`, and signals that are held for a run to come."""

import contextlib
from datetime import UTC, datetime, timedelta

import pytest

import aion_actors as aion
from aion_actors import events
from aion_actors.history import rows
from aion_actors.testing import VirtualEngine
from tests.engine.helpers import echo, lands_but_fails
from tests.support import PATIENCE_SECONDS, events_of, wait_for, wait_for_event

ONE = aion.Queue("one", concurrency=1)
LEFT = (rows.KEPT, rows.KEPT_TALLIES, rows.EXPECTED, rows.TIMERS)


@aion.workflow
async def gather(ctx, label: str, count: int = 1):
    return [label, *[await ctx.receive("item") for _ in range(count)]]


@aion.workflow
async def stamp(ctx, label):
    return label, ctx.now()


@aion.workflow
async def relay(ctx, label, hops=1):
    item = await ctx.receive("item")
    return await ctx.continue_as_new(label, hops - 1) if hops else [label, item]


@aion.workflow
async def parent(ctx):
    return await ctx.spawn(gather, "child", id="a")


WORKFLOWS = [echo, gather, stamp, relay, parent]


def result(run):
    return run.result(PATIENCE_SECONDS)


def under_way(verbs, id="a"):
    run = verbs.start(gather, "first", id=id, debounce=0)
    wait_for_event(run, events.WorkflowAdmitted)
    return run


@pytest.fixture(params=["engine", "client"])
def verbs(request, site):
    engine = site.engine(WORKFLOWS)
    return engine if request.param == "engine" else site.client()


@pytest.fixture
def virtual():
    with VirtualEngine(WORKFLOWS, queues=[ONE], max_pending_signals=3) as engine:
        yield engine


def test_held_signals_come_first_however_the_run_is_started(verbs, site):
    with pytest.raises(aion.WorkflowNotFound):
        verbs.signal("a", "item")
    for id in "abc":
        verbs.signal(id, "item", "held", key="k", hold="1h")
        verbs.signal(id, "item", "repeat", key="k", hold="1h")
    assert result(verbs.start(parent)) == ["child", "held"]
    plain = verbs.start(gather, "plain", 2, id="b")
    verbs.signal("b", "item", "late", hold="1h")
    assert result(plain) == ["plain", "held", "late"]
    signalled = verbs.start(gather, "with", 2, id="c", signal=("item", "own"))
    assert result(signalled) == ["with", "held", "own"]
    with pytest.raises(aion.NotRunning):
        verbs.signal("c", "item", hold="1h")
    assert site.store.keys(*LEFT) == []


def test_a_start_with_a_signal_starts_the_run_only_if_need_be(verbs):
    assert result(verbs.start(gather, "no id", signal=("item", 0))) == ["no id", 0]
    first = verbs.start(gather, "first", 2, id="a", signal=("item", 1, "k"))
    assert verbs.start(gather, "first", 2, id="a", signal=("item", 1, "k")) == first
    with pytest.raises(aion.IdConflict):
        verbs.start(echo, 1, id="a", signal=("item", 9))
    assert verbs.start(gather, "other", id="a", signal=("item", 2)) == first
    assert result(first) == ["first", 1, 2]
    with pytest.raises(aion.NotRunning):
        verbs.start(gather, "first", 2, id="a", signal=("item", 3))
    assert result(verbs.start(gather, "new", id="a", signal=("item", 4), reuse="ended")) == [
        "new",
        4,
    ]


def test_reuse_follows_only_a_run_that_has_ended_so_and_each_handle_keeps_its_own(verbs):
    first = verbs.start(relay, "first", id="a", reuse="failed")
    assert verbs.start(relay, "first", id="a", reuse="ended") == first
    with pytest.raises(aion.IdConflict):
        verbs.start(relay, "other", id="a", reuse="ended")
    first.terminate()
    second = verbs.start(relay, "second", id="a", reuse="failed", signal=("item", 1))
    second.signal("item", 2)
    assert result(second) == ["second", 2]
    assert result(verbs.start(relay, "second", id="a", reuse="failed")) == ["second", 2]
    third = verbs.start(relay, "second", id="a", reuse="ended")
    assert [each.status() for each in (first, second, third)] == [
        "terminated",
        "completed",
        "running",
    ]
    with pytest.raises(aion.WorkflowFailed, match="was terminated"):
        result(first)
    assert result(second) == ["second", 2]
    with pytest.raises(aion.NotRunning):
        second.terminate()


def test_debounced_calls_during_a_run_give_one_more_with_the_last_arguments(verbs, site, threads):
    first = under_way(verbs)
    second = verbs.start(gather, "lost", id="a", debounce=0, signal=("item", 1))
    third = verbs.start(gather, "last", 3, id="a", debounce=0, signal=("item", 2))
    assert first != second == third
    assert first.describe().next_run_id == second.run_id
    assert (second.status(), second.history()) == ("queued", [])
    with pytest.raises(aion.NotRunning, match="has not begun"):
        second.cancel()
    with pytest.raises(TimeoutError):
        second.result(0)
    waits = [threads.submit(result, each) for each in (first, second)]
    second.signal("item", 3)
    first.signal("item", 0)
    assert [each.result() for each in waits] == [["first", 0], ["last", 1, 2, 3]]
    assert (verbs.get("a"), result(first)) == (third, ["first", 0])
    verbs.close()
    assert site.store.keys(*LEFT, rows.ANSWERS + b"receipt") == []


def test_calls_that_are_made_with_no_engine_up_are_taken_in_order(site):
    with site.engine(WORKFLOWS) as engine:
        under_way(engine, "busy")
        engine.signal("kept", "item", "early", hold="1h")
        result(engine.start(echo, 1, id="ended"))
    client = site.client()
    client.signal("new", "item", "held", hold="1h")
    fresh = [
        client.start("gather", each, 3, id="new", debounce="1h", signal=("item", each))
        for each in "ab"
    ]
    free = client.start(gather, "free", 2, id="free", signal=("item", 1, "k"))
    assert (
        client.start(gather, "free", 2, id="free", signal=("item", 1, "k"))
        == free
        == client.get("free")
    )
    free.signal("item", 2)
    kept = client.start(gather, "plain", 2, id="kept")
    kept.signal("item", "late")
    again = client.start(echo, 2, id="ended", reuse="ended")
    refused = client.start(gather, "other", id="busy", reuse="ended")
    after = client.start(gather, "after", id="busy", debounce=0)
    after.signal("item", "next")
    client.signal("busy", "item", "current")
    assert [each.status() for each in (*fresh, again, after)] == ["queued"] * 4
    with pytest.raises(aion.IdConflict):
        client.start(echo, 1, id="busy", debounce=0)
    with pytest.raises(TimeoutError, match="no engine"):
        again.result(0)
    engine = site.engine(WORKFLOWS)
    assert (result(kept), result(after)) == (["plain", "early", "late"], ["after", "next"])
    assert (result(free), result(engine.get("ended"))) == (["free", 1, 2], 2)
    assert result(engine.start(echo, 3, id="ended", reuse="ended")) == 3
    assert result(again) == 2
    with pytest.raises(aion.IdConflict):
        result(refused)
    assert [each.payload for each in events_of(fresh[1], events.SignalReceived)] == [
        "held",
        "a",
        "b",
    ]
    assert [each.args[0] for each in events_of(fresh[0], events.ArgumentsReplaced)] == ["b"]
    assert fresh[0] == fresh[1]


@pytest.mark.parametrize("kind", [events.WorkflowCompleted, events.WorkflowStarted])
def test_a_commit_in_doubt_neither_loses_nor_repeats_what_is_kept(site, kind):
    engine = site.engine(WORKFLOWS)
    first = under_way(engine)
    second = engine.start(gather, "second", id="a", debounce=0, signal=("item", 1))
    lands_but_fails(engine.watched, kind)
    with contextlib.suppress(aion.StoreError):
        first.signal("item", 0)
    wait_for(lambda: engine.watched.failures)
    assert (result(first), result(second)) == (["first", 0], ["second", 1])
    assert len(events_of(second, events.SignalReceived)) == 1
    assert site.store.keys(*LEFT) == []


def test_each_call_puts_the_start_off_until_debounce_max(virtual):
    began, runs = virtual.now, []
    for number in range(5):
        runs.append(virtual.start(stamp, number, id="a", debounce="10s", debounce_max="25s"))
        virtual.advance("7s")
        virtual.restart()
    assert [each.result() for each in runs] == [(3, began + timedelta(seconds=25))] * 4 + [
        (4, began + timedelta(seconds=38))
    ]


def test_the_run_after_waits_for_its_own_debounce_its_delay_and_its_queue(virtual):
    began, first = virtual.now, virtual.start(gather, "first", id="a")
    holder = virtual.start(gather, "holder", queue=ONE, run_timeout="2h")
    options = {"id": "a", "debounce": "1m", "queue": ONE, "signal": ("item", 1)}
    second = virtual.start(gather, "lost", delay="1h", **options)
    first.signal("item")
    virtual.advance("59m")
    assert (second.status(), virtual.queues.get(ONE).depth) == ("queued", 0)
    virtual.advance("2m")
    assert virtual.start(gather, "last", 2, **options) == second
    assert virtual.queues.get(ONE).depth == 1
    assert second.result() == ["last", 1, 1]
    assert (holder.status(), virtual.now - began) == ("timed_out", timedelta(hours=2))


def test_a_wait_for_the_run_after_moves_the_virtual_clock(virtual):
    virtual.start(gather, "first", id="a", run_timeout="1h")
    assert virtual.start(gather, "next", 0, id="a", debounce="1s").result() == ["next"]


def test_a_paused_run_is_put_off_and_its_retry_keeps_the_last_arguments(virtual):
    began, run = virtual.now, virtual.start(gather, "lost", id="a", debounce="1m")
    run.pause()
    virtual.start(gather, "last", id="a", debounce="1h")
    run.resume()
    virtual.advance("2h")
    assert events_of(run, events.WorkflowAdmitted)[0].recorded_at - began == timedelta(hours=1)
    run.terminate()
    run.retry(from_seq=2).signal("item", 1)
    assert run.result() == ["last", 1]


def test_a_kept_start_outlasts_the_retention_of_the_run_before(tmp_path):
    (path := tmp_path / "aion.toml").write_text(
        f'store = "x"\nmodules = ["{__name__}"]\n[workflows.gather]\nretention = 0\n'
    )
    with VirtualEngine.from_config(path) as engine:
        first = engine.start(gather, "first", id="a")
        after = engine.start(gather, "next", id="a", debounce="1h", signal=("item", 1))
        first.signal("item")
        assert after.result() == ["next", 1]


def test_held_signals_are_limited_and_expire_with_a_warning(virtual, caplog):
    for id, hold in ("a", "1m"), ("a", "1h"), ("never", "1m"):
        virtual.signal(id, "item", hold, hold=hold)
    virtual.restart()
    with pytest.raises(aion.TooManySignals, match="3 signals are held"):
        virtual.signal("b", "item", hold="1m")
    virtual.advance("2m")
    assert sorted(caplog.messages) == [
        f"Signal 'item' was dropped: workflow {id!r} was not started while it was held"
        for id in ("a", "never")
    ]
    virtual.signal("b", "item", hold="1m")
    assert virtual.start(gather, "a", id="a").result() == ["a", "1h"]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"debounce": 1}, "debounce needs an id"),
        ({"reuse": "ended"}, "reuse needs an id"),
        ({"id": "a", "reuse": "always"}, "reuse cannot be 'always'"),
        ({"id": "a", "debounce_max": 1}, "debounce_max needs debounce"),
        ({"id": "a", "debounce": 2, "debounce_max": 1}, "cannot be less"),
        ({"id": "a", "debounce": -1}, "debounce cannot be negative"),
        ({"id": "a", "debounce": 1, "reuse": "failed"}, "cannot have reuse='failed'"),
        ({"id": "a", "debounce": 1, "queue": "two"}, "no queue 'two'"),
        ({"signal": "go"}, r"signal must be \(name, payload\)"),
        ({"signal": (1, 2)}, "signal name must be a str"),
    ],
)
def test_bad_options_are_refused_and_start_nothing(virtual, options, problem):
    with pytest.raises(aion.InvalidValue, match=problem):
        virtual.start(echo, 1, **options)
    assert virtual.count() == 0


def test_an_export_has_what_is_kept_and_may_be_imported_twice(tmp_path):
    with aion.Engine(":memory:", WORKFLOWS) as source:
        under_way(source)
        options = {
            "debounce": 0,
            "attributes": {"n": 1},
            "signal": ("item", 1),
            "run_timeout": "1h",
        }
        run_id = source.start(gather, "next", id="a", **options).run_id
        source.signal("b", "item", "held", hold="1h")
        for label in "xy":
            source.start(stamp, label, id="c", debounce="1h")
        source.export_histories(file := tmp_path / "export.jsonl")
    with VirtualEngine(WORKFLOWS, start_time=datetime.now(UTC)) as target:
        target.import_histories(file)
        target.import_histories(file)
        assert target.start(gather, "b", id="b").result() == ["b", "held"]
        target.signal("a", "item")
        target.settle()
        after = target.get("a")
        assert (after.run_id, after.result(), after.attributes) == (run_id, ["next", 1], {"n": 1})
        assert [len(events_of(target.get(id), events.SignalReceived)) for id in "ab"] == [1, 1]
        assert target.get("c").result()[0] == "y"
