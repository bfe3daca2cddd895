"""Waits on another process that a thread and a process make in the same way."""

from __future__ import annotations

from typing import Any

from aion_actors.model.errors import Deadlock, ProcessExited
from aion_actors.runtime import exits, mailbox
from aion_actors.runtime.alarms import Alarm
from aion_actors.runtime.messages import Call
from aion_actors.runtime.replies import Reply
from aion_actors.runtime.state import Address, Pid, ProcessHost, ProcessState


def begin_call(reply: Reply[Any], target: ProcessState, message: object) -> None:
    """Send a call. `reply` gets the answer, or the error if the target ends first."""
    if not target.alive:
        reply.fail(ProcessExited(f"{target.describe()} is not running", "noproc"))
        return
    target.owe(reply, is_join=False)
    if target.capacity is None:
        mailbox.deliver(target, Call(message, reply))
    else:
        mailbox.send_when_room(target, Call(message, reply), reply, acknowledge=False)


def begin_join(reply: Reply[Any], target: ProcessState) -> None:
    """Settle `reply` when the target has ended."""
    if target.alive or target in target.scheduler.processes:
        target.owe(reply, is_join=True)
    else:
        exits.settle_dependent(target, reply, is_join=True)


def begin_init_wait(reply: Reply[Any], target: ProcessState) -> None:
    """Settle `reply` when a server's `init` has returned, and fail it if the server ends first."""
    if not target.alive:
        exits.settle_dependent(target, reply, is_join=False)
    elif (ties := target.tied()).initialised:
        reply.succeed(None)
    else:
        target.owe(reply, is_join=False)
        ties.awaiting_init += (reply,)


def begin_send(reply: Reply[None], target: ProcessState, message: object) -> None:
    """Settle `reply` once the message is in the target's mailbox."""
    mailbox.send_when_room(target, message, reply, acknowledge=True)


def refuse_cycle(caller: ProcessState, target: ProcessState) -> None:
    """Raise if the target is, or is waiting on, the caller."""
    chain = [caller, target]
    while target is not caller:
        calling = target.ties.calling if target.ties is not None else None
        if calling is None or calling[1].done:
            return
        if not target.alive or target.interrupt is not None:
            return  # It has been stopped, and is about to be taken out of that call.
        target = calling[0]
        chain.append(target)
    raise Deadlock("a cycle of calls: " + " -> ".join(state.describe() for state in chain))


class ScheduledSend:
    """A message that `send_after` will send."""

    __slots__ = ("_alarm", "_cancelled", "_message", "_scheduler", "_to")

    def __init__(self, scheduler: ProcessHost, to: Address, message: object) -> None:
        if not isinstance(to, str):
            scheduler.resolve(to)
        self._scheduler = scheduler
        self._to = to
        self._message = message
        self._alarm: Alarm | None = None
        self._cancelled = False

    def cancel(self) -> None:
        """Do not send it, unless that has happened. Any thread may call this."""
        self._cancelled = True
        self._scheduler.post(lambda: self._scheduler.alarms.cancel(self._alarm))

    def _arm(self, due: float) -> None:
        self._alarm = self._scheduler.alarms.at(due, self._send)

    def _send(self) -> None:
        # A name is looked up now, so the message reaches a process that has been restarted.
        to = self._to
        target = to._state if isinstance(to, Pid) else self._scheduler.names.get(to)
        if target is not None and not self._cancelled:
            begin_send(Reply(), target, self._message)
