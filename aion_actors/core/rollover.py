"""Continue-as-new: closing a run, and beginning the id's next with what carries over."""

from __future__ import annotations

import itertools

from aion_actors.core.batch import BatchJournal
from aion_actors.core.callers import Callers
from aion_actors.core.endings import Endings
from aion_actors.core.inherited_children import hand_over
from aion_actors.history import outputs, rows
from aion_actors.history.reading import carried_in
from aion_actors.history.refusals import update_cut_off
from aion_actors.history.run_history import Queued, RunHistory
from aion_actors.history.starting import microseconds, start_of
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.ids import IdSource
from aion_actors.model.settings import Settings
from aion_actors.nif.child import SupervisedStep
from aion_actors.nif.context import RunContext
from aion_actors.workflow.definition import Definition
from aion_actors.workflow.registry import Registry


class Rollover:
    def __init__(
        self,
        journal: BatchJournal,
        registry: Registry,
        settings: Settings,
        ids: IdSource,
        callers: Callers,
        endings: Endings,
    ) -> None:
        self._journal, self._registry, self._settings = journal, registry, settings
        self._ids, self._callers, self._endings = ids, callers, endings

    def roll_over(
        self, stream: Stream, command: events.WorkflowContinuedAsNew, process: RunContext
    ) -> None:
        """Leaves the next run's history on the stream, for the same process to take up."""
        journal, workflow_id = self._journal, stream.workflow_id
        old, definition = start_of(journal, stream), self._registry.routed(stream.workflow_type)
        pending = self._endings.release(stream)
        for step in process.steps.values():
            # A retry sends the start again, though the step may have heard that its child runs.
            if isinstance(step, SupervisedStep) and (step.running.tick is None or stream.retry_seq):
                self._endings.call_off(stream, step.command.child_id)
        hand_over(journal, stream, pending.children.values())
        cancel = _pending_cancel(process)
        history = _hand_over_backlog(journal, stream, process)
        journal.append(stream, command)
        if stream.run_start == 1 and not definition.is_entity:
            journal.put(rows.owned_key(stream.key, rows.FIRST_INPUT), old.input_data)
        if command.snapshot_data:
            if stream.retry_seq or not definition.is_entity:
                journal.forget_closed_runs(stream)
            journal.trim(stream, stream.last_seq + 1)
            if stream.output_bytes and journal.rows_under(outputs.run_prefix(stream)):
                key = rows.owned_key(stream.key, rows.OUTPUT_SNAPSHOT, stream.run_id)
                journal.put(key, journal.pack((stream.last_seq, stream.last_microseconds)))
                journal.mark_ended(stream)
            # The code has not asked for another run, and so gets no more time.
            timeout = max(pending.due[0] - journal.now(), 0) if 0 in pending.due else None
        else:
            journal.close_run(stream)
            timeout = self._timeout(old, definition)
        for seq in process.open_updates or ():
            self._callers.settle(workflow_id, seq, None, update_cut_off(workflow_id))
        _, run_id, seed = self._ids.new_run(journal.now())
        started = events.WorkflowStarted(
            stream.workflow_type,
            definition.version,
            run_id,
            seed,
            command.input_data,
            old.parent,
            timeout,
            old.schedule,
            self._settings.continue_after_events,
            has_backlog=bool(history.backlog),
            cancel=cancel,
            snapshot_data=command.snapshot_data,
            headers_data=old.headers_data,
        )
        if journal.on_boundary is not None:
            journal.on_boundary(stream, command, started)
        stream.history = history
        journal.begin_run(stream, started)

    def _timeout(self, old: events.WorkflowStarted, new: Definition) -> int | None:
        """Return the new version's run timeout, unless `start` was given one of its own."""
        former = self._registry.loaded(old.workflow_type, old.version)
        if old.timeout_microseconds == microseconds(former.timeout_seconds):
            return microseconds(new.timeout_seconds)
        return old.timeout_microseconds


def stored_backlog(journal: BatchJournal, stream: Stream) -> list[Queued]:
    """Return what earlier runs left to the current one, in order."""
    return carried_in(stream, journal.rows_under(rows.owned_key(stream.key, rows.BACKLOG)))


def _hand_over_backlog(journal: BatchJournal, stream: Stream, process: RunContext) -> RunHistory:
    """Each message is copied to a row by the first run that leaves it, and by no later one."""
    history = RunHistory(0)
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
            journal.put(key, journal.pack_event(message))
    return history


def _pending_cancel(process: RunContext) -> tuple[str | None] | None:
    interrupts = process.main.interrupts if process.main is not None else []
    for cause in itertools.chain(interrupts, process.history.arrivals):
        if isinstance(cause, events.WorkflowCancelRequested):
            return (cause.reason,)
    return None
