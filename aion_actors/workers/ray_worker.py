"""The inside of a Ray task."""

from __future__ import annotations

import functools
import importlib
import os
import queue
import threading
import time
from collections.abc import Iterator
from typing import Any

from aion_actors.runtime.queues import take
from aion_actors.workers.process_worker import RemoteAttempt, RemoteCall
from aion_actors.workers.shipping import Shipped

FLAGS = "ray.experimental.internal_kv"
"""The cluster's own key-value store, where the engine says that an attempt is cancelled."""

_POLL_SECONDS = 0.2
_HEARTBEAT_SECONDS = 0.02


def perform(code: Shipped, request: RemoteCall, cancel_key: str) -> Iterator[tuple[Any, ...]]:
    """The attempt has a thread of its own, since this one has to yield what that says."""
    said: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
    waiting, announced = set[str](), threading.Event()

    def send(message: tuple[Any, ...]) -> None:
        # However fast it beats or writes, one message of a kind waits here, and leaves with all
        # that has come by then.
        if message[0] in waiting:
            return
        waiting.add(message[0])
        said.put(message)
        if message[0] == "began":
            # Code that keeps the GIL would hold this back, and so never be timed.
            announced.wait()

    dumps = importlib.import_module("ray.cloudpickle").dumps
    is_cancelled = functools.partial(importlib.import_module(FLAGS)._internal_kv_exists, cancel_key)
    attempt = RemoteAttempt(send, request, code.load, dumps)
    threading.Thread(target=attempt._perform, name="aion-activity", daemon=True).start()
    poll_at, details = time.monotonic() + _POLL_SECONDS, request.details
    try:
        while True:
            if time.monotonic() >= poll_at:
                if not attempt.cancelled and is_cancelled():
                    attempt._cancel()
                poll_at = time.monotonic() + _POLL_SECONDS
            try:
                message = take(said, max(poll_at - time.monotonic(), 0))
            except queue.Empty:
                continue
            waiting.discard(message[0])
            if message[0] == "written":
                yield "written", attempt._take_writes()
            elif message[0] == "heartbeat":
                before, details = details, attempt._details
                yield "heartbeat", None if details is before else details
                time.sleep(_HEARTBEAT_SECONDS)
            else:
                yield message
                if message[0] != "began":
                    return
                announced.set()
    finally:
        if not attempt._over:
            # Ray has interrupted this thread, and would reuse a worker in which the other goes on.
            os._exit(1)
