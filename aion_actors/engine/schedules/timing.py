"""When a schedule's ticks fall."""

from __future__ import annotations

import functools
import reprlib
from datetime import UTC, tzinfo
from zoneinfo import ZoneInfo, available_timezones

import attrs
from cronsim import CronSim, CronSimError

from aion_actors.model.choices import nearest
from aion_actors.model.errors import InvalidValue
from aion_actors.model.times import to_datetime, to_microseconds

_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_MAX_CRON_CHARACTERS = 1000


@attrs.frozen
class Timing:
    """A cron expression in a zone, or an interval counted from `anchor`. Times are microseconds."""

    cron: str | None
    timezone: str | None
    every: int | None
    anchor: int

    def after(self, moment: int) -> int | None:
        """The first tick later than `moment`."""
        if self.every is not None:
            return self.anchor + (max(moment - self.anchor, 0) // self.every + 1) * self.every
        start = to_datetime(moment).astimezone(_zone(self.timezone))
        # Begun inside the hour that autumn repeats, cronsim can give a time in the past.
        ticks = map(to_microseconds, CronSim(_expression(self.cron or ""), start))
        return next((tick for tick in ticks if tick > moment), None)

    def latest(self, first: int, now: int) -> int:
        """The last tick up to `now`, given an earlier one, in a time that ignores the gap."""
        if self.every is not None:
            return first + (now - first) // self.every * self.every
        low, high = first, now
        while (tick := self.after(low)) is not None and tick <= now:
            middle = (tick + high) // 2
            beyond = self.after(middle)
            low, high = (beyond, high) if beyond is not None and beyond <= now else (tick, middle)
        return low


def check_cron(cron: object) -> str:
    if not isinstance(cron, str) or len(cron) > _MAX_CRON_CHARACTERS:
        raise InvalidValue(f"cron must be an expression such as '30 2 * * *': {reprlib.repr(cron)}")
    try:
        next(CronSim(_expression(cron), to_datetime(0)))
    except (CronSimError, StopIteration) as error:
        problem = str(error) or "it never falls due"
        raise InvalidValue(f"cron {reprlib.repr(cron)} is not valid: {problem}") from None
    return " ".join(cron.split())


def check_timezone(name: object) -> str:
    """The IANA key that `name` is, in whatever letter case."""
    key = name.key if isinstance(name, ZoneInfo) else "UTC" if name is UTC else name
    if not isinstance(key, str):
        raise InvalidValue(f"timezone must be a name such as 'Europe/Berlin', not {name!r}")
    known = _zone_names()
    if key.strip().lower() not in known:
        raise InvalidValue(
            f"there is no time zone {reprlib.repr(key)}; {nearest(key, known.values())}"
        )
    return known[key.strip().lower()]


@functools.cache
def _zone_names() -> dict[str, str]:
    """Listing them opens every file of the zone database."""
    return {each.lower(): each for each in (*available_timezones(), "UTC")}


def _expression(cron: str) -> str:
    return _ALIASES.get(cron.strip().lower(), cron)


def _zone(name: str | None) -> tzinfo:
    return UTC if name in (None, "UTC") else ZoneInfo(name or "")
