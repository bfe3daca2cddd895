"""Every exception the package raises, grouped by who has to act on it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from datetime import timedelta

from aion_actors.model.status import Status
from aion_actors.model.text import printable


class AionError(Exception):
    """Base of every error but `Cancelled` and the built-in ``TimeoutError``."""


# Authors see these inside a workflow.


class Failure(AionError):
    """Base for business errors, such as a declined card. Subclass it for your own.

    An activity that raises one is not retried, and a workflow that lets one out ends as ``failed``.

    It is stored with its message, arguments and attributes. It comes back as the same class with
    the same ``str()``, though its constructor is not called. Attributes are rebuilt by the
    annotations of the class or its ``__init__``. One that cannot be stored becomes its ``repr``,
    cut to 200 characters. The class is found by name among the subclasses that are loaded. If it is
    not, a client gets a plain `Failure`, and a workflow stalls until the class is imported. (An
    unknown subclass of ``TimeoutError`` comes back as a ``TimeoutError``.)

    The traceback and causes are stored as text, of up to 20,000 characters or a quarter of
    ``max_value_bytes``. That text is the ``__cause__`` wherever the failure is raised again.
    """


class ActivityFailed(Failure):
    """An activity's last attempt timed out or raised something that is not a `Failure`.

    Attributes:
        activity: The activity's name.
        type: The name of the exception's class.
        message: The exception's text.
        traceback: Its traceback, as text.
    """

    activity: str
    type: str
    message: str
    traceback: str

    def __init__(self, activity: str, type: str, message: str, traceback: str = "") -> None:
        super().__init__(f"activity {activity!r} failed: {type}: {message}")
        self.activity = activity
        self.type = type
        self.message = message
        self.traceback = traceback


class ChildFailed(Failure):
    """A child or joined run ended badly, and not with a `Failure` of its own.

    Attributes:
        workflow_id: The id of that run.
        status: How it ended.
        message: Why it did.
    """

    workflow_id: str
    status: Status
    message: str

    def __init__(self, workflow_id: str, status: Status, message: str) -> None:
        super().__init__(f"workflow {workflow_id!r} ended as {status}: {message}")
        self.workflow_id = workflow_id
        self.status = status
        self.message = message


class WorkflowCrashed(Failure):
    """An update's handler crashed, or a run did whose restart policy says to fail it.

    Attributes:
        type: The name of the exception's class.
        message: The exception's text.
        traceback: Its traceback, as text.
    """

    type: str
    message: str
    traceback: str

    def __init__(self, type: str, message: str, traceback: str = "") -> None:
        super().__init__(f"{type}: {message}")
        self.type = type
        self.message = message
        self.traceback = traceback


class UndoFailed(Failure):
    """A saga has run its undo steps, and some of them failed.

    Attributes:
        cause: The exception that left the saga's block.
        errors: The failures of the undo steps.
    """

    def __init__(self, cause: BaseException, errors: list[BaseException]) -> None:
        super().__init__(f"{len(errors)} undo step(s) failed after {cause!r}; first: {errors[0]}")
        self.cause = cause
        self.errors = errors


class SupervisorGaveUp(Failure):
    """`Context.supervise` has run out of restarts, as its ``message`` explains.

    Attributes:
        child_id: The child that was the last to end.
        reason: Why it ended.
    """

    child_id: str

    def __init__(self, message: str, child_id: str = "", reason: object = None) -> None:
        super().__init__(message)
        self.child_id = child_id
        self.reason = reason


class NifError(Failure):
    """A function given to `Context.nif` returned ``("error", reason)``. It has that ``reason``."""

    def __init__(self, reason: object) -> None:
        super().__init__(reason)
        self.reason = reason


class RetryAfter(AionError):
    """Raise it in an activity to set the delay before the next attempt, if the policy has one left.

    Args:
        delay: A duration of up to a year. The policy's ``max_delay`` does not apply.
    """

    def __init__(self, delay: float | timedelta | str) -> None:
        super().__init__(f"asked to be retried after {delay!r}")
        self.delay = delay

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.delay,)


class StoredTraceback(Exception):
    """The `__cause__` of a failure that was read back: its first traceback and causes, as text."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.text = text

    def __str__(self) -> str:
        return "".join(f"\n{printable(line)}" for line in self.text.rstrip().split("\n"))


# Callers see these as refusals.


class InvalidValue(AionError, ValueError):
    """An argument or value was refused. Nothing was recorded."""


class WorkflowNotFound(AionError):
    """No run has that id."""


class NotRunning(AionError):
    """The run has ended."""


class IdConflict(AionError):
    """The id belongs to a run of another type or input, or the key to another kind of request."""


class EarlierRunOpen(IdConflict):
    """A supervised child cannot start, as its parent's id has left another run of it open."""


class TooManySignals(AionError):
    """The run already holds ``max_pending_signals`` signals and updates that it has not taken."""


class UnknownQuery(AionError):
    """The run has no query handler of that name."""


class UnknownUpdate(UnknownQuery):
    """The run has no update handler of that name."""


class StillRunning(AionError):
    """The run, or a run of that version, has not ended."""


class RetryRefused(AionError):
    """The run cannot be retried as asked. The message says why."""


class ForkRefused(AionError):
    """The run cannot be forked as asked. The message says why."""


class PromiseNotFound(AionError):
    """No promise has that token, or its run has continued as new or been deleted."""


class PromiseClosed(AionError):
    """The promise has been settled or cancelled, its run has ended, or a retry has undone it."""


class ScheduleNotFound(AionError):
    """No schedule has that name."""


class QueryFailed(AionError):
    """The query handler raised, or did more than read. The run is unharmed."""


class WorkflowFailed(AionError):
    """The run ended without a result, as the ``message`` explains.

    Attributes:
        status: How it ended.
        failure: The exception that ended it, or None if none did.
    """

    def __init__(
        self, message: str, status: Status = Status.FAILED, failure: BaseException | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.failure = failure


class NoEngine(AionError):
    """The request needs a running engine, and the store has none."""


class Closed(AionError):
    """The engine or runtime has been closed."""


# Operators see these as stalls and store trouble.


class WorkflowStalled(AionError):
    """The run cannot go on until what the ``message`` names is put right. It has lost nothing.

    Attributes:
        reason: Why it stalled.
        traceback: The traceback of the crash, as text, if there was one.
    """

    def __init__(self, message: str, reason: str = "", traceback: str = "") -> None:
        super().__init__(message)
        self.reason = reason
        self.traceback = traceback


class NonDeterminism(AionError):
    """The code does not take the steps that the run's history recorded.

    Attributes:
        problem: What differs.
        location: The place in the code, if it is known.
        step: The number of the step that differs, if one does.
        expected: What history has there.
        actual: What the code did instead.
    """

    turn: int | None = None
    """The number of the arrival that the code was handling."""

    def __init__(
        self,
        problem: str = "",
        *,
        location: str | None = None,
        step: int | None = None,
        expected: str | None = None,
        actual: str | None = None,
    ) -> None:
        super().__init__(f"{problem} ({location})" if location else problem)
        self.problem = problem
        self.location = location
        self.step = step
        self.expected = expected
        self.actual = actual


class CannotRun(AionError):
    """A run is to stall, whatever its restart policy: it lacks something that can be supplied."""


def history_full(max_events: int) -> CannotRun:
    return CannotRun(
        f"its history has reached {max_events} events. Restart the engine with a higher "
        "max_events, or terminate the run; use continue_as_new"
    )


class ConfigError(AionError):
    """The config file cannot be used. Nothing has been started."""


class ForeignAwait(AionError):
    """A workflow or process awaited something that only asyncio can wait for."""


class StoreError(AionError):
    """The store could not be opened, read or written."""


class StoreDamaged(StoreError):
    """What the store holds cannot be read back."""


class EncryptionKeyError(StoreError):
    """This process lacks a key that the store or the export needs. Nothing was changed."""


class StoreConflict(StoreError):
    """A commit expected another state than the store holds, and wrote nothing."""


class ShardLost(StoreConflict):
    """Another owner has taken a shard that the commit was to write."""


class CommitInDoubt(StoreError):
    """The store failed at such a moment that the call may be recorded, in whole or in part."""


def is_outage(error: BaseException) -> bool:
    """Whether it is a store's error that may pass, as damage does not."""
    return isinstance(error, StoreError) and not isinstance(error, StoreDamaged)


_NOTHING_RECORDED = "nothing was recorded"


def failed_commit(kind: type[StoreError], cause: Exception) -> StoreError:
    """What a commit's error means for one who had a share in it."""
    if isinstance(cause, CommitInDoubt):
        error = kind(f"this may or may not have been recorded, because the store failed: {cause}")
    else:
        kind = EncryptionKeyError if isinstance(cause, EncryptionKeyError) else kind
        error = kind(f"{_NOTHING_RECORDED}, because the store failed: {cause}")
    error.__cause__ = cause
    return error


@contextlib.contextmanager
def several_commits(so_far: str) -> Iterator[None]:
    """For a call that an earlier commit may have recorded a part of, as `so_far` says.

    The error of a failed commit speaks only of that commit, and so is put right.
    """
    try:
        yield
    except StoreError as error:
        if not str(error).startswith(_NOTHING_RECORDED):
            raise
        kind = StoreDamaged if isinstance(error, StoreDamaged) else CommitInDoubt
        raise kind(so_far + str(error).removeprefix(_NOTHING_RECORDED)) from error.__cause__


class IdTaken(StoreConflict):
    """Another process took an id first. Nothing is wrong, and the work is simply done again."""


# Processes.


class Exit(AionError):
    """Raise it in a process to end that process with ``reason``."""

    def __init__(self, reason: object = "normal") -> None:
        super().__init__(reason)
        self.reason = reason


class ProcessExited(AionError):
    """The process that was called, joined or linked to has ended, as the ``message`` explains.

    Attributes:
        reason: The process's exit reason.
    """

    def __init__(self, message: str, reason: object = None) -> None:
        super().__init__(message)
        self.reason = reason


class UnknownName(ProcessExited):
    """No process is registered under that name. Its reason is ``"noproc"``."""


class NameTaken(AionError):
    """A live process is already registered under that name."""


class MailboxFull(AionError):
    """The receiver's mailbox is at its capacity."""


class Deadlock(AionError):
    """The wait could never end: a cycle of calls, or a blocking call on the scheduler's thread."""


class ChildStartError(AionError):
    """A supervisor's child ended before it had started, as the ``message`` explains.

    Attributes:
        child_id: The child's id.
        reason: Why it ended.
    """

    def __init__(self, message: str, child_id: str = "", reason: object = None) -> None:
        super().__init__(message)
        self.child_id = child_id
        self.reason = reason


class BusError(AionError):
    """The event was not handled: it has no handler, the handler raised, or the bus stopped."""


class BusFull(BusError):
    """The bus is at its capacity, and the event was not taken."""


FAILURES = (
    Failure,
    TimeoutError,
    NotRunning,
    WorkflowNotFound,
    IdConflict,
    TooManySignals,
)
"""The exceptions that fail a run when they leave its code."""


def members_of(error: BaseException) -> list[BaseException]:
    """The exceptions in a group and in the groups within it, in order; or else `error` itself."""
    members, pending = [], [error]
    while pending:
        if isinstance(each := pending.pop(), BaseExceptionGroup):
            pending.extend(reversed(each.exceptions))
        else:
            members.append(each)
    return members


def failure_in(error: BaseException) -> Failure | None:
    """`error` if it is a `Failure`, or else the first one in its group, whatever is beside it."""
    if isinstance(error, Failure):
        return error
    return next((each for each in members_of(error) if isinstance(each, Failure)), None)
