import asyncio
import socket
import threading

import pytest

import aion_actors as aion
from aion_actors import events
from tests.engine.helpers import Collector, Declined, echo, running, waiter
from tests.support import kinds, wait_for


@aion.workflow
async def add(ctx, left: int, right: int = 1) -> int:
    return left + right


def test_a_run_gives_its_result_status_and_numbered_history(open_engine):
    run = open_engine(add).start(add, 2, 3, id="sum")
    assert (run.result(), run.status(), run.id, run.pid) == (5, "completed", "sum", None)
    started, completed = run.history()
    assert (started.seq, started.family, started.args) == (1, "workflow", (2, 3))
    assert (completed.seq, completed.result) == (2, 5)


def test_an_ended_run_is_found_after_a_restart_without_its_code(open_engine):
    run = open_engine(add).start("add", 2)
    run.result()
    found = open_engine().get(run.id, run.run_id)
    assert found == run
    assert found.result(timeout=0) == 3


def test_get_refuses_an_unknown_id_or_run_id(open_engine):
    engine = open_engine(echo)
    engine.start(echo, 1, id="known")
    with pytest.raises(aion.WorkflowNotFound, match="unknown"):
        engine.get("unknown")
    with pytest.raises(aion.WorkflowNotFound, match="no run 'other'"):
        engine.get("known", "other")


@pytest.mark.parametrize(
    ("args", "id"),
    [
        ((add,), "x"),
        ((add, "one"), "x"),
        ((add, 1, 2, 3), "x"),
        ((waiter,), "x"),
        (("missing",), "x"),
        ((print,), "x"),
        ((add, 1), ""),
        ((add, 1), "é" * 201),
        ((add, 1), "a\nb"),
        ((add, 1), 7),
    ],
)
def test_a_start_that_does_not_fit_is_refused_and_records_nothing(open_watched, args, id):
    engine, store = open_watched(add)
    with pytest.raises(aion.InvalidValue):
        engine.start(*args, id=id)
    assert not store.commits


def test_the_longest_id_and_type_name_work_together(open_engine):
    @aion.workflow(name="n" * 400)
    async def nested(ctx, depth):
        await ctx.sleep(0)
        return await ctx.spawn(nested, depth - 1) if depth else "bottom"

    assert open_engine(nested).start(nested, 3, id="é" * 200).result() == "bottom"


def test_fifty_threads_that_start_one_id_get_one_run(open_engine, threads):
    engine, together = open_engine(Collector, echo), threading.Barrier(50)

    def start(_):
        together.wait()
        return engine.start(Collector, id="one")

    (run,) = set(threads.map(start, range(50)))
    with pytest.raises(aion.IdConflict, match="is a 'Collector'"):
        engine.start(echo, 1, id="one")
    run.signal("add")
    assert run.result() == []
    assert kinds(run) == ["WorkflowStarted", "SignalReceived", "WorkflowCompleted"]


def test_a_repeated_start_compares_decoded_input_even_after_the_end(open_engine):
    engine = open_engine(echo)
    run = engine.start(echo, {"a": 1, "b": 2}, id="one")
    run.result()
    assert engine.start(echo, {"b": 2, "a": 1}, id="one") == run
    with pytest.raises(aion.IdConflict, match="other arguments"):
        engine.start(echo, {"a": 1}, id="one")
    assert run.result() == {"a": 1, "b": 2}


def test_start_many_shares_commits_and_keeps_the_order(open_watched):
    engine, store = open_watched(echo)
    runs = engine.start_many(echo, iter(range(1100)))
    assert [run.result() for run in runs] == list(range(1100))
    assert len(store.commits) < 50


def test_start_many_starts_none_if_one_item_is_refused(open_watched):
    engine, store = open_watched(add)
    with pytest.raises(aion.InvalidValue, match="item 2"):
        engine.start_many(add, [1, 2, "three"])
    with pytest.raises(aion.InvalidValue, match="collection"):
        engine.start_many(add, "123")
    assert engine.start_many(add, []) == []
    assert not store.commits


def test_a_run_keeps_its_version_and_new_runs_take_the_highest(open_engine):
    def version(number):
        @aion.workflow(name="versioned", version=number)
        async def code(ctx):
            await ctx.receive("go")
            return number

        return code

    open_engine(version(1)).start("versioned", id="old")
    engine = open_engine(version(2), version(1))
    runs = [engine.get("old"), engine.start("versioned")]
    for run in runs:
        run.signal("go")
    assert [run.result() for run in runs] == [1, 2]


def test_a_failure_reaches_the_caller_as_its_own_class(open_engine):
    @aion.workflow
    async def refuse(ctx):
        raise Declined(51)

    run = open_engine(refuse).start(refuse)
    with pytest.raises(aion.WorkflowFailed, match="declined with 51") as caught:
        run.result()
    assert caught.value.status == run.status() == "failed"
    assert (type(caught.value.failure), caught.value.failure.code) == (Declined, 51)


def test_a_result_that_times_out_leaves_the_run_going(open_engine):
    run = open_engine(waiter).start(waiter)
    for timeout in (0, "10ms"):
        with pytest.raises(TimeoutError, match=run.id):
            run.result(timeout)
    run.signal("go", 1)
    assert run.result() == 1


def test_the_longest_duration_is_a_usable_timeout(open_engine):
    run = open_engine(echo, shutdown_grace="365000d").start(echo, 1)
    assert run.result("365000d") == 1


def test_terminate_ends_a_run_for_every_caller_and_for_its_parent(open_engine, threads):
    @aion.workflow
    async def parent(ctx):
        try:
            await ctx.spawn(waiter, id="child")
        except aion.ChildFailed as failed:
            return failed.status, failed.message

    engine = open_engine(parent, waiter)
    run = engine.start(parent)
    wait_for(lambda: "ChildWorkflowStarted" in kinds(run))
    child = engine.get("child")
    waiting = threads.submit(child.result)
    with pytest.raises(aion.InvalidValue):
        child.terminate(7)
    child.terminate("not wanted")
    assert (child.status(), child.pid) == ("terminated", None)
    assert waiting.exception().status == "terminated"
    assert run.result() == ("terminated", "not wanted")
    for verb in (child.terminate, lambda: child.signal("go")):
        with pytest.raises(aion.NotRunning):
            verb()


def test_a_signal_with_a_bad_name_or_payload_is_refused(open_engine):
    run = open_engine(waiter).start(waiter)
    with socket.socket() as unstorable:
        for args in (("",), (7,), ("go", unstorable)):
            with pytest.raises(aion.InvalidValue):
                run.signal(*args)
    assert kinds(run) == ["WorkflowStarted"]


@pytest.mark.parametrize("ending", ["return", "terminate"])
@pytest.mark.parametrize("restart", [False, True])
def test_an_ended_run_answers_queries_only_when_allowed(open_engine, ending, restart):
    run = open_engine(Collector).start(Collector, id="one")
    run.signal("add", 1)
    assert run.query(Collector.seen) == [1]
    if ending == "return":
        run.signal("add")
        run.result()
    else:
        run.terminate()
    before = run.history()
    if restart:
        run = open_engine(Collector).get("one")
    with pytest.raises(aion.NotRunning):
        run.query("seen")
    assert run.query("seen", allow_ended=True) == [1]
    with pytest.raises(aion.UnknownQuery, match="seen"):
        run.query("missing", allow_ended=True)
    wait_for(lambda: run.pid is None)
    assert run.history() == before


def test_a_query_never_sees_half_of_a_replayed_turn(open_engine, monkeypatch):
    monkeypatch.setattr("aion_actors.core.run_process._LONG_TURN_SLICES", 2)

    @aion.workflow
    async def count(ctx):
        done = 0
        ctx.on_query("done", lambda: done)
        timer = ctx.timer(0)
        while done < 5000:
            await timer
            done += 1
        await ctx.receive("go")

    run = open_engine(count).start(count, id="one")
    wait_for(lambda: run.query("done") == 5000)
    assert open_engine(count).get("one").query("done") == 5000


def test_the_async_verbs_mirror_the_blocking_ones():
    async def main():
        async with aion.Engine(":memory:", [Collector, echo]) as engine:
            run = await engine.aio.start(Collector, id="one")
            assert isinstance(run, aion.AsyncRun)
            await asyncio.gather(*(run.signal("add", number) for number in range(20)))
            assert await run.query(Collector.seen) == list(range(20))
            with pytest.raises(TimeoutError):
                await run.result(timeout=0.01)
            abandoned = asyncio.create_task(run.result())
            await asyncio.sleep(0)
            abandoned.cancel()
            await (await engine.aio.get("one")).terminate()
            assert await run.status() == "terminated"
            assert isinstance((await run.history())[-1], events.WorkflowTerminated)
            runs = await engine.aio.start_many(echo, [1, 2])
            assert [await each.result() for each in runs] == [1, 2]
        with pytest.raises(aion.Closed):
            await engine.aio.start(echo, 1)

    asyncio.run(main())


def test_a_blocking_verb_inside_a_workflow_stalls_it_and_not_the_engine(open_engine):
    @aion.workflow
    async def reentrant(ctx):
        engine.start(echo, 1)

    engine = open_engine(reentrant, echo)
    with pytest.raises(aion.WorkflowStalled, match="Deadlock"):
        engine.start(reentrant).result()
    assert engine.start(echo, 2).result() == 2


def test_closing_answers_those_who_wait_and_refuses_every_later_call(open_engine, threads):
    engine = open_engine(waiter)
    run = engine.start(waiter)
    waiting = threads.submit(run.result)
    engine.close()
    engine.close()
    assert isinstance(waiting.exception(), aion.Closed)
    for call in (
        lambda: engine.start(waiter),
        lambda: engine.get(run.id),
        lambda: run.signal("go"),
        lambda: run.query("any"),
        run.result,
        run.status,
        run.history,
        run.terminate,
    ):
        with pytest.raises(aion.Closed):
            call()


def test_a_closed_engine_leaves_no_thread_behind(open_engine):
    @aion.activity
    async def on_loop():
        return 1

    before = set(threading.enumerate())
    for workflow in (running(on_loop), running(aion.activity(lambda: 1))):
        engine = open_engine(workflow)
        assert engine.start(workflow).result() == 1
        engine.close()
    wait_for(lambda: set(threading.enumerate()) <= before)
