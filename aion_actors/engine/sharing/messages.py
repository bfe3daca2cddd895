"""Requests and answers as bytes. These are a stored format.

A message is ``[time, answer key, request's class, *its fields]``; the key is nil if nobody waits.
An answer is ``[time, false, value]`` or ``[time, true, [error's class, message, attributes]]``.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import attrs

from aion_actors.engine import inspection, requests
from aion_actors.engine.requests import Request
from aion_actors.engine.schedules import requests as schedules
from aion_actors.engine.sharing import between
from aion_actors.history.chunks import pack, unpack
from aion_actors.model import errors
from aion_actors.model.errors import AionError, StoreDamaged

REQUESTS: dict[str, type[Request]] = {
    kind.__name__: kind
    for kind in (
        between.CallAnswered,
        between.CallNotPending,
        between.CallTakenUp,
        between.Created,
        between.Expired,
        between.ParentRetried,
        between.ScheduledRunEnded,
        between.Step,
        between.StepAnswered,
        between.StepBlocked,
        between.Stop,
        inspection.Measure,
        inspection.Survey,
        requests.AwaitUpdate,
        requests.Cancel,
        requests.CheckStart,
        requests.Delete,
        requests.Discard,
        requests.Follow,
        requests.Imported,
        requests.Pause,
        requests.Ping,
        requests.Query,
        requests.Rerouted,
        requests.Reserved,
        requests.Resume,
        requests.Retry,
        requests.Route,
        requests.Signal,
        requests.Terminate,
        requests.Update,
        schedules.CreateSchedule,
        schedules.DeleteSchedule,
        schedules.PauseSchedule,
        schedules.TriggerSchedule,
        schedules.UpdateSchedule,
    )
}


class Message(NamedTuple):
    sent_microseconds: int
    answer_key: bytes | None
    request: Request


def write_message(message: Message) -> bytes:
    request: Any = message.request
    return pack((*message[:2], type(request).__name__, *attrs.astuple(request, recurse=False)))


def read_message(data: bytes) -> Message:
    try:
        sent, answer_key, name, *fields = unpack(data)
        request = REQUESTS[name](*fields) if name in REQUESTS else None
    except (TypeError, ValueError) as error:
        raise StoreDamaged(f"a request in the inbox cannot be decoded: {error}") from error
    return Message(sent, answer_key, request or _Unknown(name))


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
class _Unknown(Request):
    name: str

    def apply(self, node: object) -> None:
        raise AionError(f"the running engine is too old to know the request {self.name!r}")
