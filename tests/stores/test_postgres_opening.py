"""URLs, their secrets, and the schema that they name."""

from __future__ import annotations

import traceback
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest

from aion_actors.model.errors import StoreError
from aion_actors.stores.contract import Commit
from aion_actors.stores.opening import open_store, shown, verify_store
from tests.stores.helpers import output_of


def refusal_of(url, words, **options):
    with pytest.raises(StoreError, match=words) as refusal:
        open_store(url, **options)
    return "".join(traceback.format_exception(refusal.value)) + repr(refusal.value.__context__)


def test_handles_that_start_together_share_one_store(open_postgres):
    with ThreadPoolExecutor(5) as pool:
        stores = list(pool.map(lambda _: open_postgres(shards=3), range(5)))
    assert [store.acquire(2) for store in stores] == [1, None, None, None, None]


def test_schemas_of_any_name_are_separate_stores(postgres, open_postgres):
    odd = open_postgres(postgres.new_url(schema=quote("A \"b\"; $$ 'é' \\ {}")))
    odd.commit(Commit(epochs={0: odd.acquire(0)}, posts=[(0, b"m")]))
    plain = open_postgres()
    assert (plain.acquire(0), plain.inbox(0, 1), len(odd.inbox(0, 1))) == (1, [], 1)


def test_a_schema_that_is_not_this_store_is_refused(postgres, open_postgres):
    url = postgres.new_url(schema="refused")
    refusal_of(url, "no store", create=False)
    postgres.sql("CREATE SCHEMA refused; CREATE TABLE refused.theirs ()")
    refusal_of(url, "other than a store")
    postgres.sql("DROP TABLE refused.theirs")
    store = open_postgres(url, shards=2)
    assert postgres.password not in repr(store)
    refusal_of(f"{url}&aion_shards=3", "created with 2 shards")
    refusal_of(f"{url}&options=-c%20default_transaction_read_only%3Don", "read-only")
    postgres.sql("UPDATE refused.aion_format SET version = version + 1")
    refusal_of(url, "newer")


@pytest.mark.parametrize(
    ("login", "query", "words"),
    [
        ("bench:hunter2@", "", "authentication failed"),
        ("", "user=bench&password=hunter2&sslpassword=hunter2", "authentication failed"),
        ("bench:a@hunter2@", "", "malformed"),
        ("bench:a/hunter2@", "", "malformed"),
        ("bench:1/hunter2@", "", "malformed"),
        ("bench:a@b/hunter2@", "", "malformed"),
        ("bench:a@b?hunter2=c@", "", "malformed"),
        ("bench:a?hunter2@", "", "authentication failed"),
        ("bench:hunter2%zz@", "", "malformed"),
        ("", "password=a&hunter2=b", "malformed"),
        ("", "user=me@corp.example&password=a@hunter2", "authentication failed"),
        ("bench:hunter2@", "sslmod=require", "unknown key 'sslmod'"),
        ("bench:hunter2@", "aion_shards=1&aion_shards=2", "aion_shards twice"),
        ("bench:hunter2@", "aion_shard=1", "unknown key 'aion_shard'"),
        ("bench:hunter2@", "aion_shards=0", "aion_shards must"),
        ("bench:hunter2@", "aion_lease=soon", "aion_lease must"),
        ("bench:hunter2@", "aion_schema=", "aion_schema must"),
    ],
)
@pytest.mark.parametrize("scheme", ["postgresql", "postgresql+psycopg"])
def test_a_bad_url_is_explained_without_its_password(postgres, scheme, login, query, words):
    url = f"{scheme}://{login}127.0.0.1:{postgres.port}/postgres?{query}"
    assert "hunter2" not in refusal_of(url, words) + shown(url)


@pytest.mark.parametrize(("count", "words"), [(1, 'for user "me@127.0.0.1"'), (2, "malformed")])
def test_keys_straight_after_the_hosts_are_not_taken_for_a_login(postgres, count, words):
    hosts = ",".join([f"127.0.0.1:{postgres.port}"] * count)
    url = f"postgresql://{hosts}?password=hunter2&user=me@127.0.0.1"
    assert "hunter2" not in refusal_of(url, words) + shown(url)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("postgres://ann:secret@db:1/shop?sslpassword=secret", "postgresql://db:1/shop"),
        ("postgresql://db/a?aion_schema=b&password=secret", "postgresql://db/a?aion_schema=b"),
        ("postgresql:///shop?host=/run/db", "postgresql:///shop?host=/run/db"),
        ("postgresql://[::1]:1,db:2/shop", "postgresql:///shop?host=::1,db&port=1,2"),
    ],
)
def test_a_url_is_shown_as_the_place_that_it_names(postgres, url, expected):
    assert shown(url) == expected


def test_backup_and_verify_say_what_to_use_instead(postgres_url, open_postgres, tmp_path):
    for call in (lambda: open_postgres().backup(tmp_path), lambda: verify_store(postgres_url)):
        with pytest.raises(StoreError, match="pg_dump"):
            call()


def test_without_psycopg_the_extra_is_named(spawn):
    script = """sys.modules["psycopg"] = None
import aion_actors as aion
try: aion.Client("postgresql://ann:hunter2@%2Fnowhere/shop")
except StoreError as error: print(error)"""
    assert output_of(spawn(script)) == [
        "a PostgreSQL store needs psycopg: pip install 'aion-actors[postgres]'"
    ]
