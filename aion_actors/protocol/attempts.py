"""One attempt of an activity, as the core asks for it and a worker reports on it."""

from __future__ import annotations

from collections import deque
from collections.abc import Container, Mapping
from typing import Any, NamedTuple, Protocol

from aion_actors.history.queueing import Queueing
from aion_actors.model import events
from aion_actors.model.errors import CannotRun
from aion_actors.model.written import Written
from aion_actors.protocol.between import Enqueue
from aion_actors.protocol.leases import Task
from aion_actors.workflow.activity import Activity

AttemptOutcome = events.ActivityCompleted | events.ActivityFailed | events.ActivityAttemptFailed


class Lost(NamedTuple):
    """Its worker has gone or has handed it back. It begins again, as the same attempt."""

    losses: int
    has_lapsed: bool = False
    problem: CannotRun | None = None
    """Why its run has to stall first, if it has been lost too often."""


class Span(Protocol):
    """An attempt's place in a trace."""

    def begin(self, activity: str) -> object:
        """The attempt is about to be sent to another process."""

    def enter(self, activity: str) -> None:
        """The attempt's body is about to run in this context."""

    def added_to(self, headers: Mapping[str, str]) -> dict[str, str]:
        """Return the run's headers, with this span in place of the caller's."""

    def finish(self, how: str, outcome: AttemptOutcome | None = None) -> None:
        """On the scheduler's thread. Only the first call counts."""


class Attempt:
    """A worker gives `outcome`, `written` and later heartbeats. The core fills in the rest."""

    __slots__ = (
        "activity",
        "command",
        "details",
        "has_beaten",
        "headers_data",
        "idle_seconds",
        "in_saga",
        "is_undo",
        "key",
        "losses",
        "number",
        "outcome",
        "queueing",
        "seed",
        "span",
        "workflow_id",
        "written",
    )

    # History never names code, so these are set only once a replay has come to the step.
    activity: Activity[..., Any]
    command: events.ActivityScheduled
    seed: bytes
    headers_data: bytes
    in_saga: bool
    is_undo: bool
    queueing: Queueing | None

    def __init__(self, workflow_id: str, key: tuple[str, int], number: int) -> None:
        self.workflow_id = workflow_id
        self.key = key
        """The run id, and the step's ordinal."""
        self.number = number
        self.idle_seconds = 0.0
        """How long the step has waited between its attempts so far."""
        self.losses = 0
        """How often its lease has run out, as far as this process knows."""
        self.details: bytes | None = None
        """Those of the latest heartbeat."""
        self.has_beaten = False
        """Whether they have been reported, and are in no batch yet."""
        self.written: Written | None = None
        self.span: Span | None = None
        self.outcome: AttemptOutcome | CannotRun | Lost | None = None

    @property
    def has_code(self) -> bool:
        return hasattr(self, "activity")


class Claimant(Protocol):
    @property
    def claim(self) -> Enqueue | None:
        """Its ticket, while it waits in a queue or has a place there."""


class Claims(Protocol):
    """The tickets of the attempts that wait in a queue, or have a place there."""

    @property
    def changed(self) -> deque[Enqueue]:
        """Those that have been taken out or given up. The core takes them from here."""

    def has(self, ticket: bytes) -> bool: ...

    def unanswered(self) -> list[Enqueue]: ...


class Progress(Protocol):
    """What the core may ask of the workers."""

    @property
    def places(self) -> Claims: ...

    @property
    def reported(self) -> deque[Attempt]:
        """Those with an outcome, new writes or new heartbeat details. The core takes them out."""

    @property
    def unacknowledged(self) -> Mapping[Attempt, Claimant]:
        """The attempts that have been started, and whose end no commit has recorded."""

    @property
    def under_way(self) -> bool:
        """Whether any attempt is running. One that waits in a queue may do so for ever."""

    def is_for_worker(self, activity: Activity[..., Any]) -> bool:
        """Whether its attempts run in a `Worker`, and so cannot kill this process."""

    def hand_out(self, ticket: bytes, queues: Container[str]) -> Task | None:
        """Lease the attempt to a worker of these queues, if this process has it."""

    def held_undos(self, seed: bytes) -> dict[int, list[str]]:
        """For each undo of that run that waits for bodies to stop: those activities' names."""
