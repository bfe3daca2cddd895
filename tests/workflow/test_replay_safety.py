"""Values that are the same on replay, and awaits that have no place in a workflow."""

import asyncio
import contextlib
import logging
from uuid import UUID

import pytest

from aion_actors.model import ids
from tests.support import PATIENCE_SECONDS
from tests.workflow.stage import relay


@pytest.fixture
def fixed_seed(monkeypatch):
    new_run = ids.IdSource.new_run
    monkeypatch.setattr(
        ids.IdSource, "new_run", lambda *args: (*new_run(*args)[:2], bytes(range(16)))
    )


def test_what_is_derived_from_a_seed_never_changes(live, fixed_seed):
    # Stored runs replay against these values, on every version of Python.
    async def body(ctx):
        random, deck = ctx.random, list(range(6))
        drawn = [random.random(), random.randint(1, 1000), random.choice("abcdef")]
        drawn.append(random.sample(range(100), 3))
        random.shuffle(deck)
        drawn += [deck, random.randbytes(4), random.uniform(1, 2), random.choices("abc", k=3)]
        return drawn, random.gauss(), ctx.uuid(), ctx.uuid(), ctx.spawn(relay).id

    assert live.start(body).result() == (
        [
            0.7914701304301537,
            126,
            "f",
            [69, 72, 17],
            [4, 1, 3, 2, 5, 0],
            b"\t\n\xed'",
            1.4765476153664943,
            ["c", "a", "a"],
        ],
        pytest.approx(-1.1032836042242409),
        UUID("1b17a677-6cf5-4a13-8e49-6c86ad5f5ef5"),
        UUID("cd0df83f-4f73-4a59-9832-eb8996433a07"),
        "main/e1e4ae7b0d61a73d.1",
    )
    assert ids.idempotency_key(bytes(range(16)), 1) == "a8201026-cd9e-4d77-a044-094d6a2b66ad"


def test_each_run_draws_its_own_values(live):
    async def body(ctx):
        return ctx.random.random(), ctx.uuid(), ctx.run_id, ctx.workflow_id

    first = live.start(body).result()
    second = live.engine.start("main").result(PATIENCE_SECONDS)
    assert first[2:] == (live.run.run_id, "main")
    assert not set(first) & set(second)


def test_the_log_is_silent_on_replay_but_not_in_a_query(stage, caplog):
    caplog.set_level(logging.INFO, "aion_actors.workflow")

    async def body(ctx):
        ctx.on_query("speak", lambda: ctx.log.info("query"))
        ctx.log.info("before %s", "go", extra={"own": 1})
        await ctx.receive("go")
        ctx.log.info("after")

    stage.start(body).query("speak")
    stage.signal("go")
    stage.result()
    records = [record for record in caplog.records if record.name == "aion_actors.workflow"]
    assert [record.getMessage() for record in records] == ["before go", "query", "after"]
    first = records[0]
    assert (first.workflow_id, first.run_id, first.own) == ("main", stage.run.run_id, 1)


def test_a_predicates_log_is_silent_on_replay(live, caplog):
    async def body(ctx):
        ctx.task(ctx.wait_until(lambda: ctx.log.warning("looked")))
        await ctx.receive("go")

    live.start(body).settle()
    assert "looked" in caplog.text
    caplog.clear()
    live.restart()
    live.settle()
    assert "looked" not in caplog.text


@pytest.fixture
def future():
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        yield loop.create_future()


@pytest.mark.parametrize(
    "foreign", [lambda ctx, future: future, lambda ctx, future: ctx.race(future, ctx.sleep(1))]
)
def test_awaiting_a_future_of_another_loop_stalls_naming_the_call_to_use(live, future, foreign):
    async def body(ctx):
        await foreign(ctx, future)

    reason = live.start(body).stall()
    assert reason.startswith("ForeignAwait")
    assert "ctx.run" in reason


@pytest.mark.parametrize("owner_ends", [False, True])
def test_a_handle_of_another_run_is_an_error_and_not_a_hang(live, owner_ends):
    shared = []

    async def body(ctx):
        shared.append(ctx.receive("go"))
        await shared[0]

    live.start(body).settle()
    if owner_ends:
        live.signal("go")
        live.run.result(PATIENCE_SECONDS)
    live.run = live.engine.start("main")
    assert "only in their own run's code" in live.stall()
