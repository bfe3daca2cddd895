"""A store that refuses a heavy batch, as LMDB does at 4 GiB, with every size scaled down."""

import threading

import pytest

import aion_actors as aion
from tests.support import PATIENCE_SECONDS

VALUE = bytes(50_000)
MANY = 20


@aion.activity
def size(data):
    return len(data)


@aion.workflow
async def fan_out(ctx, count):
    await ctx.receive("go")
    return sum(await ctx.gather(*[ctx.run(size, VALUE) for _ in range(count)]))


@pytest.fixture(autouse=True)
def small_limits(postgres, monkeypatch):
    monkeypatch.setattr("aion_actors.stores.postgres.commits._MAX_BYTES", 400_000)
    monkeypatch.setattr("aion_actors.history.journal._BATCH_BYTES", 60_000)
    monkeypatch.setattr("aion_actors.core.turns._TURN_BYTES", 300_000)


def queued(url, counts):
    """Runs whose heavy turns are all due when an engine opens."""
    with aion.Client(url) as client:
        for number, count in enumerate(counts):
            client.start(fan_out, count, id=f"w{number}").signal("go")


def test_a_turn_that_no_commit_holds_stalls_its_run_alone(postgres_url):
    queued(postgres_url, [MANY, 1])
    with aion.Client(postgres_url) as client, aion.Engine(postgres_url, [fan_out]):
        with pytest.raises(aion.WorkflowStalled, match="bytes of values in one turn"):
            client.get("w0").result(timeout=PATIENCE_SECONDS)
        assert client.get("w1").result(timeout=PATIENCE_SECONDS) == len(VALUE)


def test_turns_that_are_too_heavy_together_are_committed_apart(postgres_url):
    queued(postgres_url, [2] * MANY)
    with aion.Client(postgres_url) as client, aion.Engine(postgres_url, [fan_out]):
        results = {client.get(f"w{n}").result(timeout=PATIENCE_SECONDS) for n in range(MANY)}
    assert results == {2 * len(VALUE)}


def test_results_that_are_too_heavy_together_are_committed_apart(postgres_url):
    together, calls = threading.Barrier(MANY), []

    @aion.activity
    def make():
        calls.append(together.wait(PATIENCE_SECONDS))
        return VALUE

    @aion.workflow
    async def collect(ctx):
        return sum(map(len, await ctx.gather(*[ctx.run(make) for _ in range(MANY)])))

    with aion.Client(postgres_url) as client, aion.Engine(postgres_url, [collect]):
        assert client.start(collect).result(timeout=PATIENCE_SECONDS) == MANY * len(VALUE)
    assert len(calls) == MANY
