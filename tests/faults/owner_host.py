"""A program that owns a folder, to be frozen. It can freeze itself in the middle of a write."""

import os
import signal
import sys
import threading
from pathlib import Path

import aion_actors as aion
from tests.faults.hosts import say


class Tally(aion.Workflow):
    async def run(self, ctx):
        return await ctx.receive("go")

    @aion.update
    async def wait(self, ctx):
        await ctx.sleep("1h")


if __name__ == "__main__":
    with aion.Engine(Path(sys.argv[1]) / "store", [Tally]) as engine:
        engine.start(Tally, id="tally")
        say(ready=True)
        if sys.argv[2:]:
            signal.signal(
                signal.SIGUSR1,
                lambda *_: engine._endpoint.store.inner._environment._locks.as_writer(
                    lambda: (say(writing=True), os.kill(os.getpid(), signal.SIGSTOP))
                ),
            )
            say(armed=True)
        threading.Event().wait()
