"""Continue-as-new: closing a run, and beginning the id's next with what carries over."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

from aion_actors.history import rows
from aion_actors.history.chunks import events_of, rows_of
from aion_actors.history.run_history import Queued, RunHistory
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.nif.context import ProcessContext
from aion_actors.stores.contract import Chunk
from aion_actors.workflow.definition import Definition

if TYPE_CHECKING:
    from aion_actors.engine.node import Node


def roll_over(
    node: Node, stream: Stream, command: events.WorkflowContinuedAsNew, process: ProcessContext
) -> None:
    """Leaves the next run's history on the stream, for the same process to take up."""
    journal, old = node.journal, node.lifecycle.started(stream)
    definition = node.registry.routed(stream.workflow_type)
    # An earlier run's child may have ended with nobody to tell, so each is looked up.
    children = node.endings.release(stream).children.values()
    running = node.endings.running_children(stream.workflow_id, children)
    carried = tuple((child.workflow_id, policy) for child, policy in running)
    cancel = _pending_cancel(process)
    history = _hand_over_backlog(node, stream, process)
    journal.append(stream, command)
    if definition.is_entity:
        journal.trim(stream, stream.last_seq + 1)
    else:
        if stream.run_start == 1:
            journal.put(rows.owned_key(stream.key, rows.FIRST_INPUT), old.input_data)
        journal.close_run(stream)
        node.retention.run_closed(stream.workflow_type)
    if process.open_updates:
        node.updates.run_closed(stream, process.open_updates)
    _, run_id, seed = node.ids.new_run(node.now_microseconds())
    started = events.WorkflowStarted(
        stream.workflow_type,
        definition.version,
        run_id,
        seed,
        command.input_data,
        old.parent,
        _timeout(node, old, definition),
        old.schedule,
        node.settings.continue_after_events,
        carried,
        bool(history.backlog),
        cancel,
    )
    if node.tracing is not None:
        node.tracing.continuing(stream, started)
    stream.history = history
    journal.begin_run(stream, started)


def _timeout(node: Node, old: events.WorkflowStarted, new: Definition) -> int | None:
    """The new version's run timeout, unless `start` was given one of its own."""
    former, latest = (
        None if each.timeout_seconds is None else round(each.timeout_seconds * 1e6)
        for each in (node.registry.loaded(old.workflow_type, old.version), new)
    )
    return latest if old.timeout_microseconds == former else old.timeout_microseconds


def stored_backlog(node: Node, stream: Stream) -> list[Queued]:
    """What earlier runs left to the current one, in order."""
    found = []
    for key, value in node.journal.rows_under(rows.owned_key(stream.key, rows.BACKLOG)):
        (event,) = events_of(Chunk(int.from_bytes(key[-8:], "big"), value))
        if isinstance(event, Queued):
            found.append(event)
    return found


def _hand_over_backlog(node: Node, stream: Stream, process: ProcessContext) -> RunHistory:
    """Each message is copied to a row by the first run that leaves it, and by no later one."""
    journal, history = node.journal, RunHistory(0)
    for seq in process.backlog_taken:
        journal.put(rows.owned_key(stream.key, rows.BACKLOG, seq), None)
    history.backlog = {name: each.signals for name, each in process.signals.items() if each.signals}
    for arrival in process.history.arrivals:
        if isinstance(arrival, Queued):
            history.add_to_backlog(arrival)
    for queue in history.backlog.values():
        newest_first = (message for _, message in reversed(queue))
        for message in itertools.takewhile(lambda each: each.seq > stream.run_start, newest_first):
            key = rows.owned_key(stream.key, rows.BACKLOG, message.seq)
            journal.put(key, journal.pack(rows_of([message])))
    return history


def _pending_cancel(process: ProcessContext) -> tuple[str | None] | None:
    interrupts = process.main.interrupts if process.main is not None else []
    for cause in itertools.chain(interrupts, process.history.arrivals):
        if isinstance(cause, events.WorkflowCancelRequested):
            return (cause.reason,)
    return None
