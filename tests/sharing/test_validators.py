"""An update's validator, for callers in the engine's process and in another."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

import aion_actors as aion
from aion_actors.testing import VirtualEngine
from tests.support import PATIENCE_SECONDS, kinds, wait_for


class Overdrawn(aion.Failure): ...


class Account(aion.Workflow):
    balance = 100

    async def run(self, ctx):
        self.ctx = ctx
        await ctx.receive("close")
        return self.balance

    @aion.update
    async def withdraw(self, ctx, amount: int, slowly: bool = False) -> int:
        self.balance -= amount
        if slowly:
            await ctx.receive("go")
        return self.balance

    @withdraw.validator
    def check(self, amount, slowly=False):
        if amount > self.balance:
            raise Overdrawn(f"only {self.balance} left")
        if amount < 0:
            raise ValueError("below zero")
        if amount == 13:
            self.balance = 0
        if amount == 14:
            self.ctx.sleep(1)


@pytest.fixture(params=["engine", "client"])
def verbs(request, location, open_engine):
    engine = open_engine(Account)
    with contextlib.ExitStack() as stack:
        yield engine if request.param == "engine" else stack.enter_context(aion.Client(location))


def test_a_refused_update_raises_and_records_nothing(verbs):
    run = verbs.start(Account)
    for amount, error, cause in [
        (101, Overdrawn, "only 100 left"),
        (-1, ValueError, "below zero"),
        (13, aion.QueryFailed, "changed self.balance"),
        (14, aion.InvalidValue, "may only read"),
    ]:
        with pytest.raises(error, match=cause):
            run.update("withdraw", amount, key="once")
    assert kinds(run) == ["WorkflowStarted"]
    assert [run.update("withdraw", 60, key="once") for _ in range(2)] == [40, 40]


def test_each_of_many_at_once_is_checked_against_what_the_others_have_left(verbs):
    run = verbs.start(Account)

    def withdraw(_):
        with contextlib.suppress(Overdrawn):
            return run.update("withdraw", 30)

    with ThreadPoolExecutor(10) as pool:
        assert sorted(filter(None, pool.map(withdraw, range(10)))) == [10, 40, 70]
    assert kinds(run).count("UpdateRequested") == 3


def test_an_update_that_has_been_passed_is_not_repeated_for_the_next_engine(location, open_engine):
    open_engine(Account)
    with aion.Client(location) as client, ThreadPoolExecutor(1) as pool:
        run = client.start(Account)
        answer = pool.submit(run.update, "withdraw", 30, True)
        wait_for(lambda: "UpdateRequested" in kinds(run))
        open_engine(Account)
        run.signal("go")
        assert answer.result(PATIENCE_SECONDS) == 70
        assert kinds(run).count("UpdateRequested") == 1


def test_a_later_signal_does_not_overtake_it(verbs):
    async def send():
        run = await verbs.aio.start(Account)
        await asyncio.gather(*(run.update("withdraw", 30) for _ in range(2)), run.signal("close"))
        return await run.result(PATIENCE_SECONDS)

    assert asyncio.run(send()) == 40


@pytest.mark.parametrize("is_followed", [False, True])
def test_one_that_is_queued_is_refused_rather_than_overtaken(location, open_engine, is_followed):
    open_engine(Account).close()
    with aion.Client(location) as client:
        run = client.start(Account)
        with pytest.raises(TimeoutError):
            run.update("withdraw", 30, timeout=0.05)
        if is_followed:
            run.signal("go")
        open_engine(Account)
        assert run.update("withdraw", 1) == (99 if is_followed else 69)


def test_a_paused_run_cannot_validate_and_so_refuses():
    with VirtualEngine([Account]) as engine:
        run = engine.start(Account)
        assert run.update(Account.withdraw, 1) == 99
        run.pause()
        with pytest.raises(aion.QueryFailed, match="is paused"):
            run.update(Account.withdraw, 80)
        run.resume()
        assert run.update(Account.withdraw, 80) == 19


def test_a_run_that_has_ended_refuses_before_its_validator():
    with VirtualEngine([Account]) as engine:
        run = engine.start(Account)
        run.signal("close")
        assert run.result() == 100
        with pytest.raises(aion.NotRunning):
            run.update(Account.withdraw, 500)


@pytest.mark.parametrize(
    ("validator", "cause"),
    [
        ("def check(self, ctx, amount): ...", "without ctx"),
        ("async def check(self, amount): ...", "a plain def"),
        ("def pay(self, amount): ...", "a name of its own"),
    ],
)
def test_a_validator_that_could_not_be_called_is_refused(validator, cause):
    source = f"""
class Mine(aion.Workflow):
    async def run(self, ctx): ...
    @aion.update
    async def pay(self, ctx, amount): ...
    @pay.validator
    {validator}
"""
    with pytest.raises(aion.InvalidValue, match=cause):
        exec(source, {"aion": aion, "__name__": __name__})
