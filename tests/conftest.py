import gc
import os
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings, strategies

import aion_actors as aion
from tests.postgres.reused import ReusedSchema
from tests.postgres.server import Server

TESTS = Path(__file__).parent
ON_BOTH_STORES = {TESTS / folder for folder in ("engine", "engine/tracing", "sharing", "workflow")}

# A test gets the markers `postgres` and `slow` from its fixtures, its parameters or its id.
POSTGRES_FIXTURES = {"postgres", "own_postgres"}
POSTGRES_PARAMETERS = {"postgres", "migrated"}
POSTGRES_IDS = ("tests/cluster/", "tests/postgres/")
# Chromium, Ray, and programs that tests start in order to kill them.
SLOW_FIXTURES = {"browser", "isolated", "script", "spawn", "victim"}
SLOW_IDS = (
    "tests/cli/project/test_init.py::test_the_steps_that_init_prints",
    "tests/cli/project/test_run.py::test_the_same_id_carries_on_after_a_kill",
    "tests/cli/project/test_serve.py::test_a_standby_takes_over_from_a_killed",
    "tests/cli/test_demo.py",
    "tests/engine/test_entities_faults.py::test_a_killed",
    "tests/engine/test_saga.py::test_undo_steps_finish_though_the_process_is_killed",
    "tests/engine/test_schedules_durability.py::test_kills",
    "tests/engine/tracing/test_durability.py::test_attempts_before_and_after_a_kill",
    "tests/faults/",
    "tests/integrations/",
    "tests/sharing/test_processes.py",
    "tests/test_docs.py::test_examples_print_what_the_page_says[agents.rst]",
    "tests/test_examples.py",
    "tests/test_shop_example.py",
    "tests/workflow/test_typing.py",
)


def pytest_configure():
    # A shell starts a background job with SIGINT ignored, and the programs that tests interrupt
    # would inherit that.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    # Tests start hundreds of Python processes, and without a cache each would compile the package.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False


@pytest.hookimpl(tryfirst=True)  # Before ``-m`` selects.
def pytest_collection_modifyitems(items):
    for test in items:
        if _uses_postgres(test):
            test.add_marker("postgres")
        if (
            test.get_closest_marker("postgres")
            or test.nodeid.startswith(SLOW_IDS)
            or SLOW_FIXTURES.intersection(test.fixturenames)
        ):
            test.add_marker("slow")


def pytest_collection_finish():
    # Many tests call gc.collect(), which would otherwise walk over all that pytest has collected.
    _start_hypothesis()
    gc.collect()
    gc.freeze()


@settings(database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(strategies.none())
def _start_hypothesis(_):
    """At its first use it looks for what holds its generator, and cannot see a frozen holder."""


def _uses_postgres(test):
    parameters = test.callspec.params.values() if hasattr(test, "callspec") else ()
    return (
        test.nodeid.startswith(POSTGRES_IDS)
        or POSTGRES_FIXTURES.intersection(test.fixturenames)
        or any(isinstance(each, str) and each in POSTGRES_PARAMETERS for each in parameters)
    )


@pytest.fixture(autouse=True)
def no_unmarked_postgres(request):
    """A fixture that is fetched by name as the test runs cannot be seen when tests are marked."""
    yield
    if POSTGRES_FIXTURES.intersection(request.fixturenames):
        assert request.node.get_closest_marker("postgres"), "mark it with @pytest.mark.postgres"


@pytest.fixture
def clock():
    return aion.ManualClock()


@pytest.fixture
def runtime():
    with aion.Runtime() as runtime:
        yield runtime


@pytest.fixture
def store_path(tmp_path):
    return tmp_path / "test.aion"


def pytest_generate_tests(metafunc):
    test = metafunc.definition
    is_behaviour = test.path.parent in ON_BOTH_STORES and "location" in metafunc.fixturenames
    if is_behaviour and not test.get_closest_marker("lmdb_only"):
        metafunc.parametrize("location", ["lmdb", "postgres"], indirect=True)


@pytest.fixture
def location(request, store_path):
    """The test's store: `store_path`, and in the folders `ON_BOTH_STORES` a PostgreSQL URL too."""
    if getattr(request, "param", "lmdb") == "lmdb":
        return store_path
    return request.getfixturevalue("reused_schema").empty_url()


@pytest.fixture(scope="session")
def reused_schema(postgres):
    with postgres.connect() as connection:
        yield ReusedSchema(postgres, connection)


@pytest.fixture
def open_engine(location):
    """Opens an engine on the test's store. Calling it again closes that one: a restart."""
    engines = []

    def open_engine(*workflows, **options):
        if engines:
            engines.pop().close()
        options.setdefault("shutdown_grace", 0)
        engines.append(aion.Engine(location, workflows, **options))
        return engines[-1]

    yield open_engine
    for engine in engines:
        engine.close()


@pytest.fixture(scope="session")
def postgres():
    """The server that tests share. One that stops or restarts it takes `own_postgres`."""
    with Server() as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    """A store that does not exist yet. Further keys can be added with ``&``."""
    return postgres.new_url()


@pytest.fixture
def own_postgres():
    with Server() as server:
        yield server
