"""A run's own asyncio loop.

It never runs by itself. Its ready queue is the run's mailbox, its timers are durable timers, and
its clock is the run's. So all that asyncio builds on those is the same on every replay.

Most runs that are offered a loop never use it, so their branches get tasks only at its first use.
"""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import sys
import weakref
from collections.abc import AsyncGenerator, Callable, Iterator, Reversible
from threading import get_ident
from types import CoroutineType, FrameType
from typing import Any, NoReturn, TypeVar

from aion_actors.model.cancellation import Cancelled
from aion_actors.model.durations import MAX_SECONDS
from aion_actors.model.errors import CannotRun, InvalidValue
from aion_actors.nif import task as tasks, timer
from aion_actors.nif.activity import ActivityStep
from aion_actors.nif.asyncio_tasks import RunTask, TaskCancel, cancellation_for, drop
from aion_actors.nif.context import Branch, RunContext, Source
from aion_actors.runtime.coroutines import (
    PARK,
    Dropped,
    awaited,
    discard,
    is_asyncios,
    running_frames,
    user_line,
)
from aion_actors.runtime.exits import brief

T = TypeVar("T")
F = TypeVar("F", bound="RunFuture")

# A turn reveals one arrival, so code that only yields can wait for nothing but its own tasks.
_MAX_IDLE_YIELDS = 250_000
# anyio cancels a task over and over until it ends, which may take an arrival.
_MAX_IDLE_CANCELS = 10

# From Python 3.14 the thread knows its task, and `current_task` would answer None unnoticed.
_BEGINS_AT_ONCE = sys.version_info >= (3, 14)

_IN_A_STEP = "`await ctx.run(activity, ...)` or `await ctx.step(name, function)`"
_REFUSED = {
    "starts a thread": "run_in_executor set_default_executor",
    "starts a process": "subprocess_exec subprocess_shell",
    "handles a signal of the operating system": "add_signal_handler",
    "does I/O": (
        "getaddrinfo getnameinfo create_connection create_server create_unix_connection "
        "create_unix_server create_datagram_endpoint connect_accepted_socket connect_read_pipe "
        "connect_write_pipe start_tls sendfile add_reader add_writer sock_accept sock_connect "
        "sock_recv sock_recv_into sock_recvfrom sock_recvfrom_into sock_sendall sock_sendto "
        "sock_sendfile"
    ),
}


class RunFuture(asyncio.Future[Any]):
    """Like a task, it hashes by its number within the run."""

    __slots__ = ("number",)

    number: int

    def __hash__(self) -> int:
        return self.number


class StepFuture(RunFuture):
    """What `ensure_future` makes of an activity's handle. It is far cheaper than a task."""

    __slots__ = ("_context", "_handle", "_run_loop")

    def follow(self, loop: RunLoop, handle: Any) -> None:
        self._run_loop, self._handle, self._context = loop, handle, contextvars.copy_context()
        if handle._source.tick is None:
            handle._source.watch(loop.ctx, self)
        else:
            self.notify(loop.ctx, first=False)

    def notify(self, ctx: RunContext, *, first: bool) -> None:
        ctx.wake(Callback(ctx, self._settle, (), self._context))

    def cancel(self, msg: Any = None) -> bool:
        """The step is cancelled by a wake, which `hold_wakes` can put in order."""
        loop = self._run_loop
        if loop.ctx.gone or self.done():
            return False
        loop.check_in_turn()
        loop.ctx.shields += 1
        loop.schedule(self._abandon, self._context)
        return super().cancel(msg)

    def get_name(self) -> str:
        return str(self._handle._source.command.name)

    def _settle(self) -> None:
        self._handle._source.watchers.pop(self, None)
        try:
            if not self.done():
                self.set_result(self._handle.result())
        except Cancelled as cancel:
            super().cancel(*cancel.args)
        except Exception as failure:
            self.set_exception(failure)
            self._run_loop.note_failed(self)

    def _abandon(self) -> None:
        ctx, step = self._run_loop.ctx, self._handle._source
        ctx.shields -= 1
        step.abandon(ctx)
        ctx.unheeded.pop(step, None)


class _GroupErrors(list[BaseException]):
    """Before Python 3.13, a `TaskGroup` would take `Cancelled` in its body for an error."""

    def append(self, error: BaseException) -> None:
        if not isinstance(error, Cancelled):
            super().append(error)


_OLD_GROUP_CODE = asyncio.TaskGroup.create_task.__code__ if sys.version_info < (3, 13) else None


class Callback(Branch):
    """What `call_soon` and `call_later` return: a branch that makes one call, and never waits."""

    __slots__ = ("args", "deadline", "due", "function", "repeats")

    interrupts = ()  # type: ignore[assignment]

    def __init__(
        self, ctx: RunContext, function: Callable[..., object], args: Any, context: Any
    ) -> None:
        self.owner, self.task, self.tick, self.pin, self.woken = ctx, self, None, None, False
        self.context = contextvars.copy_context() if context is None else context
        self.parent = None
        self.handling = None if ctx.branch is None else ctx.branch.handling
        self.function, self.args, self.repeats = function, args, 0
        self.deadline: timer.TimerStep | None = None
        self.due = 0.0

    def cancel(self) -> None:
        self.tick = -1
        if self.deadline is not None:
            tasks.cancel(self.owner, self.deadline)

    def cancelled(self) -> bool:
        return self.tick == -1

    def when(self) -> float:
        return self.due

    def advance(self) -> object:
        ctx, self.tick = self.owner, 0
        ctx.loop.callbacks_run += 1
        if self.deadline is not None:
            ctx.loop.timer_fired(self.due, self.deadline)
        try:
            self.function(*self.args)
        except BaseException as error:
            ctx.halt(error, self.handling)
        ctx.loop.release_wakes()
        return PARK


class RunLoop(asyncio.AbstractEventLoop):
    def __init__(self, ctx: RunContext) -> None:
        self.ctx = ctx
        self._futures, self._time = 0, 0.0
        # The thread whose running loop it is, if any. To ask asyncio takes a system call.
        self._thread: int | None = None

    def __hash__(self) -> int:
        """Hashing the loop is all that `asyncio.current_task` does to it before it answers."""
        if self.ctx.loop is None and self._thread == get_ident():
            self._begin()
        return id(self)

    def _begin(self) -> None:
        """The code has come to use asyncio, perhaps in the middle of a branch."""
        ctx = self.ctx
        ctx.loop = self
        # asyncio keeps the tasks of all loops in one set, where equal hashes would be slow.
        self.hash_base = int.from_bytes(ctx.seed[:3], "big") << 32
        self.in_asyncio = Source(ctx)
        """What a branch is pinned to while it is asyncio that will wake it."""
        self.callbacks_run = self._idle_yields = self._timeout_turn = 0
        self._turn, self._progress = ctx.turn, (0, 0)
        self._held: list[tuple[int, list[Branch]]] = []
        self._deferred: list[Callback] = []
        self._ordered: dict[int, RunTask | StepFuture] = {}
        self._winding_up: set[RunTask] = set()
        self._cut_off: list[str] = []
        self._failed: list[RunTask | StepFuture] = []
        self._eager: dict[Any, None] = {}
        self._generators: weakref.WeakKeyDictionary[AsyncGenerator[Any, Any], None] | None = None
        for branch in ctx.branches:
            was_woken, branch.woken = branch.woken, True  # So that its new task does not wake it.
            self.adopt(branch)
            branch.woken = was_woken
            if branch.pin is not None and branch is not ctx.branch:
                branch.task.catch_up(PARK, None)
        if ctx.branch in ctx.branches:
            asyncio._enter_task(self, ctx.branch.task)

    # What the run calls.

    def run(self, guard: Callable[..., T], function: Callable[..., T], args: Any) -> T:
        """Call `function` with this as the running loop. A replay may be inside another's task."""
        ctx, outer, hooks = self.ctx, asyncio._get_running_loop(), sys.get_asyncgen_hooks()
        outer_task = None if outer is None else asyncio.current_task(outer)
        if outer is not None and outer_task is not None:
            asyncio._leave_task(outer, outer_task)
        if ctx.loop is None:
            if _BEGINS_AT_ONCE:
                self._begin()
        elif self._turn != ctx.turn:
            self._turn, self._idle_yields = ctx.turn, 0
            while self._deferred:
                ctx.wake(self._deferred.pop(0))
        try:
            self._thread = get_ident()
            asyncio._set_running_loop(self)
            sys.set_asyncgen_hooks(self._keep_generator, None)
            return guard(ctx, function, *args)
        finally:
            self._thread = None
            sys.set_asyncgen_hooks(*hooks)
            asyncio._set_running_loop(outer)
            if outer is not None and outer_task is not None:
                asyncio._enter_task(outer, outer_task)

    def take_over(self, branch: Branch, yielded: object, ending: BaseException | None) -> object:
        """The branch that has first used asyncio has yielded or ended. Have its task go on so."""
        if self.ctx.loop is None:
            self._begin()
        asyncio._leave_task(self, branch.task)
        return branch.context.run(branch.task.catch_up, yielded, ending)

    def adopt(self, branch: Branch) -> None:
        RunTask(self, branch, None, is_asyncios=False)

    def schedule(self, function: Callable[[], object], context: contextvars.Context) -> None:
        """`call_soon`, for the run itself, which need not be in a turn's code."""
        self.ctx.wake(Callback(self.ctx, function, (), context))

    def cancellation(self, branch: Branch, cause: object) -> BaseException:
        """Return what a NIF is to raise for an interrupt."""
        if type(cause) is TaskCancel:
            branch.cancels -= 1  # The task counts its own.
        return self.note_cause(cancellation_for(cause))

    def unhandled(self) -> Iterator[tuple[str, str, str]]:
        for name in self._cut_off:
            yield "task", name, "it was cancelled, as the run did not wait for it"
        for task in [each for each in self._failed if each._log_traceback]:
            yield (
                "task",
                _name_of(task),
                f"it was never awaited, and failed: {brief(task._exception)}",
            )

    def unwind(self) -> None:
        """Left to the collector, the clean-up of these could run in the turn of another run."""
        for task in [each for each in self._eager if not each.done()]:
            task.get_context().run(drop, task)
        for generator in list(self._generators or ()):
            if generator.ag_frame is not None and not generator.ag_running:  # type: ignore[attr-defined]
                discard(generator.athrow(Dropped()))

    # What its tasks and callbacks call.

    def check_in_turn(self) -> None:
        if self._thread != get_ident() or self.ctx.read_only is not None:
            raise InvalidValue(
                f"the tasks, futures, locks and queues of workflow {self.ctx.workflow_id!r} work "
                "only in that run's own code: not in a query, a step, a thread or another run"
            )
        if self.ctx.loop is None:
            self._begin()

    def hold_wakes(self, task: RunTask, count: int) -> None:
        """Take back the latest wakes, which come of cancelling `task`.

        Libraries cancel tasks in the order of sets that hash by address. So cancelled tasks are
        woken in the order of their creation, once the code that cancels them has come to a wait.
        """
        self._held.append((task.branch.number, [self.ctx.mailbox.pop() for _ in range(count)]))

    def release_wakes(self) -> None:
        if self._held:
            for _, wakes in sorted(self._held, key=lambda each: each[0]):
                self.ctx.mailbox.extend(reversed(wakes))
            self._held.clear()

    def note_cause(self, cancel: BaseException) -> BaseException:
        """If a timeout has caused this, a retry of the run is to go back to before that."""
        if self._timeout_turn == self.ctx.turn and isinstance(cancel, asyncio.CancelledError):
            self.ctx.origin_of(cancel).cause_seq = self.ctx.turn
        return cancel

    def timer_fired(self, due: float, deadline: timer.TimerStep) -> None:
        self._time = max(self._time, due)
        if deadline.command.is_timeout:
            self._timeout_turn = self.ctx.turn

    def task_ended(self, task: RunTask) -> None:
        if task.branch is self.ctx.main:
            self._wind_up()
        elif task in self._winding_up:
            self.ctx.shields -= 1
        if task.is_asyncios and task._log_traceback:
            self.note_failed(task)

    def note_failed(self, task: RunTask | StepFuture) -> None:
        if len(self._failed).bit_count() == 1:
            self._failed = [each for each in self._failed if each._log_traceback]
        self._failed.append(task)

    # What asyncio calls.

    def create_future(self) -> RunFuture:
        self._keep_eager_task()
        return self._new_future(RunFuture)

    def create_task(
        self, coro: Any, *, name: str | None = None, context: Any = None, **options: Any
    ) -> Any:
        """It takes a handle too. No task starts eagerly."""
        self.check_in_turn()
        self._keep_eager_task()
        if (frame := sys._getframe(1)).f_code is _OLD_GROUP_CODE:
            group = frame.f_locals["self"]
            group._errors = _GroupErrors(group._errors)
        caller = _as_completed_frame(frame)
        awaitable = _unwrapped(coro)
        if caller is not None and not self._ordered:
            self._start_in_order(caller.f_locals["fs"], awaitable)
        if self._ordered and id(awaitable) in self._ordered:
            return self._ordered.pop(id(awaitable))
        return self._new_task(coro, name, context) if awaitable is coro else self._follow(awaitable)

    def call_soon(self, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        ctx, task = self.ctx, getattr(callback, "__self__", None)
        if isinstance(task, asyncio.Task) and getattr(callback, "__name__", None) in (
            _TASK_STEPS if type(task) is RunTask else _TASK_STEPS[:1]
        ):
            self._resume(task, callback, args)
            return None
        handle, current = Callback(ctx, callback, args, context), ctx.branch
        if ctx.gone:
            return handle
        self.check_in_turn()
        if type(current) is Callback and current.function == callback and self._is_idle():
            handle.repeats = current.repeats + 1
        if handle.repeats > _MAX_IDLE_CANCELS and self._held:
            self._deferred.append(handle)
        else:
            ctx.wake(handle)
        return handle

    call_soon_threadsafe = call_soon  # type: ignore[assignment]

    def call_later(self, delay: float, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        ctx = self.ctx
        if delay <= 0 or ctx.gone:
            return self.call_soon(callback, *args, context=context)
        self.check_in_turn()
        if ctx.branch is None:
            raise InvalidValue("a timer cannot be started before the workflow's run method has")
        handle = Callback(ctx, callback, args, context)
        handle.due = self.time() + delay
        if delay <= MAX_SECONDS:
            is_sleep = callback is asyncio.futures._set_result_unless_cancelled  # type: ignore[attr-defined]
            due = timer.due_after(ctx, delay)
            handle.deadline = timer.begin(ctx, due, None, is_timeout=not is_sleep)
            handle.deadline.watch(ctx, handle)
        return handle

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        handle = self.call_later(when - self.time(), callback, *args, context=context)
        handle.due = when
        return handle

    def time(self) -> float:
        # Rounding must not leave it short of a deadline that has fired.
        return max(self.ctx.now_microseconds / 1e6, self._time)

    def is_running(self) -> bool:
        return True

    def is_closed(self) -> bool:
        return False

    def get_debug(self) -> bool:
        return False

    def get_task_factory(self) -> None:
        return None

    def get_exception_handler(self) -> None:
        return None

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        """asyncio calls this as objects are collected. `unhandled` reports the same in time."""

    def _new_future(self, kind: type[F]) -> F:
        future = kind(loop=self)
        future.number = self._futures = self._futures + 1
        return future

    def _follow(self, awaitable: Any) -> RunTask | StepFuture:
        step = getattr(awaitable, "_source", None)
        if type(step) is not ActivityStep or step.owner is not self.ctx:
            return self._new_task(awaitable)
        future = self._new_future(StepFuture)
        future.follow(self, awaitable)
        return future

    def _keep_eager_task(self) -> None:
        """A task that starts eagerly does so behind the loop's back, and so has no branch.

        Its steps are plain callbacks. It can await futures and tasks, but nothing of ``ctx``.
        """
        task = asyncio.current_task(self) if sys.version_info >= (3, 12) else None
        if task is not None and type(task) is not RunTask and task not in self._eager:
            self._eager[task] = None
            task.add_done_callback(self._eager.pop)

    def _new_task(self, awaitable: Any, name: str | None = None, context: Any = None) -> RunTask:
        ctx, is_coroutine = self.ctx, type(awaitable) is CoroutineType
        if not (is_coroutine or inspect.isawaitable(awaitable)):
            raise TypeError(f"a coroutine was expected, got {brief(awaitable)}")
        branch = Branch(ctx, awaitable if is_coroutine else awaited(awaitable))
        if ctx.gone:
            branch.coroutine.close()  # Else Python would warn that it was never awaited.
        if context is not None or ctx.branch is None:
            branch.context = contextvars.copy_context() if context is None else context
        ctx.branches[branch] = None
        task = RunTask(self, branch, name, is_asyncios=True)
        task.wraps_handle = not is_coroutine
        return task

    def _start_in_order(self, given: Any, first: object) -> None:
        """`as_completed` would start them in the order of a set, and so of their addresses."""
        if isinstance(given, Reversible):
            for each in given:
                if not asyncio.isfuture(each) and id(each) not in self._ordered:
                    self._ordered[id(each)] = self._follow(each)
        elif inspect.iscoroutine(first):
            first.close()
            self._refuse(
                f"asyncio.as_completed() over a {type(given).__name__} of coroutines",
                "starts them in an order that a replay could not repeat",
                "a list",
            )

    def _resume(self, task: asyncio.Task[Any], step: Any, args: tuple[Any, ...]) -> None:
        ctx = self.ctx
        if ctx.gone:
            return
        if type(task) is not RunTask:
            self._refuse(
                "asyncio.Task()",
                "starts a task that the run does not know",
                "`asyncio.create_task`",
            )
        if not task.branch.woken:  # Else it is the first step of a branch that the run has begun.
            self.check_in_turn()
        if task.branch is ctx.branch:
            self._is_idle()
        task.next_step = (step, args)
        ctx.wake(task.branch)

    def _is_idle(self) -> bool:
        """Return whether no step was taken, and no task began or ended, since it was last asked."""
        progress = (self.ctx.next_ordinal + self.ctx.tick, self.ctx.branches_begun)
        is_idle, self._progress = progress == self._progress, progress
        self._idle_yields = self._idle_yields + 1 if is_idle else 0
        if self._idle_yields > _MAX_IDLE_YIELDS:
            self.ctx.halt(
                CannotRun(
                    f"its code has yielded {_MAX_IDLE_YIELDS:,} times without waiting, as a loop "
                    "round asyncio.sleep(0) does, and nothing can reach it meanwhile. Use "
                    "`await ctx.wait_until(predicate)` or an asyncio.Event, and restart the engine"
                )
            )
        return is_idle

    def _wind_up(self) -> None:
        """As `asyncio.run` does, cancel the tasks that are left, and let them clean up."""
        for branch in list(self.ctx.branches):
            task = branch.task
            if type(task) is RunTask and task.is_asyncios:
                has_begun = inspect.getcoroutinestate(branch.coroutine) != inspect.CORO_CREATED
                if isinstance(branch.pin, ActivityStep) or not (has_begun or task.cancelling()):
                    self._cut_off.append(_name_of(task))
                task.cancel()
                self._winding_up.add(task)
                self.ctx.shields += 1
        self.release_wakes()

    def _keep_generator(self, generator: AsyncGenerator[Any, Any]) -> None:
        if self.ctx.loop is None:
            self._begin()
        if self._generators is None:
            self._generators = weakref.WeakKeyDictionary()
        self._generators[generator] = None

    def _refuse(self, call: str, problem: str, instead: str) -> NoReturn:
        place = user_line(running_frames(sys._getframe()))
        where = f" at {place}" if place else ""
        self.ctx.halt(CannotRun(f"{call}{where} {problem}. Use {instead}, and restart the engine"))
        raise Dropped


_TASKS_MODULE = vars(asyncio.tasks)
# The first step of a task has no name.
_TASK_STEPS = (None, "task_wakeup")


def _refusing(name: str, problem: str) -> Callable[..., NoReturn]:
    def refuse(loop: RunLoop, *args: Any, **kwargs: Any) -> NoReturn:
        frames = running_frames(sys._getframe())
        called = (each.f_code.co_name for each in frames if is_asyncios(each))
        call = f"asyncio's {next(called, name)}()"
        loop._refuse(call, f"{problem}, and would again at each replay", _IN_A_STEP)

    return refuse


for _problem, _names in _REFUSED.items():
    for _name in _names.split():
        setattr(RunLoop, _name, _refusing(_name, _problem))


def _as_completed_frame(frame: FrameType | None) -> FrameType | None:
    while frame is not None and frame.f_globals is _TASKS_MODULE:
        if frame.f_code is asyncio.as_completed.__code__:
            return frame
        frame = frame.f_back
    return None


def _unwrapped(coroutine: Any) -> Any:
    """Return the handle that `ensure_future` has wrapped, or else the coroutine itself."""
    if getattr(coroutine, "__name__", None) != "_wrap_awaitable":
        return coroutine
    frame = getattr(coroutine, "cr_frame", None) or coroutine.gi_frame
    awaitable = frame.f_locals["awaitable"]
    coroutine.close()
    return awaitable


def _name_of(task: RunTask | StepFuture) -> str:
    if isinstance(task, StepFuture) or task.wraps_handle:
        return task.get_name()
    return getattr(task.get_coro(), "__name__", "")
