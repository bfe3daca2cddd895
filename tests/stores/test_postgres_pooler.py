"""Through a real PgBouncer, whose sessions also serve the application's own queries."""

import importlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import aion_actors as aion
from aion_actors.model.errors import ShardLost, StoreError
from aion_actors.stores.contract import Commit
from tests.stores.bouncer import bouncer
from tests.support import PATIENCE_SECONDS, wait_for

SESSION_STATE = """
SELECT name || '=' || setting FROM pg_settings WHERE NOT starts_with(name, 'plpgsql.')
UNION ALL SELECT 'prepared ' || name FROM pg_prepared_statements
UNION ALL SELECT 'listening ' || pg_listening_channels()
UNION ALL SELECT 'lock ' || objid FROM pg_locks
    WHERE locktype = 'advisory' AND pid = pg_backend_pid()
"""


@aion.activity
def double(number: int) -> int:
    return 2 * number


@aion.workflow
async def doubling(ctx: aion.Context) -> int:
    return await ctx.run(double, await ctx.receive("number", int))


def through(pooler, url):
    return f"{pooler}?{url.partition('?')[2]}"


def application(url):
    return importlib.import_module("psycopg").connect(url, autocommit=True, prepare_threshold=None)


def test_the_end_of_a_poolers_session_does_not_shorten_a_lease(
    postgres, postgres_url, open_postgres
):
    with bouncer(postgres) as pooler:
        store = open_postgres(through(pooler, postgres_url), lease="1h")
        store.renew("pooled")
        members = f"{postgres_url.rpartition('=')[2]}.members"
        assert postgres.sql(f"SELECT short_lease = lease FROM {members}") == [(True,)]
        store.close()


def run_workflows(url):
    with (
        aion.Engine(f"{url}&aion_shards=4", [doubling]),
        aion.Engine(url, [doubling]),
        aion.Client(url) as client,
    ):
        runs = [client.start(doubling) for _ in range(8)]
        for number, run in enumerate(runs):
            run.signal("number", number)
        assert [run.result(timeout=PATIENCE_SECONDS) for run in runs] == list(range(0, 16, 2))


def test_a_cluster_works_and_leaves_the_one_pooled_session_as_it_was(postgres, postgres_url):
    with bouncer(postgres, default_pool_size=1) as pooler, application(pooler) as own:
        pid, before = (
            own.execute(each).fetchall() for each in ("SELECT pg_backend_pid()", SESSION_STATE)
        )
        run_workflows(through(pooler, postgres_url))
        assert own.execute("SELECT pg_backend_pid()").fetchall() == pid
        assert own.execute(SESSION_STATE).fetchall() == before


@pytest.mark.parametrize("mode", ["transaction", "statement", "session"])
def test_a_cluster_works_in_every_mode(postgres, postgres_url, mode):
    with bouncer(postgres, pool_mode=mode, server_round_robin=1, default_pool_size=30) as pooler:
        run_workflows(through(pooler, postgres_url))


def test_large_values_and_errors_pass_through(postgres, postgres_url, open_postgres):
    value, schema = os.urandom(9 * 2**20), postgres_url.rpartition("=")[2]
    with bouncer(postgres) as pooler:
        store = open_postgres(through(pooler, postgres_url))
        store.commit(Commit(rows={b"k": value}))
        postgres.sql(f"ALTER TABLE {schema}.entries RENAME TO away")
        with pytest.raises(StoreError, match="entries"):
            store.scan(b"a", b"z", 1)
        postgres.sql(f"ALTER TABLE {schema}.away RENAME TO entries")
        assert store.scan(b"a", b"z", 1) == [(b"k", value)]
    with pytest.raises(StoreError, match="cannot connect"):
        store.scan(b"a", b"z", 1)


def test_a_former_owner_is_fenced_whatever_the_application_has_set(
    postgres, postgres_url, open_postgres
):
    schema = postgres_url.rpartition("=")[2]
    with bouncer(postgres, default_pool_size=1) as pooler, application(pooler) as own:
        own.execute("SET default_transaction_isolation = 'repeatable read'; SET search_path = ''")
        store = open_postgres(through(pooler, postgres_url))
        commit = Commit(epochs={0: store.acquire(0)}, posts=[(0, b"late")])
        with ThreadPoolExecutor(1) as pool, postgres.connect() as new_owner:
            with new_owner.transaction():
                fence = f"'{schema}.shards'::regclass::oid::integer, 0"
                new_owner.execute(f"SELECT pg_advisory_xact_lock({fence})")
                new_owner.execute(f"UPDATE {schema}.shards SET epoch = epoch + 1")
                late = pool.submit(store.commit, commit)
                wait_for(lambda: postgres.sql("SELECT FROM pg_locks WHERE NOT granted"))
            with pytest.raises(ShardLost):
                late.result()
        assert store.inbox(0, 1) == []
