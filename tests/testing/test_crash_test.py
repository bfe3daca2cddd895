import itertools
from unittest import mock

import pytest

import aion_actors as aion
from aion_actors.testing import crash_test
from tests.testing.shop import Receipt, Tally, charge, gate, notify, pay, relay


def test_an_activity_runs_twice_only_if_its_result_was_lost():
    keys = []

    def fake(amount):
        keys.append(aion.current_activity().idempotency_key)
        return Receipt(amount)

    report = crash_test(pay, 5, mocks={charge: fake})
    assert report.ok and report.result == Receipt(5)
    assert [each.when for each in report.crashes] == ["before", "after"] * (
        len(report.crashes) // 2
    )
    (repeat,) = report.repeats
    assert (repeat.activity, repeat.crash.when) == ("charge", "before")
    assert "ActivityCompleted" in repeat.crash.events
    assert set(keys) == {repeat.idempotency_key}
    assert f"charge ran twice with the key {keys[0]}" in str(report)


@pytest.mark.parametrize("careful", [True, False])
def test_an_activity_that_ignores_its_key_changes_the_result(careful):
    ledger, numbers = {}, itertools.count()

    async def fake(amount):
        ledger[aion.current_activity().idempotency_key if careful else next(numbers)] = amount
        return Receipt(sum(ledger.values()))

    report = crash_test(pay, 5, mocks={charge: fake}, setup=ledger.clear)
    assert bool(report) is careful
    assert [each.outcome.result for each in report.differences] == [Receipt(10)] * (not careful)


def test_ids_times_races_and_jitter_cause_no_false_difference():
    @aion.activity(retry=aion.Retry(attempts=3))
    def flaky() -> str:
        if aion.current_activity().attempt < 2:
            raise OSError
        return aion.current_activity().idempotency_key

    @aion.workflow
    async def child(ctx, number):
        return await ctx.run(flaky), ctx.uuid(), ctx.random.random(), ctx.workflow_id, ctx.run_id

    @aion.workflow
    async def parent(ctx):
        winner, _ = await ctx.race(ctx.run(charge, 1), ctx.run(charge, 2))
        children = await ctx.map(child, range(2))
        return winner, children, await ctx.entity(Tally, 1).call(3), ctx.uuid(), ctx.now()

    report = crash_test(parent, workflows=[child, Tally])
    assert report.ok, report
    assert report.repeated == {"charge", "flaky"}


def test_each_signal_is_delivered_once_at_its_time():
    report = crash_test(relay, 0, 3, signals=[("add", 1), ("add", 10), ("add", 100, "20h"), "late"])
    assert (report.ok, report.result, report.repeated) == (True, 111, {"notify"})


def test_a_failure_is_an_outcome_and_mocks_can_be_made_for_each_pass():
    report = crash_test(pay, 1, mocks=lambda: {charge: mock.Mock(side_effect=aion.Failure("no"))})
    assert report.ok and report.expected.status == "failed"


def test_code_that_does_not_replay_is_caught_by_the_clean_pass():
    numbers = itertools.count()

    @aion.workflow
    async def fickle(ctx):
        await ctx.run(notify, str(next(numbers)))

    with pytest.raises(aion.NonDeterminism):
        crash_test(fickle)


def test_a_missing_signal_is_named():
    with pytest.raises(aion.Deadlock, match="signal 'go'"):
        crash_test(gate)


@pytest.mark.parametrize("signals", ["go", {"go": 1}, [5], [()], [("go", 1, "soon")]])
def test_bad_signals_are_refused(signals):
    with pytest.raises(aion.InvalidValue):
        crash_test(gate, signals=signals)
