"""Updates and entity messages on their way in, and their outcomes on the way out.

An outcome is ``(failed, data)``.
"""

from __future__ import annotations

from aion_actors.core.batch import BatchJournal
from aion_actors.core.callers import Callers
from aion_actors.core.checks import Checks
from aion_actors.core.handlers import Waiting, handles
from aion_actors.core.lookup import find_stream, stall_of
from aion_actors.core.outbox import Outbox
from aion_actors.core.runs import Runs
from aion_actors.core.starts import Starts
from aion_actors.history import rows
from aion_actors.history.chunks import PAGE_BYTES, events_of, unpack
from aion_actors.history.refusals import check_current, update_cut_off
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.errors import (
    AionError,
    Failure,
    InvalidValue,
    WorkflowNotFound,
    WorkflowStalled,
)
from aion_actors.model.failures import describe_failure, encode_failure
from aion_actors.model.status import Status
from aion_actors.model.text import printable
from aion_actors.protocol import between, keys, requests
from aion_actors.workflow.definition import Definition
from aion_actors.workflow.registry import Registry, not_loaded

_Outcomes = dict[int, tuple[bool, bytes]]


class Updates:
    def __init__(
        self,
        journal: BatchJournal,
        registry: Registry,
        callers: Callers,
        outbox: Outbox,
        checks: Checks,
        runs: Runs,
        starts: Starts,
    ) -> None:
        self._journal, self._registry, self._callers = journal, registry, callers
        self._outbox, self._runs, self._starts = outbox, runs, starts
        self._checks = checks
        self.outcomes_read: dict[tuple[bytes, int], tuple[int, _Outcomes]] = {}
        """So that callers who ask again together share one reading. It lasts for one step."""

    @handles(requests.Update)
    def request(self, update: requests.Update) -> object:
        journal, checks, input_data = self._journal, self._checks, update.input_data
        if not update.checked and (definition := self._definition(update)) is not None:
            input_data = definition.update(update.name).admit(input_data, self._registry.limits)
        if update.entity is None:
            stream = find_stream(journal, update.workflow_id)
        else:
            stream = self._starts.entity(update.workflow_id, *update.entity)
        if (row := keys.look_up(journal, stream, update)) is not None:
            seq, *outcome = unpack(row)
            return tuple(outcome) if outcome or not update.waits else self._wait(stream, seq)
        check_current(stream, update.run_id)
        stalled = stall_of(journal, stream) if update.waits else None
        # One whose caller may have stopped waiting was promised that it would be handled.
        if stalled is not None and not update.unattended:
            raise stalled
        if checks.is_behind(stream, update):
            return checks.defer(stream, update)
        if self._may_have_validator(stream, update):
            # A paused run's code has not seen what has come since the pause.
            if checks.code is None or stream.status is not Status.RUNNING:
                return checks.defer(stream, update)
            if (failure_data := checks.code.validate(update.name, input_data)) is not None:
                if update.unattended:
                    problem = printable(describe_failure(failure_data))
                    journal.batch.warn("A queued Update was refused: %s", problem)
                return True, failure_data
        request = events.UpdateRequested(update.name, input_data, update.key)
        self._runs.queue(stream, request, admitted=update.admitted)
        if update.key is not None:
            keys.claim(journal, stream, update, journal.pack((request.seq,)))
        return stalled or (_waiting(stream, request.seq) if update.waits else ())

    @handles(requests.AwaitUpdate)
    def wait_again(self, request: requests.AwaitUpdate) -> object:
        stream = self._journal.find(request.workflow_id)
        if stream is None or request.stream not in (None, stream.key):
            raise WorkflowNotFound(
                f"workflow {request.workflow_id!r} had recorded the call, but has since been "
                "deleted"
            )
        return self._outcomes(stream, request.seq).get(request.seq) or self._wait(
            stream, request.seq
        )

    def completed(self, stream: Stream, command: events.UpdateCompleted) -> None:
        journal, seq, outcome = self._journal, command.request_seq, (command.failed, command.data)
        if command.key is not None:
            key_row = rows.owned_key(stream.key, rows.UPDATE_KEY, command.key)
            journal.put(key_row, journal.pack((seq, *outcome)))
        if command.caller is not None:
            journal.remove_joiner(stream, command.caller)
            done = (command.caller[0], stream.workflow_id, journal.pack_event(command))
            self._outbox.send(stream.shard, between.CallAnswered(*done))
        self._callers.settle(stream.workflow_id, seq, outcome)

    def give_up(self, stream: Stream, seq: int, failure: Failure) -> None:
        """Record that the signal or update which is event `seq` is not to be handled."""
        failure_data = encode_failure(failure, self._registry.limits)
        self._runs.arrive(stream, events.MessageDiscarded(seq, stream.watermark, failure_data))

    def _wait(self, stream: Stream, seq: int) -> Waiting:
        """For an update that has been recorded, and has no outcome."""
        if (stalled := stall_of(self._journal, stream)) is not None:
            raise stalled
        if not stream.status.ended:
            backlog_row = rows.owned_key(stream.key, rows.BACKLOG, seq)
            if seq > stream.run_start or self._journal.row(backlog_row) is not None:
                return _waiting(stream, seq)
            definition = self._registry.find(stream.workflow_type, stream.version)
            if definition is not None and definition.is_entity:
                raise AionError(
                    f"entity {stream.workflow_id!r} has handled the call, but a snapshot has "
                    "since replaced its answer; that of a call with a key is kept"
                )
        raise update_cut_off(stream.workflow_id)

    def _outcomes(self, stream: Stream, from_seq: int) -> _Outcomes:
        """Return those recorded from that event on, in any run that is kept, by the request."""
        state = (stream.key, stream.last_seq)
        read_from, outcomes = self.outcomes_read.get(state, (from_seq + 1, {}))
        if read_from > from_seq:
            found, seq = list(stream.tail), from_seq
            while chunks := self._journal.store.chunks(stream.key, seq, PAGE_BYTES):
                page = (event for chunk in chunks for event in events_of(chunk))
                found += [event for event in page if type(event) is events.UpdateCompleted]
                seq = chunks[-1].last_seq + 1
            for each in found:
                if type(each) is events.UpdateCompleted:
                    outcomes[each.request_seq] = (each.failed, each.data)
            self.outcomes_read[state] = (from_seq, outcomes)
        return outcomes

    def _may_have_validator(self, stream: Stream, update: requests.Update) -> bool:
        definition = self._registry.find(stream.workflow_type, stream.version)
        return update.entity is None if definition is None else update.name in definition.validators

    def _definition(self, update: requests.Update) -> Definition | None:
        """Return None if the code is missing, and the request has to be kept until it is there."""
        registry = self._registry
        if update.entity is not None and self._journal.find(update.workflow_id) is None:
            if update.unattended and update.entity[0] not in registry.names:
                return None
            routed = registry.routed(update.entity[0])
            if not routed.is_entity:
                raise InvalidValue(f"{routed.name} is not an entity; start it, with start()")
            return routed
        stream = find_stream(self._journal, update.workflow_id)
        definition = registry.find(stream.workflow_type, stream.version)
        if definition is None and not update.unattended:
            problem = str(not_loaded(stream.workflow_type, stream.version))
            raise WorkflowStalled(problem, problem)
        return definition


def _waiting(stream: Stream, seq: int) -> Waiting:
    return Waiting(
        stream.workflow_id, seq, requests.AwaitUpdate(stream.workflow_id, seq, stream.key)
    )
