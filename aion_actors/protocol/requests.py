"""What callers ask of a store's owner. Each request is data, so that it can wait in the inbox.

A class's name and the order of its fields are the stored format. A new field goes last, with a
default. A `run_id` limits a request to that run of the workflow id. An `only_if`, from a bulk call,
is a `Listed`, and limits it to a run that has not changed since.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import attrs

from aion_actors.history.starting import StartOptions
from aion_actors.history.stream import Stream
from aion_actors.model.errors import StoreError
from aion_actors.model.ids import FIRST_SHARD, shard_of
from aion_actors.workflow.definition import Definition


class Delivery(enum.Enum):
    """What a process that is not the owner does with a request while the store has no engine."""

    REFUSED = enum.auto()
    """It waits a few seconds for an engine, and then raises `NoEngine`."""
    QUEUED = enum.auto()
    """It goes into the inbox, and is acknowledged at once."""
    POSTED = enum.auto()
    """It goes into the inbox, and its caller waits for the answer."""
    DEFERRED = enum.auto()
    """It is sent once there is an engine, however long that takes."""
    SKIPPED = enum.auto()
    """It is not sent, and its answer is None."""
    NEVER = enum.auto()
    """It never goes into an inbox, even if there is an engine."""


class Place(enum.Enum):
    """Which node carries a request out."""

    SHARD_OWNER = enum.auto()
    ANY_OWNER = enum.auto()
    THIS_PROCESS = enum.auto()


class Request:
    """The class attributes say how a request travels. What it does is up to its handler."""

    __slots__ = ()

    place: ClassVar[Place] = Place.SHARD_OWNER
    delivery: ClassVar[Delivery] = Delivery.REFUSED
    ordered: ClassVar[bool] = False
    """Whether it is recorded after any deadline that has passed."""
    exported: ClassVar[bool] = True
    """Whether an export has it, if it is still in the inbox. It may be acknowledged by then."""
    is_wait: ClassVar[bool] = False
    """Whether it only waits for a run. A wait outlasts a failed commit, and is asked again."""

    def shard(self, shard_count: int) -> int:
        """Return the shard whose owner it is for: that of its `workflow_id`, if it has one."""
        workflow_id = getattr(self, "workflow_id", None)
        return FIRST_SHARD if workflow_id is None else shard_of(workflow_id, shard_count)


class Moved(StoreError):
    """Tells a caller to ask again: for `rest`, if part of its request has been carried out."""

    def __init__(self, rest: Request | None = None) -> None:
        super().__init__("the run has moved to another node")
        self.rest = rest


class RunIdentity(NamedTuple):
    """What a handle knows of its run without asking."""

    workflow_id: str
    run_id: str
    workflow_type: str
    version: int
    stream: bytes

    @classmethod
    def of(cls, stream: Stream) -> RunIdentity:
        return cls(
            stream.workflow_id, stream.run_id, stream.workflow_type, stream.version, stream.key
        )


# Starting runs.


@attrs.define
class Start(Request):
    """Each run is its id, if it has one, and its input. The version 0 stands for an unknown one.

    The answer is a `RunIdentity` for each.
    """

    place, delivery = Place.ANY_OWNER, Delivery.NEVER
    workflow_type: str
    version: int
    runs: Sequence[tuple[str | None, bytes]]
    options: StartOptions


@attrs.define
class Adopt(Request):
    """A supervisor starts a run of the id, unless one is open. The answer is whether one was."""

    delivery, exported = Delivery.DEFERRED, False
    workflow_id: str
    workflow_type: str
    version: int
    input_data: bytes


@attrs.define
class CheckStart(Request):
    """From a caller who lacks the code. `first` numbers the first input, if it is one of many.

    The answer is the routed version and the inputs to store.
    """

    place, delivery, exported = Place.ANY_OWNER, Delivery.SKIPPED, False
    workflow_type: str
    inputs: Sequence[bytes]
    first: int | None


@attrs.define
class Reserved(Request):
    """Another process has written the start of these runs."""

    exported = False
    workflow_ids: Sequence[str]


@attrs.define
class Imported(Request):
    """Another process has written these runs whole, with their timers."""

    exported = False
    workflow_ids: Sequence[str]
    for_shard: int = FIRST_SHARD

    def shard(self, shard_count: int) -> int:
        return self.for_shard


# Talking to a run.


@attrs.define
class Signal(Request):
    """One that is `admitted` has been held to the limit by its sender, and may be acknowledged."""

    delivery, ordered = Delivery.QUEUED, True
    workflow_id: str
    name: str
    payload_data: bytes
    key: str | None
    admitted: bool = False
    run_id: str | None = None
    only_if: bytes | None = None
    unattended: bool = attrs.field(default=False, init=False)
    """Set by the owner if its sender may be gone, and so would not hear of a refusal."""


@attrs.define
class Update(Request):
    """With an `entity`, which is its type, key and version, the run is created if need be.

    The answer is ``(failed, data)``. If nobody `waits`, it is queued like a signal.
    """

    delivery, ordered = Delivery.POSTED, True
    workflow_id: str
    name: str
    input_data: bytes
    key: str | None
    waits: bool
    entity: tuple[str, bytes, int] | None
    checked: bool
    """Whether the sender had the code, and so has checked the arguments."""
    admitted: bool = False
    run_id: str | None = None
    unattended: bool = attrs.field(default=False, init=False)


@attrs.define
class Settle(Request):
    """Resolves a promise, or if it has `failed`, rejects it. The first four are its token."""

    delivery, ordered = Delivery.QUEUED, True
    proof: str
    ordinal: int
    retry_seq: int
    workflow_id: str
    failed: bool
    data: bytes
    admitted: bool = False


@attrs.define
class AwaitUpdate(Request):
    """The rest of an `Update` that has been recorded as event `seq` of the stream with that key.

    A node that was frozen asks late, when `seq` may number an event of the id's next use.
    """

    delivery, exported, is_wait = Delivery.POSTED, False, True
    workflow_id: str
    seq: int
    stream: bytes | None = None


@attrs.define
class Query(Request):
    """The answer is the result and, in the owner's process, what rebuilds it."""

    delivery, exported = Delivery.DEFERRED, False
    workflow_id: str
    name: str
    input_data: bytes
    allow_ended: bool
    run_id: str | None = None


DESCRIBE_QUERY = "\0describe"
"""What `describe` asks, for a `Standing`. No user's query can have this name."""


@attrs.define
class Result(Request):
    """The answer is the event that ended or stalled the run, and the run's version.

    The stall that is event number `known_stall` is no answer. With a `run_id`, the answer may be
    None, if that run is over by the time that the wait begins.
    """

    delivery, is_wait = Delivery.NEVER, True
    workflow_id: str
    known_stall: int = 0
    run_id: str | None = None


@attrs.define
class AwaitOutput(Request):
    """Answered once a reader who had seen that many `writes` should look at the store again."""

    delivery, is_wait = Delivery.NEVER, True
    workflow_id: str
    stream: bytes
    writes: int

    def is_over(self, now: Stream) -> bool:
        return (now.key, now.output_writes) != (self.stream, self.writes) or now.status.ended


# Steering a run.


@attrs.define
class Cancel(Request):
    delivery, ordered = Delivery.QUEUED, True
    workflow_id: str
    reason: str | None
    run_id: str | None = None
    only_if: bytes | None = None


@attrs.define
class Terminate(Request):
    delivery = Delivery.QUEUED
    workflow_id: str
    reason: str | None
    run_id: str | None = None
    only_if: bytes | None = None


@attrs.define
class Pause(Request):
    delivery = Delivery.QUEUED
    workflow_id: str
    run_id: str | None = None


@attrs.define
class Resume(Request):
    delivery = Delivery.QUEUED
    workflow_id: str
    run_id: str | None = None


@attrs.define
class Retry(Request):
    """The answer is the new run, and the most inboxes that lie between it and a descendant."""

    workflow_id: str
    from_seq: int | None
    run_id: str | None = None
    only_if: bytes | None = None


@attrs.define
class Fork(Request):
    """It goes to the owner of `fork_id`, if that is given. The answer is the fork's run."""

    workflow_id: str
    from_seq: int | None
    fork_id: str | None
    run_id: str | None = None

    def shard(self, shard_count: int) -> int:
        return shard_of(self.fork_id or self.workflow_id, shard_count)


@attrs.define
class Discard(Request):
    workflow_id: str
    seq: int
    run_id: str | None = None


@attrs.define
class Delete(Request):
    workflow_id: str
    terminate: bool
    run_id: str | None = None
    only_if: bytes | None = None


# Changing the code.


@attrs.define
class Route(Request):
    workflow_type: str
    version: int | None


@attrs.define
class Rerouted(Request):
    """Another node has stored a route."""

    place, delivery, exported = Place.ANY_OWNER, Delivery.SKIPPED, False


@attrs.define
class Load(Request):
    """Code stays in the process that has it, so this and `Unload` never reach the inbox."""

    place, delivery = Place.THIS_PROCESS, Delivery.NEVER
    definition: Definition


@attrs.define
class Unload(Request):
    place, delivery = Place.THIS_PROCESS, Delivery.NEVER
    workflow_type: str
    version: int


# Changing schedules. Each comes after the ticks that are due, which it could otherwise wipe out.


@attrs.define
class CreateSchedule(Request):
    """The answer to this and the next two is the schedule's record."""

    ordered = True
    name: str
    spec: dict[str, Any]


@attrs.define
class UpdateSchedule(Request):
    ordered = True
    name: str
    changes: dict[str, Any]


@attrs.define
class PauseSchedule(Request):
    ordered = True
    name: str
    paused: bool


@attrs.define
class TriggerSchedule(Request):
    """The answer is the id of the tick's run, if the overlap policy starts that at once."""

    ordered = True
    name: str


@attrs.define
class DeleteSchedule(Request):
    ordered = True
    name: str


# Changing a queue.


@attrs.define
class UpdateQueue(Request):
    exported = False
    queue: str
    limits: dict[str, Any]
    paused: bool | None


# From workers. With no engine they are not sent, and the worker asks again.


@attrs.define
class TakeWork(Request):
    """`offer` is an `Offer`. The answer has a workflow id, a ticket and a `Task` for each attempt.

    The task is None where another node has the attempt.
    """

    delivery, exported = Delivery.SKIPPED, False
    offer: tuple[Any, ...]
    room: int
    wait_seconds: float


@attrs.define
class FetchWork(Request):
    """The answer is a `Task` for each ticket whose attempt is still leased, in one of `queues`."""

    delivery, exported = Delivery.SKIPPED, False
    for_shard: int
    queues: Sequence[str]
    tickets: Sequence[bytes]

    def shard(self, shard_count: int) -> int:
        return self.for_shard


@attrs.define
class ReportWork(Request):
    """The answer says of each `Report` whether its attempt is still wanted."""

    delivery, exported = Delivery.SKIPPED, False
    for_shard: int
    queues: Sequence[str]
    reports: Sequence[tuple[Any, ...]]

    def shard(self, shard_count: int) -> int:
        return self.for_shard


# Asking about the engine.


@attrs.define
class Ping(Request):
    """Answered once all that was in the inbox before it has been handled."""

    place, delivery, exported = Place.ANY_OWNER, Delivery.SKIPPED, False


@attrs.define
class Drain(Request):
    """A `Ping` that waits for the inbox even in the owner's own process."""

    place, delivery = Place.ANY_OWNER, Delivery.NEVER


@attrs.define
class Follow(Request):
    """Another process has subscriptions, and wants the feed kept for a while yet."""

    place, delivery, exported = Place.ANY_OWNER, Delivery.QUEUED, False


@attrs.define
class Check(Request):
    """The answer is what is wrong with this process's engine, if anything is."""

    place, delivery = Place.THIS_PROCESS, Delivery.NEVER


@attrs.define
class Measure(Request):
    """The answer is a `Reading`."""

    place, delivery, exported = Place.THIS_PROCESS, Delivery.SKIPPED, False


@attrs.define
class Survey(Request):
    """The answer is the host, the process's id, the number of processes, and each tree's root."""

    place, delivery, exported = Place.THIS_PROCESS, Delivery.SKIPPED, False
    max_runs: int
