"""Handing attempts to executors, timing them, and keeping each outcome until it is recorded."""

from __future__ import annotations

import functools
import itertools
import logging
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from aion_actors.model import events
from aion_actors.model.errors import ActivityFailed, CannotRun, failure_in
from aion_actors.model.queues import unknown_queue
from aion_actors.model.settings import Settings
from aion_actors.model.written import streams_full
from aion_actors.protocol.attempts import Attempt, AttemptOutcome, Lost
from aion_actors.protocol.between import Admit
from aion_actors.protocol.measures import Histogram
from aion_actors.runtime.dirty import Pool
from aion_actors.runtime.failure_log import FailureLog
from aion_actors.runtime.replies import Reply
from aion_actors.runtime.scheduler import Scheduler
from aion_actors.workers.attempt import RunningAttempt, Surroundings, describe_attempt
from aion_actors.workers.leases import Leases
from aion_actors.workers.local import Executor, ProcessExecutor, ThreadExecutor
from aion_actors.workers.named import Executors
from aion_actors.workers.places import Places
from aion_actors.workers.process_worker import UnfitCall
from aion_actors.workers.stopping import Stopping
from aion_actors.workflow.activity import Activity

logger = logging.getLogger("aion_actors")


_MOST_NAMED_AT_CLOSE = 10
# However often attempts beat, their details cause no more than one commit in this time.
_HEARTBEAT_SECONDS = 0.05


class Workers:
    """For the scheduler's thread. An attempt with news joins `reported`, and `notify` is called.

    `queues` says of each whether a `Worker` runs its attempts. `adapt` gives what to run in
    place of an activity.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        settings: Settings,
        pool: Pool,
        named: Executors,
        queues: Mapping[str, bool],
        adapt: Callable[[Activity[..., Any]], Activity[..., Any]] | None,
        failure_log: FailureLog,
        own_key: bytes,
        notify: Callable[[], None],
    ) -> None:
        self._scheduler, self._named, self._adapt = scheduler, named, adapt
        self._queues, self._failure_log, self._notify = queues, failure_log, notify
        self._local: dict[str, Executor] = {
            "thread": ThreadExecutor(pool, scheduler.loop_worker),
            "process": ProcessExecutor(scheduler, settings.activity_processes),
        }
        self.surroundings = Surroundings(
            scheduler, settings.limits, self._began, self._beat, self._wrote
        )
        self.unacknowledged: dict[Attempt, RunningAttempt] = {}
        self.reported: deque[Attempt] = deque()
        self.running = 0
        self.durations: defaultdict[tuple[str, bool], Histogram] = defaultdict(Histogram)
        """By the activity's name, and whether the attempt gave a result."""
        self.stopping = Stopping()
        self.drained: Reply[None] | None = None
        """Set once no more attempts are to start."""
        self.leases = Leases(scheduler, settings, self._admit_leased)
        self.hand_out = self.leases.hand_out
        self.places = Places(scheduler.clock, own_key, notify)
        self._beating: dict[RunningAttempt, None] = {}
        self._next_beats = 0.0
        scheduler.loop_worker.describe = describe_attempt

    @property
    def under_way(self) -> bool:
        return bool(self.running)

    def is_for_worker(self, activity: Activity[..., Any]) -> bool:
        adapted = activity if self._adapt is None else self._adapt(activity)
        return self._queues.get(adapted.queue or "", False)

    def held_undos(self, seed: bytes) -> dict[int, list[str]]:
        held = self.stopping.held(seed)
        return {undo.ordinal: sorted(names) for undo, names in held if not undo.cancelled}

    def in_the_way(self) -> Iterator[RunningAttempt]:
        """Yield the unwanted attempts that still run, and that others wait for."""
        yield from self.stopping.waited_for()
        yield from self.places.in_the_way()

    def start(self, orders: Iterable[Attempt]) -> None:
        """Their starts are durable. An undo first waits for the bodies that it may undo."""
        for order in orders if self.drained is None else ():
            activity = order.activity if self._adapt is None else self._adapt(order.activity)
            attempt = RunningAttempt(order, activity, self.surroundings)
            self.unacknowledged[order] = attempt
            if not (order.is_undo and self.stopping.hold(attempt)):
                self._run_in_turn(attempt)

    def stop(self, orders: Iterable[Attempt]) -> None:
        """They are no longer wanted, and will have no outcome."""
        attempts = list(filter(None, [self.unacknowledged.pop(each, None) for each in orders]))
        for attempt in attempts:
            attempt.cancelled = True
            if attempt.order.span is not None:
                attempt.order.span.finish("cancelled")
            self._abandon(attempt)

    def admit(self, answers: Iterable[Admit]) -> None:
        """The queues' answers to these attempts are durable."""
        for answer in answers:
            if (attempt := self.places.admit(answer.ticket)) is None:
                continue
            self._scheduler.alarms.cancel(attempt.alarm)
            if answer.refusal is None:
                self._run(attempt)
            else:
                self._turn_away(attempt, "Deadlock", answer.refusal)

    def acknowledge(self, orders: Iterable[Attempt]) -> None:
        """Their outcomes are durable."""
        for order in orders:
            self.unacknowledged.pop(order, None)

    def drain(self, drained: Reply[None]) -> None:
        """Start nothing more, and settle `drained` when no attempt is running.

        That includes unwanted ones that may be undone, since the next engine cannot see them.
        """
        self.drained = drained
        for attempt in list(self.places.waiting.values()):
            self._abandon(attempt)
        for attempt in self.unacknowledged.values():
            if attempt.work is not None and attempt.work.withdraw():
                self._release(attempt)
                self.places.release(attempt)
        self._mind_drain()

    def report_heartbeats(self) -> None:
        beating, self._beating = self._beating, {}
        self._next_beats = self._scheduler.clock.monotonic() + _HEARTBEAT_SECONDS
        for attempt in beating:
            attempt.is_beat_posted, attempt.order.has_beaten = False, True
            self.reported.append(attempt.order)
            self._notify()

    def close(self) -> None:
        for attempt in itertools.islice(self.stopping.in_sagas(), _MOST_NAMED_AT_CLOSE):
            logger.warning(
                "Activity %r of workflow %r has not stopped within shutdown_grace. Unless this "
                "process ends, it may take effect after the next engine has undone it",
                attempt.activity.name,
                attempt.workflow_id,
            )
        for order in self.unacknowledged:
            if order.span is not None:
                order.span.finish("interrupted")
        self.stop(list(self.unacknowledged))
        for executor in (*self._local.values(), self.leases):
            executor.close()

    def _run_in_turn(self, attempt: RunningAttempt) -> None:
        """Run it when its queue allows, if it has one."""
        activity = attempt.activity
        attempt.is_leased = self._queues.get(activity.queue or "", False)
        if activity.is_remote and not attempt.is_leased:
            reason = (
                f"activity {activity.name!r} has no code here, and no worker serves its queue. "
                f"Declare Queue({activity.queue!r}, workers=True), or in a VirtualEngine mock it"
            )
            self._refuse(attempt, CannotRun(reason))
        elif activity.queue is None:
            self._run(attempt)
        elif activity.own_limits is None and activity.queue not in self._queues:
            problem = unknown_queue(activity.queue, self._queues)
            self._refuse(attempt, CannotRun(f"activity {activity.name!r} cannot run: {problem}"))
        else:
            self.places.claim(attempt, activity.queue)
            if (timeout := activity.placement.timeout_microseconds) is not None:
                problem_text = f"it got no place in {activity.queue!r} within its queue_timeout"
                give_up = functools.partial(self._turn_away, attempt, "TimeoutError", problem_text)
                attempt.alarm = self._scheduler.alarms.after(timeout / 1e6, give_up)

    def _admit_leased(self, ticket: bytes) -> None:
        if (attempt := self.places.waiting.get(ticket)) is not None and attempt.is_leased:
            self.places.admit(ticket, is_durable=False)
            self._scheduler.alarms.cancel(attempt.alarm)
            self._run(attempt)

    def _turn_away(self, attempt: RunningAttempt, kind: str, problem: str) -> None:
        """It gets no place, and its step fails. Another attempt would fare no better."""
        self.places.release(attempt)
        attempt.handed_at = time.perf_counter()
        failure = ActivityFailed(attempt.activity.name, kind, problem)
        self._finish(attempt, attempt.raised(failure), failure)

    def _run(self, attempt: RunningAttempt) -> None:
        activity = attempt.activity
        executor = self.leases if attempt.is_leased else self._local.get(activity.executor)
        try:
            executor = executor or self._named.find(activity.executor, activity.name)
        except CannotRun as error:
            self._refuse(attempt, error)
            return
        self.running += 1
        attempt.handed_at = time.perf_counter()
        attempt.work = executor.run(attempt, functools.partial(self._done, attempt))

    def _done(self, attempt: RunningAttempt, outcome: Any, error: BaseException | None) -> None:
        if attempt.rest is not None:
            if attempt.work is not None and outcome is None and error is None:
                done = functools.partial(self._done, attempt)
                attempt.work = self._local["thread"].run(attempt, done)
                return
            attempt.drop_rest()
        if attempt.claim is not None:
            self.places.release(attempt)
        if attempt.work is None:
            # It has timed out or been cancelled. Its result is dropped, but its body has stopped.
            for undo in self.stopping.remove(attempt):
                if not undo.cancelled and self.drained is None:
                    self._run_in_turn(undo)
            self._notify()
        else:
            self._release(attempt)
            outcome = outcome if error is None else attempt.raised(error)
            written, limits = attempt.order.written, self.surroundings.limits
            if written is not None and written.size_bytes > limits.max_stream_bytes:
                # However it ended, its run stalls, and it runs again once there is room.
                self._refuse(attempt, streams_full(limits))
            elif type(attempt.error) is UnfitCall:
                reason = f"activity {attempt.activity.name!r} cannot run: {attempt.error}"
                then = "retry the run" if attempt.is_leased else "restart"
                self._refuse(attempt, CannotRun(f"{reason}. Make the code fit, and {then}"))
            elif attempt.is_leased and isinstance(outcome, Lost):
                self._refuse(attempt, outcome)
            else:
                self._finish(attempt, outcome, attempt.error)
        attempt.error = None
        if self.drained is not None:
            self._mind_drain()

    def _refuse(self, attempt: RunningAttempt, problem: CannotRun | Lost) -> None:
        """It ends with nothing for its retry policy to judge."""
        if isinstance(problem, Lost) and problem.has_lapsed:
            warning = "The worker of activity %r of workflow %r has gone silent. It will run again"
            logger.warning(warning, attempt.activity.name, attempt.workflow_id)
        self.places.release(attempt)
        if attempt.order.span is not None:
            attempt.order.span.finish("interrupted")
        attempt.order.outcome = problem
        self.reported.append(attempt.order)
        self._notify()

    def _finish(
        self, attempt: RunningAttempt, outcome: AttemptOutcome, error: BaseException | None
    ) -> None:
        order, has_result = attempt.order, type(outcome) is events.ActivityCompleted
        if error is not None:
            self._log(attempt, error, is_last=type(outcome) is events.ActivityFailed)
        seconds = time.perf_counter() - attempt.handed_at
        self.durations[attempt.activity.name, has_result].add(seconds)
        if order.span is not None:
            order.span.finish("completed" if has_result else "failed", outcome)
        order.outcome = outcome
        self.reported.append(order)
        self._notify()

    def _began(self, attempt: RunningAttempt, at: float) -> None:
        """An attempt with a timeout of either kind has left the queue."""
        seconds = attempt.activity.timeout_seconds
        if attempt.work is not None and seconds is not None:
            time_out = functools.partial(self._time_out, attempt, f"timed out after {seconds:g} s")
            attempt.alarm = self._scheduler.alarms.at(at + seconds, time_out)
        if attempt.work is not None and attempt.activity.heartbeat_seconds is not None:
            self._check_heartbeat(attempt, attempt.activity.heartbeat_seconds)

    def _beat(self, attempt: RunningAttempt) -> None:
        """It has new details."""
        is_first = not self._beating
        self._beating[attempt] = None
        if not self._scheduler.clock.real_seconds_until(self._next_beats):
            self.report_heartbeats()
        elif is_first:
            self._scheduler.alarms.at(self._next_beats, self.report_heartbeats)

    def _wrote(self, attempt: RunningAttempt) -> None:
        attempt.is_write_posted = False
        self.reported.append(attempt.order)
        self._notify()

    def _check_heartbeat(self, attempt: RunningAttempt, seconds: float) -> None:
        scheduler, due = self._scheduler, attempt.beat_at + seconds
        if due <= scheduler.clock.monotonic() + 1e-6:
            self._time_out(attempt, f"gave no heartbeat for {seconds:g} s")
        else:
            check = functools.partial(self._check_heartbeat, attempt, seconds)
            attempt.heartbeat_alarm = scheduler.alarms.at(due, check)

    def _time_out(self, attempt: RunningAttempt, how: str) -> None:
        attempt.cancelled = True
        self._abandon(attempt)
        error = TimeoutError(f"attempt {attempt.attempt} {how}")
        outcome = attempt.raised(error, timed_out=True)
        if attempt.order.span is not None:
            attempt.order.span.finish("timed_out", outcome)
        self._finish(attempt, outcome, error)

    def _log(self, attempt: RunningAttempt, error: BaseException, *, is_last: bool) -> None:
        name, workflow_id = attempt.activity.name, attempt.workflow_id
        level = logging.ERROR if is_last else logging.WARNING
        if failure_in(error) is not None:
            level = logging.INFO  # The workflow may well expect it. If not, its run fails.
        message = "Activity %r of workflow %r failed on attempt %d, and will "
        message += "not be retried" if is_last else "be retried"
        run, args = (workflow_id, attempt.order.key[0]), (name, workflow_id, attempt.attempt)
        self._failure_log.write(level, error, run, name, message, *args)

    def _abandon(self, attempt: RunningAttempt) -> None:
        if attempt.work is not None:
            never_began = attempt.work.abandon()
            self._release(attempt)
            if never_began:
                self.places.release(attempt)
            else:
                self.stopping.add(attempt)
            self._mind_drain()
        elif attempt.claim is not None and attempt.claim.ticket in self.places.waiting:
            self._scheduler.alarms.cancel(attempt.alarm)
            self.places.release(attempt)

    def _release(self, attempt: RunningAttempt) -> None:
        attempt.work = None
        self.running -= 1
        if attempt.alarm is not None or attempt.heartbeat_alarm is not None:
            self._scheduler.alarms.cancel(attempt.alarm)
            self._scheduler.alarms.cancel(attempt.heartbeat_alarm)

    def _mind_drain(self) -> None:
        if self.drained is not None and not self.running and not any(self.stopping.in_sagas()):
            self.drained.succeed(None)
