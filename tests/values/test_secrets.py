import json
import logging
from dataclasses import dataclass

import pytest
from pydantic import BaseModel, Field, SecretStr

import aion_actors as aion
from aion_actors.web import HttpServer
from tests.cli.support import output_of
from tests.support import PATIENCE_SECONDS, wait_for_event
from tests.web.conftest import connect
from tests.web.site import message, ok, post

PASSWORD = "hunter" + "2"  # So that no traceback shows it in a line of this file.
MASK = "**********"


class Login(BaseModel):
    user: str
    password: SecretStr
    tries: int = Field(default=1, gt=0)


@dataclass
class Key:
    text: aion.Secret[str]


class Locked(aion.Failure):
    def __init__(self, login: Login):
        super().__init__(login)
        self.login = login


@aion.activity(retry=aion.Retry(attempts=1))
def try_out(login: Login, pin: SecretStr):
    aion.current_activity().heartbeat(pin)
    raise Locked(login)


@aion.activity
def renew(untyped) -> Login:
    return {"user": "ada", "password": untyped.get_secret_value()}


class Session(aion.Workflow):
    async def run(self, ctx, login: Login) -> tuple[bool, SecretStr]:
        self.seen = [login.password]
        try:
            await ctx.run(try_out, login, PASSWORD)
        except Locked as failure:
            self.seen.append(failure.login.password)
        self.seen.append((await ctx.run(renew, login.password)).password)
        self.seen.append((await ctx.receive("login", Login)).password)
        await ctx.receive("end")
        return [each.get_secret_value() for each in self.seen] == [PASSWORD] * 5, login.password

    @aion.update
    async def add(self, ctx, key: Key) -> Key:
        self.seen.append(key.text)
        return key

    @aion.query
    def secrets(self):
        return self.seen


def begin(http):
    login = {"user": "ada", "password": PASSWORD}
    ok(post(http, "/api/runs", workflow="Session", args=[login], id="one"))
    login["password"] = {"$secret": PASSWORD}
    ok(post(http, "/api/runs/one/signals", name="login", payload=login))
    return ok(post(http, "/api/runs/one/updates", name="add", args=[{"text": PASSWORD}]))


@pytest.mark.parametrize("has_code", [True, False])
def test_a_secret_reaches_the_code_and_is_masked_wherever_history_is_shown(
    open_engine, store_path, caplog, has_code
):
    caplog.set_level(logging.DEBUG, "aion_actors")
    engine = open_engine(Session)
    with (
        aion.Client(store_path) as client,
        HttpServer(engine if has_code else client, port=0) as server,
        connect(server.url) as http,
    ):
        assert begin(http) == {"result": {"text": MASK}}
        run = engine.get("one")
        wait_for_event(run, aion.events.SignalValidated)
        shown = [ok(post(http, "/api/runs/one/queries", name="secrets"))]
        run.signal("end")
        assert run.result(PATIENCE_SECONDS) == (True, SecretStr(PASSWORD))
        for path in ("", "/history", "/result", "/events"):
            response = http.get(f"/api/runs/one{path}")
            assert MASK in response.text
            shown.append(response.text)
        shown.append(ok(http.get("/api/dashboard/timeline", params={"id": "one"})))
    for event in run.history():
        shown += [
            event,
            *(getattr(event, n, None) for n in ("args", "result", "payload", "failure")),
        ]
    assert PASSWORD not in repr([*shown, run.describe()]) + caplog.text


@pytest.mark.slow
def test_the_command_masks_a_secret_and_an_export_keeps_it(open_engine, store_path, tmp_path):
    def command(*args, store=store_path):
        return output_of("--store", store, *args, cwd=tmp_path)

    engine = open_engine(Session)
    command("start", "Session", json.dumps({"user": "ada", "password": PASSWORD}), "--id", "one")
    run = engine.get("one")
    run.signal("login", Login(user="ada", password=PASSWORD))
    run.update("add", Key(aion.Secret(PASSWORD)))
    for args in (["describe", "one"], ["history", "one"], ["--json", "history", "one"]):
        text = command(*args)
        assert (MASK in text, PASSWORD in text) == (True, False)
    command("export", "runs.jsonl")
    command("import", "runs.jsonl", store="copy.aion")
    with aion.Engine(tmp_path / "copy.aion", [Session]) as copy:
        run = copy.start(Session, {"user": "ada", "password": PASSWORD}, id="one")
        run.signal("end")
        assert run.result(PATIENCE_SECONDS) == (True, SecretStr(PASSWORD))


def test_a_schedule_masks_a_secret(open_engine, store_path):
    open_engine(Session)
    with aion.Client(store_path) as client:
        client.schedules.create("daily", "Session", {"user": "a", "password": PASSWORD}, every="1d")
        shown = repr(client.schedules.list())
    assert (MASK in shown, PASSWORD in shown) == (True, False)


def test_a_refusal_does_not_show_the_secret(open_engine):
    with HttpServer(open_engine(Session), port=0) as server, connect(server.url) as http:
        for login in ({"password": PASSWORD}, {"user": "ada", "password": [PASSWORD], "tries": 0}):
            text = message(post(http, "/api/runs", workflow="Session", args=[login]))
            assert ("is not valid" in text, PASSWORD in text) == (True, False)


def test_a_stall_over_a_changed_secret_shows_neither_value(open_engine, caplog):
    def code(password):
        @aion.workflow(name="visit")
        async def visit(ctx):
            await ctx.run(renew, SecretStr(password))
            await ctx.receive("go")

        return visit

    run = open_engine(code(PASSWORD)).start("visit", id="one")
    wait_for_event(run, aion.events.ActivityCompleted)
    run = open_engine(code(PASSWORD + "!")).get("one")
    run.signal("go")
    with pytest.raises(aion.WorkflowStalled, match="untyped") as caught:
        run.result(PATIENCE_SECONDS)
    assert PASSWORD not in str(caught.value) + repr(run.describe()) + caplog.text
