"""Activities, timers, children, and the failures that come back from them."""

import dataclasses
from datetime import UTC, datetime, timedelta

import pytest

import aion_actors as aion
from aion_actors import events
from tests.support import PATIENCE_SECONDS, wait_for_event
from tests.workflow.stage import Declined, attempt, calls, decline, declining, echo, held, relay

START = datetime(2030, 1, 1, tzinfo=UTC)


@dataclasses.dataclass
class Point:
    x: int


def test_arguments_and_results_are_rebuilt_from_annotations(live):
    @aion.activity
    async def shift(point: Point, *, by: int) -> Point:
        return Point(point.x + by)

    @aion.workflow
    async def double(ctx, point: Point) -> Point:
        return Point(point.x * 2)

    async def body(ctx):
        shifted = await ctx.run(shift, Point(1), by=2)
        return (await ctx.spawn(double, shifted)).x, await ctx.run(echo, shifted)

    assert live.start(body, double).result() == (6, {"x": 3})


def test_an_activity_starts_before_it_is_awaited_and_runs_once(stage):
    async def body(ctx):
        handle = ctx.run(echo, "a")
        before = handle.done()
        await ctx.receive("go")
        return before, handle.done(), await handle, await handle, handle.cancel()

    wait_for_event(stage.start(body).run, events.ActivityCompleted)
    stage.signal("go")
    assert stage.result() == (False, True, "a", "a", False)
    assert calls == ["a"]


def test_changing_a_result_or_an_argument_changes_neither_history_nor_replay(live):
    async def body(ctx):
        argument = [1]
        handle = ctx.run(echo, argument)
        argument.append("late")
        items = await handle
        items.append(2)
        return items, await handle

    assert live.start(body).result() == ([1, 2], [1])
    assert (live.events(events.ActivityCompleted)[0].result, calls) == ([1], [[1]])


def test_an_activity_cancelled_in_the_turn_that_started_it_never_runs(live):
    async def body(ctx):
        handle = ctx.run(echo, "unwanted")
        return handle.cancel(), await attempt(handle), await ctx.run(echo, "wanted")

    assert live.start(body).result() == (True, "Cancelled", "wanted")
    assert calls == ["wanted"]


def test_awaiting_a_cancelled_step_unguarded_ends_the_run_as_cancelled(live):
    async def body(ctx):
        handle = ctx.run(held, "a")
        handle.cancel()
        await handle

    assert live.start(body).failure().status == "cancelled"


def test_timers_fire_when_due_and_move_now(stage):
    async def body(ctx):
        times, unwanted = [ctx.now()], ctx.timer("1m", "unwanted")
        unwanted.cancel()
        for when in ("1h", START + timedelta(hours=2), START - timedelta(days=1)):
            await ctx.timer(when)
            times.append(ctx.now())
        await ctx.sleep(0)
        return times

    stage.start(body).advance("59m")
    assert not stage.events(events.TimerFired)
    stage.advance("1m")
    stage.advance("1h")
    assert stage.result() == [START + timedelta(hours=hours) for hours in (0, 1, 2, 2)]


def test_a_child_can_be_signalled_and_has_the_same_id_on_replay(live):
    async def body(ctx):
        first, second = ctx.spawn(relay), ctx.spawn(relay, id="named")
        await first.signal("go", 1)
        await second.signal("go", 2)
        return await first, await second, first.done(), second.id, first.id

    *values, generated = live.start(body).result()
    assert values == [1, 2, True, "named"]
    assert live.engine.get(generated).result(PATIENCE_SECONDS) == 1


def test_a_child_takes_the_highest_version(live):
    @aion.workflow(name="relay", version=2)
    async def newer(ctx):
        return "newer"

    assert live.start(lambda ctx: ctx.spawn(relay), newer).result() == "newer"


def test_spawning_what_is_not_loaded_stalls_whatever_the_code_catches(live):
    @aion.workflow
    async def absent(ctx): ...

    async def body(ctx):
        try:
            await ctx.spawn(absent)
        except Exception:
            return "caught"

    assert "'absent' is not loaded" in live.start(body).stall()


def test_join_awaits_a_run_whether_or_not_it_has_ended(stage):
    async def body(ctx):
        await ctx.receive("ready")
        return await ctx.join("other"), await ctx.join("other")

    stage.start(body).engine.start(relay, id="other")
    stage.signal("ready")
    stage.finish_child("other", 7)
    assert stage.result() == (7, 7)


def test_refusals_are_raised_at_the_await_and_stand_on_replay(live):
    async def body(ctx):
        await attempt(ctx.spawn(declining, 1, id="ended"))
        refused = [
            await attempt(ctx.join("later")),
            await attempt(ctx.signal("later", "go")),
            await attempt(ctx.signal("ended", "go")),
            await attempt(ctx.spawn(relay, id="ended")),
            await attempt(ctx.join(ctx.workflow_id)),
        ]
        ctx.spawn(relay, id="later")
        return refused

    expected = ["WorkflowNotFound", "WorkflowNotFound", "NotRunning", "IdConflict", "IdConflict"]
    assert live.start(body).result() == expected


def test_a_failure_keeps_its_class_and_attributes_through_activity_child_and_result(stage):
    async def body(ctx):
        try:
            await ctx.spawn(declining, 51)
        except Declined as error:
            await ctx.receive("go")
            error.code += 1
            raise

    wait_for_event(stage.start(body).run, events.ChildWorkflowFailed)
    stage.signal("go")
    failure = stage.failure().failure
    assert (type(failure), failure.code, str(failure)) == (Declined, 52, "declined with 51")


def test_any_other_error_of_an_activity_arrives_as_activity_failed(live):
    @aion.activity
    def broken():
        raise KeyError("key")

    async def body(ctx):
        with pytest.raises(aion.ActivityFailed) as caught:
            await ctx.run(broken)
        return caught.value.type, caught.value.message, "in broken" in caught.value.traceback

    assert live.start(body).result() == ("KeyError", "'key'", True)


def test_any_other_bad_end_of_a_child_arrives_as_child_failed(live):
    @aion.workflow
    async def impatient(ctx):
        await ctx.receive("never", timeout=0)

    async def body(ctx):
        return [await attempt(each) for each in (ctx.spawn(impatient), ctx.spawn(relay, id="c"))]

    live.start(body, impatient).settle()
    live.engine.get("c").terminate()
    assert live.result() == ["ChildFailed", "ChildFailed"]


def test_a_result_that_does_not_fit_its_annotation_is_never_handed_to_the_code(stage):
    @aion.activity(name="count")
    def before() -> str:
        return "text"

    @aion.activity(name="count")
    def after() -> int: ...

    current = [before]

    async def body(ctx):
        await attempt(ctx.run(current[0]))
        await ctx.receive("go")

    wait_for_event(stage.start(body).run, events.ActivityCompleted)
    stage.settle()
    current[0] = after
    stage.restart()
    stage.run.signal("go")
    assert "step 1 cannot be rebuilt" in stage.stall()


WRONG_CALLS = [
    lambda ctx: ctx.run(print),
    lambda ctx: ctx.run(decline),
    lambda ctx: ctx.run(echo, object()),
    lambda ctx: ctx.sleep("soon"),
    lambda ctx: ctx.timer(datetime(2031, 1, 1)),
    lambda ctx: ctx.timer(1, name=""),
    lambda ctx: ctx.receive(""),
    lambda ctx: ctx.receive("go", "24h"),
    lambda ctx: ctx.receive("go", timeout="soon"),
    lambda ctx: ctx.signal("other", "go", object()),
    lambda ctx: ctx.spawn(echo),
    lambda ctx: ctx.spawn(relay, "surplus"),
    lambda ctx: ctx.spawn(relay, id=5),
    lambda ctx: ctx.join(None),
    lambda ctx: ctx.timeout("soon"),
    lambda ctx: ctx.gather([ctx.receive("go")]),
    lambda ctx: ctx.gather(relay(ctx), 5),
    lambda ctx: ctx.race(),
    lambda ctx: ctx.map(print, [1]),
    lambda ctx: ctx.map(echo, {1}),
    lambda ctx: ctx.map(echo, 5),
    lambda ctx: ctx.map(echo, [1], limit=0),
    lambda ctx: ctx.map(echo, [1], on_result=attempt),
    lambda ctx: ctx.map(echo, [1], on_result=[]),
    lambda ctx: ctx.task(attempt),
    lambda ctx: ctx.wait_until(True),
    lambda ctx: ctx.on_query("name", attempt),
]


def test_a_wrong_argument_is_refused_and_records_nothing(live):
    async def body(ctx):
        async def make(call):
            return await call(ctx)

        return [await attempt(make(call)) for call in WRONG_CALLS]

    assert live.start(body).result() == ["InvalidValue"] * len(WRONG_CALLS)
    assert len(live.run.history()) == 2
