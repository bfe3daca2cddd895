"""Workflow code that blocks in C, and many runs in one endless loop."""

import asyncio
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import aion_actors as aion
from aion_actors.history import rows
from aion_actors.model.settings import Settings
from aion_actors.operations.checking import check_runs
from aion_actors.operations.verbs import Operations
from aion_actors.runtime import watchdog
from aion_actors.workflow.registry import Registry
from tests.engine.helpers import echo, waiter
from tests.faults.test_blocking import LIMIT, console, outlast_the_watchdog  # noqa: F401
from tests.support import PATIENCE_SECONDS, wait_for

BLOCKED = r"blocked by workflow 'bad' \(blocks\).*max_turn_time.*test_stuck\.py:\d+"


def health(opened):
    return asyncio.run(Operations(opened.aio).overview.health())


class Trap:
    """Workflows that wait in C, which no exception can interrupt."""

    def __init__(self):
        self._opened, self.entries = threading.Event(), []

        @aion.workflow
        async def blocks(ctx, at_once=False):
            if not at_once:
                await ctx.receive("go")
            self.entries.append(ctx.workflow_id)
            self._opened.wait()
            return "through"

        @aion.workflow
        async def parent(ctx):
            await ctx.receive("go")
            await ctx.spawn(blocks, True)

        self.workflows = (blocks, parent, echo, waiter)

    def open(self):
        self._opened.set()


@pytest.fixture
def trap(monkeypatch):
    monkeypatch.setattr(watchdog, "BLOCKED_SECONDS", 0.5)
    trap = Trap()
    yield trap
    trap.open()


@pytest.fixture
def threads():
    with ThreadPoolExecutor() as threads:
        yield threads


def test_callers_and_health_are_told_and_the_next_engine_stalls_that_run(
    trap, threads, open_engine, location, caplog
):
    engine = open_engine(*trap.workflows, max_turn_time=LIMIT, shutdown_grace="1h")
    run, other = engine.start("blocks", id="bad"), engine.start(waiter, id="other")
    waiting = threads.submit(other.result)
    awaiting = threads.submit(asyncio.run, result_of(engine, "other"))
    signalling = threads.submit(run.signal, "go")
    wait_for(lambda: trap.entries)
    queued = threads.submit(engine.start, echo, 1, id="queued")
    for call in (waiting, awaiting, queued, signalling):
        with pytest.raises(aion.NoEngine, match=BLOCKED):
            call.result(PATIENCE_SECONDS)
    assert "may yet be carried out" in str(signalling.exception())
    with pytest.raises(aion.NoEngine, match=f"{BLOCKED}.*was not taken"):
        run.terminate()
    with aion.Client(location) as client:
        assert all("'bad'" in health(each).problem for each in (engine, client))
    assert caplog.text.count("The engine is blocked") == 1

    engine = open_engine(*trap.workflows)
    with pytest.raises(aion.WorkflowStalled, match="cannot be interrupted") as stalled:
        engine.get("bad").result()
    assert f'File "{__file__}"' in stalled.value.traceback
    assert "fix that code" in stalled.value.reason
    assert engine.start(echo, 1).result() == 1
    assert health(engine).ok
    engine = open_engine(*trap.workflows)
    assert (engine.get("bad").status(), trap.entries) == ("stalled", ["bad"])
    trap.open()
    retried = engine.get("bad").retry()
    retried.signal("go")
    assert retried.result() == "through"


async def result_of(engine, id):
    return await (await engine.aio.get(id)).result()


@pytest.mark.parametrize("maker", ["parent", "schedule"])
def test_a_run_that_blocked_before_it_was_stored_stalls_when_it_is_made_again(
    trap, open_engine, location, clock, maker
):
    engine = open_engine(*trap.workflows, max_turn_time=LIMIT, clock=clock)
    if maker == "parent":
        run = engine.start("parent", id="parent")
        with aion.Client(location, clock=clock) as client:
            threading.Thread(target=send_and_forget, args=(client.get(run.id),)).start()
            wait_for(lambda: trap.entries)
    else:
        engine.schedules.create("job", "blocks", True, every="1h")
        clock.advance("1h")
        wait_for(lambda: trap.entries)
    engine.close()
    clock.advance("5h")
    engine = open_engine(*trap.workflows, clock=clock)
    (stalled,) = wait_for(lambda: list(engine.list(status="stalled")))
    assert (stalled.workflow_type, len(trap.entries)) == ("blocks", 1)
    assert engine.start(echo, 1).result() == 1


def send_and_forget(run):
    with pytest.raises(aion.Closed):
        run.signal("go")


def test_a_blocked_engine_does_not_hold_up_a_thread_that_is_traced(trap, threads, open_engine):
    def traced():
        sys.setprofile(lambda *_: None)
        try:
            return (lambda: "called")()
        finally:
            sys.setprofile(None)

    with pytest.raises(aion.NoEngine):
        open_engine(*trap.workflows, max_turn_time=LIMIT).start("blocks", True)
    try:
        assert threads.submit(traced).result(PATIENCE_SECONDS) == "called"
    finally:
        trap.open()


def test_an_engine_recovers_if_the_call_returns_after_all(trap, open_engine):
    engine = open_engine(*trap.workflows, max_turn_time=LIMIT)
    run = engine.start("blocks", id="bad")
    with pytest.raises(aion.NoEngine, match=BLOCKED):
        run.signal("go")
    with pytest.raises(aion.NoEngine, match="was not taken"):
        engine.start(echo, 1, id="refused")
    trap.open()
    wait_for(lambda: health(engine).ok)
    with pytest.raises(aion.WorkflowStalled, match="max_turn_time"):
        run.result()
    with pytest.raises(aion.WorkflowNotFound):
        engine.get("refused")
    assert engine.start(echo, 1).result() == 1
    assert not list(rows.each_with_prefix(engine._endpoint.store, rows.BLOCKED))


def test_a_blocked_node_loses_its_shards_and_joins_again_if_the_call_returns(trap, postgres):
    url = postgres.new_url(lease="2s")
    with aion.Engine(url, trap.workflows, max_turn_time=LIMIT) as blocked:
        with pytest.raises(aion.NoEngine, match=BLOCKED):
            blocked.start("blocks", id="bad").signal("go")
        with aion.Engine(url, trap.workflows) as other:
            with pytest.raises(aion.WorkflowStalled, match="cannot be interrupted"):
                other.get("bad").result(PATIENCE_SECONDS)
            assert [other.start(echo, n).result() for n in range(10)] == list(range(10))
            assert trap.entries == ["bad"]
            assert "'bad'" in health(blocked).problem
            trap.open()
            wait_for(lambda: (now := health(blocked)).ok and now.is_owner)
            assert blocked.start(echo, 1).result() == 1


def test_check_leaves_out_time_at_a_breakpoint(open_engine, threads, console, caplog):  # noqa: F811
    checking = threading.Event()

    @aion.workflow
    async def debugged(ctx):
        if checking.is_set():
            console.pdb.set_trace()
        await ctx.receive("go")

    engine, settings = open_engine(debugged), Settings(max_turn_time=LIMIT)
    run, registry = engine.start(debugged), Registry([debugged], settings.limits)
    run.describe()
    checking.set()
    report = threads.submit(check_runs, engine._endpoint.store, registry, settings, [run.id])
    wait_for(lambda: console.prompts)
    for _ in range(2):
        caplog.clear()
        outlast_the_watchdog(caplog)
    console.enter("continue")
    assert report.result().findings == []


def burn(seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        pass


def test_the_whole_limit_is_paid_once_for_a_loop_and_other_slow_turns_keep_it(open_engine):
    seconds = {"spin": 3600, "slow": 0.9}

    @aion.workflow
    async def busy(ctx, kind):
        if kind == "spin":
            burn(seconds["spin"])
        else:
            burn(seconds["slow"])
        return kind

    engine = open_engine(busy, max_turn_time=2, check_determinism=False)
    *spinning, slow = engine.start_many(busy, ["spin", "spin", "spin", "slow"])
    assert slow.result() == "slow"
    reasons = []
    for run in spinning:
        with pytest.raises(aion.WorkflowStalled, match="max_turn_time") as stalled:
            run.result()
        reasons.append(stalled.value.reason)
    assert ["over 0.2 s" in each for each in reasons] == [False, True, True]

    # A retry has the whole limit, and by getting through restores it for the others.
    seconds["spin"] = 1.2
    assert spinning[1].retry().result() == "spin"
    assert engine.start(busy, "spin").result() == "spin"
