"""All that the core wants done, as data."""

from __future__ import annotations

import logging
from typing import Any, NamedTuple

from aion_actors.history.batch import Writes
from aion_actors.history.journal import Journal
from aion_actors.history.outputs import Source
from aion_actors.model.written import Written
from aion_actors.protocol.attempts import Attempt
from aion_actors.protocol.between import Admit
from aion_actors.protocol.requests import Request
from aion_actors.runtime.replies import Reply
from aion_actors.workflow.interceptor import RunEnd


class Report(NamedTuple):
    """A line for the log. One with an `error` is a failure of `run`, of the type `name`."""

    level: int
    message: str
    args: tuple[object, ...]
    error: BaseException | None = None
    run: tuple[str, str] = ("", "")
    name: str = ""


class Batch(Writes):
    """What the next commit writes, and the effects that the host releases once that is durable.

    If the commit fails, none of the effects happens.
    """

    __slots__ = (
        "admitted",
        "ends",
        "failure",
        "output_trims",
        "recorded",
        "replies",
        "reports",
        "routes",
        "spans_by_source",
        "starts",
        "stops",
        "waits",
        "written",
    )

    def __init__(self) -> None:
        super().__init__()
        self.replies: list[tuple[Reply[Any], object, BaseException | None]] = []
        self.waits: list[tuple[Reply[Any], Request]] = []
        """Callers whose request is recorded, each with the wait that is left of it."""
        self.starts: list[Attempt] = []
        self.stops: list[Attempt] = []
        self.admitted: list[Admit] = []
        """The queues' answers to attempts."""
        self.recorded: list[Attempt] = []
        """Attempts whose outcome the workers need keep no longer."""
        self.written: dict[Written, int] = {}
        """For each attempt whose writes it holds: how many the workers need keep no longer."""
        self.spans_by_source: dict[tuple[bytes, Source], dict[bytes, bytes]] = {}
        self.output_trims: dict[str, int] = {}
        """By workflow id: the event before which output is removed as the batch is sealed."""
        self.routes: dict[str, int | None] = {}
        self.reports: list[Report] = []
        self.ends: list[RunEnd] = []
        """Filled only if something listens for the ends of runs."""
        self.failure: Exception | None = None
        """What cut a change short outside a step. The batch must then be given up."""

    @property
    def is_empty(self) -> bool:
        return not (
            self.dirty
            or self.replies
            or self.waits
            or self.starts
            or self.stops
            or self.admitted
            or self.recorded
            or self.reports
            or self.size
        )

    def warn(self, message: str, *args: object) -> None:
        self.reports.append(Report(logging.WARNING, message, args))


BatchJournal = Journal[Batch]


def give_up_batch(journal: BatchJournal, error: Exception) -> None:
    """Tell the host of an error that may have left half of a change in the open batch."""
    journal.batch.failure = journal.batch.failure or error
    journal.fill()
