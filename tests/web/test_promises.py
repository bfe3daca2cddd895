"""Promises and validators over HTTP."""

import logging

import pytest

import aion_actors as aion
from tests.sharing.test_promises import Approval, review
from tests.sharing.test_validators import Account
from tests.support import PATIENCE_SECONDS, kinds
from tests.web.conftest import connect, serving
from tests.web.site import message, ok, post, refusal

RESOLVE, REJECT = "/api/promises/resolve", "/api/promises/reject"


@pytest.fixture(scope="module")
def engine():
    with aion.Engine(":memory:", [review, Account], shutdown_grace=0) as engine:
        yield engine


@pytest.fixture(scope="module")
def http(engine):
    with serving(engine, token="s3cret", max_request_bytes=2000) as http:
        yield http


def test_a_value_that_does_not_fit_leaves_the_promise_open_for_one_that_does(engine, http):
    run = engine.start(review, id="a/b c")
    token = run.query("token")
    misfit = post(http, RESOLVE, token=token, value={"name": "first"})
    assert refusal(misfit) == (422, "InvalidValue")
    assert "field 'name'" in message(misfit)
    assert refusal(post(http, RESOLVE, token=token)) == (422, "InvalidValue")
    assert ok(post(http, RESOLVE, token=token, value={"by": "me"})) == {"workflow_id": "a/b c"}
    assert run.result(PATIENCE_SECONDS) == (repr(Approval("me")), 0)
    assert refusal(post(http, RESOLVE, token=token, value={"by": "me"})) == (409, "PromiseClosed")


def test_a_rejection_is_raised_in_the_workflow(engine, http):
    run = engine.start(review)
    token = run.query("token")
    assert refusal(post(http, REJECT, token=token)) == (422, "InvalidValue")
    assert ok(post(http, REJECT, token=token, message="too dear")) == {"workflow_id": run.id}
    with pytest.raises(aion.WorkflowFailed, match="too dear"):
        run.result(PATIENCE_SECONDS)
    assert refusal(post(http, REJECT, token=token, message="again")) == (409, "PromiseClosed")


def test_nothing_that_the_server_gives_out_or_logs_holds_the_token(engine, http, caplog):
    caplog.set_level(logging.DEBUG)
    run = engine.start(review)
    token = run.query("token")
    proof = token.partition(".")[0]
    answers = []
    for body, expected in [
        ({"token": token[:-1]}, (404, "PromiseNotFound")),
        ({"token": token.replace(".1-", ".9-")}, (404, "PromiseNotFound")),
        ({"token": [token]}, (422, "InvalidValue")),
        ({"tokn": token}, (422, "InvalidValue")),
        ({"token": token, "value": 5}, (422, "InvalidValue")),
        ({"token": token, "value": "x" * 2000}, (413, "RequestTooLarge")),
    ]:
        answers.append(post(http, RESOLVE, **body))
        assert refusal(answers[-1]) == expected
    cut_short, headers = f'{{"token": "{token}"', {"Content-Type": "application/json"}
    answers.append(http.post(RESOLVE, content=cut_short, headers=headers))
    assert refusal(answers[-1]) == (400, "BadRequest")
    for path in ("/metrics", f"/api/runs/{run.id}", f"/api/runs/{run.id}/history"):
        answers.append(http.get(path).raise_for_status())
    assert not [text for text in (caplog.text, *(a.text for a in answers)) if proof[:8] in text]


def test_the_promise_s_token_does_not_replace_that_of_the_api(engine, http):
    run = engine.start(review, False)
    token = run.query("token")
    with connect(http.server.url) as outsider:
        assert refusal(post(outsider, RESOLVE, token=token)) == (401, "Unauthorized")
        assert refusal(post(outsider, REJECT, token=token, message="no")) == (401, "Unauthorized")
    ok(post(http, RESOLVE, token=token))
    assert run.result(PATIENCE_SECONDS) == ("None", 0)


def test_the_schema_has_both_routes_with_the_token_in_the_body(http):
    schema = ok(http.get("/openapi.json"))
    for path, form in [(RESOLVE, "Resolve"), (REJECT, "Reject")]:
        assert "parameters" not in schema["paths"][path]["post"]
        body = schema["components"]["schemas"][form]
        assert "token" in body["required"]
        assert body["properties"]["token"]["type"] == "string"


def test_an_update_that_its_validator_refuses_is_the_caller_s_error(engine, http):
    run = engine.start(Account)
    updates = f"/api/runs/{run.id}/updates"
    overdrawn = post(http, updates, name="withdraw", args=[101])
    assert (*refusal(overdrawn), message(overdrawn)) == (409, "Failure", "only 100 left")
    assert overdrawn.json()["error"]["details"]["failure"]["type"] == "Overdrawn"
    negative = post(http, updates, name="withdraw", args=[-1])
    assert refusal(negative) == (422, "InvalidValue")
    assert message(negative) == "update 'withdraw' was refused: ValueError('below zero')"
    assert kinds(run) == ["WorkflowStarted"]
