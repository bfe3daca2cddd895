"""The processes that an activity starts in a worker end with its attempt."""

import ctypes
import fcntl
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import aion_actors as aion
from tests.engine.helpers import failure_of, running
from tests.support import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.lmdb_only]


@aion.activity(executor="process")
def start_programs(folder: Path, then: str):
    """Each program inherits a lock, which is so held for as long as any of them lives."""
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        inherit = {"pass_fds": [lock.fileno()]}
        programs = [subprocess.Popen(["sleep", "100"], **inherit)]
        subprocess.run(["sh", "-c", "trap '' TERM; sleep 100 &"], check=True, **inherit)
        if sys.platform == "linux" and then != "crash":
            programs.append(subprocess.Popen(["sleep", "100"], start_new_session=True, **inherit))
    (folder / "started").touch()
    if then == "crash":
        os._exit(1)
    if then == "hold the GIL":
        ctypes.PyDLL(None).sleep(100)
    if then == "return when told":
        wait_for(lambda: aion.current_activity().cancelled)
    else:
        threading.Event().wait()


def all_have_ended(folder):
    with (folder / "lock").open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


@pytest.mark.parametrize(
    ("how", "then"),
    [("timeout", "hang"), ("cancel", "return when told"), ("close", "hold the GIL")],
)
def test_programs_end_with_the_attempt_that_started_them(open_engine, clock, tmp_path, how, then):
    engine = open_engine(running(start_programs.options(timeout=30), tmp_path, then), clock=clock)
    run = engine.start("single")
    wait_for((tmp_path / "started").exists)
    assert not all_have_ended(tmp_path)
    {"timeout": lambda: clock.advance(31), "cancel": run.cancel, "close": engine.close}[how]()
    wait_for(lambda: all_have_ended(tmp_path))


def test_programs_end_with_a_worker_that_crashes(open_engine, tmp_path):
    run = open_engine(running(start_programs, tmp_path, "crash")).start("single")
    assert failure_of(run).type == "WorkerDied"
    wait_for(lambda: all_have_ended(tmp_path))


@pytest.mark.parametrize("then", ["hang", "hold the GIL"])
def test_programs_end_when_the_engine_is_killed(tmp_path, then):
    command = [sys.executable, "-m", __name__, tmp_path, then]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as engine:
        try:
            wait_for((tmp_path / "started").exists)
            assert not all_have_ended(tmp_path)
        finally:
            engine.send_signal(signal.SIGKILL)
    wait_for(lambda: all_have_ended(tmp_path))


ADOPTS_ORPHANS = """
import ctypes, os
import aion_actors as aion
from tests.engine.helpers import running
from tests.engine.test_process_executor import whoami

ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER, as process 1 always is.
with aion.Engine(":memory:", [running(whoami)]) as engine:
    worker = engine.start("single").result()[0]
try:
    os.killpg(worker, 0)
except ProcessLookupError:
    print("none left")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt orphans")
def test_an_engine_that_adopts_orphans_is_left_no_zombies():
    command = [sys.executable, "-c", ADOPTS_ORPHANS]
    assert subprocess.check_output(command, cwd=Path(__file__).parents[2]) == b"none left\n"


if __name__ == "__main__":
    workflow = running(start_programs, Path(sys.argv[1]), sys.argv[2])
    aion.Engine(":memory:", [workflow]).start(workflow).result()
