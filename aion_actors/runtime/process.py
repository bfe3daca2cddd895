"""The context through which a process talks to the rest."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Generator
from inspect import CO_COROUTINE
from types import CoroutineType, FunctionType, MethodType, coroutine
from typing import Any, ClassVar, TypeVar, overload

from aion_actors.model.choices import whole_number
from aion_actors.model.durations import MAX_SECONDS, Duration, wait_seconds
from aion_actors.model.errors import (
    AionError,
    Closed,
    Deadlock,
    InvalidValue,
    ProcessExited,
    UnknownName,
)
from aion_actors.runtime import durable, exits, mailbox, requests
from aion_actors.runtime.coroutines import GIVE_WAY, PARK, awaited, park
from aion_actors.runtime.messages import Cast, Down, Exited
from aion_actors.runtime.replies import ForeignReply, ProcessReply, Reply
from aion_actors.runtime.state import (
    NO_MESSAGE,
    RECEIVING,
    Address,
    Durable,
    Match,
    Pid,
    ProcessHost,
    ProcessState,
    Ref,
)

T = TypeVar("T")


class ServerBase:
    """What `spawn` needs of a `Server` class: the loop that runs an instance of it."""

    _aion_serve: ClassVar[Callable[..., Coroutine[Any, Any, None]]]


Behaviour = Callable[..., Coroutine[Any, Any, Any]] | type[ServerBase]


class Process:
    """The first argument of a process, usually named ``ctx``. Only that process may use it.

    A process is a coroutine with a mailbox. One scheduler thread runs all the processes of a
    `Runtime` in turn, and switches only at an await. A process whose awaits never have to wait
    gives way after 1,000 of them. One that holds the scheduler for over a second is logged with its
    source line, and is not interrupted.

    A process ends with a *reason*: ``"normal"`` if it returns, the argument of an `Exit` that it
    raises, or the exception with which it crashes. A crash is logged with the last message. A
    process that dies of an exit signal runs its ``finally`` blocks, but cannot wait in them.

    Wherever a method takes a pid, it also takes a registered name, and raises `UnknownName` if no
    process has it. Messages and exit signals from one sender keep their order.

    Attributes:
        pid: This process's `Pid`.
    """

    __slots__ = ("_scheduler", "_state", "pid")

    def __init__(self, state: ProcessState) -> None:
        self._state = state
        self._scheduler = state.scheduler
        self.pid = state.pid

    def __repr__(self) -> str:
        return f"<Process {self._state.describe()}>"

    @property
    def trap_exit(self) -> bool:
        """Set it to get exit signals as `Exited` messages, rather than die of them."""
        return self._state.trap_exit

    @trap_exit.setter
    def trap_exit(self, value: bool) -> None:
        self._state.trap_exit = value

    @property
    def client(self) -> Any:
        """The verbs of the engine that hosts this process, as awaitables.

        Raises:
            AionError: If the process was not spawned on an engine's runtime.
        """
        if self._scheduler.client is None:
            raise AionError("ctx.client needs an engine: spawn the process on engine.runtime")
        return self._scheduler.client

    def spawn(
        self,
        behaviour: Behaviour,
        *args: object,
        name: str | None = None,
        capacity: int | None = None,
        link: bool = False,
    ) -> Pid:
        """Start a process as `Runtime.spawn` does. With ``link=True``, link to it as well."""
        state = prepare(self._scheduler, behaviour, args, capacity)
        launch(state, name)
        if link:
            exits.link_child(self._state, state)
        return state.pid

    def send(self, to: Address, message: object) -> None:
        """Put ``message``, uncopied, in the mailbox of ``to``. To a dead pid, nothing happens.

        Raises:
            MailboxFull: If the mailbox is at its capacity. `send_wait` waits for room instead.
        """
        if type(to) is Pid:
            # The common case of `mailbox.send`, without its calls.
            target = to._state
            if target.capacity is None and target.scheduler is self._scheduler:
                if target.messages is not None:
                    target.messages.append(message)
                elif target.alive:
                    if target.parked is RECEIVING:
                        target.front, target.parked = [message], None
                        target.scheduler.ready.append(target)
                    else:
                        target.messages = [message]
                return
        mailbox.send(self._scheduler.resolve(to), message)

    def cast(self, to: Address | Durable, message: object) -> None:
        """Send ``message``, as `send` does, to the ``handle_cast`` of the server or entity ``to``.

        For an entity's handle this does not wait for the disk, and a refusal is only logged.
        """
        if type(to) is Pid or not isinstance(to, Durable):
            self.send(to, Cast(message))
        else:
            to._aion_cast(message, durable.LoggedRefusal(to.id))

    async def send_wait(self, to: Address, message: object) -> None:
        """Send ``message``, waiting in turn while the mailbox of ``to`` is full.

        Raises:
            Deadlock: If the full mailbox is this process's own.
        """
        if not self._state.alive:
            await park()
        target, reply = self._scheduler.resolve(to), ProcessReply(self._state)
        requests.begin_send(reply, target, message)
        if target is self._state and not reply.done:
            mailbox.withdraw(target, reply)
            raise Deadlock(f"{target.describe()} would wait for room in its own mailbox")
        await self._wait_on(target, reply, "send_wait", None)

    async def cast_wait(self, to: Address | Durable, message: object) -> None:
        """Cast ``message``, waiting while the mailbox of ``to`` is full.

        For an entity, this waits until the message is on disk, and raises a refusal.
        """
        if isinstance(to, Durable):
            reply = ForeignReply(self._state)
            to._aion_cast(message, reply)
            await self._park_until(reply, "cast_wait", None)
            reply.outcome()
        else:
            await self.send_wait(to, Cast(message))

    async def call(
        self, to: Address | Durable, message: object, timeout: Duration | None = 5
    ) -> Any:
        """Send ``message`` to the ``handle_call`` of the server or entity ``to``, for an answer.

        Raises:
            ProcessExited: If the server has ended, or ends before it answers.
            TimeoutError: If no answer comes within ``timeout``. A late answer is dropped.
            Deadlock: For a call to oneself, or one that would close a cycle of calls.
        """
        if not self._state.alive:
            # It is being unwound, maybe through a loop that swallows that, and may start nothing.
            await park()
        state, seconds = self._state, optional_seconds(timeout)
        if type(to) is not Pid and isinstance(to, Durable):
            return await to._aion_call(message, seconds)
        target, reply = self._scheduler.resolve(to), ProcessReply(state)
        if target is state or (target.ties is not None and target.ties.calling is not None):
            requests.refuse_cycle(state, target)
        ties = state.ties or state.tied()
        ties.calling = (target, reply)
        requests.begin_call(reply, target, message)
        try:
            await self._park_until(reply, "call", seconds)
        finally:
            ties.calling = None
            mailbox.withdraw(target, reply)
        return _outcome(target, reply, "call", seconds)

    async def join(self, pid: Address, timeout: Duration | None = None) -> Any:
        """Wait for a process to end, and return its result. See `Runtime.join`."""
        seconds = optional_seconds(timeout)
        target, reply = self._scheduler.resolve(pid), ProcessReply(self._state)
        requests.refuse_cycle(self._state, target)
        requests.begin_join(reply, target)
        ties = self._state.tied()
        # With a timeout this may be a poll, between which the process answers calls.
        ties.calling = (target, reply) if seconds is None else None
        try:
            return await self._wait_on(target, reply, "join", seconds)
        finally:
            ties.calling = None

    @coroutine
    def receive(
        self, match: Match | None = None, timeout: Duration | None = None
    ) -> Generator[object, None, Any]:
        """Wait for the oldest message that fits, and take it. The others stay in order.

        Args:
            match: A type, a tuple of types or a predicate. None fits any message. Repeating a match
                by type does not scan the same backlog again, whereas a predicate does.
            timeout: How long to wait before raising `TimeoutError`.
        """
        state = self._state
        if match is not None or timeout is not None or state.skipped or state.capacity:
            return (yield from self._receive_with_care(match, timeout))
        if state.front or state.messages:
            scheduler = self._scheduler
            budget = scheduler.budget = scheduler.budget - 1
            if budget <= 0:
                yield GIVE_WAY
        else:
            state.parked = RECEIVING
            yield PARK
        while not state.front:
            if not mailbox.turn_over(state):
                state.parked = RECEIVING
                yield PARK
        message = state.last_message = state.front.pop()
        return message

    async def sleep(self, duration: Duration) -> None:
        """Wait for ``duration``. Messages that come meanwhile stay in the mailbox."""
        seconds = wait_seconds(duration)
        await self._park_until(Reply(), "sleep", seconds)

    @overload
    async def offload(self, function: Callable[..., Awaitable[T]], *args: object) -> T: ...
    @overload
    async def offload(self, function: Callable[..., T], *args: object) -> T: ...
    async def offload(self, function: Callable[..., Any], *args: object) -> Any:
        """Call ``function`` with ``args`` away from the scheduler, and return its result.

        The scheduler is not an asyncio loop and must not block. So a ``def`` runs on one of the
        runtime's ``offload_threads``, and an ``async def`` on a shared asyncio loop. Async work
        that blocks that loop is logged.
        """
        if not self._state.alive:
            await park()
        if not callable(function):
            raise InvalidValue(
                f"offload takes a function and its arguments, not {exits.brief(function)}"
            )
        reply = ProcessReply(self._state)
        scheduler = self._scheduler
        worker = scheduler.loop_worker if is_async(function) else scheduler.offload_pool
        work = worker.run(functools.partial(function, *args), reply.settle)
        try:
            await self._park_until(reply, "offload", None)
        finally:
            if not reply.done:
                work.abandon()
        result = reply.outcome()
        if worker is scheduler.offload_pool and inspect.iscoroutine(result):
            # A lambda or a plain decorator hid an async function.
            return await self.offload(awaited, result)
        return result

    def send_after(self, delay: Duration, to: Address, message: object) -> requests.ScheduledSend:
        """Send a message after a delay. See `Runtime.send_after`."""
        scheduled = requests.ScheduledSend(self._scheduler, to, message)
        scheduled._arm(self._scheduler.clock.monotonic() + wait_seconds(delay))
        return scheduled

    def exit(self, pid: Address, reason: object) -> None:
        """Send ``pid`` an exit signal with that ``reason``. It acts as one from a `link` does.

        The reason ``"kill"`` cannot be trapped, and the process ends with ``"killed"``.
        """
        exits.send_exit(self._scheduler.resolve(pid), self._state, reason)

    def link(self, pid: Address | Durable) -> None:
        """Link to the process or run ``pid``, so that each gets an exit signal when the other ends.

        A process dies of an exit signal with any reason but ``"normal"``, unless it has set
        `trap_exit`. Exit signals get through a full mailbox.

        A run is given and followed as for `monitor`. If this process exits abnormally, the run is
        cancelled, unless the runtime is closing or the configured trees are moving to another node.
        Links are not stored.

        Raises:
            ProcessExited: If that process has ended. With `trap_exit` set, an `Exited` with the
                reason ``"noproc"`` arrives instead.
        """
        if (run := durable.followed(self._scheduler, pid)) is not None:
            if self._state.alive and not durable.is_linked(self._state, run):
                durable.Follower(self._state, self.spawn, run, pid, None)
            return
        target = self._scheduler.resolve(pid)
        if target.alive:
            if self._state.alive:
                exits.link(self._state, target)
        elif self._state.trap_exit:
            mailbox.deliver(self._state, Exited(pid if isinstance(pid, Pid) else None, "noproc"))
        else:
            raise ProcessExited(f"cannot link to {target.describe()}: it has ended", "noproc")

    def unlink(self, pid: Address | Durable) -> None:
        """Remove the link to ``pid``, if there is one."""
        if (run := durable.followed(self._scheduler, pid)) is not None:
            durable.unfollow(self._state, run.id)
        else:
            exits.unlink(self._state, self._scheduler.resolve(pid))

    def monitor(self, pid: Address | Durable) -> Ref:
        """Ask for one `Down` message when the process or run ``pid`` ends, and return a `Ref`.

        For a process that is already gone, or a run that does not exist, the reason is
        ``"noproc"``. A `Down` gets through a full mailbox.

        For a run, give a `Run`, an `AsyncRun` or an entity's handle, of any engine or client, or
        give ``run.pid``. The reason is ``"normal"`` if the run completes or has completed, and
        otherwise its `WorkflowFailed`. It is `Closed` if the handle belongs to another engine or
        client, and that closes first. Hibernation, a replay, a stall, continue-as-new and a move to
        another node do not end a run.
        """
        if (run := durable.followed(self._scheduler, pid)) is not None:
            ref = Ref(self._state, None)
            if self._state.alive:
                durable.Follower(self._state, self.spawn, run, pid, ref)
            return ref
        try:
            target = self._scheduler.resolve(pid)
        except UnknownName:
            pass
        else:
            if target.alive:
                return exits.monitor(self._state, target)
        ref = Ref(self._state, None)
        mailbox.deliver(self._state, Down(ref, pid, "noproc"))
        return ref

    def demonitor(self, ref: Ref) -> None:
        """Remove the monitor ``ref``. A `Down` that has already arrived stays in the mailbox.

        Raises:
            InvalidValue: If the monitor is not this process's.
        """
        if not isinstance(ref, Ref) or ref._watcher is not self._state:
            raise InvalidValue(f"{exits.brief(ref)} is not one of this process's monitors")
        exits.demonitor(ref)
        durable.unfollow(self._state, ref)

    def whereis(self, name: str) -> Pid | None:
        """Return the pid that is registered under ``name``, or None."""
        return self._scheduler.names.whereis(name)

    def members(self, group: str) -> list[Pid]:
        """The live pids of a ``group``: those registered as ``group.0``, ``group.1`` and so on."""
        return self._scheduler.names.members(group)

    def alive(self, pid: Address) -> bool:
        """Whether the process ``pid`` is running."""
        return is_alive(self._scheduler, pid)

    def _receive_with_care(
        self, match: Match | None, timeout: Duration | None
    ) -> Generator[object, None, Any]:
        state, scheduler = self._state, self._scheduler
        seconds = None if timeout is None else optional_seconds(timeout)
        scheduler.budget -= 1
        if scheduler.budget <= 0:
            yield GIVE_WAY
        message = mailbox.take(state, match, resumed=False)
        if message is NO_MESSAGE and seconds != 0:
            alarm = None if seconds is None else scheduler.alarms.after(seconds, self._wake)
            try:
                while message is NO_MESSAGE and (alarm is None or alarm.callback is not None):
                    state.parked = RECEIVING
                    yield PARK
                    message = mailbox.take(state, match, resumed=True)
            finally:
                if alarm is not None:
                    scheduler.alarms.cancel(alarm)
        if message is NO_MESSAGE:
            if not state.alive:
                yield PARK
            raise TimeoutError(f"no matching message came within {seconds:g} s")
        if state.capacity is not None:
            mailbox.admit_blocked(state)
        state.last_message = message
        return message

    async def _wait_on(
        self, target: ProcessState, reply: Reply[Any], why: str, seconds: float | None
    ) -> Any:
        try:
            await self._park_until(reply, why, seconds)
        finally:
            mailbox.withdraw(target, reply)
        return _outcome(target, reply, why, seconds)

    @coroutine
    def _park_until(
        self, reply: Reply[Any], why: str, seconds: float | None
    ) -> Generator[object, None, None]:
        """Return once `reply` is settled or the time is up."""
        state, scheduler = self._state, self._scheduler
        if reply.done or seconds == 0:
            scheduler.budget -= 1
            if scheduler.budget <= 0 or not reply.done or not state.alive:
                yield GIVE_WAY
            return
        alarm = None if seconds is None else scheduler.alarms.after(seconds, self._wake)
        try:
            while not reply.done and (alarm is None or alarm.callback is not None):
                state.parked = why
                yield PARK
        finally:
            scheduler.alarms.cancel(alarm)

    def _wake(self) -> None:
        self._scheduler.wake(self._state)


def prepare(
    scheduler: ProcessHost, behaviour: Behaviour, args: tuple[object, ...], capacity: int | None
) -> ProcessState:
    """Make a process that nothing knows of yet. Any thread may do this."""
    if capacity is not None:
        whole_number(capacity, "capacity")
    function: Any = behaviour
    plain = function.__func__ if type(function) is MethodType else function
    if type(plain) is FunctionType and plain.__code__.co_flags & CO_COROUTINE:
        label = function.__qualname__
    elif isinstance(behaviour, type) and issubclass(behaviour, ServerBase):
        state = ProcessState(scheduler, behaviour.__qualname__, capacity)
        state.graceful = True
        state.coroutine = behaviour._aion_serve(Process(state), behaviour, args)
        return state
    elif is_async(behaviour):
        label = getattr(behaviour, "__qualname__", None) or type(behaviour).__qualname__
    else:
        raise InvalidValue(
            f"a process is an async function or a Server class, not {exits.brief(behaviour)}"
        )
    state = ProcessState(scheduler, label, capacity)
    try:
        state.coroutine = function(Process(state), *args)
    except TypeError as error:
        raise InvalidValue(f"cannot spawn {label}: {error}") from None
    if type(state.coroutine) is not CoroutineType:
        # The scheduler steps only Python's own kind, and a compiled function makes another.
        state.coroutine = awaited(state.coroutine)
    return state


def launch(state: ProcessState, name: str | None) -> None:
    """Register a prepared process and make it runnable."""
    scheduler = state.scheduler
    if not state.alive:
        return  # Its pid was handed out, and killed, while this was still queued.
    try:
        if scheduler.closed:
            raise Closed("the runtime is closed")
        if name is not None:
            scheduler.names.add(name, state)
    except BaseException:
        if state.coroutine is not None:
            state.coroutine.close()
        raise
    scheduler.processes[state] = None
    scheduler.ready.append(state)


def is_alive(scheduler: ProcessHost, address: Address) -> bool:
    if isinstance(address, str):
        return scheduler.names.get(address) is not None
    return scheduler.resolve(address).alive


def is_async(function: object) -> bool:
    """Whether calling `function` gives a coroutine."""
    if type(function) is FunctionType and function.__code__.co_flags & CO_COROUTINE:
        return True
    return inspect.iscoroutinefunction(function) or (
        callable(function) and inspect.iscoroutinefunction(type(function).__call__)
    )


def optional_seconds(timeout: Duration | None) -> float | None:
    if (type(timeout) is int or type(timeout) is float) and 0 <= timeout <= MAX_SECONDS:
        return timeout
    return None if timeout is None else wait_seconds(timeout, "timeout")


def _outcome(target: ProcessState, reply: Reply[Any], why: str, seconds: float | None) -> Any:
    if not reply.done:
        reply.fail(TimeoutError(f"{why} to {target.describe()} timed out after {seconds:g} s"))
    return reply.outcome()
