"""Kill busy engines and clients at random: ``python -m tests.faults.kills --kills N [--seed S]``.

Two engines and a client share one LMDB store, and each puts load on it. The seed fixes whom to kill
and after how long, but not what they are doing by then. After a failure the store is kept.
"""

import argparse
import collections
import logging
import os
import random
import select
import shutil
import signal
import statistics
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path

import aion_actors as aion
from tests.faults import kill_load
from tests.faults.kill_load import PATIENCE_SECONDS, WORKFLOWS, expect

_VICTIMS = {"owner": 12, "starting": 3, "standby": 1, "client": 2, "all": 2}
_LONGEST_LIFE_SECONDS = 0.3
_LONGEST_START_SECONDS = 0.04


def open_engine(store):
    return aion.Engine(store, WORKFLOWS, continue_after_events=40)


def serve(store, role, worker, pipe):
    """A worker's whole life. Each report is one short write, which a kill cannot tear."""
    parent = os.getppid()

    def report(what):
        os.write(pipe, f"{worker} {what} {time.monotonic()}\n".encode())

    def watch():
        announced = False
        while os.getppid() == parent:
            if not announced and verbs.is_owner:
                announced = True
                report("owner")
            time.sleep(0.005)
        os._exit(1)

    class Complaints(logging.Handler):
        def emit(self, record):
            report("complaint")

    logging.basicConfig(handlers=[logging.StreamHandler(), Complaints(logging.ERROR)])
    verbs = aion.Client(store) if role == "client" else open_engine(store)
    threading.Thread(target=watch, daemon=True).start()
    report("open")
    for _ in kill_load.work(verbs, worker):
        report("step")


class Crew:
    """The workers. They are forked, to save an import each, so this process opens no store yet."""

    def __init__(self, store):
        self._store = store
        self._reading, self._writing = os.pipe()
        self._unread = b""
        self.pids, self.roles = {}, []
        self.reports = collections.defaultdict(collections.Counter)
        self.owner, self.owner_since = None, 0.0

    def living(self, role):
        return [worker for worker in self.pids if self.roles[worker] == role]

    def fill(self, engines=2):
        for role, wanted in (("engine", engines), ("client", 1)):
            for _ in range(wanted - len(self.living(role))):
                self._start(role)

    def kill(self, workers):
        pids = [self.pids.pop(worker) for worker in workers]
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        codes = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
        expect("the workers' exit codes", codes, [-signal.SIGKILL] * len(pids))
        self.listen(0)

    def listen(self, seconds):
        deadline = time.monotonic() + seconds
        while select.select([self._reading], [], [], max(deadline - time.monotonic(), 0))[0]:
            *lines, self._unread = (self._unread + os.read(self._reading, 65536)).split(b"\n")
            for worker, what, moment in (line.decode().split() for line in lines):
                if what in ("failure", "complaint"):
                    raise AssertionError(f"worker {worker} reported a {what}; see above")
                self.reports[what][int(worker)] += 1
                if what == "owner":
                    self.owner, self.owner_since = int(worker), float(moment)

    def until(self, what, condition):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            if time.monotonic() > deadline:
                raise AssertionError(f"waited in vain for {what}")
            self.listen(0.005)

    def wait_for_owner(self):
        self.until("an owner", lambda: self.owner in self.pids)

    def wait_for_progress(self):
        """A caller whom a kill had left waiting for ever would otherwise just be killed too."""
        steps, before = self.reports["step"], self.reports["step"].copy()
        self.until("every worker's step", lambda: all(steps[w] > before[w] for w in self.pids))

    def _start(self, role):
        worker = len(self.roles)
        self.roles.append(role)
        if pid := os.fork():
            self.pids[worker] = pid
            return
        try:
            serve(self._store, role, worker, self._writing)
        except BaseException:
            traceback.print_exc()
            os.write(self._writing, f"{worker} failure 0\n".encode())
        finally:
            os._exit(1)


def strike(crew, victim, chance):
    """One kill. Returns how long a standby took to take over, if one had to."""
    if victim == "starting":
        crew.kill(crew.living("engine"))
        crew.fill()
        crew.listen(chance.uniform(0, _LONGEST_START_SECONDS))
        crew.kill(crew.living("engine"))
        return None
    crew.fill()
    crew.wait_for_owner()
    if chance.random() < 0.5:
        crew.wait_for_progress()
    crew.listen(chance.uniform(0, _LONGEST_LIFE_SECONDS))
    (standby,) = set(crew.living("engine")) - {crew.owner}
    has_standby, killed_at = crew.reports["open"][standby], time.monotonic()
    chosen = {"owner": [crew.owner], "standby": [standby], "client": crew.living("client")}
    crew.kill(chosen.get(victim, list(crew.pids)))
    if victim == "all":
        # With no engine up, a new client's first steps are acknowledged as queued.
        crew.fill(engines=0)
        crew.listen(chance.uniform(0, _LONGEST_LIFE_SECONDS))
    if victim != "owner" or not has_standby:
        return None
    crew.wait_for_owner()
    return crew.owner_since - killed_at


def check(store, crew):
    aion.verify_store(store)
    with open_engine(store) as engine:
        steps = crew.reports["step"]
        orders = sum(kill_load.check(engine, each, steps[each]) for each in range(len(crew.roles)))
        expect("the orders", engine.count("order"), orders)
        expect("the children", engine.count("ship", status="completed"), orders)
        runs = engine.count()
        expect("the completed runs", engine.count(status="completed"), runs)
    aion.verify_store(store)
    return runs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, required=True)
    parser.add_argument("--seed", type=int, default=random.randrange(2**32))
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="aion-kills-"))
    print(f"seed {options.seed}, in {folder}", flush=True)
    chance, crew, began = random.Random(options.seed), Crew(folder / "store"), time.monotonic()
    victims = chance.choices(list(_VICTIMS), list(_VICTIMS.values()), k=options.kills)
    takeovers = []
    try:
        for done, victim in enumerate(victims, 1):
            if (seconds := strike(crew, victim, chance)) is not None:
                takeovers.append(seconds)
            if done % 10 == 0:
                print(f"{done} kills, {crew.reports['step'].total()} acknowledged", flush=True)
        crew.fill()
        crew.wait_for_progress()
    finally:
        crew.kill(list(crew.pids))
    runs = check(folder / "store", crew)
    shutil.rmtree(folder)
    print("killed:", ", ".join(f"{victim} {victims.count(victim)}" for victim in _VICTIMS))
    if takeovers:
        middle, longest = statistics.median(takeovers), max(takeovers)
        print(f"{len(takeovers)} takeovers: median {middle:.3f} s, longest {longest:.3f} s")
    print(
        f"passed: {options.kills} kills, {crew.reports['step'].total()} acknowledgements, "
        f"{runs} runs, nothing lost or repeated, in {time.monotonic() - began:.0f} s"
    )


if __name__ == "__main__":
    sys.exit(main())
