"""Requests that wait in the inbox, or for a check. Some are acknowledged, so an export has them."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator
from typing import Any

from aion_actors.history import json_fields, rows
from aion_actors.history.json_fields import INT, NAME, TIME, VALUE, Field, Form
from aion_actors.model.errors import InvalidValue
from aion_actors.model.limits import Limits
from aion_actors.model.misfits import Misfit, brief
from aion_actors.protocol import between, requests
from aion_actors.protocol.encoding import REQUESTS, Message, read_message
from aion_actors.protocol.schedules import stream_id
from aion_actors.stores.contract import Mail, Store
from aion_actors.transfer.parts import QUEUEING, SPEC


def _dump_options(options: dict[str, Any]) -> dict[str, Any]:
    return json_fields.dump_fields([SPEC[name] for name in options], options.values())


def _read_options(given: Any, limits: Limits) -> dict[str, Any]:
    if type(given) is not dict:
        raise Misfit(f"must be an object, not {brief(given)}")
    names = {field.key: name for name, field in SPEC.items()}
    fields = {names[key]: SPEC[names[key]] for key in given if key in names}
    return dict(zip(fields, json_fields.read_fields(fields.values(), given, limits), strict=True))


_OPTIONS = Form(_dump_options, _read_options)
_SPECIAL = {
    "workflow_id": Field("workflow_id", NAME),
    "entity": Field("entity", json_fields.optional(json_fields.array(NAME, VALUE, INT))),
    "attributes_data": Field("attributes", json_fields.optional(VALUE)),
    "queueing": Field("queueing", QUEUEING),
    "signal": Field(
        "signal", json_fields.optional(json_fields.array(NAME, VALUE, json_fields.optional(NAME)))
    ),
    "spec": Field("spec", _OPTIONS),
    "changes": Field("changes", _OPTIONS),
}
_FORMS = {
    name: json_fields.record(kind, json_fields.fields_of(kind, **_SPECIAL))
    for name, kind in REQUESTS.items()
    if kind.exported
}


def all_mail(store: Store) -> list[Mail]:
    """What is in every inbox at one moment, oldest first."""
    return store.inboxes(range(store.shard_count), sys.maxsize)


def is_change(message: Message) -> bool:
    """Whether it is part of the store's state, and not only of use to a caller who waits."""
    return type(message.request).__name__ in _FORMS


def deferred(store: Store) -> Iterator[Message]:
    """The requests that have left the inbox for their runs' own queues, or for runs to come."""
    for table in (rows.DEFERRED, rows.KEPT):
        yield from (read_message(row) for _, row in rows.each_with_prefix(store, table))


def waiting(store: Store) -> Iterator[Message]:
    """The requests for a change, each run's in order, as if nobody waited for their answers."""
    # The inbox is read first, so that one which leaves it meanwhile is not missed.
    mail = (read_message(each.message) for each in all_mail(store))
    for message in filter(is_change, itertools.chain(deferred(store), mail)):
        yield message._replace(answer_key=None)


def target_of(message: Message) -> str | None:
    """The id of the stream that it would add to."""
    request: Any = message.request
    if hasattr(request, "workflow_id"):
        return str(request.workflow_id)
    is_of_the_store = isinstance(request, requests.Route) or hasattr(request, "queue")
    return None if is_of_the_store else stream_id(request.name)


def asker_of(message: Message) -> str | None:
    """The id of the run that sent it, if that is owed an answer."""
    request = message.request
    if isinstance(request, between.Step):
        return request.sender_id
    return request.caller[0] if isinstance(request, between.CallTakenUp) else None


def request_line(message: Message) -> dict[str, Any]:
    name, sent_at = type(message.request).__name__, TIME.dump(message.sent_microseconds)
    fields = _FORMS[name].dump(message.request)
    return {"kind": "request", "request": name, "sent_at": sent_at, **fields}


def read_request(form: dict[str, Any], limits: Limits) -> Message:
    name = form.pop("request", None)
    if type(name) is not str or name not in _FORMS:
        raise InvalidValue(f"no request is named {brief(name)}")
    try:
        sent = TIME.read(form.pop("sent_at", None), limits)
    except Misfit as misfit:
        raise misfit.at(".sent_at") from None
    return Message(sent, None, _FORMS[name].read(form, limits))
