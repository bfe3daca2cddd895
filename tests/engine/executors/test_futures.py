import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest

import aion_actors as aion
from aion_actors import events
from tests.engine.executors.common import calling, check_errors_are_judged_as_on_a_thread
from tests.engine.helpers import double, echo, failure_of, running
from tests.engine.test_config import project_fixture  # noqa: F401
from tests.engine.test_process_executor import TWICE, is_gone, worker_of
from tests.support import events_of, wait_for, wait_for_event

call = calling("pool")


def process_pool():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


@pytest.fixture(scope="module")
def processes():
    with process_pool() as pool:
        yield pool


@pytest.fixture
def thread():
    with ThreadPoolExecutor(1, "lent") as pool:
        yield pool


@aion.activity(executor="pool")
def hold(folder: Path):
    (folder / "pid").write_text(str(os.getpid()))
    wait_for((folder / "go").exists)


@aion.activity(executor="pool")
def say():
    print("said")


def holder_in(folder):
    return int(wait_for(lambda: (folder / "pid").exists() and (folder / "pid").read_text()))


def test_a_thread_pool_has_the_whole_context_and_stays_the_callers(open_engine, thread):
    @aion.activity(executor="pool", retry=TWICE)
    def work():
        this = aion.current_activity()
        if this.attempt == 1:
            this.heartbeat("half")
            raise KeyError
        echoed = this.client.start(echo, this.last_heartbeat).result()
        return threading.current_thread().name, echoed

    engine = open_engine(running(work), echo, executors={"pool": thread})
    assert engine.start("single").result() == ("lent_0", "half")
    engine.close()
    assert thread.submit(int).result() == 0


@pytest.mark.parametrize("name", ["until", "until_cancelled"])
def test_a_cancel_reaches_an_attempt_on_a_thread_pool(open_engine, thread, tmp_path, name):
    run = open_engine(call, executors={"pool": thread}).start(call, name, tmp_path / "seen")
    worker_of(run)
    run.cancel()
    wait_for((tmp_path / "seen").exists)


@pytest.mark.parametrize("kind", ["thread", "processes"])
def test_a_timeout_leaves_out_the_queue_and_drops_a_late_result(
    open_engine, clock, tmp_path, request, kind
):
    workflow = running(hold.options(timeout=30), tmp_path)
    pool = request.getfixturevalue(kind)
    engine = open_engine(workflow, call, clock=clock, executors={"pool": pool})
    slow = engine.start("single")
    holder_in(tmp_path)
    queued = engine.start(call, ("whoami", {"timeout": 1}))
    wait_for_event(queued, events.ActivityStarted)
    wait_for(lambda: events_of(slow, events.ActivityFailed) or clock.advance(30))
    (tmp_path / "go").touch()
    assert queued.result()[1:] == (queued.id, 1)
    assert failure_of(slow).type == "TimeoutError"


def test_a_submit_that_blocks_holds_up_nothing_else(open_engine, gate):
    class Slow(ThreadPoolExecutor):
        def submit(self, function):
            gate.wait()
            return super().submit(function)

    with Slow(1) as pool:
        engine = open_engine(call, running(double, 2), executors={"pool": pool})
        held = engine.start(call, "whoami")
        gate.reached()
        assert engine.start("single").result() == 4
        gate.open()
        assert held.result()[0] == os.getpid()


def test_a_queued_attempt_is_taken_back_when_the_engine_closes(open_engine, thread, gate):
    calls = []
    workflow = running(aion.activity(lambda: calls.append(1), name="note", executor="pool"))
    thread.submit(gate.wait)
    engine = open_engine(workflow, executors={"pool": thread}, shutdown_grace=600)
    wait_for_event(engine.start("single", id="one"), events.ActivityStarted)
    engine = open_engine(workflow, executors={"pool": thread})
    gate.open()
    engine.get("one").result()
    assert calls == [1]


def test_what_an_attempt_raises_in_a_process_pool_is_judged_as_on_a_thread(open_engine, processes):
    engine = open_engine(calling("pool", retry=TWICE), executors={"pool": processes})
    check_errors_are_judged_as_on_a_thread(engine)


def test_a_broken_process_pool_fails_what_was_queued_behind_a_cancelled_attempt(
    open_engine, tmp_path
):
    with process_pool() as pool:
        engine = open_engine(call, running(hold, tmp_path), executors={"pool": pool})
        engine.start("single")
        pid = holder_in(tmp_path)
        # The pool takes the first two from its queue before it has a worker for them.
        runs = [engine.start(call, "whoami") for _ in range(4)]
        wait_for(lambda: len(pool._pending_work_items) == 5)
        job = pool._pending_work_items[3].fn
        runs[2].cancel()
        wait_for(lambda: job.unwanted and job.look())
        os.kill(pid, signal.SIGKILL)
        assert wait_for_event(runs[3], events.ActivityFailed).failure.type == "WorkerDied"


def test_what_an_attempt_prints_in_a_process_pool_is_not_left_in_a_buffer(
    open_engine, capfd, monkeypatch
):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    with process_pool() as pool:
        open_engine(running(say), executors={"pool": pool}).start("single").result()
        assert capfd.readouterr().out == "said\n"


def test_a_future_that_cannot_be_cancelled_stops_no_other_cancel(open_engine, tmp_path, caplog):
    class Stubborn(ThreadPoolExecutor):
        def submit(self, function):
            future = super().submit(function)
            future.cancel = lambda: 1 / 0
            return future

    with Stubborn(1) as pool:
        engine = open_engine(call, executors={"pool": pool})
        for name in "ab":
            run = engine.start(call, "until_cancelled", tmp_path / name)
            worker_of(run)
            run.cancel()
            wait_for((tmp_path / name).exists)
        wait_for(lambda: "could not cancel" in caplog.text)


def test_a_factory_that_fails_to_replace_its_executor_is_tried_again(project):
    code = f"""
        from concurrent.futures import BrokenExecutor, Executor, ThreadPoolExecutor
        from {__name__} import TWICE, calling
        call = calling("pool", retry=TWICE)

        class Broken(Executor):
            error = BrokenExecutor
            def submit(self, function):
                raise self.error
            def shutdown(self, wait):
                self.error = RuntimeError

        kinds = [Broken, lambda: 1 / 0, ThreadPoolExecutor]
        def make():
            return kinds.pop(0)()
    """
    run = project.open('[executors.pool]\nfactory = "APP:make"', code).start("call", "whoami")
    assert run.result()[2] == 2
    assert "ZeroDivisionError" in events_of(run, events.ActivityAttemptFailed)[0].failure.message


def test_what_a_process_pool_cannot_do_is_refused(open_engine, processes):
    local = running(aion.activity(lambda: 1, name="local", executor="pool"))
    engine = open_engine(call, local, executors={"pool": processes})
    assert "top level of a module" in failure_of(engine.start("single")).message
    assert "no heartbeat" in failure_of(engine.start(call, ("whoami", {"heartbeat": 5}))).message


def test_a_pool_that_was_shut_down_fails_the_attempt(open_engine, thread):
    thread.shutdown()
    run = open_engine(call, executors={"pool": thread}).start(call, "whoami")
    assert "after shutdown" in failure_of(run).message


def test_a_factorys_pool_is_replaced_when_it_breaks_and_ends_with_the_engine(project, tmp_path):
    code = f"""
        from {__name__} import TWICE, calling, hold, process_pool, running
        call = calling("pool", retry=TWICE)
        single = running(hold, {str(tmp_path)!r})
    """
    engine = project.open('[executors.pool]\nfactory = "APP:process_pool"', code)
    run = engine.start("call", "first_time", "_exit")
    assert run.result() is None
    assert events_of(run, events.ActivityAttemptFailed)[0].failure.type == "WorkerDied"
    engine = project.open(
        '[engine]\nshutdown_grace = 0\n[executors.pool]\nfactory = "APP:process_pool"', code
    )
    engine.start("single")
    pid = holder_in(tmp_path)
    engine.close()
    assert is_gone(pid)


@aion.activity(executor="pool")
def start_a_program(folder: Path):
    with subprocess.Popen(["sleep", "600"]) as program:
        (folder / "pid").write_text(str(program.pid))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="descendants are found in /proc")
def test_what_a_factorys_workers_started_ends_with_the_engine(project, tmp_path):
    code = f"""
        from {__name__} import process_pool, running, start_a_program
        single = running(start_a_program, {str(tmp_path)!r})
    """
    engine = project.open(
        '[engine]\nshutdown_grace = 0\n[executors.pool]\nfactory = "APP:process_pool"', code
    )
    engine.start("single")
    pid = holder_in(tmp_path)
    engine.close()
    wait_for(lambda: is_gone(pid))
