"""Users' own NIFs.

Such a function sees only a `ProcessContext`. That is made of the receives and timers of the
built-in NIFs, and notes which of them the function has asked about, for its branch to wait on.
"""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime
from typing import Any, TypeVar, cast, overload

import attrs

from aion_actors.model import events
from aion_actors.model.durations import Duration, wait_seconds
from aion_actors.model.errors import InvalidValue
from aion_actors.model.intake import Intake, intake_of
from aion_actors.model.limits import Limits, check_name
from aion_actors.model.times import to_datetime, to_microseconds
from aion_actors.nif import task, timer
from aion_actors.nif.context import RunContext, Source
from aion_actors.nif.outcomes import SUSPENDED, Outcome
from aion_actors.nif.signal import Receive
from aion_actors.runtime.coroutines import Dropped
from aion_actors.runtime.exits import brief

T = TypeVar("T")

IN_NIF = "a NIF"
"""What `RunContext.read_only` is while a user's NIF runs."""


@attrs.frozen
class Signal:
    """A signal, as `ProcessContext.take_signal` returns it.

    Args:
        name: The signal's name.
        payload: The value sent with it.
        sender: The id of the workflow that sent it, or None.
    """

    name: str
    payload: Any
    sender: str | None = None


class ProcessContext:
    """The first argument of a NIF: what the NIF may ask of its run.

    A NIF is a plain function that a workflow calls with `Context.nif`. It returns an `Outcome`, and
    if that suspends it, it is called again from the top. Each such call is an *entry*.

    * It runs on the thread that all workflows share, so it must be quick. An ``async def``, a
      generator and an activity are refused.
    * It is workflow code, so reading the clock, random values and I/O stall the run, except inside
      `record`. If it raises, the run crashes, and the workflow cannot catch that.
    * It may use this object only during an entry, and cannot start steps or wait through ``ctx``.
    * Its timers and records are steps, so open runs need the same ones in the same order.
    * A cancel, a timeout or a lost race ends its wait. The signals that it took stay consumed.

    Attributes:
        local: A dict that lasts from the first entry until the NIF returns ok or an error. It is
            not stored: a replay makes the same entries, and so fills it again. Keep state here,
            since each replay would change a global again.
    """

    __slots__ = ("_call", "local")

    def __init__(self, call: NifCall) -> None:
        self._call = call
        self.local: dict[Any, Any] = {}

    @property
    def workflow_id(self) -> str:
        """The run's workflow id."""
        return self._call.ctx.workflow_id

    def now(self) -> datetime:
        """The time, in UTC, of the last thing that happened to the run."""
        return to_datetime(self._call.ctx.now_microseconds)

    def take_signal(self, name: str, type: Any = Any) -> Signal | None:
        """Consume the oldest signal of that ``name`` and return it, or return None.

        One whose payload does not fit ``type`` is set aside, as by `Context.receive`.
        """
        return self._call.take_signal(check_name(name, "signal name"), intake_of(type))

    def deadline_passed(self, when: Duration | datetime) -> bool:
        """Whether ``when`` has come: a datetime, or a duration from the NIF's first entry.

        The first time that it is asked, it starts a durable timer and is false, even for a deadline
        in the past. The timer is cancelled when the NIF returns ok or an error.
        """
        return self._call.deadline_passed(
            when if isinstance(when, datetime) else wait_seconds(when)
        )

    @overload
    def record(self, name: str, compute: Callable[[], object], type: type[T]) -> T: ...
    @overload
    def record(self, name: str, compute: Callable[[], object], type: Any = Any) -> Any: ...
    def record(self, name: str, compute: Callable[[], object], type: Any = Any) -> Any:
        """Return the value that history has under a name, or else compute it and record it.

        Args:
            name: It stands for one value in each call of `Context.nif`.
            compute: A quick function of no arguments. It may read the clock or the environment, but
                not use this object. It runs again if the program dies before the commit, so it
                should change nothing.
            type: What to rebuild the value as.
        """
        if not callable(compute):
            raise InvalidValue(f"record takes a function of no arguments, not {brief(compute)}")
        return self._call.record(check_name(name, "a record's name"), compute, intake_of(type))

    def request_suspend(self) -> Outcome:
        """Return the outcome with which the NIF waits for its next entry.

        The NIF is woken by a signal that it asked for in this entry, or by any of its deadlines
        that has not passed. With neither, `Context.nif` raises `InvalidValue`.
        """
        return SUSPENDED


class NifCall:
    """One call of a user's NIF, from its first entry to its outcome."""

    def __init__(self, ctx: RunContext, limits: Limits, name: str) -> None:
        self.ctx, self._limits, self._name = ctx, limits, name
        self._is_entered = False
        self._first_entry_microseconds: int | None = None
        self._asked: dict[tuple[str, Intake], None] = {}
        self._deadlines: dict[float | datetime, timer.TimerStep] = {}
        self._records: dict[str, bytes] = {}

    def enter(self, function: Callable[[], Any]) -> Outcome:
        """Call the NIF. If it raises, the run crashes where its code cannot catch that."""
        self._asked, self._is_entered = {}, True
        self.ctx.read_only = IN_NIF
        try:
            outcome: object = self._or_crash(function)
        finally:
            self.ctx.read_only, self._is_entered = None, False
        if self._first_entry_microseconds is None:
            self._first_entry_microseconds = self.ctx.now_microseconds
        if outcome is SUSPENDED:
            return SUSPENDED
        tag = outcome[0] if type(outcome) is tuple and len(outcome) == 2 else None
        if type(tag) is not str or tag not in ("ok", "error"):
            raise InvalidValue(
                f'NIF {self._name} must return ("ok", value), ("error", reason) or '
                f"process.request_suspend(), not {brief(outcome)}"
            )
        return cast(Outcome, outcome)

    def awaited(self) -> list[Source]:
        """Return what can still change, of all that the NIF has asked about."""
        sources: list[Source] = [Receive(self.ctx, *each) for each in self._asked]
        sources += [each for each in self._deadlines.values() if each.tick is None]
        if not sources:
            raise InvalidValue(
                f"NIF {self._name} called request_suspend() with nothing to wake it. In the same "
                "entry it must ask for a signal, or about a deadline that has not passed"
            )
        return sources

    def expiry_in_this_turn(self) -> int | None:
        """Return the number of this turn's arrival, if that is one of its deadlines."""
        answers = (each.answer for each in self._deadlines.values() if each.answer is not None)
        return next((each.seq for each in answers if each.seq == self.ctx.turn), None)

    def close(self) -> None:
        for deadline in self._deadlines.values():
            task.cancel(self.ctx, deadline)

    def take_signal(self, name: str, intake: Intake) -> Signal | None:
        ctx = self._entered()
        self._asked[name, intake] = None
        wish = Receive(ctx, name, intake)
        if wish.poll(ctx) is None:
            return None
        sender = getattr(wish.first(ctx), "sender", None)
        return Signal(name, wish.take(ctx)[1], sender)

    def deadline_passed(self, when: float | datetime) -> bool:
        ctx = self._entered()
        if when not in self._deadlines:
            if isinstance(when, datetime):
                due = max(to_microseconds(when), 0)
            elif self._first_entry_microseconds is None:
                due = timer.due_after(ctx, when)
            else:
                due = self._first_entry_microseconds + round(when * 1e6)
            self._deadlines[when] = timer.begin(ctx, due, None, is_timeout=True)
        return self._deadlines[when].tick is not None

    def record(self, name: str, compute: Callable[[], object], intake: Intake) -> Any:
        ctx = self._entered()
        if name not in self._records:
            # Were the NIF to catch an error of these, a replay would take another path.
            data = self._or_crash(lambda: self.compute(name, compute, intake)) if ctx.live else b""
            recorded = ctx.issue(events.ValueRecorded(ctx.turn, ctx.next_ordinal, name, data))
            self._records[name] = recorded.result_data
        return self._or_crash(lambda: intake.read(self._records[name]))

    def compute(self, name: str, compute: Callable[[], object], intake: Intake) -> bytes:
        """The determinism check excuses what is called from here."""
        self._is_entered = False
        try:
            return intake.store(compute(), f"record {name!r}", self._limits)[1]
        finally:
            self._is_entered = True

    def _entered(self) -> RunContext:
        if self.ctx.gone:
            raise Dropped
        if not self._is_entered:
            raise InvalidValue(
                f"the process of NIF {self._name} works only while that NIF is being called, and "
                "not in a function that record calls"
            )
        return self.ctx

    def _or_crash(self, function: Callable[[], T]) -> T:
        ctx = self.ctx
        try:
            value = function()
        except BaseException as error:
            ctx.halt(error, ctx.branch.handling if ctx.branch else None)
        if ctx.gone:
            raise Dropped
        return value
