"""What an attempt in another process has raised, as this process sees it."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Iterable

from aion_actors.model.errors import AionError, StoredTraceback


class WorkerDied(AionError):
    """The process that ran an attempt ended before the attempt did."""


class RemoteError(Exception):
    """What an attempt raised in a worker. `error` is for the retry policy to judge.

    The `members` of a group come one by one, since one that cannot be pickled would lose them all.
    """

    def __init__(
        self,
        pickled: list[bytes],
        kind: str,
        message: str,
        trace: str = "",
        members: Iterable[tuple[list[bytes], str, str]] = (),
    ) -> None:
        super().__init__(message)
        self.error = _rebuild(pickled, message)
        self.kind = kind
        self.trace = trace
        self.members = [RemoteError(*each) for each in members]
        if trace:
            BaseException.__setattr__(self.error, "__cause__", StoredTraceback(trace))


def _rebuild(pickled: list[bytes], message: str) -> BaseException:
    """The exception itself if it can be had, or else a bare one of the nearest class that can."""
    for data in pickled:
        with contextlib.suppress(Exception):
            # This comes from a worker that runs the program's own code, and is never stored.
            found = pickle.loads(data)
            error = found.__new__(found, message) if isinstance(found, type) else found
            if isinstance(error, BaseException):
                return error
    return Exception(message)
