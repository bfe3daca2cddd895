"""Small processes, and ways of watching them, that the runtime's tests share."""

import threading
from concurrent.futures import Future

import pytest

import aion_actors as aion
from tests.support import PATIENCE_SECONDS, wait_for


async def idle(ctx):
    """Never takes a message."""
    await ctx.receive(())


async def returns(ctx, value=None):
    return value


async def exits_with(ctx, reason):
    raise aion.Exit(reason)


async def obeys(ctx):
    """Returns what its first message, an async function, returns."""
    return await (await ctx.receive())(ctx)


class Obedient(aion.Server):
    """Runs the async functions that it is sent, echoes other calls, and keeps a log."""

    async def init(self, ctx, log=None, trap_exit=False):
        self.log = [] if log is None else log
        ctx.trap_exit = trap_exit

    async def handle_call(self, ctx, message):
        return await message(ctx) if callable(message) else message

    async def handle_cast(self, ctx, message):
        if callable(message):
            await message(ctx)
        else:
            self.log.append(("cast", message))

    async def handle_info(self, ctx, message):
        self.log.append(("info", message))

    async def terminate(self, ctx, reason):
        await ctx.sleep(0)
        self.log.append(("terminate", reason))


async def settle(ctx):
    """Let the other processes get as far as they can."""
    for _ in range(10):
        await ctx.sleep(0)


async def drain(ctx):
    """Every message that has come once the others have settled."""
    await settle(ctx)
    messages = []
    while True:
        try:
            messages.append(await ctx.receive(timeout=0))
        except TimeoutError:
            return messages


def reason_of(runtime, pid):
    with pytest.raises(aion.ProcessExited) as raised:
        runtime.join(pid, PATIENCE_SECONDS)
    return raised.value.reason


def info_of(runtime, pid):
    return next(info for info in runtime.processes() if info.pid is pid)


def parked(runtime, pid, waiting="receive"):
    wait_for(lambda: info_of(runtime, pid).waiting == waiting)
    return pid


def in_thread(function, *args):
    future = Future()

    def work():
        try:
            future.set_result(function(*args))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future
