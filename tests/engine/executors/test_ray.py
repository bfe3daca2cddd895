"""Ray changes the process that imports it, so each test's body runs in a host of the module's."""

import atexit
import faulthandler
import functools
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import types
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

import aion_actors as aion
from aion_actors import events
from aion_actors.workers.ray_cluster import why_no_ray
from tests import support
from tests.engine.executors import decorated, groups, stopping, streaming
from tests.engine.executors.common import calling, check_errors_are_judged_as_on_a_thread
from tests.engine.helpers import failure_of, running
from tests.engine.interceptors import programs as intercepted
from tests.engine.test_process_executor import TWICE, Point, is_gone, worker_of
from tests.support import events_of, require, wait_for, wait_for_event

CONFIG = f"""
store = "lab[1].aion"
modules = ["{__name__}"]

[executors.big]
type = "ray"
options = {{ num_cpus = 2, resources = {{ slot = 0.5 }} }}

[executors.big.init]
num_cpus = 2
object_store_memory = 80_000_000
resources = {{ slot = 1 }}
runtime_env = {{ working_dir = "." }}

[activities.granted]
executor_options = {{ num_cpus = 0.5 }}
"""
host_state = types.SimpleNamespace()
# Ray starts a dozen processes, which on a busy machine takes many times as long as on a quiet one.
SLOWEST_SECONDS = 600
pytestmark = pytest.mark.timeout(SLOWEST_SECONDS + 60)


@aion.activity(executor="big", executor_options={"num_cpus": 1, "memory": 1000})
def granted():
    import ray

    return ray.get_runtime_context().get_assigned_resources()


@aion.activity(executor="ray", timeout=30)
def keep_the_gil(path: Path):
    path.write_text(str(os.getpid()))
    sum(range(10**13))


def uploaded():
    return sorted(path.name for path in Path().iterdir())


ask = running(granted)


def signal_handling():
    status = Path("/proc/self/status")
    lines = status.read_text().splitlines() if status.exists() else []
    # Only the standard signals: the C library takes one above them for its threads.
    caught = [int(line.split()[1], 16) & 0x7FFFFFFF for line in lines if line.startswith("SigCgt")]
    return caught, signal.getsignal(signal.SIGTERM), faulthandler.is_enabled()


@pytest.fixture(scope="module")
def isolated():
    """The environment for a process that uses Ray."""
    require("ray", why_no_ray())
    # Ray's sockets go in it, and their paths must be short.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        yield {
            "HOME": folder,  # Ray keeps a token there.
            "RAY_TMPDIR": folder,  # And there its logs, and the address that "auto" stands for.
            "RAY_ADDRESS": "",
            "RAY_worker_niceness": "0",  # Or its workers starve on a busy machine.
            "RAY_memory_monitor_refresh_ms": "0",  # Or others' use of memory has them killed.
            "RAY_raylet_start_wait_time_s": str(SLOWEST_SECONDS),
            "RAY_agent_register_timeout_ms": str(SLOWEST_SECONDS * 1000),
            "RAY_worker_register_timeout_seconds": str(SLOWEST_SECONDS),
        }


def open_host(folder, environment):
    os.environ.update(environment)
    support.PATIENCE_SECONDS = SLOWEST_SECONDS / 4
    (folder / "aion.toml").write_text(CONFIG)
    host_state.signals = signal_handling()
    host_state.engine = aion.Engine.from_config(folder / "aion.toml")
    host_state.granted = host_state.engine.start(ask).result()


def close_host():
    import psutil  # Ray brings its own.

    started = psutil.Process().children(recursive=True)
    host_state.engine.close()
    assert started
    assert not sys.modules["ray"].is_initialized()

    def is_running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    wait_for(lambda: not any(map(is_running, started)))
    assert not [each for each in threading.enumerate() if each.name.startswith("aion")]


@pytest.fixture(scope="module")
def host(tmp_path_factory, isolated):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(open_host, tmp_path_factory.mktemp("ray"), isolated).result()
        yield pool
        pool.submit(close_host).result()


def run_body(name, folder):
    globals()[name].body(folder)


def hosted(body):
    def test(host, tmp_path):
        host.submit(run_body, body.__name__, tmp_path).result()

    test.body = body
    return test


open_engine = functools.partial(aion.Engine, ":memory:", shutdown_grace=0)


@hosted
def test_options_come_from_the_file_then_the_activity_then_the_executor(_):
    assert host_state.granted == {"CPU": 0.5, "memory": 1000, "slot": 0.5}


@hosted
def test_a_local_cluster_is_on_loopback_and_takes_no_signals(_):
    ray = sys.modules["ray"]
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    assert "dashboard" not in ray._private.worker._global_node.all_processes
    assert signal_handling() == host_state.signals


@hosted
def test_the_working_dir_is_the_files_folder_without_the_store(_):
    with open_engine([running(aion.activity(uploaded, executor="ray"))]) as engine:
        assert engine.start("single").result() == ["aion.toml"]


@hosted
def test_attempts_leave_no_exit_hooks_behind(_):
    before = atexit._ncallbacks()
    host_state.engine.start(ask).result()
    assert atexit._ncallbacks() == before


@hosted
def test_values_cross_and_errors_are_judged_as_on_a_thread(_):
    with open_engine([calling("ray", retry=TWICE)]) as engine:
        check_errors_are_judged_as_on_a_thread(engine)
        pid, *identity = engine.start("call", "whoami", id="one").result()
        assert (pid != os.getpid(), identity) == (True, ["one", 1])
        assert engine.start("call", "shift", Point(1)).result() == {"x": 2}


@hosted
def test_a_group_is_judged_by_its_members_and_a_failure_keeps_its_cause(_):
    with open_engine(groups.workflows("ray")) as engine:
        groups.check_groups_are_judged_by_their_members(engine)
        groups.check_the_longest_delay_is_taken(engine)
        groups.check_a_failure_keeps_its_line_and_cause(engine)


@hosted
def test_an_attempt_keeps_its_place_and_holds_its_undo_until_its_task_has_ended(folder):
    def open_with(*workflows, **options):
        return open_engine(workflows, **options)

    book = stopping.blocking.options(executor="ray")
    for how in ("timeout", "heartbeat", "cancel"):
        (folder / how).mkdir()
        stopping.check_place_is_kept(open_with, book, folder / how, how, is_killed=True)
    stopping.check_undo_waits(open_with, book, folder, is_killed=True)


@hosted
def test_an_attempt_writes_to_streams_while_it_runs(folder):
    streaming.check_writes_arrive_in_order(
        lambda workflow: open_engine([workflow]), "ray", folder, is_live=True
    )


@hosted
def test_a_decorated_activity_runs_with_its_arguments_rebuilt(_):
    with open_engine(decorated.workflows("ray")) as engine:
        decorated.check_every_call_runs(engine)
        decorated.check_a_call_that_no_wrapper_completes_stalls(engine)


@hosted
def test_a_dead_worker_is_an_attempt_of_ours_and_ray_repeats_nothing(_):
    with open_engine([calling("ray", retry=TWICE)]) as engine:
        run = engine.start("call", "hang")
        pid = worker_of(run)
        os.kill(pid, signal.SIGKILL)
        assert run.result() == (2, pid)
        assert events_of(run, events.ActivityAttemptFailed)[0].failure.type == "WorkerDied"


@hosted
def test_a_missed_heartbeat_kills_the_task_and_waiting_for_resources_is_not_timed(_):
    clock = aion.ManualClock()
    call = calling("ray", retry=TWICE, executor_options={"resources": {"slot": 1}})
    with open_engine([call], clock=clock) as engine:
        stuck = engine.start(call, ("hang", {"heartbeat": 30}))
        pid = worker_of(stuck)
        queued = engine.start(call, ("whoami", {"timeout": 1}))
        wait_for_event(queued, events.ActivityStarted)
        clock.advance(30)
        assert (stuck.result(), queued.result()[2]) == ((2, pid), 1)
        wait_for(lambda: is_gone(pid))


@hosted
def test_a_timeout_kills_a_task_that_keeps_the_gil(folder):
    clock, path = aion.ManualClock(), folder / "pid"
    with open_engine([running(keep_the_gil, path)], clock=clock) as engine:
        run = engine.start("single")
        pid = int(wait_for(lambda: path.exists() and path.read_text()))
        wait_for(lambda: events_of(run, events.ActivityFailed) or clock.advance(30))
        assert failure_of(run).type == "TimeoutError"
        wait_for(lambda: is_gone(pid))


@hosted
def test_a_cancel_reaches_the_attempt(folder):
    with open_engine([calling("ray")]) as engine:
        for name in ("until", "until_cancelled"):
            run = engine.start("call", name, folder / name)
            worker_of(run)
            run.cancel()
            wait_for((folder / name).exists)


@hosted
def test_closing_does_not_wait_for_a_task_that_has_no_resources(_):
    call = calling("ray", executor_options={"resources": {"absent": 1}})
    with open_engine([call], shutdown_grace=600) as engine:
        wait_for_event(engine.start(call, "whoami"), events.ActivityStarted)


@hosted
def test_a_module_that_the_workers_lack_is_named(_):
    module = sys.modules["only_here"] = types.ModuleType("only_here")
    exec("def work(): pass", vars(module))
    with open_engine([running(aion.activity(module.work, executor="ray"))]) as engine:
        assert "worker has no module 'only_here'" in failure_of(engine.start("single")).message


@hosted
def test_an_option_that_ray_init_lacks_is_refused_by_name(folder):
    (folder / "aion.toml").write_text('store = ":memory:"\n[executors.ray.init]\nnum_cpu = 1')
    with pytest.raises(aion.ConfigError, match="no option 'num_cpu'; did you mean 'num_cpus'"):
        aion.Engine.from_config(folder / "aion.toml")


def run_script(part, environment):
    command = [sys.executable, "-m", "tests.engine.executors.ray_script", part]
    subprocess.run(command, env=os.environ | environment, check=True, timeout=SLOWEST_SECONDS)


def test_a_main_script_uses_a_cluster_of_its_own_which_loses_a_node_and_is_left_up(isolated):
    run_script("use_a_cluster", isolated)


def test_a_ray_that_cannot_be_reached_or_set_up_is_unavailable_and_is_retried(isolated):
    briefly = {
        "RAY_AUTH_MODE": "disabled",  # Or it stops sooner, for want of a token.
        "RAY_NUM_REDIS_GET_RETRIES": "1",
        "RAY_py_gcs_connect_timeout_s": "1",
        "RAY_gcs_rpc_server_connect_timeout_s": "1",
    }
    run_script("find_no_cluster", isolated | briefly)


@hosted
def test_headers_and_interceptors_reach_the_task(_):
    with open_engine([intercepted.call], interceptors=intercepted.all_kinds()) as engine:
        intercepted.check_attempts_are_intercepted(engine, executor="ray")
