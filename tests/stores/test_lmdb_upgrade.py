"""Converting a folder from format 1, whose runs tests/saved resumes."""

import fcntl
import itertools
import shutil
import signal
from pathlib import Path

import pytest

import aion_actors as aion
from aion_actors.stores import lmdb_file
from aion_actors.stores.contract import LAST_OF_FORMAT_1, Commit
from tests.stores.helpers import all_rows, output_of
from tests.stores.pages import PAGE, Pages

SAVED = Path(__file__).parents[1] / "saved" / "format_1" / "store"
NEW_ROW = {b"\xffnew": b"row"}


def rows_once_converted(store):
    rows = all_rows(store)
    streams = [key[-16:] for key in rows if key.startswith(b"L")]
    streams += [store.head("\0" + key[1:].decode()).stream for key in rows if key.startswith(b"S")]
    return rows | {LAST_OF_FORMAT_1: max(streams)}


@pytest.fixture(autouse=True)
def saved_store(folder):
    shutil.copytree(SAVED, folder)


def format_of(folder):
    return int((folder / "aion-format").read_text().split()[-1])


def test_looking_at_a_store_or_backing_it_up_leaves_its_format(folder, tmp_path):
    with aion.Client(folder) as client:
        assert client.get("completed").result() == "done"
        client.backup(tmp_path / "backup")
    assert (format_of(folder), format_of(tmp_path / "backup")) == (1, 1)
    assert (folder / "data.mdb").read_bytes() == (SAVED / "data.mdb").read_bytes()


def test_a_query_that_finds_no_engine_leaves_the_format(folder):
    with aion.Client(folder) as client, pytest.raises(TimeoutError):
        client.get("parked").query("anything", timeout=0.01)
    assert format_of(folder) == 1


def test_a_client_does_not_convert_a_store_under_an_engine_of_the_earlier_release(folder):
    with aion.Client(folder) as client:
        parked = client.get("parked")
        with (folder / "alive.lock").open() as alive:
            fcntl.flock(alive, fcntl.LOCK_EX)  # As that engine does.
            assert parked.describe().status == "running"
            with pytest.raises(aion.StoreError, match="an engine of an earlier release"):
                parked.signal("anything")
        assert (folder / "data.mdb").read_bytes() == (SAVED / "data.mdb").read_bytes()
        parked.signal("anything")
    assert format_of(folder) == 2


def test_a_client_that_opened_format_1_writes_once_a_new_engine_has_the_store(open_lmdb, spawn):
    store = open_lmdb()
    owner = spawn("store = LmdbStore(path); print(store.acquire(0)); input()")
    assert owner.stdout.readline() == "2\n"
    store.commit(Commit(rows=NEW_ROW))
    assert all_rows(store).items() >= NEW_ROW.items()


def test_the_first_write_converts_it_under_another_reader(open_lmdb, spawn, folder):
    store = open_lmdb(initial_map_bytes=1)
    rows = rows_once_converted(store)
    output_of(spawn(f"LmdbStore(path, initial_map_bytes=1).commit(Commit(rows={NEW_ROW}))"))
    assert format_of(folder) == 2
    assert all_rows(store) == rows | NEW_ROW
    assert store.acquire(0) == 2


def test_a_process_that_has_the_tables_of_format_1_open_can_write_no_more(open_lmdb, spawn):
    earlier = spawn("""
        import lmdb
        environment = lmdb.open(path, max_dbs=6)
        tables = [environment.open_db(name, create=False) for name in (b"rows", b"meta")]
        print("open"); input()
        for table in tables:
            try:
                with environment.begin(table, write=True) as txn:
                    txn.put(b"key", b"value")
            except lmdb.BadDbiError:
                print("refused")
        """)
    earlier.stdout.readline()
    open_lmdb().acquire(0)
    assert earlier.communicate("\n")[0].split() == ["refused", "refused"]


@pytest.mark.slow
def test_a_kill_at_each_step_leaves_a_store_that_the_next_write_converts(open_lmdb, spawn, folder):
    script = """
        import itertools
        store, steps = LmdbStore(path), itertools.count()

        def die_at_step(frame, event, function):
            changes = ("putmulti", "drop", "__exit__", "fsync", "replace")
            is_step = event == "c_return" and function.__name__ in changes
            in_conversion = frame.f_code.co_name in ("rename_tables", "replace_file", "_sync")
            if is_step and in_conversion and next(steps) == int(sys.argv[2]):
                os.kill(os.getpid(), signal.SIGKILL)

        sys.setprofile(die_at_step)
        store.acquire(0)
        """
    store = open_lmdb()
    rows = rows_once_converted(store)
    for step in itertools.count():
        store.close()
        shutil.rmtree(folder)
        shutil.copytree(SAVED, folder)
        if (status := spawn(script, step).wait()) == 0:
            break
        assert status == -signal.SIGKILL
        store = open_lmdb()
        store.commit(Commit(rows=NEW_ROW))
        assert (format_of(folder), all_rows(store)) == (2, rows | NEW_ROW)
    assert step >= 6


def test_damaged_pages_are_not_copied_as_if_they_were_whole(open_lmdb, folder, monkeypatch):
    monkeypatch.setattr(lmdb_file, "SMALL_FILE_BYTES", 0)
    data = bytearray((folder / "data.mdb").read_bytes())
    data[Pages(data).leaves(b"rows")[-1] * PAGE + 12] -= 2
    (folder / "data.mdb").write_bytes(data)
    with pytest.raises(aion.StoreDamaged):
        open_lmdb().acquire(0)
    assert (format_of(folder), (folder / "data.mdb").read_bytes()) == (1, data)
