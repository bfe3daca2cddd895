"""A schedule's verbs and policies. The other schedule tests share `Timetable`."""

import asyncio
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

import aion_actors as aion
from aion_actors import events
from aion_actors.history import rows
from aion_actors.stores.opening import open_store
from tests.engine.helpers import WatchedStore, echo, waiter
from tests.support import await_delivery, wait_for

START = datetime(2030, 1, 1, tzinfo=UTC)
HOUR = timedelta(hours=1)


class Timetable:
    """An engine with the schedule "job". Ticks are given in hours since `START`."""

    def __init__(self, open_engine, clock, **settings):
        self._open = lambda: open_engine(echo, waiter, clock=clock, **settings)
        self.clock = clock
        self.restart()

    def restart(self):
        self.engine = self._open()
        self.schedules = self.engine.schedules

    def create(self, *call, **options):
        return self.schedules.create("job", *call, **(options or {"every": "1h"}))

    def settle(self):
        """A change to any schedule, even one that is refused, waits for the ticks that are due."""
        with pytest.raises(aion.ScheduleNotFound):
            self.schedules.pause("nothing")
        await_delivery(self.engine)

    def advance(self, duration="1h", times=1):
        for _ in range(times):
            self.clock.advance(duration)
            self.settle()

    def down_for(self, duration):
        self.engine.close()
        self.clock.advance(duration)
        self.restart()
        self.settle()

    def ticks(self):
        history = self.schedules.history("job")
        return [event for event in history if isinstance(event, events.ScheduleTriggered)]

    def started(self):
        return [(tick.due_at - START) / HOUR for tick in self.ticks() if tick.started_id]

    def skipped(self):
        return [(tick.due_at - START) / HOUR for tick in self.ticks() if not tick.started_id]

    def runs(self):
        return [self.engine.get(tick.started_id) for tick in self.ticks() if tick.started_id]

    def finish_last(self):
        run = self.runs()[-1]
        run.signal("go")
        run.result()
        await_delivery(self.engine)


@pytest.fixture(params=[{}, {"hibernate_after": 0}], ids=["resident", "hibernated"])
def table(request, open_engine, clock):
    return Timetable(open_engine, clock, **request.param)


@pytest.fixture
def schedules(open_engine, clock):
    return open_engine(echo, waiter, clock=clock).schedules


def test_an_interval_keeps_its_phase_across_a_restart(table):
    assert table.create(echo, "hello", every="1h", overlap="allow").next_at == START + HOUR
    table.advance("59m")
    assert table.started() == []
    table.advance("1m")
    table.down_for("30m")
    table.advance("30m")
    assert [(run.id, run.result()) for run in table.runs()] == [
        ("job@2030-01-01T01:00:00Z", "hello"),
        ("job@2030-01-01T02:00:00Z", "hello"),
    ]
    assert table.engine.count() == len(list(table.engine.list())) == 2


def test_skip_drops_the_ticks_that_fall_while_a_run_is_open(table):
    table.create(waiter)
    table.advance(times=2)
    table.restart()
    table.advance()
    table.finish_last()
    table.advance()
    assert (table.started(), table.skipped()) == ([1, 4], [2, 3])


def test_buffer_one_starts_one_waiting_tick_when_the_run_ends(table):
    table.create(waiter, every="1h", overlap="buffer_one")
    table.advance(times=3)
    table.restart()
    assert table.started() == [1]
    table.finish_last()
    assert table.started() == [1, 2]
    table.advance()
    table.runs()[-1].terminate()
    await_delivery(table.engine)
    table.finish_last()
    assert (table.started(), table.skipped()) == ([1, 2, 4], [3])


def test_cancel_previous_replaces_the_open_run(table):
    table.create(waiter, every="1h", overlap="Cancel-Previous")
    table.advance()
    table.restart()
    table.advance()
    first, second = table.runs()
    wait_for(lambda: first.status() == "cancelled")
    assert second.status() == "running"


def test_allow_lets_runs_overlap(table):
    table.create(waiter, every="1h", overlap="allow")
    table.advance(times=2)
    table.restart()
    table.advance()
    assert [run.status() for run in table.runs()] == ["running"] * 3


def test_a_run_that_continues_as_new_still_counts_as_open(table):
    @aion.workflow
    async def twice(ctx, again):
        await ctx.receive("go")
        if again:
            ctx.continue_as_new(False)

    table.engine.load(twice)
    table.create(twice, True, every="1h", overlap="buffer_one")
    table.advance(times=2)
    (run,) = table.runs()
    first_run_id = run.run_id
    run.signal("go")
    wait_for(lambda: table.engine.get(run.id).run_id != first_run_id)
    assert table.started() == [1]
    table.finish_last()
    assert table.started() == [1, 2]


@pytest.mark.parametrize("timing", [{"every": "1h"}, {"cron": "@hourly"}])
@pytest.mark.parametrize(("catch_up", "made_up"), [("all", [1, 2, 3]), ("one", [3]), ("skip", [])])
def test_ticks_missed_while_down_follow_the_catch_up_policy(table, timing, catch_up, made_up):
    table.create(waiter, **timing, overlap="allow", catch_up=catch_up)
    table.down_for("3h1s")
    table.advance("59m59s")
    assert table.started() == [*made_up, 4]


@pytest.mark.parametrize("overlap", ["skip", "buffer_one"])
def test_missed_ticks_run_in_turn_and_new_ones_queue_behind_them(table, overlap):
    table.create(waiter, every="1h", overlap=overlap, catch_up="all")
    table.down_for("2h30m")
    table.advance("30m")
    table.down_for("90m")
    for count in range(1, 5):
        assert table.started() == list(range(1, count + 1))
        table.finish_last()
    assert (table.started(), table.skipped()) == ([1, 2, 3, 4], [])


def test_missed_ticks_do_not_wait_for_a_run_that_they_are_to_cancel(table):
    table.create(waiter, every="1h", overlap="cancel_previous", catch_up="all")
    table.advance()
    table.down_for("150m")
    wait_for(lambda: [run.status() for run in table.runs()] == [*["cancelled"] * 2, "running"])


def test_leaving_catch_up_all_drops_the_missed_ticks(table):
    table.create(waiter, every="1h", catch_up="all")
    table.down_for("5h")
    table.schedules.update("job", catch_up="one")
    table.finish_last()
    assert table.started() == [1]


def test_a_long_catch_up_starts_every_tick_and_keeps_the_latest_events(open_engine, clock):
    table = Timetable(open_engine, clock)
    table.create(echo, 0, every="1h", overlap="allow", catch_up="all")
    table.down_for("1100h")
    wait_for(lambda: table.engine.count(status="completed") == 1100)
    assert table.started() == list(range(101, 1101))


def test_a_paused_schedule_never_makes_up_its_ticks(table):
    table.create(waiter, every="1h", overlap="allow", catch_up="all")
    table.clock.advance("1h")
    paused = table.schedules.pause("job")
    assert (paused.paused, paused.next_at) == (True, None)
    table.down_for("150m")
    assert table.schedules.resume("job").next_at == START + 4 * HOUR
    table.advance("30m")
    assert table.started() == [1, 4]


def test_a_slow_resume_counts_ticks_from_when_it_is_recorded(store_path):
    clock, store = aion.ManualClock(START), WatchedStore(open_store(store_path))

    def slow_head(id):
        del store.head
        clock.advance("90m")
        return store.head(id)

    with aion.Engine(store, [waiter], clock=clock) as engine:
        engine.schedules.create("job", waiter, every="1h")
        engine.schedules.pause("job")
        store.head = slow_head
        assert engine.schedules.resume("job").next_at == START + 2 * HOUR
        assert engine.count() == 0


def test_a_trigger_obeys_the_overlap_policy_even_while_paused(table):
    table.create(waiter)
    table.schedules.pause("job")
    first = table.schedules.trigger("job")
    table.restart()
    assert table.schedules.trigger("job") is None
    table.finish_last()
    second = table.schedules.trigger("job")
    assert first.id != second.id == table.schedules.list()[0].last_id


def test_an_update_changes_only_what_is_given(table):
    table.create(echo, "old", cron="0 5 * * *", timezone="asia/tokyo", overlap="allow")
    table.advance("30m")
    assert table.schedules.update("job", every="1h").next_at == START + 1.5 * HOUR
    table.advance("30m")
    updated = table.schedules.update("job", "echo", "new")
    table.restart()
    assert table.schedules.list() == [updated]
    assert (updated.cron, updated.timezone, updated.every) == (None, None, HOUR)
    assert (updated.args, updated.overlap) == (("new",), "allow")
    table.advance("30m")
    assert [run.result() for run in table.runs()] == ["new"]
    berlin = table.schedules.update("job", cron="0 9 * * *", timezone=ZoneInfo("Europe/Berlin"))
    assert (berlin.every, berlin.next_at) == (None, START + 8 * HOUR)


def test_creating_again_is_harmless_unless_it_differs(table):
    created = table.create(echo, {"a": 1, "b": 2})
    table.down_for("10m")
    assert table.create(echo, {"b": 2, "a": 1}, every=3600) == created
    with pytest.raises(aion.IdConflict, match=r"schedules\.update"):
        table.create(echo, "other")


def test_deleting_leaves_the_runs_and_frees_the_name(open_watched, clock):
    engine, store = open_watched(waiter, clock=clock)
    engine.schedules.create("job", waiter, every="1h", overlap="buffer_one")
    run = engine.schedules.trigger("job")
    engine.schedules.trigger("job")
    engine.schedules.delete("job")
    assert store.keys(rows.TIMERS, rows.SCHEDULES) == engine.schedules.list() == []
    run.signal("go", "done")
    assert (run.result(), engine.count()) == ("done", 1)
    engine.schedules.create("job", waiter, cron="@daily")
    assert [type(event) for event in engine.schedules.history("job")] == [events.ScheduleCreated]


def test_every_verb_is_awaitable_and_its_event_reaches_subscribers(open_engine, clock):
    engine = open_engine(echo, clock=clock)
    subscription = engine.subscribe(family="schedule")

    async def use(schedules):
        await schedules.create("job", echo, 1, every="1h")
        await schedules.update("job", echo, 2)
        for verb in (schedules.pause, schedules.pause, schedules.resume, schedules.resume):
            await verb("job")
        assert await (await schedules.trigger("job")).result() == 2
        assert [each.name for each in await schedules.list()] == ["job"]
        history = await schedules.history("job")
        await schedules.delete("job")
        return history

    history = asyncio.run(use(engine.aio.schedules))
    seen = [next(subscription) for _ in range(6)]
    assert seen[:5] == history
    assert [(type(event).__name__, event.name) for event in seen] == [
        (f"Schedule{what}", "job")
        for what in ("Created", "Updated", "Paused", "Resumed", "Triggered", "Deleted")
    ]


@pytest.mark.parametrize("verb", ["update", "pause", "resume", "trigger", "delete", "history"])
def test_an_unknown_or_bad_name_is_refused(schedules, verb):
    with pytest.raises(aion.ScheduleNotFound, match="'job'"):
        getattr(schedules, verb)("job")
    for name in ("", None, "a\0", "n" * 351):
        with pytest.raises(aion.InvalidValue, match="name"):
            getattr(schedules, verb)(name)


def test_the_longest_name_gives_ids_that_can_be_looked_up(open_engine):
    engine = open_engine(echo)
    engine.schedules.create("n" * 350, echo, 1, every="1d")
    assert engine.get(engine.schedules.trigger("n" * 350).id).result() == 1


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({}, "either cron or every"),
        ({"cron": "@daily", "every": 1}, "not both"),
        ({"every": 1, "timezone": "UTC"}, "goes with cron"),
        ({"every": 0}, "at least a millisecond"),
        ({"every": -1}, "every"),
        ({"every": 1e12}, "every"),
        ({"every": float("inf")}, "every"),
        ({"cron": 5}, "such as"),
        ({"cron": ""}, "not valid"),
        ({"cron": "61 * * * *"}, "not valid"),
        ({"cron": "*/0 * * * *"}, "not valid"),
        ({"cron": "0 0 30 2 *"}, "not valid"),
        ({"cron": "\N{SUPERSCRIPT TWO} * * * *"}, "not valid"),
        ({"cron": "0 0 * * 1#2#3"}, "not valid"),
        ({"cron": "@daily", "timezone": "Europe/Berln"}, "Europe/Berlin"),
        ({"cron": "@daily", "timezone": 1}, "such as"),
        ({"every": 1, "overlap": "buffer"}, "buffer_one"),
        ({"every": 1, "catch_up": True}, "catch_up"),
        ({"evry": 1}, "did you mean 'every'"),
    ],
)
def test_bad_options_are_refused(schedules, options, advice):
    with pytest.raises(aion.InvalidValue, match=advice):
        schedules.create("job", waiter, **options)
    assert schedules.list() == []


def test_a_bad_workflow_or_update_changes_nothing(schedules):
    created = schedules.create("job", waiter, every="1h")
    for call in (["missing"], [echo], [waiter, 1], [echo, object()], [None, 1], [len]):
        with pytest.raises(aion.InvalidValue):
            schedules.update("job", *call)
    for options in ({"timezone": "UTC"}, {"cron": "@daily", "every": 1}):
        with pytest.raises(aion.InvalidValue):
            schedules.update("job", **options)
    assert schedules.list() == [created]
