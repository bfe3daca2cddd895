import contextlib
import json
import logging
import traceback
from dataclasses import dataclass

import pytest
from pydantic import BaseModel, Field, SecretStr

import aion_actors as aion
from aion_actors.testing import replay
from aion_actors.web import HttpServer
from tests.cli.support import output_of
from tests.engine.tracing.conftest import Collector
from tests.support import PATIENCE_SECONDS, wait_for, wait_for_event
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


@aion.workflow
async def hooked(ctx):
    await ctx.receive("begin")
    return [
        (await ctx.receive("login", Login)).password.get_secret_value() == PASSWORD for _ in "12"
    ]


def test_plain_text_in_a_signal_is_masked_once_the_run_has_found_it_secret(open_engine, tmp_path):
    login = {"user": "ada", "password": PASSWORD}
    engine = open_engine(hooked)
    run = engine.start(hooked, id="one")
    run.signal("login", login)
    run.signal("begin", "in the open")
    wait_for_event(run, aion.events.SignalValidated)
    run.signal("login", json.dumps(login))
    wait_for_event(run, aion.events.SignalSetAside)
    engine = open_engine(hooked)
    run = engine.get("one")
    run.describe()  # This loads the run, so that it takes the next signal in the same commit.
    with HttpServer(engine, port=0) as server, connect(server.url) as http:
        with engine.subscribe("one", family="signal") as live:
            ok(post(http, "/api/runs/one/signals", name="login", payload=login))
            assert run.result(PATIENCE_SECONDS) == [True, True]
            shown = [live.get(PATIENCE_SECONDS)]
        shown += [http.get(f"/api/runs/one{path}").text for path in ("", "/history", "/events")]
        shown += [ok(http.get("/api/runs/one/history", params={"from_seq": 2, "limit": 1}))]
    engine.export_histories(tmp_path / "runs.jsonl")
    with aion.Engine(tmp_path / "copy.aion", [hooked]) as copy:
        copy.import_histories(tmp_path / "runs.jsonl")
        for event in (*run.history(), *copy.get("one").history()):
            shown += [event, getattr(event, "payload", None)]
    assert PASSWORD not in repr(shown)
    assert "in the open" in shown[2] and "ada" in shown[2]
    replay(run.history(), [hooked])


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


@aion.workflow
async def careless(ctx, keys: list[Key], spare: Key | None = None):
    login = await ctx.receive("login", Login)
    with contextlib.suppress(Locked):
        await ctx.run(try_out, login, PASSWORD)
    await ctx.run(renew_all, {"user": "ada", "password": PASSWORD})


@aion.activity
def renew_all(logins: list[Login]):
    raise NotImplementedError


def test_a_misplaced_secret_is_in_no_error_traceback_log_or_trace(open_engine, caplog):
    spans = Collector()
    engine = open_engine(careless, tracing=spans.provider)
    key, shown = {"text": PASSWORD}, []
    with HttpServer(engine, port=0) as server, connect(server.url) as http:
        for args in ([key], [[json.dumps(key)]], [[], [key]]):
            shown.append(message(post(http, "/api/runs", workflow="careless", args=args)))
            assert "should be" in shown[-1]
        run = engine.start(careless, [key], id="one")
        run.signal("login", {"password": PASSWORD})
        run.signal("login", {"user": "ada", "password": PASSWORD})
        with pytest.raises(aion.WorkflowStalled, match=r"should be list\[Login\]") as caught:
            run.result(PATIENCE_SECONDS)
        shown += [http.get(f"/api/runs/one{path}").text for path in ("", "/history")]
    assert "SignalSetAside" in shown[-1] and "Traceback" in shown[-1]
    wait_for(spans.all)
    shown += [*traceback.format_exception(caught.value), *(s.to_json() for s in spans.all())]
    assert PASSWORD not in "".join(shown) + caplog.text
