"""The executor interface, and the two executors that every engine has."""

from __future__ import annotations

import functools
from typing import Protocol

from aion_actors.protocol.attempts import AttemptOutcome
from aion_actors.runtime.dirty import Done, LoopWorker, Pool, ThreadPool, Work
from aion_actors.runtime.scheduler import Scheduler
from aion_actors.workers.attempt import RunningAttempt
from aion_actors.workers.process_executor import ProcessPool


class Executor(Protocol):
    """Somewhere to run attempts."""

    def run(self, attempt: RunningAttempt, done: Done) -> Work:
        """On the scheduler, without blocking: have `done` posted to it with the outcome."""

    def close(self) -> None:
        """Every attempt has been abandoned."""


class ThreadExecutor:
    """Plain functions run on `pool`, and async ones on the loop."""

    def __init__(self, pool: Pool, loop: LoopWorker) -> None:
        self._pool, self._loop = pool, loop

    def run(self, attempt: RunningAttempt, done: Done) -> Work:
        if attempt.activity.is_async or attempt.rest is not None:
            return self._loop.run(attempt.await_body, done)
        return self._pool.run(attempt.call_body, done)

    def close(self) -> None:
        self._pool.close()


class ProcessExecutor:
    """Each worker process is talked to by a thread of its own."""

    def __init__(self, scheduler: Scheduler, size: int) -> None:
        self._threads = ThreadPool(scheduler, "aion-process", size)
        self._size = size
        self._processes: ProcessPool | None = None

    def run(self, attempt: RunningAttempt, done: Done) -> Work:
        processes = self._processes = self._processes or ProcessPool(self._size)

        def call() -> AttemptOutcome:
            attempt.send_off()
            return attempt.judge(functools.partial(processes.run, attempt))

        return self._threads.run(call, done)

    def close(self) -> None:
        self._threads.close()
        if self._processes is not None:
            self._processes.close()
