"""Headers: where they come from, and how far they follow a run."""

import asyncio
import json

import pytest

import aion_actors as aion
from aion_actors import testing
from tests.cli.support import error_of, json_of, output_of
from tests.engine.interceptors.programs import HEADERS, request_id
from tests.web.conftest import serving


@aion.activity
def own(_: dict[str, str] | None = None) -> dict[str, str]:
    return aion.current_activity().headers


@aion.workflow
async def echo(ctx, _=None):
    return ctx.headers


@aion.activity
def undo():
    aion.current_activity().stream("undo").write(aion.current_activity().headers)


@aion.activity
def start_two():
    attempt = aion.current_activity()
    attempt.client.start(echo, id="bare")
    attempt.client.start(echo, id="passed", headers=attempt.headers)


@aion.workflow
async def starter(ctx):
    await ctx.run(start_two)


@aion.workflow
async def everywhere(ctx, rounds):
    if rounds:
        await ctx.continue_as_new(rounds - 1)
    await ctx.receive("go")
    headers = ctx.headers
    with pytest.raises(TypeError):
        headers["more"] = "x"
    tree = aion.Supervisor([aion.Child("leaf", echo, restart="temporary")])
    return [
        headers,
        await ctx.run(own, headers),
        await ctx.step("a", lambda: aion.current_activity().headers),
        await ctx.step("b", lambda: dict(headers)),
        await ctx.spawn(echo),
        await ctx.spawn(echo, id=f"{ctx.workflow_id}-named"),
        (await ctx.supervise(tree))["leaf"],
    ]


@aion.workflow
async def undone(ctx):
    async with ctx.saga() as saga:
        saga.undo(undo)
        raise aion.Failure("no")


class Counter(aion.StateMachine):
    async def init(self, ctx):
        return aion.Next("on")

    @aion.on("on", "tick")
    async def tick(self, ctx, is_last):
        return aion.Stop(ctx.headers) if is_last else None


class Box(aion.Entity):
    async def handle_call(self, ctx, message):
        return ctx.headers


class RequestId(aion.Interceptor):
    def headers(self):
        return {"request_id": request_id.get(), "by": "interceptor"} if request_id.get() else None


WORKFLOWS = (echo, starter, everywhere, undone, Counter, Box)


@pytest.fixture
def in_request():
    token = request_id.set("r9")
    yield
    request_id.reset(token)


def test_they_follow_a_run_everywhere_across_a_restart(open_engine):
    open_engine(*WORKFLOWS).start(everywhere, 2, id="a", headers=HEADERS)
    run = open_engine(*WORKFLOWS).get("a")
    run.signal("go")
    assert run.result() == [HEADERS] * 7
    assert run.describe().headers == HEADERS


def test_they_reach_undo_steps_retries_and_forks(open_engine):
    run = open_engine(*WORKFLOWS).start(undone, headers=HEADERS)
    for again in (lambda: run, lambda: run.fork(from_seq=2), lambda: run.retry(from_seq=2)):
        with pytest.raises(aion.WorkflowFailed):
            (latest := again()).result()
        assert list(latest.stream("undo"))[-1].value == latest.describe().headers == HEADERS


def test_they_outlast_snapshots(open_engine):
    run = open_engine(*WORKFLOWS, continue_after_events=10).start(Counter, headers=HEADERS)
    for number in range(300):
        run.signal("tick", number == 299)
    assert run.result() == HEADERS
    assert run.history()[0].snapshot_data


def test_an_export_keeps_those_of_runs_and_of_starts_in_the_inbox(location, tmp_path):
    with aion.Client(location) as client:
        client.start(echo, id="a", headers=HEADERS)
        client.start(echo, id="b", headers=HEADERS, reuse="ended")
        client.export_histories(tmp_path / "all.jsonl")
    with aion.Engine(":memory:", WORKFLOWS) as engine:
        engine.import_histories(tmp_path / "all.jsonl")
        assert [engine.get(id).result() for id in "ab"] == [HEADERS] * 2
    damaged = (tmp_path / "all.jsonl").read_text().replace('"r1"', "1")
    (tmp_path / "all.jsonl").write_text(damaged)
    with aion.Engine(":memory:") as engine, pytest.raises(aion.InvalidValue, match="must be a str"):
        engine.import_histories(tmp_path / "all.jsonl")


@pytest.mark.parametrize("caller", ["engine", "client"])
def test_every_way_to_start_takes_them(open_engine, location, in_request, caller):
    engine = open_engine(*WORKFLOWS, interceptors=[RequestId()])
    with aion.Client(location, interceptors=[RequestId()]) as client:
        source, given = engine if caller == "engine" else client, {"headers": {"by": "caller"}}

        async def from_a_task():
            request_id.set("task")
            return await (await source.aio.start(echo)).result()

        runs = [
            source.start(echo, **given),
            *source.start_many(echo, [1, 2], **given),
            source.start(echo, id="a", signal=("x", None), **given),
            source.start(echo, id="b", reuse="ended", **given),
            source.start(echo, id="c", debounce=0.001, **given),
        ]
        assert [run.result() for run in runs] == [{"request_id": "r9", "by": "caller"}] * 6
        assert asyncio.run(from_a_task()) == {"request_id": "task", "by": "interceptor"}


def test_a_run_keeps_those_of_the_call_that_made_it():
    with testing.VirtualEngine(WORKFLOWS) as engine:
        for options in ({"id": "a"}, {"id": "b", "debounce": "1m"}):
            engine.start(echo, headers={"n": "1"}, **options)
            assert engine.start(echo, headers={"n": "2"}, **options).result() == {"n": "1"}
        assert engine.start(echo, id="a", reuse="ended", headers={"n": "3"}).result() == {"n": "3"}
        assert engine.start(echo, id="a", reuse="ended").result() == {}


def test_entities_schedules_and_an_activitys_starts_inherit_none(in_request):
    with testing.VirtualEngine(WORKFLOWS, interceptors=[RequestId()]) as engine:
        assert engine.entity(Box, "a").call("hello") == {}
        engine.start(starter).result()
        assert engine.get("bare").result() == {}
        assert engine.get("passed").result() == {"request_id": "r9", "by": "interceptor"}
        engine.schedules.create("hourly", echo, every="1h")
        engine.advance("1h")
        assert next(engine.list(type="echo")).result() == {}
        assert engine.count(type="echo") == 3


BAD = [
    ([("a", "b")], "must be a mapping"),
    ({"a": 1}, "the header 'a' must be a str, not int"),
    ({1: "a"}, "a header's name must be a str"),
    ({"": "a"}, "a header's name must be 1 to 400 bytes"),
    ({"a": "secret\r\nb: c"}, "the header 'a' has a control character"),
    ({"a": "\ud800"}, "lone surrogate"),
    ({str(n): "" for n in range(65)}, "64 headers, not 65"),
    ({"a": "é" * 8192}, "16,384 bytes"),
]


def test_bad_ones_are_refused_and_the_limits_themselves_pass():
    with aion.Engine(":memory:", WORKFLOWS) as engine:
        for headers, problem in BAD:
            for verb in (engine.start, engine.start_many):
                with pytest.raises(aion.InvalidValue, match=problem) as refusal:
                    verb(echo, [1], headers=headers)
                assert "secret" not in str(refusal.value)
        assert engine.count() == 0
        most = {f"{n:02}": "x" * 254 for n in range(64)}
        assert engine.start(echo, headers=most).result() == most


def test_an_interceptor_that_gives_bad_ones_is_passed_over(in_request, caplog):
    class Gives:
        def __init__(self, value):
            self.value = value

        def headers(self):
            if isinstance(self.value, BaseException):
                raise self.value
            return self.value

    too_much_in_all = {"a": "x" * 16_380}
    bad = [*(headers for headers, _ in BAD), KeyError(), too_much_in_all]
    with aion.Engine(":memory:", [echo], interceptors=[*map(Gives, bad), RequestId()]) as engine:
        for _ in range(2):
            run = engine.start(echo, headers={"by": "caller"})
            assert run.result() == {"request_id": "r9", "by": "caller"}
    assert caplog.text.count("Gives.headers has failed") == len(bad)


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
def test_an_interrupt_in_an_interceptor_reaches_the_caller_and_starts_nothing(kind):
    class Interrupted:
        def headers(self):
            raise kind

    with aion.Engine(":memory:", [echo], interceptors=[Interrupted()]) as engine:
        with pytest.raises(kind):
            engine.start(echo)
        assert engine.count() == 0


def test_the_command_and_the_api_take_and_show_them(tmp_path):
    (tmp_path / "aion.toml").write_text('store = "test.aion"\n')
    here, wanted = {"cwd": tmp_path}, {"a": "1", "b": "x=y"}
    words = ("--header", "a=1", "--header=b=x=y")
    with aion.Engine(tmp_path / "test.aion", WORKFLOWS) as engine, serving(engine) as http:
        assert json.loads(output_of("start", "echo", "--id=a", "--wait", *words, **here)) == wanted
        assert json_of("describe", "a", **here)["headers"] == wanted
        assert "x=y" in output_of("describe", "a", **here)
        assert "NAME=TEXT" in error_of("start", "echo", "--header=a", **here)
        http.post("/api/runs", json={"workflow": "echo", "id": "b", "headers": HEADERS})
        assert http.get("/api/runs/b").json()["headers"] == engine.get("b").result() == HEADERS
        assert http.post(
            "/api/runs", json={"workflow": "echo", "headers": {"a": 1}}
        ).is_client_error


@pytest.mark.slow
def test_the_run_command_has_the_interceptors_of_its_config(tmp_path):
    (tmp_path / "aion.toml").write_text('store = "a.aion"\n[engine]\ninterceptors = ["mine:Mine"]')
    (tmp_path / "mine.py").write_text(
        "import aion_actors as aion\n"
        "class Mine:\n    def headers(self): return {'a': '1'}\n"
        "@aion.workflow\nasync def echo(ctx): return ctx.headers\n"
    )
    told = output_of("run", "mine:echo", "--header=b=2", cwd=tmp_path)
    assert json.loads(told) == {"a": "1", "b": "2"}


def test_the_testing_helpers_take_them():
    with testing.activity_context(headers=HEADERS):
        assert own() == HEADERS
    report = testing.crash_test(everywhere, 1, workflows=[echo], signals=["go"], headers=HEADERS)
    assert (report.expected.result, report.differences) == ([HEADERS] * 7, [])
