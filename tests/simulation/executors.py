"""The engine's own thread pool, loop worker and process pool, on simulated threads and pipes."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import pickle
import types
from unittest import mock

from aion_actors.runtime import dirty
from aion_actors.workers import process_executor, process_worker
from aion_actors.workers.local import ProcessExecutor, ThreadExecutor
from tests.simulation import threads


@contextlib.contextmanager
def simulated(world):
    world.threads, world.loops = [], []
    time = types.SimpleNamespace(monotonic=world.clock.monotonic)
    with (
        mock.patch.object(dirty, "ServiceThread", _PoolThread),
        mock.patch.object(process_executor, "_Worker", _WorkerProcess),
        mock.patch.object(process_executor, "time", time),
        # It would keep each dead engine's pool until the interpreter exits.
        mock.patch("multiprocessing.util.Finalize", mock.Mock),
    ):
        try:
            yield
        finally:
            for each in (*world.threads, *world.loops):
                each.unwind()


def install(host, size):
    """Give an engine these in place of the pool that calls a body at once."""
    scheduler = host.machine._scheduler
    pool, processes = dirty.ThreadPool(scheduler, "", size), ProcessExecutor(scheduler, size)
    pool._queue, processes._threads._queue = threads.Queue(host), threads.Queue(host)
    scheduler.loop_worker.actor = _LoopThread(host)
    executors = {"thread": ThreadExecutor(pool, scheduler.loop_worker), "process": processes}
    host.machine._node.workers._local = executors


def end_this_process():
    """As ``os._exit`` in a worker."""
    threads.current().process.kill()
    threads.current().wait()


class _PoolThread:
    def __init__(self, name, inbox):
        self.thread, self._inbox = self, inbox

    def start(self):
        threads.Thread(self._inbox._shared.host, self._inbox.get)


class _LoopThread:
    def __init__(self, host):
        self.loop, self.working, self.thread = threads.Loop(host), set(), self
        self.tell = self.loop.call_soon_threadsafe
        host.world.loops.append(self.loop)

    def stop(self):
        """Its tasks go no further, since its host is buried."""

    def join(self, seconds):
        pass


class _WorkerProcess:
    """Both a `_Worker` with its pipe and its process, and the loop of `process_worker.serve`."""

    def __init__(self):
        host = threads.current().host
        self.pipe = self.process = self
        self.has_spoken, self.exitcode, self._latest = False, None, None
        self._attempts, self._said = threads.Queue(host), threads.Queue(host)
        self.poll = self._said.poll
        self._main = threads.Thread(host, self._serve, host.world.rng.choice((0, 0.2, 1.5)))
        self._main.process = self

    def send(self, message):
        kind, *rest = pickle.loads(pickle.dumps(message))
        if self.exitcode is not None:
            raise BrokenPipeError
        if kind == "run":
            load = functools.partial(process_worker.find, *rest[0])
            self._latest = process_worker.RemoteAttempt(self._say, rest[1], load)
            self._attempts.put(self._latest)
        else:
            self._latest._cancel()

    def recv(self):
        if (data := self._said.get()) is None:
            raise EOFError
        return pickle.loads(data)

    def is_alive(self):
        return self.exitcode is None

    def join(self, seconds):
        pass

    def kill(self):
        self.exitcode, self._main.is_killed = -9, True
        self._said.put(None)

    close = kill

    def _say(self, message):
        self._said.put(pickle.dumps(message))

    def _serve(self):
        while True:
            contextvars.Context().run(self._attempts.get()._perform)
