"""The engine's own tree: whatever in it is killed, no work is lost or repeated."""

import collections
import random

import pytest

import aion_actors as aion
from aion_actors import events
from aion_actors.runtime.coroutines import give_way
from tests.engine.helpers import Collector, echo, waiter
from tests.engine.test_config import kill
from tests.support import PATIENCE_SECONDS, events_of, wait_for, wait_for_event

SUPERVISORS = ["aion.workflows.job", "aion.workflows", "aion.trees", "aion.engine"]


def job_with(body):
    step = aion.activity(body, name="step")

    @aion.workflow
    async def job(ctx, number, seconds):
        first = await ctx.run(step, (number, "first"))
        await ctx.sleep(seconds)
        signal = await ctx.receive("go")
        await ctx.run(step, (number, "last"))
        return first, signal, await ctx.spawn(echo, number)

    return job


def test_runs_are_linked_children_of_real_supervisors(open_engine):
    engine = open_engine(waiter, echo)
    runtime, run = engine.runtime, engine.start(waiter, id="one")
    pid = wait_for(lambda: run.pid)
    listed = {info.pid: info for info in runtime.processes()}

    def below(name):
        return [listed[pid].name for pid in runtime.tree(name).children().values()]

    assert below("aion.engine") == ["aion.workflows", "aion.trees"]
    assert below("aion.workflows") == ["aion.workflows.waiter", "aion.workflows.echo"]
    assert runtime.tree("aion.workflows.waiter").children() == {"one": pid}
    assert listed[pid].label == "workflow 'one'"
    runtime.exit("aion.engine", "kill")
    wait_for(lambda: not any(map(runtime.alive, listed)))


@pytest.mark.parametrize("reason", ["kill", "shutdown", ("shutdown", 1), OSError("x"), None, 7])
def test_a_killed_run_replays_and_repeats_no_activity(open_engine, clock, gate, reason):
    job = job_with(gate.wait)
    engine = open_engine(job, echo, clock=clock)
    run = engine.start(job, 1, 5)

    def end_its_process():
        pid = run.pid
        engine.runtime.exit(pid, reason)
        wait_for(lambda: run.pid not in (pid, None))

    gate.reached()
    end_its_process()
    gate.open()
    wait_for_event(run, events.TimerStarted)
    end_its_process()
    clock.advance(5)
    wait_for_event(run, events.TimerFired)
    end_its_process()
    run.signal("go", "hello")
    assert run.result() == (None, "hello", 1)
    assert gate.arrivals == [(1, "first"), (1, "last")]


def test_a_run_that_is_killed_before_its_first_step_still_runs(open_engine):
    order = []

    @aion.workflow
    async def first(ctx):
        order.append("step")
        return "done"

    async def assassin(ctx):
        # Polling at every round, it is ahead of a new process in the run queue.
        while not (runs := [each for each in ctx._scheduler.processes if each.pid not in known]):
            await give_way()
        ctx.exit(runs[0].pid, "kill")
        order.append("kill")

    async def launch(ctx):
        known.update(each.pid for each in ctx._scheduler.processes)
        known.add(ctx.spawn(assassin))

    known = set()
    engine = open_engine(first)
    engine.runtime.join(engine.runtime.spawn(launch))
    assert engine.start(first).result() == "done"
    assert order == ["kill", "step"]


@pytest.mark.parametrize("name", SUPERVISORS)
def test_killing_part_of_the_engine_loses_no_timer_result_or_signal(open_engine, clock, gate, name):
    job = job_with(lambda step: gate.wait(step) if step[0] else None)
    engine = open_engine(job, echo, clock=clock)
    asleep, working = engine.start(job, 0, 5), engine.start(job, 1, 0)
    wait_for_event(asleep, events.TimerStarted)
    gate.reached()
    asleep.signal("go", "before")
    old = engine.runtime.whereis(name)
    engine.runtime.exit(old, "kill")
    gate.open()
    working.signal("go", "after")
    assert working.result(PATIENCE_SECONDS) == (None, "after", 1)
    clock.advance(5)
    assert asleep.result(PATIENCE_SECONDS) == (None, "before", 0)
    assert gate.arrivals == [(1, "first"), (1, "last")]
    assert engine.runtime.whereis(name) not in (old, None)


@pytest.mark.parametrize(("seed", "max_resident"), [(1, 1000), (2, 1000), (3, 8)])
def test_kills_all_over_the_tree_under_load_change_no_result(
    open_engine, threads, seed, max_resident
):
    steps, chance = [], random.Random(seed)
    job = job_with(steps.append)
    engine = open_engine(job, echo, max_resident=max_resident)

    def client(number):
        run = engine.start(job, number, 0.001)
        run.signal("go", -number)
        return run, run.result(PATIENCE_SECONDS)

    calls = []
    for number in range(150):
        calls.append(threads.submit(client, number))
        # In pairs, so that some land while the tree is still recovering from the one before.
        if pid := engine.runtime.whereis(chance.choice(SUPERVISORS)):
            engine.runtime.exit(pid, "kill")
        kill(engine, chance.choice(SUPERVISORS))
    for number, call in enumerate(calls):
        run, result = call.result()
        assert result == (None, -number, number)
        assert len(events_of(run, events.TimerFired)) == 1
    assert collections.Counter(collections.Counter(steps).values()) == {1: 300}
    everyone = {*SUPERVISORS, "aion.workflows.echo"}
    wait_for(lambda: {info.name for info in engine.runtime.processes()} == everyone)


def test_a_hosted_process_has_the_engines_verbs(open_engine):
    async def hosted(ctx):
        run = await ctx.client.start(Collector, id="one")
        await run.signal("add", 1)
        seen = await run.query("seen")
        with pytest.raises(TimeoutError):
            await run.result(timeout="1ms")
        with pytest.raises(aion.WorkflowNotFound):
            await ctx.client.get("other")
        with pytest.raises(aion.IdConflict):
            await ctx.client.start(echo, 1, id="one")
        ctx.send(ctx.pid, "mail")
        await (await ctx.client.get("one")).signal("add", None)
        return seen, await run.result(timeout=PATIENCE_SECONDS), await ctx.receive()

    runtime = open_engine(Collector, echo).runtime
    assert runtime.join(runtime.spawn(hosted)) == ([1], [1], "mail")


def test_a_process_that_waits_for_a_result_can_be_killed_or_closed_on(open_engine):
    async def hosted(ctx, id):
        return await (await ctx.client.start(waiter, id=id)).result()

    engine = open_engine(waiter)
    runtime = engine.runtime
    pids = [runtime.spawn(hosted, id) for id in ("one", "one", "two")]
    wait_for(lambda: sum(info.waiting == "client" for info in runtime.processes()) == 3)
    runtime.exit(pids[0], "kill")
    engine.start(waiter, id="one").signal("go", 1)
    assert runtime.join(pids[1]) == 1
    engine.close()


def test_a_bare_runtime_has_no_client(runtime):
    async def hosted(ctx):
        with pytest.raises(aion.AionError, match="needs an engine"):
            await ctx.client.get("one")

    runtime.join(runtime.spawn(hosted))


@pytest.mark.parametrize("blocking", [False, True])
def test_workflow_code_cannot_call_the_engine(open_engine, blocking):
    @aion.workflow
    async def cheat(ctx):
        assert not hasattr(ctx, "client")
        if blocking:
            engine.start(echo, 1, id="smuggled")
        await engine.aio.start(echo, 1, id="smuggled")

    engine = open_engine(cheat, echo)
    with pytest.raises(aion.WorkflowStalled, match="Deadlock"):
        engine.start(cheat).result()
    with pytest.raises(aion.WorkflowNotFound):
        engine.get("smuggled")
