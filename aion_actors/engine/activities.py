"""The activity service. It owns every attempt, so a workflow's crash never repeats one."""

from __future__ import annotations

import functools
import logging
import time
from collections import deque
from typing import TYPE_CHECKING, Any

from aion_actors.engine.attempt import Attempt, Verdict, describe_attempt
from aion_actors.engine.gates import Gate
from aion_actors.engine.heartbeats import Heartbeats
from aion_actors.engine.policies import ActivityOverrides
from aion_actors.engine.process_executor import ProcessExecutor
from aion_actors.engine.service import Service
from aion_actors.engine.suspects import Suspects
from aion_actors.history.ledger import OpenActivity
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.errors import StoreDamaged, StoreError, history_full
from aion_actors.model.status import Status
from aion_actors.nif.activity import ActivityStep
from aion_actors.nif.context import ProcessContext
from aion_actors.runtime.coroutines import give_way
from aion_actors.runtime.dirty import ThreadPool
from aion_actors.runtime.replies import Reply
from aion_actors.workflow.activity import Activity

if TYPE_CHECKING:
    from aion_actors.engine.node import Node

logger = logging.getLogger("aion_actors")

_RESULTS_PER_SLICE = 500


class Activities(Service):
    """Starts, cancels and forgets attempts only once the batch that says so is durable."""

    def __init__(self, node: Node) -> None:
        super().__init__()
        self._node = node
        self._pool = node.config.thread_pool(
            node.scheduler, "aion-activity", node.settings.activity_threads
        )
        self._adapt = node.config.adapt
        self._overrides = (
            ActivityOverrides(node.config.activities) if node.config.activities else None
        )
        self._executor = ProcessExecutor(node.settings.limits, node.settings.activity_processes)
        self._drivers = ThreadPool(node.scheduler, "aion-process", node.settings.activity_processes)
        self._gates: dict[str, Gate] = {}
        self._suspects = Suspects(node, self)
        node.scheduler.loop_worker.describe = describe_attempt
        self.heartbeats = Heartbeats(node)
        # By run id and ordinal.
        self._attempts: dict[str, dict[int, Attempt]] = {}
        self._finished: deque[Attempt] = deque()
        # What the open batch says of attempts.
        self._unstarted: dict[Attempt, None] = {}
        self._cancelling: dict[Attempt, None] = {}
        self._recording: list[Attempt] = []
        # Those that a failed commit would have ended. It may have reached the disk even so.
        self.doubtful: dict[Attempt, None] = {}
        self._suspended = False
        self._running = 0
        self._drained: Reply[None] | None = None

    def schedule(
        self, stream: Stream, command: events.ActivityScheduled, process: ProcessContext
    ) -> None:
        """Record a live turn's step with its first attempt, unless the turn has cancelled it."""
        step = process.steps.get(command.ordinal)
        if type(step) is not ActivityStep or self._drained is not None:
            self._node.journal.append(stream, command)
            return
        self._node.journal.append_attempted(stream, command)
        attempt = self._add(stream, command.ordinal, 1)
        self._unstarted[attempt] = None
        self._equip(attempt, step.job, command, process.seed)

    def offer(self, stream: Stream, ordinal: int, process: ProcessContext) -> None:
        """See that an open activity has an attempt, with the code that `process` knows for it.

        Raises `KillsTheProcess` for one that must not be started again.
        """
        step = process.steps.get(ordinal)
        if not isinstance(step, ActivityStep) or not isinstance(step.job, Activity):
            return
        wanted = process.history.ledger.activities.get(ordinal)
        attempt = self._find(stream.run_id, ordinal)
        if wanted is None:
            return
        if attempt is None:
            if self._drained is not None:
                return
            is_suspect = wanted.starts and self._suspects.suspects(wanted)
            attempt = self._add(stream, ordinal, wanted.attempt)
            if is_suspect:
                self._suspects.add(attempt, wanted)
            else:
                self.begin(stream, attempt)
            due = False
        elif hasattr(attempt, "_activity"):
            return
        else:
            due = attempt not in self._unstarted
        self._equip(attempt, step.job, wanted.command, process.seed)
        if due:
            self.dispatch(attempt)

    def retry_due(self, stream: Stream, ordinal: int, number: int) -> None:
        """A backoff is over. If the run is asleep, the attempt waits for a replay to offer code."""
        self.begin(stream, self._add(stream, ordinal, number))
        stream.busy = True
        resident = self._node.residency.residents.get(stream.workflow_id)
        max_events = self._node.settings.limits.max_events
        # Retries take no turn, and so would never meet the limit there.
        if stream.event_count >= max_events and stream.status is Status.RUNNING:
            self._node.residency.drop(stream.workflow_id)
            self._node.lifecycle.stall(stream, history_full(max_events))
        elif resident is None:
            self._node.residency.wake(stream)
        elif resident.execution is not None and stream.status is Status.RUNNING:
            self.offer(stream, ordinal, resident.execution.process)

    def is_wanted(self, attempt: Attempt) -> bool:
        current = self._find(attempt._run_id, attempt._ordinal)
        return current is attempt and attempt not in self._cancelling

    def is_open(self, attempt: Attempt) -> bool:
        return self._find(attempt._run_id, attempt._ordinal) is attempt

    @property
    def running(self) -> int:
        return self._running

    @property
    def under_way(self) -> bool:
        """Whether any attempt is running, or may begin to without being dispatched again."""
        return bool(self._running) or any(gate.has_waiting for gate in self._gates.values())

    def begin(self, stream: Stream, attempt: Attempt) -> None:
        """Record the attempt's start. It is dispatched once that is durable."""
        self._node.journal.append(stream, events.ActivityStarted(attempt._ordinal, attempt.attempt))
        self._unstarted[attempt] = None

    def dispatch(self, attempt: Attempt) -> None:
        """Hand over an attempt whose start is durable."""
        activity = attempt._activity
        if self._drained is not None or (self._suspects.holding and self._suspects.hold(attempt)):
            return
        if activity.concurrency is None and activity.rate is None:
            self._start(attempt)
            return
        if activity.name not in self._gates:
            self._gates[activity.name] = Gate(self._node.scheduler, self._start)
        self._gates[activity.name].enter(attempt)

    def cancel(self, stream: Stream, ordinal: int) -> None:
        self.heartbeats.clear(stream, ordinal)
        attempt = self._find(stream.run_id, ordinal)
        if attempt is not None:
            self._cancelling[attempt] = None

    def cancel_all(self, run_id: str) -> None:
        for attempt in self._attempts.get(run_id, {}).values():
            self._cancelling[attempt] = None

    def began(self, attempt: Attempt, at: float) -> None:
        """An attempt with a timeout of either kind has left the queue."""
        seconds = attempt._activity.timeout_seconds
        if attempt._work is not None and seconds is not None:
            timed_out = functools.partial(
                self._timed_out, attempt, f"timed out after {seconds:g} s"
            )
            attempt._alarm = self._node.scheduler.alarms.at(at + seconds, timed_out)
        if attempt._work is not None and attempt._activity.heartbeat_seconds is not None:
            self._check_heartbeat(attempt, attempt._activity.heartbeat_seconds)

    def committed(self) -> None:
        cancelling, self._cancelling = self._cancelling, {}
        starting, self._unstarted = self._unstarted, {}
        for attempt in cancelling:
            self._remove(attempt)
            attempt.cancelled = True
        # Only now, or the place of one would be given to the next, only to be taken away.
        for attempt in cancelling:
            self._stop(attempt)
        for attempt in starting:
            if hasattr(attempt, "_activity") and not attempt.cancelled:
                self.dispatch(attempt)
        self._recording = []
        if cancelling and self._suspects.active:
            self.ring()

    def rolled_back(self) -> None:
        """Keep results whose record was lost, and record them when the store is back."""
        for attempt in self._unstarted:
            self._remove(attempt)
        for attempt in self._recording:
            self._attempts.setdefault(attempt._run_id, {})[attempt._ordinal] = attempt
        self._finished.extendleft(reversed(self._recording))
        self.doubtful.update(dict.fromkeys([*self._cancelling, *self._recording]))
        self._unstarted, self._cancelling, self._recording = {}, {}, []
        self._suspended = True

    def resume(self) -> None:
        self._settle_doubts()
        self._suspended = False
        # Their details may have been in the batch that was lost.
        for attempts in self._attempts.values():
            for attempt in attempts.values():
                if attempt._details is not None:
                    self._node.scheduler.post(self.heartbeats.changed, attempt)
        self.ring()

    def drain(self, reply: Reply[None]) -> None:
        """Start nothing more, and settle `reply` when no attempt is running."""
        self._drained = reply
        for gate in self._gates.values():
            gate.close()
        for attempts in self._attempts.values():
            for attempt in attempts.values():
                if attempt._work is not None and attempt._work.withdraw():
                    self._release(attempt)
        self.ring()

    def close(self) -> None:
        """Record what has finished. The rest run again at the next start."""
        try:
            self._settle_doubts()
        except StoreError:
            self._finished.clear()
        self._record(len(self._finished))
        self.heartbeats.save_changed()
        self._note_interruptions()
        for attempts in self._attempts.values():
            for attempt in attempts.values():
                attempt.cancelled = True
                self._stop(attempt)
        self._pool.close()
        self._drivers.close()
        self._executor.close()

    async def work(self) -> None:
        while self._finished and not self._suspended:
            self._record(_RESULTS_PER_SLICE)
            if self._finished:
                await give_way()
        if self._drained is not None:
            if not self._running:
                self._drained.succeed(None)
        elif self._suspects.active and not self._suspended:
            if self._suspects.gathering():
                self.ring()
                await give_way()
                return
            try:
                self._suspects.advance()
            except StoreError as error:
                self._node.commits.abort(error)

    def _note_interruptions(self) -> None:
        """Tell a later engine that these attempts were not cut off by the process's death."""
        journal = self._node.journal
        try:
            for attempts in self._attempts.values():
                stream = journal.find_open(next(iter(attempts.values())).workflow_id)
                for ordinal, attempt in attempts.items():
                    if stream and stream.run_id == attempt._run_id and self.is_wanted(attempt):
                        journal.append(stream, events.ActivityInterrupted(ordinal))
        except StoreError as error:
            logger.warning("The attempts that this stop cuts off could not be noted: %s", error)

    def _record(self, count: int) -> None:
        node = self._node
        while count and self._finished:
            count -= 1
            attempt = self._finished.popleft()
            verdict = attempt._verdict
            if verdict is None or not self._remove(attempt):
                continue
            self._recording.append(attempt)
            if attempt in self._cancelling:
                continue
            try:
                stream = node.journal.find_open(attempt.workflow_id)
            except StoreError as error:
                node.commits.abort(error)
                return
            if stream is None:
                continue
            if isinstance(verdict, events.Arrival):
                if stream.heartbeats:
                    self.heartbeats.clear(stream, attempt._ordinal)
                node.journal.append(stream, verdict)
                node.residency.wake(stream)
            else:
                self.heartbeats.save(stream, attempt)
                node.journal.append(stream, verdict)

    def _settle_doubts(self) -> None:
        """Cancel the doubtful attempts that their histories no longer want."""
        if not self.doubtful:
            return
        open_activities = functools.cache(self._open_activities)
        for attempt in filter(self.is_open, self.doubtful):
            wanted = open_activities(attempt.workflow_id, attempt._run_id).get(attempt._ordinal)
            if wanted is None or wanted.attempt != attempt.attempt:
                self._cancelling[attempt] = None
        self.doubtful = {}
        if not self._node.journal.dirty:
            self.committed()

    def _open_activities(self, workflow_id: str, run_id: str) -> dict[int, OpenActivity]:
        stream = self._node.journal.find_open(workflow_id)
        if stream is None or stream.run_id != run_id:
            return {}
        try:
            return self._node.journal.ledger_of(stream).activities
        except StoreDamaged:
            return {}  # Its replay reports that.

    def _equip(
        self, attempt: Attempt, activity: Any, command: events.ActivityScheduled, seed: bytes
    ) -> None:
        if self._adapt is not None:
            activity = self._adapt(activity)
        attempt._activity = activity if self._overrides is None else self._overrides.apply(activity)
        attempt._command, attempt._seed = command, seed

    def _find(self, run_id: str, ordinal: int) -> Attempt | None:
        attempts = self._attempts.get(run_id)
        return None if attempts is None else attempts.get(ordinal)

    def _add(self, stream: Stream, ordinal: int, number: int) -> Attempt:
        attempt = Attempt(self._node, stream, ordinal, number)
        if stream.heartbeats:
            self.heartbeats.load(stream, attempt)
        self._attempts.setdefault(stream.run_id, {})[ordinal] = attempt
        return attempt

    def _remove(self, attempt: Attempt) -> bool:
        """Forget it, and say whether it was still open."""
        attempts = self._attempts.get(attempt._run_id)
        if attempts is None or attempts.get(attempt._ordinal) is not attempt:
            return False
        del attempts[attempt._ordinal]
        if not attempts:
            del self._attempts[attempt._run_id]
        return True

    def _start(self, attempt: Attempt) -> None:
        self._running += 1
        attempt._handed_at = time.perf_counter()
        done = functools.partial(self._done, attempt)
        if attempt._activity.executor == "process":
            call = functools.partial(attempt._call_in_worker, self._executor)
            attempt._work = self._drivers.run(call, done)
        elif attempt._activity.is_async:
            attempt._work = self._node.scheduler.loop_worker.run(attempt._await, done)
        else:
            attempt._work = self._pool.run(attempt._call, done)

    def _done(self, attempt: Attempt, verdict: Any, error: BaseException | None) -> None:
        # Without work, it has timed out or been cancelled, and this is its late result.
        if attempt._work is not None:
            self._release(attempt)
            self._finish(attempt, verdict if error is None else attempt._raised(error))

    def _check_heartbeat(self, attempt: Attempt, seconds: float) -> None:
        scheduler, due = self._node.scheduler, attempt._beat_at + seconds
        if due <= scheduler.clock.monotonic() + 1e-6:
            self._timed_out(attempt, f"gave no heartbeat for {seconds:g} s")
        else:
            check = functools.partial(self._check_heartbeat, attempt, seconds)
            attempt._heartbeat_alarm = scheduler.alarms.at(due, check)

    def _timed_out(self, attempt: Attempt, how: str) -> None:
        attempt.cancelled = True
        self._stop(attempt)
        error = TimeoutError(f"attempt {attempt.attempt} {how}")
        self._finish(attempt, attempt._raised(error, timed_out=True))

    def _finish(self, attempt: Attempt, verdict: Verdict) -> None:
        attempt._verdict = verdict
        kind = (attempt._activity.name, type(verdict) is events.ActivityCompleted)
        self._node.measures.attempts[kind].add(time.perf_counter() - attempt._handed_at)
        self._finished.append(attempt)
        if not self._rung:
            self.ring()

    def _stop(self, attempt: Attempt) -> None:
        if attempt._work is not None:
            attempt._work.abandon()
            self._release(attempt)
            if self._drained is not None:
                self.ring()

    def _release(self, attempt: Attempt) -> None:
        attempt._work = None
        self._running -= 1
        if attempt._alarm is not None or attempt._heartbeat_alarm is not None:
            self._node.scheduler.alarms.cancel(attempt._alarm)
            self._node.scheduler.alarms.cancel(attempt._heartbeat_alarm)
        if self._gates and (gate := self._gates.get(attempt._activity.name)) is not None:
            gate.leave(attempt)
