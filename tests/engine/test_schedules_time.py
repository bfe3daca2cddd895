"""Schedules under changeovers, and under clocks that jump."""

from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

import aion_actors as aion
from aion_actors.model.times import to_microseconds
from aion_actors.protocol.timing import Timing
from tests.engine.helpers import echo, waiter
from tests.engine.test_schedules import HOUR, START, Timetable

MINUTE = 60_000_000


class SteppingClock(aion.Clock):
    """Its wall time can move while its monotonic time does not."""

    recheck_seconds = 1.0

    def __init__(self):
        self._steady, self._offset = aion.ManualClock(START), 0
        self.advance = self._steady.advance

    def step(self, minutes):
        self._offset += minutes * MINUTE

    def monotonic(self):
        return self._steady.monotonic()

    def wall_microseconds(self):
        return self._steady.wall_microseconds() + self._offset

    def real_seconds_until(self, due):
        return self._steady.real_seconds_until(due)

    def on_jump(self, callback):
        self._steady.on_jump(callback)


@pytest.fixture
def table(open_engine):
    return Timetable(open_engine, SteppingClock())


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(
    ("start", "expected"),
    [
        ("2030-03-30", ["30 02:30 CET", "31 03:00 CEST", "01 02:30 CEST"]),
        ("2030-10-26", ["26 02:30 CEST", "27 02:30 CEST", "28 02:30 CET"]),
    ],
)
def test_half_past_two_in_berlin_fires_once_a_day(open_engine, start, expected, restarts):
    clock = aion.ManualClock(datetime.fromisoformat(f"{start}T00:00Z"))
    table = Timetable(open_engine, clock)
    table.create(echo, 0, cron="30 2 * * *", timezone="Europe/Berlin", overlap="allow")
    table.advance("23h")
    for _ in range(16):
        table.advance("15m")
        if restarts:
            table.restart()
            # Resuming works out the next tick afresh, from inside the odd hour.
            table.schedules.pause("job")
            table.schedules.resume("job")
    table.advance("1d")
    local = [tick.due_at.astimezone(ZoneInfo("Europe/Berlin")) for tick in table.ticks()]
    assert [f"{each:%d %H:%M %Z}" for each in local] == expected


@pytest.mark.parametrize(("catch_up", "made_up"), [("all", [1, 2]), ("one", [2]), ("skip", [])])
def test_ticks_missed_while_the_machine_sleeps_follow_the_policy(table, catch_up, made_up):
    table.create(waiter, cron="@hourly", overlap="allow", catch_up=catch_up)
    table.advance("30m")
    table.clock.step(120)
    table.advance("1s")
    table.advance("30m")
    assert table.started() == [*made_up, 3]


def test_a_clock_that_steps_back_repeats_no_tick(table):
    table.create(echo, 0, cron="@hourly", overlap="allow")
    table.advance(times=2)
    table.clock.step(-90)
    table.advance("30m")
    table.restart()
    table.advance("30m", times=4)
    assert (table.started(), table.skipped()) == ([1, 2, 3], [])


def test_a_tick_that_comes_round_again_does_not_cancel_its_own_run(table):
    table.create(waiter, cron="@hourly", overlap="cancel_previous")
    table.advance()
    table.schedules.pause("job")
    table.clock.step(-30)
    table.schedules.resume("job")
    table.advance("30m")
    table.finish_last()
    assert table.started() == [1]


def test_a_tick_is_on_time_though_the_clock_is_behind_the_start_of_the_engine(table):
    table.clock.step(-180)
    table.create(waiter, every="1h", catch_up="skip")
    table.advance()
    assert table.started() == [-2]


def test_the_time_that_a_workflow_sees_never_goes_back(table):
    @aion.workflow
    async def times(ctx):
        before = ctx.now()
        await ctx.receive("go")
        return before, ctx.now()

    table.engine.load(times)
    table.create(times)
    table.advance()
    table.clock.step(-120)
    table.finish_last()
    assert table.runs()[0].result() == (START + HOUR, START + HOUR)


def test_the_latest_tick_of_ten_years_is_found_without_visiting_each(monkeypatch):
    calls, after = [], Timing.after
    monkeypatch.setattr(Timing, "after", lambda self, at: calls.append(at) or after(self, at))
    first = to_microseconds(START)
    last = first + 10 * 365 * 1440 * MINUTE
    assert Timing("* * * * *", "Europe/Berlin", None, 0).latest(first, last + 1) == last
    assert len(calls) < 100
