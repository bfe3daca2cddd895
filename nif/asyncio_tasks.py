"""A branch as a real `asyncio.Task`.

The task has no loop to drive it. Whatever it would schedule for itself is kept, and its branch's
wake marker goes into the run's mailbox instead. So a task that waits for an asyncio future and one
that is parked by a NIF take their turns in one order.
"""

from __future__ import annotations

import asyncio
import inspect
import logging
from collections.abc import Callable, Coroutine, Generator
from typing import Any, Protocol

from aion_actors.model.cancellation import Cancelled, outcome_of
from aion_actors.model.errors import members_of
from aion_actors.nif.context import Branch, RunContext, Source
from aion_actors.runtime.coroutines import GIVE_WAY, PARK, discard
from aion_actors.runtime.exits import brief

logger = logging.getLogger("aion_actors")


class TaskLoop(Protocol):
    """What a task needs of its run's loop."""

    ctx: RunContext
    hash_base: int
    in_asyncio: Source

    def check_in_turn(self) -> None: ...
    def hold_wakes(self, task: RunTask, count: int) -> None: ...
    def release_wakes(self) -> None: ...
    def note_cause(self, cancel: Any) -> BaseException: ...
    def task_ended(self, task: RunTask) -> None: ...


class TaskCancel:
    """The cause of `Task.cancel`'s interrupt. Until that is raised, a repeat adds no other."""

    __slots__ = ("reason",)

    def __init__(self) -> None:
        self.reason: Any = None


def cancellation_for(cause: object) -> asyncio.CancelledError:
    """Before Python 3.13, `asyncio.timeout` knows its own cancel only by the exact class."""
    kind = asyncio.CancelledError if type(cause) is TaskCancel else Cancelled
    reason = getattr(cause, "reason", None)
    return kind() if reason is None else kind(reason)


class RunTask(asyncio.Task[Any]):
    """Unless it `is_asyncios`, it stands for a branch that ``ctx`` or the engine has started."""

    __slots__ = (
        "_driver",
        "branch",
        "cause",
        "is_asyncios",
        "next_step",
        "run_loop",
        "wraps_handle",
    )

    def __init__(self, loop: Any, branch: Branch, name: str | None, *, is_asyncios: bool) -> None:
        self.branch, self.is_asyncios = branch, is_asyncios
        self.run_loop: TaskLoop = loop
        self.next_step: tuple[Callable[..., object], tuple[Any, ...]] | None = None
        self.cause = TaskCancel()
        # It only waits for a handle, whose step even a cancel before its start must reach.
        self.wraps_handle = False
        self._driver = _Driver(self)
        branch.task = self
        name = name or f"Task-{branch.number}"
        super().__init__(self._driver, loop=loop, name=name, context=branch.context)
        self._log_destroy_pending = False

    def __hash__(self) -> int:
        """asyncio loops over sets of tasks, and that order must not depend on their addresses."""
        return self.run_loop.hash_base + self.branch.number

    def get_coro(self) -> Coroutine[Any, Any, Any]:
        return self.branch.coroutine

    def cancel(self, msg: Any = None) -> bool:
        loop = self.run_loop
        if loop.ctx.gone or self.done():
            return False
        loop.check_in_turn()
        waiting = len(loop.ctx.mailbox)
        is_cancelled = super().cancel(msg)
        loop.hold_wakes(self, len(loop.ctx.mailbox) - waiting)
        return is_cancelled

    def cancelling(self) -> int:
        """The run's cancel and ``ctx.timeout`` count too."""
        return super().cancelling() + self.branch.cancels

    def uncancel(self) -> int:
        branch = self.branch
        if not super().cancelling():
            branch.cancels = max(branch.cancels - 1, 0)
        elif not super().uncancel() and self.cause in branch.interrupts:
            branch.interrupts.remove(self.cause)
        return self.cancelling()

    def catch_up(self, yielded: object, ending: BaseException | None) -> object:
        """Take a first step, as if in it the coroutine had done what it has done with no task."""
        self._driver.missed = (yielded, ending)
        return self.advance()

    def advance(self) -> object:
        """Take the place of the coroutine's `send`: return what it yields, or raise as it ends."""
        branch, loop, driver = self.branch, self.run_loop, self._driver
        loop.ctx.budget -= 1
        if loop.ctx.budget <= 0 and driver.missed is None:
            return GIVE_WAY
        step, self.next_step, driver.yielded = self.next_step, None, PARK
        if step is not None:
            if branch.pin is loop.in_asyncio:
                branch.pin = None
            step[0](*step[1])
            if self.done():
                raise self._ending()
        if branch.interrupts and branch.pin is loop.in_asyncio and not branch.shields:
            self._pass_on_interrupt()
        return driver.yielded

    def drop(self) -> None:
        drop(self)

    def _pass_on_interrupt(self) -> None:
        """No NIF will raise it, so cancel what the task waits for, unless that is done."""
        branch, waiter = self.branch, self._fut_waiter  # type: ignore[attr-defined]
        cause = branch.interrupts[0]
        if waiter is None:
            self._driver.to_throw = cancellation_for(cause)
        elif waiter.cancel(msg=getattr(cause, "reason", None)):
            self._driver.owed = cancellation_for(cause)
        else:
            return
        del branch.interrupts[0]
        branch.cancels += cause is not self.cause
        self.run_loop.release_wakes()

    def _ending(self) -> BaseException:
        """As in asyncio, a task's exception is for whoever awaits it, and is no crash by itself."""
        ending = self._driver.ending
        self.branch.task = self._driver.task = self._driver.ending = None  # type: ignore[assignment]
        self.run_loop.task_ended(self)
        assert ending is not None
        if type(ending) is StopIteration or not self.is_asyncios:
            return ending
        if not all(
            isinstance(each, Exception | asyncio.CancelledError) for each in members_of(ending)
        ):
            return ending
        if self.run_loop.ctx.live and outcome_of(ending) is None and not self._driver.was_awaited:
            message = "In workflow %r, task %r has failed while nothing waits for it: %s"
            logger.warning(message, self.run_loop.ctx.workflow_id, self.get_name(), brief(ending))
        return StopIteration()


class _Driver(Coroutine[Any, Any, Any]):
    """The coroutine that a task is given.

    It is also as much of a future as the task needs, for as long as a NIF has its branch parked.
    """

    __slots__ = (
        "_asyncio_future_blocking",
        "_loop",
        "ending",
        "missed",
        "owed",
        "task",
        "to_throw",
        "was_awaited",
        "yielded",
    )

    def __init__(self, task: RunTask) -> None:
        self.task, self._loop = task, task.run_loop
        self.yielded: object = PARK
        self.to_throw: BaseException | None = None
        # What to raise in the place of asyncio's own, once the awaited future has been cancelled.
        self.owed: BaseException | None = None
        self.ending: BaseException | None = None
        self.missed: tuple[object, BaseException | None] | None = None
        self.was_awaited = False

    def send(self, value: None, /) -> object:
        task, error, self.owed = self.task, self.to_throw, None
        branch, loop = task.branch, task.run_loop
        try:
            if self.missed is not None:
                (yielded, error), self.missed = self.missed, None
                if error is not None:
                    raise error
            elif error is None:
                yielded = branch.coroutine.send(None)
            else:
                self.to_throw = None
                yielded = branch.coroutine.throw(error)
        except BaseException as ending:
            self.ending, self.was_awaited = ending, bool(task._callbacks)
            raise
        finally:
            loop.release_wakes()
        if yielded is not PARK and (yielded is None or _is_future_of(loop, yielded)):
            branch.pin = loop.in_asyncio
            return yielded
        self.yielded, self._asyncio_future_blocking = yielded, True
        return self

    def throw(self, error: Any, *legacy: Any) -> object:
        task = self.task
        if self.missed is not None:
            # It has cancelled itself, which takes effect at the wait that it has come to since.
            asyncio.Task.cancel(task, *error.args)
            asyncio.Task.uncancel(task)
        elif (
            task.wraps_handle and inspect.getcoroutinestate(task.get_coro()) == inspect.CORO_CREATED
        ):
            task.branch.interrupt(task.run_loop.ctx, task.cause)
        else:
            is_owed = self.owed is not None and isinstance(error, asyncio.CancelledError)
            self.to_throw = task.run_loop.note_cause(self.owed if is_owed else error)
        return self.send(None)

    def close(self) -> None:
        """It is the run that unwinds the code."""

    def __await__(self) -> Generator[Any, None, Any]:
        raise NotImplementedError

    def add_done_callback(self, wake_up: Callable[..., object], *, context: object = None) -> None:
        self.task.next_step = (wake_up, (self,))

    def cancel(self, msg: Any = None) -> bool:
        task = self.task
        if task.cause not in task.branch.interrupts:
            task.cause.reason = msg
            task.branch.interrupt(self._loop.ctx, task.cause)
        return True

    def result(self) -> None:
        pass

    def done(self) -> bool:
        return False

    cancelled = done


def drop(task: Any) -> None:
    """Unwind a task's code for good, which may look for its task as it cleans up."""
    loop = task.get_loop()
    asyncio._enter_task(loop, task)
    try:
        discard(task.get_coro())
    finally:
        asyncio._leave_task(loop, task)


def _is_future_of(loop: object, yielded: Any) -> bool:
    return asyncio.isfuture(yielded) and yielded.get_loop() is loop
