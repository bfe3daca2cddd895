"""Why a run cannot take a request. The owner and other processes refuse in the same words."""

from __future__ import annotations

from aion_actors.history.stream import STATUS_AFTER, Stream
from aion_actors.model import events
from aion_actors.model.errors import (
    NotRunning,
    PromiseClosed,
    TooManySignals,
    WorkflowFailed,
    WorkflowNotFound,
    WorkflowStalled,
)
from aion_actors.model.failures import describe_failure
from aion_actors.model.limits import Limits
from aion_actors.model.status import Status

RUN_TIMEOUT_PASSED = "its run_timeout passed"


def check_can_queue(stream: Stream, limits: Limits, on_their_way: int = 0) -> None:
    """Raise unless the run can take another signal or update."""
    if stream.status.ended:
        raise not_running(stream)
    if (pending := stream.pending_signals + on_their_way) >= limits.max_pending_signals:
        raise TooManySignals(
            f"workflow {stream.workflow_id!r} has {pending} signals that it has "
            "not received (max_pending_signals); send again when it has caught up"
        )


def check_can_hold(count: int, limits: Limits) -> None:
    """Raise unless one more signal can be kept, beside `count` others."""
    if count >= limits.max_pending_signals:
        raise TooManySignals(
            f"{count} signals are held for runs that have not begun (max_pending_signals); send "
            "again when some have been delivered or have expired"
        )


def check_current(stream: Stream, run_id: str | None) -> None:
    """Raise `NotRunning` if a caller has named a run, and another has followed it."""
    if run_id not in (None, stream.run_id):
        raise NotRunning(
            f"run {run_id!r} of workflow {stream.workflow_id!r} has ended, and another has "
            "followed it; get the workflow without a run id to reach that one"
        )


def not_found(workflow_id: str) -> WorkflowNotFound:
    return WorkflowNotFound(f"no workflow has the id {workflow_id!r}")


def promise_closed(stream: Stream) -> PromiseClosed:
    workflow_id = stream.workflow_id
    return PromiseClosed(f"the promise's workflow {workflow_id!r} has ended as {stream.status}")


def not_running(stream: Stream) -> NotRunning:
    return NotRunning(f"workflow {stream.workflow_id!r} has ended as {stream.status}")


def stalled_error(workflow_id: str, note: events.WorkflowStalled) -> WorkflowStalled:
    message = f"workflow {workflow_id!r} has stalled: {note.reason}\n{note.traceback}"
    return WorkflowStalled(message.rstrip(), note.reason, note.traceback)


def failure_of(workflow_id: str, ending: events.Event) -> WorkflowFailed:
    """Return the error for a run that has ended without a result."""
    status = STATUS_AFTER[type(ending)]
    if isinstance(ending, events.WorkflowFailed):
        message = f"workflow {workflow_id!r} failed: {describe_failure(ending.failure_data)}"
        error = WorkflowFailed(message, status, ending.failure)
        error.__cause__ = error.failure
        return error
    if status is Status.TIMED_OUT:
        why = getattr(ending, "reason", None) or RUN_TIMEOUT_PASSED
        return WorkflowFailed(f"workflow {workflow_id!r} timed out: {why}", status)
    reason = getattr(ending, "reason", None)
    return WorkflowFailed(
        f"workflow {workflow_id!r} was {status}{f': {reason}' if reason else ''}", status
    )


def update_cut_off(workflow_id: str) -> NotRunning:
    return NotRunning(f"the run of workflow {workflow_id!r} ended before the update was done")
