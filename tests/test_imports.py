"""A program pays at start-up only for what it uses."""

import ast
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import aion_actors as aion

OPTIONAL = "psycopg ray rich pydantic fastapi opentelemetry .tracing .transfer.exporting .web"
OPTIONAL += " .bench .cli.bench .integrations agents langgraph"
ENGINE = ".core .workers .config .host.node .engine.engine multiprocessing"

DEFINITIONS = """
import aion_actors as aion

@aion.activity(retry=aion.Retry(3))
def double(n: int) -> int:
    return 2 * n

@aion.workflow
async def doubling(ctx: aion.Context, n: int) -> int:
    return await ctx.run(double, n)

class Counter(aion.Entity):
    state: int

    async def init(self, ctx: aion.Context) -> None:
        self.state = 0
"""


def run(folder, *scripts):
    """Run them as one program in a new interpreter, and return the modules that it ends with."""
    program = folder / "program.py"
    program.write_text(
        "\n".join([*map(textwrap.dedent, scripts), "import sys; print(*sys.modules)"])
    )
    output = subprocess.check_output([sys.executable, program], text=True, cwd=folder)
    return output.splitlines()[-1].split()


def among(modules, *unwanted):
    """Those in any of these packages. A name that begins with a dot is one of ours."""
    names = " ".join(unwanted).split()
    prefixes = tuple(f"aion_actors{name}." if name[0] == "." else f"{name}." for name in names)
    return [each for each in modules if f"{each}.".startswith(prefixes)]


def command(*words):
    return f"""
    import sys
    from aion_actors.cli.main import main
    sys.argv[1:] = {words!r}
    try:
        main()
    except SystemExit as stop:
        assert stop.code == 0
    """


@pytest.fixture
def folder(tmp_path):
    @aion.workflow
    async def done(ctx: aion.Context) -> None:
        pass

    with aion.Engine(tmp_path / "store", [done]) as engine:
        engine.start(done, id="one").result()
    return tmp_path


def test_the_package_alone_loads_none_of_its_parts(tmp_path):
    loaded = run(tmp_path, "import aion_actors; dir(aion_actors)")
    assert among(loaded, "aion_actors attrs asyncio") == ["aion_actors.workflow", "aion_actors"]


def test_defining_workflows_loads_nothing_that_runs_them(tmp_path):
    """It does load asyncio, whose `CancelledError` is the base of `Cancelled`."""
    loaded = run(tmp_path, DEFINITIONS)
    unwanted = ".engine .host .client .runtime.threads pykka lmdb cronsim"
    assert not among(loaded, OPTIONAL, ENGINE, unwanted)


def test_a_client_loads_no_engine(folder):
    script = """
    import aion_actors as aion
    with aion.Client("store") as client:
        assert client.get("one").describe().status == "completed"
    """
    assert not among(run(folder, script), OPTIONAL, ENGINE)


def test_listing_runs_loads_neither_a_client_nor_another_command(folder):
    loaded = run(folder, command("list", "--store", "store"))
    unwanted = ".client .runtime .cli.project .cli.schedules .cli.runs.steering"
    assert not among(loaded, OPTIONAL, ENGINE, unwanted, "asyncio pykka tenacity cronsim")


def test_a_command_that_needs_a_client_loads_no_engine(folder):
    loaded = run(folder, command("describe", "one", "--store", "store"))
    assert not among(loaded, OPTIONAL, ENGINE, ".cli.project .cli.runs.listing")


def test_an_open_engine_has_nothing_left_to_import(tmp_path):
    """So no turn waits for an import, and a deploy may replace the files."""
    script = """
    import sys
    from aion_actors.engine.engine import Engine

    @aion.workflow
    async def curious(ctx: aion.Context) -> int:
        for name in sorted(set(aion.__all__) - {"Migration", "migrate_store"}):
            getattr(aion, name)
        return await ctx.spawn(doubling, 2)

    with Engine("store", [curious, doubling]) as engine:
        before = set(sys.modules)
        started = engine.start(curious)
        assert started.result() == 4
        started.describe()
        late = [each for each in set(sys.modules) - before if each.startswith("aion_actors")]
        assert not late, late
    """
    assert not among(run(tmp_path, DEFINITIONS, script), OPTIONAL)


def test_workflow_is_the_decorator_whatever_is_imported_first(tmp_path):
    script = """
    import aion_actors.workflow.registry
    from aion_actors.workflow import definition
    from aion_actors import workflow
    assert workflow is aion_actors.workflow is definition.workflow
    """
    run(tmp_path, script)


def test_threads_may_each_be_the_first_to_use_a_name(tmp_path):
    script = """
    from concurrent.futures import ThreadPoolExecutor
    import aion_actors as aion
    with ThreadPoolExecutor(len(aion.__all__)) as pool:
        found = list(pool.map(lambda name: getattr(aion, name), aion.__all__))
    assert found == [getattr(aion, name) for name in aion.__all__]
    """
    run(tmp_path, script)


def test_a_type_checker_and_a_program_see_the_same_names():
    tree = ast.parse(Path(aion.__file__).read_text())
    imports = [each for each in ast.walk(tree) if isinstance(each, ast.ImportFrom)]
    homes = {alias.name: each.module for each in imports for alias in each.names}
    del homes["TYPE_CHECKING"]
    starred = {}
    exec("from aion_actors import *", starred)
    assert set(homes) == set(starred) - {"__builtins__"} <= set(dir(aion))
    for name, module in homes.items():
        assert starred[name] is getattr(sys.modules[module], name)
    assert not hasattr(aion, "Missing")
