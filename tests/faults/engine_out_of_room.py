"""Runs an engine out of room and then gives it some: ``python -m ... FOLDER FAULT``.

It prints, as JSON, what its callers saw.
"""

import contextlib
import itertools
import json
import resource
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import aion_actors as aion
from aion_actors import events
from aion_actors.stores.lmdb import LmdbStore
from tests.engine.helpers import Collector, echo
from tests.support import PATIENCE_SECONDS, wait_for, wait_for_event

PAYLOAD = "x" * 200_000
MAP_BYTES = 32 * 1024 * 1024

may_return = threading.Event()
calls = []


@aion.activity
def bulky():
    calls.append(None)
    may_return.wait(PATIENCE_SECONDS)
    return PAYLOAD * 4


@aion.workflow
async def measure(ctx):
    return len(await ctx.run(bulky))


@contextlib.contextmanager
def limited(kind, most_bytes):
    former = resource.getrlimit(kind)
    resource.setrlimit(kind, (most_bytes, former[1]))
    yield
    resource.setrlimit(kind, former)


def file_size(place):
    return limited(resource.RLIMIT_FSIZE, 2 * 1024 * 1024)


def address_space(place):
    """Room for Python to work in, but not for the map to double."""
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    return limited(resource.RLIMIT_AS, used + MAP_BYTES * 3 // 4)


@contextlib.contextmanager
def full_disk(place):
    ballast = place / "ballast"
    ballast.write_bytes(bytes(shutil.disk_usage(place).free - 1024 * 1024))
    yield
    ballast.unlink()


def refusal(action):
    try:
        action()
    except aion.StoreError as error:
        return str(error)
    return None


def exercise(place, fault):
    store = LmdbStore(place / "store", initial_map_bytes=MAP_BYTES)
    with aion.Engine(store, [echo, measure, Collector]) as engine:
        collector = engine.start(Collector, id="collector")
        measuring = engine.start(measure, id="measure")
        wait_for_event(measuring, events.ActivityScheduled)
        wait_for(lambda: calls)
        with fault(place):
            for number in itertools.count():
                if error := refusal(lambda n=number: engine.start(echo, PAYLOAD, id=f"run-{n}")):
                    break
            errors = [error, refusal(lambda: collector.signal("add", PAYLOAD * 4))]
            failures = engine._node.outage.failures
            may_return.set()
            wait_for(lambda: engine._node.outage.failures > failures + 1)
            readable = engine.get("run-0").history()[0].seq == 1
        wait_for(lambda: refusal(lambda: collector.signal("add", "later")) is None)
        return {
            "errors": errors,
            "readable": readable,
            "acknowledged": number,
            "finished": sum(engine.get(f"run-{n}").result() == PAYLOAD for n in range(number)),
            "measured": measuring.result() == len(PAYLOAD) * 4,
            "calls": len(calls),
        }


def main(folder, fault):
    place = folder / "disk"
    place.mkdir()
    if fault is full_disk:
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "none", place], check=True)
    print(json.dumps(exercise(place, fault)))
    # The mount ends with this process.
    shutil.copytree(place / "store", folder / "test.aion")


if __name__ == "__main__":
    faults = {fault.__name__: fault for fault in (file_size, address_space, full_disk)}
    main(Path(sys.argv[1]), faults[sys.argv[2]])
