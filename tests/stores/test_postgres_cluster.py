"""Leases, fencing and lost connections."""

from __future__ import annotations

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import pytest

from aion_actors.model.errors import CommitInDoubt, IdTaken, ShardLost, StoreError
from aion_actors.stores.contract import Commit
from tests.stores.helpers import append, output_of
from tests.stores.proxy import MARK, Proxy
from tests.support import wait_for

OPEN = "from aion_actors.stores.opening import open_store; store = open_store(sys.argv[2])\n"


def table(url, name):
    return f"{url.rpartition('aion_schema=')[2]}.{name}"


@contextmanager
def posts_held_up(server, url):
    with server.connect() as connection, connection.transaction():
        connection.execute(f"LOCK {table(url, 'inbox')} IN SHARE MODE")
        yield


def await_blocked(server, count):
    wait_for(lambda: len(server.sql("SELECT 1 FROM pg_locks WHERE NOT granted")) >= count)


def messages(store):
    return [message for _, message in store.inbox(0, 10)]


@pytest.fixture
def proxied(postgres, postgres_url, open_postgres):
    with ExitStack() as stack:

        def open_through_proxy(**faults):
            proxy = stack.enter_context(closing(Proxy(postgres.port, **faults)))
            url = postgres_url.replace(f":{postgres.port}/", f":{proxy.port}/")
            return proxy, stack.enter_context(closing(open_postgres(url)))

        yield open_through_proxy


def test_members_are_listed_oldest_first_until_they_close(open_postgres):
    first, second = open_postgres(), open_postgres()
    assert first.renew("first") == {}
    second.acquire(5)
    assert second.renew("second") == {5: 1}
    listed = [(each.label, each.epochs, each.is_self) for each in first.members()]
    assert listed == [("first", {}, True), ("second", {5: 1}, False)]
    second.close()
    assert [each.label for each in first.members()] == ["first"]


def test_a_lapsed_owner_goes_on_until_its_shard_is_taken(open_postgres):
    slow, other = open_postgres(lease="100ms"), open_postgres()
    epochs = {0: slow.acquire(0), 1: slow.acquire(1)}
    wait_for(lambda: not other.members())
    slow.commit(Commit(epochs=epochs))
    assert other.acquire(1) == 2
    with pytest.raises(ShardLost, match="shard 1"):
        slow.commit(Commit(epochs=epochs))
    assert slow.renew("slow") == {0: 1}


def test_an_owner_whose_session_has_ended_has_only_the_short_lease(
    postgres, postgres_url, open_postgres
):
    members = table(postgres_url, "members")
    frozen, dead, heir = (open_postgres(lease="1h") for _ in range(3))
    for shard, (label, store) in enumerate({"frozen": frozen, "dead": dead}.items()):
        store.acquire(shard)
        store.renew(label)
    ((backend,),) = postgres.sql(f"SELECT backend FROM {members} WHERE label = 'dead'")
    postgres.sql(f"SELECT pg_terminate_backend({backend})")
    wait_for(lambda: not postgres.sql(f"SELECT 1 FROM pg_stat_activity WHERE pid = {backend}"))
    # It may be alive, and not know. Until the short lease is over it answers from its memory.
    assert heir.acquire(1) is None
    assert postgres.sql(f"SELECT short_lease::text FROM {members} WHERE label = 'dead'") == [
        ("00:06:00",)
    ]
    postgres.sql(f"UPDATE {members} SET short_lease = '0'")
    assert (heir.acquire(0), heir.acquire(1)) == (None, 2)


def test_a_new_owner_waits_for_the_former_ones_running_commit(
    postgres, postgres_url, open_postgres
):
    former, other = open_postgres(lease="100ms"), open_postgres()
    commit = Commit(epochs={0: former.acquire(0)}, posts=[(0, b"m")])
    wait_for(lambda: not other.is_owned(0))
    with ThreadPoolExecutor() as pool, posts_held_up(postgres, postgres_url):
        pool.submit(former.commit, commit)
        await_blocked(postgres, 1)
        taking = pool.submit(lambda: (other.acquire(0), messages(other)))
        await_blocked(postgres, 2)
        assert other.renew("not held up") == {}
    assert taking.result() == (2, [b"m"])


def test_a_lease_renewed_while_the_servers_clock_was_ahead_runs_out(
    postgres, postgres_url, open_postgres
):
    dead, heir = open_postgres(lease="1s"), open_postgres()
    dead.acquire(0)
    schema = postgres_url.rpartition("=")[2]
    postgres.sql(f"UPDATE {schema}.members SET renewed = now() + '1 year'")
    assert wait_for(lambda: heir.acquire(0)) == 2


def test_of_two_writers_creating_one_id_the_second_is_told(postgres, postgres_url, open_postgres):
    store = open_postgres()
    with ThreadPoolExecutor() as pool, posts_held_up(postgres, postgres_url):
        pool.submit(store.commit, Commit(appends=[append(1, 0, 1)], posts=[(0, b"m")]))
        await_blocked(postgres, 1)
        rival = append(2, 0, 1)._replace(workflow_id="w1")
        second = pool.submit(store.commit, Commit(appends=[rival]))
        await_blocked(postgres, 2)
    assert isinstance(second.exception(), IdTaken)


def test_a_commit_that_is_a_deadlocks_victim_is_made_again(postgres, postgres_url, open_postgres):
    store = open_postgres()
    with ThreadPoolExecutor() as pool, postgres.connect() as rival, rival.transaction():
        # Whoever looks for the deadlock first is its victim.
        rival.execute("SET deadlock_timeout = '1h'")
        rival.execute(f"LOCK {table(postgres_url, 'inbox')} IN SHARE MODE")
        with postgres.connect() as gate, gate.transaction():
            gate.execute(f"LOCK {table(postgres_url, 'entries')} IN SHARE MODE")
            commit = Commit(appends=[append(1, 0, 1)], rows={b"k": b"v"}, posts=[(0, b"m")])
            committing = pool.submit(store.commit, commit)
            await_blocked(postgres, 1)
            crossing = pool.submit(rival.execute, f"LOCK {table(postgres_url, 'heads')}")
            await_blocked(postgres, 2)
        crossing.result()
    committing.result()
    assert (store.head("w1").last_seq, messages(store)) == (1, [b"m"])


@pytest.mark.parametrize(("asked", "used"), [("off", "on"), ("remote_apply", "remote_apply")])
def test_commits_are_synchronous_whatever_is_asked(
    postgres, postgres_url, open_postgres, asked, used
):
    store = open_postgres(f"{postgres_url}&options=-c%20synchronous_commit%3D{asked}")
    inbox = table(postgres_url, "inbox")
    postgres.sql(f"ALTER TABLE {inbox} ADD mode text DEFAULT current_setting('synchronous_commit')")
    store.commit(Commit(posts=[(0, b"m")]))
    assert postgres.sql(f"SELECT mode FROM {inbox}") == [(used,)]


def test_a_commit_that_no_standby_has_confirmed_is_in_doubt(own_postgres, open_postgres):
    url = own_postgres.new_url()
    open_postgres(url)
    own_postgres.settings["synchronous_standby_names"] = "absent"
    own_postgres.restart()
    store = open_postgres(f"{url}&options=-c%20statement_timeout%3D1s")
    with pytest.raises(CommitInDoubt):
        store.commit(Commit(posts=[(0, b"m")]))


@pytest.mark.parametrize("ending", [signal.SIGSTOP, signal.SIGKILL])
def test_a_silenced_writer_loses_its_shard_and_is_swept(
    postgres, postgres_url, open_postgres, spawn, ending
):
    script = """epochs = {0: store.acquire(0)}
while True: store.commit(Commit(epochs=epochs, rows={b"k": bytes(50_000)}))"""
    store = open_postgres()
    writer = spawn(OPEN + script, f"{postgres_url}&aion_lease=100ms")
    wait_for(lambda: store.scan(b"a", b"z", 1))
    writer.send_signal(ending)
    store.commit(Commit(epochs={0: wait_for(lambda: store.acquire(0))}, rows={b"k": None}))
    store.renew("heir")
    assert postgres.sql(f"SELECT label FROM {table(postgres_url, 'members')}") == [("heir",)]


def test_a_forked_child_cannot_use_the_handle_or_harm_it(postgres_url, spawn):
    script = """store.acquire(0)
if os.fork() == 0:
    try: store.head("w")
    except StoreError as error: print("forked" in str(error))
    store.close(); sys.exit()
os.wait(); print(store.renew("parent")); store.close()"""
    assert output_of(spawn(OPEN + script, postgres_url)) == ["True", "{0: 1}"]


def test_batched_reads_keep_their_order(open_postgres):
    store = open_postgres()
    odd = append(1, 0, 1)._replace(workflow_id="\0s")
    store.commit(Commit(appends=[odd], posts=[(9, b"a"), (2, b"b"), (3, b"c"), (9, b"d")]))
    assert [head and head.stream for head in store.heads(["x", "\0s", ""])] == [
        None,
        odd.stream,
        None,
    ]
    assert [mail.message for mail in store.inboxes({2, 9}, 9)] == [b"a", b"b", b"d"]
    assert [mail.message for mail in store.inboxes({2, 9}, 1)] == [b"a"]


def test_another_handles_post_gives_a_hint(open_postgres):
    hints = threading.Semaphore(0)
    open_postgres().listen(hints.release)
    assert hints.acquire(timeout=30)
    open_postgres().commit(Commit(posts=[(0, b"m")]))
    assert hints.acquire(timeout=30)


@pytest.mark.parametrize("delivers", [True, False])
def test_a_commit_on_a_cut_connection_is_made_once(proxied, delivers):
    proxy, store = proxied(delivers=delivers)
    store.commit(Commit(appends=[append(1, 0, 1)], posts=[(0, MARK)]))
    assert proxy.has_cut.is_set()
    assert messages(store) == [MARK]


def test_a_cut_commit_that_is_still_running_is_made_once(postgres, postgres_url, proxied):
    _, store = proxied(delivers=True)
    with ThreadPoolExecutor() as pool, posts_held_up(postgres, postgres_url):
        committing = pool.submit(store.commit, Commit(posts=[(0, MARK)]))
        await_blocked(postgres, 2)
    # Under load the wait above can outlast the store's.
    assert isinstance(committing.exception(), CommitInDoubt | None)
    assert messages(store) == [MARK]


def test_a_large_commit_to_a_session_that_has_stopped_reading_is_made_on_another(
    postgres, postgres_url, open_postgres, monkeypatch
):
    monkeypatch.setattr("aion_actors.stores.postgres.pieces._VALUE_BYTES", 16 * 1024 * 1024)
    keys = "application_name=deaf&tcp_user_timeout=0&options=-c%20statement_timeout%3D2s"
    store = open_postgres(f"{postgres_url}&{keys}")
    store.commit(Commit(posts=[(0, b"first")]))
    [(pid,)] = postgres.sql(
        "SELECT pid FROM pg_stat_activity WHERE application_name = 'deaf' AND query LIKE 'CALL%'"
    )
    large = bytes(16 * 1024 * 1024)
    os.kill(pid, signal.SIGSTOP)
    try:
        store.commit(Commit(posts=[(0, large)]))
    finally:
        os.kill(pid, signal.SIGCONT)
    assert messages(store) == [b"first", large]


def test_a_commit_with_too_many_keys_for_the_server_is_refused_unsent(open_postgres, monkeypatch):
    store = open_postgres()
    monkeypatch.setattr("aion_actors.stores.postgres.commits._MAX_BYTES", 1000)
    with pytest.raises(StoreError, match="over PostgreSQL's limit"):
        store.commit(Commit(rows={b"%d" % n: b"" for n in range(200)}, posts=[(0, b"m")]))
    assert messages(store) == []


def test_a_commit_whose_fate_cannot_be_learnt_is_in_doubt(proxied):
    proxy, store = proxied(delivers=False, then_refuses=True)
    with pytest.raises(CommitInDoubt):
        store.commit(Commit(posts=[(0, MARK)]))
    proxy.refusing = False
    assert messages(store) == []


def test_data_and_leases_outlast_a_crash_of_the_server(own_postgres, open_postgres):
    url = own_postgres.new_url()
    store, other = open_postgres(url, lease="1h"), open_postgres(url)
    store.commit(Commit(epochs={0: store.acquire(0)}, posts=[(0, b"m")]))
    own_postgres.sql(f"UPDATE {table(url, 'members')} SET renewed = now() - interval '1 day'")
    own_postgres.stop(immediate=True)
    with pytest.raises(StoreError) as failure:
        store.commit(Commit(posts=[(0, b"never")]))
    assert failure.type is StoreError
    own_postgres.start()
    assert (other.acquire(0), store.renew("back"), messages(other)) == (None, {0: 1}, [b"m"])


def test_a_frozen_listener_is_cut_off_once_its_socket_is_full(
    postgres, postgres_url, open_postgres, spawn
):
    store = open_postgres(postgres_url, lease="100ms")
    script = "store.listen(print); signal.pause()"
    frozen = spawn(OPEN + script, postgres_url)
    frozen.stdout.readline()
    frozen.send_signal(signal.SIGSTOP)
    [(pid, query)] = postgres.sql(
        "SELECT pid, query FROM pg_stat_activity WHERE query LIKE 'LISTEN%' "
        "ORDER BY backend_start DESC LIMIT 1"
    )
    flood = "SELECT pg_notify(%s, n || repeat('x', 7000)) FROM generate_series(1, 300) AS n"

    def is_cut_off():
        postgres.sql(flood, [query.split()[1]])
        store.renew("awake")
        return not postgres.sql("SELECT 1 FROM pg_stat_activity WHERE pid = %s", [pid])

    wait_for(is_cut_off)


def test_commits_and_reads_use_indexes_though_planned_on_empty_tables(
    postgres, postgres_url, open_postgres
):
    store = open_postgres(f"{postgres_url}&application_name=planned")
    names = [table(postgres_url, name) for name in ("heads", "chunks", "entries", "inbox")]
    postgres.sql(f"VACUUM ANALYZE {', '.join(names)}")
    many = range(100, 3100)
    for number in range(20):
        store.commit(Commit(appends=[append(number, 0, 1)], posts=[(0, b"m")]))
        store.commit(
            Commit(
                removals=[f"w{number - 1}"],
                appends=[append(number, 1, 2)],
                trims=[(store.head(f"w{number}").stream, 2)],
                rows={b"%d" % number: b"v", b"%d" % (number - 1): None},
                consumed=[mail[:2] for mail in store.inboxes([0], 1)],
            )
        )
        if number == 0:
            rows, posts = {b"k%d" % n: b"v" for n in many}, [(1, b"m")] * len(many)
            store.commit(Commit(appends=[append(n, 0, 1) for n in many], rows=rows, posts=posts))
    store.close()
    sessions = "SELECT 1 FROM pg_stat_activity WHERE application_name = 'planned'"
    wait_for(lambda: not postgres.sql(sessions))
    counts = (
        "SELECT sum(n_tup_ins), sum(seq_tup_read + idx_tup_fetch) FROM pg_stat_user_tables "
        "WHERE relid = ANY (%s::regclass[])"
    )
    wait_for(lambda: postgres.sql(counts, [names])[0][0] > 4 * len(many))
    assert postgres.sql(counts, [names])[0][1] < len(many)
