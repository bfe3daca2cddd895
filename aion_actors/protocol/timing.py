"""When a schedule's ticks fall."""

from __future__ import annotations

import bisect
import functools
import reprlib
from datetime import UTC, datetime, timedelta, tzinfo
from zoneinfo import ZoneInfo, available_timezones

import attrs
from cronsim import CronSim, CronSimError

from aion_actors.model.choices import nearest
from aion_actors.model.errors import InvalidValue
from aion_actors.model.times import to_datetime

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
_SECOND = timedelta(seconds=1)
# An expression may name only local times that its zone skips every year.
_YEARS_SEARCHED = 50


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
            return self.anchor + ((moment - self.anchor) // self.every + 1) * self.every
        cron = _Cron(_expression(self.cron or ""), _zone(self.timezone))
        tick = cron.after(moment // 1_000_000)
        return None if tick is None else tick * 1_000_000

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


@attrs.frozen
class _Cron:
    """An expression in a zone. Times are whole seconds since the Unix epoch.

    cronsim is only ever given local times with no zone. Given a zone, it misplaces ticks at some
    changeovers, and at others it never returns.
    """

    expression: str
    zone: tzinfo

    @property
    def is_fixed(self) -> bool:
        """Whether it names times of day, which fire once even if they are skipped or repeated."""
        fields = self.expression.split()
        return len(fields) == 5 and not any(each.startswith("*") for each in fields[:2])

    def after(self, moment: int) -> int | None:
        local = self._local(moment)
        tick = self._search(local, moment)
        _, second_pass = self._moments(local)
        if second_pass > moment and not self.is_fixed:
            # The clocks are about to go back, so earlier local times will come again.
            change = self._changeover(moment, second_pass)
            if tick is None or tick >= change:
                return self._search(self._local(change) - _SECOND, change - 1)
        return tick

    def _search(self, local: datetime, moment: int) -> int | None:
        """The first tick after `moment` whose local time is later than `local`."""
        last_year = local.year + _YEARS_SEARCHED
        while (found := next(CronSim(self.expression, local), None)) and found.year <= last_year:
            local = found
            first_pass, second_pass = self._moments(local)
            if first_pass > second_pass:
                change = self._changeover(second_pass, first_pass)
                if self.is_fixed:
                    return change
                local = self._local(change) - _SECOND
            elif first_pass > moment:
                return first_pass
            elif not self.is_fixed:
                return second_pass
        return None

    def _local(self, moment: int) -> datetime:
        return datetime.fromtimestamp(moment, self.zone).replace(tzinfo=None)

    def _moments(self, local: datetime) -> list[int]:
        """Equal as a rule, rising for a local time that is repeated, falling for a skipped one."""
        return [int(local.replace(tzinfo=self.zone, fold=fold).timestamp()) for fold in (0, 1)]

    def _changeover(self, before: int, after: int) -> int:
        """The first moment of the new offset, which begins between those two."""

        def offset(moment: int) -> timedelta | None:
            return datetime.fromtimestamp(moment, self.zone).utcoffset()

        old = offset(before)
        return before + bisect.bisect(range(before, after), False, key=lambda at: offset(at) != old)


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
