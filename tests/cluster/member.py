"""A node or a client under load, as a program: ``member URL ROLE NUMBER PIPE``.

SIGUSR1 ends its load, SIGUSR2 logs what its threads are doing, and SIGTERM closes it in good order.
"""

import contextlib
import faulthandler
import itertools
import logging
import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

import aion_actors as aion
from tests.faults import kill_load

_WORKERS_APART = 10_000


@aion.activity
def linger(gate: str) -> int:
    Path(f"{gate}-{os.getpid()}").touch()
    while not Path(gate).exists():
        time.sleep(0.02)
    return os.getpid()


@aion.workflow
async def witness(ctx, gate: str) -> int:
    return await ctx.run(linger, gate)


@aion.workflow
async def tick(ctx) -> int:
    return await ctx.run(kill_load.charge, 1)


class Persistent:
    """Repeats a call that is said to have recorded nothing. If that was untrue, it shows twice."""

    def __init__(self, handle):
        self._handle = handle

    def __getattr__(self, name):
        def call(*args, **keywords):
            while True:
                try:
                    value = getattr(self._handle, name)(*args, **keywords)
                except (aion.CommitInDoubt, aion.StoreDamaged):
                    raise
                except aion.StoreError:
                    time.sleep(0.05)
                else:
                    return Persistent(value) if name in ("start", "entity") else value

        return call


def put_load(verbs, number, report, resting):
    """A step whose fate is unknown ends its worker, as a kill would, and another begins."""
    for worker in itertools.count(number, _WORKERS_APART):
        report("worker", worker)
        with contextlib.suppress(aion.CommitInDoubt, aion.NoEngine):
            for _ in kill_load.work(Persistent(verbs), worker):
                report("acknowledged", worker)
                report("step")
                if resting.is_set():
                    return


def main(url, role, number, pipe):
    number, parent, resting = int(number), os.getppid(), threading.Event()
    leaving = []
    faulthandler.register(signal.SIGUSR2)
    signal.signal(signal.SIGUSR1, lambda *_: resting.set())
    signal.signal(signal.SIGTERM, lambda *_: leaving.append(True))
    logging.basicConfig(
        level=logging.INFO, format=f"%(levelname)s %(asctime)s {number} %(message)s"
    )

    def report(what, who=number):
        os.write(int(pipe), f"{who} {what} {time.monotonic()}\n".encode())

    def work():
        try:
            put_load(verbs, number, report, resting)
            report("resting")
        except aion.Closed:
            pass
        except BaseException:
            traceback.print_exc()
            report("failure")

    workflows = [*kill_load.WORKFLOWS, witness, tick]
    if role == "client":
        verbs = aion.Client(url)
    else:
        verbs = aion.Engine(url, workflows, continue_after_events=40, shutdown_grace=2)
    with verbs:
        report("open")
        worker = threading.Thread(target=work, daemon=True)
        worker.start()
        while not leaving:
            if os.getppid() != parent:
                os._exit(1)
            time.sleep(0.05)
    worker.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
