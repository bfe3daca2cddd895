"""The awaitables that `Context` hands out: they turn NIF outcomes into values and exceptions."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Callable, Generator, Sequence
from typing import Any, Generic, Self, TypeVar

from aion_actors.history.run_history import seq_of
from aion_actors.model import events
from aion_actors.model.cancellation import Cancelled, outcome_of
from aion_actors.model.errors import (
    FAILURES,
    AionError,
    CannotRun,
    InvalidValue,
    NotRunning,
    QueryFailed,
    UndoFailed,
)
from aion_actors.model.failures import decode_failure
from aion_actors.model.tokens import Token
from aion_actors.nif import (
    activity,
    child,
    condition,
    custom,
    outcomes,
    promise,
    select,
    signal,
    task,
    timer,
    update,
    waiting,
)
from aion_actors.nif.context import Branch, RunContext, Source, Step
from aion_actors.nif.outcomes import SUSPENDED, Outcome
from aion_actors.runtime.coroutines import GIVE_WAY, PARK, Dropped

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


def exception_for(reason: object) -> BaseException:
    """What a NIF's error means to workflow code."""
    match reason:
        case outcomes.Interrupted(error=BaseException() as error):
            return error
        case outcomes.Interrupted(None):
            return Cancelled()
        case outcomes.Interrupted(why):
            return Cancelled(why)
        case outcomes.StepCancelled():
            return Cancelled("the step that was awaited had been cancelled")
        case outcomes.TimedOut():
            return TimeoutError("no signal came in time")
        case outcomes.ReadOnly(custom.IN_NIF):
            return InvalidValue("a NIF cannot use ctx; it has its own first argument for that")
        case outcomes.ReadOnly(what):
            return QueryFailed(f"{what} may only read: it cannot record, wait or draw a value")
        case outcomes.BadArgument(problem):
            return InvalidValue(problem)
        case outcomes.UnknownStep() | outcomes.OutsideTurn():
            return InvalidValue("a context and its handles work only in their own run's code")
        case outcomes.Gone():
            return Dropped()
        case _:
            return AionError(
                "an earlier wait of this branch was left unfinished. An async generator whose "
                "`finally` awaits does that when its loop is left early: use contextlib.aclosing"
            )


def started(ctx: RunContext, outcome: Outcome) -> Any:
    """What a NIF has started.

    A process that is being dropped gets a step that never settles. Raising instead would let a
    loop that catches everything spin without ever reaching an await.
    """
    if outcome[0] == "ok":
        return outcome[1]
    if type(outcome[1]) is outcomes.Gone:
        return Step(ctx, events.ChildWorkflowJoined(0, 0, "dropped"))
    raise exception_for(outcome[1])


class Awaited(Generic[T_co]):
    """Anything a workflow can await, or pass to the combinators of ``ctx`` and of asyncio.

    It has as much of a future's interface as `asyncio.wait` and its callers use.
    """

    __slots__ = ("_ctx", "_source")

    _nif: Callable[[RunContext, Any], Outcome]

    def __init__(self, ctx: RunContext, source: Source) -> None:
        self._ctx = ctx
        self._source = source

    def __await__(self) -> Generator[Any, None, T_co]:
        # This is `waiting.call`, less the frame that every wait would be resumed through.
        ctx, nif, source = self._ctx, self._nif, self._source
        ctx.budget -= 1
        if ctx.budget <= 0 and ctx.refusal() is None:
            yield GIVE_WAY
        while (outcome := nif(ctx, source)) is SUSPENDED or ctx.gone:
            yield PARK
        return self._unwrap(outcome)

    def __hash__(self) -> int:
        """The order of a set of handles must be the same on every replay."""
        return self._source.rank()

    def done(self) -> bool:
        """Return whether it has settled, so that awaiting it would not wait."""
        return self._source.tick is not None

    def result(self) -> T_co:
        """Return or raise what awaiting it would. Raises ``InvalidStateError`` until it is done."""
        if not self.done():
            raise asyncio.InvalidStateError("it is not done; await it")
        return self._unwrap(self._source.take(self._ctx))

    def exception(self) -> BaseException | None:
        """Return the failure that `result` raises, or None if that returns a value."""
        try:
            self.result()
        except FAILURES as failure:
            return failure
        return None

    def cancelled(self) -> bool:
        """Return whether it has ended by being cancelled."""
        try:
            if self.done():
                self.exception()
        except asyncio.CancelledError:
            return True
        return False

    def cancel(self) -> bool:
        """There is nothing to cancel: once nobody waits for it, it consumes nothing."""
        return False

    def add_done_callback(self, function: Callable[[Self], object], *, context: Any = None) -> None:
        """Have the run's event loop call ``function`` with this handle, in ``context``, once done.

        Raises:
            InvalidValue: The workflow does not use asyncio, and so has no loop.
        """
        if self._ctx.offered_loop is None:
            raise InvalidValue("a handle takes callbacks only in code that uses asyncio")
        self._ctx.offered_loop.check_in_turn()
        context = contextvars.copy_context() if context is None else context
        watcher = _DoneCallback(self, function, context)
        self._source.watch(self._ctx, watcher)
        watcher.notify(self._ctx, first=False)

    def remove_done_callback(self, function: Callable[[Self], object]) -> int:
        """Remove the callback ``function``, and return how many times it had been added."""
        watchers = self._source.watchers
        found = [each for each in watchers if getattr(each, "function", None) == function]
        for watcher in found:
            self._source.unwatch(self._ctx, watcher)
        return len(found)

    def _unwrap(self, outcome: Outcome) -> T_co:
        if outcome[0] == "error":
            raise exception_for(outcome[1])
        value: T_co = self._value(outcome[1])
        return value

    def _value(self, resolved: Any) -> Any:
        return resolved


class _DoneCallback:
    """Waits for a handle on a callback's behalf, as a branch would."""

    def __init__(
        self, handle: Awaited[Any], function: Callable[[Any], object], context: Any
    ) -> None:
        self._handle, self.function, self._context = handle, function, context

    def notify(self, ctx: RunContext, *, first: bool) -> None:
        ctx.loop.schedule(self._call_if_settled, self._context)

    def _call_if_settled(self) -> None:
        ctx, source = self._handle._ctx, self._handle._source
        if self in source.watchers and (tick := source.poll(ctx)) is not None:
            source.take(ctx)
            source.tick = source.tick or tick
            source.unwatch(ctx, self)
            self.function(self._handle)


class Receipt(Awaited[T_co]):
    __slots__ = ()
    _nif = staticmethod(signal.receive)

    def _unwrap(self, outcome: Outcome) -> T_co:
        if type(outcome[1]) is outcomes.TimedOut:
            raise blamed(self._ctx, exception_for(outcome[1]), seq_of(self._source.tick or 0))
        return super()._unwrap(outcome)


class Until(Awaited[None]):
    __slots__ = ()
    _nif = staticmethod(condition.wait_until)


class Delivery(Awaited[None]):
    __slots__ = ()
    _nif = staticmethod(signal.await_delivery)

    def _value(self, resolved: events.Answer) -> None:
        if isinstance(resolved, events.SignalRefused):
            failure = decode_failure(resolved.failure_data, strict=False)
            raise blamed(self._ctx, failure, resolved.seq)


class Handle(Awaited[T_co]):
    """An activity, timer or task that has been started. It can be awaited more than once.

    When a run ends, its open activities and timers are cancelled and its tasks are dropped, so
    await whatever must finish.
    """

    __slots__ = ()

    def cancel(self) -> bool:
        """Cancel it, and return whether it was still open. Awaiting it then raises `Cancelled`."""
        return started(self._ctx, task.cancel(self._ctx, self._source)) is True


class TimerHandle(Handle[None]):
    __slots__ = ()
    _nif = staticmethod(timer.await_fired)

    def _value(self, resolved: events.TimerFired) -> None:
        return None


class ActivityHandle(Handle[T_co]):
    __slots__ = ("_read",)
    _nif = staticmethod(activity.await_result)

    def __init__(self, ctx: RunContext, source: Source, read: Callable[[bytes], Any]) -> None:
        self._ctx = ctx
        self._source = source
        self._read = read

    def _unwrap(self, outcome: Outcome) -> Any:
        if outcome[0] == "error":
            raise exception_for(outcome[1])
        return _result(self._ctx, outcome[1], self._read)


class TaskHandle(Handle[T_co]):
    __slots__ = ()
    _nif = staticmethod(task.await_end)

    def __await__(self) -> Generator[Any, None, T_co]:
        outcome = yield from waiting.call(self._ctx, task.await_end, self._branch)
        if type(outcome[1]) is outcomes.Interrupted:
            # The task has been cancelled in turn, and gets to clean up before we unwind.
            _, after = yield from waiting.call(self._ctx, task.await_end, self._branch)
            if isinstance(not_undone := outcome_of(self._branch.error), UndoFailed):
                raise not_undone
            if type(after) is outcomes.Interrupted and after.reason is not None:
                outcome = ("error", after)
        return self._unwrap(outcome)

    @property
    def _branch(self) -> Branch:
        return self._source  # type: ignore[return-value]

    def _value(self, resolved: Branch) -> Any:
        if resolved.error is not None:
            raise resolved.error
        return resolved.value


class ChildHandle(Awaited[T_co]):
    """Another run, as `Context.spawn` and `Context.join` return it. Await it for the result.

    If the run ends with a `Failure`, that is raised as the same class. Any other bad end raises
    `ChildFailed`. A wait that times out leaves the run going, and it can be awaited again.

    Attributes:
        id: The run's workflow id.
    """

    __slots__ = ("_read", "_signal", "id")
    _nif = staticmethod(child.await_child)

    def __init__(
        self,
        ctx: RunContext,
        step: child.ChildStep,
        read: Callable[[bytes], Any],
        send: Callable[[str, str, object], Awaited[None]],
    ) -> None:
        super().__init__(ctx, step)
        self.id = step.command.child_id
        self._read = read
        self._signal = send

    def cancel(self) -> bool:
        """Cancel the run, and return whether it was still open.

        Awaiting this handle then raises `Cancelled` at once. To wait for the run's clean-up, await
        ``ctx.join(handle.id)``, which raises `ChildFailed` if the run ends as cancelled.
        """
        return started(self._ctx, child.cancel(self._ctx, self._source)) is True

    def signal(self, name: str, payload: object = None) -> Awaited[None]:
        """Send it the signal ``name``, with its ``payload``, as `Context.signal` does."""
        return self._signal(self.id, name, payload)

    def _value(self, resolved: events.Answer) -> Any:
        return _result(self._ctx, resolved, self._read)


class Promise(Awaited[T_co]):
    """A value that a run awaits, and that whoever holds the token can give, once.

    `Context.promise` creates one, and `Engine.resolve` or `Engine.reject` settles it. The sender
    gets `InvalidValue` for a value that does not fit the promise's type, and the promise stays
    open. A wait that times out also leaves it open.

    An answer is queued like a signal, and its value is checked later, if no engine is up, the run
    has stalled, or the run is paused with an update still to be validated. The sender can still get
    `PromiseNotFound`, `PromiseClosed` or `TooManySignals`. The first queued answer that fits
    settles the promise, and beats a deadline that it was sent before. The others are logged as
    refused.

    Attributes:
        token: The secret that settles the promise. It cannot be guessed, but it shows the workflow
            id. Whoever can read the store or an export of the run can work it out, which takes the
            key if those are encrypted.
    """

    __slots__ = ("_read", "token")
    _nif = staticmethod(promise.await_settled)

    def __init__(self, ctx: RunContext, step: Step, read: Callable[[bytes], Any]) -> None:
        super().__init__(ctx, step)
        retry_seq = getattr(step.command, "retry_seq", 0)  # A dropped run has only a stand-in.
        self.token = str(Token.of(ctx.workflow_id, ctx.seed, step.command.ordinal, retry_seq))
        self._read = read

    def cancel(self) -> bool:
        """Have its token refused from now on, and return whether it was still open."""
        return started(self._ctx, promise.cancel(self._ctx, self._source)) is True

    def _value(self, resolved: events.Answer) -> Any:
        return _result(self._ctx, resolved, self._read)


class EntityAnswer(Awaited[T_co]):
    __slots__ = ("_read",)
    _nif = staticmethod(update.await_answer)

    def __init__(self, ctx: RunContext, source: Source, read: Callable[[bytes], Any]) -> None:
        super().__init__(ctx, source)
        self._read = read

    def _value(self, resolved: Any) -> Any:
        if isinstance(resolved, events.EntityAnswered | events.EntityFailed):
            return _result(self._ctx, resolved, self._read)
        error = NotRunning(f"entity {resolved.child_id!r} ended before it answered")
        raise blamed(self._ctx, error, resolved.seq)


async def earliest_of(ctx: RunContext, sources: Sequence[Source]) -> Source:
    """Wait until one of them can be taken, and return the one that could be first."""
    tag, found = await waiting.call(ctx, select.earliest, select.AnyOf(ctx, sources))
    if tag == "error":
        raise exception_for(found)
    source: Source = found
    return source


def cannot_rebuild(what: str, error: InvalidValue) -> CannotRun:
    return CannotRun(
        f"{what} cannot be rebuilt: {error}. Nothing is lost: make the code fit what is stored "
        "and restart the engine, or terminate the run"
    )


def _result(ctx: RunContext, answer: Any, read: Callable[[bytes], Any]) -> Any:
    try:
        if hasattr(answer, "result_data"):
            return read(answer.result_data)
        failure = decode_failure(answer.failure_data, strict=True)
    except InvalidValue as error:
        # Were the code to catch this, its path would depend on which classes are loaded.
        ctx.halt(cannot_rebuild(f"the outcome of step {answer.ordinal}", error))
        raise Dropped from None
    raise blamed(ctx, failure, answer.seq)


def blamed(ctx: RunContext, error: BaseException, arrival_seq: int) -> BaseException:
    """`error`, with a note of the arrival that it was made of."""
    ctx.origin_of(error).cause_seq = arrival_seq
    return error
