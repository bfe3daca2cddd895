"""Other processes are killed inside their transactions, and the owner's engine keeps running."""

import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from aion_actors.stores.opening import open_store, verify_store
from tests.engine.helpers import echo
from tests.support import PATIENCE_SECONDS, wait_for

READERS = 200

PRELUDE = """
import os, signal, sys
from aion_actors.stores.contract import Commit
from aion_actors.stores.lmdb_tables import Tables
from aion_actors.stores.opening import open_store
"""

KILLED_READERS = """
    Tables.head = lambda *arguments: os.kill(os.getpid(), signal.SIGKILL)
    go, start = os.pipe()
    ready, opened = os.pipe()
    for _ in range(int(sys.argv[2])):
        if os.fork() == 0:
            os.close(start)
            store = open_store(sys.argv[1])
            os.write(opened, b".")
            # Opening clears the slots of the dead, so none dies until all have opened.
            os.read(go, 1)
            store.head("any")
        os.read(ready, 1)
    os.close(start)
    for _ in range(int(sys.argv[2])):
        assert os.waitstatus_to_exitcode(os.wait()[1]) == -signal.SIGKILL
    """

STUCK_WRITER = """
    apply = Tables.apply
    Tables.apply = lambda *arguments: (apply(*arguments), print("writing"), signal.pause())
    open_store(sys.argv[1]).commit(Commit(rows={b"\\xffunfinished": bytes(100_000)}))
    """


@pytest.fixture
def spawn(store_path):
    with ExitStack() as processes:

        def start(script, *arguments):
            code = PRELUDE + textwrap.dedent(script)
            command = [sys.executable, "-u", "-c", code, store_path, *map(str, arguments)]
            process = processes.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            processes.callback(process.kill)
            return process

        yield start


@pytest.fixture
def store(store_path):
    with closing(open_store(store_path)) as store:
        yield store


def slots_in_use(store):
    return sum(
        line.split()[0].isdigit() for line in store._environment._lmdb.readers().splitlines()
    )


def test_the_slots_and_pages_of_killed_readers_are_reclaimed(open_engine, store, store_path, spawn):
    engine = open_engine(echo)

    def size_after_churn():
        """Nothing is kept, so only pages that cannot be used again make the file grow."""
        for _ in range(70):
            run = engine.start(echo, "x" * 1000)
            run.result()
            run.delete()
        return (store_path / "data.mdb").stat().st_size

    size_after_churn()
    assert spawn(KILLED_READERS, READERS).wait() == 0
    assert slots_in_use(store) >= READERS
    recovered = size_after_churn()
    assert slots_in_use(store) < 2
    assert size_after_churn() == recovered


def test_a_reader_gets_a_slot_when_the_dead_hold_them_all(monkeypatch, store_path, spawn):
    monkeypatch.setattr("aion_actors.stores.lmdb_locks.MAX_READERS", 4)
    with closing(open_store(store_path)) as store:
        few = "\n    import aion_actors.stores.lmdb_locks as module; module.MAX_READERS = 4"
        assert spawn(few + KILLED_READERS, 4).wait() == 0
        assert slots_in_use(store) == 4
        assert store.head("any") is None


@pytest.mark.parametrize("waiting", [False, True], ids=["idle", "waiting for the lock"])
def test_a_process_killed_with_the_write_lock_leaves_nothing_and_holds_up_nobody(
    open_engine, store, store_path, spawn, waiting
):
    engine = open_engine(echo)
    engine.start(echo, "before", id="before").result()
    writer = spawn(STUCK_WRITER)
    assert writer.stdout.readline() == b"writing\n"
    with ThreadPoolExecutor() as pool:
        try:
            assert store.head("before") is not None
            if waiting:
                starting = pool.submit(engine.start, echo, "after")
                wait_for(store._environment._write_lock.locked)
        finally:
            writer.kill()
            writer.wait()
        run = starting.result(PATIENCE_SECONDS) if waiting else engine.start(echo, "after")
    assert run.result() == "after"
    assert store.scan(b"\xff", b"\xff\xff", 1) == []
    verify_store(store_path)
