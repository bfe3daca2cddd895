"""Continue-as-new: what it carries over, and what it cancels."""

import asyncio

import pytest

import aion_actors as aion
from aion_actors import events
from aion_actors.history import rows
from tests.engine.helpers import hibernate, scheduler_calls, waiter
from tests.support import PATIENCE_SECONDS, kinds, wait_for, wait_for_event


@aion.workflow
async def relay(ctx, seen: list):
    """Each run takes one "add". After a "hold", the next waits for "go" before it takes any."""
    ctx.on_query("seen", lambda: seen)
    if seen[-1:] == ["hold"]:
        await ctx.receive("go")
    item = await ctx.receive("add")
    if item is None:
        return seen
    ctx.continue_as_new([*seen, item])


@aion.workflow
async def tally(ctx, total: int):
    number = await ctx.receive("add")
    if number is None:
        return total
    ctx.continue_as_new(total + number)


def pile_up(engine, run, items):
    """Signals that are all recorded before the run's code sees any."""

    async def send():
        handle = await engine.aio.get(run.id)
        await asyncio.gather(*(handle.signal("add", item) for item in items))

    run.pause()
    asyncio.run(send())


def next_run(engine, run):
    wait_for(lambda: engine.get(run.id).run_id != run.run_id)
    return engine.get(run.id)


@pytest.mark.parametrize("hibernate_after", [0, 60])
def test_signals_from_many_threads_all_arrive_in_order(open_engine, threads, hibernate_after):
    run = open_engine(relay, hibernate_after=hibernate_after).start(relay, [])
    list(threads.map(lambda each: [run.signal("add", (each, n)) for n in range(15)], range(6)))
    run.signal("add", None)
    seen = run.result(PATIENCE_SECONDS)
    for sender in range(6):
        assert [n for each, n in seen if each == sender] == list(range(15))


@pytest.mark.parametrize("cold", ["restarted", "hibernated"])
def test_a_backlog_is_read_back_from_the_store(open_engine, clock, cold):
    items = [1, "hold", 2, 3, "hold", 4]
    engine = open_engine(relay, clock=clock, hibernate_after=1)
    run = engine.start(relay, [], id="relay")
    pile_up(engine, run, items)
    run.resume()
    for taken in (2, 5):
        assert run.query("seen") == items[:taken]
        if cold == "restarted":
            run = open_engine(relay, clock=clock).get("relay")
        else:
            hibernate(run, clock)
        run.signal("add", f"late {taken}")
        run.signal("go")
    run.signal("add", None)
    assert run.result(PATIENCE_SECONDS) == [*items, "late 2", "late 5"]


def test_a_backlog_costs_work_and_writes_in_proportion_to_its_size(open_watched):
    engine, store = open_watched(tally)

    def cost(count):
        run = engine.start(tally, 0)
        pile_up(engine, run, [*[1] * count, None])
        store.commits.clear()
        calls = scheduler_calls(engine, lambda: (run.resume(), run.result(PATIENCE_SECONDS)))
        assert run.result() == count
        return calls, sum(len(commit.rows) for commit in store.commits)

    for small, large in zip(cost(200), cost(800), strict=True):
        assert large < 5 * small


def test_a_rollover_whose_commit_fails_is_made_again(open_watched):
    engine, store = open_watched(relay)
    run = engine.start(relay, [])
    pile_up(engine, run, [1, 2, 3, None])
    run_id = run.run_id

    def closes_the_first_run(commit):
        return any(key.endswith(run_id.encode()) for key in commit.rows)

    store.fails = lambda commit: not store.failures and closes_the_first_run(commit)
    try:
        run.resume()
    except aion.StoreError:  # It may share the commit that fails.
        run.resume()
    assert run.result(PATIENCE_SECONDS) == [1, 2, 3]
    assert store.failures == 1


def test_a_repeated_start_is_compared_with_the_first_input(open_engine):
    run = open_engine(tally).start(tally, 10, id="tally")
    for number in (1, 2):
        run.signal("add", number)
    engine = open_engine(tally)
    again = engine.start(tally, 10, id="tally")
    again.signal("add", None)
    assert again.result(PATIENCE_SECONDS) == 13
    with pytest.raises(aion.IdConflict):
        engine.start(tally, 13, id="tally")


def test_each_run_has_its_own_history_and_result_follows_them(open_engine):
    engine = open_engine(tally)
    first = engine.start(tally, 0)
    first.signal("add", 5)
    second = next_run(engine, first)
    assert kinds(first) == ["WorkflowStarted", "SignalReceived", "WorkflowContinuedAsNew"]
    assert kinds(second) == ["WorkflowStarted"]
    assert first.status() == "running"
    first.signal("add", None)
    assert engine.get(first.id, run_id=first.run_id).result(PATIENCE_SECONDS) == 5


def test_a_signal_key_holds_across_runs_restarts_and_the_end(open_engine):
    engine = open_engine(tally)
    run, other = engine.start(tally, 0, id="tally"), engine.start(tally, 0, id="other")
    for each in (run, run, other):
        each.signal("add", 1, key="k" * 400)
    next_run(engine, run)
    engine = open_engine(tally)
    for run in (engine.get("tally"), engine.get("other")):
        run.signal("add", 100, key="k" * 400)
        run.signal("add", None, key="last")
        assert run.result(PATIENCE_SECONDS) == 1
        run.signal("add", None, key="last")
        with pytest.raises(aion.NotRunning):
            run.signal("add", None, key="new")


@pytest.mark.parametrize("key", ["", 7, "k" * 401, "a\n"])
def test_a_bad_key_is_refused(open_engine, key):
    with pytest.raises(aion.InvalidValue, match="deduplication key"):
        open_engine(tally).start(tally, 0).signal("add", 1, key=key)


def test_children_carry_over_with_their_policies(open_engine):
    @aion.workflow
    async def parent(ctx, runs_left: int):
        if runs_left == 2:
            for policy in ("cancel", "terminate", "abandon"):
                ctx.spawn(waiter, id=policy, on_parent_close=policy)
            ctx.spawn(waiter, id="joined")
        if runs_left:
            ctx.continue_as_new(runs_left - 1)
        return await ctx.join("joined")

    engine = open_engine(parent, waiter)
    engine.start(parent, 2, id="parent")
    wait_for(lambda: "ChildWorkflowJoined" in kinds(engine.get("parent")))
    assert engine.count(type="waiter", status="running") == 4
    engine = open_engine(parent, waiter)
    engine.get("joined").signal("go", "done")
    assert engine.get("parent").result(PATIENCE_SECONDS) == "done"
    wait_for(lambda: engine.get("cancel").status() == "cancelled")
    assert engine.get("terminate").status() == "terminated"
    assert engine.get("abandon").status() == "running"


def test_a_parent_gets_the_result_of_its_childs_last_run(open_engine):
    @aion.workflow
    async def parent(ctx):
        child = ctx.spawn(tally, 0)
        for number in (1, 2, None):
            await child.signal("add", number)
        return await child

    assert open_engine(parent, tally).start(parent).result(PATIENCE_SECONDS) == 3


def test_a_cancel_not_yet_raised_reaches_the_next_run(open_engine):
    engine = open_engine(relay)
    run = engine.start(relay, [], id="relay")
    run.query("seen")
    pile_up(engine, run, [1])
    run.cancel("enough")
    engine = open_engine(relay)
    engine.get("relay").resume()
    with pytest.raises(aion.WorkflowFailed, match="cancelled: enough"):
        engine.get("relay").result(PATIENCE_SECONDS)
    assert kinds(engine.get("relay")) == ["WorkflowStarted", "WorkflowCancelled"]


def test_activities_timers_and_tasks_are_cancelled(open_watched, clock, gate):
    @aion.activity
    def endless():
        gate.wait(aion.current_activity())

    async def branch(ctx):
        try:
            await ctx.sleep("1h")
        finally:
            ctx.spawn(waiter)

    @aion.workflow
    async def busy(ctx, first: bool):
        if not first:
            return await ctx.receive("go")
        ctx.run(endless)
        ctx.task(branch(ctx))
        await ctx.receive("go")
        try:
            ctx.continue_as_new(False)
        finally:
            await ctx.spawn(waiter)

    engine, store = open_watched(busy, waiter, clock=clock)
    run = engine.start(busy, True)
    gate.reached()
    run.signal("go")
    run = next_run(engine, run)
    wait_for(lambda: gate.arrivals[0].cancelled)
    assert not store.keys(rows.TIMERS)
    gate.open()
    clock.advance("2h")
    run.signal("go", "done")
    assert run.result(PATIENCE_SECONDS) == "done"
    assert kinds(run) == ["WorkflowStarted", "SignalReceived", "WorkflowCompleted"]
    assert engine.count(type="waiter") == 0


def test_should_continue_as_new_keeps_the_limit_that_the_run_began_with(open_engine):
    @aion.workflow
    async def batches(ctx, sizes: list[int]):
        size = 0
        while not ctx.should_continue_as_new:
            if not await ctx.receive("add"):
                return sizes
            size += 1
        ctx.continue_as_new([*sizes, size])

    run = open_engine(batches, continue_after_events=6).start(batches, [], id="batches")
    for _ in range(4):
        run.signal("add", True)
    run = open_engine(batches, continue_after_events=3).get("batches")
    for more in (True, True, True, False):
        run.signal("add", more)
        run.describe()
    assert run.result(PATIENCE_SECONDS) == [5, 2]


def test_should_continue_as_new_counts_bytes_too(open_engine):
    @aion.workflow
    async def heavy(ctx):
        return [(await ctx.receive("add"), ctx.should_continue_as_new)[1] for _ in range(2)]

    run = open_engine(heavy).start(heavy)
    for _ in range(2):
        run.signal("add", bytes(17 * 1024 * 1024))
    assert run.result(PATIENCE_SECONDS) == [False, True]


def test_arguments_that_do_not_fit_stall_the_run_before_it_ends(open_engine):
    @aion.workflow
    async def careless(ctx, count: int):
        ctx.continue_as_new("many")

    run = open_engine(careless).start(careless, 1)
    assert "cannot continue as new" in wait_for_event(run, events.WorkflowStalled).reason
    assert "WorkflowContinuedAsNew" not in kinds(run)


def test_a_run_that_continues_for_ever_holds_up_no_other(open_engine):
    @aion.workflow
    async def spin(ctx):
        ctx.continue_as_new()

    engine = open_engine(spin, waiter)
    spinning, other = engine.start(spin), engine.start(waiter)
    other.signal("go", 1)
    assert other.result(PATIENCE_SECONDS) == 1
    spinning.terminate()
    assert spinning.status() == "terminated"


def test_a_retry_of_a_later_run_gets_its_backlog_again(open_engine):
    refusals = [aion.Failure("not now")]

    @aion.activity
    def accept(item):
        if item == 2 and refusals:
            raise refusals.pop()
        return item

    @aion.workflow
    async def picky(ctx, seen: list):
        if (item := await ctx.receive("add")) is None:
            return seen
        ctx.continue_as_new([*seen, await ctx.run(accept, item)])

    engine = open_engine(picky)
    run = engine.start(picky, [], id="picky")
    pile_up(engine, run, [1, 2, 3, None])
    run.resume()
    with pytest.raises(aion.WorkflowFailed, match="not now"):
        run.result(PATIENCE_SECONDS)
    engine = open_engine(picky)
    assert engine.get("picky").retry().result(PATIENCE_SECONDS) == [1, 2, 3]
    assert engine.start(picky, [], id="picky").describe().status == "completed"


def test_a_wait_for_should_continue_as_new_is_ended_by_updates_alone(open_engine):
    class Counter(aion.Workflow):
        async def run(self, ctx, count):
            self.count = count
            await ctx.wait_until(lambda: ctx.should_continue_as_new)
            await ctx.updates_finished()
            ctx.continue_as_new(self.count)

        @aion.update
        async def add(self, ctx):
            self.count += 1
            return self.count

    engine = open_engine(Counter, continue_after_events=10)
    run = engine.start(Counter, 0, id="counter")
    assert [run.update(Counter.add) for _ in range(20)] == list(range(1, 21))
    assert len(engine.get("counter").history()) < 15
