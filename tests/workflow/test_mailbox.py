"""An acknowledged signal stays in the mailbox until the code has seen it."""

from dataclasses import dataclass, make_dataclass
from typing import Annotated

import pydantic
import pytest

import aion_actors as aion
from aion_actors import events
from tests.support import PATIENCE_SECONDS, events_of, wait_for_event
from tests.workflow.stage import attempt, decline, held

# One class, as three deploys define it.
Payment = make_dataclass("Payment", [("amount", int)])
PaymentWithCurrency = make_dataclass("Payment", [("amount", int), ("currency", str)])
PaymentInEuros = make_dataclass("Payment", [("amount", int), ("currency", str, "EUR")])


def till(kind, count=1):
    @aion.workflow(name="till")
    async def code(ctx):
        return [(await ctx.receive("pay", kind)).amount for _ in range(count)]

    return code


def test_a_signal_that_a_bad_deploy_cannot_read_is_received_after_the_rollback(open_engine):
    run = open_engine(till(PaymentWithCurrency)).start("till", id="till")
    run.signal("pay", {"amount": 5})
    wait_for_event(run, events.SignalSetAside)
    told = run.describe()
    [item] = told.unhandled
    assert (told.status, told.pending_signals) == ("running", 1)
    assert (item.kind, item.name, item.seq) == ("signal", "pay", 2)
    assert "currency" in item.reason
    # Nothing but the start of the engine wakes it.
    run = open_engine(till(Payment)).get("till")
    assert run.result(PATIENCE_SECONDS) == [5]
    assert (run.describe().unhandled, run.describe().pending_signals) == ([], 0)


def test_a_misfit_blocks_no_later_signal_and_keeps_its_place_in_a_replay(open_engine):
    run = open_engine(till(PaymentWithCurrency, 3)).start("till", id="till")
    for payload in ({"amount": 1}, {"amount": 2, "currency": "EUR"}, {"amount": 3}):
        run.signal("pay", payload)
    wait_for_event(run, events.SignalSetAside, 2)
    run = open_engine(till(PaymentWithCurrency, 3)).get("till")
    assert [each.seq for each in run.describe().unhandled] == [
        each.seq for each in events_of(run, events.SignalReceived)[::2]
    ]
    assert not events_of(run, events.SignalsOffered)
    assert open_engine(till(PaymentInEuros, 3)).get("till").result(PATIENCE_SECONDS) == [2, 1, 3]


def test_a_receive_takes_the_oldest_signal_that_fits_its_type(stage):
    async def body(ctx):
        await ctx.receive("begin")
        return [await ctx.receive("go", kind) for kind in (int, int, str, int | str, int | str)]

    stage.start(body)
    for payload in ("a", "b", 1, "c", 2):
        stage.signal("go", payload)
    stage.signal("begin")
    assert stage.result() == [1, 2, "a", "b", "c"]


def test_a_misfit_goes_to_another_receive_that_is_waiting(stage):
    stage.start(lambda ctx: ctx.gather(ctx.receive("go", int), ctx.receive("go", str)))
    stage.signal("go", "text")
    stage.signal("go", 1)
    assert stage.result() == (1, "text")


def test_a_misfit_is_not_read_again_by_each_receive_that_passes_it(open_engine):
    reads = []

    @dataclass
    class Even:
        number: int

        def __post_init__(self):
            reads.append(self.number)
            if self.number % 2:
                raise ValueError("it is odd")

    @aion.workflow
    async def evens(ctx):
        return [(await ctx.receive("go", Even)).number for _ in range(20)]

    run = open_engine(evens).start(evens)
    for number in range(1, 41):
        run.signal("go", {"number": number})
    assert run.result(PATIENCE_SECONDS) == list(range(2, 41, 2))
    assert max(map(reads.count, range(1, 41, 2))) <= 2


def test_misfits_carry_over_to_the_next_run_in_order(open_engine):
    @aion.workflow
    async def picky(ctx, first: bool):
        if first:
            await ctx.receive("go", int)
            ctx.continue_as_new(False)
        await ctx.receive("begin")
        return [await ctx.receive("go", str) for _ in range(3)]

    run = open_engine(picky).start(picky, True, id="picky")
    for payload in ("a", "b", 1, "c"):
        run.signal("go", payload)
    run = open_engine(picky).get("picky")
    run.signal("begin")
    assert run.result(PATIENCE_SECONDS) == ["a", "b", "c"]


def test_an_operator_can_discard_a_misfit(open_engine):
    run = open_engine(till(PaymentWithCurrency)).start("till", id="till")
    run.signal("pay", {"amount": 5})
    run.discard(wait_for_event(run, events.SignalSetAside).signal_seq)
    assert (run.describe().unhandled, run.describe().pending_signals) == ([], 0)
    run = open_engine(till(Payment)).get("till")
    run.signal("pay", {"amount": 6})
    assert run.result(PATIENCE_SECONDS) == [6]


WAITS = {
    "gather": lambda ctx: ctx.gather(ctx.receive("a"), ctx.receive("b")),
    "gather of a gather": lambda ctx: ctx.gather(ctx.gather(ctx.receive("a")), ctx.receive("b")),
    "gather of a race": lambda ctx: ctx.gather(
        ctx.race(ctx.receive("a"), ctx.receive("c")), ctx.receive("b")
    ),
    "race of a gather": lambda ctx: ctx.race(ctx.gather(ctx.receive("a"), ctx.receive("b"))),
    "task": lambda ctx: ctx.task(ctx.gather(ctx.receive("a"), ctx.receive("b"))),
}


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_a_wait_that_times_out_consumes_nothing_that_the_code_never_saw(stage, wait):
    async def body(ctx):
        reminders = 0
        while True:
            try:
                async with ctx.timeout("1h"):
                    return reminders, repr(await wait(ctx)), await ctx.receive("a")
            except TimeoutError:
                reminders += 1

    stage.start(body)
    stage.signal("a", "first")
    stage.signal("a", "second")
    stage.advance("1h")
    stage.advance("1h")
    stage.signal("b", "other")
    reminders, seen, left = stage.result()
    assert (reminders, left) == (2, "second")
    assert "first" in seen
    assert "other" in seen
    assert stage.run.describe().pending_signals == 0


def test_a_gather_that_fails_or_loses_a_race_gives_its_signals_back(stage):
    async def fail_on_go(ctx):
        await ctx.receive("go")
        await ctx.run(decline, 1)

    async def body(ctx):
        same = ctx.receive("a")
        failed = await attempt(ctx.gather(same, fail_on_go(ctx)))
        lost, _ = await ctx.race(ctx.gather(same, ctx.receive("b")), ctx.sleep(0))
        return failed, lost, await same, await same, await attempt(ctx.receive("a", timeout=0))

    stage.start(body)
    stage.signal("a", "kept")
    stage.signal("go")
    assert stage.result() == ("Declined", 1, "kept", "kept", "TimeoutError")


def test_a_races_winner_is_given_back_if_the_wait_for_its_losers_is_cut_short(stage):
    async def slow_to_stop(ctx):
        try:
            await ctx.receive("never")
        finally:
            await ctx.run(held, "clean-up")

    async def body(ctx):
        async def wait():
            async with ctx.timeout("1h"):
                await ctx.race(ctx.receive("a"), slow_to_stop(ctx))

        return await attempt(wait()), await ctx.receive("a")

    stage.start(body)
    stage.signal("a", "kept")
    stage.advance("1h")
    assert stage.result() == ("TimeoutError", "kept")


def test_a_signal_that_the_code_has_seen_is_not_given_back(stage):
    async def body(ctx):
        shared = ctx.receive("a")
        both = ctx.task(attempt(ctx.gather(shared, ctx.receive("b", timeout="1h"))))
        return await shared, await both, await attempt(ctx.receive("a", timeout=0))

    stage.start(body)
    stage.signal("a", "seen")
    stage.advance("1h")
    assert stage.result() == ("seen", "TimeoutError", "TimeoutError")


def test_what_an_unfinished_gather_has_taken_carries_over_to_the_next_run(open_engine):
    @aion.workflow
    async def pairs(ctx, first: bool):
        pair = ctx.task(ctx.gather(ctx.receive("a"), ctx.receive("b")))
        if first:
            await ctx.receive("turn")
            ctx.continue_as_new(False)
        return await pair

    run = open_engine(pairs).start(pairs, True, id="pairs")
    run.signal("a", 1)
    run.signal("turn")
    wait_for_event(run, events.WorkflowContinuedAsNew)
    run = open_engine(pairs).get("pairs")
    run.signal("b", 2)
    assert run.result(PATIENCE_SECONDS) == (1, 2)


def test_a_deploy_can_add_a_receive_before_one_that_has_built_a_record(open_engine):
    def shop(*openers):
        @aion.workflow(name="shop")
        async def code(ctx):
            await ctx.race(*map(ctx.receive, openers))
            payment = await ctx.receive("pay", Payment)
            await ctx.receive("close")
            return payment.amount

        return code

    run = open_engine(shop("open")).start("shop", id="shop")
    run.signal("open")
    run.signal("pay", {"amount": 5})
    wait_for_event(run, events.SignalValidated)
    run = open_engine(shop("open", "reopen")).get("shop")
    run.signal("close")
    assert run.result(PATIENCE_SECONDS) == 5


def test_a_signal_that_is_put_back_goes_before_later_misfits_in_a_replay_too(open_engine):
    @aion.workflow
    async def sorter(ctx):
        await ctx.receive("begin")
        await attempt(ctx.gather(ctx.receive("a"), ctx.receive("a", list, timeout=0)))
        first = await ctx.race(ctx.receive("a"), ctx.receive("a", int))
        await ctx.receive("end")
        return first[1], await ctx.receive("a"), await ctx.receive("a")

    run = open_engine(sorter).start(sorter, id="sorter")
    for payload in ("put back", "set aside", 3):
        run.signal("a", payload)
    run.signal("begin")
    wait_for_event(run, events.SignalReturned)
    run = open_engine(sorter).get("sorter")
    run.signal("end")
    assert run.result(PATIENCE_SECONDS) == ("put back", "set aside", 3)


def test_a_payload_that_validates_but_cannot_be_stored_is_set_aside_once(stage):
    # What its validator builds cannot be stored, and the text itself is no number.
    number = Annotated[int, pydantic.PlainValidator(lambda text: text if text == 1 else object())]
    stage.start(lambda ctx: ctx.receive("go", number))
    stage.signal("go", "text")
    stage.signal("go", 1)
    assert stage.result() == 1
    assert len(events_of(stage.run, events.SignalSetAside)) == 1
