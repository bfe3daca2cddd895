"""What one run tells another. Like all requests, these are a stored format.

Nobody waits for their answers, and none is refused: each looks at its run as that now is.
`workflow_id` is the receiver's, and an `event` is a chunk of one.
"""

from __future__ import annotations

import attrs

from aion_actors.protocol.requests import Request


@attrs.define
class Created(Request):
    """The run's start has been written. `due` is its run timeout, if it has one."""

    exported = False
    workflow_id: str
    due: int | None


@attrs.define
class Step(Request):
    """A signal, a join, an entity's message or a spawn that found its id in use.

    It is event `seq` of the sender. `version` is the entity's there, in case this node lacks it.
    """

    workflow_id: str
    sender_id: str
    run_id: str
    seq: int
    event: bytes
    version: int = 0


@attrs.define
class StepBlocked(Request):
    """The run's event `seq` is a step that met damage, and so had no effect."""

    workflow_id: str
    run_id: str
    seq: int
    problem: str


@attrs.define
class StepAnswered(Request):
    """`seq` numbers the message that was taken or refused. A wait for a run's end has 0."""

    workflow_id: str
    run_id: str
    event: bytes
    seq: int


@attrs.define
class CallAnswered(Request):
    """An entity has handled a call, whose caller may since have ended or been retried."""

    workflow_id: str
    entity_id: str
    event: bytes


@attrs.define
class CallTakenUp(Request):
    """A retry waits for the call that an earlier run sent as its event `seq`."""

    workflow_id: str
    caller: tuple[str, str, int]
    seq: int


@attrs.define
class CallNotPending(Request):
    """The entity does not have that call in hand. If it has answered it, the answer came first."""

    workflow_id: str
    run_id: str
    seq: int


@attrs.define
class Stop(Request):
    """Cancel or terminate the run if it is open, and if given, a child of `parent_id`."""

    workflow_id: str
    reason: str | None
    terminate: bool
    parent_id: str | None


@attrs.define
class TimerDue(Request):
    """A run's own timer, when it has to wait behind requests that were made before it was due."""

    workflow_id: str
    run_id: str
    ordinal: int


@attrs.define
class ParentRetried(Request):
    workflow_id: str
    parent_id: str
    awaited: bool
    strict: bool


@attrs.define
class ScheduledRunEnded(Request):
    name: str


@attrs.define
class DeclareQueue(Request):
    """An engine has been opened with this queue. This and the next two are for the first shard."""

    queue: str
    limits: tuple[int | None, str | None, int | None, str | None]
    for_workers: bool = False


@attrs.define
class Enqueue(Request):
    """A run, or one of its attempts, wants a place. It is also how a queue stores a ticket."""

    queue: str
    ticket: bytes
    holder_id: str
    group: str | None
    priority: int
    parent: bytes | None
    """The ticket of a run that waits for it, and has a place in the same queue."""
    limits: tuple[int | None, str | None, int | None, str | None] | None = None
    """In an activity's own queue: those that this attempt is held to."""
    is_attempt: bool = False
    has_place: bool = False
    """Whether it is an imported run that had been admitted."""
    activity: str | None = None
    """If it is for a worker: the activity that this must have."""


@attrs.define
class Leave(Request):
    queue: str
    ticket: bytes


@attrs.define
class RestoreQueue(Request):
    """An import has brought a queue as it was `declared`, and as an operator had left it."""

    queue: str
    declared: tuple[int | None, str | None, int | None, str | None] | None
    limits: tuple[int | None, str | None, int | None, str | None]
    paused: bool


@attrs.define
class Admit(Request):
    """The ticket has a place, or else a `refusal` says why it could never get one."""

    workflow_id: str
    queue: str
    ticket: bytes
    refusal: str | None = None


@attrs.define
class Expired(Request):
    """The run's retention is up. `key` was its row in the index of ended runs."""

    exported = False
    workflow_id: str
    run_id: str
    key: bytes
