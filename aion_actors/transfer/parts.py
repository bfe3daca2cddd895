"""The lines that are not events: an id's head, and what the store keeps in rows beside it.

Index rows are left out, and worked out again from these.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, get_type_hints

import attrs

from aion_actors.history import attributes, json_fields, outputs, rows
from aion_actors.history.chunks import events_of, new_packer, rows_of, unpack
from aion_actors.history.event_json import event_from_json, event_to_json
from aion_actors.history.json_fields import (
    BOOL,
    CALL,
    HEX,
    INT,
    NAME,
    TEXT,
    TIME,
    VALUE,
    Field,
    Form,
)
from aion_actors.history.links import links_of
from aion_actors.history.queueing import Queueing
from aion_actors.history.run_history import Queued
from aion_actors.history.stream import Stream
from aion_actors.model.choices import choose
from aion_actors.model.codec import decode
from aion_actors.model.errors import InvalidValue, StoreDamaged
from aion_actors.model.events import Event
from aion_actors.model.limits import Limits
from aion_actors.model.misfits import Misfit, brief
from aion_actors.model.queues import placement_of
from aion_actors.model.status import Status
from aion_actors.protocol.schedules import OPTION_CHECKS, Record, Spec, record_key, stream_id
from aion_actors.stores.contract import Chunk

Rows = dict[bytes, bytes]


class Part(NamedTuple):
    """A kind of line. `rows` takes the id's stream, then the value of each field."""

    kind: str
    fields: tuple[Field, ...]
    rows: Callable[..., Rows]

    def line(self, stream: Stream, *values: Any) -> dict[str, Any]:
        given = json_fields.dump_fields(self.fields, values)
        return {"kind": self.kind, "workflow_id": stream.workflow_id, **given}


PARTS: dict[str, Part] = {}

_STATUS = Form(str, lambda given, _: Status(choose(given, tuple(Status), "status")))
_QUEUEING = [
    Field(name, json_fields.form_of(hint)) for name, hint in get_type_hints(Queueing).items()
]


def _read_queueing(given: Any, limits: Limits) -> Queueing:
    if type(given) is not dict:
        raise Misfit(f"must be an object, not {brief(given)}")
    queueing = Queueing(*json_fields.read_fields(_QUEUEING, given, limits))
    placement_of(queueing._asdict())
    return queueing


QUEUEING = json_fields.optional(
    Form(functools.partial(json_fields.dump_fields, _QUEUEING), _read_queueing)
)
_HEAD = json_fields.fields_of(
    Stream,
    key=Field("stream", HEX),
    status=Field("status", _STATUS),
    queueing=Field("queueing", QUEUEING),
    watermark=Field("mark", INT),
    last_microseconds=Field("last_recorded_at", TIME),
)
# Every flag is spelt out: one that fell back to its default would change what the run does.
# Only an export of format 1 lacks the counts of output, and the queueing.
HEAD = json_fields.record(
    Stream,
    {
        name: field
        if name.startswith(("output_", "queueing"))
        else field._replace(default=attrs.NOTHING)
        for name, field in _HEAD.items()
    },
)
_RANGES = json_fields.many(json_fields.array(INT, INT))
ROUTE = (Field("workflow_type", NAME), Field("version", INT))

SPEC = json_fields.fields_of(Spec, every=Field("every_microseconds", json_fields.optional(INT)))
_RECORD = json_fields.fields_of(
    Record,
    spec=Field("spec", json_fields.record(Spec, SPEC)),
    anchor=Field("anchor", TIME),
    next_due=Field("next_due", json_fields.optional(TIME)),
    timer_due=Field("timer_due", json_fields.optional(TIME)),
    missed=Field("missed", json_fields.optional(json_fields.array(TIME, TIME))),
    buffered=Field("buffered", json_fields.optional(json_fields.array(TIME, NAME))),
)


def _part(kind: str, **forms: Form) -> Callable[[Callable[..., Rows]], Part]:
    def register(make_rows: Callable[..., Rows]) -> Part:
        PARTS[kind] = Part(kind, tuple(Field(*each) for each in forms.items()), make_rows)
        return PARTS[kind]

    return register


def _pack(*record: Any) -> bytes:
    return new_packer()(record)


@_part("timer", due_at=TIME, ordinal=INT, run_id=NAME, attempt=INT)
def timer(stream: Stream, due: int, ordinal: int, run_id: str, attempt: int) -> Rows:
    key = rows.timer_key(stream.shard, due, stream.key, ordinal)
    return {key: _pack(stream.workflow_id, run_id, attempt)}


@_part("joiner", step=json_fields.array(NAME, NAME, INT))
def joiner(stream: Stream, step: tuple[str, str, int]) -> Rows:
    return {rows.joiner_key(stream.key, *step[1:]): _pack(*step)}


@_part("schedule", schedule=json_fields.record(Record, _RECORD))
def schedule(stream: Stream, record: Record) -> Rows:
    if stream.workflow_id != stream_id(record.name):
        raise InvalidValue(f"schedule {record.name!r} does not follow its own history")
    options = attrs.asdict(record.spec)
    options["every"] = record.spec.every and record.spec.every / 1e6
    for name, check in OPTION_CHECKS.items():
        if options[name] is not None:
            check(options[name])
    return {record_key(record.name): _pack(*attrs.astuple(record))}


@_part("attributes", values=VALUE)
def _attributes(stream: Stream, data: bytes) -> Rows:
    values = decode(data)
    if type(values) is not dict:
        raise InvalidValue("attributes must be an object")
    found = {rows.owned_key(stream.key, rows.ATTRIBUTES): data}
    for name, value in values.items():
        for prefix in attributes.prefixes(name, value):
            found[prefix + stream.key] = stream.workflow_id.encode()
    return found


@_part("carried", message=Form(event_to_json, event_from_json))
def _carried(stream: Stream, message: Event) -> Rows:
    if not isinstance(message, Queued):
        raise InvalidValue("only a signal or an update is carried over from an earlier run")
    return {rows.owned_key(stream.key, rows.BACKLOG, message.seq): _pack(*rows_of([message]))}


@_part("inherited_child", child_id=NAME, on_parent_close=TEXT, spawned_by=NAME)
def _inherited_child(stream: Stream, child_id: str, policy: str, spawned_by: str) -> Rows:
    choose(policy, ("cancel", "terminate"), "on_parent_close")
    return {rows.child_key(stream.key, child_id): _pack(child_id, policy, spawned_by)}


@_part("heartbeat", ordinal=INT, details=VALUE)
def _heartbeat(stream: Stream, ordinal: int, details: bytes) -> Rows:
    return {rows.owned_key(stream.key, rows.HEARTBEAT, ordinal): details}


@_part("stream_end", name=NAME, offset=INT)
def _output_end(stream: Stream, name: str, offset: int) -> Rows:
    _check_offsets(stream, offset)
    return {outputs.end_key(stream, name): new_packer()(offset)}


@_part(
    "stream_entries", name=NAME, last_offset=INT, values=json_fields.many(VALUE), discard=_RANGES
)
def _output_piece(
    stream: Stream,
    name: str,
    last: int,
    values: tuple[bytes, ...],
    discard: tuple[tuple[int, int], ...],
) -> Rows:
    if bool(values) == bool(discard):
        raise InvalidValue("a stream's entries are either values or the ranges of one reset")
    _check_offsets(stream, *itertools.chain(*discard), last - max(len(values) - 1, 0))
    return {outputs.piece_key(stream, name, last): _pack(values, discard)}


@_part(
    "stream_source",
    source=json_fields.array(INT, INT, INT),
    name=NAME,
    first=INT,
    last=INT,
    seq=INT,
)
def _output_span(
    stream: Stream, source: tuple[int, int, int], name: str, first: int, last: int, seq: int
) -> Rows:
    _check_offsets(stream, first, last)
    if not all(0 <= each <= stream.last_seq for each in (*source, seq)) or source[1] >= 2**32:
        raise InvalidValue("the source of a stream's entries must be a step or turn of the history")
    return {outputs.span_key(stream, outputs.Source(*source), name, first): _pack(last, seq)}


@_part("stream_snapshot", run_id=NAME, last_seq=INT, ended_at=TIME)
def _output_snapshot(stream: Stream, run_id: str, last_seq: int, ended: int) -> Rows:
    if not 0 < last_seq < stream.run_start:
        raise InvalidValue("a snapshot must come before the events of the current run")
    in_index = rows.ended_key(stream.workflow_type, ended, stream.key, last_seq)
    return {
        rows.owned_key(stream.key, rows.OUTPUT_SNAPSHOT, run_id): _pack(last_seq, ended),
        in_index: _pack(stream.workflow_id, run_id),
    }


def _check_offsets(stream: Stream, *offsets: int) -> None:
    if not stream.output_writes:
        raise InvalidValue("the history says that nothing was written to any stream")
    if list(offsets) != sorted(offsets) or offsets[0] < 1:
        raise InvalidValue("a stream's offsets must rise, from 1")


@_part("first_input", input=CALL)
def _first_input(stream: Stream, input_data: bytes) -> Rows:
    return {rows.owned_key(stream.key, rows.FIRST_INPUT): input_data}


@_part(
    "forked_from",
    original_id=NAME,
    run_id=NAME,
    from_seq=json_fields.optional(INT),
    relatives=json_fields.many(NAME),
)
def _forked_from(stream: Stream, *origin: Any) -> Rows:
    return {rows.owned_key(stream.key, rows.FORKED_FROM): _pack(*origin)}


@_part("late_answer", seq=INT, failed=BOOL, data=VALUE)
def _late_answer(stream: Stream, seq: int, failed: bool, data: bytes) -> Rows:
    return {rows.owned_key(stream.key, rows.LATE_ANSWER, seq): _pack(failed, data)}


@_part("awaited_answer", seq=INT, run_id=NAME)
def _awaited_answer(stream: Stream, seq: int, run_id: str) -> Rows:
    return {rows.owned_key(stream.key, rows.LATE_ANSWER, seq): _pack(run_id)}


@_part("blocked_steps", seqs=json_fields.form_of(tuple[int, ...]))
def _blocked_steps(stream: Stream, seqs: tuple[int, ...]) -> Rows:
    if not all(stream.run_start < seq <= stream.last_seq for seq in seqs):
        raise InvalidValue("a blocked step must be an event of the current run")
    return {rows.owned_key(stream.key, rows.BLOCKED_STEPS): rows.pack_numbers(seqs)}


@_part("closed_run", run_id=NAME, first_seq=INT, last_seq=INT, ended_at=TIME)
def closed_run(stream: Stream, run_id: str, first_seq: int, last_seq: int, ended: int) -> Rows:
    if not 0 < first_seq <= last_seq < stream.first_seq:
        raise InvalidValue("a closed run's events must come before those of the current run")
    in_index = rows.ended_key(stream.workflow_type, ended, stream.key, last_seq)
    return {
        rows.owned_key(stream.key, rows.CLOSED_RUN, run_id): _pack(first_seq, last_seq, ended),
        in_index: _pack(stream.workflow_id, run_id),
    }


@_part("key_use", key=NAME, use=TEXT)
def _key_use(stream: Stream, key: str, use: str) -> Rows:
    return {rows.owned_key(stream.key, rows.KEY_USE, key): use.encode()}


@_part("signal_key", key=NAME)
def _signal_key(stream: Stream, key: str) -> Rows:
    return {rows.owned_key(stream.key, rows.SIGNAL_KEY, key): b""}


@_part("secret_signal", name=NAME)
def _secret_signal(stream: Stream, name: str) -> Rows:
    return {rows.owned_key(stream.key, rows.SECRET_SIGNAL, name): b""}


@_part("update_key", key=TEXT, seq=INT)
def _update_key(stream: Stream, key: str, *known: Any) -> Rows:
    return {rows.owned_key(stream.key, rows.UPDATE_KEY, key): _pack(*known)}


_update_outcome = _part("update_outcome", key=TEXT, seq=INT, failed=BOOL, data=VALUE)(
    _update_key.rows
)


def owned_line(stream: Stream, key: bytes, value: bytes) -> dict[str, Any]:
    """The line for one of the rows that last as long as `stream`."""
    rest = key[len(rows.OWNED + stream.key) :]
    kind, which = rest[:1], rest[1:]
    number = int.from_bytes(which, "big")
    match kind:
        case rows.ATTRIBUTES:
            return _attributes.line(stream, value)
        case rows.BACKLOG:
            (message,) = events_of(Chunk(number, value))
            message.workflow_id = stream.workflow_id
            return _carried.line(stream, message)
        case rows.CHILD:
            return _inherited_child.line(stream, *unpack(value))
        case rows.HEARTBEAT:
            return _heartbeat.line(stream, number, value)
        case rows.OUTPUT_END:
            return _output_end.line(stream, which.decode(), unpack(value))
        case rows.OUTPUT_PIECE:
            return _output_piece.line(stream, *outputs.read_position(which), *unpack(value))
        case rows.OUTPUT_SPAN:
            return _output_span.line(stream, *outputs.read_span(key, value))
        case rows.OUTPUT_SNAPSHOT:
            return _output_snapshot.line(stream, which.decode(), *unpack(value))
        case rows.FIRST_INPUT:
            return _first_input.line(stream, value)
        case rows.FORKED_FROM:
            return _forked_from.line(stream, *unpack(value))
        case rows.LATE_ANSWER:
            kept = unpack(value)
            return (_late_answer if kept[1:] else _awaited_answer).line(stream, number, *kept)
        case rows.BLOCKED_STEPS:
            return _blocked_steps.line(stream, rows.unpack_numbers(value))
        case rows.CLOSED_RUN:
            return closed_run.line(stream, which.decode(), *unpack(value))
        case rows.KEY_USE:
            return _key_use.line(stream, which.decode(), value.decode())
        case rows.SIGNAL_KEY:
            return _signal_key.line(stream, which.decode())
        case rows.SECRET_SIGNAL:
            return _secret_signal.line(stream, which.decode())
        case rows.UPDATE_KEY:
            known = unpack(value)
            return (_update_outcome if known[1:] else _update_key).line(
                stream, which.decode(), *known
            )
    raise StoreDamaged(f"it has a row of the unknown kind {kind!r}")


def index_rows(stream: Stream) -> Iterator[tuple[bytes, bytes]]:
    """The rows that follow from a head. A schedule's stream is in no index."""
    if not stream.workflow_type:
        return
    workflow_id = stream.workflow_id.encode()
    yield rows.type_key(stream.workflow_type, stream.key), workflow_id
    yield stream.index_prefix() + stream.key, workflow_id
    for prefix in links_of(stream):
        yield prefix + stream.key, workflow_id
    if stream.has_work:
        yield rows.work_key(stream.shard, stream.key), workflow_id
    if stream.status.ended:
        yield stream.ended_key(), _pack(stream.workflow_id, stream.run_id)
