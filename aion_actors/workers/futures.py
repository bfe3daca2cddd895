"""Attempts on any `concurrent.futures.Executor`.

Nothing in that interface says where a call will run. So what is submitted is the whole attempt if
it is called as it is, and turns into a request for another process if it is pickled.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import logging
import queue
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any

from aion_actors.model.errors import ConfigError
from aion_actors.model.written import Write
from aion_actors.protocol.attempts import AttemptOutcome
from aion_actors.runtime.dirty import Done, Work
from aion_actors.runtime.queues import take
from aion_actors.workers.attempt import RunningAttempt
from aion_actors.workers.process_executor import request_for, result_of
from aion_actors.workers.process_tree import kill_tree
from aion_actors.workers.process_worker import Refused, RemoteAttempt, RemoteCall, find, place_of
from aion_actors.workers.remote_errors import WorkerDied

logger = logging.getLogger("aion_actors")

_POLL_SECONDS = 0.02
_CLOSING_SECONDS = 2.0


class FuturesExecutor:
    """What a ``concurrent.futures.Executor`` with a name of your own stands for.

    An instance in ``Engine(executors=...)`` stays the caller's to shut down. The ``factory`` of an
    ``[executors.NAME]`` table is called with ``options`` when the engine opens; the engine replaces
    that executor if it breaks, and shuts it down. ``submit`` is called on a thread of its own, and
    may block. An ``async def`` gets a new loop for each attempt.

    A cancellation drops an attempt that is still queued. One that has begun, and is cancelled or
    times out, keeps its place until its future is done. Undo steps wait for that, and its result is
    dropped. Python waits at exit for the threads of a ``ThreadPoolExecutor``.

    If the executor pickles its calls for another process:

    * The function must be at the top level of a module. It has no ``deps`` or ``client``,
      ``cancelled`` is always false, and an activity with ``heartbeat=`` fails.
    * Heartbeat details and stream items are stored only when the attempt returns or raises.
    * ``timeout`` counts from when the future says ``running()``, or in a ``ProcessPoolExecutor``
      from the function's start.

    A ``ProcessPoolExecutor`` also has these limits:

    * It takes up to ``max_workers + 1`` attempts ahead, and runs them even if they are cancelled.
    * Ctrl-C in a terminal reaches its workers and fails their attempts. To let them finish within
      ``shutdown_grace``, give it an ``initializer`` that ignores ``SIGINT``.
    * One worker's death fails all its attempts with ``"WorkerDied"``, and breaks the pool.
    * If the engine made it, closing kills its workers, and on Linux their descendants.
    """

    def __init__(self, name: str, source: Executor | Callable[[], Executor]) -> None:
        self._name = name
        self._source = source

    def open(self) -> None:
        self._driver = _Driver(self._name, self._source)

    def run(self, attempt: RunningAttempt, done: Done) -> Work:
        job = _Job(self._driver, attempt, done)
        self._driver.submitting.put(job)
        return job

    def close(self) -> None:
        self._driver.close()


class _Driver:
    """One thread submits. Since that may block, another cancels, and sees attempts begin."""

    def __init__(self, name: str, source: Executor | Callable[[], Executor]) -> None:
        self.name = name
        self._make = None if isinstance(source, Executor) else source
        self.executor = source if isinstance(source, Executor) else source()
        self.submitting: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self.watching: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._closed = False
        self._threads = [_start(self._submit_all, "aion-submit"), _start(self._watch, "aion-watch")]

    def close(self) -> None:
        self._closed = True
        self.submitting.put(None)
        self.watching.put(None)
        if self._make is not None:
            self._threads.append(_start(functools.partial(_shut_down, self.executor), "aion-stop"))
        deadline = time.monotonic() + _CLOSING_SECONDS
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
        if any(thread.is_alive() for thread in self._threads):
            logger.warning("The engine is closing while the executor %r is still busy", self.name)

    def _submit_all(self) -> None:
        while (job := self.submitting.get()) is not None:
            if not job.unwanted:
                try:
                    job.future = self._submit(job)
                    job.future.add_done_callback(job.ended)
                except BaseException as error:
                    job.failed(error)
                if job.unwanted:
                    job.tidy()
            del job

    def _submit(self, job: _Job) -> Future[Any]:
        try:
            return self.executor.submit(job)
        except BrokenExecutor:
            if self._make is None or self._closed:
                raise
        try:
            # First, so that after a failure the next attempt still finds the old one broken.
            broken, self.executor = self.executor, self._make()
        except ConfigError as error:
            raise BrokenExecutor(f"another could not be made: {error}") from error
        broken.shutdown(wait=False)
        if self._closed:
            _shut_down(self.executor)
        return self.executor.submit(job)

    def _watch(self) -> None:
        away: set[_Job] = set()
        while True:
            try:
                job = take(self.watching, _POLL_SECONDS if away else None)
            except queue.Empty:
                pass
            else:
                if job is None:
                    break
                away.add(job)
                del job
            if self.watching.empty():
                away = {each for each in away if not each.look()}
        for each in away:
            each.tidy()


class _Job:
    def __init__(self, driver: _Driver, attempt: RunningAttempt, done: Done) -> None:
        self._driver = driver
        self._attempt = attempt
        self._done = done
        self._lock = threading.Lock()
        self._taken = False
        self._interrupt: Callable[[], object] | None = None
        self._marker: Path | None = None
        self.future: Future[Any] | None = None
        self.unwanted = False

    def abandon(self) -> bool:
        # In this order, since `_take` notes that it is taken before it looks whether it is wanted.
        self.unwanted = True
        self._driver.watching.put(self)
        return not self._taken

    def withdraw(self) -> bool:
        with self._lock:
            if self._taken:
                return False
            return self.abandon()

    def __call__(self) -> AttemptOutcome | None:
        if not self._take():
            return None
        if not self._attempt.activity.is_async and (outcome := self._attempt.call_body()):
            return outcome
        return contextvars.Context().run(asyncio.run, self._await())

    def __reduce__(self) -> tuple[Any, ...]:
        attempt, activity = self._attempt, self._attempt.activity
        elsewhere = f"the executor {self._driver.name!r} runs it in another process"
        if (place := place_of(activity.function)) is None:
            raise Refused(
                f"{elsewhere}, which has to import it: make it a function at the top level of a "
                "module"
            )
        if activity.heartbeat_seconds is not None:
            raise Refused(
                f"{elsewhere}, from which no heartbeat can be heard: use timeout= in place of "
                'heartbeat=, or the executor "process" or "ray"'
            )
        first = not self._taken
        if not self._take():
            return functools.partial, (tuple,)
        if first:
            attempt.send_off()
        if first and activity.timeout_seconds is not None:
            if isinstance(self._driver.executor, ProcessPoolExecutor):
                # Its futures say that they are running while they still wait for a worker.
                self._marker = Path(tempfile.gettempdir(), f"aion-queued-{uuid.uuid4().hex}")
                self._marker.touch(0o600, exist_ok=False)
            self._driver.watching.put(self)
        return functools.partial, (_perform, place, request_for(attempt), self._marker)

    def look(self) -> bool:
        """Start its timeout if it has begun elsewhere, and say whether the watch is over."""
        future, marker = self.future, self._marker
        if self.unwanted or (future is not None and future.done()):
            self.tidy()
            return True
        began = future is not None and future.running() and not (marker and marker.exists())
        if began:
            self._attempt.began()
        return began

    def tidy(self) -> None:
        if self._marker is not None:
            self._marker.unlink(missing_ok=True)
        if self._interrupt is not None:
            with contextlib.suppress(RuntimeError):  # Its loop has closed.
                self._interrupt()
        # Before Python 3.12, a process pool that breaks fails no future after a cancelled one.
        # There is no need to cancel there, since a job that is unwanted pickles as nothing.
        if self.future is not None and not isinstance(self._driver.executor, ProcessPoolExecutor):
            try:
                self.future.cancel()
            except Exception as error:
                logger.warning("The executor %r could not cancel: %r", self._driver.name, error)

    def ended(self, future: Future[Any]) -> None:
        if self.unwanted:
            self._report(None)
        elif future.cancelled():
            self.failed(WorkerDied(f"the executor {self._driver.name!r} cancelled it"))
        elif (error := future.exception()) is not None:
            self.failed(error)
        elif type(result := future.result()) is tuple:
            outcome, details, writes = result
            if writes:
                self._attempt.wrote(writes)
            if details is not None:
                self._attempt.beat(details)
            self._report(self._attempt.judge(functools.partial(result_of, outcome)))
        else:
            self._report(result)

    def failed(self, error: BaseException) -> None:
        if isinstance(error, BrokenExecutor):
            error = WorkerDied(f"the executor {self._driver.name!r} is broken: {error}")
        self._report(self._attempt.raised(error))

    def _report(self, outcome: AttemptOutcome | None) -> None:
        self._attempt.surroundings.scheduler.post(self._done, outcome, None)

    def _take(self) -> bool:
        with self._lock:
            self._taken = True
            return not self.unwanted

    async def _await(self) -> AttemptOutcome | None:
        loop, task = asyncio.get_running_loop(), asyncio.create_task(self._attempt.await_body())
        self._interrupt = functools.partial(loop.call_soon_threadsafe, task.cancel)
        if self.unwanted:
            task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            return await task
        return None


def _perform(
    place: tuple[str, str], request: RemoteCall, marker: Path | None
) -> tuple[tuple[Any, ...], bytes | None, list[Write]]:
    """In the other process: the outcome, the details of the last heartbeat, and the writes."""
    last: tuple[Any, ...] = ()

    def send(message: tuple[Any, ...]) -> None:
        nonlocal last
        last = message
        if message[0] == "began" and marker is not None:
            marker.unlink(missing_ok=True)

    attempt = RemoteAttempt(send, request, functools.partial(find, *place))
    contextvars.Context().run(attempt._perform)
    return last, attempt._details, attempt._take_writes()


def _shut_down(executor: Executor) -> None:
    if isinstance(executor, ProcessPoolExecutor):
        # Shutting down would wait for attempts that nobody wants.
        for process in list((executor._processes or {}).values()):
            if process.pid is not None and process.is_alive():
                kill_tree(process.pid)
    executor.shutdown(wait=True)


def _start(function: Callable[[], object], name: str) -> threading.Thread:
    thread = threading.Thread(target=function, name=name, daemon=True)
    thread.start()
    return thread
