"""What encryption costs: workflows of 3 activities on two folders, of which one has a key."""

from __future__ import annotations

import statistics
from pathlib import Path

import aion_actors as aion
from aion_actors.bench.aion_durable import async_steps, def_steps
from aion_actors.bench.job import Figures, Job, Stopwatch, check, in_flight

ROUND = 500


async def encrypted(job: Job) -> Figures:
    """The two take turns, so that a change in the machine's speed falls on both."""
    workflow, count = def_steps if job.activity == "def" else async_steps, min(job.size, ROUND)

    async def seconds(engine: aion.Engine) -> float:
        async def one(number: int) -> None:
            check(await (await engine.aio.start(workflow, number, 3)).result(), number + 3)

        watch = Stopwatch()
        await in_flight(one, range(count))
        return watch.seconds()

    keys = [aion.generate_key()]
    async with (
        aion.Engine(Path(job.folder, "plain.aion"), [workflow]) as plain,
        aion.Engine(Path(job.folder, "sealed.aion"), [workflow], encryption_keys=keys) as sealed,
    ):
        pairs = [(await seconds(plain), await seconds(sealed)) for _ in range(job.size // count)]
    return {
        "rate": statistics.median(count / ours for _, ours in pairs),
        "share": statistics.median(100 * without / ours for without, ours in pairs),
    }
