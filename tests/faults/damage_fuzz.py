"""Damages copies of a store of real workflows, and tallies what an engine then does with each.

``python -m tests.faults.damage_fuzz FOLDER FIRST_SEED COUNT [FAULT ...]`` prints one line of JSON
for each seed, and the tally on standard error. FOLDER keeps the undamaged store, so that a seed can
be repeated. With ``--large`` among the faults, the store is opened as one that is too large to have
every page checked.
"""

import collections
import faulthandler
import json
import logging
import mmap
import os
import random
import resource
import shutil
import signal
import sys
from pathlib import Path

import aion_actors as aion
from aion_actors import events
from aion_actors.stores import lmdb_file, lmdb_survey
from aion_actors.stores.lmdb_folder import check_folder
from aion_actors.stores.lmdb_records import TABLE_NAMES
from tests.engine.helpers import Collector, double
from tests.stores.pages import Pages
from tests.support import PATIENCE_SECONDS, wait_for, wait_for_event

PAGE = mmap.PAGESIZE
ORDERS = [f"order-{number:03}" for number in range(120)]
COLLECTORS = [f"collector-{number:02}" for number in range(12)]
NAPS = [f"nap-{number:02}" for number in range(12)]


@aion.workflow
async def order(ctx, number):
    doubled = await ctx.run(double, number)
    return [doubled, await ctx.run(double, "x" * (3000 if number % 20 == 0 else number))]


@aion.workflow
async def nap(ctx, name):
    await ctx.sleep(3600)
    return name


def open_engine(store, seconds=0):
    clock = aion.ManualClock()
    clock.advance(seconds)
    return aion.Engine(store, [order, nap, Collector], clock=clock, shutdown_grace=0)


def build(store):
    with open_engine(store) as engine:
        for number, id in enumerate(ORDERS):
            engine.start(order, number, id=id).result()
        for id in COLLECTORS:
            engine.start(Collector, id=id).signal("add", id)
        for id in NAPS:
            wait_for_event(engine.start(nap, id, id=id), events.TimerStarted)


def questions(engine, patience_seconds):
    """Each thing to ask, by name. Between them they read every table and resume every run."""

    def finish(run):
        run.signal("add", None)
        return run.result(patience_seconds)

    yield "list", lambda: [run.id for run in engine.list()]
    yield "count", lambda: engine.count(type=order, status="completed")
    for id in ORDERS:
        yield f"history {id}", lambda id=id: repr(engine.get(id).history())
        yield f"result {id}", lambda id=id: engine.get(id).result(patience_seconds)
    for id in COLLECTORS:
        yield f"finish {id}", lambda id=id: finish(engine.get(id))
    for id in NAPS:
        yield f"wake {id}", lambda id=id: engine.get(id).result(patience_seconds)


def answers(store):
    with open_engine(store, 7200) as engine:
        return {name: ask() for name, ask in questions(engine, PATIENCE_SECONDS)}


class Complaints(logging.Handler):
    """Damage that the engine meets in its own work has no caller to be raised in."""

    def __init__(self):
        super().__init__()
        self.of_damage = False

    def emit(self, record):
        self.of_damage |= "from a backup" in record.getMessage()


def judge(store, truth):
    """The worst thing that the engine does, and a detail."""
    complaints = Complaints()
    logging.getLogger("aion_actors").addHandler(complaints)
    try:
        engine = open_engine(store, 7200)
    except aion.StoreDamaged:
        return "refused at open", ""
    outcome = "right answers"
    for name, ask in questions(engine, 0.05):

        def settled(ask=ask):
            try:
                return [ask()]
            except TimeoutError:
                if complaints.of_damage:
                    raise

        try:
            if wait_for(settled) != [truth[name]]:
                return "wrong answer", name
        except (aion.StoreDamaged, aion.WorkflowStalled):
            outcome = "clear error"
        except TimeoutError:
            return "error in the log", name
        except aion.WorkflowNotFound:
            return "wrong answer", name
    return outcome, ""


def verdict(store):
    """What `verify_store` finds, without the wait for another interpreter."""
    try:
        check_folder(store)
        damage = lmdb_survey.read_through(store, None)
    except aion.StoreDamaged:
        return "damaged", ""
    return "damaged" if damage else "sound", ""


def flip_record_byte(data, rng):
    """In the key or the value of a record that is in use, each table being as likely."""
    pages = Pages(data)
    table = rng.choice([table for table in TABLE_NAMES if pages.leaves(table)])
    start, end = rng.choice(pages.records(rng.choice(pages.leaves(table))))
    data[rng.randrange(start, end)] ^= rng.randrange(1, 256)


def flip_byte(data, rng):
    data[rng.randrange(len(data))] ^= rng.randrange(1, 256)


def flip_header_byte(data, rng):
    """A page's first bytes say where everything in it is, and a flip anywhere seldom hits them."""
    data[rng.randrange(0, len(data), PAGE) + rng.randrange(48)] ^= rng.randrange(1, 256)


def zero_page(data, rng):
    start = rng.randrange(0, len(data), PAGE)
    data[start : start + PAGE] = bytes(PAGE)


def swap_pages(data, rng):
    one, other = (slice(at, at + PAGE) for at in rng.sample(range(0, len(data), PAGE), 2))
    data[one], data[other] = data[other], data[one]


FAULTS = [flip_record_byte, flip_byte, flip_header_byte, zero_page, swap_pages]


def in_child(function, *arguments):
    """What the function returns in a process of its own, or else how that process ended."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            faulthandler.disable()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.alarm(2 * PATIENCE_SECONDS)
            try:
                result = function(*arguments)
            except AssertionError:
                result = "hang", "a run never ended"
            except Exception as error:
                result = "other error", repr(error)
            with os.fdopen(writing, "w") as pipe:
                json.dump(result, pipe)
        finally:
            os._exit(0)
    os.close(writing)
    with os.fdopen(reading) as pipe:
        text = pipe.read()
    if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) < 0:
        return "hang" if status == -signal.SIGALRM else "crash", signal.Signals(-status).name
    return json.loads(text)


def main(folder, first_seed, count, faults):
    original, store = folder / "original", folder / f"copy-{first_seed}"

    def copy_original():
        shutil.rmtree(store, ignore_errors=True)
        shutil.copytree(original, store, ignore=shutil.ignore_patterns("*.lock", "lock.mdb"))

    if not original.exists():
        build(original)
    copy_original()
    truth = answers(store)
    tally = collections.Counter()
    for seed in range(first_seed, first_seed + count):
        fault = faults[seed % len(faults)]
        copy_original()
        data = bytearray((store / "data.mdb").read_bytes())
        fault(data, random.Random(seed))
        (store / "data.mdb").write_bytes(data)
        verified, _ = in_child(verdict, store)
        outcome, detail = in_child(judge, store, truth)
        case = {"seed": seed, "fault": fault.__name__, "verified": verified, "outcome": outcome}
        print(json.dumps({**case, "detail": detail}), flush=True)
        tally[fault.__name__, verified, outcome] += 1
    for key, cases in sorted(tally.items()):
        print(cases, *key, sep="\t", file=sys.stderr)


if __name__ == "__main__":
    if "--large" in sys.argv[4:]:
        lmdb_file.SMALL_FILE_BYTES = 0
    chosen = [fault for fault in FAULTS if fault.__name__ in sys.argv[4:]]
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), chosen or FAULTS)
