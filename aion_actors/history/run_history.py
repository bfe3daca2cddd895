"""One run's history, in the shape that replay consumes it."""

from __future__ import annotations

import copy
import heapq
from collections import deque
from collections.abc import Iterable
from typing import Any

from aion_actors.history.pending_steps import PendingSteps
from aion_actors.model.calls import digest_of
from aion_actors.model.events import (
    ArgumentsReplaced,
    Arrival,
    Command,
    Event,
    Forebear,
    MessageDiscarded,
    PatchMarked,
    SignalReceived,
    SignalSetAside,
    UndoValidated,
    UpdateRequested,
    WorkflowAdmitted,
    WorkflowForked,
    WorkflowRetried,
    WorkflowRevived,
    WorkflowStalled,
    WorkflowStarted,
)
from aion_actors.model.value_tree import load

Queued = SignalReceived | UpdateRequested

UPDATES = "\0"
"""The name of the queue that updates wait in. No signal can have it."""


def queue_name(arrival: Queued) -> str:
    return arrival.name if isinstance(arrival, SignalReceived) else UPDATES


def tick_of(arrival: Arrival) -> int:
    """When it was revealed, with room to count what happens within its turn."""
    return arrival.seq << 32


def seq_of(tick: int) -> int:
    """The number of the arrival in whose turn that tick was."""
    return tick >> 32


class RunHistory:
    """The arrivals not yet revealed, and the commands that replay has yet to meet.

    Both are dropped as they are used, so a long run holds no more than its open steps.
    """

    __slots__ = (
        "_open_stall",
        "admitted_microseconds",
        "arrivals",
        "backlog",
        "commands",
        "discards",
        "forebears",
        "has_set_aside",
        "patches",
        "pending",
        "retried_stall",
        "retry_seq",
        "undos",
        "watermark",
    )

    def __init__(self, watermark: int) -> None:
        # The last arrival whose turn was committed. Turns up to it are replay.
        self.watermark = watermark
        self.arrivals: deque[Arrival] = deque()
        # Empty for a new run, and a deque is large beside a parked run.
        self.commands: deque[Command] | None = None
        self.pending = PendingSteps()
        # The turn in which each patch was marked.
        self.patches: dict[str, int] = {}
        # The validated arguments of undos, by turn, activity and digest of what the code gave.
        self.undos: dict[tuple[int, str, object], bytes] = {}
        # What earlier runs left unconsumed, by queue. It counts as revealed from the start.
        self.backlog: dict[str, deque[tuple[int, Queued]]] = {}
        # A heap of those that have yet to take effect, by the turn after which they do.
        self.discards: list[tuple[int, int, MessageDiscarded]] = []
        self.has_set_aside = False
        self.retry_seq = 0
        # Of stalls that wait for `retry()`: the reason for one that does now, and for the last
        # one that a retry has ended.
        self._open_stall = self.retried_stall = ""
        self.forebears: tuple[Forebear, ...] = ()
        # To its code, a run that had to wait begins when it is admitted.
        self.admitted_microseconds = 0

    @property
    def wants_replay(self) -> bool:
        """Whether an engine that starts should replay the run even if nothing has arrived.

        It may have attempts to start, or signals set aside that the new code can read.
        """
        return self.has_set_aside or self.pending.busy

    def add_to_backlog(self, arrival: Queued) -> None:
        name = queue_name(arrival)
        if name not in self.backlog:
            self.backlog[name] = deque()
        self.backlog[name].append((tick_of(arrival), arrival))

    def load(self, recorded: Iterable[Event]) -> None:
        """Take in events that were recorded before this process began."""
        for event in recorded:
            self.pending.apply(event)
            if isinstance(event, Arrival):
                self.arrivals.append(event)
                if type(event) is MessageDiscarded:
                    heapq.heappush(self.discards, (event.after_turn, event.seq, event))
                    self._open_stall = ""  # The discard revives the run, and is no retry.
            elif type(event) in (WorkflowRetried, WorkflowForked):
                self._load_retry(event)  # type: ignore[arg-type]
            elif type(event) is WorkflowStalled:
                self._open_stall = event.reason if event.needs_retry else ""
            elif type(event) is WorkflowRevived and self._open_stall:
                self.retried_stall = self._open_stall
            elif type(event) is WorkflowAdmitted and event.is_first:
                self.admitted_microseconds = event.recorded_microseconds
            elif type(event) is ArgumentsReplaced:
                replaced: Any = copy.copy(self.arrivals[0])
                replaced.input_data, self.arrivals[0] = event.input_data, replaced
            elif type(event) is PatchMarked:
                self.patches.setdefault(event.name, event.turn)
            elif type(event) is UndoValidated:
                key = (event.turn, event.name, digest_of(load(event.input_data)))
                self.undos[key] = event.input_data
            elif isinstance(event, Command) and event.ordinal:
                if self.commands is None:
                    self.commands = deque()
                self.commands.append(event)
                self.has_set_aside |= type(event) is SignalSetAside

    def _load_retry(self, event: WorkflowRetried) -> None:
        self.retry_seq, self.forebears = event.seq, event.forebears
        if type(event) is WorkflowForked:
            self._open_stall = self.retried_stall = ""
        if event.clears_cancel and isinstance(started := self.arrivals[0], WorkflowStarted):
            started.cancel = None
