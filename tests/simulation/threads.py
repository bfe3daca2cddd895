"""Threads and an asyncio loop that run only when the world says so, on its clock."""

from __future__ import annotations

import asyncio
import contextlib
import threading
import traceback
import types
from collections import deque

_local = threading.local()


class Killed(BaseException):
    """Unwinds a thread once its seed is over."""


def current():
    return _local.thread


class Thread:
    """A real thread, for its stack. Either it runs or the world does, and never both."""

    def __init__(self, host, function, delay=0):
        self.host, self._world, self._function = host, host.world, function
        self.is_killed = self._is_over = self._is_unwinding = False
        self._thread = None
        self._mine, self._theirs = threading.Lock(), threading.Lock()
        self._mine.acquire()
        self._theirs.acquire()
        self._alarm = self._world.after(delay, self._resume)
        self._world.threads.append(self)

    def wait(self, seconds=None):
        """On this thread: let the world go on for that long, or until `wake`."""
        if not self._is_unwinding:
            self._alarm = [] if seconds is None else self._world.after(seconds, self._resume)
            self._theirs.release()
            self._mine.acquire()
        if self._is_unwinding:
            raise Killed

    def wake(self):
        self._alarm.clear()
        self._alarm = self._world.after(0, self._resume)

    def unwind(self):
        self._is_unwinding = True
        if self._thread is not None:
            self._mine.release()
            self._thread.join()

    def _resume(self):
        if self.is_killed or self._is_over or self.host.dead:
            return
        if self.host.frozen:
            self._alarm = self._world.after(0.1, self._resume)
            return
        self._world.working = self.host
        if self._thread is None:
            self._thread = threading.Thread(target=self._main, daemon=True)
            self._thread.start()
        else:
            self._mine.release()
        self._theirs.acquire()

    def _main(self):
        _local.thread = self
        try:
            with contextlib.suppress(Killed):
                self._function()
        except BaseException:
            self._world.fail("no unexpected error", traceback.format_exc())
        self._is_over = True
        self._theirs.release()


class Queue:
    """What a `Thread` blocks on: a pool's queue, or one direction of a pipe."""

    def __init__(self, host):
        self.host, self._items, self._waiting = host, deque(), {}

    def put(self, item):
        self._items.append(item)
        waiting, self._waiting = self._waiting, {}
        for thread in waiting:
            thread.wake()

    def poll(self, seconds=None):
        if not self._items:
            self._waiting[current()] = None
            current().wait(seconds)
            self._waiting.pop(current(), None)
        return bool(self._items)

    def get(self):
        while not self.poll():
            pass
        return self._items.popleft()


class Loop(asyncio.BaseEventLoop):
    """asyncio's own loop, less the selector. The world has it go round once at a time."""

    def __init__(self, host):
        super().__init__()
        self._host, self._world, self._alarm = host, host.world, []
        self._selector = types.SimpleNamespace(select=lambda timeout: [])
        self._clock_resolution = 1e-6

    def time(self):
        return self._world.clock.monotonic()

    def unwind(self):
        while tasks := asyncio.all_tasks(self):
            for task in tasks:
                task.cancel()
            self._go_round()
        self.close()

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        self._step_after(0)

    def _step_after(self, seconds):
        self._alarm.clear()
        self._alarm = self._world.after(seconds, self._step)

    def _go_round(self):
        self.stop()
        self.run_forever()

    def _step(self):
        if self._host.frozen:
            self._step_after(0.1)
        elif not self._host.dead:
            self._world.working = self._host
            self._go_round()
            if self._ready or self._scheduled:
                due = 0 if self._ready else self._scheduled[0].when()
                self._step_after(max(due - self.time(), 0))
