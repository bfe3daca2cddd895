"""Workers that reach the engine through its HTTP API."""

import asyncio
import contextlib
import dataclasses
import http.server
import json
import math
import os
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import pytest
import tenacity

import aion_actors as aion
from aion_actors.web.work_forms import task_form
from tests.engine.helpers import Declined, failure_of
from tests.support import PATIENCE_SECONDS, require, wait_for
from tests.web.conftest import serving

TOKEN = "s3cret-token"
QUEUES = [aion.Queue("text", workers=True), aion.Queue("gpu", workers=True), aion.Queue("own")]
OFFER = {"name": "w", "queues": ["text"], "activities": ["echo"], "concurrency": 1, "room": 1}
EXAMPLE = Path(__file__).parents[2] / "examples" / "worker.mjs"


@dataclasses.dataclass
class Count:
    words: int


@aion.activity(queue="text")
def echo(value):
    return value


@aion.workflow
async def call(ctx, name, value, options=None):
    return await ctx.run(aion.remote_activity(name, queue="text", **(options or {})), value)


@aion.workflow
async def count(ctx, text):
    counted = await ctx.run(aion.remote_activity("count_words", queue="text", returns=Count), text)
    return counted.words


def result(run):
    return run.result(PATIENCE_SECONDS)


def open_engine(*workflows):
    """Its clock stands still, so no lease runs out."""
    options = {"queues": QUEUES, "clock": aion.ManualClock(), "shutdown_grace": 0}
    return aion.Engine(":memory:", [call, count, *workflows], **options)


def worker(http, *activities, **options):
    options = {"token": TOKEN, "shutdown_grace": 0, **options}
    return aion.Worker(http.server.url, activities, ["text"], **options)


def take(http):
    return wait_for(lambda: http.post("/api/work/take", json=OFFER).json()["tasks"])[0]


def report(http, task, queues=("text",), **keys):
    named = {"workflow_id": task["workflow_id"], "ticket": task["ticket"], **keys}
    body = json.dumps({"queues": queues, "reports": [named], "timeout": PATIENCE_SECONDS})
    return http.post("/api/work/report", content=body, headers={"Content-Type": "application/json"})


def values(run, stream):
    return [each.value for each in run.stream(stream)]


@pytest.fixture
def engine():
    with open_engine() as opened:
        yield opened


@pytest.fixture
def api(engine, serve):
    return serve(engine, token=TOKEN, max_request_bytes=20_000)


def test_a_python_worker_gets_and_gives_exact_values_and_errors(serve):
    given = [2.0, -0.0, math.inf, 2**70, (1, {2}), b"\xff", "\ud800", {"$a": 1, 2: Decimal("1.0")}]
    given += [datetime(2030, 1, 1, tzinfo=UTC), aion.Secret("hush")]
    seen = []

    @aion.activity(queue="text")
    def typed(data: Count, *, rest: list) -> tuple[Count, list]:
        seen.append((data, repr(rest), rest))
        return data, rest

    @aion.activity
    def fail(how):
        error = ConnectionError("down \udc80")
        error.load = math.inf
        raise Declined(51) if how == "declined" else ExceptionGroup("all", [error])

    def judge(error):
        seen.append(getattr(error, "load", None))
        return False

    @aion.workflow
    async def both(ctx):
        await ctx.run(aion.remote_activity("typed", queue="text"), {"words": 3}, rest=given)
        data, rest = await ctx.run(typed, Count(3), rest=given)
        return data == Count(3), rest

    @aion.workflow
    async def judged(ctx):
        retry = tenacity.Retrying(retry=tenacity.retry_if_exception(judge))
        await ctx.run(aion.remote_activity("fail", queue="text", retry=retry), "group")

    with open_engine(both, judged) as engine:
        with worker(serve(engine, token=TOKEN), typed, fail):
            assert list(result(engine.start(both))) == [True, given]
            assert seen == [(Count(3), repr(given), given)] * 2
            declined = failure_of(engine.start(call, "fail", "declined"))
            assert (type(declined), declined.code) == (Declined, 51)
            error = failure_of(engine.start(judged))
            assert (error.type, error.message) == ("ConnectionError", "down \udc80")
            assert (math.inf in seen, "raise Declined" in error.traceback) == (True, True)
            with pytest.raises(aion.WorkflowStalled, match="rest"):
                result(engine.start(call, "typed", {"words": 1}))
        wait_for(lambda: engine.queues.get("text").workers == ())


@pytest.mark.slow
def test_a_body_hears_of_a_cancel_and_goes_on_from_its_heartbeat_after_a_restart(tmp_path):
    stopped = []

    @aion.activity
    async def slow(_):
        here = aion.current_activity()
        if here.last_heartbeat is not None:
            return here.last_heartbeat
        if here.workflow_id == "kept":  # Only an engine's first heartbeat is recorded at once.
            here.heartbeat((1, 2.0))
        here.stream("log").write("began")
        try:
            await asyncio.Event().wait()
        finally:
            stopped.append(here.workflow_id)

    options = {"queues": QUEUES, "shutdown_grace": 0, "worker_lease": 2 * PATIENCE_SECONDS}
    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(aion.Engine(tmp_path / "store", [call], **options))
        client = stack.enter_context(aion.Client(tmp_path / "store"))
        stack.enter_context(worker(stack.enter_context(serving(client, token=TOKEN)), slow))
        runs = [engine.start(call, "slow", None, id=id) for id in ("cancelled", "kept")]
        assert [next(iter(each.stream("log"))).value for each in runs] == ["began"] * 2
        runs[0].cancel()
        wait_for(lambda: stopped == ["cancelled"])
        engine.close()
        engine = stack.enter_context(aion.Engine(tmp_path / "store", [call], **options))
        assert repr(result(engine.get("kept"))) == "(1, 2.0)"
        wait_for(lambda: stopped == ["cancelled", "kept"])


def test_reports_are_divided_to_fit_and_what_cannot_fit_fails_its_attempt_once(engine, api):
    calls, items = [], [f"{number:900}" for number in range(100)]

    @aion.activity
    def large(what):
        calls.append(what)
        here, text = aion.current_activity(), "x" * 30_000
        if what == "many":
            for item in items:
                here.stream("out").write(item)
            here.heartbeat(text[:15_000])
            return text[:15_000]
        if what == "error":
            raise ValueError(text)
        if what != "result":
            (here.heartbeat if what == "heartbeat" else here.stream("out").write)(text)
        return text if what == "result" else None

    kinds = ["error", "heartbeat", "result", "write"]
    with worker(api, large):
        many, *runs = [engine.start(call, "large", what) for what in ["many", *kinds]]
        assert (len(result(many)), values(many, "out")) == (15_000, items)
        for what, run in zip(kinds, runs, strict=True):
            message = failure_of(run).message
            assert message.startswith(f"its {what} cannot be sent")
            assert message.endswith("max_request_bytes is 20,000")
    assert sorted(calls) == sorted(["many", *kinds])


def test_text_that_is_not_ascii_counts_as_its_utf_8_towards_the_limit(engine, api):
    with worker(api, echo):
        assert result(engine.start(call, "echo", "я" * 9_000)) == "я" * 9_000
        assert "cannot be sent" in failure_of(engine.start(call, "echo", "я" * 10_000)).message


def test_a_take_whose_answer_is_slow_to_write_holds_up_no_report(engine, api, monkeypatch):
    began, reported = threading.Event(), threading.Event()

    def slow_form(*args):
        began.set()
        assert reported.wait(PATIENCE_SECONDS)
        return task_form(*args)

    run, task = engine.start(call, "echo", 1), take(api)
    monkeypatch.setattr("aion_actors.web.work.task_form", slow_form)
    engine.start(call, "echo", 2)
    with ThreadPoolExecutor() as pool:
        taking = pool.submit(take, api)
        assert began.wait(PATIENCE_SECONDS)
        report(api, task, outcome={"result": 1})
        reported.set()
        assert (result(run), taking.result()["args"]) == (1, [2])


def test_the_routes_give_plain_json_and_take_answers_only_for_a_workers_queues(engine, api):
    run = engine.start(call, "echo", {"a": [1, 2.0, "é", None]}, id="a/b")
    assert api.post("/api/work/take", json=OFFER | {"queues": ["gpu"], "wait": 0}).json() == {
        "tasks": []
    }
    task = take(api)
    assert (task["workflow_id"], task["args"]) == ("a/b", [{"a": [1, 2.0, "é", None]}])
    assert report(api, task, ["gpu"], outcome={"result": 0}).json() == {"wanted": [False]}
    assert report(api, task | {"ticket": "00"}).json() == {"wanted": [False]}
    assert report(api, task, details=[7], outcome={"returned": True}).json() == {"wanted": [True]}
    late, task = task, take(api)
    assert (task["attempt"], task["details"]) == (1, [7])
    assert report(api, late, outcome={"result": 1}).json() == {"wanted": [False]}
    writes = [{"stream": "out", "value": each} for each in "abc"]
    report(api, task, first_write=0, writes=writes[:2])
    report(api, task, first_write=1, writes=writes[1:], outcome={"result": None})
    assert (result(run), values(run, "out")) == (None, ["a", "b", "c"])
    for outcome, words in [({"failure": "no"}, "no"), ({"result": {"$ref": 1}}, "unknown tag")]:
        run = engine.start(call, "echo", 1)
        report(api, take(api), outcome=outcome)
        assert words in str(failure_of(run))


def test_bad_bodies_are_refused_by_name_and_change_nothing(engine, api):
    def refusal(response):
        assert response.status_code == 422, response.text
        return response.json()["error"]["message"]

    run, error = engine.start(call, "echo", 1), {"type": "E", "message": "m"}
    for keys, words in [
        ({"name": ""}, "a worker's name must be 1 to"),
        ({"queues": []}, "'queues'"),
        ({"queues": ["txet"]}, "there is no queue 'txet'"),
        ({"queues": ["own"]}, "not for workers"),
        ({"activities": ["a\n"]}, "control character"),
        ({"activities": [1]}, "'activities[0]' must be a valid string"),
        ({"concurrency": 1001, "room": 1001}, "1000"),
        ({"room": 2}, "at most the concurrency"),
        ({"room": True}, "'room'"),
        ({"wait": -1}, "'wait'"),
        ({"wait": 6}, "'wait'"),
    ]:
        assert words in refusal(api.post("/api/work/take", json=OFFER | keys))
    task, deep = take(api), error
    for _ in range(101):
        deep = error | {"members": [deep]}
    for keys, words in [
        ({"ticket": "xyz"}, "'reports[0].ticket'"),
        ({"workflow_id": ""}, "workflow id"),
        ({"result": 1}, "unknown key 'result'"),
        ({"details": {"$int": "x"}}, "details is not a valid $int"),
        ({"writes": [{"stream": "s", "value": 1}]}, "needs 'first_write'"),
        ({"writes": [{"stream": "", "value": 1}], "first_write": 0}, "stream name"),
        ({"writes": [{"stream": "s"}], "first_write": 0}, "'reports[0].writes[0].value' is req"),
        ({"first_write": 2**64}, "first_write"),
        ({"outcome": {}}, "one key"),
        ({"outcome": {"result": 1, "failure": "no"}}, "one key"),
        ({"outcome": {"reslut": 1}}, "unknown key 'reslut'"),
        ({"outcome": {"returned": False}}, "returned"),
        ({"outcome": {"unfit": None}}, "unfit"),
        ({"outcome": {"failure": {"message": "no"}}}, "must be a message"),
        ({"outcome": {"error": None}}, "must be an object"),
        ({"outcome": {"error": error | {"attributes": {"a": [1]}}}}, "attribute 'a'"),
        ({"outcome": {"error": error | {"attributes": {"a": 2**64}}}}, "attribute 'a'"),
        ({"outcome": {"error": deep}}, "nested"),
    ]:
        assert words in refusal(report(api, task, **keys))
    for route in ("take", "report"):
        assert api.post(f"/api/work/{route}", headers={"Authorization": ""}).status_code == 401
    assert report(api, task, outcome={"result": 5}).json() == {"wanted": [True]}
    assert result(run) == 5


def test_a_take_ends_when_its_taker_goes_or_its_server_stops(engine, api, monkeypatch):
    # Under load, the engine may take longer to answer than a server would wait for it.
    monkeypatch.setattr("aion_actors.web.work._HAND_BACK_SECONDS", PATIENCE_SECONDS)
    monkeypatch.setattr("aion_actors.web.server._GRACE_SECONDS", PATIENCE_SECONDS)
    body, waits = json.dumps(OFFER | {"name": "n" * 400}), api.server.app.state.waits
    with socket.create_connection(("127.0.0.1", api.server.port)) as taker:
        taker.sendall(
            f"POST /api/work/take HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        wait_for(lambda: engine.queues.get("text").workers)
    wait_for(lambda: not engine.queues.get("text").workers)
    run = engine.start(call, "echo", 1)
    report(api, take(api), outcome={"result": 2})
    assert result(run) == 2
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(api.post, "/api/work/take", json=OFFER | {"name": "last"})
        wait_for(lambda: "last" in [each.name for each in engine.queues.get("text").workers])
        api.server.close()
        assert (waiting.result().json()["error"]["type"], len(waits)) == ("Closed", 0)


def test_an_attempt_whose_taker_falls_silent_goes_to_another_after_its_lease(serve):
    clock = aion.ManualClock()
    with aion.Engine(":memory:", [call], queues=QUEUES, clock=clock, shutdown_grace=0) as engine:
        api, run = serve(engine), engine.start(call, "echo", 1)
        first = take(api)
        wait_for(lambda: engine.queues.get("text").depth or clock.advance(3))
        second = take(api)
        assert report(api, first, outcome={"result": 1}).json() == {"wanted": [False]}
        report(api, second, outcome={"result": 2})
        assert (result(run), second["idempotency_key"]) == (2, first["idempotency_key"])


def test_a_worker_is_refused_clearly_and_its_token_goes_nowhere_else(api, tmp_path, caplog):
    paths = []

    class Redirects(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            paths.append(self.path)
            self.rfile.read(int(self.headers["Content-Length"] or 0))
            self.send_response_only(302)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

        do_GET = do_POST

    with http.server.HTTPServer(("127.0.0.1", 0), Redirects) as other:
        threading.Thread(target=other.serve_forever, args=[0.01], daemon=True).start()
        for address, token, words in [
            (api.server.url, f"{TOKEN}2", "answered 401"),
            (api.server.url, f"{TOKEN}\n", "printable ASCII"),
            (f"{api.server.url}/wrong/", TOKEN, "answered 404"),
            (api.server.url.replace("//", f"//me:{TOKEN}@"), None, "no user or query"),
            (f"{api.server.url}?token={TOKEN}", None, "no user or query"),
            (f"http://127.0.0.1:{other.server_port}", TOKEN, "answered 302"),
            (tmp_path, TOKEN, "not for a store"),
        ]:
            with pytest.raises(aion.InvalidValue, match=words) as refused:
                aion.Worker(address, [echo], token=token)
            assert TOKEN not in f"{refused.value!r} {caplog.text}"
        other.shutdown()
    assert paths == ["/api/work/take"]


@pytest.mark.slow
def test_a_worker_waits_for_an_engine_that_is_not_up_yet(engine, serve, caplog):
    sources = [None]
    with worker(serve(lambda: sources[-1], token=TOKEN), echo) as waiting:
        wait_for(lambda: "answered 503" in caplog.text)
        sources.append(engine)
        assert result(engine.start(call, "echo", 1)) == 1
        assert TOKEN not in f"{caplog.text} {waiting!r} {vars(waiting)}"


@contextlib.contextmanager
def process(*command, **options):
    with subprocess.Popen(command, env={**os.environ, "AION_TOKEN": TOKEN}, **options) as started:
        try:
            yield started
        finally:
            started.kill()


def test_the_worker_in_javascript_gives_results_writes_and_errors(engine, api):
    require("node", shutil.which("node") is None and "Node.js is not installed")
    with process("node", EXAMPLE, api.server.url):
        run = engine.start(count, "one twö\nthree")
        assert (result(run), values(run, "words")) == (3, ["one", "twö", "three"])
        run = engine.start(call, "count_words", "one", headers={"request_id": "r1"})
        assert result(run) == {"words": 1, "request_id": "r1"}
        assert failure_of(engine.start(call, "count_words", 7)).type == "TypeError"
        assert "too large" in failure_of(engine.start(count, "x" * 30_000)).message


@pytest.mark.slow
def test_the_worker_in_javascript_says_that_it_waits_for_an_engine(engine, serve, tmp_path):
    require("node", shutil.which("node") is None and "Node.js is not installed")
    sources, log = [None], tmp_path / "log"
    address = serve(lambda: sources[-1], token=TOKEN).server.url
    with log.open("w") as stderr, process("node", EXAMPLE, f"{address}/", stderr=stderr):
        wait_for(lambda: "will keep trying: 503" in log.read_text())
        sources.append(engine)
        assert result(engine.start(count, "one two")) == 2
    assert TOKEN not in log.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("named", [["jobs"], []])
def test_the_command_serves_over_http_and_stops_cleanly(engine, api, tmp_path, named):
    (tmp_path / "aion.toml").write_text('store = "unused.aion"\nmodules = ["jobs"]\n')
    (tmp_path / "jobs.py").write_text(
        "import aion_actors as aion\n\n@aion.activity\ndef twice(n: int):\n    return 2 * n\n"
    )
    command = ["-m", "aion_actors", "worker", *named, "--queue", "text", "--store", api.server.url]
    with process(sys.executable, *command, cwd=tmp_path) as started:
        assert result(engine.start(call, "twice", 4)) == 8
        started.terminate()
        assert started.wait(PATIENCE_SECONDS) == 0
    assert not (tmp_path / "unused.aion").exists()
