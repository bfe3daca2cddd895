"""Programs that fork with an engine open."""

import asyncio
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from pathlib import Path

import aion_actors as aion
from tests.faults.hosts import say
from tests.support import wait_for, wait_for_event

FOLDER = Path(sys.argv[1])


@aion.activity
def on_thread() -> int:
    return os.getpid()


@aion.activity
async def on_loop() -> int:
    return os.getpid()


@aion.activity(executor="process")
def in_worker() -> int:
    return os.getpid()


def try_client(client):
    say(in_child=outcome(lambda: client.start(steps)))


@aion.activity
def uses_multiprocessing() -> int:
    context = multiprocessing.get_context("fork")
    child = context.Process(target=try_client, args=(aion.current_activity().client,))
    child.start()
    child.join()
    with context.Pool(2) as pool:
        return sum(pool.map(abs, [-3, -4]))


@aion.activity
def child_exits() -> int:
    return exit_code(pid) if (pid := os.fork()) else sys.exit(7)


@aion.activity
def child_returns() -> int:
    return exit_code(pid) + 7 if (pid := os.fork()) else 0


@aion.activity
async def async_child_returns() -> int:
    return child_returns()


@aion.workflow
async def runs(ctx: aion.Context, activity: str) -> int:
    return await ctx.run(globals()[activity])


@aion.workflow
async def steps(ctx: aion.Context) -> list[int]:
    return [await ctx.run(each) for each in (on_thread, on_loop, in_worker)]


@aion.workflow
async def waits(ctx: aion.Context) -> str:
    try:
        return await ctx.receive("go")
    finally:
        say(**{f"unwound in {os.getpid()}": True})


class Echo(aion.Server):
    async def handle_call(self, ctx, message):
        return message


def exit_code(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def outcome(use):
    try:
        return f"returned {use()!r}"
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def open_engine(name="store"):
    return aion.Engine(FOLDER / name, [runs, steps, waits], activity_processes=1)


def warm_up(engine):
    """Have every kind of thread and worker running, and a run parked."""
    run = engine.start(waits, id="waits")
    return run, engine.start(steps).result()


def child_uses():
    gate = threading.Event()
    with open_engine() as engine, aion.Runtime() as runtime:
        bus = aion.EventBus()
        bus.on("event", lambda _: gate.wait())
        ack = bus.start().emit("event")
        subscription, server = engine.subscribe(), runtime.spawn(Echo)
        run, _ = warm_up(engine)
        uses = {
            "start": lambda: engine.start(steps),
            "aio.start": lambda: asyncio.run(engine.aio.start(steps)),
            "get": lambda: engine.get("waits"),
            "list": lambda: list(engine.list()),
            "subscribe": engine.subscribe,
            "signal": lambda: run.signal("go", "child"),
            "result": run.result,
            "status": run.status,
            "history": run.history,
            "subscription.get": subscription.get,
            "subscription loop": lambda: list(subscription),
            "subscription async loop": lambda: asyncio.run(subscription.__anext__()),
            "spawn": lambda: runtime.spawn(Echo),
            "send": lambda: runtime.send(server, 1),
            "call": lambda: runtime.call(server, 1),
            "join": lambda: runtime.join(server),
            "alive": lambda: runtime.alive(server),
            "whereis": lambda: runtime.whereis("name"),
            "supervise": lambda: runtime.supervise(aion.Supervisor([])),
            "emit": lambda: bus.emit("event"),
            "try_emit": lambda: bus.try_emit("event"),
            "emit_wait": lambda: asyncio.run(bus.emit_wait("event")),
            "ack": ack.get,
        }
        if pid := os.fork():
            say(code=exit_code(pid), call=runtime.call(server, 1))
            gate.set()
            say(ack=ack.get())
        else:
            say(outcomes={name: outcome(use) for name, use in uses.items()})
        subscription.close()
        bus.stop()


def child_leaves(how):
    engine = open_engine()
    engine.runtime.supervise(aion.Supervisor([aion.Child("echo", Echo)]))
    run, before = warm_up(engine)
    if not (pid := os.fork()):
        if how == "with":
            with engine, engine.runtime:
                return
        if how == "reopening":
            with open_engine("another") as own:
                say(own=own.start(runs, "on_thread").result() == os.getpid())
        if how == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        return
    say(code=exit_code(pid), child=pid, same_workers=engine.start(steps).result() == before)
    run.signal("go", "parent")
    say(result=run.result())
    engine.close()


def child_outlives():
    engine = open_engine()
    _, pids = warm_up(engine)
    if os.fork():
        say(worker=pids[2])
        os.kill(os.getpid(), signal.SIGKILL)
    wait_for((FOLDER / "reopen").exists)
    with open_engine() as engine:
        engine.get("waits").signal("go", "child")
        wait_for_event(engine.get("waits"), aion.events.WorkflowCompleted)
        say(result=engine.get("waits").result())


def activity_forks(activity):
    with open_engine() as engine:
        say(result=engine.start(runs, activity).result())
        say(after=engine.start(steps).result()[:2] == [os.getpid()] * 2)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)
    globals()[sys.argv[2]](*sys.argv[3:])
