"""Promises and validators from the command line."""

import re

import pytest

import aion_actors as aion
from tests.cli.support import aion as run_aion, error_of, json_of, output_of
from tests.sharing.test_promises import Approval, review
from tests.sharing.test_validators import Account
from tests.support import PATIENCE_SECONDS, kinds


@aion.workflow
async def votes(ctx):
    promises = [ctx.promise() for _ in range(4)]
    ctx.on_query("tokens", lambda: [each.token for each in promises])
    promises[2].cancel()
    await promises[3]


@pytest.fixture
def engine(tmp_path):
    (tmp_path / "aion.toml").write_text('store = "test.aion"\n')
    with aion.Engine(tmp_path / "test.aion", [review, votes, Account], shutdown_grace=0) as engine:
        yield engine


def test_resolve_refuses_a_misfit_a_wrong_token_and_a_second_value(engine, tmp_path):
    run = engine.start(review, id="one")
    token = run.query("token")

    def refused(*words):
        line = error_of("resolve", *words, cwd=tmp_path)
        assert token[:8] not in line
        return line

    assert "field 'name'" in refused(token, '{"name": "me"}')
    assert "the value" in refused(token, '{"by": ')
    assert "no promise has that token" in refused(token.replace(".1-", ".9-"))
    told = output_of("resolve", token, '{"by": "me"}', cwd=tmp_path)
    assert told == "resolved a promise of one\n"
    assert run.result(PATIENCE_SECONDS) == (repr(Approval("me")), 0)
    assert "has ended as completed" in refused(token, '{"by": "me"}')


def test_history_and_describe_tell_each_promise_by_its_number(engine, tmp_path):
    tokens = engine.start(votes, id="votes").query("tokens")
    assert json_of("resolve", tokens[0], "yes", cwd=tmp_path) == {"workflow_id": "votes"}
    assert output_of("reject", tokens[1], "no", cwd=tmp_path) == "rejected a promise of votes\n"
    assert "cancelled" in error_of("reject", tokens[2], "no", cwd=tmp_path)
    assert "MESSAGE" in error_of("reject", tokens[3], cwd=tmp_path, code=2)
    lines = output_of("history", "votes", cwd=tmp_path).splitlines()
    assert [line.split("\t")[2:] for line in lines[1:]] == [
        *(["PromiseCreated", f"#{number}"] for number in (1, 2, 3, 4)),
        ["PromiseCancelled", "#3"],
        ["PromiseResolved", '#1 "yes"'],
        ["PromiseRejected", "#2 Failure: no"],
    ]

    def waits():
        return re.findall("waiting for +(.*) since", output_of("describe", "votes", cwd=tmp_path))

    assert waits() == ["promise #4"]
    engine.close()
    assert waits() == ["promise #4"]
    assert "is queued" in run_aion("resolve", tokens[3], cwd=tmp_path).stderr


def test_an_update_that_its_validator_refuses_says_why(engine, tmp_path):
    run = engine.start(Account, id="account")
    overdrawn = error_of("update", "account", "withdraw", 101, cwd=tmp_path, code=3)
    assert overdrawn == "aion: update 'withdraw' failed: Overdrawn: only 100 left"
    negative = error_of("update", "account", "withdraw", -1, cwd=tmp_path)
    assert negative == "aion: update 'withdraw' was refused: ValueError('below zero')"
    assert kinds(run) == ["WorkflowStarted"]
