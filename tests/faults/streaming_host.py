"""An engine whose activity writes numbers until its process is killed, or up to a count."""

import itertools
import sys
import time

import aion_actors as aion


@aion.activity
def count() -> None:
    limit, out = int(sys.argv[3]), aion.current_activity().stream("out")
    for number in range(limit) if limit else itertools.count():
        out.write(number)
        time.sleep(0 if limit else 0.001)


@aion.workflow
async def counting(ctx: aion.Context) -> None:
    ctx.stream("out").write("first")
    await ctx.run(count)
    ctx.stream("out").write("last")


if __name__ == "__main__":
    with aion.Engine(sys.argv[2], [counting]) as engine:
        engine.get("a").result()
