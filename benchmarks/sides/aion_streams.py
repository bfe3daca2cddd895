"""One activity writes to a stream, and a client in another process reads it.

Each item holds the time of its write, by the monotonic clock, which the two processes share.
"""

from __future__ import annotations

import json
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

import aion_actors as aion
from aion_actors.bench.job import Figures, Job, check

# About 50 items a second, as from a model.
TOKEN_SECONDS = 0.02
SILENCE_SECONDS = 1.0
ITEMS_AFTER_SILENCE = 5


@aion.activity
def write(name: str, count: int, pause_seconds: float) -> None:
    """The pauses vary, so as to match no poll."""
    out, draw = aion.current_activity().stream(name), random.Random(0)
    for number in range(count):
        if pause_seconds:
            time.sleep(pause_seconds * draw.uniform(0.5, 1.5))
        out.write([number, time.monotonic()])


@aion.workflow
async def writer(ctx: aion.Context, count: int, pause_seconds: float) -> None:
    await ctx.run(write, "warm", 1, 0)
    await ctx.receive("go")
    await ctx.run(write, "timed", count, pause_seconds)


def _read(store: str, workflow_id: str) -> None:
    """Print each item's offset and number, and the times at which it was written and read."""
    with aion.Client(store) as client:
        run = client.get(workflow_id)
        next(run.stream("warm"))
        run.signal("go")
        read = [(item.offset, *item.value, time.monotonic()) for item in run.stream("timed")]
    print(json.dumps(read))


def _times(job: Job, count: int, pause_seconds: float) -> list[tuple[float, float]]:
    store = job.address or Path(job.folder, "bench.aion")
    with aion.Engine(store, [writer]) as engine:
        run = engine.start(writer, count, pause_seconds)
        read = json.loads(subprocess.check_output([sys.executable, "-m", __name__, store, run.id]))
        run.result()
    check([each[:2] for each in read], [[number + 1, number] for number in range(count)])
    return [(written, seen) for _, _, written, seen in read]


def stream_rate(job: Job) -> Figures:
    """Timed from the first write until the reader has the last item."""
    times = _times(job, job.size, 0)
    return {"rate": job.size / (times[-1][1] - times[0][0])}


def stream_delay(job: Job) -> Figures:
    def median_ms(count: int, pause_seconds: float) -> float:
        times = _times(job, count, pause_seconds)
        return statistics.median(seen - written for written, seen in times) * 1000

    return {
        "ms": median_ms(job.size, TOKEN_SECONDS),
        "silent_ms": median_ms(ITEMS_AFTER_SILENCE, job.seconds(SILENCE_SECONDS)),
    }


if __name__ == "__main__":
    _read(*sys.argv[1:])
