"""Choosing the run that takes a call: a new one, the id's current one, or the one after that."""

from __future__ import annotations

import attrs

from aion_actors.core.batch import BatchJournal
from aion_actors.core.callers import NEXT_RUN, Callers
from aion_actors.core.handlers import Waiting, handles
from aion_actors.core.kept import Kept
from aion_actors.core.lookup import find_stream
from aion_actors.core.starts import Starts
from aion_actors.history import rows
from aion_actors.history.queueing import NO_QUEUEING
from aion_actors.history.refusals import check_can_hold, check_can_queue
from aion_actors.history.starting import check_type, find_repeated, hold, was_started_with
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.errors import (
    IdConflict,
    InvalidValue,
    NotRunning,
    StoreDamaged,
    TooManySignals,
    WorkflowNotFound,
)
from aion_actors.model.ids import IdSource
from aion_actors.model.status import Status
from aion_actors.protocol import keys
from aion_actors.protocol.encoding import write_answer
from aion_actors.protocol.queues import check_known
from aion_actors.protocol.requests import RunIdentity
from aion_actors.protocol.starting import AwaitRun, FindLatest, HoldSignal, StartById
from aion_actors.workflow.registry import Registry

_REFUSALS = (IdConflict, InvalidValue, NotRunning, TooManySignals, WorkflowNotFound)


class StartsById:
    def __init__(
        self,
        journal: BatchJournal,
        registry: Registry,
        ids: IdSource,
        callers: Callers,
        starts: Starts,
        kept: Kept,
    ) -> None:
        self._journal, self._registry, self._ids = journal, registry, ids
        self._callers, self._starts, self._kept = callers, starts, kept

    @handles(StartById)
    def start(self, call: StartById) -> object:
        journal, identity, refusal = self._journal, None, None
        self._begin_kept(call.workflow_id)
        try:
            identity = self._take(call)
        except _REFUSALS as error:
            refusal = error
        journal.put(rows.EXPECTED + call.workflow_id.encode(), None)
        if call.receipt:
            journal.put(rows.ANSWERS + call.receipt, write_answer(journal.now(), identity, refusal))
        return refusal or identity

    @handles(HoldSignal)
    def hold_signal(self, signal: HoldSignal) -> object:
        refusal = None
        try:
            self._hold(signal)
        except _REFUSALS as error:
            refusal = error
        self._journal.put(rows.EXPECTED + signal.workflow_id.encode(), None)
        return refusal

    @handles(FindLatest)
    def find_latest(self, request: FindLatest) -> RunIdentity:
        stream = find_stream(self._journal, request.workflow_id)
        start = self._kept.start_for(request.workflow_id)
        return RunIdentity.of(stream) if start is None else _identity_of(start, stream)

    @handles(AwaitRun)
    def await_run(self, request: AwaitRun) -> Waiting | None:
        start = self._kept.start_for(request.workflow_id)
        is_kept = start is not None and start.run_id == request.run_id
        return Waiting(request.workflow_id, NEXT_RUN, request) if is_kept else None

    def fall_due(self, workflow_id: str, number: int) -> None:
        """The timer of a kept request has fired."""
        if number:
            self._kept.expire(workflow_id, number)
        else:
            self._begin_kept(workflow_id)

    def _hold(self, signal: HoldSignal) -> None:
        journal, workflow_id = self._journal, signal.workflow_id
        if signal.until is None:
            start = self._kept.start_for(workflow_id)
            is_early = start is not None and signal.run_id in (None, start.run_id)
        else:
            is_early = journal.find(workflow_id) is None
        if is_early:
            self._check_room(signal, None)
            self._kept.add_signal(signal)
            return
        stream = find_stream(journal, workflow_id)
        began = int.from_bytes(stream.key[:8], "big")
        if signal.unattended and signal.until is not None and signal.until < began:
            self._kept.report_expired(signal)
        elif keys.look_up(journal, stream, signal.plain()) is None:
            self._check_room(signal, stream)
            self._kept.deliver(signal)

    def _take(self, call: StartById) -> RunIdentity:
        """Raises any refusal before it changes anything."""
        journal, workflow_id = self._journal, call.workflow_id
        stream, signal = journal.find(workflow_id), None
        if call.signal is not None:
            signal = HoldSignal(workflow_id, *call.signal)
            signal.unattended = call.unattended
        if not call.unattended:
            check_known(journal.store, self._registry.queues, call.queueing)
        if stream is not None:
            check_type(stream, call.workflow_type)
            if signal is not None and keys.look_up(journal, stream, signal.plain()) is not None:
                return RunIdentity.of(stream)
        call = self._settled(call)
        if stream is None or call.reuses(stream.status):
            stream = self._begin(call, stream)
        elif call.is_debounced and not self._can_put_off(stream, call):
            return _identity_of(self._keep(call, signal), stream)
        elif signal is not None or call.is_debounced:
            self._check_room(signal, stream)
            if call.is_debounced:
                self._put_off(stream, call)
        else:
            find_repeated(journal, workflow_id, call.workflow_type, call.input_data)
        if signal is not None:
            self._kept.deliver(signal)
        return RunIdentity.of(stream)

    def _settled(self, call: StartById) -> StartById:
        version, data = self._starts.settle(call.workflow_type, call.version, call.input_data)
        return attrs.evolve(call, version=version, input_data=data)

    def _begin(self, call: StartById, stream: Stream | None) -> Stream:
        start = (call.version, call.input_data, call.options())
        if stream is None:
            return self._starts.create(call.workflow_id, call.workflow_type, *start)
        self._starts.start_again(stream, *start)
        return stream

    def _begin_kept(self, workflow_id: str) -> None:
        """Begin the id's kept start, if it has one and no run is in the way."""
        if workflow_id not in self._kept:
            return
        try:
            stream = self._journal.find(workflow_id)
        except StoreDamaged as error:
            self._journal.batch.warn("Workflow %r cannot be started again: %s", workflow_id, error)
            return
        if stream is not None and not stream.status.ended:
            return
        if (start := self._kept.start_for(workflow_id)) is None:
            return
        self._kept.set_start(workflow_id, None)
        self._callers.settle(workflow_id, NEXT_RUN, None)
        if stream is None or stream.workflow_type == start.workflow_type:
            self._begin(self._settled(start), stream)
        else:
            problem = "A debounced start of %r is dropped: the id was deleted, and is now a %r"
            self._journal.batch.warn(problem, workflow_id, stream.workflow_type)

    def _can_put_off(self, stream: Stream, call: StartById) -> bool:
        """Whether the run is a debounced one of the same version that has never been admitted."""
        return (
            stream.is_waiting
            and bool((stream.queueing or NO_QUEUEING).debounce_limit)
            and not (stream.watermark or stream.retry_seq)
            and stream.version == call.version
            # Each call adds to its history, which must leave room for its own work.
            and stream.event_count < self._registry.limits.max_events // 2
            and self._kept.start_for(stream.workflow_id) is None
        )

    def _put_off(self, stream: Stream, call: StartById) -> None:
        """A run that is in line for its queue keeps its place there."""
        journal, old = self._journal, stream.queueing or NO_QUEUEING
        if not was_started_with(journal, stream, call.input_data):
            journal.append(stream, events.ArgumentsReplaced(call.input_data))
            journal.put(rows.owned_key(stream.key, rows.FIRST_INPUT), call.input_data)
        if not old.ticket and (new := old.put_off(call.queueing)) != old:
            stream.queueing = new
            journal.touch(stream)
            if stream.status is Status.QUEUED:
                hold(journal, stream, is_put_off=True)

    def _keep(self, call: StartById, signal: HoldSignal | None) -> StartById:
        """Return the id's kept start, which is now this call or has its arguments."""
        self._check_room(signal, None)
        if (start := self._kept.start_for(call.workflow_id)) is None:
            run_id = call.run_id or self._ids.new_run(self._journal.now())[1]
            start = attrs.evolve(call, signal=None, receipt=b"", run_id=run_id)
        else:
            start.version, start.input_data = call.version, call.input_data
            start.queueing = (start.queueing or NO_QUEUEING).put_off(call.queueing)
        self._kept.set_start(call.workflow_id, start)
        if signal is not None:
            self._kept.add_signal(signal)
        return start

    def _check_room(self, signal: HoldSignal | None, stream: Stream | None) -> None:
        """Refuse a signal that the run, or else this node, has no room for and could yet refuse."""
        limits = self._registry.limits
        if signal is None:
            return
        if stream is not None and (stream.status.ended or not signal.unattended):
            check_can_queue(stream, limits)
        elif not signal.unattended:
            check_can_hold(self._kept.signal_count, limits)


def _identity_of(start: StartById, stream: Stream) -> RunIdentity:
    return RunIdentity.of(stream)._replace(run_id=start.run_id or "", version=start.version)
