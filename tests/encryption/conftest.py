import pytest


@pytest.fixture(params=["lmdb", "postgres"])
def location(request, store_path):
    return store_path if request.param == "lmdb" else request.getfixturevalue("postgres_url")
