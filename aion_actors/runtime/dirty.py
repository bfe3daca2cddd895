"""Dirty workers: threads for blocking work and an asyncio loop for async work.

Both are driven from the scheduler's thread, and report back to it.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import logging
import queue
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, Protocol

from aion_actors.runtime.daemon_executor import DaemonExecutor, unfinished_calls
from aion_actors.runtime.dispatcher import Dispatcher, Waker as Waker
from aion_actors.runtime.forks import end_child
from aion_actors.runtime.threads import Envelope, ServiceThread, is_stop, stop_envelope

logger = logging.getLogger("aion_actors")

Done = Callable[[Any, BaseException | None], object]
"""Called on the scheduler's thread with the value, or with the error."""

_QUEUED, _RUNNING, _OVER = range(3)


class Work(Protocol):
    """Something handed to a dirty worker."""

    def abandon(self) -> bool:
        """Stop it if that is possible, and say whether it is sure never to begin.

        If not, `done` is called when it has stopped, unless that has been done already.
        """

    def withdraw(self) -> bool:
        """Take it back if it is still queued, and say whether it was."""


class Pool(Protocol):
    """Somewhere to run blocking work."""

    def run(self, function: Callable[[], object], done: Done) -> Work:
        """Call `function`, and later post `done` to the scheduler."""

    def close(self) -> None:
        """No more work will come."""


class ThreadPool:
    """Up to `size` threads, started as work comes.

    A thread cannot be interrupted, so one whose work is abandoned stops counting towards the size
    and retires when the work returns, if it ever does.
    """

    def __init__(self, scheduler: Dispatcher, name: str, size: int) -> None:
        self._scheduler = scheduler
        self._name = name
        self._size = size
        self._queue: queue.SimpleQueue[_ThreadWork | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads = 0
        # The first is the scheduler's alone, and the second is changed under the lock.
        self._given = self._ended = 0
        self._members: set[threading.Thread] = set()

    @property
    def is_busy(self) -> bool:
        return self._given > self._ended

    def run(self, function: Callable[[], object], done: Done) -> Work:
        """Call `function` on a thread."""
        work = _ThreadWork(self, function, done)
        self._given += 1
        self._queue.put(work)
        self._scheduler.handed_over = True
        if self._threads < self._size:
            self._top_up()
        return work

    def close(self) -> None:
        """Let each thread end once the work before this is done."""
        for _ in range(self._threads):
            self._queue.put(None)
        self._threads = self._size = 0

    def join(self, timeout_seconds: float) -> None:
        """After `close`, wait that long at most for the threads, but not for abandoned work."""
        deadline = time.monotonic() + timeout_seconds
        for thread in self._members - {threading.current_thread()}:
            thread.join(max(deadline - time.monotonic(), 0))

    def _top_up(self) -> None:
        if self._threads < min(self._given - self._ended, self._size):
            thread = ServiceThread(self._name, _SharedInbox(self._queue)).thread
            try:
                thread.start()
            except RuntimeError:
                logger.exception("Could not start another %s thread", self._name)
            else:
                self._threads += 1
                self._members.add(thread)


class _ThreadWork:
    __slots__ = ("_done", "_function", "_pool", "_stage", "_thread")

    _thread: threading.Thread

    def __init__(self, pool: ThreadPool, function: Callable[[], object], done: Done) -> None:
        self._pool = pool
        self._function = function
        self._done = done
        self._stage = _QUEUED

    def perform(self, thread: threading.Thread) -> bool:
        """Run on a pool thread, and say whether that thread still belongs to the pool."""
        pool = self._pool
        with pool._lock:
            if self._stage == _OVER:
                return True
            self._stage, self._thread = _RUNNING, thread
        value, error = None, None
        try:
            value = self._function()
        except BaseException as raised:
            error = raised
        if pool._scheduler.forked:
            end_child(error)
        stage = self._end()
        pool._scheduler.post(self._done, value, error)
        return stage == _RUNNING

    def abandon(self) -> bool:
        stage = self._end()
        if stage == _RUNNING and self._pool._threads:
            self._pool._threads -= 1
            self._pool._members.discard(self._thread)
            self._pool._top_up()
        return stage == _QUEUED

    def withdraw(self) -> bool:
        with self._pool._lock:
            if self._stage != _QUEUED:
                return False
            self._stage = _OVER
            self._pool._ended += 1
        return True

    def _end(self) -> int:
        with self._pool._lock:
            stage, self._stage = self._stage, _OVER
            if stage != _OVER:
                self._pool._ended += 1
        return stage


class _SharedInbox:
    """It performs each piece of work itself, and returns to pykka only to stop."""

    def __init__(self, shared: queue.SimpleQueue[_ThreadWork | None]) -> None:
        self._shared = shared

    def put(self, envelope: Envelope[Any], /) -> None:
        self._shared.put(None)

    def get(self) -> Envelope[Any]:
        take, thread = self._shared.get, threading.current_thread()
        while (work := take()) is not None and work.perform(thread):
            del work  # Or what it holds would live until the next came.
        return stop_envelope()

    def empty(self) -> bool:
        # A stopping actor throws away what is in its inbox, and this work is the other threads'.
        return True


class LoopWorker:
    """One asyncio loop on a thread of its own, started when first needed."""

    def __init__(self, scheduler: Dispatcher) -> None:
        self._scheduler = scheduler
        self.actor: _LoopThread | None = None
        # How a host names, for a warning, the work whose task has this context.
        self.describe: Callable[[contextvars.Context], str | None] = lambda _: None

    def run(self, function: Callable[[], Awaitable[object]], done: Done) -> Work:
        """Await `function()` in a task."""
        if self.actor is None:
            self.actor = _LoopThread()
            self.actor.thread.start()
        work = _LoopWork(self._scheduler, self.actor, function, done)
        self._scheduler.call_soon_on(self.actor.tell, work.start)
        return work

    def close(self, timeout_seconds: float) -> None:
        """Cancel the tasks, and wait that long at most for them to end."""
        if self.actor is not None:
            self.actor.stop()
            self.actor.thread.join(timeout_seconds)


class _LoopWork:
    __slots__ = ("_abandoned", "_actor", "_done", "_function", "_scheduler", "_task")

    _task: asyncio.Task[None]

    def __init__(
        self,
        scheduler: Dispatcher,
        actor: _LoopThread,
        function: Callable[[], Awaitable[object]],
        done: Done,
    ) -> None:
        self._scheduler = scheduler
        self._actor = actor
        self._function = function
        self._done = done
        self._abandoned = False

    def start(self) -> None:
        self._task = self._actor.loop.create_task(self._perform())

    def abandon(self) -> bool:
        self._scheduler.call_soon_on(self._actor.tell, self._cancel)
        return False

    def withdraw(self) -> bool:
        return False

    def _cancel(self) -> None:
        self._abandoned = True
        if self._task.cancel() and self not in self._actor.working:
            # A task that is cancelled before its first step runs none of its code.
            self._scheduler.post(self._done, None, asyncio.CancelledError())

    async def _perform(self) -> None:
        # The loop holds its tasks weakly, and whoever started this one may have let go of it.
        self._actor.working.add(self)
        on_threads: set[Future[Any]] = set()
        unfinished_calls.set(on_threads)
        value, error = None, None
        try:
            value = await self._function()
        except BaseException as raised:
            error = raised
        if self._scheduler.forked:
            end_child(error)
        if on_threads and self._abandoned:
            # Cancelling `asyncio.to_thread` ends the wait for the call, and not the call.
            with contextlib.suppress(asyncio.CancelledError):
                calls = map(asyncio.wrap_future, on_threads.copy())
                await asyncio.gather(*calls, return_exceptions=True)
        self._scheduler.post(self._done, value, error)
        self._actor.working.discard(self)


class _LoopInbox:
    """The loop is the inbox: it calls each message in order, and returns to pykka only to stop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._stop: Envelope[Any] | None = None

    def put(self, envelope: Envelope[Any], /) -> None:
        if is_stop(envelope.message):
            self._loop.call_soon_threadsafe(self._halt, envelope)
        else:
            self._loop.call_soon_threadsafe(envelope.message)

    def get(self) -> Envelope[Any]:
        while self._stop is None:
            try:
                self._loop.run_forever()
            except BaseException:
                # asyncio lets SystemExit out of any task, including those that user code made.
                logger.exception("A task tried to stop the loop that async work shares")
        return self._stop

    def empty(self) -> bool:
        return True

    def _halt(self, envelope: Envelope[Any]) -> None:
        self._stop = envelope
        self._loop.stop()


class _LoopThread(ServiceThread):
    def __init__(self) -> None:
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self.loop = self._runner.get_loop()
        self.loop.set_default_executor(DaemonExecutor())
        self.working: set[_LoopWork] = set()
        super().__init__("aion-loop", _LoopInbox(self.loop))

    def tell(self, callback: Callable[[], None]) -> None:
        self.actor_inbox.put(Envelope(callback))

    def on_start(self) -> None:
        asyncio.set_event_loop(self.loop)

    def on_stop(self) -> None:
        self._runner.close()
