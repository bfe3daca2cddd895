"""A real `pykka.ActorRef` for any process."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import threading
from collections.abc import Callable
from typing import Any

import pykka
from pykka import messages

from aion_actors.model.errors import Deadlock, Exit, ProcessExited
from aion_actors.runtime import mailbox, process, requests
from aion_actors.runtime.hosted_actor import HostedActor
from aion_actors.runtime.messages import Cast, Invoke
from aion_actors.runtime.process import Process
from aion_actors.runtime.replies import CallbackReply, Reply, ThreadReply
from aion_actors.runtime.scheduler import running_scheduler
from aion_actors.runtime.server import Server
from aion_actors.runtime.state import NO_MESSAGE, RECEIVING, Pid, ProcessState
from aion_actors.runtime.threads import Envelope, Threadless, is_stop

_STOP_SECONDS = 5.0
_POLL_SECONDS = 0.005
_PROXY_MESSAGES = (messages.ProxyCall, messages.ProxyGetAttr, messages.ProxySetAttr)


def actor_ref(state: ProcessState) -> pykka.ActorRef[Any]:
    """On the scheduler's thread: the process's one ref. For a hosted actor, the actor's own."""
    server = _proxied(state)
    if isinstance(server, HostedActor) and hasattr(server, "actor"):
        return server.actor.ref
    if state.ties is not None and state.ties.actor_ref is not None and state.alive:
        return state.ties.actor_ref
    stopped = threading.Event()
    ref = LightProcess(_Inbox(state), stopped).ref(functools.partial(_proxied, state))
    if state.alive:
        requests.begin_join(CallbackReply(stopped.set), state)
        state.tied().actor_ref = ref
    else:
        stopped.set()
    return ref


def _proxied(state: ProcessState) -> object:
    """The server. A function process has none, so its proxy sees no attributes."""
    ties = state.ties
    return object() if ties is None or ties.server is None else ties.server


class _Future(pykka.ThreadingFuture[Any]):
    def get(self, *, timeout: float | None = None) -> Any:
        if running_scheduler() is None:
            return super().get(timeout=timeout)
        try:
            return super().get(timeout=0)
        except pykka.Timeout:
            raise Deadlock(
                "waiting on a pykka ref would stop every process; use `await ctx.call(...)`"
            ) from None


class LightProcess(Threadless):
    """What a ref to a process gives as its `actor_class`."""

    future_class = _Future


class _Asked(Reply[Any]):
    """Settles a pykka future. For a stop, the process's end is the answer."""

    __slots__ = ("_future", "_is_stop", "_state")

    def __init__(self, state: ProcessState, future: pykka.Future[Any], *, is_stop: bool) -> None:
        super().__init__()
        self._state = state
        self._future = future
        self._is_stop = is_stop

    def _notify(self) -> None:
        state, error = self._state, self.error
        state.scheduler.post(mailbox.withdraw, state, self)
        if error is None or self._is_stop:
            self._future.set(None if self._is_stop else self.value)
            return
        if not state.alive:
            dead = pykka.ActorDeadError(f"{state.describe()} stopped before handling the message")
            dead.__cause__, error = error, dead
        self._future.set_exception((type(error), error, error.__traceback__))


class _Inbox:
    """Turns what pykka puts in an inbox into what a process gets. It is never read."""

    def __init__(self, state: ProcessState) -> None:
        self._state = state

    def put(self, envelope: Envelope[Any], /) -> None:
        state, message, future = self._state, envelope.message, envelope.reply_to
        scheduler = state.scheduler
        # From a process it must not go round by the inbox, or its next send would overtake it.
        request: Callable[..., None] = (
            operator.call if scheduler.on_own_thread() else scheduler.request
        )
        if isinstance(message, _PROXY_MESSAGES):
            if not state.graceful:
                raise AttributeError(f"{state.describe()} is a function, and has no attributes")
            message = Invoke(functools.partial(_by_proxy, message))
        if is_stop(message):
            ended = Reply[Any]() if future is None else _Asked(state, future, is_stop=True)
            request(_begin_stop, ended, state)
        elif future is not None:
            asked = _Asked(state, future, is_stop=False)
            request(requests.begin_call, asked, state, message)
        elif scheduler.on_own_thread():
            mailbox.send(state, Cast(message) if state.graceful else message)
        else:
            room: ThreadReply[None] = ThreadReply()
            request(requests.begin_send, room, state, Cast(message) if state.graceful else message)
            if state.capacity is not None:
                room.wait(None)

    def get(self) -> Envelope[Any]:
        raise TypeError("a process reads its own mailbox")

    def empty(self) -> bool:
        return not mailbox.depth(self._state)


async def _by_proxy(message: Any, server: Server) -> Any:
    *path, name = message.attr_path
    owner = functools.reduce(getattr, path, server)
    if isinstance(message, messages.ProxySetAttr):
        return setattr(owner, name, message.value)
    value = getattr(owner, name)
    if isinstance(message, messages.ProxyCall):
        value = value(*message.args, **message.kwargs)
        return await value if inspect.iscoroutine(value) else value
    return value


def _begin_stop(ended: Reply[Any], state: ProcessState) -> None:
    """As in pykka, what was sent before the stop is handled first."""
    requests.begin_join(ended, state)
    if state.graceful:
        requests.begin_send(Reply(), state, Cast(Invoke(_leave)))
    elif state.alive:
        process.launch(process.prepare(state.scheduler, _stop_function, (state.pid,), None), None)


async def _leave(server: Server) -> None:
    raise Exit("normal")


async def _stop_function(ctx: Process, pid: Pid) -> None:
    # A function need not ever read its mailbox or heed a signal, so each step has a limit.
    state, clock = pid._state, ctx._scheduler.clock
    deadline = clock.monotonic() + _STOP_SECONDS
    await ctx.sleep(0)
    while state.alive and state.parked is not RECEIVING and clock.monotonic() < deadline:
        if state.last_message is NO_MESSAGE and not mailbox.depth(state):
            break
        await ctx.sleep(_POLL_SECONDS)
    ctx.exit(pid, "shutdown")
    with contextlib.suppress(ProcessExited, TimeoutError):
        await ctx.join(pid, _STOP_SECONDS)
    ctx.exit(pid, "kill")
