"""In a workflow's code, an exception group is judged by what is in it."""

import pytest

import aion_actors as aion
from aion_actors import events
from tests.engine.helpers import Declined, failure_of
from tests.support import events_of, wait_for_event


@aion.activity
def charge(code):
    raise Declined(code)


@aion.activity
def refund():
    pass


async def charge_both(ctx, *others):
    errors = await ctx.gather(ctx.run(charge, 1), ctx.run(charge, 2), return_exceptions=True)
    raise ExceptionGroup("charges", [ExceptionGroup("nested", errors), *others])


def scheduled(run):
    return [each.name for each in events_of(run, events.ActivityScheduled)]


def test_a_group_of_failures_undoes_a_saga_and_fails_the_run_with_the_first(open_engine):
    @aion.workflow
    async def order(ctx):
        async with ctx.saga() as saga:
            saga.undo(refund)
            await charge_both(ctx)

    run = open_engine(order).start(order)
    assert (type(failure := failure_of(run)), failure.code) == (Declined, 1)
    assert scheduled(run) == ["charge", "charge", "refund"]
    assert "declined with 2" in run.describe().traceback


def test_a_group_with_a_bug_in_it_stalls_the_run_and_undoes_nothing(open_engine):
    @aion.workflow
    async def order(ctx):
        async with ctx.saga() as saga:
            saga.undo(refund)
            await charge_both(ctx, KeyError("bug"))

    run = open_engine(order).start(order)
    with pytest.raises(aion.WorkflowStalled, match="KeyError: 'bug'"):
        run.result()
    assert "refund" not in scheduled(run)


def test_a_group_leaves_a_task_and_a_saga_whole_and_replays_the_same(open_engine):
    @aion.workflow
    async def order(ctx):
        (returned,) = await ctx.gather(charge_both(ctx), return_exceptions=True)
        try:
            async with ctx.saga() as saga:
                saga.undo(refund)
                await ctx.task(charge_both(ctx))
        except* Declined as group:
            codes = [each.code for each in group.exceptions[0].exceptions]
        await ctx.receive("go", timeout="1d")
        return type(returned).__name__, codes

    wait_for_event(open_engine(order).start(order, id="one"), events.TimerStarted)
    run = open_engine(order).get("one")
    run.signal("go")
    assert run.result() == ("ExceptionGroup", [1, 2])
    assert scheduled(run).count("refund") == 1


def test_a_history_in_which_a_group_passed_a_saga_without_an_undo_replays_that_way(open_engine):
    def order(register):
        @aion.workflow
        async def order(ctx):
            for _ in range(2):
                try:
                    async with ctx.saga() as saga:
                        register(saga)
                        await charge_both(ctx)
                except* Declined:
                    await ctx.receive("go", timeout="1d")

        return order

    first = open_engine(order(lambda saga: None)).start("order", id="one")
    wait_for_event(first, events.TimerStarted)
    run = open_engine(order(lambda saga: saga.undo(refund))).get("one")
    run.signal("go")
    run.signal("go")
    run.result()
    assert scheduled(run) == ["charge"] * 4 + ["refund"]


def test_a_cancel_that_except_star_has_wrapped_is_still_a_cancel_or_a_timeout(open_engine):
    async def wait(ctx):
        try:
            await ctx.receive("never")
        except* aion.Cancelled:
            raise BaseExceptionGroup("wrapped", [aion.Cancelled("stop")]) from None

    @aion.workflow
    async def order(ctx):
        with pytest.raises(TimeoutError):
            async with ctx.timeout(0):
                await wait(ctx)
        async with ctx.saga() as saga:
            saga.undo(refund)
            await wait(ctx)

    run = open_engine(order).start(order)
    wait_for_event(run, events.WithTimeoutCompleted)
    run.cancel()
    with pytest.raises(aion.WorkflowFailed, match="was cancelled: stop"):
        run.result()
    assert scheduled(run) == ["refund"]


def test_a_failed_undo_keeps_the_failure_that_the_group_stood_for(open_engine):
    @aion.workflow
    async def order(ctx):
        async with ctx.saga() as saga:
            saga.undo(charge, 3)
            await charge_both(ctx)

    failure = failure_of(open_engine(order).start(order))
    assert (failure.cause.code, [each.code for each in failure.errors]) == (1, [3])


def test_a_group_of_failures_fails_an_update_and_not_its_run(open_engine):
    class Account(aion.Workflow):
        async def run(self, ctx):
            return await ctx.receive("end")

        @aion.update
        async def pay(self, ctx):
            await charge_both(ctx)

    run = open_engine(Account).start(Account)
    with pytest.raises(Declined, match="with 1") as raised:
        run.update("pay")
    assert "in charge_both" in str(raised.value.__cause__)
    run.signal("end", "fine")
    assert run.result() == "fine"


def test_a_retry_takes_again_every_step_whose_failure_was_in_the_group(open_engine):
    down = [True]

    @aion.activity
    def call(number):
        if down:
            raise Declined(number)
        return number

    @aion.workflow
    async def order(ctx):
        results = await ctx.map(call, range(3), return_exceptions=True)
        if errors := [each for each in reversed(results) if isinstance(each, Declined)]:
            raise ExceptionGroup("calls", errors)
        return results

    run = open_engine(order).start(order)
    failure_of(run)
    down.clear()
    assert run.retry().result() == [0, 1, 2]
