"""An update's validator, for callers in the engine's process and in another."""

import asyncio
import contextlib
import io
from concurrent.futures import ThreadPoolExecutor

import pytest

import aion_actors as aion
from aion_actors import events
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

    @aion.query
    def left(self) -> int:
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


def test_a_signal_that_its_run_ends_before_is_refused_to_its_sender():
    async def send(engine):
        run = await engine.aio.start(Account)
        calls = [run.update("withdraw", 1), run.signal("close")]
        calls += [run.update("withdraw", 2), run.signal("go")]
        return await asyncio.gather(*calls, return_exceptions=True)

    with aion.Engine(":memory:", [Account]) as engine:
        assert list(map(type, asyncio.run(send(engine))))[2:] == [aion.NotRunning] * 2


def give_up_on(run, amount):
    def was_sent():
        with pytest.raises(TimeoutError) as raised:
            run.update("withdraw", amount, timeout=0.01)
        return "no answer came" in str(raised.value)

    wait_for(was_sent)


def recorded(run):
    messages = events.UpdateRequested | events.SignalReceived
    return [getattr(e, "args", e.name) for e in run.history() if isinstance(e, messages)]


def test_queued_ones_are_checked_in_order_by_the_next_engine(location, open_engine, caplog):
    with aion.Client(location) as client:
        run = client.start(Account)
        for amount in (30, 80, 60):
            give_up_on(run, amount)
            run.signal("go")
        open_engine(Account)
        assert run.query("left") == 10
        assert recorded(run) == [(30,), "go", "go", (60,), "go"]
    wait_for(lambda: "A queued Update was refused: Overdrawn: only 70 left" in caplog.text)


def test_a_paused_run_keeps_them_through_a_restart_and_holds_up_no_other(open_engine):
    engine = open_engine(Account)
    run, other = engine.start(Account), engine.start(Account)
    assert run.query("left") == 100
    run.pause()
    give_up_on(run, 80)
    give_up_on(run, 70)
    run.signal("close")
    assert (other.update("withdraw", 1), run.query("left"), recorded(run)) == (99, 100, [])
    run = open_engine(Account).get(run.id)
    run.resume()
    assert run.result(PATIENCE_SECONDS) == 20


def test_a_caller_in_another_process_gets_its_answer_from_a_later_owner(site, threads):
    engine = site.engine([Account])
    run = site.client().start(Account)
    run.pause()
    answer = threads.submit(run.update, "withdraw", 101)
    wait_for(lambda: site.store.keys(b"D"))
    engine.close()
    site.engine([Account])
    run.resume()
    with pytest.raises(Overdrawn):
        answer.result(PATIENCE_SECONDS)
    assert site.store.keys(b"D", b"Xq") == []


def test_an_engine_without_the_code_keeps_one_unchecked_and_unrecorded(tmp_path):
    with aion.Client(tmp_path) as client:
        run = client.start(Account)
        give_up_on(run, 101)
        give_up_on(run, 1)
        with aion.Engine(tmp_path) as engine:
            wait_for(lambda: run.status() == "stalled")
            engine.load(Account)
            assert run.query("left") == 99
        assert recorded(run) == [(1,)]


def test_a_run_that_stalls_tells_the_caller_and_checks_it_when_revived():
    is_broken = [True]

    class Fragile(Account):
        @aion.update
        async def crash(self, ctx) -> None:
            await ctx.signal(ctx.workflow_id, "nothing")
            assert not is_broken

    async def send(engine):
        run = await engine.aio.start(Fragile)
        await run.pause()
        updates = (run.update("crash"), run.update("withdraw", 30))
        calls = asyncio.gather(*updates, return_exceptions=True)
        await asyncio.create_task(run.signal("go"))  # Tasks send in the order of their start.
        await run.resume()
        assert [type(each) for each in await calls] == [aion.WorkflowStalled] * 2
        is_broken.clear()
        await run.retry()
        return await run.query("left")

    with aion.Engine(":memory:", [Fragile]) as engine:
        assert asyncio.run(send(engine)) == 70


@pytest.fixture
def paused():
    """A paused run that has an update to check, with a signal behind it."""
    with VirtualEngine([Account], max_pending_signals=3) as engine:
        run = engine.start(Account, id="account")
        run.pause()
        give_up_on(run, 30)
        run.signal("go", key="once")
        yield engine, run


def test_those_that_wait_are_exported_and_imported_once(paused):
    engine, run = paused
    engine.export_histories(file := io.StringIO(), [run.id])
    with VirtualEngine([Account]) as other:
        for _ in range(2):
            other.import_histories(io.StringIO(file.getvalue()))
            other.settle()
        run = other.get(run.id)
        run.resume()
        assert (run.query("left"), recorded(run)) == (70, [(30,), "go"])


def test_those_that_wait_are_held_to_keys_and_limits_and_end_with_the_run(paused, caplog):
    _, run = paused
    with pytest.raises(aion.IdConflict):
        run.signal("close", key="once")
    run.signal("go")
    with pytest.raises(aion.TooManySignals):
        run.signal("go")
    run.terminate()
    assert recorded(run) == []
    wait_for(lambda: caplog.text.count("was refused: workflow 'account' has ended") == 3)


def test_one_that_a_test_could_never_get_an_answer_to_is_kept_too(paused):
    engine, run = paused
    with pytest.raises(aion.Deadlock, match="is paused"):
        run.update("withdraw", 5)
    engine.restart()
    engine.get(run.id).resume()
    assert engine.get(run.id).query("left") == 65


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
