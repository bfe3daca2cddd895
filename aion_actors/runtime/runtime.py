"""The runtime, as any thread sees it."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, Self, TypeVar

import attrs
import pykka

from aion_actors.model.choices import whole_number
from aion_actors.model.durations import Duration, wait_seconds
from aion_actors.model.errors import Closed, InvalidValue, ProcessExited
from aion_actors.runtime import exits, mailbox, process, requests
from aion_actors.runtime.actor_ref import actor_ref
from aion_actors.runtime.clock import Clock, SystemClock
from aion_actors.runtime.coroutines import give_way, suspended_frames, user_line
from aion_actors.runtime.messages import Cast
from aion_actors.runtime.process import Process, optional_seconds
from aion_actors.runtime.replies import CallbackReply, Reply, ThreadReply
from aion_actors.runtime.scheduler import Scheduler
from aion_actors.runtime.state import Address, Durable, Pid, ProcessState
from aion_actors.runtime.watchdog import Watchdog

if TYPE_CHECKING:
    from aion_actors.runtime.process import Behaviour

logger = logging.getLogger("aion_actors")

T = TypeVar("T")

_JOIN_SECONDS = 1.0


@attrs.frozen
class ProcessInfo:
    """One live process, as `Runtime.processes` lists it.

    Attributes:
        pid: Its address.
        name: Its registered name, if it has one.
        label: The name of its function or class.
        mailbox_depth: How many messages it has yet to take.
        waiting: The call in which it waits, or None while it can run.
        location: The source line at which it waits.
    """

    pid: Pid
    name: str | None
    label: str
    mailbox_depth: int
    waiting: str | None
    location: str | None


class Runtime:
    """A scheduler thread and the processes on it. Every method is thread-safe."""

    def __init__(self, *, clock: Clock | None = None, offload_threads: int = 32) -> None:
        whole_number(offload_threads, "offload_threads")
        if clock is not None and not isinstance(clock, Clock):
            raise InvalidValue(f"clock must be an instance of Clock, not {exits.brief(clock)}")
        self._scheduler = Scheduler(clock or SystemClock(), offload_threads)
        self._watchdog = Watchdog(self._scheduler)
        self._closing = threading.Lock()
        self._scheduler.actor.thread.start()
        self._watchdog.thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def spawn(
        self,
        behaviour: Behaviour,
        *args: object,
        name: str | None = None,
        capacity: int | None = None,
    ) -> Pid:
        """Start a process, and return its `Pid`.

        Args:
            behaviour: An ``async def`` that takes a `Process` first, or a `Server` class.
            *args: The function's other arguments, or those of the server's ``init``.
            name: A name to register it under. That is free again before others hear of its exit.
            capacity: The most messages that its mailbox holds. By default there is no limit.

        Raises:
            NameTaken: If a live process has that name.
            InvalidValue: If the behaviour is of another kind, or the function refuses the
                arguments.
        """
        state = process.prepare(self._open(), behaviour, args, capacity)
        pid = state.pid
        if name is None:
            # Nobody waits for this, and it is settled only if the runtime closes first.
            refused = CallbackReply(lambda: _never_launched(state))
            self._scheduler.request(lambda _: process.launch(state, None), refused)
        else:
            try:
                self._ask(process.launch, state, name)
            except Closed:
                _never_launched(state)
                raise
        return pid

    def send(self, to: Address, message: object) -> None:
        """Send a message as `Process.send` does, but block while the mailbox is full."""
        target = self._open().resolve(to)
        if target.capacity is None:
            self._scheduler.post(mailbox.deliver, target, message)
        else:
            self._wait_on(target, "send", None, requests.begin_send, message)

    def cast(self, to: Address | Durable, message: object) -> None:
        """Like `Process.cast`, but block for as long as `Process.cast_wait` would wait."""
        if isinstance(to, Durable):
            self._as_process(Process.cast_wait, to, message)
        else:
            self.send(to, Cast(message))

    def call(self, to: Address | Durable, message: object, timeout: Duration | None = 5) -> Any:
        """The blocking form of `Process.call`."""
        if isinstance(to, Durable):
            return self._as_process(Process.call, to, message, timeout)
        target = self._open().resolve(to)
        return self._wait_on(target, "call", timeout, requests.begin_call, message)

    def join(self, pid: Address, timeout: Duration | None = None) -> Any:
        """Wait for ``pid`` to end, and return its result, which is kept as long as its `Pid` is.

        Raises:
            ProcessExited: If it did not return. The error has the ``reason``.
            TimeoutError: If it is still running after ``timeout``.
        """
        target = self._scheduler.resolve(pid)
        if target.alive or target in self._scheduler.processes:
            return self._wait_on(target, "join", timeout, requests.begin_join)
        reply: Reply[Any] = Reply()
        exits.settle_dependent(target, reply, is_join=True)
        return reply.outcome()

    def send_after(self, delay: Duration, to: Address, message: object) -> requests.ScheduledSend:
        """Send ``message`` to ``to`` after ``delay``, and return an object that has ``cancel()``.

        A name is looked up when the time comes, so the message reaches a restarted process.
        """
        scheduled = requests.ScheduledSend(self._open(), to, message)
        self._scheduler.post(
            scheduled._arm, self._scheduler.clock.monotonic() + wait_seconds(delay)
        )
        return scheduled

    def exit(self, pid: Address, reason: object) -> None:
        """Send an exit signal. See `Process.exit`."""
        self._scheduler.post(exits.send_exit, self._open().resolve(pid), None, reason)

    def whereis(self, name: str) -> Pid | None:
        """Return the pid that is registered under ``name``, or None."""
        return self._ask(self._scheduler.names.whereis, name)

    def members(self, group: str) -> list[Pid]:
        """The live pids of a ``group``: those registered as ``group.0``, ``group.1`` and so on."""
        return self._ask(self._scheduler.names.members, group)

    def ref(self, pid: Address) -> pykka.ActorRef[Any]:
        """Return a ``pykka.ActorRef`` for ``pid``. For a server, first wait for its ``init``.

        * ``tell`` is a cast to a server, and a plain message to a function. It blocks a thread
          while the mailbox is full. From a process it acts as `Process.send`.
        * ``ask`` is a call. It raises ``pykka.ActorDeadError`` if the process ends first. A process
          that waits on the ref gets `Deadlock`.
        * ``proxy()`` reaches a server's attributes and its methods, plain or async, in turn with
          its messages. A method's error goes to the caller, and after ``defer`` is a crash.
        * ``stop()`` ends a server with ``"normal"``, after the messages sent before. A function
          gets up to 5 seconds of the runtime's clock to empty its mailbox, then ``"shutdown"``, and
          5 seconds later ``"kill"``.

        Neither these refs nor the runtime's threads are in ``pykka.ActorRegistry``. For a
        supervised pykka actor you get the actor's own ref, which bypasses the mailbox and its
        capacity, and does not follow a restart.
        """
        target = self._open().resolve(pid)
        if target.graceful and not self._scheduler.on_own_thread():
            with contextlib.suppress(ProcessExited):
                self._wait_on(target, "ref", None, requests.begin_init_wait)
        return self._ask(actor_ref, target)

    def alive(self, pid: Address) -> bool:
        """Whether the process ``pid`` is running."""
        if self._scheduler.closed and not self._scheduler.forked:
            return False
        return self._ask(process.is_alive, self._scheduler, pid)

    def processes(self) -> list[ProcessInfo]:
        """Every live process, oldest first."""
        return self._ask(lambda: [_inspect(state) for state in self._scheduler.processes])

    def close(self, grace: Duration = 5) -> None:
        """Send every process ``"shutdown"``, give servers `grace` to terminate, kill the rest."""
        seconds = wait_seconds(grace, "grace")
        scheduler = self._scheduler
        scheduler.refuse_to_block("close() from another thread")
        if scheduler.forked or not self._closing.acquire(blocking=False):
            return
        scheduler.is_closing = True
        try:
            with contextlib.suppress(TimeoutError, ProcessExited):
                self.join(self.spawn(_wind_up), seconds)
        finally:
            with contextlib.suppress(pykka.ActorDeadError):
                scheduler.actor.stop()
            scheduler.actor.thread.join(_JOIN_SECONDS + len(scheduler.processes) / 10_000)
            if scheduler.actor.thread.is_alive():
                # The watchdog stays until the scheduler ends, since it may yet break the hold.
                logger.warning("The runtime closed while a process still held its scheduler")
            else:
                # It retires by itself if it ticks first.
                with contextlib.suppress(pykka.ActorDeadError):
                    self._watchdog.stop()
                self._watchdog.thread.join(_JOIN_SECONDS)
            scheduler.offload_pool.close()
            scheduler.offload_pool.join(_JOIN_SECONDS)
            scheduler.loop_worker.close(_JOIN_SECONDS)

    def _open(self) -> Scheduler:
        if self._scheduler.closed:
            raise self._scheduler.closed_error()
        return self._scheduler

    def _ask(self, function: Callable[..., T], *args: object) -> T:
        """Call `function` on the scheduler's thread, after all that this thread has posted."""
        if self._scheduler.on_own_thread():
            return function(*args)
        reply: ThreadReply[T] = ThreadReply()
        self._scheduler.request(lambda reply: reply.succeed(function(*args)), reply)
        reply.wait(None)
        return reply.outcome()

    def _as_process(self, method: Callable[..., Awaitable[T]], *args: object) -> T:
        """Have a new process await one of its own methods, and return or raise what that does."""
        self._scheduler.refuse_to_block("the process's own ctx")
        reply: Reply[T] = Reply()

        async def act(ctx: Process) -> None:
            try:
                reply.succeed(await method(ctx, *args))
            except Exception as error:
                reply.fail(error)

        self.join(self.spawn(act))
        return reply.outcome()

    def _wait_on(
        self,
        target: ProcessState,
        why: str,
        timeout: Duration | None,
        begin: Callable[..., None],
        *args: object,
    ) -> Any:
        seconds = optional_seconds(timeout)
        self._scheduler.refuse_to_block(f"the process's own ctx.{why}()")
        reply: ThreadReply[Any] = ThreadReply()
        self._scheduler.request(begin, reply, target, *args)
        try:
            if not reply.wait(seconds):
                raise TimeoutError(f"{why} to {target.describe()} timed out after {seconds:g} s")
        finally:
            self._scheduler.post(mailbox.withdraw, target, reply)
        return reply.outcome()


def _never_launched(state: ProcessState) -> None:
    if state.coroutine is not None:
        state.coroutine.close()
        state.reason = "killed"
        state.alive = False


def _inspect(state: ProcessState) -> ProcessInfo:
    location = user_line(list(suspended_frames(state.coroutine)))
    return ProcessInfo(
        state.pid, state.name, state.label, mailbox.depth(state), state.parked, location
    )


async def _wind_up(ctx: Process) -> None:
    """Stop everything, parents first: a server gets to stop its own children in good order."""
    told = {ctx._state}
    while pids := [
        state.pid
        for state in ctx._scheduler.processes
        if state not in told and not _has_server_parent(state)
    ]:
        for pid in reversed(pids):
            told.add(pid._state)
            exits.send_shutdown(pid._state)
        # A function that traps exits need never end, so it gets one go at the message and no grace.
        await give_way()
        for pid in pids:
            if pid._state.graceful:
                with contextlib.suppress(ProcessExited):
                    await ctx.join(pid)


def _has_server_parent(state: ProcessState) -> bool:
    ties = state.ties
    return (
        ties is not None
        and ties.parent in ties.links
        and bool(ties.parent and ties.parent.graceful)
    )
