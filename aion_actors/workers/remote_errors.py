"""What an attempt in another process has raised, as this process sees it."""

from __future__ import annotations

import contextlib
import functools
import pickle
import sys
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any

from aion_actors.model.errors import AionError, StoredTraceback, members_of
from aion_actors.protocol.leases import Raised
from aion_actors.workflow.crashes import message_of


class WorkerDied(AionError):
    """The process that ran an attempt ended before the attempt did."""


class RemoteError(Exception):
    """What an attempt raised in a worker. `error` is for the retry policy to judge.

    The `members` of a group come one by one, since one that cannot be pickled would lose them all.
    """

    def __init__(
        self,
        error: list[bytes] | BaseException,
        kind: str,
        message: str,
        trace: str = "",
        members: Iterable[tuple[list[bytes], str, str]] = (),
    ) -> None:
        super().__init__(message)
        self.error = _rebuild(error, message) if isinstance(error, list) else error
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


def raised_of(error: BaseException, trace: str = "") -> Raised:
    """Describe it as plain data, for an engine that must not unpickle what a `Worker` sends."""
    classes = [f"{each.__module__}:{each.__qualname__}" for each in type(error).__mro__]
    attributes: dict[str, object] = {}
    number = error.errno if isinstance(error, OSError) else None
    for name, value in {"errno": number, **vars(error)}.items():
        if isinstance(value, timedelta) and name == "delay":  # That of a `RetryAfter`.
            attributes[name] = value.total_seconds()
        elif isinstance(value, int) and not isinstance(value, bool) and abs(value) < 2**63:
            attributes[name] = int(value)
        elif value is None or type(value) in (bool, float, str):
            attributes[name] = value
    members = members_of(error) if isinstance(error, BaseExceptionGroup) else []
    described = [raised_of(each) for each in members]
    return Raised(type(error).__name__, message_of(error), trace, classes, attributes, described)


def error_from(data: Sequence[Any]) -> RemoteError:
    """The reverse of `raised_of`. It imports nothing, and calls no constructor."""
    raised = Raised(*data)
    error: BaseException = Exception(raised.message)
    for place in raised.classes:
        module, _, path = place.partition(":")
        with contextlib.suppress(Exception):
            found: Any = functools.reduce(getattr, path.split("."), sys.modules[module])
            if issubclass(found, BaseException) and not issubclass(found, BaseExceptionGroup):
                error = found.__new__(found, raised.message)
                error.args = (raised.message,)
                break
    vars(error).update(attributes := raised.attributes or {})
    if isinstance(error, OSError) and type(number := attributes.get("errno")) is int:
        error.errno = number
    remote = RemoteError(error, raised.type, raised.message, raised.traceback)
    remote.members = list(map(error_from, raised.members))
    return remote
