"""What workers send and are sent, as JSON. Values are exact, with the tags of an export."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from aion_actors.model.calls import NO_LIMITS, is_unvalidated, split_call
from aion_actors.model.errors import Failure, InvalidValue
from aion_actors.model.failures import describe_failure, encode_failure
from aion_actors.model.headers import read_headers
from aion_actors.model.limits import Limits, check_name
from aion_actors.model.misfits import brief
from aion_actors.model.value_json import read_form, tree_to_json, value_from_json
from aion_actors.model.value_tree import load
from aion_actors.protocol.leases import MAX_ROOM, TAKE_SECONDS, Outcome, Raised, Report, Task
from aion_actors.web.bodies import Body

_MAX_GROUP_DEPTH = 100


def _name(what: str) -> AfterValidator:
    return AfterValidator(lambda given: check_name(given, what))


_Queues = Annotated[list[Annotated[str, _name("a queue's name")]], Field(min_length=1)]


class Take(Body):
    """A worker is given only attempts in its `queues`, with the names in `activities`.

    `concurrency` is how many it runs at once. A full worker stays listed by asking with a `room` of
    0 every 5 seconds.
    """

    name: Annotated[str, _name("a worker's name")] = Field(description="No other worker's.")
    queues: _Queues
    activities: list[Annotated[str, _name("an activity's name")]] = Field(min_length=1)
    concurrency: int = Field(ge=0, le=MAX_ROOM, description="0 says that it is leaving.")
    room: int = Field(ge=0, description="How many more attempts it can begin now.")
    wait: float = Field(TAKE_SECONDS, ge=0, le=TAKE_SECONDS, description="Seconds.")

    @model_validator(mode="after")
    def _refuse_too_much_room(self) -> Self:
        if self.room > self.concurrency:
            raise ValueError(f"the key 'room' must be at most the concurrency, {self.concurrency}")
        return self


class WorkError(Body):
    """An exception, for the retry policy to judge."""

    type: str
    message: str
    traceback: str = ""
    classes: list[str] = Field(
        [], description="Python classes to see it as, such as `builtins:OSError`."
    )
    attributes: dict[str, Any] = Field({}, description="Nulls, booleans, numbers and text.")
    members: list[WorkError] = Field([], description="Those of an exception group.")

    def read(self, depth: int = 0) -> Raised:
        if depth > _MAX_GROUP_DEPTH:
            raise InvalidValue(f"an error's members are nested over {_MAX_GROUP_DEPTH} deep")
        attributes = {name: _scalar(name, form) for name, form in self.attributes.items()}
        members = [each.read(depth + 1) for each in self.members]
        return Raised(self.type, self.message, self.traceback, self.classes, attributes, members)


class WorkOutcome(Body):
    """It has exactly one key.

    A `result` that cannot be stored fails the activity, with no retry. One that does not fit the
    caller's `returns` stalls the run. A record may be given as a plain object.
    """

    result: Any = None
    error: WorkError | None = None
    failure: Any = Field(None, description="A message or a `$failure`. It is never retried.")
    refused: str = Field("", description="Why its result cannot be sent. It is never retried.")
    unfit: str = Field("", description="Why the code cannot take the arguments. The run stalls.")
    returned: Literal[True] = Field(True, description="Queue it again, as the same attempt.")

    def read(self, limits: Limits) -> Outcome:
        if len(self.model_fields_set) != 1:
            raise InvalidValue(f"an outcome has one key, of {', '.join(WorkOutcome.model_fields)}")
        (kind,) = self.model_fields_set
        if kind == "result":
            try:
                return kind, value_from_json(self.result, limits, "result")
            except InvalidValue as error:  # Another attempt would send the same.
                return "refused", f"its result cannot be stored: {error}"
        if kind == "failure":
            return kind, _failure(self.failure, limits)
        if kind == "error":
            if self.error is None:
                raise InvalidValue("the key 'error' must be an object, not null")
            return kind, self.error.read()
        return kind, None if kind == "returned" else getattr(self, kind)


class WorkWrite(Body):
    stream: Annotated[str, _name("stream name")]
    value: Any


class WorkReport(Body):
    """Renews the lease of the task with that `workflow_id` and `ticket`.

    `began` is false while the body has yet to begin. `writes` go to the run's streams. Give the
    `outcome` once the body has stopped, even if the attempt is no longer wanted.
    """

    workflow_id: Annotated[str, _name("workflow id")]
    ticket: str = Field(pattern="^([0-9a-f]{2})+$", max_length=1024)
    began: bool = True
    heartbeat: bool = False
    details: Any = Field(None, description="Those of a heartbeat, which they imply.")
    writes: list[WorkWrite] = Field([])
    first_write: int | None = Field(None, ge=0, lt=2**53, description="How many came before.")
    outcome: WorkOutcome | None = None

    def read(self, limits: Limits) -> Report:
        if self.writes and self.first_write is None:
            raise InvalidValue("the key 'writes' needs 'first_write': how many came before them")
        details = None if self.details is None else value_from_json(self.details, limits, "details")
        return Report(
            self.workflow_id,
            bytes.fromhex(self.ticket),
            self.began,
            self.heartbeat or details is not None,
            details,
            self.first_write or 0,
            [(each.stream, value_from_json(each.value, limits, "a write")) for each in self.writes],
            None if self.outcome is None else self.outcome.read(limits),
        )


class Reports(Body):
    queues: _Queues
    reports: list[WorkReport]
    timeout: float = Field(5, gt=0, le=60, description="Seconds to wait for the engine.")


@dataclass
class WorkLimits:
    max_value_bytes: int
    max_value_depth: int
    max_stream_bytes: int
    max_request_bytes: int


@dataclass
class WorkTask:
    """An attempt. With no report for `lease` seconds, it is given to another worker.

    So report at least four times as often. `activity` names the code to run. If the caller has that
    code, `parameters` names the `args`, and `is_validated` says that they were checked. `details`
    are those of the last heartbeat.

    If it `is_timed`, its timeout counts from the first report, so send that at once. If it
    `is_suspect`, it may be what kills workers: run it alone, once a report has been answered.
    """

    ticket: str
    activity: str
    workflow_id: str
    attempt: int
    idempotency_key: str
    args: list[Any]
    kwargs: dict[str, Any]
    parameters: list[str]
    is_validated: bool
    details: Any
    lease: float
    is_timed: bool
    is_suspect: bool
    limits: WorkLimits
    headers: dict[str, str]


@dataclass
class Tasks:
    tasks: list[WorkTask]


@dataclass
class Wanted:
    """For each report, whether its attempt is still wanted, or null if it must be sent again.

    False means stop: it is cancelled, has timed out, has lost its lease, or is in none of `queues`.
    """

    wanted: list[bool | None]


def task_form(task: Task, max_request_bytes: int) -> WorkTask:
    args, kwargs, parameters = split_call(call := load(task.input_data))
    return WorkTask(
        task.ticket.hex(),
        task.activity,
        task.workflow_id,
        task.attempt,
        task.idempotency_key,
        _with_plain_floats(tree_to_json(args)),
        _with_plain_floats(tree_to_json(kwargs)),
        parameters,
        not is_unvalidated(call),
        None if task.details is None else _with_plain_floats(tree_to_json(load(task.details))),
        task.lease_seconds,
        task.is_timed,
        task.is_suspect,
        WorkLimits(*task.limits, max_request_bytes),
        dict(read_headers(task.headers_data)),
    )


def _with_plain_floats(form: Any) -> Any:
    """An export tags 2.0. Without the tag it is still a float to Python, and a number to all."""
    if type(form) is list:
        return list(map(_with_plain_floats, form))
    if type(form) is not dict:
        return form
    if "$float" in form:
        return number if math.isfinite(number := read_form(form)) else form
    return dict(zip(form, map(_with_plain_floats, form.values()), strict=True))


def _scalar(name: str, form: Any) -> object:
    value = read_form(form, what := f"the error's attribute {brief(name)}")
    is_small_int = type(value) is int and abs(value) < 2**63
    if not (value is None or is_small_int or type(value) in (bool, float, str)):
        raise InvalidValue(f"{what} must be null, a boolean, text or a number of up to 64 bits")
    return value


def _failure(form: Any, limits: Limits) -> bytes:
    if type(form) is str:
        return encode_failure(Failure(form), limits)
    # With its traceback, a failure may be larger and deeper than a value.
    data = value_from_json(form, NO_LIMITS, "failure")
    try:
        describe_failure(data)
    except InvalidValue:
        raise InvalidValue("the key 'failure' must be a message, or a whole $failure") from None
    return data
