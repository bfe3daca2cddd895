"""What requests carry, and the few answers that only HTTP needs a form for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, WithJsonSchema, model_validator

from aion_actors.model.choices import nearest
from aion_actors.model.misfits import brief

DEFAULT_WAIT_SECONDS = 30
# The engine reads durations, and its refusals say what one looks like.
Duration = Annotated[
    Any,
    PlainValidator(lambda given: given),
    WithJsonSchema({"type": ["number", "string", "null"]}),
    Field(description='Seconds, or a string such as "1h30m".'),
]
Arguments = Annotated[list[Any], Field(description="The positional arguments.")]
Key = Annotated[str | None, Field(description="A request with a repeated key takes effect once.")]
# The engine reads tokens too. Unlike pydantic's refusals, its own do not repeat what was given.
Token = Annotated[
    Any,
    PlainValidator(lambda given: given),
    WithJsonSchema({"type": "string", "format": "password"}),
    Field(description="The promise's token."),
]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {brief(key)}; {nearest(key, cls.model_fields)}")
        return given


class FirstSignal(Body):
    name: str
    payload: Any = None
    key: Key = None


class Signal(FirstSignal):
    hold: Duration = Field(None, description="Keep it so long, if the id has no run yet.")


class Start(Body):
    workflow: str
    args: Arguments = []
    id: str | None = Field(None, description="The same id and arguments give the same run.")
    attributes: dict[str, Any] | None = None
    headers: dict[str, str] | None = Field(None, description="They follow the run's work.")
    run_timeout: Duration = None
    delay: Duration = Field(None, description="A duration, or a time in ISO 8601.")
    queue: str | None = None
    group: str | None = None
    priority: int | None = Field(None, description="The lowest number goes first.")
    queue_timeout: Duration = None
    signal: FirstSignal | None = Field(None, description="Start the run if need be, and signal it.")
    reuse: str | None = Field(None, description="`ended` or `failed`: follow a run that has so.")
    debounce: Duration = None
    debounce_max: Duration = None


class Query(Body):
    name: str
    args: Arguments = []
    timeout: Duration = 10
    allow_ended: bool = Field(False, description="Replay a run that has ended, to answer.")


class Update(Body):
    name: str
    args: Arguments = []
    key: Key = None
    timeout: Duration = DEFAULT_WAIT_SECONDS


class Resolve(Body):
    token: Token
    value: Any = None


class Reject(Body):
    token: Token
    message: str


class Reason(Body):
    reason: str | None = None


class Retry(Body):
    from_seq: int | None = Field(None, description="Abandon the events from this number on.")


class Fork(Body):
    from_seq: int | None = Field(None, description="Inherit the steps before this event.")
    id: str | None = Field(None, description="The fork's id. The same again gives the same fork.")


class Discard(Body):
    seq: int = Field(description="The number of the update's or the signal's event.")


class Timing(Body):
    cron: str | None = None
    every: Duration = None
    timezone: str | None = None
    overlap: str = Field("skip", description="skip, buffer_one, cancel_previous or allow.")
    catch_up: str = Field("one", description="all, one or skip.")

    def options(self) -> dict[str, Any]:
        """Those that were given."""
        return {key: getattr(self, key) for key in self.model_fields_set & {*Timing.model_fields}}


class NewSchedule(Timing):
    name: str
    workflow: str
    args: Arguments = []


def without_defaults(schema: dict[str, Any]) -> None:
    """A generated client would send them, and so change what its caller left alone."""
    for each in schema["properties"].values():
        each.pop("default", None)


class ScheduleChange(Timing):
    """What is left out stays. The arguments are replaced together with the workflow."""

    model_config = ConfigDict(json_schema_extra=without_defaults)

    workflow: str | None = None
    args: Arguments = []

    @model_validator(mode="after")
    def _refuse_arguments_alone(self) -> Self:
        """The engine would take an empty list for no change."""
        if self.workflow is None and "args" in self.model_fields_set:
            raise ValueError("to change the key 'args', give the key 'workflow' too")
        return self


@dataclass
class Result:
    result: Any


@dataclass
class Count:
    count: int


@dataclass
class BriefHealth:
    """All that a caller without the token is told."""

    ok: bool
