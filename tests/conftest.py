import os
import signal
import sys
from pathlib import Path

import pytest

import aion_actors as aion
from tests.postgres.reused import ReusedSchema
from tests.postgres.server import Server

TESTS = Path(__file__).parent
ON_BOTH_STORES = {TESTS / folder for folder in ("engine", "engine/tracing", "sharing", "workflow")}
POSTGRES_FOLDERS = {TESTS / "cluster", TESTS / "postgres"}
POSTGRES_FIXTURES = {"postgres", "own_postgres"}
SLOW_FOLDERS = {TESTS / "faults"}
SLOW_FIXTURES = {"browser"}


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
            or test.path.parent in SLOW_FOLDERS
            or SLOW_FIXTURES.intersection(test.fixturenames)
        ):
            test.add_marker("slow")


def _uses_postgres(test):
    parameters = test.callspec.params.values() if hasattr(test, "callspec") else ()
    return (
        test.path.parent in POSTGRES_FOLDERS
        or POSTGRES_FIXTURES.intersection(test.fixturenames)
        or any(isinstance(each, str) and each == "postgres" for each in parameters)
    )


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
