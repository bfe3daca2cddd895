"""All the code that the workers in other processes have."""

import contextlib
import os
import time

import aion_actors as aion


@contextlib.asynccontextmanager
async def lifespan():
    yield os.getpid()


@aion.activity
def hold():
    """The first start lasts until it is cancelled."""
    here = aion.current_activity()
    if here.last_heartbeat is None:
        here.heartbeat("begun")
        here.stream("log").write(here.deps)
        while not here.cancelled:
            time.sleep(0.01)
        print("cancelled")
    return here.deps, here.attempt


@aion.activity
def poison():
    os._exit(9)


@aion.activity
def double(number: int):
    return 2 * number
