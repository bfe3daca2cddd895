import asyncio
import os
from unittest import mock

import pytest

import aion_actors as aion
from aion_actors.testing import VirtualEngine, activity_context
from tests.testing.shop import Receipt, charge, notify, pay, running


async def async_fake(amount):
    return Receipt(99)


@aion.activity(executor="process", timeout="1h")
def process_id() -> int:
    return os.getpid()


@pytest.mark.parametrize(
    "fake",
    [
        lambda amount: Receipt(99),
        lambda *args: async_fake(*args),
        async_fake,
        aion.activity(async_fake),
        mock.Mock(return_value=Receipt(99)),
        mock.MagicMock(side_effect=async_fake),
        mock.AsyncMock(return_value=Receipt(99)),
        mock.create_autospec(charge.function, return_value=Receipt(99)),
    ],
)
def test_any_kind_of_callable_is_a_mock(aion_engine, fake):
    assert aion_engine([pay], {charge: fake}).start(pay, 1).result() == Receipt(99)


def test_a_mock_keeps_the_retry_policy_and_the_types(aion_engine):
    @aion.activity(retry=aion.Retry(attempts=3))
    def book(receipt: Receipt) -> Receipt:
        raise AssertionError

    fake = mock.Mock(side_effect=[OSError, OSError, Receipt(2)])
    once = running(book, Receipt(1))
    assert aion_engine([once], {book: fake}).start(once).result() == {"amount": 2}
    assert fake.call_args_list == [mock.call(Receipt(1))] * 3


def test_a_mock_reaches_variants_and_methods(aion_engine):
    class Bank:
        @aion.activity
        def balance(self, account: str) -> int:
            return 0

    @aion.workflow
    async def both(ctx):
        variant = charge.options(name="charge-slowly", timeout="1h")
        return (await ctx.run(variant, 1)).amount, await ctx.run(Bank().balance, "abc")

    engine = aion_engine([both], {charge: async_fake, Bank.balance: len})
    assert engine.start(both).result() == (99, 3)


def test_a_process_activity_runs_elsewhere_unless_it_is_mocked(aion_engine):
    engine = aion_engine([once := running(process_id)], patience=60)
    engine.mock(process_id, os.getpid)
    assert engine.start(once).result() == os.getpid()
    engine.mock(process_id, None)
    other = engine.start(once).result()
    assert isinstance(other, int) and other != os.getpid()


def test_a_new_mock_applies_to_the_next_attempt(aion_engine):
    engine = aion_engine([pay], {charge: mock.Mock(side_effect=OSError)})
    run = engine.start(pay, 1)
    engine.settle()
    engine.mock(charge, async_fake)
    assert run.result() == Receipt(99)


def test_a_bare_mock_returns_none_only_where_none_is_due(aion_engine):
    engine = aion_engine([once := running(notify, "x"), pay])
    engine.mock(notify, mock.Mock())
    engine.mock(charge, mock.Mock())
    assert engine.start(once).result() is None
    with pytest.raises(aion.WorkflowFailed, match="give it a return_value"):
        engine.start(pay, 1).result()


@pytest.mark.parametrize(
    ("mocks", "message"),
    [
        ({"charge": len}, "only an activity"),
        ({charge.function: len}, "only an activity"),
        ({pay: len}, "only an activity"),
        ({charge: 5}, "must be a function"),
        ({charge: None}, "must be a function"),
        ({charge: pay}, "not a workflow"),
        ({charge: lambda: 1}, r"takes \(\)"),
        ({charge: lambda amount, other: 1}, "is called with"),
        ({charge: lambda amount: (yield)}, "generator"),
        ([charge], "must be a dict"),
    ],
)
def test_a_bad_mock_is_refused(mocks, message):
    with pytest.raises(aion.InvalidValue, match=message):
        VirtualEngine([pay], mocks)


@aion.activity
def copy_rows(count: int) -> int:
    me = aion.current_activity()
    for row in range(me.last_heartbeat or 0, count):
        if me.cancelled:
            return row
        me.heartbeat(row)
    return count


def test_a_direct_call_resumes_and_records_heartbeats():
    with activity_context(last_heartbeat=2) as context:
        assert copy_rows(5) == 5
    assert (context.heartbeats, context.last_heartbeat) == ([2, 3, 4], 4)
    with pytest.raises(aion.AionError, match="outside"):
        aion.current_activity()


def test_a_direct_call_can_be_cancelled_at_a_heartbeat():
    with activity_context() as context:
        context.on_heartbeat = lambda row: setattr(context, "cancelled", row == 3)
        assert copy_rows(100) == 4
        with pytest.raises(aion.InvalidValue):
            context.heartbeat(object())


def test_a_direct_async_call_sees_every_attribute():
    given = {"workflow_id": "w", "attempt": 3, "idempotency_key": "k", "client": 1, "deps": 2}

    @aion.activity
    async def look() -> dict:
        return {name: getattr(aion.current_activity(), name) for name in given}

    async def main():
        async with activity_context(**given):
            return await look()

    assert asyncio.run(main()) == given
    with activity_context(**given):
        assert asyncio.run(look()) == given
