"""Events as records for people and scripts."""

from __future__ import annotations

from typing import Any

import attrs

from aion_actors.history.chunks import EVENT_CLASSES
from aion_actors.history.json_fields import TIME
from aion_actors.model import events
from aion_actors.model.events import Event
from aion_actors.model.text import printable
from aion_actors.model.value_format import MASK
from aion_actors.model.value_tree import load
from aion_actors.operations.forms import EventRecord, Json
from aion_actors.operations.json_values import dumps, stored_to_json
from aion_actors.workflow.snapshots import stored_form

_SUMMARY_CHARACTERS = 160
_SUMMARY_VALUE_BYTES = 2048
# With the seed, a reader could foretell the run's random numbers and ids.
_HIDDEN = {"seed", "run_id", "forebears"}
_FIELDS = {
    kind: [each.name for each in attrs.fields(kind) if each.init and each.name not in _HIDDEN]
    for kind in EVENT_CLASSES.values()
}
_STEP = ("ordinal", "target")
_NAMES = ("name", "workflow_type", "child_id", "target_id", "started_id")
_GIST = ("payload", "result", "outcome", "attributes")
_TEXTS = ("reason", "problem")


def event_record(event: Event, max_value_bytes: int | None = None) -> EventRecord:
    """A value over `max_value_bytes` is left out, as `stored_to_json` does it."""
    return EventRecord(
        event.seq,
        type(event).__name__,
        event.family.value,
        event.recorded_at,
        # A schedule's own stream has its name after a NUL.
        event.workflow_id.removeprefix("\0"),
        event.run_id,
        summary_of(event),
        _data(event, max_value_bytes),
    )


def summary_of(event: Event) -> str:
    """One printable line, of a bounded length."""
    line = printable(" ".join(_summary_parts(event))[: _SUMMARY_CHARACTERS + 1])
    return line if len(line) <= _SUMMARY_CHARACTERS else f"{line[: _SUMMARY_CHARACTERS - 1]}…"


def _summary_parts(event: Event) -> list[str]:
    match event:
        case events.StateEntered(previous=None):
            return [event.name, "(the first state)"]
        case events.StateEntered():
            cause = "its timeout" if event.signal is None else f"signal {event.signal}"
            return [f"{event.previous} -> {event.name} on {cause}"]
        case events.ChildWorkflowStopRequested():
            verb = "terminate" if event.terminate else "cancel"
            return [verb, f"{event.child_id}:", event.reason]
        case events.WorkflowQueued(is_delayed=True):
            return [f"until {_to_the_second(TIME.dump(event.deadline_microseconds))}"]
        case events.WorkflowQueued():
            return [f"in {describe_place(event.queue, event.group, event.priority)}"]
        case events.WorkflowStarted() if event.snapshot_data:
            kept = kept_in(event.snapshot_data, _SUMMARY_VALUE_BYTES)
            return [event.workflow_type, "from a snapshot", *[_shown(kept)] * (kept is not None)]
    data = _data(event, _SUMMARY_VALUE_BYTES)
    parts = [f"#{data[key]}" for key in _STEP if data.get(key)][-1:]
    if not isinstance(data.get("target"), int) and event.family == "workflow":
        parts = []
    parts += [data[key] for key in _NAMES if data.get(key)]
    if "attempt" in data:
        parts.append(f"attempt {data['attempt']}")
    if data.get("args") or data.get("kwargs"):
        parts.append(_call(data["args"], data.get("kwargs", {})))
    parts += [_shown(data[key]) for key in _GIST if data.get(key) is not None]
    if (failure := data.get("failure")) is not None:
        known = "type" in failure
        parts.append(f"{failure['type']}: {failure['message']}" if known else _shown(failure))
    parts += [data[key] for key in _TEXTS if data.get(key)]
    if items := data.get("items"):
        parts.append(", ".join(f"{kind} {name}" for kind, name, _, _ in items))
    if "message_seq" in data:
        parts.append(f"(event {data['message_seq']})")
    if spans := data.get("abandoned"):
        numbers = (str(first) if first == last else f"{first}-{last}" for first, last in spans)
        parts.append(f"abandons event {', '.join(numbers)}")
    if "due_at" in data:
        parts.append(f"due {_to_the_second(data['due_at'])}")
    return parts


def _to_the_second(time: object) -> str:
    return f"{str(time).split('.')[0]}Z"


def describe_place(queue: str | None, group: str | None, priority: int) -> str:
    """Such as ``queue imports, group acme, priority 1``, without what is not set."""
    parts = {"queue": queue, "group": group, "priority": priority}
    return ", ".join(f"{name} {value}" for name, value in parts.items() if value)


def kept_in(snapshot_data: bytes, max_bytes: int | None) -> Json:
    """The user's part of a snapshot: a machine's data or an entity's state. Else None."""
    snapshot = load(snapshot_data) if snapshot_data else {}
    return stored_to_json(stored_form(snapshot.get("data", snapshot.get("state"))), max_bytes)


def call_to_json(input_data: bytes, max_bytes: int | None) -> tuple[Json, Json]:
    """The positional arguments of a stored call, and its keywords."""
    call = stored_to_json(input_data, max_bytes)
    return (call[0], call[1]) if isinstance(call, list) else (call, {})


def _call(args: Json, kwargs: dict[str, Json]) -> str:
    given = map(dumps, args) if isinstance(args, list) else [_shown(args)]
    return f"({', '.join([*given, *(f'{key}={dumps(each)}' for key, each in kwargs.items())])})"


def _shown(value: Json) -> str:
    if isinstance(value, dict) and "$omitted" in value:
        return f"<{value['$omitted']:,} bytes>"
    return dumps(value)


def _data(event: Event, max_bytes: int | None) -> dict[str, Json]:
    data: dict[str, Any] = {}
    for name in _FIELDS[type(event)]:
        value = getattr(event, name)
        if name == "input_data":
            data["args"], data["kwargs"] = call_to_json(value, max_bytes)
        elif name == "failure_data" or (name == "data" and getattr(event, "failed", False)):
            data["failure"] = _failure(value, max_bytes)
        elif name == "payload_data" and getattr(event, "is_secret", False):
            data["payload"] = MASK
        elif name in ("snapshot_data", "headers_data") and not value:
            pass
        elif name.endswith("data"):
            key = "outcome" if name == "data" else name.removesuffix("_data")
            data[key] = stored_to_json(value, max_bytes)
        elif name == "due_microseconds":
            data["due_at"] = TIME.dump(value)
        elif name == "deadline_microseconds":
            data["deadline"] = None if value is None else TIME.dump(value)
        else:
            data[name] = value
    return data


def _failure(data: bytes, max_bytes: int | None) -> Json:
    """Its type and message are kept, however large the rest is."""
    failure = stored_to_json(data)
    if max_bytes is not None and len(data) > max_bytes:
        failure["message"] = failure["message"][:max_bytes]
        failure["attributes"] = {"$omitted": len(data)}
        failure.pop("traceback", None)
    return failure
