"""An unmodified pykka actor as a process: it keeps its thread, and this server stands for it."""

from __future__ import annotations

from typing import Any

import pykka

from aion_actors.runtime import exits, requests
from aion_actors.runtime.dirty import ThreadPool
from aion_actors.runtime.messages import Refusal
from aion_actors.runtime.process import Process
from aion_actors.runtime.replies import CallbackReply, ProcessReply, Reply
from aion_actors.runtime.server import Server
from aion_actors.runtime.state import Stopping
from aion_actors.runtime.threads import WatchedActor


class HostedActor(Server):
    """Hands over one message at a time, so the mailbox's depth and capacity mean what they say.

    A call is an `ask`, and any other message a `tell`. Each of the two ends when the other does.
    """

    async def init(self, ctx: Process, kind: type[pykka.ThreadingActor], *args: object) -> None:
        self._ctx = ctx
        self._ended = ProcessReply(ctx._state)
        ctx._state.label = kind.__qualname__
        self.actor = WatchedActor(await _construct(ctx, kind, args), self._thread_ended)
        # After a kill there is no `terminate` to stop the actor.
        requests.begin_join(CallbackReply(self.actor.halt), ctx._state)
        # Ahead of a stop from `on_start`, so that such a start always counts as a good one.
        self._ask(self.actor.PING)
        self.actor.start()
        await self._answer()

    async def handle_call(self, ctx: Process, message: Any) -> Any:
        self._ask(message)
        answer = await self._answer()
        return answer.value if answer.error is None else Refusal(answer.error)

    async def handle_cast(self, ctx: Process, message: Any) -> None:
        self.actor.tell(message)
        self._ask(self.actor.PING)
        await self._answer()

    handle_info = handle_cast

    async def terminate(self, ctx: Process, reason: Any) -> None:
        self.actor.stop()
        await ctx._park_until(self._ended, "stopping its actor", None)

    def _ask(self, message: object) -> None:
        reply = self._reply = ProcessReply(self._ctx._state)
        post = self._ctx._scheduler.post

        def answered(value: object, error: BaseException | None) -> None:
            if error is None:
                post(reply.succeed, value)
            elif self.actor.ref.is_alive():  # Otherwise `_follow` gives the real reason.
                post(reply.fail, error)

        self.actor.ask(message, answered)

    async def _answer(self) -> Reply[Any]:
        await self._ctx._park_until(self._reply, "its actor", None)
        if isinstance(self._reply.error, Stopping):
            raise self._reply.error
        return self._reply

    def _thread_ended(self, error: BaseException | None) -> None:
        self._ctx._scheduler.post(self._follow, "normal" if error is None else error)

    def _follow(self, reason: object) -> None:
        state = self._ctx._state
        self._ended.succeed(None)
        if state.alive and state.stopping is None:
            if isinstance(reason, BaseException):
                exits.report_crash(state, reason)
            # Not an interrupt, which would lose an answer that the actor gave before it ended.
            exits.ask_to_stop(state, reason)
            self._reply.fail(Stopping(reason))


async def _construct(ctx: Process, kind: type, args: tuple[object, ...]) -> Any:
    """On a thread of its own: the supervisor waits for this, and the shared pool may be full."""
    reply, pool = ProcessReply(ctx._state), ThreadPool(ctx._scheduler, "aion-pykka", 1)
    pool.run(lambda: kind(*args), reply.settle)
    pool.close()
    await ctx._park_until(reply, "making its actor", None)
    return reply.outcome()
