"""The verbs on a run, as blocking calls."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, Generic, Self, TypeVar, overload

from aion_actors.client.run import AsyncRun, Identified
from aion_actors.model.durations import Duration
from aion_actors.runtime.blocking import blocking, finish

R_co = TypeVar("R_co", covariant=True)
T = TypeVar("T")


class Run(Identified, Generic[R_co]):
    """A handle on a run, from `Engine.start`, `Engine.get` or `Engine.list`.

    Each call blocks until what it does is durable, and any thread may make it. A handle follows its
    workflow id to the current run, even to another workflow that takes the id after a `delete`.
    If the id has been deleted and no run has taken it, every method raises `WorkflowNotFound`.
    """

    __slots__ = ("_verbs",)

    def __init__(self, verbs: AsyncRun[R_co]) -> None:
        super().__init__(
            verbs._gateway, verbs._identity, pinned=verbs._pinned, started=verbs._started
        )
        self._verbs = verbs

    signal = blocking(AsyncRun.signal)
    status = blocking(AsyncRun.status)
    history = blocking(AsyncRun.history)
    describe = blocking(AsyncRun.describe)
    cancel = blocking(AsyncRun.cancel)
    terminate = blocking(AsyncRun.terminate)
    pause = blocking(AsyncRun.pause)
    resume = blocking(AsyncRun.resume)
    discard = blocking(AsyncRun.discard)
    delete = blocking(AsyncRun.delete)

    # `blocking` would lose the result's type in these.

    def retry(self, from_seq: int | None = None) -> Self:
        """Try a stalled or failed run again, without repeating its finished steps.

        A stalled run is replayed, and keeps its run id. A failed run is followed by a new run of
        the same workflow id, which goes back to the cause of the failure:

        * An activity starts its attempts over, as do the siblings that its failure cancelled.
        * A wait that timed out is taken up again, with its whole time.
        * A child is retried too, and the siblings that the parent's end stopped go on.
        * A `Context.supervise` starts its tree again, less the children that had completed.
        * After the workflow's own `Failure` or crash, the code since the last arrival runs again.

        The new run has the same random seed, idempotency keys, ``ctx.run_id`` and signals, and the
        same ``ctx.now()`` over the steps that it inherits. A call to an entity is sent again only
        if it failed. An update that had begun is finished, so a caller who got `NotRunning` can
        resend it with its ``key``. One that had not begun is dropped, and its key is free.

        Args:
            from_seq: Abandon the events of `history` from this number on, except signals. If it is
                a step, all that the code did for the same arrival goes with it. Abandoned signals
                and entity messages are sent again. Steps keep their old idempotency keys, so a
                service may ignore one whose effect was undone. A repeated spawn finds the same
                child, so retry a child that ended badly first.

        Returns:
            This handle, which now stands for the new run.

        Raises:
            RetryRefused: The run is running, paused or completed. Without ``from_seq``, also if it
                was cancelled, terminated or timed out; if its parent has taken the failure; if it
                began clean-up or another step after the failure; if a message would be sent again;
                or if a child that it needs cannot be retried.
        """
        self._identity = finish(self._verbs.retry(from_seq))._identity
        return self

    def fork(self, from_seq: int | None = None, id: str | None = None) -> Run[R_co]:
        """Start a new workflow id that inherits this run's steps, and return its handle.

        The fork takes the remaining steps with the routed version, if the arguments fit it, and
        with new idempotency keys. The original is untouched, and either can be deleted without the
        other. In inherited turns the code sees the original's ids, UUIDs and random numbers, and
        after them the fork's own. A fork goes back no further than the last continue-as-new or
        snapshot.

        * It gets all the signals and updates, even later ones, less the updates that an ended
          original never dealt with. Their callers hear only from the original. A later cancel is
          dropped.
        * It gets the search attributes as of the fork point, the queue with a new place in line,
          and the whole ``run_timeout``. It has no parent, schedule, delay or stream items.
        * An open activity starts over, and an open timer keeps its time.
        * An inherited child or message is not started again, and the fork gets its answer. The
          child stays the original's: the fork cannot cancel or retry it. Nor can it cancel the
          original, or that one's parent or siblings, and a signal to any of these raises
          `IdConflict`.
        * A saga that began in an inherited turn stalls the fork before it undoes anything, since
          the original may rely on those steps. `retry` then runs every undo, and `terminate` none.
        * A spawn with a fixed id finds the same child from both runs, and it belongs to the first
          to spawn it. Build such ids from ``ctx.workflow_id``.

        Args:
            from_seq: The first event of `history` that is not inherited, as in `retry`. By default
                a failed run is forked where a retry would begin, a cancelled one before the cancel,
                a completed one after its last arrival, and any other where it stands.
            id: The fork's workflow id. The same call with the same id returns the same fork.

        Raises:
            IdConflict: That id has another use.
            ForkRefused: A promise, a `Context.supervise` or an unanswered message would be open at
                the fork point, which also stops a retry of the fork from going back there. Or the
                run is an entity or a durable supervisor, or has over 100,000 events or 256 MiB of
                values, since other runs wait for the copy. Without ``from_seq``, also if clean-up
                has run, or a step or a stopped child would be given up. The message says which
                ``from_seq`` would do.
        """
        return Run(finish(self._verbs.fork(from_seq, id)))

    @overload
    def update(
        self,
        name: Callable[..., Awaitable[T]],
        *args: Any,
        key: str | None = None,
        timeout: Duration | None = None,
    ) -> T: ...
    @overload
    def update(
        self, name: str, *args: Any, key: str | None = None, timeout: Duration | None = None
    ) -> Any: ...
    def update(self, name: Any, *args: Any, **options: Any) -> Any:
        """Call a method marked with `aion_actors.update`, and return its value.

        Args:
            name: The method, or its name.
            *args: Its arguments.

        Keyword Args:
            key: A repeated key gets the first call's outcome.
            timeout: How long to wait. An update that times out is still handled.

        Raises:
            Failure: The method or its validator raised it.
            UnknownUpdate: The workflow has no such method.
            NotRunning: The run ended first.
            TooManySignals: The run has ``max_pending_signals`` that it has not taken.
            IdConflict: The key was used for another request.
            TimeoutError: There was no answer in time.
        """
        return finish(self._verbs.update(name, *args, **options))

    def result(self, timeout: Duration | None = None) -> R_co:
        """Wait for the run to end, through any continue-as-new, and return its result.

        A call that is already waiting gets the outcome even if the run is then deleted or retried,
        unless its process cannot write to the store or the store has format 1. Away from the engine
        that owns the run it polls, so among thousands of waits an old one can be seconds late.

        Raises:
            ~aion_actors.WorkflowFailed: The run ended in any way but ``completed``.
            ~aion_actors.WorkflowStalled: The run has stalled.
            TimeoutError: It did not end within ``timeout``. The run goes on.
        """
        return finish(self._verbs.result(timeout))

    @overload
    def query(
        self,
        name: Callable[..., T],
        *args: Any,
        timeout: Duration | None = 10,
        allow_ended: bool = False,
    ) -> T: ...
    @overload
    def query(
        self, name: str, *args: Any, timeout: Duration | None = 10, allow_ended: bool = False
    ) -> Any: ...
    def query(self, name: Any, *args: Any, **options: Any) -> Any:
        """Call a method marked with `aion_actors.query`, and return its value.

        Nothing is recorded. The answer reflects every signal that was acknowledged before.

        Args:
            name: The method, or its name.
            *args: Its arguments.

        Keyword Args:
            timeout: How long to wait. The default is 10 seconds.
            allow_ended: Whether to replay a run that has ended, so that it can answer.

        Raises:
            UnknownQuery: The workflow has no such method.
            QueryFailed: The method raised an exception.
            ~aion_actors.WorkflowStalled: The run has stalled.
            NotRunning: The run has ended, and ``allow_ended`` is false.
            TimeoutError: There was no answer in time.
        """
        return finish(self._verbs.query(name, *args, **options))
