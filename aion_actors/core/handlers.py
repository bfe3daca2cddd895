"""Finding the method that carries out a request."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Final, NamedTuple, TypeVar

from aion_actors.history.stream import Stream
from aion_actors.protocol.requests import Request

F = TypeVar("F", bound=Callable[..., object])

AFTER_COMMIT: Final = object()
"""What a handler returns to be called again, before any other, once the batch is committed."""


class Waiting(NamedTuple):
    """What a handler returns if the answer comes later, by `Callers.settle` with this `topic`."""

    workflow_id: str
    topic: object
    rest: Request
    """What to ask of whoever next loads the run, should this core lose it."""


class Deferred(NamedTuple):
    """What a handler returns, with nothing recorded, to be called again in its run's process."""

    stream: Stream


def handles(kind: type[Request]) -> Callable[[F], F]:
    """Mark a method as the handler of a request.

    It changes the open batch and returns the answer, which may be an error. It raises a refusal
    before any change.
    """

    def mark(method: F) -> F:
        vars(method)["handles"] = kind
        return method

    return mark


class Handlers(dict[type[Request], Callable[[Any], Any]]):
    """By the class of the request."""

    def add(self, *parts: object) -> None:
        """Take in the marked methods of these objects."""
        for part in parts:
            for name, member in vars(type(part)).items():
                if (kind := getattr(member, "handles", None)) is not None:
                    self[kind] = getattr(part, name)
