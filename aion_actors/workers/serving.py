"""A `Worker` at work: taking attempts, running them and reporting on them.

All here is for the scheduler's thread. The transport's calls block, so pool threads make them, one
take and one report at a time. Whatever happens during a call shares the next one.
"""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Mapping
from typing import Any

from aion_actors.model.errors import InvalidValue
from aion_actors.model.text import printable
from aion_actors.protocol.leases import TAKE_SECONDS, Offer, Outcome, Report, Task, Transport
from aion_actors.runtime.alarms import Alarm
from aion_actors.runtime.dirty import ThreadPool
from aion_actors.runtime.replies import Reply
from aion_actors.runtime.scheduler import Scheduler
from aion_actors.runtime.tracebacks import format_traceback
from aion_actors.workers.leased_attempt import LeasedAttempt, Provisions
from aion_actors.workers.remote_errors import raised_of
from aion_actors.workflow.activity import Activity

logger = logging.getLogger("aion_actors")

# The longest between reports, and so the longest that it takes to hear of a cancellation.
_RENEW_SECONDS = 0.5
# The shortest between reports that have only heartbeats and writes.
_NEWS_SECONDS = 0.05
# How long calls wait for bodies that have just begun, so that quick ones share them.
_GATHER_SECONDS = 0.005
# The wait after a call that has reached no engine.
_RETRY_SECONDS = 0.25
_RETURNED: Outcome = ("returned", None)


class Serving:
    def __init__(
        self,
        scheduler: Scheduler,
        transport: Transport,
        offer: Offer,
        activities: Mapping[str, Activity[..., Any]],
        provisions: Provisions,
    ) -> None:
        self._scheduler, self._now = scheduler, scheduler.clock.monotonic
        self._transport, self._offer = transport, offer
        self._activities, self._provisions = activities, provisions
        self._bodies = ThreadPool(scheduler, "aion-activity", offer.concurrency)
        self._calls = ThreadPool(scheduler, "aion-worker", 3)
        self._attempts: dict[LeasedAttempt, None] = {}
        """Those whose outcome the engine has yet to hear."""
        self._holding: dict[LeasedAttempt, None] = {}
        """Those that take up room: their bodies have not stopped, or have yet to begin."""
        self._is_taking = self._has_left = self._is_leaving = False
        self._is_reporting = self._is_step_due = self._is_closed = False
        self._asked_at = self._taken_at = self._reported_at = -math.inf
        self._take_after = self._report_after = -math.inf
        self._alarm: Alarm | None = None
        self._problems: dict[str, str | None] = {}
        self._drained: Reply[None] | None = None

    def notify(self) -> None:
        """From any thread: have a step taken, after the jobs that wait now."""
        if not self._is_step_due:
            self._is_step_due = True
            self._scheduler.post(self._step)

    def drain(self, drained: Reply[None]) -> None:
        """Take nothing more, and settle `drained` once the engine has every outcome."""
        self._drained, self._take_after = drained, -math.inf
        self.notify()

    def give_up(self, drained: Reply[None]) -> None:
        """Tell the bodies to stop, and hand their attempts back without waiting for them."""
        for attempt in list(self._holding):
            self._cancel(attempt)
            if attempt in self._holding:  # One that waited for a thread has just been ended.
                self._end(attempt, _RETURNED)
        self.drain(drained)

    def close(self) -> None:
        self._is_closed = True
        self._bodies.close()
        self._calls.close()

    def _step(self) -> None:
        self._is_step_due = False
        if self._is_closed:
            return
        self._start_bodies()
        now = self._now()
        earliest = self._taken_at + _GATHER_SECONDS if self._holding else -math.inf
        report_at, take_at = max(self._report_due(), earliest), max(self._take_due(), earliest)
        if report_at <= now:
            self._report()
        if take_at <= now:
            (self._take if self._drained is None else self._leave)()
        self._scheduler.alarms.cancel(self._alarm)
        if later := [each for each in (report_at, take_at) if now < each < math.inf]:
            self._alarm = self._scheduler.alarms.at(min(later), self.notify)
        if self._drained is not None and self._has_left and not self._attempts:
            self._drained.succeed(None)

    def _room(self) -> int:
        has_suspect = any(each.task.is_suspect for each in self._holding)
        return 0 if has_suspect else self._offer.concurrency - len(self._holding)

    def _take_due(self) -> float:
        """Even with no room it asks now and then, to show that it is there."""
        if self._drained is not None:
            return math.inf if self._is_leaving or self._has_left else self._take_after
        if self._is_taking:
            return math.inf
        return self._take_after if self._room() else self._asked_at + TAKE_SECONDS

    def _leave(self) -> None:
        """This ends the wait of a take. It may overtake that, so it is then said again."""
        self._is_leaving, is_last = True, not self._is_taking

        def said(answer: object, error: BaseException | None) -> None:
            self._is_leaving, self._has_left = False, is_last
            self._take_after = self._now() + _RETRY_SECONDS * (answer is None)
            self.notify()

        goodbye = self._offer._replace(concurrency=0)
        self._calls.run(functools.partial(self._transport.take, goodbye, 0, 0), said)

    def _take(self) -> None:
        self._is_taking, self._asked_at = True, self._now()
        call = functools.partial(self._transport.take, self._offer, self._room(), TAKE_SECONDS)
        self._calls.run(call, self._taken)

    def _taken(self, tasks: list[Task] | None, error: BaseException | None) -> None:
        self._is_taking = False
        self._mind("take", error)
        if tasks is None:
            # A refusal costs commits, and stands until somebody changes the engine.
            is_refused = isinstance(error, InvalidValue) and self._drained is None
            self._take_after = self._now() + (TAKE_SECONDS if is_refused else _RETRY_SECONDS)
        if tasks:
            self._taken_at = self._now()
            self._reported_at = self._reported_at if self._attempts else self._taken_at
        for task in tasks or ():
            activity = self._activities[task.activity]
            attempt = LeasedAttempt(task, activity, self._provisions, self.notify)
            attempt.heard_at = self._now()
            self._attempts[attempt] = self._holding[attempt] = None
        self.notify()

    def _start_bodies(self) -> None:
        """A suspect runs alone and after the engine has heard of it, so that the blame is sure."""
        first = next((each for each in self._holding if each.began), None)
        for attempt in [each for each in self._holding if each.work is None]:
            if attempt.cancelled or self._drained is not None:
                self._end(attempt, _RETURNED)
            elif attempt.is_begin_heard:
                self._run(attempt, on_loop=attempt.activity.is_async)
            elif first is None or not (first.task.is_suspect or attempt.task.is_suspect):
                first = first or attempt
                attempt.began = True
                attempt.has_news = attempt.task.is_timed or attempt.task.is_suspect
                if not attempt.task.is_suspect:
                    self._run(attempt, on_loop=attempt.activity.is_async)

    def _run(self, attempt: LeasedAttempt, *, on_loop: bool) -> None:
        done = functools.partial(self._stopped, attempt)
        if on_loop:
            attempt.work = self._scheduler.loop_worker.run(attempt.await_body, done)
        else:
            attempt.work = self._bodies.run(attempt.call_body, done)

    def _stopped(
        self, attempt: LeasedAttempt, outcome: Outcome | None, error: BaseException | None
    ) -> None:
        if error is not None:  # Its own error could not be described, or its task never began.
            outcome = "error", raised_of(error, format_traceback(error))
        if outcome is None and not attempt.cancelled:
            self._run(attempt, on_loop=True)
        elif attempt in self._holding:
            self._end(attempt, _RETURNED if outcome is None or attempt.cancelled else outcome)

    def _end(self, attempt: LeasedAttempt, outcome: Outcome) -> None:
        attempt.outcome = outcome
        del self._holding[attempt]
        self.notify()

    def _cancel(self, attempt: LeasedAttempt) -> None:
        if not attempt.cancelled:
            attempt.cancelled = True
            if attempt.work is not None and attempt.work.abandon() and attempt in self._holding:
                self._end(attempt, _RETURNED)

    def _report_due(self) -> float:
        attempts = self._attempts
        if self._is_reporting or not attempts:
            return math.inf
        if len(attempts) > len(self._holding):
            return self._report_after
        seconds = _NEWS_SECONDS if any(each.has_news for each in attempts) else _RENEW_SECONDS
        return max(self._reported_at + min(seconds, self._lease_seconds() / 4), self._report_after)

    def _lease_seconds(self) -> float:
        return min(each.task.lease_seconds for each in self._attempts)

    def _report(self) -> None:
        self._is_reporting, self._reported_at = True, self._now()
        sent = {each: each.report() for each in self._attempts}
        # A node that has died must not hold up the reports for the others until their leases end.
        args = (self._offer.queues, list(sent.values()), self._lease_seconds() / 2)
        call = functools.partial(self._transport.report, *args)
        self._calls.run(call, functools.partial(self._reported, sent))

    def _reported(
        self,
        sent: dict[LeasedAttempt, Report],
        answers: list[bool | None] | None,
        error: BaseException | None,
    ) -> None:
        self._is_reporting, now = False, self._now()
        self._mind("report", error)
        for index, (attempt, report) in enumerate(sent.items()):
            is_wanted = None if answers is None else answers[index]
            if is_wanted is None:
                self._report_after = now + _RETRY_SECONDS
                if now < attempt.heard_at + attempt.task.lease_seconds:
                    continue  # Past that, the attempt will have been given to another worker.
            else:
                attempt.heard_at = now
                attempt.acknowledge(report)
            if report.outcome is not None:
                del self._attempts[attempt]
            elif not is_wanted:
                self._cancel(attempt)
        self.notify()

    def _mind(self, call: str, error: BaseException | None) -> None:
        """Log a problem once, for as long as it lasts."""
        problem = None if error is None else printable(f"{type(error).__name__}: {error}")
        if problem is not None and problem not in self._problems.values() and not self._is_closed:
            how = "is refused" if isinstance(error, InvalidValue) else "gets no answer"
            logger.warning("The worker %s, and will keep trying: %s", how, problem)
        self._problems[call] = problem
