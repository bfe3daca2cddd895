"""Events as JSON objects and back, exactly. Values take the form that `value_json` gives them."""

from __future__ import annotations

from typing import Any

from aion_actors.history import json_fields
from aion_actors.history.chunks import EVENT_CLASSES
from aion_actors.history.json_fields import INT, TEXT, TIME, Field
from aion_actors.model.errors import InvalidValue
from aion_actors.model.events import Event
from aion_actors.model.limits import DEFAULT_LIMITS, Limits
from aion_actors.model.misfits import Misfit, brief

_COMMON = {
    "workflow_id": Field("workflow_id", TEXT, ""),
    "seq": Field("seq", INT),
    "recorded_microseconds": Field("recorded_at", TIME),
    "run_id": Field("run_id", TEXT, ""),
}
_CLASSES = {kind.__name__: kind for kind in EVENT_CLASSES.values()}
_OWN = {
    kind: json_fields.fields_of(kind, due_microseconds=Field("due_at", TIME))
    for kind in _CLASSES.values()
}
_FIELDS = {kind: {**_COMMON, **own} for kind, own in _OWN.items()}


def event_to_json(event: Event) -> dict[str, Any]:
    """Return what `json.dumps` takes: the class's name under ``event``, and every field."""
    fields = _FIELDS[type(event)]
    values = (getattr(event, name) for name in fields)
    return {"event": type(event).__name__, **json_fields.dump_fields(fields.values(), values)}


def event_from_json(form: Any, limits: Limits = DEFAULT_LIMITS) -> Event:
    """Return the event that parsed JSON stands for, or raise `InvalidValue`."""
    if type(form) is not dict:
        raise InvalidValue(f"an event must be an object, not {brief(form)}")
    given = dict(form)
    name = given.pop("event", None)
    kind = _CLASSES.get(name) if type(name) is str else None
    if kind is None:
        raise InvalidValue(f"no event is named {brief(name)}")
    fields = _FIELDS[kind]
    try:
        read = json_fields.read_fields(fields.values(), given, limits)
    except Misfit as misfit:
        raise misfit.refusal(kind.__name__) from None
    values = dict(zip(fields, read, strict=True))
    event = kind(*(values[name] for name in _OWN[kind]))
    for name in _COMMON:
        setattr(event, name, values[name])
    return event
