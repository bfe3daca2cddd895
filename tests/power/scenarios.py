"""What is recorded: ``python -m tests.power.scenarios FOLDER SEED NAME...``, under the shim.

Each recording gets a folder of its own in FOLDER. promises.py says what the notes mean.
"""

import itertools
import logging
import os
import random
import shutil
import signal
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aion_actors as aion
from aion_actors.stores.lmdb import LmdbStore
from tests.power import load
from tests.power.recording import die_at, note, record_in
from tests.support import wait_for

FORMAT_1 = Path(__file__).parents[1] / "saved/format_1/store"
OLD, NEW = aion.generate_key(), aion.generate_key()


def fork(action, *arguments):
    """Returns a function that waits for the child, and says whether it was killed."""
    if not (pid := os.fork()):
        try:
            action(*arguments)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)

    def was_killed():
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert code in (0, -signal.SIGKILL), code
        return code != 0

    return was_killed


def is_killed_in(nth, action, *arguments):
    """Whether `action` gets as far as an nth fsync. Its process is killed just before that."""
    return fork(lambda: (die_at("fsync", nth), action(*arguments)))()


def run_engine(chance, runs, path="store", **options):
    with load.open_engine(path, **options) as engine:
        note("opened", path)
        load.work(engine, chance, runs)


def start_one(path, **options):
    with aion.Client(path, **options) as client:
        note("opened", path)
        load.start(client)


def copy_format_1():
    shutil.copytree(FORMAT_1, "store")
    for path in (*Path("store").iterdir(), "store", "."):
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)
    with aion.Client("store") as client:
        for run in client.list():
            note("history", run.id, [type(event).__name__ for event in run.history()])
    note("opened", "store")


def back_up(verbs, path):
    note("copying", path)
    verbs.backup(path)
    note("copied", path)


def rekey(*keys):
    note("keys", keys)
    aion.rekey_store("store", keys)
    note("keys", keys[:1])


def creation(chance):
    note("store", "in/new/folders")
    with aion.Client("in/new/folders") as client:
        note("opened", "in/new/folders")
        load.add(load.start(client))
    run_engine(chance, 1, "in/new/folders")


def commits(chance):
    """Callers on several threads, whose work shares commits, and a restart."""
    note("store", "store")
    with load.open_engine("store") as engine, ThreadPoolExecutor(3) as threads:
        note("opened", "store")
        chances = [random.Random(chance.random()) for _ in range(3)]
        list(threads.map(lambda each: load.work(engine, each, 6), chances))
    run_engine(chance, 3)


def growth(chance):
    """The map doubles several times, and the file passes the size of a small store."""
    LmdbStore.__init__.__kwdefaults__["initial_map_bytes"] = 0
    note("store", "store")
    with load.open_engine("store") as engine:
        note("opened", "store")
        load.work(engine, chance, 4, ballast_bytes=100_000)
        for size in (500_000, 1_200_000, 2_600_000):
            load.add(load.start(engine, size))
        load.work(engine, chance, 1)


def sharing(chance):
    """A client and a standby write beside the owner, which is killed in the middle of a commit."""

    def own():
        with load.open_engine("store") as engine:
            die_at("fdatasync", chance.randrange(15, 30))
            Path("owned").touch()
            load.work(engine, random.Random(seeds[0]), 1000)

    def call():
        with aion.Client("store") as client:
            load.work(client, random.Random(seeds[1]), 6)

    note("store", "store")
    with aion.Client("store") as client:
        note("opened", "store")
        load.add(load.start(client))
    seeds = chance.random(), chance.random()
    owner = fork(own)
    wait_for(Path("owned").exists)
    caller = fork(call)
    with load.open_engine("store") as standby:
        load.work(standby, chance, 6)
        assert owner()
        assert not caller()


def conversion(chance):
    copy_format_1()
    note("store", "store")
    with aion.Client("store") as client:
        load.start(client)
    run_engine(chance, 1)


def copies(chance):
    """Backups and exports of a busy store. The second export replaces the first."""
    run_engine(chance, 2)
    note("store", "store")
    with load.open_engine("store") as engine, ThreadPoolExecutor(1) as threads:
        busy = threads.submit(load.work, engine, random.Random(chance.random()), 2)
        back_up(engine, "backups/of/monday")
        busy.result()
        for _ in range(2):
            load.start(engine)
            note("copying", "runs.jsonl")
            engine.export_histories("runs.jsonl")
            note("copied", "runs.jsonl")


def restoring(chance):
    """A backup is copied to the store's place, as by cp and mv, which sync nothing."""
    Path("in").mkdir()
    with load.open_engine("in/store") as engine:
        load.work(engine, chance, 2)
        engine.backup("backup")
    shutil.copytree("backup", "copy")
    Path("in/store").rename("in/replaced")
    Path("copy").rename("in/store")
    start_one("in/store")
    note("store", "in/store")
    run_engine(chance, 1, "in/store")


def rekeying(chance):
    """From format 1 and no key to a key, and then to another."""
    copy_format_1()
    note("store", "store")
    rekey(OLD)
    run_engine(chance, 2, encryption_keys=[OLD])
    rekey(NEW, OLD)
    run_engine(chance, 1, encryption_keys=[NEW])


# In these a process is killed before a sync, and the next one builds on what only the cache holds.
# Each is recorded once for every fsync, and returns whether there was an nth.


def killed_creation(chance, nth):
    note("store", "new/store")
    killed = is_killed_in(nth, start_one, "new/store")
    start_one("new/store")
    return killed


def killed_conversion(chance, nth):
    copy_format_1()
    note("store", "store")
    killed = is_killed_in(nth, start_one, "store")
    start_one("store")
    return killed


def killed_backup(chance, nth):
    start_one("store")
    note("store", "store")
    killed = is_killed_in(nth, lambda: back_up(aion.Client("store"), "new/backup"))
    try:
        aion.Client("new/backup", create=False).close()
    except aion.StoreError:
        return killed
    note("store", "new/backup")
    start_one("new/backup")
    return killed


def killed_rekeying(chance, nth):
    note("keys", [OLD])
    start_one("store", encryption_keys=[OLD])
    note("store", "store")
    killed = is_killed_in(nth, rekey, NEW, OLD)
    start_one("store", encryption_keys=[NEW, OLD])
    return killed


WHOLE = [creation, commits, growth, sharing, conversion, copies, restoring, rekeying]
KILLED = [killed_creation, killed_conversion, killed_backup, killed_rekeying]
SCENARIOS = {each.__name__: each for each in WHOLE + KILLED}


def record(scenario, folder, chance):
    for nth in itertools.count(1):
        record_in(folder / f"{scenario.__name__}-{nth}")
        if scenario in WHOLE:
            return scenario(chance)
        if not scenario(chance, nth):
            return None


def main(folder, seed, *names):
    logging.basicConfig(level=logging.ERROR)
    for name in names:
        assert not fork(record, SCENARIOS[name], Path(folder), random.Random(f"{seed} {name}"))()


if __name__ == "__main__":
    main(*sys.argv[1:])
