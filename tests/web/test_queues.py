"""Seeing and steering queues over HTTP."""

import pytest

import aion_actors as aion
from aion_actors import events
from aion_actors.model.times import to_datetime
from tests.engine.helpers import echo, running, waiter
from tests.support import wait_for, wait_for_event
from tests.web.site import message, ok, refusal


@pytest.fixture
def http(serve):
    queues = [aion.Queue("a/b", concurrency=1), aion.Queue("idle")]
    with aion.Engine(":memory:", [waiter], queues=queues) as engine:
        wait_for_event(engine.start(waiter, queue="a/b"), events.WorkflowAdmitted)
        engine.start(waiter, id="held", queue="a/b", group="tenant-7", priority=1)
        yield serve(engine)


def test_a_queue_and_its_runs_are_shown_and_no_group_is_a_label(http):
    busy, idle = ok(http.get("/api/queues"))
    assert (busy["name"], busy["depth"], busy["running"], busy["concurrency"]) == ("a/b", 1, 1, 1)
    assert (busy["oldest_wait_seconds"] >= 0, idle["oldest_wait_seconds"]) == (True, None)
    assert ok(http.get("/api/queues/idle")) == idle
    assert [run["id"] for run in ok(http.get("/api/runs?status=queued"))["runs"]] == ["held"]
    (wait,) = ok(http.get("/api/runs/held"))["waiting_for"]
    assert (wait["group"], wait["reason"]) == ("tenant-7", "the queue is at its concurrency of 1")
    metrics = http.get("/metrics").text
    assert {
        'aion_queue_depth{queue="a/b"} 1.0',
        'aion_queue_running{queue="a/b"} 1.0',
        'aion_queue_concurrency{queue="a/b"} 1.0',
        'aion_queue_paused{queue="a/b"} 0.0',
        'aion_queue_oldest_wait_seconds{queue="idle"} 0.0',
        'aion_runs{status="queued",workflow_type="waiter"} 1.0',
    } <= set(metrics.splitlines())
    assert "tenant-7" not in metrics
    assert 'aion_queue_concurrency{queue="idle"}' not in metrics


def test_only_the_limits_that_are_given_change_and_bad_ones_are_refused(http):
    assert ok(http.post("/api/queues/-/pause?name=a/b"))["paused"]
    changed = ok(http.patch("/api/queues/-?name=a/b", json={"rate": "5/s"}))
    assert (changed["concurrency"], changed["rate"], changed["paused"]) == (1, "5/s", True)
    changed = ok(http.patch("/api/queues/-?name=a/b", json={"concurrency": None}))
    assert (changed["concurrency"], changed["rate"]) == (None, "5/s")
    assert not ok(http.post("/api/queues/-/resume?name=a/b"))["paused"]
    for body in ({"concurrency": 0}, {"concurrency": "2"}, {"rate": "fast"}, {"paused": True}):
        assert refusal(http.patch("/api/queues/idle", json=body)) == (422, "InvalidValue")
    assert "did you mean 'idle'" in message(http.post("/api/queues/idel/pause"))


def test_a_run_that_is_put_off_again_and_again_has_one_wait_on_its_timeline(serve):
    with aion.Engine(":memory:", [echo]) as engine:
        for hours in (1, 2, 3):
            run = engine.start(echo, hours, id="later", debounce=f"{hours}h", debounce_max="1d")
        (step,) = ok(serve(engine).get("/api/dashboard/timeline?id=later"))["steps"]
        assert (step["name"], step["end"], step["phases"][0][0]) == ("delayed", None, "queued")
        assert to_datetime(step["due"]) == run.describe().waiting_for[0].due_at


def test_workers_are_listed_and_work_that_none_of_them_has_is_told_of(serve, store_path):
    job, other = running(aion.remote_activity("train", queue="gpu")), aion.activity(print)
    queues = [aion.Queue("gpu", workers=True)]
    # The clock stands still, so that the worker never seems to have gone.
    with (
        aion.Engine(store_path, [job], queues=queues, clock=aion.ManualClock()) as engine,
        aion.Worker(store_path, [other], queues=queues, concurrency=3),
    ):
        http, _ = serve(engine), engine.start(job, id="job")
        wait_for(lambda: (info := engine.queues.get("gpu")).workers and info.unserved)
        queue = ok(http.get("/api/queues/gpu"))
        (worker,) = queue["workers"]
        assert (worker["activities"], worker["concurrency"]) == (["print"], 3)
        assert queue["unserved"] == ["train"]
        (wait,) = ok(http.get("/api/runs/job"))["waiting_for"]
        assert wait["reason"] == "no worker of the queue has this activity"
        assert {
            'aion_queue_workers{queue="gpu"} 1.0',
            'aion_queue_unserved_activities{queue="gpu"} 1.0',
        } <= set(http.get("/metrics").text.splitlines())
