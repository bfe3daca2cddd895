import gzip
import shutil

import pytest

import aion_actors as aion
from tests.postgres.dumps import restore
from tests.saved import programs, programs_2


@pytest.fixture
def clock():
    return aion.ManualClock(programs.SAVED_AT)


@pytest.fixture(params=["store", "histories", "postgres", "migrated"])
def location(request, saved, store_path, clock):
    if request.param == "postgres":
        sql = gzip.decompress((saved / "postgres.sql.gz").read_bytes())
        return restore(request.getfixturevalue("postgres"), sql)
    if request.param == "histories":
        with aion.Client(store_path, clock=clock) as client:
            client.import_histories(saved / "histories.jsonl")
        return store_path
    shutil.copytree(saved / "store", store_path)
    aion.verify_store(store_path)
    if request.param == "store":
        return store_path
    url = request.getfixturevalue("postgres_url")
    aion.migrate_store(store_path, url)
    return url


@pytest.fixture
def engine(open_engine, clock):
    return open_engine(
        *programs.WORKFLOWS, *programs_2.WORKFLOWS, queues=programs_2.QUEUES, clock=clock
    )
