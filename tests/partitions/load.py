"""A node, or a worker with a client, as a program: ``load URL ROLE NUMBER PIPE``.

Each has the load of the real kills, and callers of shared ledgers and of queues, whose calls it
records. SIGUSR1 ends the load, and SIGUSR2 logs what its threads are doing.
"""

import asyncio
import contextlib
import dataclasses
import faulthandler
import itertools
import json
import logging
import os
import random
import signal
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path

import aion_actors as aion
from tests.cluster import member
from tests.faults import kill_load
from tests.partitions.checks import Call

LEDGERS = 8
GROUPS = ("red", "green", "blue")
QUEUES = {
    "jobs": aion.Queue("jobs", concurrency=5, group_concurrency=2),
    "near": aion.Queue("near", concurrency=2),
    "far": aion.Queue("far", concurrency=2, workers=True),
}
_TIMEOUTS = (1, 2)
_PAUSE_SECONDS = 0.02


def folder():
    """The sandbox has temporary files of its own, so one name serves every run."""
    return Path(tempfile.gettempdir(), "records")


def calls_path():
    return folder() / "calls"


def orders_path(number):
    """While it exists, that program does nothing but query the ledgers that it lists."""
    return folder() / f"orders-{number}"


class Ledger(aion.Entity):
    state: list[str]

    async def init(self, ctx):
        self.state = []

    async def handle_cast(self, ctx, entry: str):
        self.state.append(entry)

    async def handle_call(self, ctx, entry: str) -> int:
        self.state.append(entry)
        return len(self.state)

    @aion.query
    def tip(self) -> tuple[int, str]:
        return len(self.state), self.state[-1]

    @aion.query
    def entries(self) -> list[str]:
        return self.state


def _be_busy():
    began = time.monotonic()
    time.sleep(0.05)
    return [began, time.monotonic()]


@aion.activity(queue="near")
def near() -> list[float]:
    return _be_busy()


@aion.activity(queue="far")
def far() -> list[float]:
    return _be_busy()


@aion.workflow
async def job(ctx) -> dict[str, list[float]]:
    """Returns when each body ran whose result was recorded."""
    return {"near": await ctx.run(near), "far": await ctx.run(far)}


class Callers:
    def __init__(self, verbs, number, pipe):
        self._verbs, self._number, self._pipe = verbs, number, pipe
        self._names = (f"{number}-{each}" for each in itertools.count())
        self._naming = threading.Lock()
        self._calls = os.open(calls_path(), os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self.resting = threading.Event()

    def run(self):
        duties = [self._use_runs, self._use_queues, self._read, self._read, *[self._write] * 2]
        threads = [threading.Thread(target=self._guard, args=[each]) for each in duties]
        for thread in [*threads, threading.Thread(target=self._note_pauses, daemon=True)]:
            thread.start()
        for thread in threads:
            thread.join()
        self._report("resting")

    def _guard(self, duty):
        try:
            while not self.resting.wait(random.uniform(0, 4 * _PAUSE_SECONDS)):
                duty()
        except BaseException:
            traceback.print_exc()
            self._report("failure")

    def _use_runs(self):
        def report(what, who=self._number):
            self._report(what, who)
            if what == "step":
                time.sleep(_PAUSE_SECONDS)
                self._await_leave()

        member.put_load(self._verbs, self._number, report, self.resting)

    def _use_queues(self):
        """A start is repeated by its id until it is acknowledged, so all ids must be there."""
        self._await_leave()
        runs, start = [], self._verbs.start
        for id in (f"job-{self._name()}" for _ in range(2)):
            options = {"id": id, "queue": "jobs", "group": random.choice(GROUPS)}

            def begin(options=options):
                runs.append(start(job, **options))

            while not self._record(Call("start", id, 0, options["group"]), begin):
                time.sleep(_PAUSE_SECONDS)
        for run in runs:
            while not self._record(Call("result", run.id, 0, timeout=1), run.result, 1):
                self._await_leave()

    def _write(self):
        self._await_leave()
        ledger, entry = self._verbs.entity(Ledger, random.randrange(LEDGERS)), self._name()
        verb, key = random.choice(["call", "call", "cast"]), random.choice([None, entry])
        options = {"timeout": random.choice(_TIMEOUTS)} if verb == "call" else {}
        for _ in range(1 if key is None else 3):
            call = Call(verb, ledger.id, 0, entry, options.get("timeout"))
            if self._record(call, lambda: getattr(ledger, verb)(entry, key, **options)):
                return

    def _read(self):
        keys = self._orders()
        if keys == []:
            return
        key, timeout = random.choice(keys or range(LEDGERS)), random.choice(_TIMEOUTS)
        ledger, twin = self._verbs.entity(Ledger, key), self._verbs.aio.entity(Ledger, key)
        ways = [
            lambda: ledger.query("tip", timeout=timeout),
            lambda: asyncio.run(twin.query(Ledger.tip, timeout=timeout)),
        ]
        self._record(Call("query", ledger.id, 0, timeout=timeout), random.choice(ways))

    def _record(self, call, verb, *args):
        """Return whether it was acknowledged."""
        name, call.caller, call.began = self._name(), self._number, time.monotonic()
        self._note(name, call)
        try:
            call.answer, call.outcome = verb(*args), "acknowledged"
        except (TimeoutError, aion.CommitInDoubt, aion.NoEngine) as error:
            call.answer = repr(error)
        except aion.StoreDamaged:
            raise
        except aion.StoreError as error:
            call.answer, call.outcome = repr(error), "refused"
        call.ended = time.monotonic()
        self._note(name, call)
        return call.outcome == "acknowledged"

    def _note(self, name, call):
        """Each line is one write, which no kill can tear."""
        os.write(self._calls, f"{json.dumps([name, dataclasses.asdict(call)])}\n".encode())

    def _note_pauses(self):
        """A machine that is overloaded makes every thread late, this one too."""
        now = time.monotonic()
        while True:
            before = now
            time.sleep(_PAUSE_SECONDS)
            if (now := time.monotonic()) - before > 0.1:
                self._note(self._name(), Call("pause", "", before, ended=now, caller=self._number))

    def _orders(self):
        with contextlib.suppress(FileNotFoundError):
            return [int(key) for key in orders_path(self._number).read_text().split()]
        return None

    def _await_leave(self):
        while self._orders() is not None:
            time.sleep(_PAUSE_SECONDS)

    def _name(self):
        with self._naming:
            return next(self._names)

    def _report(self, what, who=None):
        who = self._number if who is None else who
        os.write(self._pipe, f"{who} {what} {time.monotonic()}\n".encode())


def open_engine(url):
    return aion.Engine(
        url,
        [*kill_load.WORKFLOWS, member.tick, Ledger, job],
        queues=list(QUEUES.values()),
        continue_after_events=40,
        shutdown_grace=2,
        worker_lease=float(os.environ["LEASE_SECONDS"]),
    )


def main(url, role, number, pipe):
    faulthandler.register(signal.SIGUSR2)
    logging.basicConfig(
        level=logging.INFO, format=f"%(levelname)s %(asctime)s {number} %(message)s"
    )
    with contextlib.ExitStack() as stack:
        verbs = stack.enter_context(open_engine(url) if role == "engine" else aion.Client(url))
        if role == "client":
            stack.enter_context(aion.Worker(url, [far]))
        callers = Callers(verbs, int(number), int(pipe))
        signal.signal(signal.SIGUSR1, lambda *_: callers.resting.set())
        callers.run()
        threading.Event().wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
