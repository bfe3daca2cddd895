import contextlib
import http.client
import signal

import pytest

from tests.faults.hosts import Host, has_ended, run_host
from tests.support import PATIENCE_SECONDS, wait_for

ACTIVITIES = ["on_thread", "on_loop", "to_thread", "in_worker"]


@contextlib.contextmanager
def stopped_and_resumed(folder, program, activity, *, in_good_order=True):
    """The block signals the host, which must then end, leaving runs that carry on."""
    with Host("signals_host", folder, program, activity) as host:
        worker = host.hear("working", "ready")
        yield host
        host.wait()
        wait_for(lambda: has_ended(worker))
        assert "undone" not in host.said
        assert ("lifespan_left" in host.said) == in_good_order
        assert "Exception ignored" not in host.log
    said = run_host("signals_host", folder, "resume")
    assert (said["results"], "undone" in said) == (["done", "woke"], False)
    assert said["history"] == [
        "WorkflowStarted",
        "ActivityScheduled",
        "ActivityStarted",
        *["ActivityInterrupted"] * in_good_order,
        "ActivityStarted",
        "ActivityCompleted",
        "WorkflowCompleted",
    ]


@pytest.mark.parametrize(
    ("program", "activity"),
    [
        *(("in_with", each) for each in ACTIVITIES),
        ("left_to_atexit", "in_worker"),
        ("in_asyncio", "on_loop"),
    ],
)
def test_ctrl_c_ends_the_program_and_cancels_nothing(tmp_path, program, activity):
    with stopped_and_resumed(tmp_path, program, activity) as host:
        host.signal_group(signal.SIGINT)
        assert host.wait() == -signal.SIGINT


@pytest.mark.parametrize("activity", ["on_thread", "on_loop", "in_worker"])
def test_a_second_ctrl_c_cuts_the_grace_short(tmp_path, activity):
    with stopped_and_resumed(tmp_path, "with_long_grace", activity) as host:
        host.signal_group(signal.SIGINT)
        host.hear("draining")
        host.signal_group(signal.SIGINT)
        assert host.wait() == -signal.SIGINT


@pytest.mark.parametrize("activity", ["on_thread", "in_worker"])
def test_a_sigterm_that_nobody_handles_loses_nothing(tmp_path, activity):
    with stopped_and_resumed(tmp_path, "in_with", activity, in_good_order=False) as host:
        host.signal_group(signal.SIGTERM)
        assert host.wait() == -signal.SIGTERM


@pytest.mark.parametrize("activity", ["on_loop", "in_worker"])
def test_sigterm_stops_uvicorn_and_the_engine_in_it(tmp_path, activity):
    with stopped_and_resumed(tmp_path, "in_uvicorn", activity) as host:
        connection = http.client.HTTPConnection("127.0.0.1", host.hear("port"), PATIENCE_SECONDS)
        with contextlib.closing(connection):
            connection.request("GET", "/")
            assert connection.getresponse().read() == b"running"
        host.signal_group(signal.SIGTERM)
        assert host.hear("handlers_kept")
        host.wait()
        assert "Application shutdown complete" in host.log
