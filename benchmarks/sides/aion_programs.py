"""What real programs meet: dataclass arguments, calls between processes, and the time to start.

Earlier commits run these too, so they use only the public API of the first release.
"""

from __future__ import annotations

import dataclasses
import random
import resource
import statistics
import subprocess
import sys
import time
import uuid
from pathlib import Path

import aion_actors as aion
from aion_actors.bench.aion_durable import child
from aion_actors.bench.job import IN_FLIGHT, Figures, Job, Stopwatch, check, in_flight

# An owner that polls does so less often the longer it has been idle, for about this long.
IDLE_SECONDS = 0.5
LISTED_RUNS = 20


@dataclasses.dataclass(frozen=True)
class Order:
    id: str
    customer: str
    items: list[str]
    cents: int
    steps_done: int = 0


@aion.activity
def on_a_thread(order: Order) -> Order:
    return dataclasses.replace(order, steps_done=order.steps_done + 1)


@aion.activity
async def on_the_loop(order: Order) -> Order:
    return dataclasses.replace(order, steps_done=order.steps_done + 1)


@aion.workflow
async def def_order(ctx: aion.Context, order: Order) -> Order:
    for _ in range(3):
        order = await ctx.run(on_a_thread, order)
    return order


@aion.workflow
async def async_order(ctx: aion.Context, order: Order) -> Order:
    for _ in range(3):
        order = await ctx.run(on_the_loop, order)
    return order


def _store(job: Job) -> Path:
    return Path(job.folder, "bench.aion")


async def orders(job: Job) -> Figures:
    """The ids are random UUIDs, which scatter over an index as consecutive ids do not."""
    workflow, draw = def_order if job.activity == "def" else async_order, random.Random(0)

    def make(count: int) -> list[Order]:
        ids = (f"order-{uuid.UUID(int=draw.getrandbits(128), version=4)}" for _ in range(count))
        return [Order(id, f"customer-{n}", ["book", "pen"], n) for n, id in enumerate(ids)]

    async def one(order: Order) -> None:
        run = await engine.aio.start(workflow, order, id=order.id)
        check(await run.result(), dataclasses.replace(order, steps_done=3))

    async with aion.Engine(_store(job), [workflow]) as engine:
        await in_flight(one, make(min(IN_FLIGHT, job.size)))
        timed = make(job.size)
        watch = Stopwatch()
        await in_flight(one, timed)
        return watch.rate(job.size)


class Total(aion.Entity):
    state: int

    async def init(self, ctx: aion.Context) -> None:
        self.state = 0

    async def handle_call(self, ctx: aion.Context, message: int) -> int:
        self.state += message
        return self.state


def _own(store: str, seconds: float) -> None:
    """Own `store` until standard input closes, then print how often idle threads wake a second."""
    with aion.Engine(store, [Total]) as engine:
        print(engine.is_owner, flush=True)
        sys.stdin.read()
        time.sleep(IDLE_SECONDS)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
        time.sleep(seconds)
        # One of the switches is this thread's own sleep.
        print(max(0, resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before - 1) / seconds)


def idle_call(job: Job) -> Figures:
    """Each call of an entity comes after a pause, whose length varies so as to match no poll."""
    command = [sys.executable, "-m", __name__, _store(job), str(job.seconds(3))]
    seconds, draw = [], random.Random(0)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        check(owner.stdout.readline(), b"True\n")
        with aion.Client(_store(job)) as client:
            total = client.entity(Total, "one")
            check(total.call(0), 0)
            for calls in range(1, job.size + 1):
                time.sleep(IDLE_SECONDS * draw.uniform(1, 1.2))
                watch = Stopwatch()
                check(total.call(1), calls)
                seconds.append(watch.seconds())
            wakes = float(owner.communicate()[0])
    check(owner.returncode, 0)
    return {"ms": statistics.median(seconds) * 1000, "wakes": wakes}


_TIMED_IMPORT = """
import time
began = time.perf_counter()
import aion_actors
print(time.perf_counter() - began, aion_actors.__file__)
"""


def _python(*arguments: str | Path) -> str:
    return subprocess.check_output([sys.executable, *arguments], text=True)


def import_time(job: Job) -> Figures:
    """The import alone, in a new interpreter. This process's own import has cached the bytecode."""
    seconds = []
    for _ in range(job.size):
        taken, path = _python("-c", _TIMED_IMPORT).strip().split(maxsplit=1)
        check(Path(path).resolve(), Path(aion.__file__).resolve())
        seconds.append(float(taken))
    return {"ms": statistics.median(seconds) * 1000}


def list_time(job: Job) -> Figures:
    """The whole command, from starting its interpreter until it exits, with no engine up."""
    ids = [f"listed-{number:02}" for number in range(LISTED_RUNS)]
    with aion.Engine(_store(job), [child]) as engine:
        for id in ids:
            check(engine.start(child, 1, id=id).result(), 2)

    def seconds() -> float:
        watch = Stopwatch()
        output = _python("-m", "aion_actors", "list", "--store", _store(job))
        taken = watch.seconds()
        check(sorted(word for word in output.split() if word in ids), ids)
        return taken

    seconds()  # Caches the command's bytecode.
    return {"ms": statistics.median(seconds() for _ in range(job.size)) * 1000}


if __name__ == "__main__":
    _own(sys.argv[1], float(sys.argv[2]))
