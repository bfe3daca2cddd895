from concurrent.futures import ThreadPoolExecutor

import pytest

import aion_actors as aion
from aion_actors.stores.opening import open_store
from tests.engine.helpers import Gate, WatchedStore


@pytest.fixture
def gate():
    gate = Gate()
    yield gate
    gate.open()


@pytest.fixture
def threads():
    with ThreadPoolExecutor(50) as pool:
        yield pool


@pytest.fixture
def open_watched(location):
    """Like `open_engine`, but gives the engine's `WatchedStore` too."""
    engines = []

    def open_watched(*workflows, **options):
        if engines:
            engines.pop().close()
        store = WatchedStore(open_store(location))
        engines.append(aion.Engine(store, workflows, shutdown_grace=0, **options))
        return engines[-1], store

    yield open_watched
    for engine in engines:
        engine.close()
