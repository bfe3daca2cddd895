"""Awaiting a thread's future, from an asyncio task or from a process."""

from __future__ import annotations

import asyncio
import contextlib
from concurrent.futures import Future
from typing import Any

from aion_actors.runtime.coroutines import give_way, park
from aion_actors.runtime.replies import ProcessReply
from aion_actors.runtime.scheduler import running_scheduler


async def spend_reduction() -> None:
    """For a wait that was over at once: in a process, give way if that has happened too often."""
    scheduler = running_scheduler()
    if scheduler is not None:
        scheduler.budget -= 1
        if scheduler.budget <= 0:
            await give_way()


async def until_done(future: Future[Any]) -> None:
    """Return once `future` is done. Giving up on the wait leaves the future alone."""
    if future.done():
        await spend_reduction()
        return
    scheduler = running_scheduler()
    if scheduler is not None and (state := scheduler.current) is not None:
        reply = ProcessReply(state)
        future.add_done_callback(lambda _: scheduler.post(reply.succeed, None))
        while not reply.done:
            state.parked = "future"
            await park()
        return
    loop, done = asyncio.get_running_loop(), asyncio.Event()

    def tell(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(done.set)

    future.add_done_callback(tell)
    await done.wait()
