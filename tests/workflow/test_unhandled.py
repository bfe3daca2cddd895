"""A run that ends says what it has left unhandled, in the log and in `describe`."""

import pytest

import aion_actors as aion
from aion_actors import events
from tests.support import PATIENCE_SECONDS, events_of
from tests.workflow.stage import Declined, attempt, decline, echo, held, relay


def left(run):
    return [(each.kind, each.name, each.count) for each in run.describe().unhandled]


def warnings(caplog):
    return [each.getMessage() for each in caplog.records if "unhandled" in each.getMessage()]


def test_unread_signals_are_named(stage, caplog):
    stage.start(lambda ctx: ctx.receive("go", int))
    for name, payload in (("refund", 1), ("refund", 2), ("go", "text"), ("go", 1)):
        stage.signal(name, payload)
    assert stage.result() == 1
    assert left(stage.run) == [("signal", "go", 1), ("signal", "refund", 2)]
    misfit, unread = warnings(caplog)
    assert "'main'" in misfit
    assert "did not fit" in misfit
    assert "signal 'refund'" in unread
    assert "2 times" in unread


def test_work_that_was_never_awaited_is_named(stage, caplog):
    async def refund():
        raise Declined(code=1)

    async def notify():
        pass

    async def body(ctx):
        ctx.run(held, "for ever")
        others = [ctx.run(echo, 1), ctx.run(decline, 2), ctx.task(refund())]
        ctx.signal("nobody", "hello")
        await ctx.wait_until(lambda: all(each.done() for each in others))
        await ctx.receive("go")
        ctx.task(notify())

    stage.start(body)
    stage.signal("go")
    stage.result()
    reasons = {(each.kind, each.name): each.reason for each in stage.run.describe().unhandled}
    assert reasons.keys() == {
        *(("activity", name) for name in ("held", "echo", "decline")),
        ("task", "refund"),
        ("task", "notify"),
        ("signal", "hello to nobody"),
    }
    assert "cancelled" in reasons["activity", "held"]
    assert "declined with 2" in reasons["activity", "decline"]
    assert "declined with 1" in reasons["task", "refund"]
    assert len(warnings(caplog)) == len(reasons)


def test_a_saga_that_is_dropped_with_its_task_is_named(live):
    async def book(ctx):
        async with ctx.saga() as saga:
            saga.undo(echo, "unbook")
            await ctx.receive("never")

    async def body(ctx):
        ctx.task(book(ctx))
        await ctx.run(echo, 1)

    live.start(body).result()
    assert left(live.run) == [("task", "book", 1)]


def test_a_run_that_deals_with_everything_leaves_no_record(live, caplog):
    async def listen(ctx):
        await ctx.receive("never")

    async def body(ctx):
        ctx.task(listen(ctx))
        ctx.timer("1h")
        ctx.spawn(relay, on_parent_close="abandon")
        ctx.run(held, "cancelled").cancel()
        handles = [ctx.run(echo, 1), ctx.run(decline, 1)]
        await ctx.wait_until(lambda: all(each.done() for each in handles))
        await attempt(ctx.race(*handles, ctx.run(held, "loser")))
        await attempt(ctx.gather(ctx.run(decline, 1), ctx.run(held, "sibling")))

    live.start(body).result()
    assert (left(live.run), warnings(caplog)) == ([], [])
    assert not live.events(events.WorkLeftUnhandled)


@pytest.mark.parametrize("asleep", [False, True], ids=["resident", "after a restart"])
def test_a_terminated_run_reports_its_unread_signals(live, caplog, asleep):
    live.start(lambda ctx: ctx.receive("go"))
    live.signal("refund")
    live.settle()
    if asleep:
        live.restart()
    live.run.terminate()
    assert left(live.run) == [
        ("other", "signals or updates", 1) if asleep else ("signal", "refund", 1)
    ]
    assert len(warnings(caplog)) == 1


def test_continuing_as_new_reports_the_work_that_it_cuts_off_and_no_signal(open_engine, live):
    @aion.workflow
    async def monthly(ctx, first: bool):
        await ctx.receive("go")
        if first:
            ctx.run(held, "invoice")
            ctx.continue_as_new(False)
        return await ctx.receive("later")

    run = open_engine(monthly).start(monthly, True)
    for name in ("later", "go", "go"):
        run.signal(name, name)
    assert run.result(PATIENCE_SECONDS) == "later"
    [note] = events_of(run, events.WorkLeftUnhandled)
    assert [item[:2] for item in note.items] == [("activity", "held")]
    assert left(run) == []


def test_very_many_kinds_of_leftover_are_counted_and_not_all_listed(live):
    async def body(ctx):
        await ctx.gather(*(ctx.signal(ctx.workflow_id, f"name-{n}") for n in range(130)))

    live.start(body).result()
    assert (len(left(live.run)), left(live.run)[-1]) == (101, ("other", "", 30))
