"""Where `asyncio.to_thread` runs on a loop of ours."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_MOST_THREADS = 32

unfinished_calls: ContextVar[set[Future[Any]]] = ContextVar("unfinished_calls")
"""If a task sets this, it holds the calls that the task and its subtasks still have on threads."""


class DaemonExecutor(ThreadPoolExecutor):
    """Python joins the usual executor's threads at exit, so one hung call would outlast any grace.

    It has that base class only because asyncio accepts no other. For the loop's thread only.
    """

    def __init__(self) -> None:
        super().__init__()
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._calls = queue.SimpleQueue()
        self._free = threading.Semaphore(0)
        self._started = 0

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        if not self._free.acquire(blocking=False) and self._started < _MOST_THREADS:
            threading.Thread(target=self._serve, name="aion-to-thread", daemon=True).start()
            self._started += 1
        future: Future[T] = Future()
        if (unfinished := unfinished_calls.get(None)) is not None:
            unfinished.add(future)
            future.add_done_callback(unfinished.discard)
        self._calls.put((future, lambda: fn(*args, **kwargs)))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for _ in range(self._started):
            self._calls.put(None)

    def _serve(self) -> None:
        while (call := self._calls.get()) is not None:
            _perform(*call)
            del call
            self._free.release()


def _perform(future: Future[Any], function: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)
