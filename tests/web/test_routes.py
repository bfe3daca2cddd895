"""Every verb over a socket: on the owner, on a client, and mounted in a host's app."""

import contextlib
from urllib.parse import quote

import pytest
from fastapi import FastAPI

import aion_actors as aion
from aion_actors.web import create_app
from tests.support import wait_for
from tests.web.conftest import serving
from tests.web.site import HOSTILE, WORKFLOWS, frames, hosting, message, ok, post, refusal, start

TEA = {"name": "tea", "price": "2.50"}


def host_app(path):
    @contextlib.asynccontextmanager
    async def lifespan(app):
        async with aion.Engine(path, WORKFLOWS) as app.state.engine:
            yield

    app = FastAPI(lifespan=lifespan)
    app.mount("/ops/aion", create_app(lambda: app.state.engine))

    @app.middleware("http")
    async def pass_through(request, call_next):
        return await call_next(request)

    return app


@pytest.fixture(scope="module", params=["engine", "client", "mounted"])
def http(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("routes") / "test.aion"
    with contextlib.ExitStack() as stack:
        if request.param == "mounted":
            yield stack.enter_context(hosting(host_app(path), "/ops/aion"))
            return
        source = stack.enter_context(aion.Engine(path, WORKFLOWS))
        if request.param == "client":
            source = stack.enter_context(aion.Client(path))
        yield stack.enter_context(serving(source))


def result(http, run):
    return ok(http.get(f"{run}/result"))["result"]


def test_a_run_is_started_updated_queried_signalled_and_deleted(http):
    run = start(http, "Cart", TEA)
    jam = {"name": "jam", "price": "1"}
    assert ok(post(http, f"{run}/updates", name="add", args=[jam], key="k")) == {"result": jam}
    assert ok(post(http, f"{run}/updates", name="add", args=[jam], key="k")) == {"result": jam}
    assert ok(post(http, f"{run}/queries", name="size")) == {"result": 2}
    assert [step["name"] for step in ok(http.get(run))["waiting_for"]] == ["release"]
    assert refusal(http.delete(run)) == (409, "StillRunning")
    for name in ("release", "close"):
        assert post(http, f"{run}/signals", name=name).status_code == 204
    assert result(http, run) == [TEA, jam]
    assert refusal(post(http, f"{run}/queries", name="size")) == (409, "NotRunning")
    assert ok(post(http, f"{run}/queries", name="size", allow_ended=True)) == {"result": 2}
    assert http.delete(run).status_code == 204
    assert refusal(http.get(run)) == (404, "WorkflowNotFound")


def test_values_come_back_as_they_were_sent(http):
    value = [10**400 + 1, 2**53 + 1, 1.0, HOSTILE, {HOSTILE: None}, {"$float": "inf"}]
    run = start(http, "echo", value)
    assert result(http, run) == value
    assert ok(http.get(run))["args"] == [value]
    with http.stream("GET", f"{run}/events") as response:
        _, started, completed, end = frames(response)
    assert [started["data"], completed["data"]] == ok(http.get(f"{run}/history"))["events"]
    assert (completed["id"], completed["data"]["data"]["result"]) == ("2", value)
    assert end == {"event": "end", "data": {}}
    assert list(ok(http.get(f"{run}?max_value_bytes=10"))["result"]) == ["$omitted"]


def test_a_start_can_be_repeated_but_its_id_not_reused(http):
    first, again, other = (
        post(http, "/api/runs", workflow="echo", args=[each], id="once") for each in (1, 1, 2)
    )
    assert ok(first)["run_id"] == ok(again)["run_id"]
    assert refusal(other) == (409, "IdConflict")


def test_any_id_can_be_given_as_a_parameter(http):
    for id in ("a/history", ".", "..", "-", "a b+c?d#e%2F&<é>"):
        ok(post(http, "/api/runs", workflow="waiter", id=id))
        ok(post(http, f"/api/runs/-/signals?id={quote(id, '')}", name="go", payload=id))
        assert ok(http.get("/api/runs/-/result", params={"id": id})) == {"result": id}


def test_a_path_that_could_mean_another_run_is_refused(http):
    run = start(http, "echo", 1)
    result(http, run)
    assert "?id=" in message(http.get(f"{run}%2Fhistory"))
    assert refusal(http.delete(f"{run}/")) == (404, "NotFound")
    for path in (f"{run}?id=other", "/api/runs/-", "/api/runs/-?id=a&id=b"):
        assert refusal(http.delete(path)) == (422, "InvalidValue")
    assert result(http, run) == 1


def test_runs_are_filtered_paged_and_counted(http):
    runs = [start(http, "deadline", 1000, attributes={"rank": rank}) for rank in range(4)]
    filters = {"type": "deadline", "status": "running,paused", "where": ["rank>=1", "rank<9"]}
    first = ok(http.get("/api/runs", params={**filters, "limit": 2, "started_after": "1h"}))
    rest = ok(http.get("/api/runs", params={**filters, "cursor": first["next"]}))
    assert [f"/api/runs/{each['id']}" for each in first["runs"] + rest["runs"]] == runs[:0:-1]
    assert rest["next"] is None
    assert ok(http.get("/api/count", params=filters)) == {"count": 3}
    counted = {"workflow_type": "deadline", "status": "running", "count": 4}
    wait_for(lambda: counted in ok(http.get("/api/counts")))


def test_a_history_is_paged(http):
    run = start(http, "paying")
    assert result(http, run) == 42
    page = ok(http.get(f"{run}/history?from_seq=2&limit=2"))
    assert ([each["seq"] for each in page["events"]], page["next"]) == ([2, 3], 4)


def test_a_run_is_paused_resumed_and_cancelled(http):
    run = start(http, "waiter")
    assert ok(http.post(f"{run}/pause"))["status"] == "paused"
    assert ok(post(http, f"{run}/resume"))["status"] == "running"
    ok(http.post(f"{run}/cancel"))
    answer = http.get(f"{run}/result")
    assert refusal(answer) == (409, "WorkflowFailed")
    assert answer.json()["error"]["details"]["status"] == "cancelled"


def test_a_terminated_run_keeps_the_reason_and_takes_no_signal(http):
    run = start(http, "waiter")
    assert ok(post(http, f"{run}/terminate", reason="<i>\x1b[0m"))["status"] == "terminated"
    assert "<i>" in ok(http.get(run))["reason"]
    assert refusal(post(http, f"{run}/signals", name="go")) == (409, "NotRunning")


def test_a_failed_run_gives_its_failure_and_is_retried(http):
    run = start(http, "refused")
    assert refusal(http.post(f"{run}/retry")) == (409, "RetryRefused")
    ok(post(http, f"{run}/signals", name="code", payload=7))
    failure = http.get(f"{run}/result").json()["error"]["details"]["failure"]
    assert (failure["message"], failure["attributes"]) == ("declined with 7", {"code": 7})
    before = ok(http.get(run))["run_id"]
    assert ok(post(http, f"{run}/retry", from_seq=2))["run_id"] != before


def test_what_goes_wrong_in_a_run_is_told_apart(http):
    stalled = http.get(f"{start(http, 'buggy')}/result")
    assert refusal(stalled) == (409, "WorkflowStalled")
    assert "KeyError" in stalled.json()["error"]["details"]["traceback"]
    run = start(http, "Cart", TEA)
    declined = post(http, f"{run}/updates", name="add", args=[{"name": "air", "price": "0"}])
    assert refusal(declined) == (409, "Failure")
    assert declined.json()["error"]["details"]["failure"]["attributes"] == {"code": 7}
    assert refusal(post(http, f"{run}/queries", name="garbled")) == (409, "QueryFailed")
    assert refusal(post(http, f"{run}/queries", name="nope")) == (404, "UnknownQuery")
    assert refusal(post(http, f"{run}/updates", name="nope")) == (404, "UnknownUpdate")
    assert refusal(http.get(f"{run}/result?timeout=1ms")) == (504, "TimeoutError")
    slow = post(http, f"{run}/updates", name="add_when_released", args=["x"], timeout=0.001)
    assert refusal(slow) == (504, "TimeoutError")


class Tally(aion.Entity):
    state: int

    async def init(self, ctx):
        self.state = 0

    async def handle_cast(self, ctx, amount):
        self.state += amount

    async def handle_call(self, ctx, factor):
        return self.state * factor


def test_an_entity_that_exists_takes_messages_as_updates(serve):
    with aion.Engine(":memory:", [Tally]) as engine:
        http, path = serve(engine), "/api/runs/-/updates?id=Tally/ann"
        assert refusal(post(http, path, name="handle_cast", args=[2])) == (404, "WorkflowNotFound")
        engine.entity(Tally, "ann").cast(1)
        ok(post(http, path, name="handle_cast", args=[2]))
        assert ok(post(http, path, name="handle_call", args=[10])) == {"result": 30}


def test_a_schedule_is_created_changed_triggered_and_deleted(http):
    body = {"name": "a/b", "workflow": "echo", "args": [1], "every": "1h", "overlap": "allow"}
    created = ok(post(http, "/api/schedules", **body))
    assert ok(http.get("/api/schedules")) == [created]
    changed = ok(http.patch("/api/schedules/-?name=a/b", json={"cron": "0 0 1 1 *"}))
    assert (changed["every_seconds"], changed["overlap"], changed["args"]) == (None, "allow", [1])
    assert ok(http.post("/api/schedules/-/pause?name=a/b"))["paused"]
    assert not ok(http.post("/api/schedules/-/resume?name=a/b"))["paused"]
    started = ok(http.post("/api/schedules/-/trigger?name=a/b"))
    assert started.pop("outcome") == "started"
    assert ok(http.get("/api/runs/-/result", params=started)) == {"result": 1}
    assert ok(http.get("/api/schedules/-/history?name=a/b"))[0]["event"] == "ScheduleCreated"
    assert http.delete("/api/schedules/-?name=a/b").status_code == 204
    assert refusal(http.post("/api/schedules/gone/pause")) == (404, "ScheduleNotFound")


def test_the_engine_shows_its_tree_and_its_health(http):
    assert "aion.engine" in [root["name"] for root in ok(http.get("/api/tree"))["roots"]]
    assert ok(http.get("/health"))["engine_running"]
    assert http.head("/health").status_code == 200
    assert "aion_engine_up 1.0" in http.get("/metrics").text


def test_guards_and_errors_hold_under_any_prefix(http):
    assert refusal(http.get("/api/runs", headers={"Host": "other.test"})) == (403, "Forbidden")
    elsewhere = {"Sec-Fetch-Site": "cross-site"}
    assert refusal(http.get("/api/runs", headers=elsewhere)) == (403, "Forbidden")
    assert http.get("/", headers=elsewhere).status_code == 200
    assert refusal(http.get("/docs")) == (404, "NotFound")
    wrong = http.put("/api/runs")
    assert (*refusal(wrong), wrong.headers["allow"]) == (405, "MethodNotAllowed", "GET, POST")
    servers = ok(http.get("/openapi.json")).get("servers", [{"url": ""}])
    assert servers == [{"url": http.base_url.path.rstrip("/")}]
