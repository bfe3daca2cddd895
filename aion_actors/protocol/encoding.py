"""Requests and answers as bytes. These are a stored format.

A message is ``[time, answer key, request's class, *its fields]``; the key is nil if nobody waits.
An answer is ``[time, false, value]`` or ``[time, true, [error's class, message, attributes]]``.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple, cast

import attrs

from aion_actors.history.chunks import pack, unpack
from aion_actors.model import errors
from aion_actors.model.errors import AionError, StoreDamaged
from aion_actors.protocol import between, requests, starting
from aion_actors.protocol.requests import Delivery, Request

REQUESTS: dict[str, type[Request]] = {
    name: kind
    for module in (requests, between, starting)
    for name, kind in vars(module).items()
    if Request in getattr(kind, "__bases__", ()) and kind.delivery is not Delivery.NEVER
}
"""By name, the requests that can be in an inbox."""

_FIELDS = {
    kind: [field.name for field in attrs.fields(cast(Any, kind)) if field.init]
    for kind in REQUESTS.values()
}


class Message(NamedTuple):
    sent_microseconds: int
    answer_key: bytes | None
    request: Request


def write_message(message: Message) -> bytes:
    sent, answer_key, request = message
    fields = [getattr(request, name) for name in _FIELDS[type(request)]]
    return pack((sent, answer_key, type(request).__name__, *fields))


def read_message(data: bytes) -> Message:
    try:
        sent, answer_key, name, *fields = unpack(data)
        request = REQUESTS[name](*fields) if name in REQUESTS else None
    except (TypeError, ValueError) as error:
        raise StoreDamaged(f"a request in the inbox cannot be decoded: {error}") from error
    return Message(sent, answer_key, request or UnknownRequest(name))


def wake_message(shard: int, workflow_ids: Iterable[str]) -> bytes:
    """What tells the owner of runs that have been written behind its back."""
    return write_message(Message(0, None, requests.Imported(list(workflow_ids), shard)))


def write_answer(now_microseconds: int, value: object, error: BaseException | None) -> bytes:
    if error is None:
        return pack((now_microseconds, False, value))
    texts = {name: text for name, text in vars(error).items() if type(text) is str}
    return pack((now_microseconds, True, (type(error).__name__, str(error), texts)))


def read_answer(data: bytes) -> tuple[Any, AionError | None]:
    """The value, or the error."""
    _, failed, value = unpack(data)
    if not failed:
        return value, None
    name, message, texts = value
    kind = getattr(errors, name, None)
    if not (isinstance(kind, type) and issubclass(kind, AionError)):
        return None, AionError(f"{name}: {message}")
    error = kind.__new__(kind, message)
    vars(error).update(texts)
    return None, error


@attrs.define
class UnknownRequest(Request):
    """Stands for a request of a later release."""

    name: str
