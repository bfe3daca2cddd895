"""Finding the run that a request is for."""

from __future__ import annotations

from typing import Protocol

from aion_actors.core.batch import BatchJournal
from aion_actors.history.listed import check_as_listed
from aion_actors.history.refusals import check_current, not_found, not_running, stalled_error
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.errors import WorkflowStalled
from aion_actors.model.status import Status


class ForRun(Protocol):
    @property
    def workflow_id(self) -> str: ...

    @property
    def run_id(self) -> str | None: ...


def find_stream(journal: BatchJournal, workflow_id: str) -> Stream:
    """Raises `WorkflowNotFound`."""
    stream = journal.find(workflow_id)
    if stream is None:
        raise not_found(workflow_id)
    return stream


def find_run_of(journal: BatchJournal, request: ForRun) -> Stream:
    """If the request names a run, that has to be the id's current one."""
    stream = find_stream(journal, request.workflow_id)
    check_current(stream, request.run_id)
    if only_if := getattr(request, "only_if", None):
        check_as_listed(journal, stream, only_if)
    return stream


def find_open_run_of(journal: BatchJournal, request: ForRun) -> Stream:
    stream = find_run_of(journal, request)
    if stream.status.ended:
        raise not_running(stream)
    return stream


def stall_of(journal: BatchJournal, stream: Stream) -> WorkflowStalled | None:
    """Return the error that tells a caller why the run has stalled, if it has."""
    if stream.status is Status.STALLED:
        note = journal.event_at(stream, stream.status_seq)
        if isinstance(note, events.WorkflowStalled):
            return stalled_error(stream.workflow_id, note)
    return None
