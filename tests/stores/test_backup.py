"""Backing up a store that is in use, and every way in which that can fail."""

from __future__ import annotations

import itertools
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import aion_actors as aion
from aion_actors.model.errors import StoreDamaged, StoreError
from aion_actors.stores import lmdb_survey
from aion_actors.stores.contract import Commit
from aion_actors.stores.memory import MemoryStore
from aion_actors.stores.opening import open_store, verify_store
from tests.engine.helpers import Collector, double
from tests.stores.helpers import PLENTY, all_rows, append, output_of, overwrite, stream
from tests.support import wait_for

ROWS = {b"%d" % number: b"%d." % number * 500 for number in range(300)}

# Stops the copying process inside its read transaction, until the test makes the file "go".
PAUSING = """
import pathlib, sys, time
sys.path[:] = sys.argv[3:]
from aion_actors.stores import lmdb_survey
copy, signs = lmdb_survey.Tables.copy, pathlib.Path(sys.argv[1]).parent

def pause(*arguments):
    (signs / "paused").symlink_to(str(lmdb_survey.os.getpid()))
    while not (signs / "go").exists():
        time.sleep(0.005)
    copy(*arguments)

lmdb_survey.Tables.copy = pause
lmdb_survey.main(*sys.argv[1:3])
"""


@pytest.fixture
def target(tmp_path):
    return tmp_path / "backup"


@pytest.fixture
def store(open_lmdb):
    store = open_lmdb(initial_map_bytes=1)
    store.commit(Commit(rows=ROWS))
    return store


@pytest.fixture
def paused_backup(store, target, tmp_path, monkeypatch):
    """The future of a backup that has its snapshot and has copied nothing yet."""
    with ThreadPoolExecutor() as pool:
        with monkeypatch.context() as patch:
            patch.setattr(lmdb_survey, "_PROGRAM", PAUSING)
            backup = pool.submit(store.backup, target)
            copying_process(tmp_path)
        yield backup
        (tmp_path / "go").touch()


def copying_process(tmp_path):
    wait_for((tmp_path / "paused").is_symlink)
    return int((tmp_path / "paused").readlink().name)


def test_a_backup_holds_everything_and_has_no_owner(store, open_lmdb, target):
    epoch = store.acquire(0)
    store.commit(Commit(appends=[append(1, 0, 2)], posts=[(0, b"first"), (0, b"second")]))
    store.commit(Commit(consumed=[(0, 2)]))
    store.backup(target)
    verify_store(target)
    assert {path.name for path in target.iterdir()} == {"aion-format", "data.mdb"}
    copy = open_lmdb(target, create=False)
    copy.commit(Commit(epochs={0: epoch}, posts=[(0, b"third")]))
    assert all_rows(copy) == ROWS
    assert copy.head("w1") == store.head("w1")
    assert copy.chunks(stream(1), 1, PLENTY) == store.chunks(stream(1), 1, PLENTY)
    assert copy.inbox(0, PLENTY) == [(1, b"first"), (3, b"third")]
    assert copy.acquire(0) == epoch + 1


def test_a_backup_is_compact(store, folder, target):
    store.commit(Commit(rows=dict.fromkeys(ROWS)))
    store.backup(target)
    assert (target / "data.mdb").stat().st_size < (folder / "data.mdb").stat().st_size / 10


def test_a_backup_syncs_its_files_and_folders(store, folder, target, monkeypatch):
    synced, fsync = set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: (synced.add(os.fstat(file).st_ino), fsync(file)))
    path = target / "nested"
    store.backup(path)
    for made in (path / "data.mdb", path / "aion-format", path, target, target.parent):
        assert made.stat().st_ino in synced


def test_commits_growth_and_closing_do_not_wait_for_a_backup(
    store, paused_backup, open_lmdb, target, tmp_path
):
    for number in range(100):
        store.commit(Commit(rows={b"%d" % number: bytes(100_000)}))
    store.close()
    with pytest.raises(StoreError, match="has not finished"):
        open_lmdb(target)
    (tmp_path / "go").touch()
    paused_backup.result()
    assert all_rows(open_lmdb(target)) == ROWS


def test_a_second_backup_to_one_target_is_refused_and_spares_the_first(
    store, paused_backup, target, tmp_path
):
    with pytest.raises(StoreError, match="not empty"):
        store.backup(target)
    (tmp_path / "go").touch()
    paused_backup.result()
    verify_store(target)


def test_a_backup_whose_copying_process_is_killed_fails_and_leaves_nothing(
    paused_backup, target, tmp_path
):
    os.kill(copying_process(tmp_path), signal.SIGKILL)
    with pytest.raises(StoreError, match="ended with status -9"):
        paused_backup.result()
    assert not target.exists()


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_the_copying_process_ends_with_its_caller(store, spawn, target, tmp_path, signal_number):
    script = """
        from aion_actors.stores import lmdb_survey
        signal.signal(signal.SIGINT, lambda *_: sys.exit())
        lmdb_survey._PROGRAM = sys.argv[3]
        LmdbStore(path).backup(sys.argv[2])
        """
    caller = spawn(script, target, PAUSING)
    copier = str(copying_process(tmp_path))
    caller.send_signal(signal_number)
    caller.wait()
    readers = store._environment._lmdb
    wait_for(lambda: readers.reader_check() or copier not in readers.readers().split())
    assert target.exists() == (signal_number == signal.SIGKILL)


def test_a_kill_at_each_step_leaves_a_whole_backup_or_no_store(store, open_lmdb, spawn, tmp_path):
    script = """
        import itertools
        store, target, steps = LmdbStore(path), sys.argv[2], itertools.count()

        def die_at_step(event, arguments):
            changes = event in ("os.rename", "subprocess.Popen") or (
                event == "open" and str(arguments[0]).startswith(target + "/")
            )
            if changes and next(steps) == int(sys.argv[3]):
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(die_at_step)
        store.backup(target)
        """
    for step in itertools.count():
        target = tmp_path / f"backup-{step}"
        if spawn(script, target, step).wait() == 0:
            break
        if any(target.iterdir()):
            with pytest.raises(StoreError, match="has not finished"):
                open_lmdb(target)
    assert step > 4
    assert all_rows(open_lmdb(target)) == ROWS


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")
def test_a_backup_that_runs_out_of_room_leaves_the_target_as_it_was(store, spawn, target):
    target.mkdir()
    script = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        try:
            LmdbStore(path).backup(sys.argv[2])
        except StoreError as error:
            print(error)
        """
    [error] = output_of(spawn(script, target))
    assert f"cannot write a backup at {target}" in error
    assert not list(target.iterdir())
    store.backup(target)


def test_a_target_that_is_in_use_is_refused_untouched(store, folder, target):
    target.mkdir()
    (notes := target / "notes.txt").write_text("notes")
    for path, words in [
        (target, "not empty"),
        (folder, "not empty"),
        (notes, "is a file"),
        (notes / "inside", "cannot write"),
        (target / "nul\0", "cannot write"),
    ]:
        with pytest.raises(StoreError, match=words):
            store.backup(path)
    assert list(target.iterdir()) == [notes]
    assert notes.read_text() == "notes"
    assert all_rows(store) == ROWS


def test_damage_is_not_copied(store, folder, target):
    overwrite(folder, b"123.123.", b"923.123.")
    with pytest.raises(StoreDamaged, match="damaged record"):
        store.backup(target)
    assert not target.exists()


def test_a_store_that_took_the_place_of_this_one_is_not_copied(store, folder, target, tmp_path):
    folder.rename(tmp_path / "moved")
    open_store(folder).close()
    with pytest.raises(StoreError, match="replaced"):
        store.backup(target)


def test_a_memory_store_refuses(target):
    with pytest.raises(StoreError, match="in-memory store cannot be backed up"):
        MemoryStore().backup(target)
    assert not target.exists()


@aion.workflow
async def doubler(ctx, number):
    doubled = await ctx.run(double, number)
    return doubled + await ctx.receive("add")


def test_a_backup_taken_under_load_resumes_its_open_runs(
    open_engine, open_lmdb, store_path, target
):
    engine = open_engine(doubler, Collector)
    collector = engine.start(Collector, id="collector")
    acknowledged, done = [], threading.Event()

    def load():
        for number in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
            engine.start(doubler, number, id=f"run-{number}")
            collector.signal("add", number)
            acknowledged.append(number)

    with ThreadPoolExecutor() as pool:
        loading = pool.submit(load)
        try:
            wait_for(lambda: len(acknowledged) > 20)
            before = len(acknowledged)
            open_lmdb(store_path).backup(target)
            verify_store(store_path)
        finally:
            done.set()
        loading.result()

    with aion.Engine(target, [doubler, Collector]) as restored:
        seen = restored.get("collector").query("seen")
        assert seen == acknowledged[: max(before, len(seen))]
        runs = [restored.get(f"run-{number}") for number in seen]
        with suppress(aion.WorkflowNotFound):
            runs.append(restored.get(f"run-{len(seen)}"))
        assert restored.count(type=doubler) == len(runs)
        for run in runs:
            run.signal("add", 1)
        assert [run.result() for run in runs] == [2 * number + 1 for number in range(len(runs))]
