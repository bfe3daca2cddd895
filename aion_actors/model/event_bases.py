"""What the events of a history have in common.

An event is a *command* (what the code did), an *arrival* (what the world did) or a *note* (for
people; never shown to the code). Values are held encoded, in fields that end in ``_data``, so
reading a history needs none of the user's classes; the properties decode them to plain data.

The order of each class's fields is the stored format. A new field goes last, with a default.
"""

from __future__ import annotations

import enum
from datetime import datetime
from typing import Any, ClassVar

import attrs

from aion_actors.model.calls import unpack_call
from aion_actors.model.codec import decode, masked
from aion_actors.model.failures import decode_failure
from aion_actors.model.times import to_datetime
from aion_actors.model.value_format import MASK


class Family(enum.StrEnum):
    """What an event is about. Each class of event has one, as its ``family``."""

    WORKFLOW = "workflow"
    ACTIVITY = "activity"
    TIMER = "timer"
    SIGNAL = "signal"
    CHILD = "child"
    UPDATE = "update"
    PROMISE = "promise"
    SCHEDULE = "schedule"


@attrs.define
class Event:
    """One entry of a history, numbered `seq` from 1.

    Each has a `family`, and the `workflow_id` and `run_id` that it belongs to.
    """

    family: ClassVar[Family]

    seq: int = attrs.field(default=0, init=False)
    recorded_microseconds: int = attrs.field(default=0, init=False, repr=False)
    # Whose event it is. These are not stored with each event.
    workflow_id: str = attrs.field(default="", init=False, repr=False, eq=False)
    run_id: str = attrs.field(default="", init=False, repr=False, eq=False)

    @classmethod
    def __attrs_init_subclass__(cls) -> None:
        # The repr that attrs writes would show a secret among the bytes of a value.
        cls.__repr__ = _masked_repr  # type: ignore[assignment, method-assign]

    @property
    def recorded_at(self) -> datetime:
        """When the event was recorded, in UTC."""
        return to_datetime(self.recorded_microseconds)


def _masked_repr(event: Event) -> str:
    parts = []
    for field in attrs.fields(type(event)):
        if field.repr:
            value = getattr(event, field.name)
            if type(value) is bytes:
                shown = MASK if getattr(event, "is_secret", False) else masked(value)
            else:
                shown = repr(value)
            parts.append(f"{field.name}={shown}")
    return f"{type(event).__name__}({', '.join(parts)})"


@attrs.define
class Command(Event):
    """The run's `ordinal`-th step, taken in the turn that revealed the arrival numbered `turn`.

    One with the ordinal 0 is not matched on replay, so code can gain or lose it.
    """

    turn: int
    ordinal: int


@attrs.define
class Arrival(Event):
    """Something that the code gets to see, in a turn of its own."""


@attrs.define
class Answer(Arrival):
    """An arrival that settles the step with that `ordinal`."""

    ordinal: int


class HasInput:
    __slots__ = ()
    input_data: bytes

    @property
    def args(self) -> tuple[Any, ...]:
        return tuple(unpack_call(self.input_data)[0])

    @property
    def kwargs(self) -> dict[str, Any]:
        return unpack_call(self.input_data)[1]


class HasResult:
    __slots__ = ()
    result_data: bytes

    @property
    def result(self) -> Any:
        return decode(self.result_data)


class HasPayload:
    __slots__ = ()
    payload_data: bytes

    @property
    def payload(self) -> Any:
        return decode(self.payload_data)


class HasFailure:
    __slots__ = ()
    failure_data: bytes

    @property
    def failure(self) -> BaseException:
        return decode_failure(self.failure_data, strict=False)


class HasDue:
    __slots__ = ()
    due_microseconds: int

    @property
    def due_at(self) -> datetime:
        return to_datetime(self.due_microseconds)


StepAddress = tuple[str, str, int]
"""A step of another run: its workflow id, run id and ordinal."""
