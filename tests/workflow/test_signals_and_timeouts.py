import pytest

from aion_actors import events
from tests.workflow.stage import attempt, echo, held, relay


def test_signals_are_taken_by_name_in_order_however_early_they_came(stage):
    async def body(ctx):
        await ctx.receive("start")
        return [await ctx.receive(name) for name in "baab"]

    stage.start(body)
    for name, payload in [("a", 1), ("a", 2), ("b", 3), ("start", None), ("b", 4)]:
        stage.signal(name, payload)
    assert stage.result() == [3, 1, 2, 4]


def test_a_send_does_not_count_as_a_receive_of_its_name(stage):
    async def body(ctx):
        child = ctx.spawn(relay)
        await ctx.signal(child.id, "go", "out")
        return await ctx.receive("go"), await child

    stage.start(body).signal("go", "in")
    assert stage.result() == ("in", "out")


def test_a_payload_of_the_wrong_type_is_set_aside_with_one_warning(stage, caplog):
    stage.start(lambda ctx: ctx.receive("go", list[int]))
    stage.signal("go", ["one"])
    stage.signal("go", [1])
    assert stage.result() == [1]
    assert caplog.text.count("set aside a signal 'go'") == 1


def test_receivers_are_served_in_line_and_one_that_timed_out_leaves_it(stage):
    def body(ctx):
        return ctx.gather(*[attempt(ctx.receive("go", timeout=t)) for t in (5, None, 60)])

    stage.start(body).advance(5)
    stage.signal("go", "a")
    stage.signal("go", "b")
    assert stage.result() == ("TimeoutError", "a", "b")


async def within(ctx, seconds, awaitable):
    async with ctx.timeout(seconds):
        return await awaitable


async def raced(ctx, seconds, awaitable):
    index, value = await ctx.race(awaitable, ctx.sleep(seconds))
    return "TimeoutError" if index else value


def act_around_deadline(stage, act, early):
    """Act a microsecond before a deadline of ten seconds, or right after it."""
    stage.advance(9.999999 if early else 10)
    act()
    stage.advance(1)
    stage.signal("end")


@pytest.mark.parametrize("early", [True, False])
@pytest.mark.parametrize(
    "wait",
    [
        lambda ctx: ctx.receive("go", timeout=10),
        lambda ctx: within(ctx, 10, ctx.receive("go")),
        lambda ctx: raced(ctx, 10, ctx.receive("go")),
    ],
    ids=["receive", "scope", "race"],
)
def test_history_order_settles_a_signal_against_a_deadline(stage, wait, early):
    async def body(ctx):
        first = await attempt(wait(ctx))
        await ctx.receive("end")
        return first, await attempt(ctx.receive("go", timeout=0))

    act_around_deadline(stage.start(body), lambda: stage.signal("go", 1), early)
    assert stage.result() == ((1, "TimeoutError") if early else ("TimeoutError", 1))


@pytest.mark.parametrize("early", [True, False])
@pytest.mark.parametrize("limit", [within, raced])
def test_history_order_settles_a_childs_result_against_a_deadline(stage, limit, early):
    async def body(ctx):
        child = ctx.spawn(relay, id="child")
        first = await attempt(limit(ctx, 10, child))
        await ctx.receive("end")
        return first, await child

    act_around_deadline(stage.start(body), lambda: stage.finish_child("child", 1), early)
    assert stage.result() == (1 if early else "TimeoutError", 1)


@pytest.mark.parametrize(
    ("inner", "outer", "expected"),
    [(5, 10, ["inner", "went on"]), (10, 5, ["outer"]), (5, 5, ["outer"]), (None, 5, ["outer"])],
)
def test_of_nested_timeouts_the_one_that_expired_raises(stage, inner, outer, expected):
    async def body(ctx):
        trace = []
        try:
            async with ctx.timeout(outer):
                try:
                    await within(ctx, inner, ctx.run(held, "a"))
                except TimeoutError:
                    trace.append("inner")
                trace.append("went on")
        except TimeoutError:
            trace.append("outer")
        return await ctx.run(echo, trace)

    stage.start(body).advance(5)
    assert stage.result() == expected
    assert len(stage.events(events.ActivityCancelled)) == 1


def test_an_outer_timeout_cuts_short_the_clean_up_after_an_inner_one(stage):
    async def stubborn(ctx):
        try:
            await ctx.receive("never")
        finally:
            await ctx.sleep("1h")

    stage.start(lambda ctx: attempt(within(ctx, 10, attempt_timeout(ctx, stubborn(ctx)))))
    stage.advance(5)
    stage.advance(5)
    assert stage.result() == "TimeoutError"


async def attempt_timeout(ctx, awaitable):
    try:
        await within(ctx, 5, awaitable)
    except TimeoutError:
        return "inner"


def test_clean_up_after_a_timeout_may_have_a_timeout_of_its_own(stage):
    async def careful(ctx, trace):
        try:
            await ctx.receive("never")
        finally:
            trace.append(await attempt_timeout(ctx, ctx.receive("never")))

    async def body(ctx):
        trace = []
        return await attempt(within(ctx, 1, careful(ctx, trace))), trace

    stage.start(body).advance(1)
    stage.advance(5)
    assert stage.result() == ("TimeoutError", ["inner"])


def test_a_scope_left_in_time_never_fires(stage):
    async def body(ctx):
        return await within(ctx, 5, ctx.receive("go")), await ctx.receive("go")

    stage.start(body).signal("go", 1)
    stage.advance(10)
    stage.signal("go", 2)
    assert stage.result() == (1, 2)
    assert not stage.events(events.TimerFired)


def test_an_uncaught_timeout_fails_the_run(live):
    failed = live.start(lambda ctx: within(ctx, 0, ctx.sleep(1))).failure()
    assert (failed.status, type(failed.failure)) == ("failed", TimeoutError)
