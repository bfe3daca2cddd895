"""What each key of aion.toml does. The other config and supervision tests share `project`."""

import sys
import textwrap
import threading
import uuid

import pytest

import aion_actors as aion
from aion_actors import events
from tests.engine.helpers import failure_of
from tests.support import events_of, wait_for, wait_for_event

APP = """
import contextlib
import threading

import aion_actors as aion

log = []
release = threading.Event()

@contextlib.asynccontextmanager
async def lifespan():
    log.append("entered")
    yield "pool"
    log.append("left")

@aion.activity
def bare():
    raise OSError("down")

@aion.activity(retry=aion.Retry(3, initial=7, jitter=False))
def flaky():
    raise OSError("down")

once = flaky.options(retry=None)

@aion.activity(timeout="1h")
def slow():
    log.append(threading.current_thread())
    release.wait(30)
    return aion.current_activity().deps

@aion.workflow
async def call(ctx, name):
    return await ctx.run(globals()[name])

class Wait(aion.Workflow):
    async def run(self, ctx):
        return await ctx.receive("go")

async def idle(ctx, *args):
    raise aion.Exit(await ctx.receive())

class Noted(aion.Server):
    async def init(self, ctx, name):
        self.name = name
        if f"break {name}" in log:
            raise OSError("no socket")
        log.append(f"start {name}")

    async def terminate(self, ctx, reason):
        run = await ctx.client.start(Wait)
        await run.signal("go", self.name)
        log.append(f"stop {await run.result()}")

class Stubborn(aion.Server):
    async def terminate(self, ctx, reason):
        log.append("lingering")
        await ctx.receive()
"""


class Project:
    """A folder with aion.toml and one module, for whose name the file says APP."""

    def __init__(self, folder):
        self.folder = folder
        self.file = folder / "aion.toml"
        self.name = f"app_{uuid.uuid4().hex}"
        self.engines = []
        folder.mkdir()

    @property
    def app(self):
        return sys.modules[self.name]

    def write(self, config="", code="", head='store = "data"\nmodules = ["APP"]\n'):
        (self.folder / f"{self.name}.py").write_text(APP + textwrap.dedent(code))
        self.file.write_text((head + textwrap.dedent(config)).replace("APP", self.name), "utf-8")

    def start(self, clock=None):
        self.close()
        self.engines.append(aion.Engine.from_config(self.file, clock=clock))
        return self.engines[-1]

    def open(self, *args, clock=None, **kwargs):
        self.write(*args, **kwargs)
        return self.start(clock)

    def close(self):
        while self.engines:
            self.engines.pop().close()


@pytest.fixture(name="project")
def project_fixture(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delenv("AION_STORE", raising=False)
    project = Project(tmp_path / "project")
    yield project
    if module := sys.modules.pop(project.name, None):
        module.release.set()
    project.close()


def replaced(engine, name, old):
    """Wait for a new process under the name."""
    return wait_for(lambda: (pid := engine.runtime.whereis(name)) != old and pid)


def kill(engine, name):
    old = wait_for(lambda: engine.runtime.whereis(name))
    engine.runtime.exit(old, "kill")
    return replaced(engine, name, old)


def test_the_store_is_relative_to_the_file(project, tmp_path, monkeypatch):
    project.write()
    monkeypatch.chdir(tmp_path)
    with aion.Engine.from_config("project/aion.toml") as engine:
        engine.start("Wait", id="kept")
    assert (project.folder / "data").is_dir()
    assert not (tmp_path / "data").exists()
    monkeypatch.chdir(project.folder)
    with aion.Engine.from_config() as engine:
        assert engine.get("kept").status() == "running"


@pytest.mark.parametrize("head", ['store = "data"\n', ""])
def test_aion_store_overrides_the_file(project, tmp_path, monkeypatch, head):
    monkeypatch.setenv("AION_STORE", str(tmp_path / "other"))
    project.open(head=head)
    assert (tmp_path / "other").is_dir()
    assert not (project.folder / "data").exists()


def test_a_store_can_be_in_memory_or_in_the_home_folder(project, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    project.open(head='store = ":memory:"')
    project.open(head='store = "~/home.aion"')
    assert (tmp_path / "home.aion").is_dir()
    assert {path.suffix for path in project.folder.iterdir()} == {".py", ".toml"}


def test_a_file_from_windows_in_any_case_and_with_hyphens_is_read(project):
    project.write("""
        [Workflows.Default]
        Give-Up = "FAIL"
        max-restarts = 0
        [Supervisors.top]
        Strategy = "One-For-All"
        children = [{ ID = "a", start = "APP:idle", count = 2, restart = "Permanent" }]
    """)
    project.file.write_text(project.file.read_text(), "utf-8-sig", newline="\r\n")
    engine = project.start()
    sibling = engine.runtime.whereis("top.a.1")
    kill(engine, "top.a.0")
    replaced(engine, "top.a.1", sibling)
    assert failure_of(engine.start("call", "missing")).type == "KeyError"


def test_the_files_folder_comes_before_the_rest_of_the_path(project, tmp_path):
    (tmp_path / f"{project.name}.py").write_text("raise SystemExit('the wrong one')")
    sys.path[:0] = [str(tmp_path), str(project.folder)]
    assert project.open().start("Wait").status() == "running"


def test_lazy_objects_in_a_module_are_left_alone(project):
    code = """
        class Lazy:
            def __getattribute__(self, name):
                raise RuntimeError("not configured yet")
        settings = Lazy()
    """
    assert project.open("[activities.slow]\ntimeout = 1", code).start("Wait").status() == "running"


def test_the_lifespan_is_held_open_for_activities(project):
    engine = project.open('[engine]\nlifespan = "APP:lifespan"')
    project.app.release.set()
    assert engine.start("call", "slow").result() == "pool"
    engine.close()
    assert project.app.log[::2] == ["entered", "left"]


def test_max_resident_and_hibernate_after_bound_the_processes(project, clock):
    engine = project.open('[engine]\nmax_resident = 1\nhibernate_after = "2s"', clock=clock)
    first, second = engine.start("Wait"), engine.start("Wait")
    pid = wait_for(lambda: first.pid is None and second.pid)
    wait_for(lambda: any(info.pid == pid and info.waiting for info in engine.runtime.processes()))
    clock.advance(2)
    wait_for(lambda: second.pid is None)
    first.signal("go", 1)
    assert first.result() == 1


def test_activity_threads_bounds_the_pool(project):
    engine = project.open("[engine]\nactivity_threads = 1")
    runs = engine.start_many("call", ["slow"] * 5)
    for run in runs:
        wait_for_event(run, events.ActivityStarted)
    project.app.release.set()
    assert [run.result() for run in runs] == [None] * 5
    assert len(set(project.app.log)) == 1


def test_without_shutdown_grace_a_running_activity_is_left_for_the_next_start(project):
    engine = project.open('[engine]\nshutdown_grace = "0s"')
    engine.start("call", "slow", id="one")
    wait_for(lambda: project.app.log)
    engine.close()
    project.app.release.set()
    assert project.start().get("one").result() is None
    assert len(project.app.log) == 2


@pytest.mark.parametrize("setting", ["max_value_bytes = 500", "max_value_depth = 3"])
def test_limits_are_settings_too(project, setting):
    run = project.open(f"[engine]\n{setting}").start("Wait")
    with pytest.raises(aion.InvalidValue):
        run.signal("go", [[[[b"x" * 501]]]])


@pytest.mark.parametrize(
    ("activity", "table", "delays"),
    [
        ("flaky", "flaky]\nretry = { attempts = 2 }", [7]),
        ("flaky", "flaky]\nretry = { initial = '1m', max_delay = '100s' }", [60, 100]),
        ("flaky", "flaky]\nretry = { factor = 3 }", [7, 21]),
        ("flaky", "flaky]\ntimeout = '1h'", [7, 14]),
        ("bare", "bare]\nretry = { attempts = 3, jitter = false }", [1, 2]),
        ("bare", "flaky]\nretry = { attempts = 3 }", []),
        ("once", "flaky]\nretry = { factor = 3 }", []),
        ("once", "flaky]\nretry = { attempts = 2, jitter = false }", [1]),
    ],
)
def test_a_retry_table_changes_only_what_it_gives(project, clock, activity, table, delays):
    run = project.open(f"[activities.{table}", clock=clock).start("call", activity)
    for number, delay in enumerate(delays, 1):
        failed = wait_for_event(run, events.ActivityAttemptFailed, number)
        assert failed.due_microseconds - clock.wall_microseconds() == delay * 1_000_000
        clock.advance(delay)
    assert failure_of(run).type == "OSError"
    assert len(events_of(run, events.ActivityStarted)) == len(delays) + 1


def test_a_timeout_overrides_the_decorators(project):
    run = project.open('[activities.slow]\ntimeout = "1ms"').start("call", "slow")
    assert "timed out after 0.001 s" in failure_of(run).message


@pytest.mark.parametrize(
    ("strategy", "restarted"),
    [("one_for_one", "b"), ("rest_for_one", "bc"), ("one_for_all", "abc")],
)
def test_the_strategy_decides_who_restarts(project, strategy, restarted):
    children = ", ".join(f'{{ id = "{id}", start = "APP:idle" }}' for id in "abc")
    engine = project.open(f'[supervisors.top]\nstrategy = "{strategy}"\nchildren = [{children}]')
    tree = engine.runtime.tree("top")
    before = tree.children()
    kill(engine, "top.b")
    assert "".join(id for id, pid in tree.children().items() if pid != before[id]) == restarted


def test_max_restarts_counts_within_the_period(project, clock):
    config = """
        [supervisors.top]
        max_restarts = 2
        within = "1m"
        children = [{ id = "a", start = "APP:idle" }]
    """
    engine = project.open(config, clock=clock)
    for seconds in (0, 61, 0, 59):
        kill(engine, "top.a")
        clock.advance(seconds)
    engine.runtime.exit("top.a", "kill")
    wait_for(lambda: engine.trees.children() == {"top": None})


def test_backoff_doubles_up_to_max_backoff(project, clock, caplog):
    config = """
        [supervisors.top]
        max_restarts = 9
        within = "1h"
        backoff = "2s"
        max_backoff = "3s"
        children = [{ id = "a", start = "APP:idle" }]
    """
    engine = project.open(config, clock=clock)
    for seconds in (2, 3):
        engine.runtime.exit("top.a", "kill")
        wait_for(lambda seconds=seconds: f"in {seconds} s" in caplog.text)
        assert engine.runtime.tree("top").children() == {"a": None}
        clock.advance(seconds)
        replaced(engine, "top.a", None)


def test_children_get_their_names_counts_restarts_and_capacities(project):
    engine = project.open("""
        [supervisors.pool]
        children = [{ id = "worker", start = "APP:idle", count = 3, restart = "transient" }]
        [supervisors.top]
        children = [
          { id = "small", start = "APP:Noted", args = ["x"], capacity = 1 },
          { id = "inner", supervisor = "pool" },
        ]
    """)
    runtime = engine.runtime
    assert list(engine.trees.children()) == ["top"]
    assert runtime.tree("top").children()["inner"] == runtime.whereis("pool")
    assert project.app.log == ["start x"]
    workers = runtime.members("pool.worker")
    runtime.send("pool.worker.1", "normal")
    wait_for(lambda: runtime.members("pool.worker") == workers[::2])
    assert runtime.tree("pool").children()["worker.1"] is None

    async def flood(ctx):
        ctx.send("top.small", 1)
        with pytest.raises(aion.MailboxFull):
            ctx.send("top.small", 2)

    runtime.join(runtime.spawn(flood))


@pytest.mark.parametrize(("shutdown", "log"), [("brutal-kill", []), ("1ms", ["lingering"])])
def test_shutdown_limits_a_childs_stop(project, shutdown, log):
    child = f'{{ id = "a", start = "APP:Stubborn", shutdown = "{shutdown}" }}'
    clock = aion.ManualClock()
    engine = project.open(f"[supervisors.top]\nchildren = [{child}]", clock=clock)
    closing = threading.Thread(target=engine.trees.terminate_child, args=("top",))
    closing.start()
    if log:
        wait_for(lambda: project.app.log)
        engine.runtime.processes()
        clock.advance("1ms")
    wait_for(lambda: not closing.is_alive())
    assert project.app.log == log


def test_a_tree_that_finishes_with_its_significant_child_is_no_emergency(project, caplog):
    engine = project.open("""
        [supervisors.job]
        auto_shutdown = "any_significant"
        children = [{ id = "a", start = "APP:idle", restart = "transient", significant = true }]
    """)
    engine.runtime.send("job.a", "normal")
    wait_for(lambda: "'job' has exited" in caplog.text)
    assert [record.levelname for record in caplog.records] == ["WARNING"]


def test_a_pykka_actor_can_be_a_child(project):
    code = """
        import pykka
        class Adder(pykka.ThreadingActor):
            def __init__(self, base):
                super().__init__()
                self.base = base
            def on_receive(self, message):
                return self.base + message
    """
    config = '[supervisors.top]\nchildren = [{ id = "a", start = "APP:Adder", args = [40] }]'
    engine = project.open(config, code)
    assert engine.runtime.call(kill(engine, "top.a"), 2) == 42
