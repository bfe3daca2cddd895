"""`gather`, `race`, `map`, `task` and `wait_until`."""

import pytest

import aion_actors as aion
from aion_actors import events
from tests.workflow.stage import Declined, attempt, calls, decline, declining, echo, held, relay


async def tidy(ctx, trace):
    """Waits for ever, and takes a step to clean up."""
    try:
        await ctx.receive("never")
    finally:
        trace.append(await ctx.run(echo, "tidied"))


def test_gather_gives_input_order_while_branches_interleave_in_history_order(stage):
    async def body(ctx):
        trace = []

        async def two_steps(name):
            trace.append(await ctx.run(held, f"{name}1"))
            trace.append(await ctx.run(held, f"{name}2"))
            return name

        results = await ctx.gather(two_steps("a"), ctx.receive("go"), two_steps("b"))
        return results, trace, await ctx.gather()

    stage.start(body).signal("go", 0)
    for name in ("b1", "a1", "b2", "a2"):
        stage.release(name)
    assert stage.result() == (("a", 0, "b"), ["b1", "a1", "b2", "a2"], ())


def test_the_first_failure_cancels_the_rest_but_not_a_child(live):
    async def body(ctx):
        trace, child = [], ctx.spawn(relay)
        members = (ctx.run(held, "a"), ctx.sleep(9), tidy(ctx, trace), child, ctx.run(decline, 1))
        trace.append(await attempt(ctx.gather(*members)))
        child.signal("go", "alive")
        return trace, await child

    assert live.start(body).result() == (["tidied", "Declined"], "alive")
    assert len(live.events(events.ActivityCancelled | events.TimerCancelled)) == 2


def test_gather_can_return_failures_in_place(live):
    async def body(ctx):
        members = (ctx.run(decline, 1), ctx.run(echo, 2), ctx.receive("never", timeout=0))
        return [type(each).__name__ for each in await ctx.gather(*members, return_exceptions=True)]

    assert live.start(body).result() == ["Declined", "int", "TimeoutError"]


@pytest.mark.parametrize(
    "combine",
    [
        lambda ctx, *members: ctx.gather(*members, return_exceptions=True),
        lambda ctx, *members: ctx.race(*members),
        lambda ctx, *members: ctx.task(ctx.gather(*members)),
    ],
    ids=["gather", "race", "task"],
)
def test_a_timeout_cancels_the_members_and_waits_for_their_clean_up(stage, combine):
    async def body(ctx):
        trace = []
        try:
            async with ctx.timeout(5):
                await combine(ctx, ctx.run(held, "a"), tidy(ctx, trace))
        except TimeoutError:
            return [*trace, "timed out"]

    stage.start(body).advance(5)
    assert stage.result() == ["tidied", "timed out"]
    assert len(stage.events(events.ActivityCancelled)) == 1


def test_a_race_gives_the_first_and_cancels_the_losers(stage):
    async def body(ctx):
        trace, nap = [], ctx.sleep(9)
        winner = await ctx.race(nap, tidy(ctx, trace), ctx.run(held, "a"))
        return winner, trace, await attempt(nap)

    stage.start(body).release("a")
    assert stage.result() == ((2, "a"), ["tidied"], "Cancelled")


def test_a_race_raises_the_failure_that_wins(live):
    live.start(lambda ctx: attempt(ctx.race(ctx.sleep(9), ctx.run(decline, 1))))
    assert live.result() == "Declined"


def test_among_those_already_there_the_earliest_wins_a_race(stage):
    async def body(ctx):
        nap = ctx.sleep(5)
        await ctx.receive("start")
        winner = await ctx.race(ctx.receive("late"), nap, ctx.receive("early"))
        return winner, await ctx.receive("late")

    stage.start(body).signal("early", 1)
    stage.advance(5)
    stage.signal("late", 2)
    stage.signal("start")
    assert stage.result() == ((2, 1), 2)


def test_a_coroutine_that_loses_a_race_consumes_no_signal(stage):
    async def body(ctx):
        await ctx.receive("start")
        return await ctx.race(relay(ctx), relay(ctx)), await ctx.receive("go")

    stage.start(body).signal("go", 1)
    stage.signal("go", 2)
    stage.signal("start")
    assert stage.result() == ((0, 1), 2)


def test_map_keeps_its_limit_and_reports_results_as_they_come(stage):
    async def body(ctx):
        seen = []
        results = await ctx.map(held, iter("abcd"), 2, on_result=lambda *each: seen.append(each))
        return results, seen

    stage.start(body)
    for name, scheduled in [("b", 2), ("c", 3), ("d", 4), ("a", 4)]:
        stage.settle()
        assert len(stage.events(events.ActivityScheduled)) == scheduled
        stage.release(name)
    assert stage.result() == (list("abcd"), [(1, "b"), (2, "c"), (3, "d"), (0, "a")])


def test_map_runs_more_children_than_fit_in_one_slice(live):
    @aion.workflow
    async def square(ctx, n):
        return n * n

    live.start(lambda ctx: ctx.gather(ctx.map(square, range(600)), ctx.map(square, [])), square)
    assert live.result() == ([n * n for n in range(600)], [])


def test_map_starts_nothing_after_a_failure_unless_failures_are_returned(live):
    async def body(ctx):
        stopped = await attempt(ctx.map(decline, [1, 2], limit=1))
        errors = await ctx.map(declining, [3, 4], limit=1, return_exceptions=True)
        return stopped, [error.code for error in errors]

    assert live.start(body).result() == ("Declined", [3, 4])
    assert len(live.events(events.ActivityScheduled)) == 1


def test_a_refused_item_cancels_what_map_has_started(live):
    async def body(ctx):
        return await attempt(ctx.map(echo, ["started", object()])), await ctx.run(echo, "after")

    assert live.start(body).result() == ("InvalidValue", "after")
    assert (len(live.events(events.ActivityCancelled)), calls) == (1, ["after"])


def test_a_task_changes_the_state_that_wait_until_watches(stage):
    async def body(ctx):
        votes = []

        async def count():
            while True:
                votes.append(await ctx.receive("vote"))

        ctx.task(count())
        first = await ctx.race(ctx.sleep(9), ctx.wait_until(lambda: votes))
        await ctx.wait_until(lambda: len(votes) == 2)
        return first, votes

    stage.start(body).signal("vote", "a")
    stage.signal("vote", "b")
    assert stage.result() == ((1, None), ["a", "b"])


def test_a_cancelled_task_may_clean_up(stage):
    async def body(ctx):
        trace = []
        task = ctx.task(tidy(ctx, trace))
        await ctx.receive("stop")
        return task.cancel(), await attempt(task), trace, task.cancel()

    stage.start(body).signal("stop")
    assert stage.result() == (True, "Cancelled", ["tidied"], False)


def test_tasks_are_dropped_without_effect_when_the_run_ends(live):
    async def body(ctx):
        ctx.task(tidy(ctx, []))
        await ctx.sleep(0)
        ctx.task(tidy(ctx, []))

    live.start(body).result()
    assert not live.events(events.ActivityScheduled)


def test_a_tasks_failure_goes_to_its_awaiter_or_is_logged_once(live, caplog):
    async def fail(code):
        raise Declined(code=code)

    async def body(ctx):
        ctx.task(fail("ignored"))
        return await attempt(ctx.task(fail("awaited")))

    assert live.start(body).result() == "Declined"
    assert (caplog.text.count("with ignored"), caplog.text.count("with awaited")) == (1, 0)


def test_a_crash_in_a_task_stalls_the_run_and_discards_the_turn(live):
    async def crash():
        raise KeyError("bug")

    async def body(ctx):
        await ctx.gather(ctx.run(echo, 1), crash(), return_exceptions=True)

    assert "KeyError: 'bug'" in live.start(body).stall()
    assert not live.events(events.ActivityScheduled)
