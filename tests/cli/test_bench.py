"""``aion bench``. No test looks at how large a figure is."""

import importlib
import json
import os
import signal
import sys
from pathlib import Path

import pytest

from aion_actors.bench import aion_durable, disk
from aion_actors.cli.bench import catalog
from aion_actors.workflow.definition import definition_of
from aion_actors.workflow.guard import guarded
from aion_actors.workflow.reachable import Scan
from tests.cli.support import aion, error_of, json_of, on_terminal, started, unstyled
from tests.support import wait_for

SHOP = """
import contextlib, dataclasses, os, pathlib, threading
import pykka
import aion_actors as aion

@dataclasses.dataclass
class Item:
    name: str
    count: int

def tally(word):
    with open("tally", "a") as file:
        print(word, file=file)

class Cart(aion.Server):
    async def init(self, ctx, first: Item):
        self.total = first.count

    async def handle_call(self, ctx, item: Item):
        print("noise")
        self.total += item.count
        return self.total

    async def handle_cast(self, ctx, item: Item):
        tally("cast")

    async def terminate(self, ctx, reason):
        tally("terminate")

@contextlib.asynccontextmanager
async def lifespan():
    yield "cast"

@aion.activity
def record() -> None:
    tally(aion.current_activity().deps)

class Stock(aion.Entity):
    async def handle_call(self, ctx, item: Item) -> str:
        return f"{item.name} in {self.key}"

    async def handle_cast(self, ctx, item: Item) -> None:
        await ctx.run(record)

class Greeter(pykka.ThreadingActor):
    def __init__(self, greeting):
        super().__init__()
        self.greeting = greeting

    def on_receive(self, message):
        tally("cast")
        return f"{self.greeting}, {message}"

async def intruder(ctx):
    tally("intruder")

def misbehave(how):
    if how == "raise":
        raise KeyError("no tea")
    if how == "fail":
        raise aion.Failure("sold out")
    if how == "block":
        pathlib.Path("pid.part").write_text(str(os.getpid()))
        os.rename("pid.part", "pid")
        threading.Event().wait()
    if how == "die":
        os._exit(7)

class BadServer(aion.Server):
    async def handle_call(self, ctx, how: str):
        misbehave(how)

class BadEntity(aion.Entity):
    async def handle_cast(self, ctx, how: str):
        misbehave(how)

class BadActor(pykka.ThreadingActor):
    def on_receive(self, how):
        misbehave(how)
"""
CONFIG = """
store = "shop.aion"
modules = ["shop"]
engine.lifespan = "shop:lifespan"
supervisors.main.children = [{ id = "intruder", start = "shop:intruder" }]
"""
TEA = '{"name": "tea", "count": 2}'
SMALL = ("bench", "--scale", "0.002")
slow = pytest.mark.slow


@pytest.fixture
def shop(tmp_path):
    """A project's folder. The test fails if the command leaves a folder of its own in it."""
    (tmp_path / "shop.py").write_text(SHOP)
    yield tmp_path
    assert not [*tmp_path.glob("aion-bench-*"), *tmp_path.glob("*.aion")]


def own(name, message, *more):
    return [*SMALL, "--folder", ".", "--server", name, "--message", message, *more]


def figures(document):
    """Of the only side."""
    rows = document["rows"]
    return {(row["workload"], row["figure"]): next(iter(row["values"].values())) for row in rows}


def tallied(shop):
    return (shop / "tally").read_text().split()


def test_it_measures_beside_the_peers_and_leaves_the_users_store_alone(shop):
    (shop / "aion.toml").write_text('store = "shop.aion"\nmodules = ["missing"]')
    (shop / "pykka.py").write_text("raise SystemExit('the current folder was imported')")
    words = (*SMALL, "--only", "Ping_Pong,children", "--folder", ".")
    document = json_of(*words, cwd=shop, env={"AION_STORE": "other.aion"})
    assert [(row["workload"], row["unit"], list(row["values"])) for row in document["rows"]] == [
        ("ping-pong", "round trips/s", ["aion", "asyncio", "pykka"]),
        ("children", "children/s", ["aion"]),
    ]
    assert (document["store"]["folder"], document["errors"]) == (str(shop.resolve()), [])


def test_every_workload_has_its_functions_on_each_of_its_sides():
    for workload in catalog.BUILT_IN:
        for side in catalog.SIDES[: len(workload.sizes)]:
            name = "durable" if workload.group == "durable" else f"{side}_mailbox"
            module = importlib.import_module(f"aion_actors.bench.{name}")
            assert set(workload.functions.split()) <= set(vars(module))


def test_the_workflows_would_be_as_quick_in_a_users_module(monkeypatch):
    """The check of determinism trusts all code in this package, and slows code that it doubts."""
    for name in ("job", "aion_durable"):
        source = Path(aion_durable.__file__).with_name(f"{name}.py").read_text()
        module = type(sys)(f"users_{name}")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(source.replace("aion_actors.bench.job", "users_job"), vars(module))
    assert {Scan(definition_of(each)).guard() for each in module.WORKFLOWS} == {guarded}


@slow
def test_a_terminal_gets_progress_a_table_and_the_method(shop):
    screen = unstyled(on_terminal(*SMALL, "--only", "recovery", "--folder", ".", cwd=shop))
    for part in ("Measuring", "WORKLOAD", "KiB/parked run", "after a kill", "result was checked"):
        assert part in screen
    assert f"The store was under {shop.resolve()}" in screen


@slow
def test_a_pipe_gets_rows_and_a_store_in_memory_is_pointed_out(shop):
    memory = Path("/dev/shm")
    if not memory.is_dir() or disk.file_system(memory) != "tmpfs":
        pytest.skip("needs a folder in memory")
    done = aion(*SMALL, "--only", "children", "--repeats", 2, cwd=shop, env={"TMPDIR": str(memory)})
    ((workload, unit, _),) = [line.split("\t") for line in done.stdout.splitlines()]
    assert (done.returncode, workload, unit) == (0, "children", "children/s")
    for part in ("measuring children (1 of 1)", "median of 2", "/dev/shm is in memory"):
        assert part in done.stderr


def test_a_measurement_that_fails_does_not_stop_the_others(shop):
    (shop / "site").mkdir()
    (shop / "site" / "sitecustomize.py").write_text("import sys; sys.modules['pykka'] = None")
    done = aion("--json", *SMALL, "--only", "spawn", cwd=shop, env={"PYTHONPATH": f"{shop}/site"})
    document = json.loads(done.stdout)
    assert (done.returncode, list(document["rows"][0]["values"])) == (1, ["asyncio"])
    assert document["errors"][1].startswith("measuring spawn on pykka failed: ModuleNotFoundError")
    assert done.stderr.splitlines()[-1] == f"aion: {document['errors'][1]}"


def test_a_server_gets_typed_values_and_handles_every_cast_that_is_counted(shop):
    document = json_of(*own("shop:Cart", TEA, "--arg", '{"name": "", "count": 40}'), cwd=shop)
    got = figures(document)
    assert "the first was 42" in document["method"]
    latencies = [got["calls", key] for key in ("p50", "p90", "p99", "max")]
    assert latencies == sorted(latencies)
    assert tallied(shop) == ["terminate", *["cast"] * (got["casts", "count"] + 1), "terminate"]
    assert document["store"] is None


@slow
def test_an_entity_gets_the_configs_lifespan_but_not_its_store_or_trees(shop):
    (shop / "aion.toml").write_text(CONFIG)
    document = json_of(*own("shop:Stock", TEA, "--arg", "oslo", "--scale", "0.05"), cwd=shop)
    got = figures(document)
    assert "the first was 'tea in oslo'" in document["method"]
    assert ("calls", "concurrent") in got
    assert tallied(shop) == ["cast"] * (got["casts", "count"] + 1)
    assert document["store"]["folder"] == str(shop.resolve())


@slow
def test_a_pykka_actor_is_asked_and_told(shop):
    document = json_of(*own("shop.py:Greeter", "Ada", "--arg", "Hello"), cwd=shop)
    got = figures(document)
    assert "the first was 'Hello, Ada'" in document["method"]
    assert len(tallied(shop)) == got["calls", "count"] + got["casts", "count"] + 2


@slow
def test_a_handler_that_the_class_lacks_is_left_out(shop):
    done = aion(*own("shop:BadServer", "behave"), cwd=shop)
    assert done.returncode == 0
    assert {line.split("\t")[0] for line in done.stdout.splitlines()} == {"calls"}
    assert "not measured: BadServer has no handle_cast" in done.stderr


def case(name, message, only, code, error, *marks):
    return pytest.param(name, message, only, code, error, marks=marks, id=f"{name}-{message}")


@pytest.mark.parametrize(
    ("name", "message", "only", "code", "error"),
    [
        case("shop:BadServer", "raise", "calls", 3, "KeyError: 'no tea' (at "),
        case("shop:BadServer", "block", "calls", 5, "did not handle a call in 0.1 s"),
        case("shop:BadServer", "die", "calls", 1, "ended with status 7", slow),
        case("shop:BadServer", "5", "calls", 1, "argument 'how' should be str", slow),
        case("shop:BadEntity", "raise", "casts", 4, "KeyError: 'no tea'; --only calls", slow),
        case("shop:BadEntity", "fail", "casts", 3, "sold out", slow),
        case("shop:BadActor", "raise", "casts", 3, "KeyError: 'no tea' (at ", slow),
        case("shop:Cart", TEA, "calls", 1, "missing a required argument: 'first'", slow),
        case("shop:Item", "1", "calls", 1, "not a subclass of aion.Server", slow),
        case("shop:Crat", "1", "calls", 1, "did you mean 'Cart'?", slow),
        case("shpo:Cart", "1", "calls", 1, "there is no module 'shpo'", slow),
    ],
)
def test_a_class_that_cannot_be_measured_gets_one_line(shop, name, message, only, code, error):
    limit = ["--timeout", "100ms"] if message == "block" else []
    done = aion(*own(name, message, "--only", only, *limit), cwd=shop)
    _progress, line = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (code, "")
    assert error in line


@slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_measuring_process_and_removes_the_folder(shop, number):
    with started(*own("shop:BadActor", "block", "--timeout", "1h"), cwd=shop) as process:
        wait_for((shop / "pid").exists)
        assert list(shop.glob("aion-bench-*"))
        process.send_signal(number)
        output, errors = process.communicate()
    assert (process.returncode, output) == (128 + number, "")
    assert "Traceback" not in errors
    with pytest.raises(ProcessLookupError):
        os.kill(int((shop / "pid").read_text()), 0)


@pytest.mark.parametrize(
    ("words", "code", "error"),
    [
        ("--only rnig", 1, "did you mean 'ring'?"),
        ("--only ring --server a:B --message 1", 1, "'calls', 'casts'"),
        ("--scale nan", 2, "--scale must be above 0"),
        ("--scale 11", 2, "at most 10"),
        ("--repeats 0", 2, "--repeats"),
        ("--timeout 0", 1, "above zero"),
        ("--folder absent", 1, "absent: No such file"),
        ("--store shop.aion", 2, "--folder chooses the disk"),
        ("--server shop:Cart", 2, "go together"),
        ("--message 1", 2, "go together"),
        ("--arg 1", 2, "need --server"),
        ("--server shop --message 1", 1, "MODULE:CLASS"),
        ("--server shop:Cart --message {tea", 1, "--message ('{tea'): not JSON"),
    ],
)
def test_bad_options_are_refused_before_measuring(shop, words, code, error):
    assert error in error_of("bench", *words.split(), cwd=shop, code=code)
