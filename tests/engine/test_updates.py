"""Updates: recorded calls that change a run's state and return a value."""

import asyncio

import attrs
import pytest

import aion_actors as aion
from aion_actors import events
from tests.engine.helpers import Declined
from tests.support import PATIENCE_SECONDS, events_of, kinds, wait_for_event


@attrs.frozen
class Total:
    value: int


class Basket(aion.Workflow):
    """Ends on "stop", or continues as new if the payload says so."""

    async def run(self, ctx, items: list[int]):
        self.items = items
        if await ctx.receive("stop") == "continue":
            ctx.continue_as_new(self.items)
        return self.items

    @aion.update
    async def add(self, ctx, number: int) -> Total:
        if number < 0:
            raise Declined(number)
        self.items.append(number)
        return Total(sum(self.items))

    @aion.update
    async def add_on_go(self, ctx, number: int) -> Total:
        await ctx.receive("go")
        return await self.add(ctx, number)

    @aion.update
    async def impatient(self, ctx):
        await ctx.receive("never", timeout=0)

    @aion.update
    async def broken(self, ctx):
        await ctx.sleep(0)
        raise KeyError("a bug")


@pytest.fixture(params=[60, 0], ids=["resident", "hibernating"])
def reopen(request, open_engine):
    """Restarts the engine, and gives the one basket."""
    options = {"hibernate_after": request.param}
    return lambda: open_engine(Basket, **options).start(Basket, [], id="basket")


@pytest.fixture
def run(reopen):
    return reopen()


@pytest.fixture
def send(threads):
    """Sends an update from another thread, and gives its future once it is recorded."""

    def send(run, *args, **options):
        before = len(events_of(run, events.UpdateRequested))
        future = threads.submit(run.update, *args, timeout=PATIENCE_SECONDS, **options)
        wait_for_event(run, events.UpdateRequested, before + 1)
        return future

    return send


def finish(run):
    run.signal("stop")
    return run.result(PATIENCE_SECONDS)


def test_an_update_changes_the_state_and_returns_a_typed_value(run, reopen):
    assert run.update(Basket.add, 1) == Total(1)
    run = reopen()
    assert run.update("add", 2) == Total(3)
    assert finish(run) == [1, 2]
    with pytest.raises(aion.NotRunning):
        run.update("add", 3)


def test_a_failure_or_a_timeout_goes_to_the_caller_and_the_run_carries_on(run):
    with pytest.raises(Declined) as caught:
        run.update("add", -4)
    assert caught.value.code == -4
    with pytest.raises(TimeoutError):
        run.update("impatient")
    assert run.update("add", 1) == Total(1)


def test_a_bad_call_is_refused_before_anything_is_recorded(run):
    for args in [("add", "one"), ("add",), ("add", 1, 2), ("add", object()), (None,)]:
        with pytest.raises(aion.InvalidValue):
            run.update(*args)
    with pytest.raises(aion.UnknownUpdate, match="add, add_on_go"):
        run.update("run")
    assert kinds(run) == ["WorkflowStarted"]


def test_a_handler_must_be_async():
    with pytest.raises(aion.InvalidValue, match="async def"):
        aion.update(lambda self, ctx: None)


def test_updates_are_branches_begun_in_arrival_order(run, send):
    first, second = send(run, "add_on_go", 1), send(run, "add_on_go", 2)
    assert run.update("add", 10) == Total(10)
    run.signal("go")
    run.signal("go")
    assert (first.result(), second.result()) == (Total(11), Total(13))


def test_an_update_outlives_a_restart_and_its_key_finds_it_again(run, reopen, send, threads):
    cut_off = send(run, "add_on_go", 1, key="k")
    run = reopen()
    assert isinstance(cut_off.exception(), aion.Closed)
    again = threads.submit(run.update, "add_on_go", 1, key="k")
    run.signal("go")
    assert again.result(PATIENCE_SECONDS) == Total(1)
    assert finish(run) == [1]


def test_one_whose_caller_gave_up_is_still_handled(run):
    with pytest.raises(TimeoutError):
        run.update("add_on_go", 1, timeout=0.01)
    wait_for_event(run, events.UpdateRequested)
    run.signal("go")
    assert finish(run) == [1]


def test_a_repeated_key_gets_the_first_outcome_even_after_the_end(run, reopen):
    def check(run):
        assert run.update("add", 1, key="good") == Total(1)
        with pytest.raises(Declined):
            run.update("add", -1, key="bad")

    check(run)
    run.signal("stop", "continue")
    check(run := reopen())
    assert finish(run) == [1]
    check(run)


@pytest.mark.parametrize("ending", ["return", "continue", "terminate", "cancel"])
def test_a_caller_is_told_if_the_run_ends_first(run, send, ending):
    unfinished = send(run, "add_on_go", 1, key="k")
    if ending in ("terminate", "cancel"):
        getattr(run, ending)()
    else:
        run.signal("stop", ending)
    assert isinstance(unfinished.exception(), aion.NotRunning)
    with pytest.raises(aion.NotRunning):
        run.update("add_on_go", 1, key="k")


def test_updates_not_begun_carry_over_to_the_next_run(run, reopen, send):
    run.pause()
    run.signal("stop", "continue")
    quick = send(run, "add", 1)
    send(run, "add_on_go", 2, key="k")
    run.resume()
    assert quick.result() == Total(1)
    assert "UpdateCompleted" not in kinds(run)
    run = reopen()
    run.signal("go")
    assert run.update("add_on_go", 2, key="k") == Total(3)
    assert finish(run) == [1, 2]


def test_a_bug_after_a_handlers_first_step_stalls_the_run_and_tells_the_callers(run):
    for args in [("broken",), ("add", 1)]:
        with pytest.raises(aion.WorkflowStalled, match="a bug"):
            run.update(*args, timeout=PATIENCE_SECONDS)


def test_an_update_that_could_not_be_recorded_leaves_no_trace_of_its_key(open_watched):
    engine, store = open_watched(Basket)
    run = engine.start(Basket, [])
    with store.broken(), pytest.raises(aion.StoreError, match="nothing was recorded"):
        run.update("add", 1, key="k")
    assert run.update("add", 2, key="k") == Total(2)


def test_the_caller_of_a_recorded_update_waits_out_a_failed_commit(open_watched, send):
    engine, store = open_watched(Basket)
    run = engine.start(Basket, [])
    recorded = send(run, "add_on_go", 1)
    run.pause()
    for name in ("go", "stop"):
        run.signal(name)
    with store.broken(), pytest.raises(aion.StoreError):
        run.resume()
    run.resume()
    assert recorded.result() == Total(1)
    assert run.result(PATIENCE_SECONDS) == [1]


def test_updates_work_from_asyncio(open_engine):
    async def main(aio):
        run = await aio.start(Basket, [])
        return await asyncio.gather(*(run.update(Basket.add, 1) for _ in range(50)))

    assert asyncio.run(main(open_engine(Basket).aio)) == [Total(n) for n in range(1, 51)]


def test_tasks_send_their_requests_in_the_order_in_which_they_were_started(open_engine):
    async def main(aio):
        run = await aio.start(Basket, [])
        sends = (run.signal("n", n) if n % 2 else run.update(Basket.add, n) for n in range(20))
        await asyncio.gather(*sends)
        return await run.history()

    history = asyncio.run(main(open_engine(Basket).aio))
    sent = [e for e in history if isinstance(e, events.SignalReceived | events.UpdateRequested)]
    assert [e.args[0] if e.name == "add" else e.payload for e in sent] == list(range(20))
