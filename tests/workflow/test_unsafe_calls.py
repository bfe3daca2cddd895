"""Calls that a replay could not repeat stall the run, and harmless ones do not."""

import contextlib
import copy
import cProfile
import dataclasses
import datetime as dates
import functools
import gc
import importlib
import json
import logging
import os
import random
import secrets
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
import uuid
import warnings
import zoneinfo
from datetime import UTC, date, datetime
from pathlib import Path
from time import time as seconds_since_1970

import attrs
import httpx
import pendulum
import pydantic
import pytest
import pytz

import aion_actors as aion
from aion_actors.testing import VirtualEngine, replay
from tests.support import wait_for, wait_for_event

CLOCK, RANDOM, SLEEP, STEP = "ctx.now()", "ctx.random", "ctx.sleep(", "ctx.run("


def reason_of(run):
    with pytest.raises(aion.WorkflowStalled) as stalled:
        run.result(30)
    return stalled.value.reason


def stall(workflow, *args):
    with aion.Engine(":memory:", [workflow]) as engine:
        return reason_of(engine.start(workflow, *args))


def result(workflow, *args, **settings):
    with aion.Engine(":memory:", [workflow], **settings) as engine:
        return engine.start(workflow, *args).result(30)


def calling(helper):
    @aion.workflow
    async def caller(ctx):
        helper()
        return "done"

    return caller


def line_of(function, offset=0):
    return f"{__file__}:{function.__code__.co_firstlineno + offset} "


def load(folder, monkeypatch, name, source):
    folder.mkdir(exist_ok=True)
    (folder / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setitem(sys.modules, name, None)
    del sys.modules[name]
    return importlib.import_module(name)


@aion.activity
def charge(cents: int) -> int:
    return cents


@aion.activity
async def refund(cents: int) -> int:
    return cents


@dataclasses.dataclass
class Stamped:
    at: float = dataclasses.field(default_factory=time.time)


@dataclasses.dataclass
class StampedInUtc:
    at: datetime = dataclasses.field(default_factory=functools.partial(datetime.now, UTC))


@attrs.define
class Numbered:
    id: uuid.UUID = attrs.Factory(uuid.uuid4)


class Model(pydantic.BaseModel):
    id: uuid.UUID = pydantic.Field(default_factory=uuid.uuid4)
    at: datetime = pydantic.Field(default_factory=datetime.now)


@dataclasses.dataclass
class Order:
    due: float

    @property
    def is_late(self):
        return time.time() > self.due


@dataclasses.dataclass
class Basket:
    orders: "list[Order]"


class Service:
    def __init__(self):
        self.clock = time.monotonic

    def read(self):
        return self.clock()


@contextlib.contextmanager
def timed():
    yield time.perf_counter()


@functools.cache
def cached():
    return time.time()


def imports_inside():
    from time import time_ns as tick

    return tick()


SERVICE, TABLE, AN_ID = Service(), {"now": time.time}, uuid.UUID(int=1)
DICE, DUE = random.Random(1), datetime(2030, 1, 1)

UNSAFE = {
    "time.time": (lambda: time.time(), CLOCK),
    "an alias": (lambda: seconds_since_1970(), CLOCK),
    "getattr": (lambda: getattr(datetime, "".join("now"))(), CLOCK),
    "a table": (lambda: TABLE["now"](), CLOCK),
    "datetime.now": (lambda: datetime.now(UTC), CLOCK),
    "a module's alias": (lambda: dates.datetime.now(), CLOCK),
    "date.today": (lambda: date.today(), CLOCK),
    "today, through an instance": (lambda: DUE.today(), CLOCK),
    "strftime": (lambda: time.strftime("%Y"), CLOCK),
    "localtime": (lambda: time.localtime(), CLOCK),
    "pendulum.now": (lambda: pendulum.now(), CLOCK),
    "a dataclass's factory": (lambda: Stamped(), CLOCK),
    "a partial as a factory": (lambda: StampedInUtc(), CLOCK),
    "a model's clock": (lambda: Model(id=AN_ID), CLOCK),
    "a model's id": (lambda: Model(at=datetime.min), RANDOM),
    "an attrs factory": (lambda: Numbered(), RANDOM),
    "random.random": (lambda: random.random(), RANDOM),
    "random.choice": (lambda: random.choice("abc"), RANDOM),
    "an unseeded generator": (lambda: random.Random(), RANDOM),
    "a module's generator": (lambda: DICE.choice("abc"), RANDOM),
    "uuid4": (lambda: uuid.uuid4(), "ctx.uuid()"),
    "secrets": (lambda: secrets.token_hex(), RANDOM),
    "sleep": (lambda: time.sleep(3600), SLEEP),
    "open": (lambda: open(__file__), STEP),  # noqa: PTH123, SIM115
    "read_text": (lambda: Path(__file__).read_text(), STEP),
    "exists": (lambda: Path(__file__).exists(), STEP),
    "listdir": (lambda: os.listdir(), STEP),  # noqa: PTH208
    "tempfile": (lambda: tempfile.TemporaryFile(), STEP),  # noqa: SIM115
    "sqlite": (lambda: sqlite3.connect(":memory:"), STEP),
    "subprocess": (lambda: subprocess.run([sys.executable, "-c", ""], check=True), STEP),
    "system": (lambda: os.system("true"), STEP),
    "a thread": (lambda: threading.Thread().start(), STEP),
    "an activity": (lambda: charge(1), STEP),
    "an async activity": (lambda: refund(1), STEP),
}


@pytest.mark.parametrize(("helper", "advice"), UNSAFE.values(), ids=UNSAFE)
def test_an_unsafe_call_stalls_the_run_naming_its_line_and_what_to_use(helper, advice):
    reason = stall(calling(helper))
    assert line_of(helper) in reason
    assert advice in reason


@pytest.mark.parametrize(
    ("helper", "culprit"),
    [
        (lambda: SERVICE.read(), line_of(Service.read, 1)),
        (lambda: timed().__enter__(), line_of(timed.__wrapped__, 2)),
        (lambda: cached(), line_of(cached.__wrapped__, 2)),
        (functools.partial(imports_inside), line_of(imports_inside, 3)),
    ],
    ids=["a method", "a decorated generator", "a cached function", "a local import"],
)
def test_the_line_that_is_named_is_the_helpers(helper, culprit):
    assert culprit in stall(calling(helper))


@pytest.mark.parametrize(
    "fetch",
    [
        lambda port: socket.create_connection(("127.0.0.1", port)),
        lambda port: urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"http://127.0.0.1:{port}", timeout=5
        ),
        lambda port: httpx.get(f"http://127.0.0.1:{port}", trust_env=False),
    ],
    ids=["socket", "urllib", "httpx"],
)
def test_a_request_is_stopped_before_it_is_sent(fetch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        reason = stall(calling(functools.partial(fetch, server.getsockname()[1])))
        assert line_of(fetch) in reason
        assert STEP in reason
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_the_methods_of_values_that_a_run_is_handed_are_checked():
    @aion.activity
    def fetch() -> Basket:
        return Basket([Order(1.0)])

    @aion.workflow
    async def given(ctx, order: Order):
        return order.is_late

    @aion.workflow
    async def fetched(ctx):
        return (await ctx.run(fetch)).orders[0].is_late

    assert line_of(Order.is_late.fget, 2) in stall(given, Order(1.0))
    assert line_of(Order.is_late.fget, 2) in stall(fetched)


@dataclasses.dataclass
class Ticket:
    def __post_init__(self):
        self.issued = time.time()

    @classmethod
    def blank(cls):
        return cls()


class Aged(pydantic.BaseModel):
    @pydantic.computed_field
    def age(self) -> float:
        return time.time()


@pytest.mark.parametrize(
    ("value", "use"),
    [
        (Ticket(), lambda ticket: dataclasses.replace(ticket)),
        (Ticket(), lambda ticket: type(ticket)()),
        (Ticket(), lambda ticket: ticket.blank()),
        (Aged(), lambda model: model.model_dump()),
    ],
    ids=["replace", "type", "a class method", "a computed field"],
)
def test_code_of_a_values_class_is_checked_though_the_workflow_never_names_it(value, use):
    async def given(ctx, value):
        use(value)

    given.__annotations__["value"] = type(value)
    assert CLOCK in stall(aion.workflow(given), value)


def test_the_methods_of_a_local_class_that_is_named_in_quotes_are_checked():
    @dataclasses.dataclass
    class Local:
        def age(self):
            return time.time()

    @aion.workflow
    async def given(ctx, value: "Local"):
        return value.age()

    assert line_of(Local.age, 1) in stall(given, Local())


def test_each_kind_of_workflow_code_is_checked():
    class InInit(aion.Workflow):
        def __init__(self):
            self.began = time.time()

        async def run(self, ctx):
            return self.began

    @aion.workflow
    async def in_task(ctx):
        async def branch():
            return time.time()

        return await ctx.task(branch())

    @aion.workflow
    async def in_predicate(ctx):
        await ctx.wait_until(lambda: time.time() > 0)

    @aion.workflow
    async def inline(ctx):
        return await in_task(ctx)

    for workflow in (InInit, in_task, in_predicate, inline):
        assert "time.time() at " in stall(workflow)


def test_a_handler_stalls_and_its_message_is_handled_by_the_mended_code(open_engine):
    def define(now):
        class Desk(aion.Workflow):
            async def run(self, ctx):
                await ctx.receive("close")

            @aion.update
            async def stamp(self, ctx):
                return now(ctx) is not None

        class Clerk(aion.Entity):
            async def handle_call(self, ctx, message):
                return now(ctx) is not None

        return Desk, Clerk

    engine = open_engine(*define(lambda ctx: time.time()))
    with pytest.raises(aion.WorkflowStalled, match=r"time\.time\(\)"):
        engine.start("Desk", id="desk").update("stamp", key="k", timeout=30)
    with pytest.raises(aion.WorkflowStalled, match=r"time\.time\(\)"):
        engine.entity("Clerk", 1).call("stamp", key="k", timeout=30)
    engine = open_engine(*define(lambda ctx: ctx.now()))
    assert engine.get("desk").update("stamp", key="k", timeout=30) is True
    assert engine.entity("Clerk", 1).call("stamp", key="k", timeout=30) is True


@pytest.mark.parametrize("caught", [Exception, BaseException])
def test_the_code_cannot_swallow_the_error_and_the_call_is_not_made(caught, tmp_path):
    @aion.workflow
    async def careless(ctx):
        with contextlib.suppress(caught):
            (tmp_path / "receipt").write_text("paid")
        return await ctx.run(charge, 1)

    assert "write_text" in stall(careless)
    assert not (tmp_path / "receipt").exists()


def test_dropping_a_run_does_not_make_the_unsafe_call_in_its_finally_block(tmp_path):
    @aion.workflow
    async def tidy(ctx):
        try:
            await ctx.receive("go")
        finally:
            (tmp_path / "receipt").write_text("paid")

    with VirtualEngine([tidy]) as engine:
        run = engine.start(tidy)
        engine.restart()
        run.signal("go")
        assert "write_text" in reason_of(run)
    assert not (tmp_path / "receipt").exists()


def test_a_branch_is_refused_only_once_it_is_taken():
    @aion.workflow
    async def sometimes(ctx, stamp: bool):
        return time.time() if stamp else "plain"

    with aion.Engine(":memory:", [sometimes]) as engine:
        for _ in range(20):
            assert engine.start(sometimes, False).result(30) == "plain"
        assert CLOCK in reason_of(engine.start(sometimes, True))


def test_code_without_a_file_is_checked_and_so_is_a_helper_that_is_defined_again():
    cell = {"__name__": "__main__", "aion": aion}
    exec("def helper(): return 1\n@aion.workflow\nasync def job(ctx): return helper()", cell)
    with aion.Engine(":memory:", [cell["job"]]) as engine:
        assert engine.start("job").result(30) == 1
        exec(compile("import time\ndef helper(): return time.time()", "<cell 2>", "exec"), cell)
        assert "<cell 2>:2 in helper" in reason_of(engine.start("job"))


def test_a_project_is_checked_when_it_is_installed_and_a_library_keeps_its_own_clock(
    tmp_path, monkeypatch
):
    source = """
import time
import aion_actors as aion
def measure(): return time.time() > 0
@aion.workflow
async def job(ctx): return measure()
"""
    installed = load(tmp_path / "site-packages", monkeypatch, "installed_shop", source)
    assert "installed_shop.py:4 in measure" in stall(installed.job)
    assert result(calling(installed.measure)) == "done"


def test_a_helper_is_found_through_its_module(tmp_path, monkeypatch):
    source = "from uuid import uuid4 as fresh\ndef new_id(): return fresh()"
    helpers = load(tmp_path, monkeypatch, "shop_helpers", source)
    assert "shop_helpers.py:2 in new_id" in stall(calling(lambda: helpers.new_id()))


class Finalized:
    def __init__(self):
        self.cycle = self

    def __del__(self):
        time.time()


def collects_garbage():
    Finalized()
    gc.collect(0)


def warns():
    with warnings.catch_warnings(record=True):
        warnings.simplefilter("always")
        warnings.warn("careful", stacklevel=1)


SAFE = {
    "a seeded generator": lambda: random.Random(1).sample(range(9), 3),
    "a copy of one": lambda: copy.deepcopy(random.Random("seed")).random(),
    "a given time": lambda: time.strftime("%Y", time.gmtime(0)),
    "parsing": lambda: datetime.strptime("2030 UTC", "%Y %Z").strftime("%c"),
    "a time zone": lambda: zoneinfo.ZoneInfo.no_cache("Asia/Tokyo"),
    "a library's data files": lambda: pytz.timezone("Africa/Bissau"),
    "a named id": lambda: uuid.uuid5(AN_ID, "name"),
    "fields that are given": lambda: (Stamped(1.0), StampedInUtc(1), Model(id=AN_ID, at=0)),
    "a path": lambda: (Path("a") / "b.txt").suffix.replace(".", ""),
    "json": lambda: json.loads(json.dumps({"a": 1})),
    "a warning": warns,
    "a finalizer": collects_garbage,
}


@pytest.mark.parametrize("helper", SAFE.values(), ids=SAFE)
def test_a_deterministic_call_is_allowed(helper):
    @aion.workflow
    async def caller(ctx, stamp: bool):
        helper()
        return time.time() if stamp else "done"

    assert result(caller, False) == "done"


def test_logging_printing_and_importing_are_allowed(tmp_path, monkeypatch):
    log = tmp_path / "log"

    class Stream:
        def write(self, text):
            with log.open("a") as file:
                file.write(text if time.time() else "")

        def flush(self):
            pass

    logger = logging.Logger("shop")
    logger.addHandler(logging.StreamHandler(Stream()))
    (tmp_path / "reads_the_clock.py").write_text("import time\nLOADED = time.time()")
    monkeypatch.syspath_prepend(tmp_path)

    @aion.workflow
    async def chatty(ctx):
        import reads_the_clock

        logger.error("logged", stack_info=True)
        ctx.log.warning("too")
        print("printed")
        return reads_the_clock.LOADED > 0

    with contextlib.redirect_stdout(Stream()):
        assert result(chatty) is True
    assert log.read_text().startswith("logged")
    assert log.read_text().endswith("printed\n")


def test_steps_queries_and_the_context_may_use_the_clock():
    class Busy(aion.Workflow):
        @aion.activity
        def method(self) -> Model:
            return Model()

        @aion.query
        def age(self) -> bool:
            return time.time() > 0

        async def run(self, ctx):
            @aion.activity
            def closure() -> int:
                return charge(2) if time.time() else 0

            await ctx.sleep(0.001)
            ctx.random.shuffle([ctx.uuid(), ctx.now()])
            await ctx.run(self.method)
            return await ctx.run(closure) + await ctx.run(aion.activity(os.getpid))

    with aion.Engine(":memory:", [Busy]) as engine:
        run = engine.start(Busy)
        assert run.result(30) == 2 + os.getpid()
        assert run.query("age", allow_ended=True)


def test_a_plain_workflow_runs_without_a_profile_function(monkeypatch):
    @dataclasses.dataclass
    class Line:
        cents: int

    @attrs.define
    class Note:
        text: str

    @aion.activity
    def send(note: Note, client: httpx.Client | None = None) -> None:
        pass

    def tomorrow(context):
        return datetime.combine(context.now() + dates.timedelta(days=1), dates.time())

    @aion.workflow
    async def plain(ctx: aion.Context, model: Model) -> int:
        logging.getLogger("shop").info("at %s, until %s", ctx.now(), tomorrow(ctx))
        await ctx.run(send, Note(json.dumps(model.model_dump(mode="json")).replace(" ", "")))
        lines = sorted([Line(2), Line(1)], key=lambda line: line.cents)
        return sum(await ctx.map(charge, [line.cents for line in lines]))

    hooks = []
    monkeypatch.setattr(sys, "setprofile", hooks.append)
    assert result(plain, Model()) == 3
    assert hooks == []


@aion.workflow
async def elapsed(ctx):
    began = time.time()
    await ctx.run(charge, 1)
    await ctx.receive("stop")
    return time.time() >= began


def test_the_log_has_the_traceback_of_the_call(caplog):
    stall(calling(lambda: SERVICE.read()))
    assert "return self.clock()" in wait_for(lambda: caplog.text)


def test_the_setting_turns_the_check_off():
    assert result(calling(lambda: charge(time.time_ns())), check_determinism=False) == "done"


def test_replay_tests_report_the_call_in_a_run_that_has_got_past_it():
    with VirtualEngine([elapsed], check_determinism=False) as engine:
        run = engine.start(elapsed)
        run.signal("stop")
        assert run.result()
        history = run.history()
    assert replay(history, [elapsed], check_determinism=False) == 1
    with pytest.raises(aion.NonDeterminism, match=r"time\.time\(\) at .* `ctx\.now\(\)`"):
        replay(history, [elapsed])


def test_a_tracer_and_a_profiler_are_left_in_place():
    with VirtualEngine([elapsed], check_determinism=False) as engine:
        run = engine.start(elapsed)
        engine.settle()
        history = run.history()
    traced, earlier = [], sys.gettrace()

    def tracer(frame, event, argument):
        traced.append((frame.f_code.co_name, time.time()))  # A debugger does I/O here.

    sys.settrace(tracer)
    try:
        with pytest.raises(aion.NonDeterminism, match=line_of(elapsed.__wrapped__, 2)):
            replay(history, [elapsed])
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(earlier)
    assert "elapsed" in dict(traced)
    with cProfile.Profile() as profiler:
        with contextlib.suppress(aion.NonDeterminism):
            replay(history, [elapsed])
        cached.cache_clear()
        cached()
    assert cached.__wrapped__.__code__ in [each.code for each in profiler.getstats()]


class CollectionTimer:
    def __call__(self, phase, info):
        time.perf_counter()

    def note(self, phase, info):
        time.time()


@pytest.mark.parametrize(
    "callback",
    [
        lambda phase, info: time.perf_counter(),
        functools.partial(lambda extra, phase, info: time.time(), 1),
        CollectionTimer(),
        CollectionTimer().note,
    ],
    ids=["function", "partial", "object", "method"],
)
def test_a_clock_read_in_a_callback_of_the_collector_is_not_the_workflows(callback):
    @aion.workflow
    async def collects(ctx):
        gc.collect(0)
        return time.monotonic()

    gc.callbacks.append(callback)
    try:
        assert stall(collects).startswith("time.monotonic() at")
    finally:
        gc.callbacks.remove(callback)


@pytest.mark.slow
def test_aion_check_reports_the_call_unless_the_file_turns_the_check_off(tmp_path):
    (tmp_path / "shop.py").write_text(
        "import time, aion_actors as aion\n"
        "@aion.workflow\n"
        "async def elapsed(ctx):\n"
        "    began = time.time()\n"
        "    await ctx.run(aion.activity(lambda cents: 1, name='charge'), 1)\n"
        "    await ctx.receive('stop')\n"
    )
    with aion.Engine(tmp_path / "shop.aion", [elapsed], check_determinism=False) as engine:
        wait_for_event(engine.start(elapsed), aion.events.ActivityCompleted)

    def check(settings):
        config = f'store = "shop.aion"\nmodules = ["shop"]\n[engine]\n{settings}'
        (tmp_path / "aion.toml").write_text(config)
        command = [sys.executable, "-m", "aion_actors", "check"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    done = check("")
    assert done.returncode != 0
    assert "shop.py:4" in done.stdout
    assert CLOCK in done.stdout
    assert check("check_determinism = false").returncode == 0
