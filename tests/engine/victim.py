"""A program for tests to kill and start again: ``python -m tests.engine.victim FOLDER JOB STAGE``.

At the stage "die" it starts the job and kills itself part-way. At "resume" it prints the outcome.
"""

import json
import os
import signal
import sys
from pathlib import Path

import aion_actors as aion
from aion_actors import events
from tests.engine.helpers import Collector
from tests.support import wait_for, wait_for_event

CUSTOMERS = {"ada", "bob", "cy", "dee", "eve", "flo", "gus", "hal"}

folder, job, stage = Path(sys.argv[1]), sys.argv[2], sys.argv[3]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@aion.activity
def step(name):
    current = aion.current_activity()
    with (folder / "calls").open("a") as calls:
        print(name, current.attempt, current.idempotency_key, file=calls)
    if name == "fatal" and stage == "die":
        die()
    return f"did {name}"


@aion.workflow
async def sequence(ctx):
    return [await ctx.run(step, name) for name in ("first", "fatal", "last")]


@aion.workflow
async def races(ctx):
    trace = []

    async def branch(name):
        for number in range(4):
            trace.append(await ctx.run(step, f"{name}{number}"))

    await ctx.gather(branch("left"), branch("right"))
    timer = ctx.timer(0.05)

    async def expiry():
        await ctx.wait_until(lambda: fired)

    async def watch():
        await timer
        fired.append(True)

    fired = []
    watching = ctx.task(watch())
    trace.append((await ctx.race(ctx.receive("go"), expiry()))[0])
    await watching
    ctx.on_query("trace", lambda: trace)
    await ctx.receive("finish")
    return trace


@aion.workflow
async def send_then_receive(ctx):
    await ctx.signal("sink", "add", "sent")
    received = await ctx.receive("add")
    await ctx.run(step, "fatal")
    return received


@aion.workflow
async def over_a_set(ctx):
    receipts = {name: await ctx.run(step, name) for name in CUSTOMERS}
    await ctx.run(step, "fatal")
    return receipts


def trace_of(run):
    try:
        return run.query("trace")
    except aion.UnknownQuery:
        return None


def begin(engine):
    engine.start(Collector, id="sink")
    run = engine.start(job, id="job")
    if job == "send_then_receive":
        wait_for_event(run, events.SignalSent)
        run.signal("add", "arrived")
    elif job == "races":
        wait_for_event(run, events.TimerStarted)
        run.signal("go")
        print(json.dumps(wait_for(lambda: trace_of(run))), flush=True)
        die()
    run.result()


def resume(engine):
    run = engine.get("job")
    if job == "races":
        run.signal("finish")
    try:
        outcome = {"result": run.result()}
    except aion.WorkflowStalled as stalled:
        outcome = {"stalled": stalled.reason}
    print(json.dumps({**outcome, "sink": engine.get("sink").query("seen")}))


def fork(engine):
    """Both stages make the same call, as a caller would who never had its answer."""
    original = engine.get("job")
    before = original.history()
    result = original.fork(before[4].seq, id="fork").result()
    print(json.dumps([result, original.history() == before, engine.count()]))


workflows = [sequence, races, send_then_receive, over_a_set, Collector]
with aion.Engine(folder / "store", workflows) as engine:
    if job == "fork":
        fork(engine)
    else:
        begin(engine) if stage == "die" else resume(engine)
