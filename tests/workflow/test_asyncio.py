"""asyncio in workflow code. Closing a `VirtualEngine` replays each run, which checks the order."""

import asyncio
import contextlib
import contextvars
import gc
import sys
from datetime import timedelta

import anyio
import pytest

import aion_actors as aion
from aion_actors import events, testing
from aion_actors.testing import VirtualEngine
from tests.support import PATIENCE_SECONDS, events_of, kinds

undone = []
shared_lock = asyncio.Lock()
variable = contextvars.ContextVar("variable", default="unset")


@aion.activity
async def after(seconds, value=None):
    await testing.sleep(seconds)
    if value == "fail":
        raise aion.Failure("as told")
    return seconds if value is None else value


@aion.activity
async def undo(what):
    await testing.sleep(1)
    undone.append(what)


@contextlib.contextmanager
def running(body, **settings):
    flow = aion.workflow("flow")(body)
    undone.clear()
    with VirtualEngine([flow], **settings) as engine:
        yield engine, engine.start(flow)


def outcome(body):
    """The result, how many seconds it took, and the history's kinds."""
    with running(body, hibernate_after=0.25) as (engine, run):
        began = engine.now
        return run.result(), (engine.now - began).total_seconds(), kinds(run)


def close_after_updates(run, name, count):
    """Have that many updates and then the signal "close" wait for the run's next turns."""
    run.pause()
    for _ in range(count):
        with pytest.raises(TimeoutError):
            run.update(name, timeout=0)
    run.signal("close")
    run.resume()


async def wrapped(ctx, *args):
    return await ctx.run(after, *args)


@pytest.fixture(params=["handle", "coroutine"])
def start(request):
    return wrapped if request.param == "coroutine" else lambda ctx, *args: ctx.run(after, *args)


def test_sleep_is_a_durable_timer(open_engine, clock):
    @aion.workflow
    async def nap(ctx):
        began = asyncio.get_running_loop().time()
        await asyncio.sleep(0)
        await asyncio.sleep(3600)
        return asyncio.get_running_loop().time() - began

    run = open_engine(nap, clock=clock).start(nap)
    assert [each.kind for each in run.describe().waiting_for] == ["timer"]
    run = open_engine(nap, clock=clock).get(run.id)
    clock.advance(3600)
    assert run.result(PATIENCE_SECONDS) == 3600
    assert len(events_of(run, events.TimerStarted)) == 1


def test_gather_runs_steps_together(start):
    async def body(ctx):
        failed = start(ctx, 1, "fail")
        *values, error = await asyncio.gather(
            start(ctx, 3), start(ctx, 2), asyncio.sleep(1, "slept"), failed, return_exceptions=True
        )
        return [*values, str(error)]

    assert outcome(body)[:2] == ([3, 2, "slept", "as told"], 3)


def test_as_completed_gives_results_as_they_come_and_starts_them_in_the_order_given(start):
    async def body(ctx):
        return [
            await each for each in asyncio.as_completed([start(ctx, n) for n in (5, 3, 9, 1, 7)])
        ]

    with running(body) as (_, run):
        assert run.result() == [1, 3, 5, 7, 9]
        assert [each.args for each in events_of(run, events.ActivityScheduled)] == [
            (n,) for n in (5, 3, 9, 1, 7)
        ]


@pytest.mark.parametrize("make", [lambda handle: handle, asyncio.ensure_future])
def test_wait_takes_handles_and_tasks(make):
    async def body(ctx):
        waited = [make(ctx.run(after, *args)) for args in [(9,), (1,), (2, "fail")]]
        first, rest = await asyncio.wait(waited, return_when=asyncio.FIRST_COMPLETED)
        second, rest = await asyncio.wait(rest, return_when=asyncio.FIRST_EXCEPTION)
        nothing, rest = await asyncio.wait(rest, timeout=1)
        rest.pop().cancel()
        await asyncio.wait(waited)
        return [
            first.pop().result(),
            str(second.pop().exception()),
            len(nothing),
            waited[0].cancelled(),
        ]

    result, seconds, history = outcome(body)
    assert (result, seconds, history.count("ActivityCancelled")) == ([1, "as told", 0, True], 3, 1)


def test_a_receive_that_wait_leaves_pending_consumes_nothing():
    async def body(ctx):
        flag = []
        waited = [ctx.receive("a"), ctx.receive("b"), ctx.wait_until(lambda: flag)]
        done, _ = await asyncio.wait(waited, return_when=asyncio.FIRST_COMPLETED)
        await ctx.receive("go")
        flag.append(1)
        await asyncio.wait(waited[2:])
        return [each.result() for each in done], await ctx.receive("a")

    with running(body) as (_, run):
        for name in ("b", "a", "go"):
            run.signal(name, name)
        assert run.result() == (["b"], "a")


async def with_timeout(awaitable, seconds):
    async with asyncio.timeout(seconds):
        return await awaitable


async def with_anyio(awaitable, seconds):
    with anyio.fail_after(seconds):
        return await awaitable


@pytest.mark.parametrize("limit", [asyncio.wait_for, with_timeout, with_anyio])
def test_a_timeout_cancels_the_step_once_and_one_that_is_not_reached_leaves_no_timer(limit, start):
    async def body(ctx):
        with pytest.raises(TimeoutError):
            await limit(start(ctx, 60), 5)
        return await limit(start(ctx, 1), 5)

    result, seconds, history = outcome(body)
    assert (result, seconds) == (1, 6)
    assert (history.count("ActivityCancelled"), history.count("TimerCancelled")) == (1, 1)


@pytest.mark.parametrize("limit", [asyncio.wait_for, with_timeout])
def test_a_retry_gives_a_timeout_its_time_again(limit):
    async def body(ctx):
        return await limit(ctx.receive("late"), 5)

    with running(body) as (_, run):
        with pytest.raises(aion.WorkflowFailed, match="TimeoutError"):
            run.result()
        run.retry().signal("late", 1)
        assert run.result() == 1


def test_the_timeouts_of_ctx_and_asyncio_nest_and_each_reaches_what_the_other_waits_for():
    async def body(ctx):
        log = []
        for outer, inner in [(ctx.timeout, asyncio.timeout), (asyncio.timeout, ctx.timeout)]:
            for wait in (asyncio.Event().wait, lambda: ctx.receive("never")):
                with contextlib.suppress(TimeoutError):
                    async with outer(3):
                        with contextlib.suppress(TimeoutError):
                            async with inner(1):
                                await wait()
                        async with inner(60):
                            await wait()
                log.append(asyncio.current_task().cancelling())
        return log

    assert outcome(body)[:2] == ([0] * 4, 12)


def test_a_task_group_cancels_the_rest_when_one_fails(start):
    async def body(ctx):
        async with asyncio.TaskGroup() as group:
            for args in [(60,), (1, "fail"), (60,)]:
                group.create_task(start(ctx, *args))

    with running(body) as (_, run), pytest.raises(aion.WorkflowFailed, match="as told"):
        try:
            run.result()
        finally:
            assert kinds(run).count("ActivityCancelled") == 2


def test_a_bug_in_a_task_stalls_the_run_and_loses_no_turn():
    async def buggy(ctx):
        await ctx.run(after, 1)
        raise KeyError("a bug")

    async def body(ctx):
        await asyncio.gather(buggy(ctx), ctx.run(after, 5))

    with running(body) as (_, run), pytest.raises(aion.WorkflowStalled, match="a bug"):
        run.result()


def test_shield_keeps_a_step_from_a_timeout():
    async def body(ctx):
        step = ctx.run(after, 9)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.shield(step), 1)
        return await step

    assert outcome(body)[:2] == (9, 9)


def test_locks_semaphores_events_conditions_and_queues():
    async def body(ctx):
        semaphore, lock, ready = asyncio.Semaphore(2), asyncio.Lock(), asyncio.Event()
        queue, changed, seen = asyncio.Queue(1), asyncio.Condition(), []

        async def produce(number):
            await ready.wait()
            async with semaphore:
                await ctx.run(after, 1)
            async with lock:
                await queue.put(number)

        async def consume():
            while True:
                seen.append(await queue.get())
                async with changed:
                    changed.notify_all()

        tasks = [asyncio.create_task(each) for each in (consume(), *map(produce, range(6)))]
        ready.set()
        async with changed:
            await changed.wait_for(lambda: len(seen) == len(tasks) - 1)
        return sorted(seen)

    assert outcome(body)[:2] == (list(range(6)), 3)


async def saga_step(ctx, name):
    async with ctx.saga() as saga:
        saga.undo(undo, name)
        await ctx.receive("never")


async def in_gather(ctx):
    await asyncio.gather(saga_step(ctx, "a"), saga_step(ctx, "b"))


async def in_group(ctx):
    async with asyncio.TaskGroup() as group:
        group.create_task(saga_step(ctx, "a"))
        await saga_step(ctx, "b")


async def in_anyio_group(ctx):
    async with anyio.create_task_group() as group:
        for name in "ab":
            group.start_soon(saga_step, ctx, name)


@pytest.mark.parametrize("wait", [in_gather, in_group, in_anyio_group])
@pytest.mark.parametrize("caught_as", [aion.Cancelled, asyncio.CancelledError])
def test_a_run_s_cancel_reaches_its_tasks_whose_sagas_undo(wait, caught_as):
    async def body(ctx):
        try:
            await wait(ctx)
        except caught_as:
            await ctx.run(undo, "outer")
            raise

    with running(body) as (engine, run):
        engine.settle()
        run.cancel("no longer needed")
        with pytest.raises(aion.WorkflowFailed, match="was cancelled: no longer needed"):
            run.result()
        assert sorted(undone) == ["a", "b", "outer"]


def test_anyio_s_repeated_cancel_waits_for_an_undo():
    async def body(ctx):
        async with anyio.create_task_group() as group:
            for number in range(8):
                group.start_soon(saga_step, ctx, number)
            await anyio.sleep(5)
            group.cancel_scope.cancel()
        return "done"

    with running(body) as (_, run):
        assert run.result() == "done"
        assert [each.args[0] for each in events_of(run, events.ActivityScheduled)] == list(range(8))


def test_a_task_that_is_cancelled_before_it_starts_still_cancels_its_handle():
    async def body(ctx):
        asyncio.ensure_future(ctx.run(after, 60)).cancel()
        await asyncio.sleep(100)

    assert outcome(body)[2].count("ActivityCancelled") == 1


def test_the_future_of_a_handle_follows_it_and_is_reported_if_its_failure_is_not_seen():
    async def body(ctx):
        done, cancelled = ctx.run(after, 1), ctx.run(after, 60)
        futures = [asyncio.ensure_future(each) for each in (cancelled, ctx.run(after, 1, "fail"))]
        await done
        cancelled.cancel()
        await asyncio.sleep(1)
        value = await asyncio.ensure_future(done)
        asyncio.ensure_future(ctx.run(after, 60)).cancel()
        return value, futures[0].cancelled()

    with running(body) as (_, run):
        assert (run.result(), kinds(run).count("ActivityCancelled")) == ((1, True), 2)
        assert [(each.name, each.reason[:32]) for each in run.describe().unhandled] == [
            ("after", "it was never awaited, and failed")
        ]


async def own_task():
    return asyncio.current_task().get_name()


async def bare_future():
    future = asyncio.Future()
    future.get_loop().call_later(1, future.set_result, "set")
    return await future


async def cancels_itself():
    asyncio.current_task().cancel("by itself")
    try:
        await asyncio.sleep(60)
    except asyncio.CancelledError as cancel:
        return f"{cancel} {asyncio.current_task().uncancel()}"


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        (own_task, "Task-3"),
        (bare_future, "set"),
        (cancels_itself, "by itself 0"),
        (lambda: asyncio.sleep(0, "yielded"), "yielded"),
    ],
)
def test_a_run_goes_the_same_way_however_late_it_first_uses_asyncio(use, expected):
    def go(is_early):
        async def body(ctx):
            log = []
            if is_early:
                asyncio.current_task()

            async def branch(name, seconds, last):
                await ctx.sleep(seconds)
                log.append(name)
                log.append(await last())

            await ctx.gather(branch("parked", 5, own_task), branch("first", 1, use))
            return log

        return outcome(body)

    assert go(is_early=False) == go(is_early=True)
    assert go(is_early=False)[0] == ["first", expected, "parked", "Task-2"]


@pytest.mark.skipif(sys.version_info < (3, 12), reason="no task starts eagerly")
def test_an_eager_task_can_await_the_run_s_tasks_and_is_unwound_with_the_run():
    unwound = []

    async def node(ctx, seconds):
        try:
            return await asyncio.create_task(wrapped(ctx, seconds))
        finally:
            unwound.append(aion.current_context() is ctx)

    async def body(ctx):
        loop = asyncio.get_running_loop()
        tasks = [asyncio.eager_task_factory(loop, node(ctx, n)) for n in (60, 2)]
        await ctx.sleep(1)
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        tasks[0].cancel()
        await asyncio.wait(tasks)
        return tasks[0].cancelled(), tasks[1].result()

    result, seconds, history = outcome(body)
    assert (result, seconds, history.count("ActivityCancelled")) == ((True, 2), 2, 1)
    gc.collect()
    assert set(unwound) == {True}

    async def awaits_a_handle(ctx):
        await asyncio.eager_task_factory(asyncio.get_running_loop(), wrapped(ctx, 1))

    with (
        running(awaits_a_handle) as (_, run),
        pytest.raises(aion.WorkflowStalled, match="create_t"),
    ):
        run.result()


def test_tasks_that_are_left_are_cancelled_clean_up_and_are_reported():
    async def fails():
        raise ValueError("unseen")

    async def body(ctx):
        tasks = [
            asyncio.create_task(each) for each in (saga_step(ctx, "a"), wrapped(ctx, 60), fails())
        ]
        await asyncio.sleep(1)
        return len(tasks)

    with running(body) as (_, run):
        assert (run.result(), undone) == (3, ["a"])
        assert [(each.name, each.reason[:20]) for each in run.describe().unhandled] == [
            ("wrapped", "it was cancelled, as"),
            ("fails", "it was never awaited"),
        ]


def test_an_update_that_comes_too_late_holds_back_no_signal_from_a_clean_up():
    class Tidy(aion.Workflow):
        async def run(self, ctx):
            async def tidy():
                try:
                    await asyncio.sleep(60)
                finally:
                    await ctx.receive("tidied")

            await asyncio.wait([asyncio.create_task(tidy())], timeout=1)
            return "done"

        @aion.update
        async def late(self, ctx):
            return "handled"

    with VirtualEngine([Tidy]) as engine:
        run = engine.start(Tidy)
        engine.advance(1)
        with pytest.raises(TimeoutError):
            run.update(Tidy.late, timeout=1)
        engine.restart()
        run.signal("tidied")
        assert run.result(timeout=60) == "done"
        assert [(each.kind, each.name) for each in run.describe().unhandled] == [("update", "late")]


def test_ctx_s_combinators_take_asyncio_s_awaitables_and_tasks_have_their_own_variables():
    async def change():
        variable.set("changed")
        await asyncio.sleep(1)
        return aion.current_context().workflow_id

    async def body(ctx):
        variable.set("main")
        loser = asyncio.create_task(asyncio.sleep(60))
        index, value = await ctx.race(loser, asyncio.create_task(change()))
        return index, value == ctx.workflow_id, variable.get(), loser.cancelled()

    assert outcome(body)[0] == (1, True, "main", True)
    assert aion.current_context() is None


def test_update_handlers_share_a_lock_and_updates_finished_waits_for_them():
    class Account(aion.Workflow):
        def __init__(self):
            self.lock, self.balance = asyncio.Lock(), 0

        async def run(self, ctx):
            await ctx.receive("close")
            await ctx.updates_finished()
            return self.balance

        @aion.update
        async def add(self, ctx):
            async with self.lock:
                before = self.balance
                await asyncio.sleep(1)
                self.balance = before + 1

    with VirtualEngine([Account]) as engine:
        run = engine.start(Account)
        close_after_updates(run, "add", 3)
        assert run.result() == 3


def test_handlers_that_wait_for_the_other_updates_do_not_wait_for_each_other():
    class Closing(aion.Workflow):
        async def run(self, ctx):
            await ctx.receive("close")
            await ctx.updates_finished()

        @aion.update
        async def drain(self, ctx):
            await ctx.sleep(1)
            await ctx.updates_finished()

    with VirtualEngine([Closing]) as engine:
        run = engine.start(Closing)
        close_after_updates(run, "drain", 2)
        run.result()
        assert kinds(run).count("UpdateCompleted") == 2


@pytest.mark.parametrize("count", [1, 250])
def test_neither_a_failed_message_nor_a_snapshot_loses_what_an_entity_s_callbacks_do(count):
    class Tally(aion.Entity):
        state: int = 0

        async def handle_call(self, ctx, message):
            if message == "fail":
                raise aion.Failure("as told")
            if message == "add":
                asyncio.get_running_loop().call_soon(self.add)
            return self.state

        def add(self):
            self.state += 1

    with VirtualEngine([Tally]) as engine:
        tally = engine.entity(Tally, "one")
        for _ in range(count):
            tally.call("add")
        with pytest.raises(aion.Failure):
            tally.call("fail")
        assert tally.call("read") == count


def test_a_dropped_run_leaves_nothing_for_the_collector_to_run():
    unwound = []

    async def numbers(ctx):
        try:
            yield 1
        finally:
            unwound.append(aion.current_context() is ctx)

    async def body(ctx):
        generator = numbers(ctx)
        cycle = [generator]
        cycle.append(cycle)
        await anext(generator)
        await in_anyio_group(ctx)

    with running(body, hibernate_after=1) as (engine, _):
        engine.advance(2)
        assert unwound == [True]
    gc.collect()
    assert unwound == [True, True]


def test_the_tasks_that_a_dropped_run_s_clean_up_starts_neither_run_nor_cause_a_warning(recwarn):
    async def body(ctx):
        try:
            await ctx.receive("never")
        finally:
            await asyncio.gather(asyncio.shield(wrapped(ctx, 1)), wrapped(ctx, 2), ctx.sleep(1))

    with running(body, hibernate_after=1) as (engine, run):
        engine.advance(2)
        assert kinds(run) == ["WorkflowStarted"]
    gc.collect()
    assert not recwarn.list


async def spins(ctx):
    while True:
        await asyncio.sleep(0)


async def shares_a_lock(ctx):
    future = asyncio.get_running_loop().create_future()
    await asyncio.gather(future, ctx.step("set", lambda: future.set_result(1)))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda ctx: asyncio.to_thread(print), r"to_thread\(\) at .*starts a thread.*ctx\.step"),
        (lambda ctx: asyncio.open_connection("localhost", 1), r"open_connection\(\).*does I/O"),
        (lambda ctx: asyncio.create_subprocess_shell("true"), "starts a process"),
        (lambda ctx: anyio.to_thread.run_sync(print), "starts a thread"),
        (lambda ctx: asyncio.Task(asyncio.Event().wait()), "asyncio.create_task"),
        (lambda ctx: next(iter(asyncio.as_completed({wrapped(ctx, 1)}))), "Use a list"),
        (spins, "without waiting"),
    ],
)
@pytest.mark.filterwarnings("ignore:coroutine 'Event.wait' was never awaited")
def test_what_cannot_be_replayed_stalls_the_run_naming_the_call_to_use(call, cause, monkeypatch):
    monkeypatch.setattr("aion_actors.nif.event_loop._MAX_IDLE_YIELDS", 1000)

    async def body(ctx):
        with contextlib.suppress(Exception):
            await call(ctx)

    with running(body) as (_, run), pytest.raises(aion.WorkflowStalled, match=cause):
        run.result()
    gc.collect()


def test_a_run_s_future_cannot_be_settled_from_a_step():
    with running(shares_a_lock) as (_, run), pytest.raises(aion.WorkflowFailed, match="own code"):
        run.result()


@pytest.mark.parametrize("check_determinism", [True, False])
def test_a_replay_works_inside_another_loop_s_task(check_determinism):
    async def body(ctx):
        return await asyncio.wait_for(ctx.run(after, 1), timedelta(hours=1).total_seconds())

    async def outer():
        task = asyncio.current_task()
        with running(body, check_determinism=check_determinism) as (_, run):
            assert run.result() == 1
        return asyncio.current_task() is task

    assert asyncio.run(outer())


@pytest.mark.parametrize("name", ["jobs", "stop"])
def test_a_query_or_a_step_that_changes_a_queue_or_an_event_fails_and_leaves_it_as_it_was(name):
    class Worker(aion.Workflow):
        async def run(self, ctx):
            self.jobs, self.stop = asyncio.Queue(), asyncio.Event()
            self.jobs.put_nowait("job")
            with pytest.raises(aion.ActivityFailed, match=f"InvalidValue: the step .* self.{name}"):
                await ctx.step("meddle", self.meddle)
            await ctx.receive("go")
            return self.jobs.qsize(), self.stop.is_set()

        @aion.query
        def meddle(self):
            return self.jobs.get_nowait() if name == "jobs" else self.stop.set()

    with VirtualEngine([Worker]) as engine:
        run = engine.start(Worker)
        engine.settle()
        with pytest.raises(aion.QueryFailed, match=f"changed self.{name}"):
            run.query("meddle")
        run.signal("go")
        assert run.result() == (1, False)
