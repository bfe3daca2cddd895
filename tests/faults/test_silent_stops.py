"""Work that stops with no error is named in the log, once."""

import signal
import threading

import pytest

import aion_actors as aion
from aion_actors import events
from aion_actors.host import circles, frozen_owner
from tests.engine.helpers import echo, waiter
from tests.engine.test_schedules import START, Timetable
from tests.faults.hosts import Host
from tests.faults.test_stuck import health, threads  # noqa: F401
from tests.support import PATIENCE_SECONDS, events_of, wait_for, wait_for_event

both_stores = pytest.mark.parametrize("location", ["lmdb", "postgres"], indirect=True)


def warnings_with(caplog, text):
    return [each for each in caplog.messages if text in each]


def let_the_watchdog_look(engine, times=2):
    ticks = []
    engine.runtime._watchdog.duties.append(lambda: ticks.append(None))
    wait_for(lambda: len(ticks) >= times)


@pytest.mark.parametrize("beats", [False, True])
def test_activity_threads_that_are_all_hung_fail_health(open_engine, clock, caplog, beats):
    release, contexts = threading.Event(), []

    @aion.activity
    def hang() -> None:
        contexts.append(aion.current_activity())
        release.wait(PATIENCE_SECONDS)

    @aion.workflow
    async def hangs(ctx):
        await ctx.run(hang)

    engine = open_engine(hangs, activity_threads=2, clock=clock)
    runs = [engine.start(hangs, id=f"run-{n}") for n in range(3)]
    wait_for(lambda: len(contexts) == 2)
    for _ in range(3):
        let_the_watchdog_look(engine)
        clock.advance("40s")
        if beats:
            contexts[0].heartbeat()
    let_the_watchdog_look(engine)
    found, warnings = health(engine), warnings_with(caplog, "activity_threads")
    release.set()
    assert (found.ok, len(warnings)) == (beats, 0 if beats else 1)
    assert all("'hang' of workflow 'run-0'" in each and found.problem in each for each in warnings)
    assert [each.result() for each in runs] == [None] * 3
    wait_for(lambda: health(engine).ok)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(frozen_owner, "SILENT_SECONDS", 1.0)
    monkeypatch.setattr(circles, "PAUSE_SECONDS", 0.0)


@pytest.mark.usefixtures("impatient")
def test_a_call_to_a_frozen_owner_fails_and_is_carried_out_when_that_goes_on(tmp_path, caplog):
    with Host("owner_host", tmp_path) as host:
        host.hear("ready")
        with aion.Client(tmp_path / "store") as client:
            run = client.get("tally")
            host.signal_group(signal.SIGSTOP)
            for call in (lambda: run.query("any", timeout=None), lambda: run.signal("go", 7)):
                with pytest.raises(aion.NoEngine, match=r"frozen.*request is stored"):
                    call()
            assert "frozen" in health(client).problem
            assert len(warnings_with(caplog, "frozen")) == 1
            host.signal_group(signal.SIGCONT)
            assert run.result(PATIENCE_SECONDS) == 7
            assert health(client).ok


@pytest.mark.usefixtures("impatient")
def test_an_update_waits_while_its_owner_lives_and_not_once_it_freezes(tmp_path, threads):  # noqa: F811
    with Host("owner_host", tmp_path) as host:
        host.hear("ready")
        with aion.Client(tmp_path / "store") as client:
            run = client.get("tally")
            update = threads.submit(run.update, "wait", timeout=None)
            wait_for_event(run, events.TimerStarted)
            let_the_watchdog_look(client, 8)
            assert not update.done()
            host.signal_group(signal.SIGSTOP)
            with pytest.raises(aion.NoEngine, match="frozen"):
                update.result(PATIENCE_SECONDS)
            host.signal_group(signal.SIGCONT)


@pytest.mark.usefixtures("impatient")
def test_a_call_fails_and_close_returns_if_the_owner_froze_in_a_commit(tmp_path):
    with Host("owner_host", tmp_path, "in a write") as host:
        host.hear("armed")
        client = aion.Client(tmp_path / "store")
        run = client.get("tally")
        host.signal_group(signal.SIGUSR1)
        host.hear("writing")
        with pytest.raises(aion.NoEngine, match=r"frozen.*may yet be carried out"):
            run.signal("go", 7)
        with pytest.raises(aion.NoEngine, match=r"frozen.*was not taken"):
            run.signal("go", 8)
        assert "frozen" in health(client).problem
        client.close()
        host.signal_group(signal.SIGCONT)
        with aion.Client(tmp_path / "store") as client:
            assert client.get("tally").result(PATIENCE_SECONDS) == 7


@pytest.mark.parametrize("overlap", ["skip", "buffer_one"])
def test_a_run_that_keeps_its_schedule_skipping_is_named_once(open_engine, caplog, overlap):
    table = Timetable(open_engine, aion.ManualClock(START))
    table.create(waiter, every="1h", overlap=overlap)
    table.advance(times=3)
    assert caplog.messages == []
    table.advance(times=8)
    (warning,) = caplog.messages
    assert "'job'" in warning
    assert repr(table.ticks()[0].started_id) in warning


def test_a_run_that_cannot_move_is_named_at_the_first_skip(open_engine, caplog):
    table = Timetable(open_engine, aion.ManualClock(START))
    table.create(waiter)
    table.advance()
    table.engine.get(table.ticks()[0].started_id).pause()
    table.advance()
    assert len(wait_for(lambda: warnings_with(caplog, "is still paused"))) == 1


class Caller(aion.Entity):
    async def handle_cast(self, ctx, other):
        await ctx.sleep("1h")
        await ctx.entity(Caller, other).call("hello")

    async def handle_call(self, ctx, message):
        return message


@aion.workflow
async def asks_back(ctx):
    await ctx.entity(Spawner, "a").call("hello")


class Spawner(aion.Entity):
    async def handle_cast(self, ctx, message):
        await ctx.spawn(asks_back, id="child")

    async def handle_call(self, ctx, message):
        return message


@aion.workflow
async def joins(ctx, other):
    await ctx.receive("go")
    await ctx.join(other)


def close_a_circle(engine, clock, kind):
    if kind == "entities":
        for key, other in ("ab", "bc", "ca"):
            engine.entity(Caller, key).cast(other)
        runs = [engine.get(each.id) for each in engine.list() if each.workflow_type == "Caller"]
        wait_for(lambda: all(events_of(each, events.TimerStarted) for each in runs))
        clock.advance("1h")
        return [each.id for each in runs]
    if kind == "child":
        engine.entity(Spawner, "a").cast("go")
        return ["child"]
    for run in [engine.start(joins, other, id=id) for id, other in ("xy", "yx")]:
        run.signal("go")
    return ["x", "y"]


@both_stores
@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("kind", ["entities", "child", "joins"])
def test_runs_that_wait_in_a_circle_are_named_once(open_engine, clock, caplog, kind):
    code = (Caller, Spawner, asks_back, joins, waiter, echo)
    engine = open_engine(*code, clock=clock, hibernate_after=0)
    engine.start(joins, engine.start(waiter).id, id="in a line").signal("go")
    ids = close_a_circle(engine, clock, kind)
    wait_for(lambda: warnings_with(caplog, "circle"))
    engine.start(echo, 1).result()
    let_the_watchdog_look(engine, 3)
    (warning,) = warnings_with(caplog, "circle")
    assert all(repr(each) in warning for each in ids)
    assert "in a line" not in warning
