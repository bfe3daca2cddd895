"""Deciding which attempts start and stop, and recording what the workers report of them."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Container

from aion_actors.core.attempts import OpenAttempts, begin
from aion_actors.core.batch import BatchJournal
from aion_actors.core.cache import WorkflowCache
from aion_actors.core.outputs import Outputs
from aion_actors.core.quarantine import Quarantine
from aion_actors.core.shards import Shards
from aion_actors.history import rows
from aion_actors.history.pending_steps import OpenActivity
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.errors import CannotRun, StoreDamaged, history_full
from aion_actors.model.limits import Limits
from aion_actors.model.status import Status
from aion_actors.nif.activity import ActivityStep
from aion_actors.nif.context import RunContext
from aion_actors.protocol.attempts import Attempt, Lost, Progress
from aion_actors.protocol.between import Enqueue
from aion_actors.workflow.activity import Activity

_REPORTS_PER_STEP = 500


class Activities:
    def __init__(
        self,
        journal: BatchJournal,
        shards: Shards,
        limits: Limits,
        attempts: OpenAttempts,
        workers: Progress,
        quarantine: Quarantine,
        cache: WorkflowCache,
        outputs: Outputs,
    ) -> None:
        self._journal, self._shards, self._limits = journal, shards, limits
        self._open, self._workers, self._quarantine = attempts, workers, quarantine
        self._cache, self._outputs = cache, outputs
        self.reported = workers.reported
        self.halts: list[tuple[str, CannotRun]] = []
        """The workflow ids of runs that have to stall, each with the reason."""

    def schedule(
        self, stream: Stream, command: events.ActivityScheduled, process: RunContext
    ) -> None:
        """Record a live turn's step with its first attempt, unless the turn has cancelled it.

        An undo gets none while activities of its saga are open. It is offered again after those.
        """
        step = process.steps.get(command.ordinal)
        if type(step) is not ActivityStep or self._must_wait(stream, step):
            self._journal.append(stream, command)
            return
        self._journal.append_attempted(stream, command)
        attempt = self._add(stream, command.ordinal, 1)
        _give_code(attempt, step, process)
        self._journal.batch.starts.append(attempt)

    def offer(self, stream: Stream, ordinal: int, process: RunContext) -> None:
        """See that an open activity has an attempt, with the code that `process` knows for it.

        Raises `KillsTheProcess` for one that must not be started again.
        """
        step, wanted = process.steps.get(ordinal), process.history.pending.activities.get(ordinal)
        if not isinstance(step, ActivityStep) or not isinstance(step.job, Activity) or not wanted:
            return
        begun = self._open.get((stream.run_id, ordinal))
        if self._must_wait(stream, step) if begun is None else begun.has_code:
            return
        was_cut_off = begun is None and wanted.starts and not self._workers.is_for_worker(step.job)
        # If it only stood in line, it has killed nothing, and its recorded start still holds.
        never_began = was_cut_off and (stream.run_id, ordinal) in self._open.never_began
        self._open.never_began.discard((stream.run_id, ordinal))
        is_suspect = was_cut_off and not never_began and self._quarantine.suspects(wanted)
        attempt = begun or self._add_again(stream, ordinal, wanted.attempt)
        _give_code(attempt, step, process)
        attempt.idle_seconds = wanted.idle_microseconds / 1e6
        if is_suspect:
            self._quarantine.add(attempt, wanted)
        elif begun is None and not never_began:
            begin(self._journal, stream, attempt)
        else:
            self._journal.batch.starts.append(attempt)
        self._journal.notify()

    def offer_undos(self, stream: Stream, process: RunContext) -> None:
        """At the end of a live turn: attempt the undo steps that it has left free to start."""
        ready, process.ready_undos = process.ready_undos, ()
        for ordinal in ready if stream.status is Status.RUNNING and not process.gone else ():
            if ordinal not in process.history.pending.due:
                self.offer(stream, ordinal, process)

    def held_undos(self, run_id: str, process: RunContext) -> dict[int, list[str]]:
        """By ordinal, for each undo that cannot start yet: the activities that it waits for."""
        steps = [each for each in process.steps.values() if isinstance(each, ActivityStep)]
        open_in: defaultdict[object, set[str]] = defaultdict(set)
        for step in steps:
            for block in step.watchers:
                open_in[block].add(step.command.name)
        held = self._workers.held_undos(process.seed)
        for step in steps:
            ordinal = step.command.ordinal
            has_begun = (run_id, ordinal) in self._open or ordinal in process.history.pending.due
            if step.undoes in open_in and not has_begun:
                held[ordinal] = sorted(open_in[step.undoes])
        return held

    def claim_of(self, run_id: str, ordinal: int) -> Enqueue | None:
        """Return the ticket of the step's attempt, if that is in a queue."""
        attempt = self._open.get((run_id, ordinal))
        handed_over = attempt and self._workers.unacknowledged.get(attempt)
        return handed_over.claim if handed_over else None

    def retry_due(self, stream: Stream, ordinal: int, number: int) -> None:
        """A backoff is over. If the run is asleep, the attempt waits for a replay to offer code."""
        begin(self._journal, stream, self._add_again(stream, ordinal, number))
        stream.busy = True
        run, max_events = self._cache.runs.get(stream.workflow_id), self._limits.max_events
        # Retries take no turn, and so would never meet the limit there.
        if stream.event_count >= max_events and stream.status is Status.RUNNING:
            self.halts.append((stream.workflow_id, history_full(max_events)))
        elif run is None:
            self._cache.wake(stream)
        elif run.execution is not None and stream.status is Status.RUNNING:
            self.offer(stream, ordinal, run.execution.process)

    def cancel(self, stream: Stream, ordinal: int) -> None:
        if stream.heartbeats:
            self._journal.put(_heartbeat_key(stream, ordinal), None)
        if (attempt := self._open.pop((stream.run_id, ordinal), None)) is not None:
            self._journal.batch.stops.append(attempt)

    def ordinals_of(self, stream: Stream) -> list[int]:
        """Return those of the run's open attempts. This is slow, and history usually says."""
        return [ordinal for run_id, ordinal in self._open if run_id == stream.run_id]

    def record_reported(self) -> None:
        """Record some of what the workers have reported."""
        journal, reported, attempts = self._journal, self.reported, self._open
        for _ in range(min(len(reported), _REPORTS_PER_STEP)):
            if journal.is_full:
                return
            attempt = reported.popleft()
            outcome, key = attempt.outcome, attempt.key
            if outcome is not None:
                journal.batch.recorded.append(attempt)
            if attempts.get(key) is not attempt:
                continue
            stream = journal.find_open(attempt.workflow_id)
            if outcome is not None:
                del attempts[key]
            if stream is None or (attempt.written and not self._record_writes(stream, attempt)):
                pass
            elif isinstance(outcome, events.Arrival):
                if stream.heartbeats:
                    journal.put(_heartbeat_key(stream, key[1]), None)
                journal.append(stream, outcome)
                self._cache.wake(stream)
            else:
                self._record_setback(stream, attempt)

    def note_interruptions(self, shards: Container[int]) -> None:
        """Tell the shards' next owner that their attempts were not cut off by a process's death."""
        for (run_id, ordinal), attempt in self._open.items():
            if self._shards.of(attempt.workflow_id) in shards:
                stream = self._journal.find_open(attempt.workflow_id)
                if stream is not None and stream.run_id == run_id:
                    self._journal.append(stream, events.ActivityInterrupted(ordinal))

    def forget(self, is_lost: Callable[[str], bool]) -> None:
        """For the runs that are lost, go back to what the workers have."""
        for key in [key for key, each in self._open.items() if is_lost(each.workflow_id)]:
            del self._open[key]
        self.reported.clear()
        self.halts.clear()
        for attempt in self._workers.unacknowledged:
            if is_lost(attempt.workflow_id):
                self._open[attempt.key], attempt.has_beaten = attempt, True
                if attempt.written:
                    attempt.written.recorded = None
            if attempt.outcome is not None or attempt.details is not None or attempt.written:
                self.reported.append(attempt)

    def stop_unwanted(self, workflow_ids: Container[str]) -> None:
        """Stop the attempts of these runs that history has closed.

        A commit that closed them can have reported failure, and reached the disk even so.
        """
        open_activities = functools.cache(self._open_activities)
        for (run_id, ordinal), attempt in list(self._open.items()):
            if attempt.workflow_id in workflow_ids:
                wanted = open_activities(attempt.workflow_id, run_id).get(ordinal)
                if wanted is None or wanted.attempt != attempt.number:
                    self._journal.batch.stops.append(self._open.pop(attempt.key))

    def _record_writes(self, stream: Stream, attempt: Attempt) -> bool:
        """Return False if there is no room. The attempt is then stopped, and its run stalls."""
        assert attempt.written is not None
        try:
            self._outputs.record_attempt(stream, attempt.key[1], attempt.written)
        except CannotRun as problem:
            self._open.pop(attempt.key, None)
            self._journal.batch.stops.append(attempt)
            self._journal.append(stream, events.ActivityInterrupted(attempt.key[1]))
            self.halts.append((stream.workflow_id, problem))
            return False
        return True

    def _record_setback(self, stream: Stream, attempt: Attempt) -> None:
        """Its step stays open: it has only beaten or written, is to be retried, or cannot run."""
        journal, outcome = self._journal, attempt.outcome
        if attempt.details is not None and (attempt.has_beaten or outcome is not None):
            attempt.has_beaten = False
            journal.put(_heartbeat_key(stream, attempt.key[1]), attempt.details)
            if not stream.heartbeats:
                stream.heartbeats = True
                journal.touch(stream)
        if isinstance(outcome, CannotRun):
            # It is still begun, and has no code until the run's next replay offers some.
            journal.touch(stream)
            self._add_again(stream, attempt.key[1], attempt.number)
            self.halts.append((stream.workflow_id, outcome))
        elif isinstance(outcome, Lost):
            journal.append(stream, events.ActivityInterrupted(attempt.key[1]))
            if outcome.problem is not None:
                self.halts.append((stream.workflow_id, outcome.problem))
            else:
                self.retry_due(stream, attempt.key[1], attempt.number)
                self._open[attempt.key].losses = outcome.losses
        elif outcome is not None:
            journal.append(stream, outcome)

    def _open_activities(self, workflow_id: str, run_id: str) -> dict[int, OpenActivity]:
        stream = self._journal.find_open(workflow_id)
        if stream is None or stream.run_id != run_id:
            return {}
        try:
            return self._journal.pending_steps_of(stream).activities
        except StoreDamaged:
            return {}  # Its replay reports that.

    def _must_wait(self, stream: Stream, step: ActivityStep) -> bool:
        if step.undoes is not None and step.undoes.open_steps:
            return True
        return stream.shard in self._shards.leaving

    def _add_again(self, stream: Stream, ordinal: int, number: int) -> Attempt:
        """`_add`, for a step that may have been attempted before."""
        if stream.output_writes:
            self._outputs.reset_activity(stream, ordinal)
        return self._add(stream, ordinal, number)

    def _add(self, stream: Stream, ordinal: int, number: int) -> Attempt:
        key = (stream.run_id, ordinal)
        attempt = self._open[key] = Attempt(stream.workflow_id, key, number)
        attempt.queueing = stream.queueing
        if stream.heartbeats:
            attempt.details = self._journal.row(_heartbeat_key(stream, ordinal))
        return attempt


def _give_code(attempt: Attempt, step: ActivityStep, process: RunContext) -> None:
    attempt.activity = step.job  # type: ignore[assignment]  # The NIFs know no `Activity`.
    attempt.command, attempt.seed = step.command, process.seed
    attempt.headers_data = process.headers_data
    attempt.in_saga, attempt.is_undo = step.in_saga, step.undoes is not None


def _heartbeat_key(stream: Stream, ordinal: int) -> bytes:
    return rows.owned_key(stream.key, rows.HEARTBEAT, ordinal)
