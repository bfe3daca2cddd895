"""What every back end must do. A new one adds a ``<name>_opener`` fixture and its name below."""

from __future__ import annotations

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import attrs
import pytest

from aion_actors.model.errors import IdTaken, ShardLost, StoreConflict, StoreError
from aion_actors.stores.contract import Chunk, Commit, Head
from aion_actors.stores.keyring import Keyring, generate_key
from aion_actors.stores.memory import MemoryStore
from aion_actors.stores.sealed import SealedStore
from tests.stores.bouncer import bouncer
from tests.stores.helpers import PLENTY, all_rows, append, stream
from tests.stores.model import Model


@pytest.fixture
def memory_opener():
    return MemoryStore().reopen


@pytest.fixture
def lmdb_opener(open_lmdb):
    return lambda: open_lmdb(initial_map_bytes=1)


@pytest.fixture
def postgres_opener(open_postgres):
    return open_postgres


@pytest.fixture
def pooled_postgres_opener(postgres, postgres_url, open_postgres):
    with bouncer(postgres, server_round_robin=1) as pooler:
        yield lambda: open_postgres(postgres_url.replace(postgres.url, pooler))


@pytest.fixture
def sealed_opener(lmdb_opener):
    keyring = Keyring([generate_key()])
    return lambda: SealedStore(lmdb_opener(), keyring, for_engine=True)


@pytest.fixture(
    params=[
        "memory",
        "sealed",
        "lmdb",
        "postgres",
        pytest.param("pooled_postgres", marks=[pytest.mark.postgres, pytest.mark.slow]),
    ]
)
def open_handle(request):
    """Opens another handle on the test's one store."""
    return request.getfixturevalue(f"{request.param}_opener")


@pytest.fixture
def store(open_handle):
    return open_handle()


def contents(store):
    return (
        [store.head(f"w{number}") for number in range(4)],
        [store.chunks(stream(number), 1, PLENTY) for number in range(4)],
        all_rows(store),
        store.inbox(0, PLENTY),
    )


def test_a_new_store_is_empty(store):
    assert contents(store) == ([None] * 4, [[]] * 4, {}, [])
    assert store.scan(b"", b"z", 1, reverse=True) == []


def test_appends_add_chunks_and_replace_the_head(store):
    store.commit(Commit(appends=[append(1, 0, 2, b"ab", b"first")]))
    store.commit(Commit(appends=[append(1, 2, 3, b"c", b"second")]))
    assert store.head("w1") == Head(stream(1), 3, b"second")
    assert store.chunks(stream(1), 1, PLENTY) == [Chunk(2, b"ab"), Chunk(3, b"c")]


def test_an_append_without_events_changes_only_the_summary(store):
    store.commit(Commit(appends=[append(1, 0, 1, b"a")]))
    store.commit(Commit(appends=[append(1, 1, 1, b"", b"new")]))
    assert store.head("w1") == Head(stream(1), 1, b"new")
    assert store.chunks(stream(1), 1, PLENTY) == [Chunk(1, b"a")]


@pytest.mark.parametrize(
    ("from_seq", "max_bytes", "ends"),
    [
        (-1, PLENTY, [2, 4, 6]),
        (3, PLENTY, [4, 6]),
        (4, PLENTY, [4, 6]),
        (7, PLENTY, []),
        (2**70, PLENTY, []),
        (1, 0, [2]),
        (1, 10, [2]),
        (1, 11, [2, 4]),
    ],
)
def test_chunks_run_from_a_sequence_number_to_a_size(store, from_seq, max_bytes, ends):
    for seq in (0, 2, 4):
        store.commit(Commit(appends=[append(n, seq, seq + 2, bytes(10)) for n in range(3)]))
    assert [chunk.last_seq for chunk in store.chunks(stream(1), from_seq, max_bytes)] == ends


def test_trims_and_removals_of_long_streams_spare_their_neighbours(store):
    for seq in range(60):
        store.commit(Commit(appends=[append(n, seq, seq + 1, bytes(900)) for n in range(4)]))
    store.commit(Commit(removals=["w1", "unknown"], trims=[(stream(2), 51), (stream(3), 99)]))
    heads, chunks, _, _ = contents(store)
    assert [head and head.last_seq for head in heads] == [60, None, 60, 60]
    assert [len(found) for found in chunks] == [60, 0, 10, 0]


def test_an_id_can_be_freed_and_taken_in_one_commit(store):
    store.commit(Commit(appends=[append(1, 0, 5)]))
    store.commit(Commit(removals=["w1"], appends=[append(2, 0, 1)._replace(workflow_id="w1")]))
    assert store.head("w1").stream == stream(2)
    assert store.chunks(stream(1), 1, PLENTY) == []


@pytest.mark.parametrize(
    "workflow_id", ["", "x" * 600, "\ud800"], ids=["empty", "long", "surrogate"]
)
def test_an_id_that_cannot_be_stored_is_unknown(store, workflow_id):
    store.commit(Commit(removals=[workflow_id]))
    assert store.head(workflow_id) is None


def test_the_longest_keys_and_empty_values_are_kept(store):
    longest, key = "é" * 200, b"k" * 500
    store.commit(
        Commit(appends=[append(1, 0, 1, b"", b"")._replace(workflow_id=longest)], rows={key: b""})
    )
    assert store.head(longest) == Head(stream(1), 1, b"")
    assert store.scan(key, key * 2, 1) == [(key, b"")]
    assert store.scan(key, key * 2, 1, reverse=True) == [(key, b"")]
    assert store.scan(key * 2, b"z", 1) == []


@pytest.mark.parametrize(
    ("start", "stop", "keys"),
    [
        (b"", b"z", b"bdf"),
        (b"b", b"f", b"bd"),
        (b"c", b"g", b"df"),
        (b"", b"b", b""),
        (b"g", b"z", b""),
        (b"f", b"b", b""),
        (b"", b"", b""),
    ],
)
@pytest.mark.parametrize("limit", [0, 1, PLENTY])
def test_a_scan_includes_its_start_and_not_its_stop(store, start, stop, keys, limit):
    store.commit(Commit(rows={b"f": b"v", b"b": b"v", b"d": b"v", b"absent": None}))
    rows = [(bytes([key]), b"v") for key in keys]
    assert store.scan(start, stop, limit) == rows[:limit]
    assert store.scan(start, stop, limit, reverse=True) == rows[::-1][:limit]


def test_the_inbox_is_in_order_and_never_reuses_a_position(store, open_handle):
    store.commit(Commit(posts=[(0, b"a"), (0, b"b")]))
    first = store.inbox(0, 10)
    assert [message for _, message in first] == [b"a", b"b"]
    assert store.inbox(0, 1) == first[:1]
    store.commit(Commit(consumed=[(0, position) for position, _ in first]))
    store.close()
    store = open_handle()
    store.commit(Commit(posts=[(0, b"c")]))
    [(position, _)] = store.inbox(0, 10)
    assert position > first[-1][0]


def test_a_page_of_the_inbox_ends_with_the_message_that_fills_it(store):
    store.commit(Commit(posts=[(0, b"a"), (0, b"b" * 2**21), (0, b"c")]))
    sizes = (0, 1, 2, 2**21 + 1, 2**21 + 2)
    assert [len(store.inbox(0, 10, size)) for size in sizes] == [1, 1, 2, 2, 3]


REFUSALS = {
    "wrong epoch": (ShardLost, {"epochs": {0: 99}}),
    "behind the stream": (StoreConflict, {"appends": [append(1, 1, 3)]}),
    "ahead of the stream": (StoreConflict, {"appends": [append(1, 3, 4)]}),
    "no such stream": (StoreConflict, {"appends": [append(3, 1, 2)]}),
    "removed stream": (StoreConflict, {"appends": [append(0, 1, 2)]}),
    "id taken": (IdTaken, {"appends": [append(3, 0, 1)._replace(workflow_id="w1")]}),
    "id taken twice": (IdTaken, {"appends": [append(3, 0, 1)._replace(workflow_id="w2")]}),
    "stream taken": (StoreConflict, {"appends": [append(1, 0, 1)._replace(workflow_id="w3")]}),
    "message gone": (StoreConflict, {"consumed": [(0, 10**6)]}),
    "two appends": (StoreError, {"appends": [append(2, 1, 2)]}),
    "backwards": (StoreError, {"appends": [append(1, 2, 1)]}),
    "short stream key": (StoreError, {"appends": [append(3, 0, 1)._replace(stream=b"s")]}),
    "empty id": (StoreError, {"appends": [append(3, 0, 1)._replace(workflow_id="")]}),
    "empty row key": (StoreError, {"rows": {b"": b"v"}}),
    "long row key": (StoreError, {"rows": {bytes(501): b"v"}}),
    "no such shard": (StoreError, {"posts": [(10**6, b"m")]}),
}


@pytest.mark.parametrize(("error", "fault"), REFUSALS.values(), ids=REFUSALS)
def test_a_refused_commit_changes_nothing(store, error, fault):
    store.commit(Commit(appends=[append(0, 0, 1), append(1, 0, 2)], rows={b"old": b"v"}))
    before = contents(store)
    sound = Commit(
        removals=["w0"],
        appends=[append(2, 0, 1)],
        trims=[(stream(1), 9)],
        rows={b"old": None, b"new": b"v"},
        posts=[(0, b"m")],
    )
    faulty = attrs.evolve(sound, **fault | {"appends": sound.appends + fault.get("appends", [])})
    with pytest.raises(StoreError) as refusal:
        store.commit(faulty)
    assert refusal.type is error
    assert contents(store) == before
    store.commit(sound)


@pytest.mark.parametrize("end", [lambda store: store.release(0), lambda store: store.close()])
def test_a_shard_has_one_owner_until_it_lets_go(store, open_handle, end):
    other = open_handle()
    epoch = store.acquire(0)
    other.release(0)
    open_handle().close()
    assert (store.acquire(0), other.acquire(0)) == (None, None)
    end(store)
    assert other.acquire(0) > epoch


@pytest.mark.parametrize("end", [lambda store: store.release(0), lambda store: store.close()])
def test_every_handle_sees_whether_a_shard_is_owned(store, open_handle, end):
    other = open_handle()
    assert not other.is_owned(0)
    store.acquire(0)
    assert other.acquire(0) is None
    other.release(0)
    assert [handle.is_owned(0) for handle in (store, other, store)] == [True] * 3
    end(store)
    assert not other.is_owned(0)
    with pytest.raises(StoreError, match="no shard"):
        other.is_owned(other.shard_count)


def test_asking_whether_a_shard_is_owned_never_makes_acquire_fail(store, open_handle):
    other, done = open_handle(), threading.Event()

    def ask():
        while not done.wait(0.00001):
            other.is_owned(0)

    with ThreadPoolExecutor() as pool:
        askers = [pool.submit(ask) for _ in range(2)]
        try:
            for epoch in range(1, 200):
                assert store.acquire(0) == epoch
                store.release(0)
        finally:
            done.set()
        for asker in askers:
            asker.result()


@pytest.mark.parametrize("rows", [{}, {b"k": b"v"}])
def test_a_new_owner_fences_off_the_former_one(store, open_handle, rows):
    former = store.acquire(0)
    store.release(0)
    other = open_handle()
    other.commit(Commit(epochs={0: other.acquire(0)}, rows=rows))
    with pytest.raises(StoreConflict, match="epoch"):
        store.commit(Commit(epochs={0: former}, rows=rows))


def test_data_and_epochs_outlast_every_handle(store, open_handle):
    epoch = store.acquire(0)
    store.commit(Commit(appends=[append(1, 0, 1)], rows={b"k": b"v"}, posts=[(0, b"m")]))
    before = contents(store)
    store.close()
    store = open_handle()
    assert contents(store) == before
    assert store.acquire(0) > epoch


def test_a_closed_handle_refuses_everything_but_close(store, open_handle, tmp_path):
    other = open_handle()
    store.close()
    store.close()
    for call in (
        lambda: store.acquire(0),
        lambda: store.release(0),
        lambda: store.is_owned(0),
        lambda: store.backup(tmp_path / "backup"),
        lambda: store.commit(Commit()),
        lambda: store.head("w1"),
        lambda: store.chunks(stream(1), 1, 1),
        lambda: store.scan(b"a", b"b", 1),
        lambda: store.inbox(0, 1),
    ):
        with pytest.raises(StoreError, match="closed"):
            call()
    assert other.head("w1") is None


def test_racing_writers_never_share_a_sequence_number(store):
    store.commit(Commit(appends=[append(1, 0, 1)]))

    def write(_):
        wins = 0
        while (seq := store.head("w1").last_seq) < 50:
            with suppress(StoreConflict):
                store.commit(Commit(appends=[append(1, seq, seq + 1)]))
                wins += 1
        return wins

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(write, range(4))) == 49


def test_readers_see_whole_commits_until_the_store_closes_under_them(store):
    """The values grow to some two hundred times the size of an LMDB store's first map."""
    reading = threading.Barrier(4)

    def read():
        reading.wait()
        with pytest.raises(StoreError, match="closed"):
            while True:
                assert len({value for _, value in store.scan(b"a", b"c", 2)}) <= 1

    with ThreadPoolExecutor(3) as pool:
        readers = [pool.submit(read) for _ in range(3)]
        reading.wait()
        try:
            for number in range(12):
                value = bytes([number]) * 5000
                store.commit(Commit(rows={b"a": value, b"z%d" % number: bytes(2**20), b"b": value}))
                with pytest.raises(StoreConflict):
                    store.commit(Commit(rows={b"a": b"refused"}, consumed=[(0, 1)]))
        finally:
            store.close()
        for reader in readers:
            reader.result()


def random_key(rng):
    return bytes(rng.choices(b"\x00a\xff", k=rng.randint(1, 3)))


def random_commit(rng, model, positions):
    def some(values):
        return rng.choices(values, k=rng.choice([0, 0, 1, 2])) if values else []

    def value():
        return rng.randbytes(rng.choice([0, 5, 700, 9000]))

    commit = Commit(
        epochs={0: model.epoch + (rng.random() < 0.05)},
        removals=[f"w{rng.randrange(8)}"] if rng.random() < 0.2 else [],
        trims=[(stream(number), rng.randrange(20)) for number in some(range(8))],
        rows={random_key(rng): rng.choice([None, value()]) for _ in range(rng.randrange(6))},
        consumed=[(0, position + (rng.random() < 0.1)) for position in some(positions)],
        posts=[(0, value()) for _ in some([None])],
    )
    for number in rng.sample(range(6), rng.randrange(3)):
        head = model.heads.get(stream(number))
        seq = rng.randrange(3) if rng.random() < 0.1 else head.last_seq if head else 0
        commit.appends.append(append(number, seq, seq + rng.randrange(4), value(), value()))
    return commit


@pytest.mark.parametrize("seed", range(5))
def test_random_commits_agree_with_a_plain_model(store, open_handle, seed):
    rng = random.Random(seed)
    model = Model(store.acquire(0))
    positions = []
    for _ in range(150):
        commit = random_commit(rng, model, positions)
        try:
            model = model.after(commit, positions)
        except StoreConflict:
            with pytest.raises(StoreConflict):
                store.commit(commit)
        else:
            store.commit(commit)
        if rng.random() < 0.2:
            store.close()
            store = open_handle()
            model.epoch = store.acquire(0)

        for number in range(6):
            assert store.head(f"w{number}") == model.head(f"w{number}")
            query = stream(number), rng.randrange(12), rng.choice([0, 705, PLENTY])
            assert store.chunks(*query) == model.chunks(*query)
        for reverse in (False, True):
            query = random_key(rng), random_key(rng), rng.randrange(8)
            assert store.scan(*query, reverse=reverse) == model.scan(*query, reverse=reverse)
        assert all_rows(store) == model.rows
        inbox = store.inbox(0, PLENTY)
        assert [message for _, message in inbox] == model.messages
        positions = [position for position, _ in inbox]
