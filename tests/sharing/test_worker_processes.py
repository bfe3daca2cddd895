"""``aion worker`` in processes of its own, which are killed, frozen and stopped."""

import contextlib
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import aion_actors as aion
from tests.sharing import trainer
from tests.support import PATIENCE_SECONDS, wait_for

GPU = aion.Queue("gpu", workers=True)


@aion.workflow
async def call(ctx, name, *args):
    return await ctx.run(aion.remote_activity(name, queue="gpu"), *args)


@pytest.fixture
def spawn(location):
    def spawn(*arguments, folder=Path(trainer.__file__).parent):
        command = [sys.executable, "-m", "aion_actors", "worker", "--queue", "gpu", "--json"]
        command += ["--store", str(location), *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = stack.enter_context(subprocess.Popen(command, cwd=folder, text=True, **pipes))
        stack.callback(process.kill)
        return process

    with contextlib.ExitStack() as stack:
        yield spawn


def lose_leases(engine, clock, frozen=None):
    """A process that is frozen in a commit holds up the store, so it is let on now and then."""
    thaw_at = time.monotonic() + 3

    def are_lost():
        nonlocal thaw_at
        if frozen is not None:
            is_due = time.monotonic() > thaw_at
            frozen.send_signal(signal.SIGCONT if is_due else signal.SIGSTOP)
            thaw_at += 3 * is_due
        return not engine.queues.get(GPU).running or clock.advance(3)

    wait_for(are_lost)


@pytest.mark.lmdb_only
def test_the_attempt_of_a_frozen_or_killed_worker_runs_elsewhere(site, spawn):
    engine = site.engine([call], queues=[GPU], clock=(clock := aion.ManualClock()))
    arguments = ("trainer:hold", "--lifespan", "trainer:lifespan", "--concurrency", "1")
    victims = {each.pid: each for each in (spawn(*arguments), spawn(*arguments))}
    runs = [engine.start(call, "hold") for _ in victims]
    killed, frozen = (
        victims[next(iter(run.stream("log", timeout=PATIENCE_SECONDS))).value] for run in runs
    )
    engine.queues.pause(GPU)
    killed.kill()
    lose_leases(engine, clock, frozen)
    frozen.send_signal(signal.SIGCONT)
    assert "No activity of this worker has queue= for 'gpu'" in frozen.stderr.readline()
    assert "cancelled\n" in iter(frozen.stderr.readline, "")
    engine.queues.resume(GPU)
    assert [list(run.result(PATIENCE_SECONDS)) for run in runs] == [[frozen.pid, 1]] * 2
    frozen.terminate()
    assert frozen.wait(PATIENCE_SECONDS) == 0
    assert json.loads(frozen.stdout.read())["activities"] == ["hold"]


@pytest.mark.lmdb_only
def test_a_call_that_kills_its_workers_stalls_and_those_beside_it_do_not(site, spawn, tmp_path):
    (tmp_path / "trainer.py").write_text(Path(trainer.__file__).read_text())
    (tmp_path / "aion.toml").write_text(
        'store = "unused"\nmodules = ["trainer"]\n[queues.gpu]\nworkers = true\n'
    )
    clock = aion.ManualClock()
    engine = site.engine([call], queues=[GPU], clock=clock, max_activity_crashes=2)
    poison, innocent = engine.start(call, "poison", priority=-1), engine.start(call, "double", 2)

    def all_wait():
        return engine.queues.get(GPU).depth == 1 + (innocent.status() == "running")

    for _ in range(2):
        wait_for(lambda: all_wait() or clock.advance(3))
        assert spawn("--concurrency", "2", folder=tmp_path).wait(PATIENCE_SECONDS) == 9
        lose_leases(engine, clock)
    with pytest.raises(aion.WorkflowStalled, match="2 starts of activity 'poison'"):
        poison.result(PATIENCE_SECONDS)
    spawn("trainer")
    assert innocent.result(PATIENCE_SECONDS) == 4
