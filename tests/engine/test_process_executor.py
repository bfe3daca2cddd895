"""Activities in worker processes, which import this module to find them."""

import asyncio
import dataclasses
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import aion_actors as aion
from aion_actors import events
from tests.engine.helpers import Declined, failure_of, running
from tests.engine.test_heartbeats import stored_details
from tests.support import PATIENCE_SECONDS, wait_for, wait_for_event

in_worker = aion.activity(executor="process")
TWICE = aion.Retry(2, initial=0, on=KeyError)


@dataclasses.dataclass
class Point:
    x: int


class Awkward(KeyError):
    """Pickle cannot rebuild it, because its constructor's arguments are not its `args`."""

    def __init__(self, code, reason):
        super().__init__(f"{code} {reason}")


@in_worker
def shift(point: Point) -> Point:
    return Point(point.x + 1)


@in_worker
async def whoami():
    this = aion.current_activity()
    return os.getpid(), this.workflow_id, this.attempt


@in_worker
def first_time(do):
    """Does that in its first attempt. A later one returns the details."""
    this = aion.current_activity()
    if this.attempt > 1:
        return this.last_heartbeat
    this.heartbeat("tried")

    class Local(KeyError):
        pass

    errors = {
        "failure": Declined(51),
        "plain": KeyError("k"),
        "awkward": Awkward(1, "no"),
        "locked": KeyError(threading.Lock()),
        "local": Local(),
        "later": aion.RetryAfter(0),
        "other": OSError("down"),
        "exit": SystemExit(3),
    }
    if do in errors:
        raise errors[do]
    return {
        "_exit": lambda: os._exit(7),
        "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "unstorable": object,
        "deps": lambda: this.deps,
    }[do]()


@in_worker
def hang():
    this = aion.current_activity()
    if this.last_heartbeat is None:
        this.heartbeat(os.getpid())
        threading.Event().wait()
    return this.attempt, this.last_heartbeat


@in_worker
def until(path: Path):
    this = aion.current_activity()
    this.heartbeat(os.getpid())
    wait_for(lambda: this.cancelled or path.exists())
    path.touch()
    return os.getpid()


@in_worker
async def until_cancelled(path: Path):
    aion.current_activity().heartbeat(os.getpid())
    try:
        await asyncio.Event().wait()
    finally:
        path.touch()


leftovers = []


@in_worker
def beat_for_the_last_attempt():
    for earlier in leftovers:
        earlier.heartbeat("stray")
    leftovers.append(aion.current_activity())
    if len(leftovers) == 2:
        raise KeyError
    return aion.current_activity().last_heartbeat


@in_worker
def start_a_process():
    child = multiprocessing.get_context("spawn").Process(target=os._exit, args=(5,))
    child.start()
    child.join()
    return child.exitcode


@aion.workflow
async def call(ctx, name, *args):
    return await ctx.run(globals()[name], *args)


def worker_of(run):
    return wait_for(lambda: any(details := stored_details(run)) and details[0])


def is_gone(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    return False


@pytest.mark.parametrize("hibernate_after", [0, 60])
def test_arguments_and_results_cross_to_a_worker_that_is_reused(open_engine, hibernate_after):
    @aion.workflow
    async def trip(ctx):
        return (await ctx.run(shift, Point(1))).x, await ctx.run(whoami), await ctx.run(whoami)

    engine = open_engine(trip, hibernate_after=hibernate_after)
    x, first, second = engine.start(trip, id="one").result()
    assert (x, first[1:], second) == (2, ("one", 1), first)
    assert first[0] != os.getpid()
    engine.close()
    assert is_gone(first[0])


def test_what_an_attempt_raises_is_judged_as_on_a_thread(open_engine):
    @aion.workflow
    async def attempt(ctx, do):
        return await ctx.run(first_time.options(retry=TWICE), do)

    engine = open_engine(attempt, activity_processes=1)
    for do in ("plain", "awkward", "locked", "local", "later", "_exit"):
        assert engine.start(attempt, do).result() == "tried", do
    declined = failure_of(engine.start(attempt, "failure"))
    assert (type(declined), declined.code) == (Declined, 51)
    other = failure_of(engine.start(attempt, "other"))
    assert (other.type, other.message) == ("OSError", "down")
    assert "in first_time" in other.traceback
    for do, kind in {"exit": "SystemExit", "unstorable": "InvalidValue"}.items():
        assert failure_of(engine.start(attempt, do)).type == kind
    assert "has no deps" in failure_of(engine.start(attempt, "deps")).message


def test_a_worker_that_dies_fails_its_own_attempt_only(open_engine, tmp_path):
    engine = open_engine(call, activity_processes=2)
    neighbour = engine.start(call, "until", tmp_path / "go")
    pid = worker_of(neighbour)
    for do, code in {"_exit": 7, "kill": -9}.items():
        failure = failure_of(engine.start(call, "first_time", do))
        assert failure.type == "WorkerDied"
        assert failure.message.endswith(f"exit code {code}")
    (tmp_path / "go").touch()
    assert neighbour.result() == pid


def test_an_idle_worker_that_died_is_replaced(open_engine):
    engine = open_engine(call)
    pid = engine.start(call, "whoami").result()[0]
    os.kill(pid, signal.SIGKILL)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    assert engine.start(call, "whoami").result()[0] != pid


def test_a_worker_leaves_ctrl_c_and_sigterm_to_the_engine(open_engine, tmp_path):
    run = open_engine(call).start(call, "until", tmp_path / "go")
    pid = worker_of(run)
    os.kill(pid, signal.SIGINT)
    os.kill(pid, signal.SIGTERM)
    (tmp_path / "go").touch()
    assert run.result() == pid


@pytest.mark.parametrize("limit", ["timeout", "heartbeat"])
def test_a_timeout_kills_the_worker_and_the_retry_has_its_details(open_engine, clock, limit):
    workflow = running(hang.options(retry=TWICE, **{limit: 30}))
    run = open_engine(workflow, clock=clock, activity_processes=1).start("single")
    pid = worker_of(run)
    clock.advance(30)
    assert run.result() == (2, pid)
    wait_for(lambda: is_gone(pid))


@pytest.mark.parametrize("name", ["until", "until_cancelled"])
def test_a_cancel_reaches_the_attempt_and_not_the_next(open_engine, tmp_path, name):
    engine = open_engine(call, activity_processes=1)
    run = engine.start(call, name, tmp_path / "noticed")
    worker_of(run)
    following = engine.start(call, "whoami")
    wait_for_event(following, events.ActivityStarted)
    run.cancel()
    wait_for((tmp_path / "noticed").exists)
    following.result()
    wait_for(lambda: len(multiprocessing.active_children()) == 1)


def test_closing_kills_a_busy_worker_and_its_attempt_resumes_uncounted(open_engine):
    engine = open_engine(call)
    pid = worker_of(engine.start(call, "hang", id="one"))
    engine.close()
    assert is_gone(pid)
    assert open_engine(call).get("one").result() == (1, pid)


def test_activity_processes_caps_the_workers(open_engine):
    engine = open_engine(call, activity_processes=2)
    runs = [engine.start(call, "whoami") for _ in range(8)]
    assert len({run.result()[0] for run in runs}) <= 2


def test_an_ended_attempt_cannot_beat_for_the_next_in_its_worker(open_engine):
    engine = open_engine(running(beat_for_the_last_attempt.options(retry=TWICE)))
    assert [engine.start("single").result() for _ in range(2)] == [None, None]


def test_an_attempt_may_start_processes_of_its_own(open_engine):
    assert open_engine(call).start(call, "start_a_process").result() == 5


def test_a_function_that_a_worker_cannot_import_is_refused():
    with pytest.raises(aion.InvalidValue, match="top level"):
        in_worker(lambda: None)


SCRIPT = """
import multiprocessing, os, signal, sys, threading, time
import aion_actors as aion

class Refusal(aion.Failure): ...
class Hiccup(Exception): ...

@aion.activity(executor="process", retry=aion.Retry(2, initial=0, on=Hiccup))
def work(job):
    this = aion.current_activity()
    if job == "refuse":
        print("attempt", this.attempt)
        raise Hiccup if this.attempt == 1 else Refusal("no")
    if job == "hang" and this.last_heartbeat is None:
        this.heartbeat("halfway")
        threading.Event().wait(60)
    return this.attempt, this.last_heartbeat

@aion.workflow
async def flow(ctx, job):
    try:
        return await ctx.run(work, job)
    except Refusal:
        return "refused"
    except aion.ActivityFailed as failure:
        return failure.message

def main(store, job, then=None):
    with aion.Engine(store, [flow]) as engine:
        run = engine.start(flow, job, id="one")
        while then == "die":
            if any(wait.last_heartbeat for wait in run.describe().waiting_for):
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(0.01)
        print(run.result())

def forget_to_close():
    print(aion.Engine(":memory:", [flow]).start(flow, "return").result())

def in_a_child():
    multiprocessing.get_context("spawn").Process(target=forget_to_close).start()
"""


@pytest.fixture
def script(tmp_path):
    """Runs the script. Workers share its output, so this returns only when none is left."""

    def script(*arguments, guard='if __name__ == "__main__": ', entry="main"):
        (tmp_path / "script.py").write_text(f"{SCRIPT}\n{guard}{entry}(*sys.argv[1:])\n")
        command = [sys.executable, "-W", "error", "script.py", *arguments]
        return subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE_SECONDS
        )

    return script


def test_a_script_can_define_an_activity_and_its_errors(script):
    done = script(":memory:", "refuse")
    assert done.stdout == "attempt 1\nattempt 2\nrefused\n"
    (record,) = (line for line in done.stderr.splitlines() if not line.startswith(" "))
    assert record.endswith("failed on attempt 1, and will be retried")
    assert "raise Hiccup" in done.stderr


def test_a_killed_engine_leaves_no_worker_and_keeps_the_details(script):
    assert script("data", "hang", "die").returncode == -signal.SIGKILL
    assert script("data", "hang").stdout == "(1, 'halfway')\n"


@pytest.mark.parametrize("store", [":memory:", "data"])
def test_a_script_without_a_main_guard_is_told_to_add_one(script, store):
    (line,) = script(store, "return", guard="").stdout.splitlines()
    assert 'if __name__ == "__main__":' in line


@pytest.mark.parametrize("entry", ["forget_to_close", "in_a_child"])
def test_workers_do_not_hold_up_a_program_that_never_closes_its_engine(script, entry):
    assert script(entry=entry).stdout == "(1, None)\n"
