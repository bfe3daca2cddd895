"""The server behaviour: a generic loop around a few callbacks."""

from __future__ import annotations

import inspect
import logging
from typing import TYPE_CHECKING, Any

from aion_actors.model.errors import Exit, InvalidValue
from aion_actors.runtime import exits, mailbox
from aion_actors.runtime.coroutines import PARKED, Dropped, explain_missing_loop
from aion_actors.runtime.hooks import check_hooks
from aion_actors.runtime.messages import Call, Cast, Invoke, Refusal
from aion_actors.runtime.process import Process, ServerBase
from aion_actors.runtime.scheduler import ADVICE
from aion_actors.runtime.state import RECEIVING, Stopping

logger = logging.getLogger("aion_actors")

_HOOKS = {
    "init": "ctx, *args",
    "handle_call": "ctx, message",
    "handle_cast": "ctx, message",
    "handle_info": "ctx, message",
    "terminate": "ctx, reason",
}


class Server(ServerBase):
    """A process that handles one message at a time. Subclass it, and spawn the class.

    Every callback is an ``async def``, and one that raises ends the server. An exit signal
    interrupts a server at its current await. One that traps exits first finishes the message in
    hand if the signal is from its parent, and gets any other signal as an `Exited`. Its parent is
    the process that spawned it with a link, or else any thread. A stop never waits for the backlog.

    Raises:
        InvalidValue: When the class is defined, if a callback could never be called, as when it is
            misspelled or takes the wrong arguments. A method counts as a helper, and is left alone,
            if its name begins with ``_`` or the code beside the class mentions it. Workflows,
            entities and state machines are checked in the same way.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # Any server may be the base of another.
        check_hooks(cls, "a Server", _HOOKS, is_base=True)
        for name in _HOOKS:
            method = vars(cls).get(name)
            if (
                inspect.isfunction(method)
                and not inspect.iscoroutinefunction(inspect.unwrap(method))
                and not inspect.iscoroutinefunction(method)
            ):
                raise InvalidValue(f"{cls.__name__}.{name} must be an async def")

    if TYPE_CHECKING:
        # Each subclass chooses its own parameters.
        async def init(self, ctx: Process, *args: Any, **kwargs: Any) -> None: ...

    else:

        async def init(self, ctx):
            """Set up, with ``ctx`` and the arguments of ``spawn``. Messages wait meanwhile."""

    async def handle_call(self, ctx: Process, message: Any) -> Any:
        """Return the answer to a call's ``message``. ``ctx`` is the server's `Process`.

        Unless it is overridden, it raises ``NotImplementedError``, which crashes the server.
        """
        raise NotImplementedError(f"{type(self).__name__} got a call, and has no handle_call")

    async def handle_cast(self, ctx: Process, message: Any) -> None:
        """Act on a cast's ``message``. ``ctx`` is the server's `Process`.

        Unless it is overridden, it raises ``NotImplementedError``, which crashes the server.
        """
        raise NotImplementedError(f"{type(self).__name__} got a cast, and has no handle_cast")

    async def handle_info(self, ctx: Process, message: Any) -> None:
        """Act on a ``message`` that is no call or cast, such as a `Down` that ``ctx`` asked for.

        By default, it logs a warning.
        """
        logger.warning("%s has no handle_info for %s", ctx._state.describe(), exits.brief(message))

    async def terminate(self, ctx: Process, reason: Any) -> None:
        """Clean up before the server ends with ``reason``. It may await, and use ``ctx``.

        Once `init` has returned, this runs on every end but a kill.
        """

    @staticmethod
    async def _aion_serve(ctx: Process, kind: type[Server], args: tuple[object, ...]) -> None:
        """Run a server until something ends it."""
        state = ctx._state
        ties = state.tied()
        server = ties.server = kind()
        await server.init(ctx, *args)
        ties.initialised = True
        for reply in ties.awaiting_init:
            mailbox.withdraw(state, reply)
            reply.succeed(None)
        # A stop that came before the first step is now the loop's to act on.
        state.interrupt = None
        try:
            await _handle_messages(ctx, server)
        except Dropped:
            raise
        except BaseException as error:
            ending = explain_missing_loop(error, ADVICE)
            reason = ending.reason if isinstance(ending, Exit | Stopping) else ending
            if state.alive:
                # From here on, only a kill interrupts it.
                state.stopping = state.stopping or Stopping(reason)
                await server.terminate(ctx, reason)
            if ending is not error:
                raise ending from error
            raise


async def _handle_messages(ctx: Process, server: Server) -> None:
    state = ctx._state
    while True:
        waited = False
        while state.stopping is None and not (state.front or state.messages or state.skipped):
            state.parked, state.front, waited = RECEIVING, None, True
            await PARKED
        if state.stopping is not None:
            raise state.stopping
        if waited and state.front and state.capacity is None:
            # The message that woke it: with a new budget and none skipped, `receive` adds nothing.
            message = state.last_message = state.front.pop()
        else:
            message = await ctx.receive()
        kind = type(message)
        if kind is not Call and kind is not Cast:
            await server.handle_info(ctx, message)
        elif type(message.message) is Invoke:
            await _invoke(server, message)
        elif kind is Cast:
            await server.handle_cast(ctx, message.message)
        elif type(answer := await server.handle_call(ctx, message.message)) is Refusal:
            message.fail(answer.error)
        else:
            message.reply(answer)


async def _invoke(server: Server, message: Call | Cast) -> None:
    """As with pykka's proxies, an error goes to the caller; only without one is it a crash."""
    try:
        value = await message.message.function(server)
    except Exception as error:
        if isinstance(message, Cast) or isinstance(error, Exit):
            raise
        message.fail(error)
    else:
        if isinstance(message, Call):
            message.reply(value)
