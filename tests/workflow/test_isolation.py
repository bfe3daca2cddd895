import contextlib
import contextvars
import logging

import pytest

import aion_actors as aion
from aion_actors import events
from tests.support import kinds, wait_for_event

tenant = contextvars.ContextVar("tenant", default="none")


def test_context_variables_belong_to_one_run_and_tasks_get_a_copy(open_engine):
    @aion.workflow
    async def bill(ctx, name):
        before = tenant.get()
        tenant.set(name)
        ctx.on_query("tenant", tenant.get)

        async def branch():
            seen = tenant.get()
            tenant.set("branch")
            return seen

        await ctx.receive("go")
        return before, await ctx.task(branch()), tenant.get()

    engine = open_engine(bill)
    runs = engine.start_many(bill, ["a", "b"])
    assert [run.query("tenant") for run in runs] == ["a", "b"]
    for run in runs:
        run.signal("go")
    assert [run.result() for run in runs] == [("none", "a", "a"), ("none", "b", "b")]


def test_context_variables_belong_to_one_process(runtime):
    async def swap(ctx, name):
        before = tenant.get()
        tenant.set(name)
        await ctx.sleep(0)
        return before, tenant.get()

    pids = [runtime.spawn(swap, name) for name in "ab"]
    assert [runtime.join(pid) for pid in pids] == [("none", "a"), ("none", "b")]


def test_a_crash_report_cannot_forge_a_log_line_or_drive_a_terminal(runtime, caplog):
    async def crash(ctx):
        raise ValueError("\x1b[2J\nERROR forged")

    with pytest.raises(aion.ProcessExited):
        runtime.join(runtime.spawn(crash))
    text = logging.Formatter().format(caplog.records[0])
    assert "\x1b" not in text
    assert "\nERROR forged" not in text
    assert "raise ValueError" in text


def test_a_spawn_whose_arguments_do_not_fit_the_routed_version_stalls_the_parent(open_engine):
    @aion.workflow(name="child")
    async def old(ctx, number: int): ...

    @aion.workflow(name="child", version=2)
    async def new(ctx, text: str): ...

    @aion.workflow
    async def parent(ctx):
        await ctx.spawn(old, 1)

    run = open_engine(parent, old, new).start(parent)
    with pytest.raises(aion.WorkflowStalled, match=r"cannot start its child.*text"):
        run.result()
    assert "ChildWorkflowStarted" not in kinds(run)


def test_an_activity_can_be_a_method(open_engine):
    class Till:
        rate = 3

        @aion.activity
        def price(self, count: int) -> int:
            return count * self.rate

    till = Till()

    @aion.workflow
    async def buy(ctx):
        return await ctx.run(till.price, 2)

    assert open_engine(buy).start(buy).result() == till.price(2) == 6


def test_an_async_generator_cleans_up_under_aclosing(open_engine):
    release = aion.activity(lambda: None, name="release")

    async def pages(ctx):
        try:
            yield 1
        finally:
            await ctx.run(release)

    @aion.workflow
    async def read(ctx):
        async with contextlib.aclosing(pages(ctx)) as each:
            async for page in each:
                return page

    run = open_engine(read).start(read)
    assert run.result() == 1
    assert "ActivityCompleted" in kinds(run)


def test_a_turn_that_would_pass_max_events_records_none_of_its_steps(open_engine):
    step = aion.activity(lambda number: number, name="step")

    @aion.workflow
    async def wide(ctx):
        await ctx.map(step, range(500))

    run = open_engine(wide, max_events=100).start(wide)
    with pytest.raises(aion.WorkflowStalled, match="max_events"):
        run.result()
    assert "ActivityScheduled" not in kinds(run)


def test_a_workflows_signal_does_not_beat_a_deadline_behind_a_backlog(open_engine, clock):
    @aion.workflow
    async def bidder(ctx, number):
        await ctx.sleep(1)
        if number == 0:
            ctx.signal("auction", "bid")

    @aion.workflow
    async def auction(ctx):
        return (await ctx.race(ctx.receive("bid"), ctx.sleep(2)))[0]

    engine = open_engine(bidder, auction, clock=clock)
    wait_for_event(engine.start_many(bidder, range(5000))[-1], events.TimerStarted)
    wait_for_event(engine.start(auction, id="auction"), events.TimerStarted)
    engine.close()
    clock.advance(60)
    assert open_engine(bidder, auction, clock=clock).get("auction").result() == 1


def test_short_children_do_not_evict_the_long_parent_that_waits_for_them(open_engine):
    lives = []

    @aion.workflow
    async def child(ctx, number):
        return number

    @aion.workflow
    async def parent(ctx):
        lives.append(1)
        return sum(await ctx.map(child, range(1000), limit=8))

    assert open_engine(parent, child, max_resident=8).start(parent).result() == sum(range(1000))
    assert len(lives) < 10
