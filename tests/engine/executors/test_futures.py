import multiprocessing
import os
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
