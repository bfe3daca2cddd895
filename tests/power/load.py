"""The work that is recorded. It notes each thing that leaves the engine, as soon as it has left.

Values are drawn at random, so an engine that has lost one cannot hide that by working it out again.
"""

import os

import aion_actors as aion
from tests.power.recording import note
from tests.saved import programs as saved
from tests.support import PATIENCE_SECONDS


def token():
    return os.urandom(8).hex()


@aion.activity
def draw() -> str:
    return token()


@aion.activity
def use(id: str, drawn: str) -> None:
    """It may begin only once the result of `draw` is on the disk."""
    if "POWER_LOG" in os.environ:
        note("drawn", id, drawn)


@aion.workflow
async def receipt(ctx) -> str:
    await ctx.sleep(0.001)
    return await ctx.run(draw)


class Basket(aion.Workflow):
    def __init__(self):
        self.items = []

    async def run(self, ctx, id: str, ballast: bytes):
        drawn = await ctx.run(draw)
        await ctx.run(use, id, drawn)
        while (item := await ctx.receive("add")) is not None:
            self.items.append(item)
        return {"drawn": drawn, "items": self.items, "receipt": await ctx.spawn(receipt)}

    @aion.update
    async def put(self, ctx, item: str) -> None:
        self.items.append(item)


def open_engine(path, **options):
    return aion.Engine(path, [Basket, receipt, *saved.WORKFLOWS], shutdown_grace=0, **options)


def start(verbs, ballast_bytes=0):
    id = f"basket-{token()}"
    run = verbs.start(Basket, id, os.urandom(ballast_bytes), id=id)
    note("started", id)
    return run


def add(run):
    run.signal("add", item := token())
    note("item", run.id, item)


def finish(run):
    run.signal("add", None)
    note("closed", run.id)
    note("result", run.id, run.result(PATIENCE_SECONDS))


def work(verbs, chance, runs, ballast_bytes=6000):
    """Leaves some of its runs open."""
    waiting = []
    for _ in range(runs):
        waiting.append(start(verbs, chance.randrange(ballast_bytes)))
        add(chance.choice(waiting))
        (run := chance.choice(waiting)).update(Basket.put, item := token())
        note("item", run.id, item)
        if chance.random() < 0.6:
            finish(waiting.pop(chance.randrange(len(waiting))))
