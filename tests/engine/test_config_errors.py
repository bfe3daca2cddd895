import threading

import pytest

import aion_actors as aion
from tests.engine.test_config import project_fixture  # noqa: F401
from tests.support import wait_for

LIFESPANS = """
async def undecorated():
    yield

async def coroutine(): ...

@contextlib.contextmanager
def blocking():
    yield

@contextlib.asynccontextmanager
async def wants_app(app):
    yield

async def needy(ctx, folder): ...
"""


def refusal(project):
    """The message of the `ConfigError`, which must come before anything starts."""
    threads, files = set(threading.enumerate()), set(project.folder.iterdir())
    with pytest.raises(aion.ConfigError) as caught:
        project.start()
    assert set(threading.enumerate()) <= threads
    assert set(project.folder.iterdir()) <= {*files, project.folder / "__pycache__"}
    assert str(caught.value).startswith(f"{project.file}: ")
    return str(caught.value)


def child(keys):
    return f"[supervisors.top]\nchildren = [{{ {keys} }}]"


def idle(keys):
    return child(f'id = "a", start = "APP:idle", {keys}')


def nest(**children):
    return "".join(
        f'[supervisors.{name}]\nchildren = [{{ id = "a", supervisor = "{nested}" }}]\n'
        for name, nested in children.items()
    )


CHILD = "supervisors.top.children[0]"


@pytest.mark.parametrize(
    ("config", "key", "advice"),
    [
        ("[engin]", "engin", "did you mean 'engine'"),
        ("engine = 1", "engine", "must be a table"),
        ("[engine]\nmax_residents = 1", "engine.max_residents", "did you mean 'max_resident'"),
        ("[engine]\nmax_resident = 0", "engine.max_resident", "whole number from 1"),
        ("[engine]\nmax_resident = 1\nmax-resident = 1", "engine.max-resident", "twice"),
        ("[engine]\nshutdown_grace = 'soon'", "engine.shutdown_grace", "such as '1h30m'"),
        ("[engine]\nlifespan = 'APP.lifespan'", "engine.lifespan", "'module:name'"),
        ("[engine]\nlifespan = 'APP:lifspan'", "engine.lifespan", "did you mean 'lifespan'"),
        ("[engine]\nlifespan = 'APP:log'", "engine.lifespan", "asynccontextmanager"),
        ("[engine]\nlifespan = 'APP:undecorated'", "engine.lifespan", "asynccontextmanager"),
        ("[engine]\nlifespan = 'APP:coroutine'", "engine.lifespan", "asynccontextmanager"),
        ("[engine]\nlifespan = 'APP:blocking'", "engine.lifespan", "asynccontextmanager"),
        ("[engine]\nlifespan = 'APP:wants_app'", "engine.lifespan", "no arguments"),
        ("[workflows.wait]", "workflows.wait", "did you mean 'Wait'"),
        ("[workflows.default]\n[workflows.Default]", "workflows.Default", "twice"),
        ("[workflows]\nmax_restarts = 1", "workflows.max_restarts", "must be a table"),
        ("[workflows.Wait]\ngive_up = 'fial'", "workflows.Wait.give_up", "did you mean 'fail'"),
        ("[workflows.Wait]\nrestart = 'permanent'", "workflows.Wait.restart", "'transient'"),
        ("[workflows.Wait]\nmax_restarts = '3'", "workflows.Wait.max_restarts", "not '3'"),
        ("[workflows.Wait]\nbackoff = -1", "workflows.Wait.backoff", "negative"),
        ("[queues.q]\nconcurency = 1", "queues.q.concurency", "did you mean 'concurrency'"),
        ("[queues.q]\ngroup_rate = 5", "queues.q.group_rate", "'100/1m'"),
        ("[queues.'activity:x']", 'queues."activity:x"', "the engine's own"),
        ("[queues.gpu]\n[activities.bare]\nqueue = 'gpus'", "activities.bare.queue", "mean 'gpu'"),
        ("[queues.q]\n[activities.bare]\nqueue='q'\nrate='1/s'", "activities.bare.queue", "either"),
        ("[activities.flakey]", "activities.flakey", "did you mean 'flaky'"),
        ("[activities.flaky]\nretyr = {}", "activities.flaky.retyr", "did you mean 'retry'"),
        ("[activities.flaky]\nretry = 3", "activities.flaky.retry", "must be a table"),
        ("[activities.flaky]\nretry.attempt = 3", "activities.flaky.retry.attempt", "'attempts'"),
        ("[activities.flaky]\nretry.factor = 0.5", "activities.flaky.retry.factor", "from 1"),
        ("[activities.flaky]\ntimeout = 00:05:00", "activities.flaky.timeout", "such as"),
        ("[activities.bare]\nretry.initial = 1", "activities.bare.retry", "needs attempts"),
        ("[supervisors.aion]", "supervisors.aion", "the engine's own"),
        ("[supervisors.'']", 'supervisors.""', "name"),
        ("[supervisors.top]\nstrategy = 'one4one'", "supervisors.top.strategy", "'one_for_one'?"),
        ("[supervisors.top]\nwithin = 0", "supervisors.top", "within must be more than 0"),
        ("[supervisors.top.children]", "supervisors.top.children", "list of tables"),
        ("[supervisors.top]\nchildren = ['APP:idle']", CHILD, "must be a table"),
        (child("start = 'APP:idle'"), f"{CHILD}.id", "is missing"),
        (child("id = 'a'"), CHILD, "needs either"),
        (idle("supervisor = 'top'"), CHILD, "needs either"),
        (child("id = 'a', start = 'APP:idel'"), f"{CHILD}.start", "did you mean 'idle'"),
        (child("id = 'a', start = 'APP:bare'"), CHILD, "must be an async function"),
        (child("id = 'a', start = 'APP:bare'"), CHILD, "must be an async function"),
        (child("id = 'a', start = 'APP:call'"), f"{CHILD}.args", "'name'"),
        (child("id = 'a', start = 'APP:Wait', capacity = 3"), CHILD, "has no capacity"),
        ("[supervisors.top]\nautostart = 'no'", "supervisors.top.autostart", "true or false"),
        (
            child("id = 'a', start = 'APP:idle'") + "\nautostart = false",
            "supervisors.top.autostart",
            "child 'a' of a durable supervisor must be a workflow",
        ),
        (
            child("id = 'a', supervisor = 'inner'") + "\n[supervisors.inner]\nautostart = false",
            "supervisors.inner.autostart",
            "must be that of 'top'",
        ),
        (child("id = 'a', start = 'APP:needy'"), f"{CHILD}.args", "'folder'"),
        (child("id = 'a', start = 'APP:Noted', args = [1, 2]"), f"{CHILD}.args", "too many"),
        (idle("args = 'in/'"), f"{CHILD}.args", "must be a list"),
        (idle("cuont = 2"), f"{CHILD}.cuont", "did you mean 'count'"),
        (idle("count = 0"), f"{CHILD}.count", "from 1"),
        (idle("count = 10_000_000_000"), f"{CHILD}.count", "at most"),
        (idle("shutdown = 'brutal'"), CHILD, "did you mean 'brutal_kill'"),
        (idle("significant = true"), CHILD, "cannot be significant"),
        (idle("count = 1 }, { id = 'a.0', start = 'APP:idle'"), "children[1]", "'top.a.0'"),
        (nest(top="pol") + "[supervisors.pool]", f"{CHILD}.supervisor", "did you mean 'pool'"),
        (nest(top="top"), f"{CHILD}.supervisor", "cycle: top -> top"),
        (nest(a="top", top="a"), f"{CHILD}.supervisor", "cycle: a -> top -> a"),
        (nest(a="b", top="b") + "[supervisors.b]", f"{CHILD}.supervisor", "a child of 'a'"),
        pytest.param(
            nest(**{f"s{n}": f"s{n + 1}" for n in range(2000)}), "supervisor", "deep", id="deep"
        ),
    ],
)
def test_a_bad_key_or_value_is_named_with_advice(project, config, key, advice):
    project.write(config, LIFESPANS)
    message = refusal(project)
    assert f"{key}: " in message
    assert advice in message


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        (b"", "store: is missing"),
        (b"stor = 'data'", "did you mean 'store'"),
        (b"store = ' '", "store: must be a string"),
        (b"[store]\npassword = 'secret'", "store: must be a string that is not empty, not a table"),
        (b"store = 'data'\nmodules = ['postgresql://ann:secret@db']", "not a module's name"),
        (b'store = "data\\new"', "single quotes"),
        (b"store = ['postgresql://ann:secret@db']", "not a list"),
        (b"store = 'nosuch://ann:secret@db/shop'", "store: cannot be a URL"),
        (b"store = 'data'\nmodules = 'shop'", "modules: must be a list"),
        (b"store = 'data'\nmodules = ['shop.py']", "not a module's name"),
        (b"store = 'data'\nmodules = ['json.decodr']", "did you mean 'json.decoder'"),
        (b"store = data", "line 1, column 9"),
        ("store =\N{NO-BREAK SPACE}'data'".encode(), "NO-BREAK SPACE"),
        ("#\r\nstore = “data”".encode(), "LEFT DOUBLE QUOTATION MARK"),
        (b"store = 'data'\rmodules = []", r"'\r'"),
        (b"store = 'data", "end of document"),
        ("store = 'data'".encode("utf-16"), "save it as UTF-8"),
        pytest.param(b"store = " + b"[" * 5000, "recursion", id="deep"),
        pytest.param(b"#" * 2**21, "larger than", id="large"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(project, content, advice):
    project.file.write_bytes(content)
    message = refusal(project)
    assert advice in message
    assert "secret" not in message


def test_a_file_that_is_not_there_is_named(project):
    assert "No such file" in refusal(project)
    project.file.mkdir()
    assert "cannot be read" in refusal(project)
    with pytest.raises(aion.ConfigError, match="No such file"):
        aion.Engine.from_config("~nobody-at-all/aion.toml")
    with pytest.raises(aion.InvalidValue, match="must be a path"):
        aion.Engine.from_config(None)


@pytest.mark.parametrize(
    ("code", "advice"),
    [
        ("import no_such_dependency", "failed: No module named 'no_such_dependency'"),
        ("def (", "SyntaxError"),
        ("raise SystemExit(2)", "SystemExit"),
        ("@aion.workflow('Wait')\nasync def twin(ctx): ...", "two workflows are named 'Wait'"),
    ],
)
def test_a_bad_module_is_blamed_on_modules(project, code, advice):
    project.write(code=code)
    message = refusal(project)
    assert ": modules: " in message
    assert advice in message


def test_a_misspelt_module_gets_its_neighbours_name(project):
    project.write(head='store = "data"\nmodules = ["APPs"]')
    assert f"did you mean {project.name!r}" in refusal(project)


def test_a_module_that_another_of_its_name_would_hide_is_refused(project):
    project.write(head='store = "data"\nmodules = ["threading"]')
    (project.folder / "threading.py").touch()
    assert "another module named 'threading'" in refusal(project)


def test_a_child_that_fails_at_boot_closes_the_engine(project):
    config = """
        [engine]
        lifespan = "APP:lifespan"
        [supervisors.first]
        children = [{ id = "a", start = "APP:Noted", args = ["a"] }]
        [supervisors.second]
        children = [
          { id = "b", start = "APP:Noted", args = ["b"] },
          { id = "c", start = "APP:Noted", args = ["c"] },
        ]
    """
    threads = set(threading.enumerate())
    with pytest.raises(aion.ChildStartError, match=r"'second'.*'c'.*no socket"):
        project.open(config, "log.append('break c')")
    assert project.app.log[1:] == ["entered", "start a", "start b", "stop b", "stop a", "left"]
    wait_for(lambda: set(threading.enumerate()) <= threads)
    project.app.log.clear()
    assert list(project.start().trees.children()) == ["first", "second"]
