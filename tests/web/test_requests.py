"""Bad requests, and the schema that describes good ones."""

import re

import pytest

import aion_actors as aion
from tests.web.conftest import serving
from tests.web.site import WORKFLOWS, message, ok, post, refusal, start


@pytest.fixture(scope="module")
def http():
    with aion.Engine(":memory:", WORKFLOWS) as engine, serving(engine) as http:
        engine.start("waiter", id="a")
        yield http


@pytest.mark.parametrize(
    ("path", "body", "status", "says"),
    [
        ("runs", "{", 400, "not JSON"),
        ("runs", b"\xff", 400, "not JSON"),
        ("runs", '{"id": "a", "id": "b"}', 400, "'id' is repeated"),
        ("runs", '{"args": [NaN]}', 400, "$float"),
        pytest.param("runs", "[" * 100_000, 400, "cannot be read: the JSON is nested", id="deep"),
        pytest.param("runs", "9" * 5000, 400, "digits", id="digits"),
        ("runs", "", 422, "must be a JSON object"),
        ("runs", "[]", 422, "must be a JSON object"),
        ("runs", "{}", 422, "'workflow' is required"),
        ("runs", '{"workflow": "echo", "arg": [1]}', 422, "key 'arg'; did you mean 'args'?"),
        ("runs", '{"\\udcff": 1}', 422, "unknown key"),
        ("runs", '{"workflow": "echo", "args": "1"}', 422, "'args' must be a valid list"),
        ("runs", '{"workflow": "echo", "args": [1], "id": 7}', 422, "'id' must be"),
        ("runs", '{"workflow": "echo", "args": [1], "id": "\\udcff"}', 422, "id"),
        ("runs", '{"workflow": "echo", "args": [{"$bytes": 1}]}', 422, "argument 1"),
        ("runs", '{"workflow": "waiter", "attributes": {"$set": []}}', 422, "attributes"),
        ("runs", '{"workflow": "waiter", "run_timeout": []}', 422, "timeout"),
        ("runs", '{"workflow": "echo"}', 422, "value"),
        ("runs", '{"workflow": "ecko"}', 422, "not loaded"),
        ("runs/a/pause", '{"reason": "x"}', 422, "takes no body"),
        ("runs/a/retry", '{"from_seq": true}', 422, "'from_seq' must be"),
        ("runs/a/queries", '{"name": "q", "timeout": "soon"}', 422, "timeout"),
        ("runs/a/signals", '{"name": ""}', 422, "signal name"),
        ("schedules", '{"name": "s", "workflow": "waiter"}', 422, "either cron or every"),
        ("schedules", '{"name": "s", "workflow": "waiter", "cron": "x"}', 422, "cron"),
    ],
)
def test_a_bad_body_is_refused_with_what_is_wrong(http, path, body, status, says):
    answer = http.post(f"/api/{path}", content=body, headers={"Content-Type": "application/json"})
    assert refusal(answer)[0] == status
    assert says in message(answer)


@pytest.mark.parametrize(
    ("path", "says"),
    [
        ("runs?stauts=failed", "did you mean 'status'?"),
        ("runs?status=brokn", "status"),
        ("runs?limit=x", "'limit' must be a valid integer, not 'x'"),
        ("runs?limit=1001", "1000"),
        ("runs?type=echo&type=waiter", "'type' can be given only once"),
        ("runs/a/events?after=1&after=2", "'after' can be given only once"),
        ("runs?cursor=zz", "cursor"),
        ("count?where=rank", "condition"),
        ("runs?started_after=never", "started_after"),
        ("runs/a?max_value_bytes=-1", "max_value_bytes"),
        ("runs/a%00", "workflow id"),
        (f"runs/a/history?from_seq={2**64}", "from_seq"),
        ("runs/a/result?timeout=soon", "timeout must be seconds"),
        ("runs/a/events?after=-1", "after"),
        ("runs/a/events?family=timers", "timer"),
        ("events?family=timers", "timer"),
        ("tree?max_children=-1", "max_children"),
    ],
)
def test_a_bad_parameter_is_refused_with_what_is_wrong(http, path, says):
    answer = http.get(f"/api/{path}")
    assert refusal(answer) == (422, "InvalidValue")
    assert says in message(answer)


def test_a_deletion_that_is_narrowed_by_a_body_deletes_nothing(http):
    run = start(http, "echo", 1)
    ok(http.get(f"{run}/result"))
    assert refusal(http.request("DELETE", run, json={"run_id": "x"})) == (422, "InvalidValue")
    assert ok(http.get(run))["status"] == "completed"
    ok(http.request("DELETE", run, json={}))


@pytest.mark.parametrize("args", [[], [2]])
def test_the_arguments_of_a_schedule_cannot_be_changed_without_its_workflow(http, args):
    ok(post(http, "/api/schedules", name="echoes", workflow="echo", args=[1], every="1h"))
    answer = http.patch("/api/schedules/echoes", json={"args": args})
    assert refusal(answer) == (422, "InvalidValue")
    assert "'workflow' too" in message(answer)


def test_the_schema_describes_bodies_errors_and_the_token(http):
    answer = http.get("/openapi.json")
    schema = ok(answer)
    forms = schema["components"]["schemas"]
    assert set(re.findall(r'"#/components/schemas/([^"]+)"', answer.text)) == set(forms)
    assert schema["components"]["securitySchemes"]["bearer"]["scheme"] == "bearer"
    assert (forms["Start"]["required"], forms["Start"]["additionalProperties"]) == (
        ["workflow"],
        False,
    )
    assert "HTTPValidationError" not in forms
    assert "ErrorAnswer" in str(schema["paths"]["/api/runs"]["post"]["responses"]["4XX"])


def test_answers_have_the_keys_that_the_schema_gives(http):
    schema, run = ok(http.get("/openapi.json")), start(http, "echo", 1)
    ok(post(http, "/api/schedules", name="s", workflow="waiter", every="1h"))
    paths = ["/api/runs", "/api/count", "/api/counts", "/api/tree", "/api/schedules"]
    for path in paths + [f"/api/runs/{{id}}{rest}" for rest in ("", "/result", "/history")]:
        answer = ok(http.get(path.replace("/api/runs/{id}", run)))
        form = schema["paths"][path]["get"]["responses"]["200"]["content"]["application/json"]
        if isinstance(answer, list):
            answer, form = answer[0], {"schema": form["schema"]["items"]}
        name = form["schema"]["$ref"].rpartition("/")[2]
        assert set(answer) == set(schema["components"]["schemas"][name]["properties"])
