import asyncio
import contextlib
import io
import threading
from datetime import UTC, datetime, timedelta

import pytest

import aion_actors as aion
from aion_actors import testing
from aion_actors.testing import VirtualEngine
from tests.testing.shop import Daily, Receipt, Tally, charge, gate, nap, notify, pay, running

START = datetime(2030, 1, 1, tzinfo=UTC)


def test_a_result_jumps_exactly_as_far_as_it_needs(aion_engine):
    engine = aion_engine([nap], start_time=datetime(2040, 2, 29, tzinfo=UTC))
    longer, run = engine.start(nap, "900d"), engine.start(nap, "365d")
    assert run.result() == engine.now == datetime(2041, 2, 28, tzinfo=UTC)
    assert longer.status() == "running"
    assert isinstance(engine, aion.Engine)


def test_advance_goes_through_each_deadline(aion_engine):
    engine = aion_engine([Daily])
    run = engine.start(Daily)
    engine.advance("365d")
    assert run.query(Daily.count) == 365
    engine.advance(START + timedelta(days=366, microseconds=-1))
    assert run.query(Daily.count) == 365
    engine.advance(1e-6)
    assert run.query(Daily.count) == 366
    with pytest.raises(aion.InvalidValue, match="neither back"):
        engine.advance(START)


def test_a_query_settles_without_moving_the_clock(aion_engine):
    @aion.workflow
    async def busy(ctx):
        done = []
        ctx.on_query("done", lambda: len(done))
        for amount in range(20):
            done.append(await ctx.run(charge, amount))
        await ctx.sleep(1)

    engine = aion_engine([busy])
    assert engine.start(busy).query("done") == 20
    assert engine.now == START


def test_updates_and_entity_calls_move_the_clock(aion_engine):
    engine = aion_engine([Daily, Tally])
    assert engine.start(Daily).update(Daily.wait, 3) == 3
    assert engine.entity(Tally, "a").call(5) == 5
    assert engine.now == START + timedelta(days=3, hours=1)


def test_the_async_verbs_move_the_clock_and_outlast_a_restart():
    @aion.workflow
    async def hurried(ctx):
        return await ctx.receive("go", timeout="1h")

    async def main():
        async with VirtualEngine([nap, Tally, hurried]) as engine:
            aio = engine.aio
            first = await aio.start(hurried)
            assert await asyncio.gather(first.result(), first.signal("go", 1)) == [1, None]
            run = await aio.start(nap, "30d")
            await aio.advance("1d")
            engine.restart()
            assert await aio.entity(Tally, 1).call(2) == 2
            assert await run.result() == START + timedelta(days=30)

    asyncio.run(main())


def test_the_clock_waits_for_an_activity_that_really_runs(aion_engine):
    @aion.activity(timeout="1h")
    def slow() -> str:
        threading.Event().wait(0.1)
        return "done"

    @aion.activity(timeout="1h")
    async def slow_async() -> str:
        await asyncio.sleep(0.1)
        return "done"

    for activity in (slow, slow_async):
        engine = aion_engine([once := running(activity)])
        assert engine.start(once).result() == "done"
        assert engine.now == START


def test_a_hung_activity_times_out_when_patience_ends(aion_engine, release, caplog):
    @aion.activity(timeout="1h")
    def hung() -> None:
        release.wait()

    engine = aion_engine([once := running(hung)], patience=0.05)
    assert "timed out after 3600 s" in engine.start(once).result()
    assert "more patience=" in caplog.text


def test_a_hung_mock_times_out_by_default(aion_engine, release):
    once = running(notify.options(timeout="1d"), "x")
    engine = aion_engine([once], {notify: lambda text: release.wait()})
    assert "timed out" in engine.start(once).result()


def test_hang_and_backoff_take_only_virtual_time(aion_engine):
    engine = aion_engine([once := running(charge, 1)], {charge: testing.hang}, patience="1h")
    assert engine.start(once).result() == "attempt 3 timed out after 30 s"
    assert engine.now == START + timedelta(seconds=3 * 30 + 60 + 120)


def test_heartbeats_run_on_virtual_time(aion_engine):
    async def beating(text):
        for _ in range(10):
            await testing.sleep(50)
            aion.current_activity().heartbeat()
        await testing.hang()

    once = running(notify.options(heartbeat=60), "x")
    engine = aion_engine([once], {notify: beating}, patience="1h")
    assert "no heartbeat" in engine.start(once).result()
    assert engine.now == START + timedelta(seconds=560)


def test_an_attempt_that_really_beats_lasts_until_its_timeout(aion_engine, release):
    def beating(text):
        me = aion.current_activity()
        while not me.cancelled and not release.wait(0.005):
            me.heartbeat()

    once = running(notify.options(heartbeat="10m", timeout="1h"), "x")
    assert "after 3600 s" in aion_engine([once], {notify: beating}).start(once).result()


def test_a_silent_attempt_misses_its_heartbeat(aion_engine, release):
    once = running(notify.options(heartbeat="10m", timeout="1h"), "x")
    engine = aion_engine([once], {notify: lambda text: release.wait()})
    assert "no heartbeat for 600 s" in engine.start(once).result()


def test_rates_and_schedules_run_on_virtual_time(aion_engine):
    @aion.workflow
    async def many(ctx):
        await ctx.map(charge.options(rate="2/1h"), range(7))

    engine = aion_engine([many, pay])
    engine.start(many).result()
    assert engine.now == START + timedelta(hours=3)
    engine.schedules.create("nightly", pay, 1, cron="30 2 * * *")
    engine.advance("30d")
    assert engine.count(pay, status="completed") == 30


def test_an_activity_that_waits_for_a_run_does_not_hold_the_clock(aion_engine):
    @aion.activity
    def delegate() -> datetime:
        return aion.current_activity().client.start(nap, "1d").result()

    engine = aion_engine([once := running(delegate), nap], patience="1h")
    assert engine.start(once).result() == START + timedelta(days=1)


def test_offloaded_work_holds_the_clock(aion_engine):
    seen = []

    async def worker(ctx):
        await ctx.offload(threading.Event().wait, 0.05)
        seen.append(engine.now)

    engine = aion_engine()
    engine.runtime.spawn(worker)
    engine.advance("1d")
    assert seen == [START]


def test_a_result_that_cannot_come_says_what_is_awaited(aion_engine):
    @aion.workflow
    async def parent(ctx):
        await ctx.receive("begin", timeout="1d")
        return await ctx.spawn(gate, id="kid")

    engine = aion_engine([parent, gate], hibernate_after="1m")
    run = engine.start(parent, id="p")
    run.signal("begin")
    with pytest.raises(aion.Deadlock, match=r"'p' waits for child 'kid'.*waits for signal 'go'"):
        run.result()
    assert engine.now == START
    engine.get("kid").signal("go", 7)
    assert run.result() == 7


def test_an_endless_schedule_does_not_hide_a_stuck_run(aion_engine):
    engine = aion_engine([gate, pay], max_jumps=20)
    engine.schedules.create("often", pay, 1, every="1m")
    with pytest.raises(aion.Deadlock, match=r"max_jumps.*signal 'go'"):
        engine.start(gate).result()


def test_a_callers_timeout_is_real_seconds(aion_engine):
    engine = aion_engine([gate, nap])
    assert engine.start(nap, "365d").result(timeout=30) == engine.now
    with pytest.raises(TimeoutError, match="waits for signal 'go'"):
        engine.start(gate).result(timeout=0.05)


def test_a_restart_keeps_handles_time_and_mocks_and_reenters_the_lifespan(aion_engine):
    lives = []

    @contextlib.asynccontextmanager
    async def lifespan():
        lives.append(1)
        yield len(lives)

    def fake(amount):
        return Receipt(aion.current_activity().deps)

    engine = aion_engine([Daily, Tally, pay], {charge: fake}, lifespan=lifespan)
    run, tally = engine.start(Daily), engine.entity(Tally, "t")
    tally.cast(4)
    engine.advance("2d")
    engine.restart()
    engine.advance("1d")
    assert (run.query(Daily.count), tally.call(1)) == (3, 5)
    assert engine.start(pay, 0).result() == Receipt(2)


def test_imported_runs_go_on(aion_engine):
    source, target, file = aion_engine([nap]), aion_engine([nap]), io.StringIO()
    source.start(nap, "9d", id="n")
    source.export_histories(file)
    target.import_histories(io.StringIO(file.getvalue()))
    assert target.get("n").result() == START + timedelta(days=9)


def test_a_seed_fixes_what_is_drawn(aion_engine):
    @aion.workflow
    async def draw(ctx):
        return ctx.uuid(), ctx.random.random()

    a, b, c = (aion_engine([draw], seed=seed).start(draw).result() for seed in (0, 0, 1))
    assert a == b != c


def test_from_config_uses_the_file_but_not_its_store(tmp_path):
    (tmp_path / "aion.toml").write_text(
        'store = "s.aion"\nmodules = ["tests.testing.shop"]\n[engine]\nmax_value_bytes = 1000\n'
        '[activities.charge]\ntimeout = "2h"\nretry = { attempts = 1 }\n'
        '[schedules.hourly]\nworkflow = "gate"\nevery = "1h"\n'
    )
    mocks = {charge: testing.hang}
    with VirtualEngine.from_config(tmp_path / "aion.toml", mocks=mocks, max_resident=5) as engine:
        with pytest.raises(aion.WorkflowFailed, match="7200 s"):
            engine.start(pay, 1).result()
        with pytest.raises(aion.InvalidValue):
            engine.start(nap, "x" * 2000)
        assert engine.count(gate) == 1
    assert not (tmp_path / "s.aion").exists()


@pytest.mark.parametrize(
    "options",
    [
        {"start_time": datetime(2030, 1, 1)},
        {"start_time": "now"},
        {"patience": "soon"},
        {"max_jumps": 0},
        {"lifespan": 3},
        {"max_residents": 3},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(aion.InvalidValue):
        VirtualEngine([], **options)
