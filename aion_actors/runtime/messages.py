"""The messages that the runtime itself puts in mailboxes."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

import attrs

from aion_actors.runtime.replies import Reply
from aion_actors.runtime.state import Durable, Pid, Ref


@attrs.frozen
class Exited:
    """An exit signal, as a process that traps exits sees it.

    `pid` is None if a thread sent it. For a link to a run, it is the handle or pid that was linked.
    """

    pid: Pid | Durable | None
    reason: Any


@attrs.frozen
class Down:
    """A monitored process or run has ended.

    For an unknown name or a run, `pid` is whatever `monitor` was given.
    """

    ref: Ref
    pid: Pid | Durable | str
    reason: Any


@attrs.define(eq=False)
class Call:
    """What `call` sends. A `Server` unwraps it; a function process answers with `reply`."""

    message: Any
    _reply: Reply[Any] = attrs.field(repr=False)

    def reply(self, value: object) -> None:
        """Answer the caller. Only the first answer counts, and a late one is dropped."""
        self._reply.succeed(value)

    def fail(self, error: BaseException) -> None:
        """Answer by raising `error` in the caller."""
        self._reply.fail(error)


@attrs.define
class Cast:
    """What `cast` sends. A `Server` unwraps it."""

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
