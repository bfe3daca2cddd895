"""The messages that the runtime itself puts in mailboxes."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

import attrs

from aion_actors.runtime.replies import Reply
from aion_actors.runtime.state import Durable, Pid, Ref


@attrs.frozen
class Exited:
    """The message that an exit signal becomes, for a process that has set `Process.trap_exit`.

    Attributes:
        pid: Who sent it, or None for a thread. For a run, the handle or pid that was linked.
        reason: The exit reason.
    """

    pid: Pid | Durable | None
    reason: Any


@attrs.frozen
class Down:
    """The message that `Process.monitor` asks for: a process or a run has ended.

    Attributes:
        ref: The monitor.
        pid: The process. For a run or an unknown name, whatever ``monitor`` was given.
        reason: The exit reason, or ``"noproc"`` if there was nothing to monitor.
    """

    ref: Ref
    pid: Pid | Durable | str
    reason: Any


@attrs.define(eq=False)
class Call:
    """A call, as a function process receives it. A `Server` gets only the message.

    Attributes:
        message: What the caller sent.
    """

    message: Any
    _reply: Reply[Any] = attrs.field(repr=False)

    def reply(self, value: object) -> None:
        """Answer with ``value``. Only the first answer counts, and a late one is dropped."""
        self._reply.succeed(value)

    def fail(self, error: BaseException) -> None:
        """Answer by raising ``error`` in the caller."""
        self._reply.fail(error)


@attrs.define
class Cast:
    """A cast, as a function process receives it. A `Server` gets only the message.

    Attributes:
        message: What the sender cast.
    """

    message: Any


@attrs.frozen
class Invoke:
    """Inside a call or cast: has a server await `function(server)`, in place of its handler."""

    function: Callable[[Any], Awaitable[Any]]


@attrs.frozen
class Refusal:
    """Returned from `handle_call`: has `error` raised in the caller, and the server lives on."""

    error: BaseException


def is_reason(reason: object, word: str) -> bool:
    """Whether an exit reason is that word. Any value can be a reason, even one with an odd `==`."""
    return type(reason) is str and reason == word
