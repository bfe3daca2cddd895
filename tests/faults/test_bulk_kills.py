"""A bulk call whose caller or engine is killed is repeated, and no run is acted on twice."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest

import aion_actors as aion
from aion_actors import events
from tests.engine.helpers import waiter
from tests.support import events_of, wait_for

RUNS = 450
ENGINE = """
import sys, aion_actors as aion
from tests.engine.helpers import waiter
with aion.Engine(sys.argv[1], [waiter]):
    print(flush=True)
    sys.stdin.read()
"""
CALLER = """
import os, sys, aion_actors as aion
with aion.Client(sys.argv[1]) as client:
    die = lambda *_: os.kill(os.getpid(), 9)
    client.signal_many("other", 1, "k", status="running", on_progress=die)
"""


@contextlib.contextmanager
def engine_process(location):
    command, pipe = [sys.executable, "-c", ENGINE, location], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as process:
        process.stdout.readline()
        yield process


def signal_counts(engine):
    return {len(events_of(run, events.SignalReceived)) for run in engine.list()}


@pytest.mark.slow
def test_a_signal_is_repeated_after_a_kill_of_its_caller_and_of_the_engine(store_path):
    with engine_process(store_path) as process, aion.Client(store_path) as client:
        for _ in range(RUNS):
            client.start(waiter)
        killed = subprocess.run([sys.executable, "-c", CALLER, store_path], check=False)
        assert (killed.returncode, signal_counts(client)) == (-signal.SIGKILL, {0, 1})

        def kill_engine(done, total):
            if done > 200 and process.poll() is None:
                os.kill(process.pid, signal.SIGKILL)
                process.wait()

        result = client.signal_many("other", 1, "k", status="running", on_progress=kill_engine)
        assert (result.done, result.queued) == (250, 200)
    with aion.Engine(store_path, [waiter]) as engine:
        assert engine.signal_many("other", 1, "k", status="running").done == RUNS
        assert signal_counts(engine) == {1}


@pytest.mark.slow
def test_each_run_is_acted_on_once_while_nodes_join_and_leave(postgres_url):
    with contextlib.ExitStack() as stack:
        first, second = (stack.enter_context(aion.Engine(postgres_url, [waiter])) for _ in "ab")
        for _ in range(RUNS):
            first.start(waiter)
        changes = [lambda: stack.enter_context(aion.Engine(postgres_url, [waiter])), second.close]

        def change(done, total):
            if changes:
                changes.pop(0)()

        assert first.signal_many("other", status="running", on_progress=change).done == RUNS
        wait_for(lambda: signal_counts(first) == {1})
        assert first.terminate_many(status="running").done == RUNS
        assert first.delete_many(status="terminated").done == RUNS
        assert first.count() == 0
