"""A schedule as it is stored, as it is asked for, and as it is shown."""

from __future__ import annotations

from datetime import datetime, timedelta
from typing import Any, TypedDict
from zoneinfo import ZoneInfo

import attrs

from aion_actors.history import rows
from aion_actors.history.chunks import unpack
from aion_actors.model.calls import unpack_call
from aion_actors.model.choices import choose, nearest
from aion_actors.model.durations import Duration, to_seconds
from aion_actors.model.errors import InvalidValue, ScheduleNotFound
from aion_actors.model.limits import MAX_NAME_BYTES, check_name
from aion_actors.model.times import to_datetime
from aion_actors.protocol.timing import Timing, check_cron, check_timezone

# A run's id is the schedule's name and a time, and has to fit.
_MAX_NAME_BYTES = MAX_NAME_BYTES - 50
_KEPT_SPANS = 8


class ScheduleOptions(TypedDict, total=False):
    """The keywords of ``schedules.create`` and ``update``. Give either ``cron`` or ``every``.

    A tick is *missed* if no engine was up at its time, or if the engine reaches it over a minute
    late or after the next is due. With ``catch_up="all"`` and an overlap of ``"skip"`` or
    ``"buffer_one"``, missed ticks run one after another, and new ticks wait behind them. Pausing,
    or changing the timing or ``catch_up``, drops those that wait.

    A run that keeps its schedule from starting others is named in one warning. If the run is
    stalled or paused, that comes at the first tick that it costs. Otherwise it comes at the third,
    or at twice as many as any earlier run has cost if that is more.

    When daylight saving time begins or ends, a five-field expression whose minute and hour do not
    begin with ``*`` fires once: in Berlin, ``30 2 * * *`` fires at 03:00 in spring, and at the
    first 02:30 in autumn. Any other fires in both passes of a repeated hour, and not in a skipped
    one. An expression that names only skipped times is refused.

    Within a second of the clock being set back, a schedule goes on from the present, and passes
    over the ticks that it has acted on. But a tick that ``catch_up="all"`` ran over three hours
    before its time runs again when it is due, with ``+`` and a number after its id.

    Attributes:
        cron: Five fields, or six with seconds first; or ``@hourly``, ``@daily``, ``@midnight``,
            ``@weekly``, ``@monthly``, ``@yearly`` or ``@annually``.
        every: A duration of at least a millisecond, counted from when it was set.
        timezone: The zone of ``cron``, by default UTC.
        overlap: What a tick does while the latest run is open, which includes paused, stalled and
            continued as new. ``"skip"``, the default, drops the tick. ``"buffer_one"`` keeps the
            first such tick until the run ends. ``"cancel_previous"`` cancels the run and starts the
            next without waiting for its clean-up. ``"allow"`` starts another.
        catch_up: Which missed ticks are acted on: the latest (``"one"``, the default), none
            (``"skip"``), or each, oldest first (``"all"``).
    """

    cron: str | None
    every: Duration | None
    timezone: str | ZoneInfo | None
    overlap: str
    catch_up: str


def _every(value: Any) -> int:
    microseconds = round(to_seconds(value, "every") * 1e6)
    if microseconds < 1000:
        raise InvalidValue(f"every must be at least a millisecond, not {value!r}")
    return microseconds


OPTION_CHECKS: dict[str, Any] = {
    "cron": check_cron,
    "every": _every,
    "timezone": check_timezone,
    "overlap": lambda value: choose(
        value, ("skip", "buffer_one", "cancel_previous", "allow"), "overlap"
    ),
    "catch_up": lambda value: choose(value, ("all", "one", "skip"), "catch_up"),
}


@attrs.frozen
class Spec:
    """What a schedule is to do. `every` is in microseconds."""

    workflow_type: str
    input_data: bytes
    cron: str | None = None
    every: int | None = None
    timezone: str | None = None
    overlap: str = "skip"
    catch_up: str = "one"

    def __attrs_post_init__(self) -> None:
        if (self.cron is None) == (self.every is None):
            raise InvalidValue("a schedule needs either cron or every, and not both")
        if self.every is not None and self.timezone is not None:
            raise InvalidValue("timezone goes with cron; an interval is the same in every zone")


@attrs.define
class Record:
    """Its fields, in this order, are the stored format. Times are microseconds."""

    name: str
    spec: Spec
    version: int
    """The version that a tick starts if the workflow is no longer loaded."""
    anchor: int
    from_config: bool = False
    paused: bool = False
    next_due: int | None = None
    timer_due: int | None = None
    last_id: str | None = None
    missed: tuple[int, int] | None = None
    """The first and the last of the missed ticks that are still to be run."""
    buffered: tuple[int, str] | None = None
    """The time and the id of the tick that waits for the last run to end."""
    passed: tuple[tuple[int, int], ...] = ()
    """The spans of time that it has been through, in order. No tick in one of them falls again.

    One mark would not do: after the clock had been a year ahead, all that year would be behind it.
    """

    @property
    def timing(self) -> Timing:
        return Timing(self.spec.cron, self.spec.timezone, self.spec.every, self.anchor)

    def next_tick(self, moment: int) -> int | None:
        """The first after `moment` that is in no span already passed."""
        tick = self.timing.after(moment)
        for start, end in self.passed:
            if tick is not None and start <= tick <= end:
                tick = self.timing.after(end)
        return tick

    def pass_through(self, start: int, end: int) -> None:
        """Add a span, joining it to those that it touches."""
        spans: list[tuple[int, int]] = []
        for low, high in sorted([*self.passed, (start, end)]):
            if spans and low <= spans[-1][1]:
                spans[-1] = (spans[-1][0], max(spans[-1][1], high))
            else:
                spans.append((low, high))
        if len(spans) > _KEPT_SPANS:
            # Close the narrowest gap but the last, which the clock is likeliest to go back into.
            at = min(range(len(spans) - 2), key=lambda at: spans[at + 1][0] - spans[at][1])
            spans[at : at + 2] = [(spans[at][0], spans[at + 1][1])]
        self.passed = tuple(spans)

    def go_back(self, now: int) -> None:
        """Give up the missed ticks that are in the future again. They will fall in their turn."""
        if self.missed is not None and self.missed[1] > now:
            first = self.missed[0]
            self.missed = (first, self.timing.latest(first, now)) if first <= now else None
            cut = max(now, first - 1)
            self.passed = tuple((low, min(high, cut)) for low, high in self.passed if low <= cut)

    @classmethod
    def read(cls, row: bytes) -> Record:
        name, spec, *rest = unpack(row)
        return cls(name, Spec(*spec), *rest)


@attrs.frozen
class ScheduleInfo:
    """One schedule, with its ``name``.

    ``cron``, ``every``, ``timezone``, ``overlap`` and ``catch_up`` are its `ScheduleOptions`.

    Attributes:
        workflow: The name of the workflow that it starts.
        args: That workflow's arguments.
        paused: Whether its ticks are stopped.
        next_at: The time of its next tick, or None while it is paused.
        last_id: The workflow id of its latest run, or None if it has started none.
        buffered_id: The id of the run that ``buffer_one`` starts once that one has ended, if any.
    """

    name: str
    workflow: str
    args: tuple[Any, ...]
    cron: str | None
    every: timedelta | None
    timezone: str | None
    overlap: str
    catch_up: str
    paused: bool
    next_at: datetime | None
    last_id: str | None
    buffered_id: str | None = None

    @classmethod
    def of(cls, record: Record) -> ScheduleInfo:
        """Describe a stored schedule.

        :meta private:
        """
        spec = record.spec
        return cls(
            record.name,
            spec.workflow_type,
            tuple(unpack_call(spec.input_data)[0]),
            spec.cron,
            None if spec.every is None else timedelta(microseconds=spec.every),
            spec.timezone,
            spec.overlap,
            spec.catch_up,
            record.paused,
            None if record.next_due is None else to_datetime(record.next_due),
            record.last_id,
            None if record.buffered is None else record.buffered[1],
        )


def check_schedule_name(name: object) -> str:
    checked = check_name(name, "a schedule's name")
    if len(checked.encode()) > _MAX_NAME_BYTES:
        raise InvalidValue(f"a schedule's name can be at most {_MAX_NAME_BYTES} bytes")
    return checked


def check_options(options: ScheduleOptions) -> dict[str, Any]:
    for key in options:
        if key not in OPTION_CHECKS:
            raise InvalidValue(f"a schedule has no option {key!r}; {nearest(key, OPTION_CHECKS)}")
    return {key: OPTION_CHECKS[key](value) for key, value in options.items() if value is not None}


def stream_id(name: str) -> str:
    """Of the stream that holds a schedule's events. No workflow can have such an id."""
    return f"\0{name}"


def record_key(name: str) -> bytes:
    return rows.SCHEDULES + name.encode()


def not_scheduled(name: str) -> ScheduleNotFound:
    return ScheduleNotFound(f"no schedule has the name {name!r}")
