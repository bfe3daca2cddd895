"""The messages and the work that a run has not dealt with: listing, reporting and discarding."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import attrs

from aion_actors.engine.crashes import message_of
from aion_actors.engine.rollover import stored_backlog
from aion_actors.history.run_history import Queued
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.errors import Failure, InvalidValue, WorkflowCrashed
from aion_actors.model.events import Event
from aion_actors.model.failures import encode_failure
from aion_actors.model.status import Status
from aion_actors.model.text import printable
from aion_actors.runtime.tracebacks import format_traceback
from aion_actors.workflow import unhandled

if TYPE_CHECKING:
    from aion_actors.engine.node import Node

logger = logging.getLogger("aion_actors")

_MAX_LISTED = 100
_CRASHED = "the code crashed after taking it"


@attrs.frozen
class Unhandled:
    """Something that a run has not dealt with, and why. `count` of them are alike.

    `kind` is ``signal``, ``update``, ``activity``, ``task``, ``child``, ``entity`` or ``other``.
    While the run is open, `seq` is the number of the message's event, which `Run.discard` takes.
    """

    kind: str
    name: str
    reason: str
    seq: int | None = None
    count: int = 1


def listed(stream: Stream, history: Sequence[Event], carried: Iterable[Queued]) -> list[Unhandled]:
    """What `describe` shows. Of a run that is going on, only what will not sort itself out."""
    if stream.status.ended:
        notes = [each for each in history if isinstance(each, events.WorkLeftUnhandled)]
        return [Unhandled(*item[:3], count=item[3]) for note in notes for item in note.items]
    only_set_aside = stream.status is not Status.STALLED
    waiting = _waiting(stream, history, carried, only_set_aside=only_set_aside)
    order = sorted(waiting, key=lambda seq: (waiting[seq].reason != _CRASHED, seq))
    return [waiting[seq] for seq in order[:_MAX_LISTED]]


def discard(node: Node, stream: Stream, seq: int) -> None:
    """An operator gives up a message. A stalled run is tried again without it."""
    history = (event for page in node.journal.pages(stream) for event in page)
    message = _waiting(stream, history, stored_backlog(node, stream)).get(seq)
    if message is None:
        raise InvalidValue(
            f"event {seq} of workflow {stream.workflow_id!r} is neither an unfinished update nor "
            "a signal that is listed as unhandled; describe the run to see those"
        )
    node.residency.drop(stream.workflow_id)
    _record_discard(node, stream, seq, Failure(f"{message.kind} {message.name!r} was discarded"))
    if stream.status is Status.STALLED:
        node.lifecycle.carry_on(stream, events.WorkflowRevived())


def fail_update(
    node: Node, stream: Stream, request: events.UpdateRequested, error: BaseException
) -> None:
    """Its handler has crashed in the turn that began it, so a replay without it undoes all."""
    trace = format_traceback(error)
    failure = WorkflowCrashed(type(error).__name__, message_of(error), trace)
    _record_discard(node, stream, request.seq, failure)
    node.lifecycle.report(stream, error, "has failed update %r, which crashed", request.name)


def note_messages(node: Node, stream: Stream) -> None:
    """Record the messages that are left by a run that is ended without a turn of its own."""
    resident = node.residency.residents.get(stream.workflow_id)
    execution = None if resident is None else resident.execution
    # Only its code knows which it has taken, and such an end does not wait for a replay.
    if execution is not None and execution.process.turn == stream.mark:
        note = unhandled.note(0, unhandled.messages(execution.process))
    else:
        item = ("other", "signals or updates", "its code had not taken them")
        note = unhandled.note(0, [item] * stream.pending_signals)
    node.journal.append(stream, note)
    report(node, stream, note)


def report(node: Node, stream: Stream, note: events.WorkLeftUnhandled) -> None:
    def warn() -> None:
        for kind, name, reason, count in note.items:
            times = f" ({count} times)" if count > 1 else ""
            message = "Workflow %r ended and left %s %r unhandled%s: %s"
            logger.warning(message, stream.workflow_id, kind, name, times, printable(reason))

    node.commits.after(warn)


def _record_discard(node: Node, stream: Stream, seq: int, failure: Failure) -> None:
    failure_data = encode_failure(failure, node.settings.limits)
    node.lifecycle.arrive(stream, events.MessageDiscarded(seq, stream.mark, failure_data))


def _waiting(
    stream: Stream,
    history: Iterable[Event],
    carried: Iterable[Queued],
    *,
    only_set_aside: bool = False,
) -> dict[int, Unhandled]:
    """By number, the messages of an open run that history alone shows to be unhandled."""
    found: dict[int, Unhandled] = {}
    messages: dict[int, tuple[str, str]] = {}

    def add(seq: int, reason: str) -> None:
        found[seq] = Unhandled(*messages[seq], reason, seq)

    for event in itertools.chain(carried, history):
        match event:
            case events.UpdateRequested() if not only_set_aside:
                messages[event.seq] = ("update", event.name)
                add(event.seq, "it is not done")
            case events.SignalReceived() if not only_set_aside:
                messages[event.seq] = ("signal", event.name)
                if event.seq > stream.mark:
                    add(event.seq, "it is not received")
            case events.SignalSetAside():
                messages[event.signal_seq] = ("signal", event.name)
                add(event.signal_seq, f"its payload does not fit: {event.problem}")
            case events.WorkflowStalled(message_seq=int(seq)):
                # The turn that took it was not recorded, so it waits for as long as this stall.
                if event.seq == stream.status_seq and seq in messages:
                    add(seq, _CRASHED)
            case events.SignalRestored():
                found.pop(event.signal_seq, None)
            case events.MessageDiscarded():
                found.pop(event.message_seq, None)
            case events.UpdateCompleted():
                found.pop(event.request_seq, None)
    return found
