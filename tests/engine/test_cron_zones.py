"""Cron ticks round every changeover of a year, in every zone, against a look at each minute."""

import bisect
import itertools
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo, available_timezones

import pytest

import aion_actors as aion
from aion_actors.model.times import to_microseconds
from aion_actors.protocol.timing import Timing
from tests.engine.helpers import echo

MINUTE, DAY = timedelta(minutes=1), timedelta(days=1)


@pytest.fixture(scope="module")
def changeovers():
    """A zone for each different changeover of 2030, with each minute of the days round it."""
    weeks = [datetime(2030, 1, 1, tzinfo=UTC) + 7 * count * DAY for count in range(54)]
    found = {}
    for zone in map(ZoneInfo, sorted(available_timezones())):

        def offset(moment, zone=zone):
            return moment.astimezone(zone).utcoffset()

        for week, next_week in itertools.pairwise(weeks):
            if (old := offset(week)) != (new := offset(next_week)):
                hours = (week + 60 * count * MINUTE for count in itertools.count())
                found.setdefault((next(at for at in hours if offset(at) != old), old, new), zone)
    return [(zone.key, minutes_round(at, zone)) for (at, _, _), zone in found.items()]


def minutes_round(middle, zone):
    """Each as a time, as a local time, and with the local times that it is the first to reach."""
    found, reached = [], (middle - DAY - MINUTE).astimezone(zone).replace(tzinfo=None)
    for moment in (middle + count * MINUTE for count in range(-1440, 1560)):
        local = moment.astimezone(zone).replace(tzinfo=None)
        new = [reached + MINUTE * (each + 1) for each in range((local - reached) // MINUTE)]
        reached = max(reached, local)
        found.append((to_microseconds(moment), [local], new))
    return found


@pytest.mark.parametrize(
    ("cron", "minutes", "hours"),
    [
        ("30 2 * * *", [30], [2]),
        ("0,45 0-3,23 * * *", [0, 45], [0, 1, 2, 3, 23]),
        ("*/20 * * * *", [0, 20, 40], range(24)),
        ("15 * * * *", [15], range(24)),
        ("*/15 3 * * *", [0, 15, 30, 45], [3]),
        ("*/15 0 * * *", [0, 15, 30, 45], [0]),
        ("*/30 2 * * *", [0, 30], [2]),
        ("0 */2 * * *", [0], range(0, 24, 2)),
        ("0 50 1,2 * * *", [50], [1, 2]),
    ],
)
def test_next_and_latest_ticks_agree_with_brute_force(changeovers, cron, minutes, hours):
    is_fixed = len(cron.split()) == 5 and "*" not in "".join(cron.split()[:2])
    assert len(changeovers) > 20
    for zone, moments in changeovers:
        ticks = [
            moment
            for moment, on_the_wall, newly_reached in moments
            for local in (newly_reached if is_fixed else on_the_wall)
            if local.minute in minutes and local.hour in hours
        ]
        timing = Timing(cron, zone, None, 0)
        probes = [tick + offset for tick in ticks for offset in (-1, 0)]
        probes += [moment for moment, _, _ in moments[1300:1560:17]]
        for now in (each for each in probes if moments[0][0] <= each < ticks[-1]):
            assert timing.after(now) == ticks[bisect.bisect_right(ticks, now)], (zone, now)
        assert timing.latest(ticks[0], ticks[-1] + 1) == ticks[-1], zone


@pytest.mark.parametrize(
    ("zone", "cron", "start", "expected"),
    [
        ("Pacific/Chatham", "*/15 3 * * *", "2030-04-06T13:55Z", "07 03:00 +1245"),
        ("America/Santiago", "*/15 0 * * 0,5", "2030-09-07T12:00Z", "13 00:00 -0300"),
    ],
)
def test_an_engine_finds_the_tick_at_an_odd_changeover(zone, cron, start, expected):
    with aion.Engine(
        ":memory:", [echo], clock=aion.ManualClock(datetime.fromisoformat(start))
    ) as engine:
        next_at = engine.schedules.create("job", echo, 0, cron=cron, timezone=zone).next_at
    assert f"{next_at.astimezone(ZoneInfo(zone)):%d %H:%M %z}" == expected


@pytest.mark.parametrize("cron", ["* 2 * 3 0L", "* * 2 * 3 0L"])
def test_an_expression_that_names_only_skipped_times_is_refused(cron, clock):
    with aion.Engine(":memory:", [echo], clock=clock) as engine:
        with pytest.raises(aion.InvalidValue, match="never falls due in Europe/Berlin"):
            engine.schedules.create("job", echo, 0, cron=cron, timezone="Europe/Berlin")
        before = engine.schedules.create("job", echo, 0, cron=cron)
        with pytest.raises(aion.InvalidValue, match="never falls due in Europe/Berlin"):
            engine.schedules.update("job", timezone="Europe/Berlin")
        assert engine.schedules.list() == [before]
