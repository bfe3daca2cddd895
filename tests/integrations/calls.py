"""What the tests of the frameworks share. Importing it turns tracing off."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import aion_actors as aion
from aion_actors.testing import VirtualEngine
from tests.support import PATIENCE_SECONDS, events_of, wait_for

os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "true"
for _prefix in ("LANGSMITH", "LANGCHAIN"):
    os.environ[f"{_prefix}_TRACING_V2"] = os.environ[f"{_prefix}_TRACING"] = "false"

made = []
"""The calls of models and tools that this process has made."""
_held = threading.Semaphore(0)
_is_victim = False


def hold_until_killed():
    if _is_victim:
        _held.release()
        threading.Event().wait()


def die(workflow, folder, *, after_results, held=1):
    """Run it, print the calls, and be killed once that many are recorded and held."""
    global _is_victim
    _is_victim = True
    run = aion.Engine(folder, [workflow]).__enter__().start(workflow, id="job")
    assert all(_held.acquire(timeout=PATIENCE_SECONDS) for _ in range(held)), run.describe()
    wait_for(lambda: len(events_of(run, aion.events.ActivityCompleted)) >= after_results)
    print(*made, sep="\n", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def kill_and_resume(program, folder):
    """Return the calls before the kill, those after it, and the result."""
    seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    victim = subprocess.run(
        [sys.executable, "-c", f"import {program.__name__} as p; p.main({str(folder)!r})"],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "PYTHONHASHSEED": seed},
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert victim.returncode == -signal.SIGKILL, victim.stderr
    with aion.Engine(folder, [program.job]) as engine:
        result = engine.start(program.job, id="job").result()
    return victim.stdout.splitlines(), made, result


def replayed(body):
    """Return the result and the steps of `body(ctx)` in a run that is replayed before it ends.

    The result is an activity's argument before that, so the replay must come to the same one.
    """

    @aion.workflow
    async def job(ctx: aion.Context):
        result = await ctx.run(echo, await body(ctx))
        await ctx.receive("end")
        return result

    with VirtualEngine([job]) as engine:
        run = engine.start(job)
        engine.advance("1h")
        before = list(made)
        engine.restart()
        run = engine.get(run.id)
        if run.describe().status == aion.Status.RUNNING:
            run.signal("end")
        result = run.result()
        assert made == before
        return result, steps_of(run)[:-1]


@aion.activity
def echo(value):
    return value


def steps_of(run):
    return [each.name for each in events_of(run, aion.events.ActivityScheduled)]


def history_size(workflow, turns):
    """The number of events, and the bytes of the values in them."""
    with VirtualEngine([workflow]) as engine:
        run = engine.start(workflow, turns)
        run.result()
        history = run.history()
    values = (
        getattr(each, name, b"") for each in history for name in ("input_data", "result_data")
    )
    return len(history), sum(map(len, values))
