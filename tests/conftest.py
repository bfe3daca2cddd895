import pytest

import aion_actors as aion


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


@pytest.fixture
def open_engine(store_path):
    """Opens an engine on the test's LMDB store. Calling it again closes that one: a restart."""
    engines = []

    def open_engine(*workflows, **options):
        if engines:
            engines.pop().close()
        options.setdefault("shutdown_grace", 0)
        engines.append(aion.Engine(store_path, workflows, **options))
        return engines[-1]

    yield open_engine
    for engine in engines:
        engine.close()
