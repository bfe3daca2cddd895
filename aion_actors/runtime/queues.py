"""Waiting on a `SimpleQueue` for a limited time."""

from __future__ import annotations

import queue
from typing import TypeVar

T = TypeVar("T")


def take(waiting: queue.SimpleQueue[T], timeout_seconds: float | None) -> T:
    """`get`, for the queue's only reader. Raises `queue.Empty` when the time is up.

    Before Python 3.13, a `get` that follows one which found an item first retakes the queue's
    lock, and then works out the time left. If the thread was held up past its timeout meanwhile,
    that is negative, which means for ever. A `get_nowait` retakes the lock with no such risk.
    """
    if timeout_seconds is not None:
        try:
            return waiting.get_nowait()
        except queue.Empty:
            pass
    return waiting.get(timeout=timeout_seconds)
