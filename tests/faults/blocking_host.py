"""A program whose one turn lasts until it is told to end, to be stopped and continued."""

import sys
import time
from pathlib import Path

import aion_actors as aion
from tests.faults.hosts import say

FOLDER = Path(sys.argv[1])


@aion.workflow
async def lingers(ctx: aion.Context) -> str:
    say(turning=True)
    while not (FOLDER / "finish").exists():
        time.sleep(0.01)
    # The watchdog has to look at least once more.
    time.sleep(0.3)
    return "done"


if __name__ == "__main__":
    with aion.Engine(
        ":memory:", [lingers], max_turn_time=sys.argv[2], check_determinism=False
    ) as engine:
        say(result=engine.start(lingers).result())
