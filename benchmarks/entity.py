"""What an entity's past costs it: ``python -m benchmarks.entity [--scale 0.1]``.

An entity handles so many casts. Then it is woken from hibernation by a query after each of 200
more, so that every distance from a snapshot counts.
"""

from __future__ import annotations

import argparse
import asyncio
import statistics
import tempfile
import time
from pathlib import Path

import aion_actors as aion
from benchmarks.core import IN_FLIGHT, check

WAKES = 200


class Counter(aion.Entity):
    state: int

    async def init(self, ctx: aion.Context) -> None:
        self.state = 0

    async def handle_cast(self, ctx: aion.Context, message: int) -> None:
        self.state += message

    @aion.query
    def total(self) -> int:
        return self.state


async def feed(store: Path, count: int) -> None:
    remaining = iter(range(count))
    async with aion.Engine(store, [Counter]) as engine:
        counter = engine.aio.entity(Counter, "one")

        async def caller() -> None:
            for _ in remaining:
                await counter.cast(1)

        await asyncio.gather(*(caller() for _ in range(IN_FLIGHT)))


def measure(count: int, parent: Path | None) -> str:
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        store = Path(folder, "bench.aion")
        asyncio.run(feed(store, count))
        seconds, lengths = [], []
        with aion.Engine(store, [Counter], hibernate_after=0) as engine:
            counter = engine.entity(Counter, "one")
            for more in range(1, WAKES + 1):
                counter.cast(1)
                run = engine.get(counter.id)
                while run.pid is not None:
                    time.sleep(0.0005)
                began = time.perf_counter()
                check(counter.query(Counter.total) == count + more)
                seconds.append(time.perf_counter() - began)
                lengths.append(len(run.history()))
        size = (store / "data.mdb").stat().st_size
    wake = statistics.median(seconds) * 1000
    return f"wake {wake:.2f} ms, history at most {max(lengths)} events, file {size // 1024} KiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the larger count")
    parser.add_argument("--folder", type=Path, help="on the disk to measure (default: temporary)")
    options = parser.parse_args()
    for count in (100, max(1, round(100_000 * options.scale))):
        print(f"entity after {count:>7,} messages: {measure(count, options.folder)}", flush=True)


if __name__ == "__main__":
    main()
