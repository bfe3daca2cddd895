import threading

import pytest

import aion_actors as aion
from tests.support import PATIENCE_SECONDS
from tests.workflow.stage import echo, relay


def test_a_query_sees_acknowledged_signals_and_leaves_the_await_on_a_child_alone(stage):
    async def body(ctx):
        notes = []
        ctx.on_query("note", lambda index: notes[index])
        notes.append(await ctx.receive("note"))
        return await ctx.spawn(relay, id="child")

    stage.start(body).signal("note", "a")
    assert stage.run.query("note", 0) == "a"
    history = stage.run.history()
    assert stage.query("note", -1) == "a"
    with pytest.raises(aion.QueryFailed, match="IndexError"):
        stage.query("note", 1)
    with pytest.raises(aion.InvalidValue, match="index"):
        stage.query("note")
    with pytest.raises(aion.UnknownQuery, match="it has: note, outcome"):
        stage.query("absent")
    assert stage.run.history() == history
    stage.finish_child("child", 5)
    assert stage.result() == 5


@pytest.mark.parametrize(
    "wait",
    [lambda ctx: ctx.wait_until(lambda: True), lambda ctx: ctx.signal("main", "again")],
    ids=["in one turn", "turn after turn"],
)
def test_a_run_whose_awaits_keep_resolving_still_answers(live, wait):
    answered = threading.Event()

    async def body(ctx):
        while not answered.is_set():
            await wait(ctx)

    try:
        assert live.start(body).query("outcome") == []
    finally:
        answered.set()
    live.run.result(PATIENCE_SECONDS)


FORBIDDEN = [
    lambda ctx, nap: ctx.run(echo, 1),
    lambda ctx, nap: ctx.sleep(1),
    lambda ctx, nap: ctx.receive("go"),
    lambda ctx, nap: ctx.signal("main", "go"),
    lambda ctx, nap: ctx.spawn(relay),
    lambda ctx, nap: ctx.join("other"),
    lambda ctx, nap: ctx.timeout(1),
    lambda ctx, nap: ctx.gather(nap),
    lambda ctx, nap: ctx.race(nap),
    lambda ctx, nap: ctx.map(echo, [1]),
    lambda ctx, nap: ctx.task(relay(ctx)),
    lambda ctx, nap: ctx.wait_until(bool),
    lambda ctx, nap: ctx.on_query("other", bool),
    lambda ctx, nap: ctx.uuid(),
    lambda ctx, nap: ctx.random.random(),
    lambda ctx, nap: ctx.random.randrange(9),
    lambda ctx, nap: ctx.random.gauss(),
    lambda ctx, nap: ctx.random.seed(1),
    lambda ctx, nap: ctx.random.setstate(ctx.random.getstate()),
    lambda ctx, nap: nap.cancel(),
]


def test_a_handler_that_records_waits_or_draws_fails_that_query_only(live):
    async def body(ctx):
        nap = ctx.sleep(5)
        ctx.on_query("try", lambda index: FORBIDDEN[index](ctx, nap))
        ctx.on_query("read", lambda: (ctx.now().year, nap.done()))
        await nap
        return ctx.random.random(), ctx.uuid()

    live.start(body)
    for index in range(len(FORBIDDEN)):
        with pytest.raises(aion.QueryFailed, match="may only read"):
            live.query("try", index)
    assert live.query("read") == (2030, False)
    live.advance(5)
    live.result()
    assert len(live.run.history()) == 4


def test_an_answer_that_cannot_be_stored_fails_that_query_only(live):
    async def body(ctx):
        ctx.on_query("odd", lambda: object())
        return await ctx.receive("go")

    with pytest.raises(aion.QueryFailed, match="object"):
        live.start(body).query("odd")
    live.signal("go", 1)
    assert live.result() == 1
