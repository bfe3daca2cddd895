import contextlib

import pytest

import aion_actors as aion
from aion_actors.stores.opening import open_store
from tests.engine.helpers import WatchedStore
from tests.engine.transfer.world import WORKFLOWS, populate


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    """The folder of a store that holds the world, which no test changes."""
    path = tmp_path_factory.mktemp("transfer") / "original.aion"
    with aion.Engine(path, WORKFLOWS, clock=aion.ManualClock()) as engine:
        populate(engine)
        engine.export_histories(path.with_suffix(".jsonl"))
    return path


@pytest.fixture
def exported(original):
    return original.with_suffix(".jsonl")


@pytest.fixture
def store(store_path):
    with contextlib.closing(WatchedStore(open_store(store_path))) as store:
        yield store


@pytest.fixture
def engine(open_engine, clock):
    return open_engine(*WORKFLOWS, clock=clock)
