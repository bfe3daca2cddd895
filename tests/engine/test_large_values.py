"""A large value is copied a few times on its way to the store, and no copy outlives its run."""

import tracemalloc

import aion_actors as aion
from tests.support import wait_for

SIZE = 20_000_000


@aion.activity
def echo(value: bytes) -> bytes:
    return value


@aion.workflow
async def passing(ctx, value: bytes) -> bytes:
    return await ctx.run(echo, value)


def test_a_value_that_is_recorded_four_times_takes_memory_for_under_eight(store_path):
    with aion.Engine(store_path, [passing]) as engine:
        tracemalloc.start()
        try:
            assert len(engine.start(passing, bytes(SIZE)).result()) == SIZE
            assert tracemalloc.get_traced_memory()[1] < 8 * SIZE
            wait_for(lambda: tracemalloc.get_traced_memory()[0] < SIZE)
        finally:
            tracemalloc.stop()
