"""Writing the start of a run, as the store's owner or as any other process.

Another process takes the id by writing the whole start itself, marked as reserved. What only the
owner can know, such as the routed version, it fills in when it first reads that stream.
"""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, NamedTuple

from aion_actors.engine.registry import Registry
from aion_actors.history import rows
from aion_actors.history.attributes import update_attributes
from aion_actors.history.journal import Journal
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.differences import same_call
from aion_actors.model.errors import IdConflict, InvalidValue, StoreDamaged
from aion_actors.model.events import StepAddress, Trace

if TYPE_CHECKING:
    from aion_actors.engine.node import Node


class StartOptions(NamedTuple):
    parent: StepAddress | None = None
    schedule: str | None = None
    timeout_seconds: float | None = None
    attributes_data: bytes | None = None
    trace: Trace = ()


def microseconds(seconds: float | None) -> int | None:
    return None if seconds is None else round(seconds * 1e6)


def write_start(
    journal: Journal,
    workflow_id: str | None,
    key: bytes,
    started: events.WorkflowStarted,
    attributes_data: bytes | None,
) -> Stream:
    run_id = started.run_id
    stream = journal.create(workflow_id or run_id, key, started.workflow_type, run_id)
    journal.begin_run(stream, started)
    if attributes_data is not None:
        given = events.SearchAttributesUpdated(0, 0, attributes_data)
        journal.append(stream, given)
        update_attributes(journal, stream, given.attributes)
    return stream


def start_of(journal: Journal, stream: Stream) -> events.WorkflowStarted:
    return _as_start(journal.event_at(stream, stream.run_start), stream)


def _as_start(first: events.Event, stream: Stream) -> events.WorkflowStarted:
    if not isinstance(first, events.WorkflowStarted):
        raise StoreDamaged(f"workflow {stream.workflow_id!r} does not begin with its start")
    return first


def check_same(journal: Journal, stream: Stream, workflow_type: str, input_data: bytes) -> None:
    """Raise `IdConflict` unless a start with that type and input repeats the stream's own."""
    if stream.workflow_type != workflow_type:
        difference = f"is a {stream.workflow_type!r}, not a {workflow_type!r}"
    else:
        first = journal.row(rows.owned_key(stream.key, rows.FIRST_INPUT))
        if same_call(first or start_of(journal, stream).input_data, input_data):
            return
        difference = "was started with other arguments"
    raise IdConflict(f"workflow {stream.workflow_id!r} exists and {difference}")


def take_up(node: Node, stream: Stream) -> None:
    """Make a reserved start the one that this engine would have written."""
    if stream.shard not in node.epochs:
        return
    journal = node.journal
    recorded = [event for page in journal.pages(stream) for event in page]
    started = _as_start(recorded[0], stream)
    senders_version = started.version
    stream.version = started.version = version_for(started, node.registry)
    started.continue_after_events = node.settings.continue_after_events
    definition = node.registry.find(started.workflow_type, started.version)
    if definition is not None and not senders_version:
        # Nobody has validated the arguments. If they do not fit, the run stalls and says why.
        with contextlib.suppress(InvalidValue):
            limits = node.settings.limits
            started.input_data = definition.signature.admit(started.input_data, limits)
    if started.timeout_microseconds is None and definition is not None:
        started.timeout_microseconds = microseconds(definition.timeout_seconds)
    if (timeout := started.timeout_microseconds) is not None:
        # Even if its sender has written the row, since the timer service has not heard of that.
        journal.set_deadline(stream, 0, started.recorded_microseconds + timeout)
    if node.tracing is not None:
        node.tracing.starting(stream.workflow_id, started)
    stream.reserved = False
    journal.rewrite(stream, recorded)


def version_for(started: events.WorkflowStarted, registry: Registry) -> int:
    """The routed one, unless the arguments fit only the one that their sender had."""
    try:
        routed = registry.routed(started.workflow_type)
        if started.version and started.version != routed.version:
            routed.signature.unpack(started.input_data)
    except InvalidValue:
        return started.version or 1
    return routed.version
