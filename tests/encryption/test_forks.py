"""A fork's copies of its original's records are sealed, and are its own."""

import aion_actors as aion
from tests.encryption.planted import files_of, marker, markers_in
from tests.engine.test_fork import result

LARGE = "." * 100_000 + marker("large")


@aion.workflow
async def gather(ctx, first):
    return [first, await ctx.receive("item"), await ctx.receive("item")]


def test_a_fork_shows_nothing_and_outlives_its_original_and_the_key(store_path):
    old, new = aion.generate_key(), aion.generate_key()
    with aion.Engine(store_path, [gather], encryption_keys=[old]) as engine:
        run = engine.start(gather, LARGE, headers={"h": marker("header")})
        run.signal("item", marker("signal"), key="once")
        run.fork(id="fork")
        run.terminate()
        run.delete()
    assert not markers_in(files_of(store_path))
    aion.rekey_store(store_path, encryption_keys=[new, old])
    with aion.Engine(store_path, [gather], encryption_keys=[new]) as engine:
        fork = engine.get("fork")
        fork.signal("item", marker("signal"), key="once")
        fork.signal("item", "last")
        assert result(fork) == [LARGE, marker("signal"), "last"]
