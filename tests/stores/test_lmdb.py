"""An LMDB store in use: among other handles, other processes and failures."""

from __future__ import annotations

import sys
import zlib

import lmdb
import pytest

from aion_actors.stores.contract import Commit
from tests.stores.helpers import all_rows, append, output_of, stream

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")


def test_the_layout_is_the_documented_one(open_lmdb, folder):
    store = open_lmdb()
    store.acquire(0)
    store.commit(Commit(appends=[append(7, 0, 2)], rows={b"k": b"v"}, posts=[(0, b"m")]))
    store.close()
    with lmdb.open(str(folder), max_dbs=6) as environment, environment.begin(write=True) as txn:
        found = {
            name: dict(iter(txn.cursor(environment.open_db(name, txn=txn))))
            for name, _ in list(txn.cursor())
        }
    one, two = (1).to_bytes(8, "big"), (2).to_bytes(8, "big")
    expected = {
        b"ids": {b"w7": stream(7)},
        b"heads": {stream(7): two + b"summary"},
        b"chunks": {stream(7) + two: b"events"},
        b"rows": {b"k": b"v"},
        b"inbox": {one: b"m"},
        b"meta": {b"epoch": one, b"last_position": one},
    }
    for name, records in expected.items():
        for key, value in records.items():
            records[key] += zlib.crc32(name + key + value).to_bytes(4, "little")
    expected[b"rows2"], expected[b"meta2"] = expected.pop(b"rows"), expected.pop(b"meta")
    assert found == expected
    assert (folder / "aion-format").read_text() == "aion-actors store format 2\n"


def test_commits_are_synced(open_lmdb):
    flags = open_lmdb()._environment._lmdb.flags()
    assert (flags["sync"], flags["metasync"], flags["writemap"]) == (True, True, False)


def test_opening_and_empty_commits_write_nothing(open_lmdb, folder):
    store = open_lmdb()
    epoch = store.acquire(0)
    store.close()
    before = (folder / "data.mdb").read_bytes()
    open_lmdb().commit(Commit())
    open_lmdb().commit(Commit(epochs={0: epoch}))
    assert (folder / "data.mdb").read_bytes() == before


@pytest.mark.parametrize("first_to_close", [0, 1])
def test_handles_share_a_store_through_a_symlink(open_lmdb, folder, tmp_path, first_to_close):
    (tmp_path / "link").symlink_to(folder)
    handles = [open_lmdb(), open_lmdb(tmp_path / "link")]
    handles[first_to_close].commit(Commit(rows={b"a": b"1"}))
    handles.pop(first_to_close).close()
    handles[0].commit(Commit(rows={b"b": b"2"}))
    assert all_rows(handles[0]) == {b"a": b"1", b"b": b"2"}


def test_a_handle_outlasts_a_change_of_directory(open_lmdb, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = open_lmdb("relative")
    monkeypatch.chdir(tmp_path / "relative")
    assert store.acquire(0) == 1


@pytest.mark.parametrize("first_call", [all_rows, lambda store: store.acquire(0)])
def test_growth_by_another_process_is_adopted(open_lmdb, spawn, first_call):
    store = open_lmdb(initial_map_bytes=1)
    output_of(
        spawn("LmdbStore(path, initial_map_bytes=1).commit(Commit(rows={b'k': bytes(2**22)}))")
    )
    assert first_call(store)
    assert all_rows(store) == {b"k": bytes(2**22)}


def test_processes_that_create_and_grow_one_store_together_lose_nothing(open_lmdb, spawn):
    script = """
        print("ready"); input()
        for number in range(20):
            store = LmdbStore(path, initial_map_bytes=1)
            store.commit(Commit(posts=[(0, bytes(100_000))]))
            store.close()
        """
    writers = [spawn(script) for _ in range(4)]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        print(file=writer.stdin, flush=True)
    for writer in writers:
        output_of(writer)
    assert len(open_lmdb().inbox(0, 100)) == 80


def test_a_killed_writer_keeps_what_it_acknowledged_and_frees_the_shard(open_lmdb, spawn):
    store = open_lmdb(initial_map_bytes=1)
    writer = spawn("""
        import itertools
        store = LmdbStore(path, initial_map_bytes=1)
        epoch = store.acquire(0)
        for number in itertools.count():
            rows = {b"a%d" % number: bytes(5000), b"b%d" % number: b""}
            store.commit(Commit(epochs={0: epoch}, rows=rows))
            print(number)
        """)
    acknowledged = [writer.stdout.readline() for _ in range(50)]
    assert store.acquire(0) is None
    writer.kill()
    acknowledged += writer.stdout.readlines()
    writer.wait()
    assert store.acquire(0) == 2
    rows = all_rows(store)
    assert len(rows) // 2 >= len(acknowledged)
    assert set(rows) == {b"%c%d" % (half, n) for half in b"ab" for n in range(len(rows) // 2)}


@pytest.mark.parametrize(
    "start_child",
    [
        "os.fork() or (print('child'), sys.stdin.read(), os._exit(0))",
        "os.posix_spawn('/bin/sh', ['sh', '-c', 'echo child; cat'], {})",
    ],
    ids=["fork", "exec"],
)
def test_a_child_does_not_keep_its_dead_parent_the_owner(open_lmdb, spawn, start_child):
    owner = spawn(f"store = LmdbStore(path); store.acquire(0); {start_child}; signal.pause()")
    assert owner.stdout.readline() == "child\n"
    store = open_lmdb()
    assert store.acquire(0) is None
    owner.kill()
    owner.wait()
    assert store.acquire(0) == 2
    owner.communicate()  # The child ends with its input.


def test_a_forked_child_must_open_the_store_again_and_leaves_its_parent_alone(spawn):
    script = """
        import threading
        store = LmdbStore(path)
        epoch = store.acquire(0)
        done = threading.Event()

        def keep_busy():
            while not done.is_set():
                store.commit(Commit(epochs={0: epoch}, rows={b"k": b"v"}))
                store.head("w1")

        from concurrent.futures import ThreadPoolExecutor
        busy = ThreadPoolExecutor().submit(keep_busy)
        for _ in range(10):
            if os.fork() == 0:
                try:
                    store.head("w1")
                except StoreError as error:
                    store.close()
                    own = LmdbStore(path)
                    own.commit(Commit(posts=[(0, b"m")]))
                    print("forked" in str(error), own.acquire(0))
                finally:
                    os._exit(0)
            os.wait()
        done.set()
        busy.result()
        print(len(store.inbox(0, 100)))
        """
    assert output_of(spawn(script)) == ["True None"] * 10 + ["10"]


def test_opening_clears_the_reader_slots_of_dead_processes(open_lmdb, spawn):
    environment = open_lmdb()._environment._lmdb
    reader = spawn("import lmdb; txn = lmdb.open(path).begin(); print('reading'); input()")
    reader.stdout.readline()
    reader.kill()
    reader.wait()
    assert str(reader.pid) in environment.readers().split()
    output_of(spawn("LmdbStore(path).close()"))
    assert str(reader.pid) not in environment.readers().split()


@linux_only
@pytest.mark.parametrize(
    ("limit", "advice"),
    [
        ("resource.RLIMIT_FSIZE, 2**20", "free space"),
        ("resource.RLIMIT_AS, used + 2**23", "ulimit -v"),
    ],
    ids=["disk", "address space"],
)
def test_the_store_works_again_after_running_out_of_room(spawn, folder, limit, advice):
    script = f"""
        import resource
        store = LmdbStore(path, initial_map_bytes=2**24)
        large = Commit(rows={{b"large": bytes(2**25)}})
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        kind, most_bytes = {limit}
        former = resource.getrlimit(kind)
        resource.setrlimit(kind, (most_bytes, former[1]))
        try:
            store.commit(large)
        except StoreError as error:
            print(error)
        store.commit(Commit(rows={{b"small": b""}}))
        print(len(store.scan(b"a", b"z", 9)))
        resource.setrlimit(kind, former)
        store.commit(large)
        print(len(store.scan(b"a", b"z", 9)))
        """
    error, *row_counts = output_of(spawn(script))
    assert str(folder) in error
    assert advice in error
    assert row_counts == ["1", "2"]
