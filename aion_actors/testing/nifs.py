"""Trying a user's NIF over made-up arrivals, with no engine."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import Any

from aion_actors.history.run_history import RunHistory
from aion_actors.model import events
from aion_actors.model.codec import encode
from aion_actors.model.durations import Duration, to_seconds
from aion_actors.model.errors import InvalidValue, NifError, NonDeterminism
from aion_actors.model.limits import Limits, check_name
from aion_actors.model.times import to_datetime, to_microseconds
from aion_actors.nif import task, turns
from aion_actors.nif.context import RunContext
from aion_actors.nif.custom import Signal
from aion_actors.nif.outcomes import SUSPENDED, Outcome
from aion_actors.runtime.clock import ManualClock
from aion_actors.runtime.exits import brief
from aion_actors.workflow.custom_nifs import call_nif
from aion_actors.workflow.guard import watching
from aion_actors.workflow.own_state import own_defaults
from aion_actors.workflow.projects import packages_of

Arrival = tuple[str] | tuple[str, Any] | Signal | Duration | datetime

_FORM = "a list of signals, as (name, payload), and of durations or datetimes"
_ID, _SEED = "run-nif", bytes(16)


def run_nif(
    nif: Callable[..., Outcome], /, *args: Any, arrivals: Iterable[Arrival] = (), **kwargs: Any
) -> Outcome:
    """Call a NIF as `Context.nif` does, but with no engine, and show it the arrivals in order.

    The NIF is then replayed, with a new copy of its arguments. What it raises is raised, and so is
    the error for a call that workflow code must not make.

    Args:
        nif: The function, which is given ``args`` and ``kwargs``.
        arrivals: A signal is ``(name,)``, ``(name, payload)`` or a `Signal`. A duration or a
            datetime lets time pass, from 2030-01-01 in UTC. Those after the NIF's end are ignored.

    Returns:
        ``("ok", value)``, ``("error", reason)``, or `SUSPENDED` if the NIF is still waiting.

    Raises:
        NonDeterminism: If the replay takes other steps, returns at another arrival, or returns a
            value with another ``repr``.
    """
    start = ManualClock().wall_microseconds()
    script = _script(arrivals, start)

    def arguments(args: Any = args, kwargs: Any = kwargs) -> tuple[Any, Any]:
        return args, kwargs

    # A workflow's replay makes its arguments again, so the NIF is free to change them.
    fresh = own_defaults(arguments)()
    with contextlib.closing(_Pass(nif, *own_defaults(arguments)(), start, 0)) as live:
        live.show(events.WorkflowStarted(_ID, 1, _ID, _SEED, b"", None))
        live.pass_time(start)
        for moment, signal in script:
            live.pass_time(moment)
            if signal is not None:
                live.show(signal)
        outcome, ending = live.outcome, live.ending()
    with contextlib.closing(_Pass(nif, *fresh, start, live.process.turn)) as again:
        try:
            again.replay(live.recorded)
        except Exception as error:
            problem = error if isinstance(error, NonDeterminism) else f"it raised {brief(error)}"
            raise _misfit(nif, problem) from error
        if again.ending() != ending:
            raise _misfit(nif, f"at first it {ending}, and on replay it {again.ending()}")
    return outcome


class _Pass:
    """A run whose only code is one call of the NIF. Turns up to `watermark` are replay."""

    def __init__(
        self, nif: Callable[..., Outcome], args: Any, kwargs: Any, now: int, watermark: int
    ) -> None:
        self._now, self._history = now, RunHistory(watermark)
        self._guard = watching(packages_of([nif]))
        self.recorded: list[events.Event] = []
        self.process = RunContext(_ID, _SEED, self._history, lambda: self._now)
        self._main = task.begin(self.process, call_nif(self.process, Limits(), nif, args, kwargs))

    @property
    def outcome(self) -> Outcome:
        main = self._main
        if isinstance(main.error, NifError):
            return ("error", main.error.reason)
        return SUSPENDED if main.tick is None else ("ok", main.value)

    def ending(self) -> str:
        """Passes are compared by this text, since a NIF may return what has no useful ``==``."""
        if self.outcome is SUSPENDED:
            return "stayed suspended"
        shown = re.sub(" at 0x[0-9a-fA-F]+>", ">", repr(self.outcome))
        return f"returned {shown} after {self.process.turn - 1} signal(s) and deadline(s)"

    def show(self, arrival: events.Arrival) -> None:
        """Record an arrival and take its turn, unless the NIF has returned."""
        if self._main.tick is not None:
            return
        arrival.seq, arrival.recorded_microseconds = self.process.turn + 1, self._now
        self._history.load([arrival])
        self._take_turn()
        for command in self.process.commands:
            self._history.pending.apply(command)
        self.recorded += [arrival, *self.process.commands]

    def pass_time(self, until: int) -> None:
        """Move the clock, and fire each timer that is due on the way."""
        due = self._history.pending.due
        while due and min(due.values()) <= until and self._main.tick is None:
            ordinal = min(due, key=due.__getitem__)
            self._now = max(self._now, due[ordinal])
            self.show(events.TimerFired(ordinal))
        self._now = until

    def replay(self, recorded: list[events.Event]) -> None:
        self._history.load(recorded)
        while self._history.arrivals and self._main.tick is None:
            self._take_turn()

    def close(self) -> None:
        self.process.close()

    def _take_turn(self) -> None:
        turns.reveal(self.process)
        while self._guard(self.process, turns.run_branches, self.process, self._main):
            pass
        turns.check_complete(self.process, self._main)


def _script(
    arrivals: Iterable[Arrival], now: int
) -> list[tuple[int, events.SignalReceived | None]]:
    """Return the time of each arrival, with its event if it is a signal."""
    if not isinstance(arrivals, Iterable) or isinstance(arrivals, str | Mapping):
        raise InvalidValue(f"arrivals must be {_FORM}, not {brief(arrivals)}")
    script = []
    for each in arrivals:
        event = None
        if isinstance(each, Signal):
            event = _event(each.name, each.payload, each.sender)
        elif isinstance(each, tuple | list) and 1 <= len(each) <= 2:
            event = _event(*each)
        elif isinstance(each, datetime):
            if to_microseconds(each) < now:
                raise InvalidValue(f"the clock reads {to_datetime(now)}, which is after {each}")
            now = to_microseconds(each)
        else:
            now += round(to_seconds(each, "an arrival that is no (name, payload)") * 1e6)
        script.append((now, event))
    return script


def _event(name: str, payload: Any = None, sender: str | None = None) -> events.SignalReceived:
    return events.SignalReceived(check_name(name, "signal name"), encode(payload, Limits()), sender)


def _misfit(nif: object, problem: object) -> NonDeterminism:
    return NonDeterminism(f"NIF {brief(getattr(nif, '__name__', nif))} does not replay: {problem}")
