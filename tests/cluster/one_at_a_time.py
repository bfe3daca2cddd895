"""A node with a queue and an activity that each allow one at a time: ``one_at_a_time URL``."""

import fcntl
import os
import sys
import time
from pathlib import Path

import aion_actors as aion

ONE = aion.Queue("one", concurrency=1)


def occupy(folder: str, name: str, is_held: bool) -> int:
    """Hold a lock, which the system frees if this process is killed. Note if another has it."""
    with Path(folder, name).open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            Path(folder, f"overlap-{name}").touch()
        Path(folder, f"held-{name}" if is_held else "begun").touch()
        time.sleep(0.01)
        while is_held and not Path(folder, "open").exists():
            time.sleep(0.01)
    return os.getpid()


free = aion.activity(occupy, name="free")
limited = aion.activity(occupy, name="limited", concurrency=1)


@aion.workflow
async def visit(ctx, folder: str, name: str, is_held: bool) -> int:
    return await ctx.run(limited if name == "activity" else free, folder, name, is_held)


if __name__ == "__main__":
    with aion.Engine(sys.argv[1], [visit], queues=[ONE]):
        sys.stdin.read()
