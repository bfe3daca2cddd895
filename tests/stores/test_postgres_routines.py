"""Releases whose stored routines differ, on one store."""

from __future__ import annotations

import hashlib
import importlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from aion_actors.model.errors import ShardLost, StoreError
from aion_actors.stores.contract import Commit

DIGESTS = {1: "e38d8295ae8eb4b5", 2: "0c3f3f0876491872"}


@pytest.fixture
def routines(postgres):
    return importlib.import_module("aion_actors.stores.postgres.routines")


@pytest.fixture
def schema(postgres_url):
    return postgres_url.rpartition("=")[2]


@pytest.fixture
def earlier(postgres, schema, open_postgres, routines):
    """Makes the store one that an earlier release created, and runs that release's statements."""
    open_postgres().close()
    with postgres.connect() as connection:

        def run(statement):
            return connection.execute(routines.revised(statement, 0))

        connection.execute(f"SET search_path = {schema}")
        ours = (
            f"SELECT proname FROM pg_proc WHERE pronamespace = '{schema}'::regnamespace "
            "AND prorettype <> 'trigger'::regtype"
        )
        connection.execute("DROP ROUTINE " + ", ".join(name for (name,) in postgres.sql(ours)))
        run(routines.SOURCE)
        yield run


def test_changed_routines_have_a_new_revision(routines):
    """A store that has this revision's routines would never be given the change."""
    assert hashlib.sha256(routines.SOURCE).hexdigest()[:16] == DIGESTS[routines.REVISION]


def test_a_release_adds_its_routines_and_shares_the_store_with_an_earlier(earlier, open_postgres):
    assert earlier(b"SELECT acquire('old', 3600, 0, 1)").fetchall() == [(1,)]
    with ThreadPoolExecutor(4) as pool:
        stores = list(pool.map(lambda _: open_postgres(create=False), range(4)))
    assert [store.acquire(0) for store in stores] == [None] * 4
    epochs = {1: stores[0].acquire(1)}
    stores[0].commit(Commit(epochs=epochs))
    stores[0].release(1)
    assert earlier(b"SELECT acquire('old', 3600, 1, 2)").fetchall() == [(2,)]
    with pytest.raises(ShardLost):
        stores[0].commit(Commit(epochs=epochs))


def test_a_role_that_cannot_add_routines_works_once_another_has(
    postgres, postgres_url, schema, earlier, open_postgres
):
    postgres.sql(
        f"CREATE ROLE {schema} LOGIN PASSWORD 'word'; GRANT USAGE ON SCHEMA {schema} TO {schema};"
        f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {schema} TO {schema}"
    )
    url = f"{postgres_url}&user={schema}&password=word"
    with pytest.raises(StoreError, match="open it once as a role that has CREATE"):
        open_postgres(url)
    open_postgres()
    store = open_postgres(url)
    store.commit(Commit(epochs={0: store.acquire(0)}, posts=[(0, b"m")]))
    assert store.renew("modest") == {0: 1}
