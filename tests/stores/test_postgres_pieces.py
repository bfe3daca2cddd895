"""Values too large for one statement, with every size scaled down."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import aion_actors as aion
from aion_actors import events
from aion_actors.model.errors import ShardLost, StoreDamaged, StoreError
from aion_actors.stores.contract import Commit
from tests.stores.helpers import PLENTY, all_rows, append, stream
from tests.stores.proxy import MARK, Proxy
from tests.stores.test_postgres_cluster import await_blocked, messages, table
from tests.support import PATIENCE_SECONDS, wait_for

LARGE = os.urandom(25_000)
MANY = 20


@pytest.fixture(autouse=True)
def small_limits(postgres, monkeypatch):
    monkeypatch.setattr("aion_actors.stores.postgres.commits._MAX_BYTES", 40_000)
    for name, size in {"_VALUE": 5000, "_COMMIT": 20_000, "PIECE": 10_000}.items():
        monkeypatch.setattr(f"aion_actors.stores.postgres.pieces.{name}_BYTES", size)


@pytest.fixture
def pieces(postgres_url):
    return table(postgres_url, "pieces")


@pytest.fixture
def sweep(postgres, pieces):
    """Lets some time pass and a node renew its lease, and returns how many bytes are left."""

    def after(interval, store):
        postgres.sql(f"UPDATE {pieces} SET spare_from = spare_from - %s::interval", [interval])
        store.renew("sweeper")
        return postgres.sql(f"SELECT coalesce(sum(length(data)), 0) FROM {pieces}")[0][0]

    return after


@aion.activity
def same(data):
    return data


@aion.workflow
async def fan_out(ctx):
    return set(await ctx.gather(*[ctx.run(same, LARGE) for _ in range(MANY)])) == {LARGE}


@aion.workflow
async def echo(ctx, data):
    return data


def test_one_turn_records_more_than_a_message_holds_and_a_follower_sees_it(postgres_url):
    with aion.Engine(postgres_url, [fan_out]) as engine, aion.Client(postgres_url) as client:
        followed = client.subscribe()
        run = engine.start(fan_out)
        assert run.result(timeout=PATIENCE_SECONDS) is True
        history = list(client.get(run.id).history())
        assert sum(isinstance(each, events.ActivityCompleted) for each in history) == MANY
        assert [followed.get(timeout=PATIENCE_SECONDS) for _ in history] == history


@pytest.mark.parametrize("size", [len(LARGE), 4000])
def test_runs_start_together_with_more_than_a_message_holds(postgres_url, size):
    inputs = [os.urandom(size) for _ in range(MANY)]
    with aion.Engine(postgres_url, [echo]) as engine, aion.Client(postgres_url) as client:
        runs = engine.start_many(echo, inputs) + client.start_many(echo, inputs)
        assert [run.result(timeout=PATIENCE_SECONDS) for run in runs] == inputs * 2


@pytest.mark.parametrize("size", [0, 32, 5000, 5001, 10_000, 10_001, 50_000])
def test_values_of_any_size_come_back_from_every_table(open_postgres, size):
    store, values = open_postgres(), [os.urandom(size) for _ in range(10)]
    rows = {b"%d" % n: value for n, value in enumerate(values)}
    appends = [append(n, 0, 1, value) for n, value in enumerate(values)]
    store.commit(Commit(appends=appends, rows=rows, posts=[(0, value) for value in values]))
    assert [store.chunks(stream(n), 1, 1) for n in range(10)] == [[(1, each)] for each in values]
    assert (all_rows(store), messages(store)) == (rows, values)


def test_a_page_of_chunks_counts_their_true_sizes(open_postgres):
    store = open_postgres()
    for seq in range(4):
        store.commit(Commit(appends=[append(1, seq, seq + 1, LARGE)]))
    limits = [0, len(LARGE), len(LARGE) + 1, PLENTY]
    assert [len(store.chunks(stream(1), 1, limit)) for limit in limits] == [1, 1, 2, 4]


def test_a_value_that_looks_like_a_reference_is_only_a_value(
    postgres, pieces, open_postgres, sweep
):
    store = open_postgres()
    store.commit(Commit(rows={b"large": LARGE}))
    [(reference,)] = postgres.sql(f"SELECT DISTINCT reference FROM {pieces}")
    store.commit(Commit(rows={b"like": reference}))
    assert all_rows(store) == {b"large": LARGE, b"like": reference}
    store.commit(Commit(rows={b"like": None}))
    assert sweep("1 year", store) == len(LARGE)


def test_pieces_go_a_while_after_their_row_however_that_goes(open_postgres, sweep):
    store = open_postgres()
    appends = [append(1, 0, 1, LARGE), append(2, 0, 1, LARGE)]
    rows = dict.fromkeys([b"dropped", b"replaced", b"kept"], LARGE)
    store.commit(Commit(appends=appends, rows=rows, posts=[(0, LARGE)]))
    assert sweep("1 year", store) == 6 * len(LARGE)
    store.commit(
        Commit(
            removals=["w1"],
            trims=[(stream(2), 2)],
            rows={b"dropped": None, b"replaced": b"small"},
            consumed=[mail[:2] for mail in store.inboxes([0], 1)],
        )
    )
    assert sweep("-1 hour", store) == 6 * len(LARGE)
    assert sweep("62 minutes", store) == len(LARGE)
    assert all_rows(store) == {b"kept": LARGE, b"replaced": b"small"}


def test_commits_that_are_refused_leave_nothing_to_pile_up(postgres, pieces, open_postgres, sweep):
    store = open_postgres()
    for _ in range(3):
        with pytest.raises(ShardLost):
            store.commit(Commit(epochs={0: 7}, posts=[(0, LARGE)]))
    assert postgres.sql(f"SELECT count(DISTINCT reference) FROM {pieces}") == [(1,)]
    assert (sweep("0", store), messages(store)) == (0, [])


def test_a_commit_whose_pieces_were_swept_meanwhile_is_not_made(
    postgres, postgres_url, open_postgres, sweep
):
    store = open_postgres()
    with ThreadPoolExecutor() as pool, postgres.connect() as gate, gate.transaction():
        gate.execute(f"LOCK {table(postgres_url, 'writers')} IN SHARE MODE")
        committing = pool.submit(store.commit, Commit(posts=[(0, LARGE)]))
        await_blocked(postgres, 1)
        assert sweep("23 hours", store) == len(LARGE)
        assert sweep("1 hour", store) == 0
    with pytest.raises(StoreError, match="sent ahead of this commit are gone"):
        committing.result()
    assert messages(store) == []


def test_a_writer_that_is_sending_pieces_holds_up_no_lease_or_new_owner(
    postgres, pieces, open_postgres
):
    former, other = open_postgres(lease="100ms"), open_postgres()
    commit = Commit(epochs={0: former.acquire(0)}, posts=[(0, LARGE)])
    with ThreadPoolExecutor() as pool, postgres.connect() as gate, gate.transaction():
        gate.execute(f"LOCK {pieces}")
        committing = pool.submit(former.commit, commit)
        await_blocked(postgres, 1)
        assert former.renew("sending") == {0: 1}
        assert wait_for(lambda: other.acquire(0)) == 2
    assert isinstance(committing.exception(), ShardLost)


@pytest.mark.parametrize("delivers", [True, False])
@pytest.mark.parametrize("posts", [[MARK + LARGE], [LARGE, MARK]], ids=["piece", "commit"])
def test_a_large_commit_on_a_cut_connection_is_made_once(
    postgres, postgres_url, open_postgres, delivers, posts
):
    with closing(Proxy(postgres.port, delivers=delivers)) as proxy:
        url = postgres_url.replace(f":{postgres.port}/", f":{proxy.port}/")
        with closing(open_postgres(url)) as store:
            store.commit(Commit(posts=[(0, each) for each in posts]))
            assert proxy.has_cut.is_set()
            assert messages(store) == posts


def test_a_reader_whose_value_is_swept_reads_the_row_again(
    postgres, postgres_url, pieces, open_postgres
):
    store = open_postgres()
    store.commit(Commit(rows={b"k": LARGE}))
    with ThreadPoolExecutor() as pool, postgres.connect() as rival, rival.transaction():
        rival.execute(f"LOCK {pieces}")
        reading = pool.submit(all_rows, store)
        await_blocked(postgres, 1)
        rival.execute(f"UPDATE {table(postgres_url, 'entries')} SET value = 'new'")
        rival.execute(f"DELETE FROM {pieces}")
    assert reading.result() == {b"k": b"new"}


def test_a_missing_piece_is_damage(postgres, pieces, open_postgres):
    store = open_postgres()
    store.commit(Commit(rows={b"k": LARGE}))
    postgres.sql(f"DELETE FROM {pieces} WHERE start = 10000")
    with pytest.raises(StoreDamaged, match="lacks rows of the table pieces"):
        all_rows(store)
