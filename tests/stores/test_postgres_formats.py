"""A schema of format 1, which holds the older release's own routines, and its conversion."""

import gzip
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import aion_actors as aion
from aion_actors.model.errors import StoreError
from aion_actors.stores.contract import Commit
from tests.postgres.dumps import restore
from tests.support import wait_for

SAVED = Path(__file__).parents[1] / "saved/format_1/postgres.sql.gz"
# As a client of that release posts a message.
OLD_POST = "CALL write_r1('old', {}, 'channel', 'old', " + "'{{}}', " * 16
OLD_POST += "'{{0}}', '{{old}}', '{{}}', 0)"


@pytest.fixture
def url(postgres):
    return restore(postgres, gzip.decompress(SAVED.read_bytes()))


@pytest.fixture
def connect(url):
    psycopg = pytest.importorskip("psycopg")
    return lambda: psycopg.connect(url, autocommit=True, options="-c search_path=aion")


@pytest.fixture
def old(connect):
    with connect() as connection:
        yield connection


def one(connection, query):
    return connection.execute(query).fetchone()[0]


def version(connection):
    return one(connection, "SELECT version FROM aion_format")


def old_posts(connection):
    return one(connection, "SELECT count(*) FROM inbox WHERE message = 'old'")


def await_waiting(postgres, count):
    wait_for(lambda: len(postgres.sql("SELECT FROM pg_locks WHERE NOT granted")) == count)


def test_reading_a_store_does_not_lock_out_the_older_release(url, old):
    with aion.Client(url) as client:
        assert client.get("completed").result() == "done"
        assert len(client.get("parked").history()) > 0
    old.execute(OLD_POST.format(1))
    assert (version(old), old_posts(old)) == (1, 1)


def test_a_client_leaves_the_older_nodes_running_and_writes_once_a_new_one_has_joined(
    url, old, open_postgres
):
    old.execute("SELECT renew_r1('old', 600, 'old', '')")
    with aion.Client(url) as client:
        parked = client.get("parked")
        with pytest.raises(StoreError, match="upgrade the nodes first"):
            parked.signal("anything")
        assert parked.describe().status == "running"
        assert version(old) == 1
    waiting = open_postgres(url)
    open_postgres(url).renew("new")
    waiting.commit(Commit(posts=[(0, b"new")]))
    assert one(old, "SELECT count(*) FROM inbox WHERE message = 'new'") == 1


@pytest.mark.parametrize(
    "statement",
    [
        OLD_POST.format(2),
        "SELECT acquire_r1('old', 10, 0, 1)",
        "SELECT renew_r1('old', 10, 'old', '')",
        "SELECT stage_pieces_r1('{a}', '{0}', '{a}')",
    ],
    ids=["commit", "acquire", "renew", "large value"],
)
def test_the_first_write_locks_out_a_running_process_of_the_older_release(
    url, old, open_postgres, statement
):
    old.execute(OLD_POST.format(1))
    open_postgres(url).commit(Commit(posts=[(0, b"new")]))
    with pytest.raises(old.Error, match="upgrade aion-actors"):
        old.execute(statement)
    assert (version(old), old_posts(old)) == (2, 1)


def test_several_convert_at_once(url, old, open_postgres):
    with ThreadPoolExecutor(5) as pool:
        list(pool.map(lambda _: open_postgres(url).commit(Commit(posts=[(0, b"new")])), range(5)))
    assert (version(old), one(old, "SELECT count(*) FROM inbox WHERE message = 'new'")) == (2, 5)


def test_an_old_commit_that_was_called_before_the_conversion_is_not_made_after_it(
    postgres, url, old, connect, open_postgres
):
    store = open_postgres(url)
    with ThreadPoolExecutor(2) as pool, connect() as gate:
        with gate.transaction():
            gate.execute("LOCK writers")
            conversion = pool.submit(store.renew, "new")
            await_waiting(postgres, 1)
            late = pool.submit(old.execute, OLD_POST.format(1))
            await_waiting(postgres, 2)
        conversion.result()
        with pytest.raises(old.Error):
            late.result()
    assert (version(old), old_posts(old)) == (2, 0)


def test_a_conversion_that_is_cut_off_changes_nothing_and_is_made_again(
    postgres, url, old, open_postgres
):
    store = open_postgres(url)
    with ThreadPoolExecutor(1) as pool, old.transaction():
        old.execute("LOCK writers")
        conversion = pool.submit(store.renew, "new")
        await_waiting(postgres, 1)
        postgres.sql("SELECT pg_terminate_backend(pid) FROM pg_locks WHERE NOT granted")
        with pytest.raises(StoreError, match="cannot convert"):
            conversion.result()
    old.execute(OLD_POST.format(1))
    assert version(old) == 1
    store.renew("new")
    assert (version(old), old_posts(old)) == (2, 1)
