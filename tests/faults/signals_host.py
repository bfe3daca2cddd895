"""A program with a sleeping run and an activity that will not stop, to be sent signals."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import uvicorn

import aion_actors as aion
from tests.faults.hosts import say
from tests.support import kinds, wait_for, wait_for_event

FOLDER = Path(sys.argv[1])


def may_finish():
    say(working=os.getpid())
    return (FOLDER / "finish").exists()


@aion.activity
def on_thread() -> str:
    if not may_finish():
        threading.Event().wait()
    return "done"


@aion.activity
async def on_loop() -> str:
    while not may_finish():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
    return "done"


@aion.activity
async def to_thread() -> str:
    return await asyncio.to_thread(on_thread)


@aion.activity(executor="process")
def in_worker() -> str:
    return on_thread()


@aion.activity
def undo() -> None:
    say(undone=True)


@aion.workflow
async def works(ctx: aion.Context, activity: str) -> str:
    async with ctx.saga() as saga:
        saga.undo(undo)
        return await ctx.run(globals()[activity])


@aion.workflow
async def sleeps(ctx: aion.Context) -> str:
    try:
        await ctx.race(ctx.sleep("1h"), ctx.receive("wake"))
    except BaseException:
        await ctx.run(undo)
        raise
    return "woke"


@contextlib.asynccontextmanager
async def lifespan():
    yield
    say(lifespan_left=True)


def open_engine(grace=0.1):
    return aion.Engine(FOLDER / "store", [works, sleeps], lifespan, shutdown_grace=grace)


def begin(engine, activity):
    wait_for_event(engine.start(sleeps, id="sleeps"), aion.events.TimerStarted)
    engine.start(works, activity, id="works")
    say(ready=True)


def in_with(activity):
    with open_engine() as engine:
        begin(engine, activity)
        engine.get("sleeps").result()


def left_to_atexit(activity):
    engine = open_engine()
    begin(engine, activity)
    engine.get("sleeps").result()


def in_asyncio(activity):
    async def main():
        async with open_engine() as engine:
            await asyncio.to_thread(begin, engine, activity)
            waiting = asyncio.create_task((await engine.aio.get("sleeps")).result())
            # An idle loop can sleep through Ctrl-C.
            while not waiting.done():
                await asyncio.wait([waiting], timeout=0.1)

    asyncio.run(main())


def with_long_grace(activity):
    def tell_when_draining(engine):
        wait_for(lambda: engine._node.workers.drained)
        say(draining=True)

    with open_engine("1h") as engine:
        threading.Thread(target=tell_when_draining, args=(engine,), daemon=True).start()
        begin(engine, activity)
        while True:
            time.sleep(1)


def in_uvicorn(activity):
    def handlers():
        return [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]

    async def app(scope, receive, send):
        await receive()
        if scope["type"] == "http":
            status = await (await scope["state"]["engine"].aio.get("sleeps")).status()
            await send({"type": "http.response.start", "status": 200})
            await send({"type": "http.response.body", "body": status.encode()})
            return
        theirs = handlers()
        async with open_engine() as engine:
            scope["state"]["engine"] = engine
            await asyncio.to_thread(begin, engine, activity)
            await send({"type": "lifespan.startup.complete"})
            await receive()
            kept = handlers() == theirs
        say(handlers_kept=kept and handlers() == theirs == [server.handle_exit] * 2)
        await send({"type": "lifespan.shutdown.complete"})

    with socket.create_server(("127.0.0.1", 0)) as listener:
        say(port=listener.getsockname()[1])
        server = uvicorn.Server(uvicorn.Config(app, lifespan="on", ws="none", access_log=False))
        server.run([listener])


def resume():
    (FOLDER / "finish").touch()
    with open_engine() as engine:
        runs = [engine.get("works"), engine.get("sleeps")]
        runs[1].signal("wake")
        say(results=[run.result() for run in runs], history=kinds(runs[0]))


if __name__ == "__main__":
    # A shell that ran the tests in the background has had them ignore Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    globals()[sys.argv[2]](*sys.argv[3:])
