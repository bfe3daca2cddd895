"""Processes that share a folder, where LMDB's own locks would let them down.

Run these against a build of lmdb with ``CFLAGS=-DMDB_USE_POSIX_SEM`` too, for macOS's locks.
"""

import shutil
import subprocess
import sys
import textwrap
from contextlib import ExitStack

import pytest

import aion_actors as aion
from aion_actors.stores.contract import Commit
from tests.engine.helpers import echo
from tests.stores.conftest import PRELUDE
from tests.stores.helpers import all_rows
from tests.support import PATIENCE_SECONDS

pytestmark = pytest.mark.slow

ROWS = {b"%03d" % number: b"first" * 100 for number in range(200)}
CONTAINER = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child"]

PAUSED_READER = """
    import shutil
    from aion_actors.stores.lmdb_tables import Tables
    store, scan = LmdbStore(path), Tables.scan
    store.head("any")
    shutil.copytree(path, path + "-copy")
    Tables.scan = lambda *arguments: (print("reading"), input(), scan(*arguments))[-1]
    print({value[:5] for _, value in store.scan(b"0", b"9", 1000)})
    """

ENGINE = """
    import os, sys
    import aion_actors as aion
    from tests.engine.helpers import echo
    with aion.Engine(sys.argv[1], [echo]) as engine:
        print(os.getpid(), engine.is_owner)
        for line in sys.stdin:
            print(engine.start(echo, line.strip(), id=line.strip()).result())
    """


def churn(store):
    for _ in range(100):
        store.commit(Commit(rows=dict.fromkeys(ROWS, b"later" * 100)))


def tell(process, line=""):
    print(line, file=process.stdin, flush=True)
    return process.stdout.readline().strip()


@pytest.fixture
def in_container(folder):
    """Runs a script as process 1 of a PID namespace of its own."""
    if not shutil.which("unshare") or subprocess.run([*CONTAINER, "true"], check=False).returncode:
        pytest.skip("needs PID namespaces")
    with ExitStack() as processes:

        def start(script):
            command = [*CONTAINER, sys.executable, "-u", "-c", textwrap.dedent(script), folder]
            pipe = subprocess.PIPE
            process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
            processes.enter_context(process)
            processes.callback(process.kill)
            return process

        yield start


def test_no_run_is_lost_after_the_engine_has_copied_its_own_folder(spawn, folder, tmp_path):
    script = """
        import aion_actors as aion
        while not os.path.exists(path + "-stop"):
            with aion.Client(path) as client:
                print(client.start("echo", "theirs").id)
        """
    with aion.Engine(folder, [echo]) as engine:
        shutil.copytree(folder, tmp_path / "copy")
        other = spawn(script)
        ids = [other.stdout.readline().strip()]
        ids += [engine.start(echo, number).id for number in range(500)]
        (tmp_path / "store-stop").touch()
        ids += other.stdout.read().split()
        assert other.wait() == 0
    with aion.Client(folder) as client:
        assert {run.id for run in client.list(limit=None)} == set(ids)
    aion.verify_store(folder)


def test_a_reader_that_has_copied_the_folder_keeps_its_snapshot_and_holds_up_nobody(
    open_lmdb, spawn
):
    store = open_lmdb()
    store.commit(Commit(rows=ROWS))
    store.close()
    reader = spawn(PAUSED_READER)
    assert reader.stdout.readline() == "reading\n"
    churn(open_lmdb())
    assert tell(reader) == "{b'first'}"


@pytest.mark.parametrize("round", range(3))
def test_a_standby_takes_over_from_an_owner_that_is_killed_in_a_commit(spawn, folder, round):
    owner = spawn("""
        store = LmdbStore(path)
        epoch = store.acquire(0)
        print("owner"); input()
        for number in range(10**9):
            store.commit(Commit(epochs={0: epoch}, rows={b"\\xff%d" % number: b""}))
            print(number)
        """)
    owner.stdout.readline()
    standby = spawn(ENGINE)
    assert standby.stdout.readline().split()[1] == "False"
    tell(owner)
    owner.kill()
    output, _ = standby.communicate("after\n", PATIENCE_SECONDS)
    assert output == "after\n"
    aion.verify_store(folder)


def test_processes_that_are_killed_as_they_read_hold_up_nobody(open_lmdb, spawn):
    store = open_lmdb()
    store.commit(Commit(rows=ROWS))
    script = """
        for _ in range(30):
            ready, opened = os.pipe()
            if (child := os.fork()) == 0:
                store = LmdbStore(path)
                os.write(opened, b".")
                while True:
                    store.inbox(0, 0)
            os.read(ready, 1)
            os.kill(child, signal.SIGKILL)
            os.wait()
        """
    assert spawn(script).wait(PATIENCE_SECONDS) == 0
    assert all_rows(store) == ROWS


def test_a_process_can_open_the_store_just_as_the_last_other_one_closes_it(spawn):
    script = "for _ in range(1000): LmdbStore(path).close()"
    assert [process.wait() for process in [spawn(script), spawn(script)]] == [0, 0]


def test_containers_whose_processes_have_one_id_share_a_store(in_container, folder):
    first = in_container(ENGINE)
    assert first.stdout.readline() == "1 True\n"
    second = in_container(ENGINE)
    assert second.stdout.readline() == "1 False\n"
    assert (tell(first, "a"), tell(second, "b")) == ("a", "b")
    first.kill()
    first.wait()
    assert tell(second, "c") == "c"
    again = in_container(ENGINE)
    assert again.stdout.readline() == "1 False\n"
    assert (tell(again, "d"), tell(second, "e")) == ("d", "e")
    aion.verify_store(folder)


def test_a_reader_keeps_its_snapshot_while_a_process_with_its_id_closes_the_store(
    in_container, open_lmdb
):
    store = open_lmdb()
    store.commit(Commit(rows=ROWS))
    twin = in_container(
        PRELUDE + "store = LmdbStore(path); print('open'); input(); print(); store.close()"
    )
    assert twin.stdout.readline() == "open\n"
    reader = in_container(PRELUDE + textwrap.dedent(PAUSED_READER))
    assert reader.stdout.readline() == "reading\n"
    tell(twin)
    churn(store)
    assert tell(reader) == "{b'first'}"
    assert twin.wait() == 0
