"""Handing attempts to threads, the loop, worker processes and executors, and timing them there."""

from __future__ import annotations

import functools
import itertools
import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from aion_actors.engine.attempt import Attempt, Verdict, describe_attempt
from aion_actors.engine.gates import Gate
from aion_actors.engine.process_executor import ProcessExecutor
from aion_actors.engine.process_worker import UnfitCall
from aion_actors.engine.service import Service
from aion_actors.engine.stopping import Stopping
from aion_actors.model import events
from aion_actors.model.errors import CannotRun, StoreError, failure_in
from aion_actors.runtime.dirty import Done, ThreadPool

if TYPE_CHECKING:
    from aion_actors.engine.node import Node

logger = logging.getLogger("aion_actors")

_MOST_NAMED_AT_CLOSE = 10


class Workers:
    """It records nothing. An attempt with a verdict joins `finished`, and `service` is rung.

    An undo that `stopping` has held is given to `dispatch` when its wait is over.
    """

    def __init__(self, node: Node, service: Service, dispatch: Callable[[Attempt], None]) -> None:
        self._dispatch = dispatch
        self._node = node
        self._service = service
        self._pool = node.config.thread_pool(
            node.scheduler, "aion-activity", node.settings.activity_threads
        )
        self._executor = ProcessExecutor(node.settings.activity_processes)
        self._drivers = ThreadPool(node.scheduler, "aion-process", node.settings.activity_processes)
        self._gates: dict[str, Gate] = {}
        self._draining = False
        self.finished: deque[Attempt] = deque()
        self.running = 0
        self.stopping = Stopping()
        node.scheduler.loop_worker.describe = describe_attempt

    @property
    def under_way(self) -> bool:
        """Whether any attempt is running, or may begin to without being dispatched again."""
        return bool(self.running) or any(gate.has_waiting for gate in self._gates.values())

    def in_the_way(self) -> Iterator[Attempt]:
        """Unwanted attempts that still run, and that others wait for."""
        yield from self.stopping.waited_for()
        for gate in self._gates.values():
            yield from gate.in_the_way()

    def start_in_turn(self, attempt: Attempt) -> None:
        """Start it when its activity's `concurrency` and `rate` allow."""
        name = attempt._activity.name
        if name not in self._gates:
            self._gates[name] = Gate(self._node.scheduler, self.start)
        self._gates[name].enter(attempt)

    def start(self, attempt: Attempt) -> None:
        self.running += 1
        attempt._handed_at = time.perf_counter()
        done = functools.partial(self._done, attempt)
        if attempt._activity.executor != "thread":
            self._start_elsewhere(attempt, done)
        elif attempt._activity.is_async:
            attempt._work = self._node.scheduler.loop_worker.run(attempt._await, done)
        else:
            attempt._work = self._pool.run(attempt._call, done)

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

    def stop(self, attempt: Attempt) -> None:
        """It is no longer wanted, and will have no verdict."""
        self._end_span(attempt, "cancelled")
        self._abandon(attempt)

    def drain(self, attempts: Iterable[Attempt]) -> None:
        """Take back those of the attempts that have not begun."""
        self._draining = True
        for gate in self._gates.values():
            gate.close()
        for attempt in attempts:
            if attempt._work is not None and attempt._work.withdraw():
                self._release(attempt)
                self._leave_gate(attempt)

    def close(self, attempts: Iterable[Attempt]) -> None:
        for attempt in itertools.islice(self.stopping.in_sagas(), _MOST_NAMED_AT_CLOSE):
            logger.warning(
                "Activity %r of workflow %r has not stopped within shutdown_grace. Unless this "
                "process ends, it may take effect after the next engine has undone it",
                attempt._activity.name,
                attempt.workflow_id,
            )
        for attempt in attempts:
            attempt.cancelled = True
            self._end_span(attempt, "interrupted")
            self._abandon(attempt)
        self._pool.close()
        self._drivers.close()
        self._executor.close()

    def _start_elsewhere(self, attempt: Attempt, done: Done) -> None:
        activity = attempt._activity
        if activity.executor == "process":
            call = functools.partial(attempt._call_in_worker, self._executor)
            attempt._work = self._drivers.run(call, done)
            return
        try:
            executor = self._node.config.executors.find(activity.executor, activity.name)
        except CannotRun as error:
            self.running -= 1
            # Not at once: attempts are started as a commit is being wound up.
            self._node.scheduler.post(self._stall, attempt, error)
        else:
            attempt._work = executor.run(attempt, done)

    def _stall(self, attempt: Attempt, error: CannotRun) -> None:
        node = self._node
        self._leave_gate(attempt)
        if node.closed or not node.activities.is_wanted(attempt):
            return
        # It stays open, and without code, so the run's next replay offers it again.
        del attempt._activity
        try:
            if (stream := node.journal.find_open(attempt.workflow_id)) is not None:
                node.residency.drop(stream.workflow_id)
                node.lifecycle.stall(stream, error)
        except StoreError as failure:
            node.commits.abort(failure)

    def _done(self, attempt: Attempt, verdict: Any, error: BaseException | None) -> None:
        if attempt._rest is not None:
            if attempt._work is not None and verdict is None and error is None:
                done = functools.partial(self._done, attempt)
                attempt._work = self._node.scheduler.loop_worker.run(attempt._await, done)
                return
            attempt._drop_rest()
        if self._gates:
            self._leave_gate(attempt)
        if attempt._work is not None:
            self._release(attempt)
            verdict = verdict if error is None else attempt._raised(error)
            if type(attempt._error) is UnfitCall:
                reason = f"activity {attempt._activity.name!r} cannot run: {attempt._error}"
                self._end_span(attempt, "interrupted")
                self._stall(attempt, CannotRun(f"{reason}. Make the code fit, and restart"))
                self._service.ring()
            else:
                self._finish(attempt, verdict, attempt._error)
        else:
            # It has timed out or been cancelled. Its result is dropped, but its body has stopped.
            for undo in self.stopping.remove(attempt):
                if not undo.cancelled:
                    self._dispatch(undo)
            self._service.ring()
        attempt._error = None

    def _check_heartbeat(self, attempt: Attempt, seconds: float) -> None:
        scheduler, due = self._node.scheduler, attempt._beat_at + seconds
        if due <= scheduler.clock.monotonic() + 1e-6:
            self._timed_out(attempt, f"gave no heartbeat for {seconds:g} s")
        else:
            check = functools.partial(self._check_heartbeat, attempt, seconds)
            attempt._heartbeat_alarm = scheduler.alarms.at(due, check)

    def _timed_out(self, attempt: Attempt, how: str) -> None:
        attempt.cancelled = True
        self._abandon(attempt)
        error = TimeoutError(f"attempt {attempt.attempt} {how}")
        verdict = attempt._raised(error, timed_out=True)
        self._end_span(attempt, "timed_out", verdict)
        self._finish(attempt, verdict, error)

    def _finish(self, attempt: Attempt, verdict: Verdict, error: BaseException | None) -> None:
        attempt._verdict = verdict
        if error is not None:
            self._log(attempt, error, is_last=type(verdict) is events.ActivityFailed)
        kind = (attempt._activity.name, type(verdict) is events.ActivityCompleted)
        self._node.measures.attempts[kind].add(time.perf_counter() - attempt._handed_at)
        if attempt._span is not None:
            self._end_span(attempt, "completed" if kind[1] else "failed", verdict)
        self.finished.append(attempt)
        if not self._service._rung:
            self._service.ring()

    def _log(self, attempt: Attempt, error: BaseException, *, is_last: bool) -> None:
        name, workflow_id = attempt._activity.name, attempt.workflow_id
        level = logging.ERROR if is_last else logging.WARNING
        if failure_in(error) is not None:
            level = logging.INFO  # The workflow may well expect it. If not, its run fails.
        message = "Activity %r of workflow %r failed on attempt %d, and will "
        message += "not be retried" if is_last else "be retried"
        run, args = (workflow_id, attempt._run_id), (name, workflow_id, attempt.attempt)
        self._node.failure_log.write(level, error, run, name, message, *args)

    def _end_span(self, attempt: Attempt, outcome: str, verdict: Verdict | None = None) -> None:
        span, tracing = attempt._span, self._node.tracing
        if span is not None and tracing is not None and not span.is_settled:
            span.is_settled = True
            tracing.attempt_ended(span, outcome, verdict)

    def _abandon(self, attempt: Attempt) -> None:
        if attempt._work is not None:
            never_began = attempt._work.abandon()
            self._release(attempt)
            if never_began:
                self._leave_gate(attempt)
            else:
                self.stopping.add(attempt)
            if self._draining:
                self._service.ring()

    def _release(self, attempt: Attempt) -> None:
        attempt._work = None
        self.running -= 1
        if attempt._alarm is not None or attempt._heartbeat_alarm is not None:
            self._node.scheduler.alarms.cancel(attempt._alarm)
            self._node.scheduler.alarms.cancel(attempt._heartbeat_alarm)

    def _leave_gate(self, attempt: Attempt) -> None:
        if (gate := self._gates.get(attempt._activity.name)) is not None:
            gate.leave(attempt)
