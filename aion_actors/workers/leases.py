"""The executor for queues that workers serve. It holds each attempt's lease, and runs nothing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container
from typing import Any

import attrs

from aion_actors.model.errors import ActivityFailed, CannotRun
from aion_actors.model.settings import Settings
from aion_actors.protocol import requests
from aion_actors.protocol.attempts import Lost
from aion_actors.protocol.leases import Outcome, Report, Task
from aion_actors.runtime.alarms import Alarm
from aion_actors.runtime.dirty import Done, Work
from aion_actors.runtime.scheduler import Scheduler
from aion_actors.workers.attempt import RunningAttempt
from aion_actors.workers.process_executor import result_of
from aion_actors.workers.remote_errors import error_from

# A lease runs out after this many looks with no report between them. However long the engine
# itself is held up, that is one look, and the reports that wait in its inbox still count.
_LOOKS = 4
# An attempt that has been lost this often may be what kills its workers.
_SUSPECT_LOSSES = 2


@attrs.define(eq=False)
class _Lease:
    attempt: RunningAttempt
    done: Done
    silent_looks: int = 0
    began: bool = False
    writes: int = 0

    def abandon(self) -> bool:
        """The worker hears of it in the answer to its next report."""
        return False

    def withdraw(self) -> bool:
        return False


class Leases:
    """`admit` hands an attempt to `run`, if it still waits with that ticket."""

    def __init__(
        self, scheduler: Scheduler, settings: Settings, admit: Callable[[bytes], None]
    ) -> None:
        self._scheduler, self._admit = scheduler, admit
        self._seconds, self._most_losses = settings.worker_lease, settings.max_activity_crashes
        limits = settings.limits
        self._limits = (limits.max_value_bytes, limits.max_value_depth, limits.max_stream_bytes)
        self._leases: dict[bytes, _Lease] = {}
        self._alarm: Alarm | None = None

    def run(self, attempt: RunningAttempt, done: Done) -> Work:
        assert attempt.claim is not None
        lease = _Lease(attempt, done)
        try:
            attempt.send_off()
        except ActivityFailed as error:
            self._scheduler.post(done, None, error)
            return lease
        self._leases[attempt.claim.ticket] = lease
        self._look_later()
        return lease

    def close(self) -> None:
        self._scheduler.alarms.cancel(self._alarm)

    def hand_out(self, ticket: bytes, queues: Container[str]) -> Task | None:
        """From now on its body may be running, so its place and any undo wait for the worker."""
        # The queue's own word of the admission comes only after the next commit.
        self._admit(ticket)
        if (lease := self._find(ticket, queues)) is None:
            return None
        # It may have been handed out before, in a commit that failed.
        attempt, lease.silent_looks = lease.attempt, 0
        order, activity = attempt.order, attempt.activity
        if attempt.cancelled:
            self._leases.pop(ticket).done(None, None)
            return None
        return Task(
            ticket,
            activity.name,
            order.workflow_id,
            order.number,
            attempt.idempotency_key,
            order.command.input_data,
            order.details,
            self._limits,
            self._seconds,
            activity.timeout_seconds is not None or activity.heartbeat_seconds is not None,
            self._is_suspect(attempt),
            attempt.headers_data,
        )

    def fetch(self, request: requests.FetchWork) -> list[Task]:
        return list(filter(None, (self.hand_out(each, request.queues) for each in request.tickets)))

    def report(self, request: requests.ReportWork) -> list[bool]:
        return [self._take_report(Report(*each), request.queues) for each in request.reports]

    def _find(self, ticket: bytes, queues: Container[str]) -> _Lease | None:
        lease = self._leases.get(ticket)
        return lease if lease is not None and lease.attempt.activity.queue in queues else None

    def _take_report(self, report: Report, queues: Container[str]) -> bool:
        if (lease := self._find(report.ticket, queues)) is None:
            return False
        attempt, lease.silent_looks = lease.attempt, 0
        if report.began and not lease.began:
            lease.began = True
            attempt.began()
        if report.has_beaten:
            attempt.beat(report.details)
        if writes := report.writes[max(lease.writes - report.first_write, 0) :]:
            lease.writes += len(writes)
            attempt.wrote(writes)
        if report.outcome is not None:
            del self._leases[report.ticket]
            if report.outcome[0] == "returned":
                lease.done(Lost(attempt.order.losses), None)
            else:
                lease.done(attempt.judge(functools.partial(_result_of, report.outcome)), None)
        return not attempt.cancelled

    def _look_later(self) -> None:
        if self._alarm is None and self._leases:
            self._alarm = self._scheduler.alarms.after(self._seconds / _LOOKS, self._look)

    def _look(self) -> None:
        self._alarm = None
        for ticket, lease in list(self._leases.items()):
            lease.silent_looks += 1
            if lease.silent_looks > _LOOKS:
                del self._leases[ticket]
                lease.done(self._loss_of(lease), None)
        self._look_later()

    def _loss_of(self, lease: _Lease) -> Lost:
        """A suspect that was still waiting to be alone in its worker has killed nothing."""
        attempt = lease.attempt
        losses = attempt.order.losses + (lease.began or not self._is_suspect(attempt))
        if self._most_losses is None or losses < self._most_losses:
            return Lost(losses, has_lapsed=True)
        problem = CannotRun(
            f"a worker died or fell silent during each of {losses} starts of activity "
            f"{attempt.activity.name!r} (max_activity_crashes). Fix it and retry the run, or "
            "terminate the run"
        )
        return Lost(losses, problem=problem)

    def _is_suspect(self, attempt: RunningAttempt) -> bool:
        most = self._most_losses
        return most is not None and attempt.order.losses >= min(_SUSPECT_LOSSES, most - 1)


def _result_of(outcome: Outcome) -> bytes:
    data: Any = outcome[1]
    if outcome[0] == "error":
        raise error_from(data)
    return result_of(outcome)
