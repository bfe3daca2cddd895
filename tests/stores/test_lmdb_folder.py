"""Creating an LMDB store, and what is refused in place of one."""

from __future__ import annotations

import itertools
import mmap
import os
import random
import shutil
import signal
import tempfile
from pathlib import Path

import lmdb
import pytest

from aion_actors.model.errors import StoreDamaged, StoreError
from aion_actors.stores.contract import Commit
from aion_actors.stores.lmdb import LmdbStore
from aion_actors.stores.opening import verify_store
from tests.stores.helpers import all_rows, output_of

ROWS = {b"%d" % number: bytes(1000) for number in range(200)}


@pytest.fixture
def data_file(open_lmdb, folder):
    """The data file of a closed store that holds `ROWS`."""
    store = open_lmdb()
    store.commit(Commit(rows=ROWS))
    store.close()
    return folder / "data.mdb"


def assert_refused_untouched(path, error, words, **options):
    def snapshot():
        return {found: found.is_file() and found.read_bytes() for found in path.parent.rglob("*")}

    before = snapshot()
    with pytest.raises(StoreError, match=words) as refusal:
        LmdbStore(path, **options)
    assert refusal.type is error
    assert str(path) in str(refusal.value)
    assert snapshot() == before


def test_creation_syncs_the_new_files_and_folders(open_lmdb, folder, monkeypatch):
    synced, fsync = set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: (synced.add(os.fstat(file).st_ino), fsync(file)))
    path = folder / "nested"
    open_lmdb(path)
    for made in (path / "data.mdb", path / "aion-format", path, folder, folder.parent):
        assert made.stat().st_ino in synced


@pytest.mark.skipif(not os.path.ismount("/dev/shm"), reason="it needs a second file system")
def test_opening_waits_for_no_other_file_system(monkeypatch):
    devices = set()
    monkeypatch.setattr(os, "fsync", lambda file: devices.add(os.fstat(file).st_dev))
    with tempfile.TemporaryDirectory(dir="/dev/shm") as path:
        LmdbStore(path).close()
        assert devices == {Path(path).stat().st_dev}


def test_a_kill_at_each_step_of_creation_leaves_what_the_next_open_finishes(
    open_lmdb, spawn, folder
):
    script = """
        import itertools
        steps = itertools.count()

        def die_at_step(event, arguments):
            on_disk = event in ("open", "os.mkdir", "os.remove", "os.rename")
            if on_disk and str(arguments[0]).startswith(path) and next(steps) == int(sys.argv[2]):
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(die_at_step)
        LmdbStore(path)
        """
    for step in itertools.count():
        if (status := spawn(script, step).wait()) == 0:
            break
        assert status == -signal.SIGKILL
        store = open_lmdb()
        assert store.acquire(0) == 1
        store.close()
        assert not list(folder.glob("*.new"))
        shutil.rmtree(folder)
    assert step > 8


def test_half_written_new_files_are_written_again(open_lmdb, folder):
    folder.mkdir()
    (folder / "aion-data.new").write_bytes(b"half")
    (folder / "aion-format.new").write_bytes(b"aion-act")
    assert open_lmdb().acquire(0) == 1


def test_litter_does_not_stop_a_folder_from_becoming_a_store(open_lmdb, folder):
    (folder / "lost+found").mkdir(parents=True)
    (folder / ".DS_Store").touch()
    (folder / ".gitkeep").touch()
    assert open_lmdb().acquire(0) == 1


def test_a_compacted_copy_with_the_format_file_is_a_store(open_lmdb, data_file, folder, tmp_path):
    backup = tmp_path / "backup"
    backup.mkdir()
    with lmdb.open(str(folder)) as environment:
        environment.copy(str(backup), compact=True)
    shutil.copy(folder / "aion-format", backup)
    assert all_rows(open_lmdb(backup, create=False)) == ROWS


def test_a_file_is_refused(folder):
    folder.write_text("notes")
    assert_refused_untouched(folder, StoreError, "is a file")
    assert_refused_untouched(folder / "inside", StoreError, "cannot open")


def test_a_folder_with_other_contents_is_refused(folder):
    folder.mkdir()
    (folder / "notes.txt").write_text("notes")
    assert_refused_untouched(folder, StoreError, r"not empty.*notes\.txt")


@pytest.mark.parametrize("lib_version", [0, 1])
def test_another_programs_database_is_refused(folder, lib_version):
    with lmdb.open(str(folder), lib_version=lib_version) as other, other.begin(write=True) as txn:
        txn.put(b"theirs", b"v")
    assert_refused_untouched(folder, StoreError, "not an aion-actors store")


def test_a_missing_or_empty_folder_is_refused_unless_creating(folder):
    assert_refused_untouched(folder, StoreError, "no store", create=False)
    folder.mkdir()
    assert_refused_untouched(folder, StoreError, "no store", create=False)


def test_an_unwritable_place_is_refused(spawn, folder):
    folder.mkdir(mode=0o555)
    script = """
        if os.geteuid() == 0:
            os.seteuid(65534)  # Permissions do not bind root.
        try:
            LmdbStore(path)
        except StoreError as error:
            print(error)
        """
    [error] = output_of(spawn(script))
    assert str(folder) in error
    assert "Permission denied" in error
    assert not list(folder.iterdir())


def test_a_newer_format_is_refused(data_file, folder):
    (folder / "aion-format").write_text("aion-actors store format 3\n")
    assert_refused_untouched(folder, StoreError, "format 3.*upgrade")


def test_a_garbled_format_file_is_damage(data_file, folder):
    (folder / "aion-format").write_bytes(b"\xff")
    assert_refused_untouched(folder, StoreDamaged, "format version")


def test_a_lost_data_file_is_damage_and_not_a_new_store(data_file, folder):
    data_file.unlink()
    assert_refused_untouched(folder, StoreDamaged, "lost its data.mdb")


def test_a_garbage_data_file_is_damage(data_file, folder):
    data_file.write_bytes(random.Random(0).randbytes(100_000))
    assert_refused_untouched(folder, StoreDamaged, "not an LMDB")


def test_a_data_file_without_the_tables_is_damage(data_file, folder):
    data_file.unlink()
    lmdb.open(str(folder), lib_version=0).close()
    with pytest.raises(StoreDamaged, match="backup"):
        LmdbStore(folder)


@pytest.mark.parametrize("kept", [0, 100, mmap.PAGESIZE, 2 * mmap.PAGESIZE, 100_000, -1])
def test_a_truncated_data_file_is_damage(data_file, folder, kept):
    data_file.write_bytes(data_file.read_bytes()[:kept])
    assert_refused_untouched(folder, StoreDamaged, "cut short")


def test_a_file_that_lacks_only_free_pages_is_sound(open_lmdb, data_file, folder):
    with lmdb.open(str(folder), max_dbs=6) as environment:
        rows = environment.open_db(b"rows2")
        for _ in range(5):
            with environment.begin(rows, write=True) as txn:
                txn.put(b"0", txn.get(b"0"))
        with environment.begin(rows, write=True) as txn:
            txn.put(b"passing", bytes(2**22))
            txn.delete(b"passing")
        claimed_bytes = (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]
    assert data_file.stat().st_size < claimed_bytes
    verify_store(folder)
    assert all_rows(open_lmdb()) == ROWS
