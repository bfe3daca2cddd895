"""One life of an engine, among whose activities one may end the whole process."""

import asyncio
import ctypes
import os
import resource
import signal
import sys
import threading
import time
from pathlib import Path

import aion_actors as aion
from aion_actors.core import quarantine
from tests.faults.hosts import say
from tests.support import wait_for

FOLDER = Path(sys.argv[1])
DEATHS = {
    "exit": lambda: os._exit(9),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "segfault": lambda: ctypes.string_at(0),
}
NEIGHBOURS = ["before", "after"]

running = set()
verdict = threading.Event()


@aion.activity
def resize(death: str) -> str:
    if (FOLDER / "fixed").exists():
        return "resized"
    with (FOLDER / "starts").open("a") as starts:
        starts.write(".")
    DEATHS[death]()
    raise AssertionError("it survived")


@aion.activity
async def outlasts() -> str:
    while not verdict.is_set():
        await asyncio.sleep(0.005)
    return "innocent"


@aion.activity
def brief(number: int) -> int:
    running.add(number)
    say(**{f"together {len(running)}": True})
    time.sleep(0.003)
    running.remove(number)
    return number


@aion.workflow
async def lethal(ctx: aion.Context, death: str) -> str:
    await ctx.receive("go")
    return await ctx.run(resize, death)


@aion.workflow
async def neighbour(ctx: aion.Context) -> str:
    return await ctx.run(outlasts)


@aion.workflow
async def backlog(ctx: aion.Context, size: int) -> int:
    return sum(await ctx.map(brief, range(size)))


def open_engine(**settings):
    return aion.Engine(FOLDER / "store", [lethal, neighbour, backlog], **settings)


def poisoned(death, limit):
    """The neighbours' activities last until the lethal run has stalled."""
    with open_engine(max_activity_crashes=int(limit)) as engine:
        runs = [engine.start(neighbour, id="before"), engine.start(lethal, death, id="lethal")]
        runs.append(engine.start(neighbour, id="after"))
        wait_for(lambda: len(runs[2].history()) >= 3)
        runs[1].signal("go", key="once")
        try:
            runs[1].result()
        except aion.WorkflowStalled as stalled:
            say(reason=stalled.reason)
        verdict.set()
        say(results=[engine.get(id).result() for id in NEIGHBOURS])


def retried():
    (FOLDER / "fixed").touch()
    with open_engine() as engine:
        say(result=engine.get("lethal").retry().result())


def loaded(size, stop_after):
    """Killed, from a thread that is no activity's, once so many more activities have ended."""
    with open_engine() as engine, engine.subscribe("backlog", capacity=100_000) as happenings:
        run, left = engine.start(backlog, int(size), id="backlog"), int(stop_after)
        while left:
            left -= isinstance(happenings.get(), aion.events.ActivityCompleted)
        if int(stop_after):
            DEATHS["kill"]()
        say(result=run.result())
        say(isolated=sum(isinstance(each, aion.events.ActivityIsolated) for each in run.history()))


def patient():
    """Two endless activities, killed as soon as both have been started again."""
    with open_engine() as engine:
        runs = [engine.start(neighbour, id=id) for id in NEIGHBOURS]
        lives = len(list(FOLDER.glob("life*"))) + 1
        (FOLDER / f"life{lives}").touch()
        for run in runs:
            wait_for(lambda run=run: starts_of(run) >= lives)
        say(result=engine.start(backlog, 3).result())
        DEATHS["kill"]()


def starts_of(run):
    return sum(isinstance(each, aion.events.ActivityStarted) for each in run.history())


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    quarantine._PATIENCE_SECONDS = 0.01 if sys.argv[2] == "patient" else 0.25
    globals()[sys.argv[2]](*sys.argv[3:])
