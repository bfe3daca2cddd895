"""Health, metrics and answers when the engine, the store or the client goes away."""

import socket

import pytest
from prometheus_client.parser import text_string_to_metric_families

import aion_actors as aion
from aion_actors.stores.opening import open_store
from tests.engine.helpers import WatchedStore
from tests.support import wait_for
from tests.web.site import WORKFLOWS, message, ok, post, refusal, start


def scrape(http):
    """Each sample by its name and the values of its labels, in the order of their names."""
    families = text_string_to_metric_families(http.get("/metrics").raise_for_status().text)
    return {
        (each.name, *(value for _, value in sorted(each.labels.items()))): each.value
        for family in families
        for each in family.samples
    }


@pytest.fixture
def store(store_path):
    return WatchedStore(open_store(store_path))


def test_every_process_gives_the_owners_metrics(open_engine, store_path, serve):
    engine = open_engine(*WORKFLOWS)
    engine.start("paying").result()
    with pytest.raises(aion.WorkflowStalled):
        engine.start("buggy").result()
    with aion.Engine(store_path, WORKFLOWS) as standby:
        scrapes = scrape(serve(engine)), scrape(serve(standby))
    for found in scrapes:
        assert found["aion_runs", "completed", "paying"] == 1
        assert found["aion_runs", "stalled", "buggy"] == 1
        assert found["aion_runs", "failed", "paying"] == 0
        assert found["aion_activity_duration_seconds_count", "double", "completed"] == 1
        assert found["aion_activity_duration_seconds_bucket", "decline", "1800.0", "failed"] == 1
        assert found[("aion_commit_duration_seconds_count",)] >= 2
        assert found[("aion_commit_duration_seconds_sum",)] > 0
        assert found["aion_mailbox_depth", "aion.workflows"] == 0
        assert found[("aion_engine_up",)] == 1


def test_restarts_and_odd_names_reach_the_metrics(open_engine, serve):
    name, crashes = 'a "b" \\ {c}', [KeyError("once")]

    @aion.workflow(name=name)
    async def flaky(ctx):
        if crashes:
            raise crashes.pop()

    engine = open_engine(flaky)
    engine.start(flaky).result()
    found = scrape(serve(engine))
    assert found["aion_runs", "completed", name] == 1
    assert sum(value for key, value in found.items() if key[0] == "aion_restarts_total") == 1


def test_with_no_engine_runs_are_started_and_read_and_health_says_so(
    open_engine, store_path, serve
):
    with aion.Client(store_path) as client:
        http = serve(client)
        run = start(http, "waiter")
        ok(post(http, f"{run}/signals", name="go", payload=1))
        assert not ok(http.get(run))["engine_running"]
        health = http.get("/health")
        assert (health.status_code, health.json()["problem"]) == (503, "no engine is running")
        assert refusal(http.get("/api/tree")) == (503, "NoEngine")
        assert "no engine is running" in message(http.get(f"{run}/result?timeout=0"))
        found = scrape(http)
        assert (found[("aion_engine_up",)], found["aion_runs", "running", "waiter"]) == (0, 1)
        assert ("aion_processes",) not in found
        open_engine(*WORKFLOWS)
        assert ok(http.get(f"{run}/result")) == {"result": 1}
        ok(http.get("/health"))


def test_a_standby_goes_on_serving_when_it_takes_over(open_engine, store_path, serve):
    owner = open_engine(*WORKFLOWS)
    with aion.Engine(store_path, WORKFLOWS) as standby:
        http = serve(standby)
        run = start(http, "waiter")
        assert not ok(http.get("/health"))["is_owner"]
        owner.close()
        ok(post(http, f"{run}/signals", name="go", payload=1))
        assert ok(http.get(f"{run}/result")) == {"result": 1}
        assert ok(http.get("/health"))["is_owner"]


def test_an_engine_that_is_closed_or_not_yet_open_is_unavailable(open_engine, serve):
    closed = open_engine()
    closed.close()
    for source, kind in ((closed, "Closed"), (lambda: None, "NoEngine")):
        http = serve(source)
        for path in ("runs", "runs/a", "counts", "events", "schedules", "tree"):
            assert refusal(http.get(f"/api/{path}")) == (503, kind)
        assert http.get("/health").status_code == 503
        assert scrape(http) == {("aion_store_up",): 0, ("aion_engine_up",): 0}


def test_a_full_disk_shows_in_answers_health_and_metrics(store, serve):
    with aion.Engine(store, WORKFLOWS) as engine:
        http = serve(engine)
        with store.broken():
            assert refusal(post(http, "/api/runs", workflow="waiter")) == (503, "StoreError")
            health = http.get("/health")
            assert health.status_code == 503
            assert "the disk is full" in health.json()["problem"]
            assert scrape(http)[("aion_commit_failures_total",)] >= 1


def test_too_many_signals_is_a_reason_to_slow_down(open_engine, serve):
    http = serve(open_engine(*WORKFLOWS, max_pending_signals=1))
    run = start(http, "waiter")
    ok(post(http, f"{run}/signals", name="unread"))
    assert refusal(post(http, f"{run}/signals", name="unread")) == (429, "TooManySignals")


def test_an_unexpected_error_is_logged_and_not_shown(serve, caplog):
    answer = serve(lambda: {}["a secret"]).get("/api/runs")
    assert refusal(answer) == (500, "InternalError")
    assert "a secret" not in answer.text
    assert "a secret" in caplog.text


@pytest.mark.parametrize(
    ("line", "body"),
    [
        ("GET /api/runs/a/result?timeout=1h", ""),
        (
            "POST /api/runs/a/updates",
            '{"name": "add_when_released", "args": ["x"], "timeout": 999}',
        ),
    ],
)
def test_a_request_stops_waiting_when_its_client_goes(open_engine, serve, caplog, line, body):
    engine = open_engine(*WORKFLOWS)
    engine.start("Cart", {"name": "tea"}, id="a")
    server = serve(engine).server
    headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(f"{line} HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
        wait_for(lambda: server.app.state.waits)
    wait_for(lambda: not server.app.state.waits)
    server.close()
    assert not caplog.records


def test_an_idle_engine_is_healthy_again_once_its_store_works(store, serve):
    with aion.Engine(store, WORKFLOWS) as engine:
        http = serve(engine)
        with store.broken():
            assert refusal(post(http, "/api/runs", workflow="waiter")) == (503, "StoreError")
        wait_for(lambda: http.get("/health").is_success)
