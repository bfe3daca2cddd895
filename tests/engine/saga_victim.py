"""A saga that is cancelled twice after BOUNDARY steps, and dies once in each of its undo steps.

``python -m tests.engine.saga_victim FOLDER BOUNDARY``
"""

import os
import signal
import sys
from pathlib import Path

import aion_actors as aion

folder, boundary = Path(sys.argv[1]), int(sys.argv[2])


@aion.activity
def step(name):
    with (folder / "calls").open("a") as calls:
        print(name, file=calls)
    if name.startswith("undo"):
        aion.current_activity().client.get("job").cancel()
        if (folder / "calls").read_text().split().count(name) == 1:
            os.kill(os.getpid(), signal.SIGKILL)


@aion.activity
def checkpoint(steps_taken):
    if steps_taken == boundary:
        aion.current_activity().client.get("job").cancel()


@aion.workflow
async def job(ctx):
    async with ctx.saga() as saga:
        for number in range(3):
            await ctx.run(step, f"do{number}")
            saga.undo(step, f"undo{number}")
            await ctx.run(checkpoint, number + 1)


with aion.Engine(folder / "store", [job]) as engine:
    try:
        engine.start(job, id="job").result()
    except aion.WorkflowFailed as error:
        print(error.status)
