"""The demo's worker process: an engine that reports on standard output, a JSON line at a time."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
import threading
import time
from collections.abc import AsyncIterator

import aion_actors as aion
from aion_actors.cli.demo.workflows import Manifest, hash_directory

_POLL_SECONDS = 0.05


class Reporter:
    """Tells the demo what happens. After `lethal_count` files it pulls the plug, mid-activity."""

    def __init__(self, lethal_count: int | None) -> None:
        self._remaining = lethal_count
        self._lock = threading.RLock()

    def say(self, kind: str, value: object) -> None:
        with self._lock:
            print(json.dumps([kind, value]), flush=True)

    def count(self, path: str) -> None:
        with self._lock:
            self.say("hashed", path)
            if self._remaining is not None:
                self._remaining -= 1
                if not self._remaining:
                    os.kill(os.getpid(), signal.SIGKILL)


def work(store: str, folder: str, skip: list[str], output: str, reporter: Reporter) -> None:
    @contextlib.asynccontextmanager
    async def lifespan() -> AsyncIterator[Reporter]:
        yield reporter

    with aion.Engine(store, [Manifest, hash_directory], lifespan) as engine:
        # The second worker makes the very same call, and gets the run that the first one left.
        run = engine.start(Manifest, folder, skip, output, id="manifest")
        while True:
            done, awaiting_approval = run.query(Manifest.progress, timeout=None)
            reporter.say("progress", done)
            if awaiting_approval:
                break
            time.sleep(_POLL_SECONDS)
        run.signal("approve")
        reporter.say("written", run.result())


def main() -> None:
    store, folder, skip, output, lethal_count = json.loads(sys.argv[1])
    reporter = Reporter(lethal_count)
    try:
        work(store, folder, skip, output, reporter)
    except aion.AionError as error:
        reporter.say("error", str(error))


if __name__ == "__main__":
    main()
