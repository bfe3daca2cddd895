"""The dashboard's files and its timeline, with no browser."""

import pytest

import aion_actors as aion
from aion_actors.web.dashboard import chart, steps
from tests.support import wait_for, wait_for_event
from tests.web.conftest import serving
from tests.web.dashboard import world


@pytest.fixture(scope="module")
def http(engine):
    with serving(engine, token="a-token-of-a-decent-length") as http:
        yield http


def timeline(http, id, **query):
    return http.get("/api/dashboard/timeline", params={"id": id, **query}).raise_for_status().json()


def test_the_files_need_no_token_and_the_data_does(http):
    def get(path):
        return http.get(path, headers={"Authorization": ""})

    policy = get("/").headers["content-security-policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
    assert "unsafe" not in policy
    assert get("/static/main.js").headers["content-type"].startswith("text/javascript")
    assert get("/static/files.py").status_code == 404
    assert get("/api/dashboard/timeline?id=a").status_code == 401
    assert get("/api/dashboard/schedules").status_code == 401


def test_an_unchanged_file_is_not_sent_again(http):
    tag = http.get("/static/base.css").headers["etag"]
    assert http.get("/static/base.css", headers={"If-None-Match": tag}).status_code == 304


def test_a_long_timeline_is_small_and_reads_each_event_once(engine, http, monkeypatch):
    read, add = [], steps.Steps.add
    monkeypatch.setattr(steps.Steps, "add", lambda *args: (read.append(args[1].seq), add(*args)))
    run = engine.start(world.fan, 500, id="wide")
    timeline(http, "wide")
    wait_for(lambda: [each.kind for each in run.describe().waiting_for] == ["signal"])
    for number in range(2 * chart.MAX_GROUPS):
        run.signal(f"name-{number}")
    drawn = timeline(http, "wide")
    assert read == list(range(1, drawn["last_seq"] + 1))
    assert sum(each["count"] for each in drawn["groups"]) == drawn["step_count"] == 540
    assert len(drawn["groups"]) == chart.MAX_GROUPS + 1
    assert [each["attempts"] for each in drawn["steps"]] == [2]

    window = timeline(http, "wide", start=drawn["end"], end=drawn["end"] + 1)
    assert (window["groups"], window["steps"][-1]["name"]) == ([], "name-39")


def test_the_earliest_of_many_attempts_are_drawn_as_one(engine, http):
    wait_for_event(engine.start(world.Order, 30, id="stubborn"), aion.events.ActivityCompleted)
    step = timeline(http, "stubborn")["steps"][0]
    assert (step["attempts"], len(step["phases"])) == (30, steps.MAX_PHASES)
    assert step["phases"][0] == ["earlier", step["start"]]


def test_a_timeline_begins_afresh_after_a_retry_or_a_reuse_of_the_id(engine, http):
    def outcomes(**query):
        found = timeline(http, "twice", **query)["steps"]
        return [(each["name"], each["outcome"]) for each in found]

    world.broken.add("twice")
    run = engine.start(world.checked, id="twice")
    first = run.run_id
    wait_for(lambda: run.status() == "failed")
    failed = outcomes()
    world.broken.remove("twice")
    run.retry().result()
    assert outcomes() == [("check", "done"), ("retried", "done"), ("completed", "done")]
    assert outcomes(run_id=first) == failed == [("check", "failed"), ("failed", "failed")]
    run.delete()
    assert http.get("/api/dashboard/timeline?id=twice").status_code == 404
    engine.start(world.echo, id="twice").result()
    assert outcomes() == [("completed", "done")]


@pytest.mark.parametrize("path", ["timeline?id=a&strat=1", "timeline?id=a&id=b", "schedules?x=1"])
def test_a_mistyped_or_repeated_parameter_is_refused_as_by_the_api(http, path):
    refusal = http.get("/api/runs?x=1").status_code
    assert http.get(f"/api/dashboard/{path}").status_code == refusal >= 400


def test_an_entity_is_told_from_a_workflow_without_its_code(tmp_path):
    path = tmp_path / "kinds.aion"
    with aion.Engine(path, world.WORKFLOWS) as engine:
        engine.entity(world.Tally, 7).call(1)
        engine.start(world.echo, 7, id="echo/7").result()
    with aion.Client(path) as client, serving(client) as http:
        assert [timeline(http, id)["is_entity"] for id in ("Tally/7", "echo/7")] == [True, False]
