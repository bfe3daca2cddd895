"""The virtual clock, and what moves it when the test is waiting and nothing else can run."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

import attrs

from aion_actors.history import rows
from aion_actors.host.endpoint import StoreEndpoint
from aion_actors.host.node import Node
from aion_actors.model.times import to_microseconds
from aion_actors.runtime.clock import ManualClock
from aion_actors.runtime.replies import Reply
from aion_actors.testing.holds import Holds

END_OF_TIME = to_microseconds(datetime(9000, 1, 1, tzinfo=UTC))

# Another of the test's threads or tasks may be about to send what the run waits for.
_GRACE_SECONDS = 0.5
# How long one call of an interceptor's `run_ended` may keep a test from going on.
_RUN_ENDED_SECONDS = 2.0


class VirtualClock(ManualClock):
    def moment_of(self, due: float) -> float:
        """The wall time at which an alarm rings: always later than now."""
        return due if due == math.inf else self._start + max(round(due * 1e6), self._elapsed + 1)

    def jump_to(self, microseconds: float) -> None:
        self._elapsed = int(microseconds) - self._start


class Stuck(Exception):
    """Settles a goal that cannot be reached. Its text says why."""


@attrs.define(eq=False)
class Goal:
    """A test's wait: for the time `until`, or without one for something else to settle `reply`."""

    reply: Reply[Any]
    until: int | None = None
    has_timeout: bool = False
    jumps: int = 0


class Driver:
    """Lives on the scheduler's thread, for one life of an engine."""

    def __init__(
        self,
        endpoint: StoreEndpoint,
        clock: VirtualClock,
        patience_seconds: float | None,
        max_jumps: int,
    ) -> None:
        self.clock = clock
        self.holds = Holds(endpoint.scheduler, patience_seconds, self.mark_active)
        self.before_jump: Callable[[], bool] = lambda: False
        """Called when all is quiet. It says whether it has found something else to do first."""
        self._endpoint = endpoint
        self._scheduler = endpoint.scheduler
        self._max_jumps = max_jumps
        self._goals: dict[Goal, None] = {}
        self._looking = False
        self._stuck_since: float | None = None

    def add(self, goal: Goal) -> None:
        self._goals[goal] = None
        self.mark_active()

    def remove(self, goal: Goal) -> None:
        self._goals.pop(goal, None)

    def fail_all(self, error: BaseException) -> None:
        for goal in self._goals:
            goal.reply.fail(error)

    def mark_active(self) -> None:
        """Something has happened."""
        self._stuck_since = None
        self.look_soon()

    def look_soon(self) -> None:
        if self._goals and not self._looking:
            self._looking = True
            # Not posted at once, or this would go round and round ahead of the processes.
            self._scheduler.call_soon_on(self._scheduler.post, self._look)

    def _look(self) -> None:
        self._looking = False
        node = self._endpoint.node
        self._goals = {goal: None for goal in self._goals if not goal.reply.done}
        if node is None or node.closed or not self._goals:
            return
        if self._is_busy(node):
            self.look_soon()
        elif self.holds.any_holding(node):
            self._stuck_since = None
        elif self.before_jump() or self._step(node):
            self.mark_active()

    def _is_busy(self, node: Node) -> bool:
        scheduler, heap = self._scheduler, self._scheduler.alarms.heap
        if scheduler.ready or not scheduler._inbox.empty():
            return True
        if node.observers.are_working(_RUN_ENDED_SECONDS):
            return True
        return bool(heap) and (heap[0][2].callback is None or heap[0][0] <= self.clock.monotonic())

    def _step(self, node: Node) -> bool:
        """With all quiet: answer a goal or move the clock. Say whether either was done."""
        now, heap = self.clock.wall_microseconds(), self._scheduler.alarms.heap
        reached = [goal for goal in self._goals if goal.until is not None and goal.until <= now]
        for goal in reached:
            goal.reply.succeed(None)
        if reached:
            return True
        targets = [goal.until for goal in self._goals if goal.until is not None]
        alarm = self.clock.moment_of(heap[0][0]) if heap else math.inf
        if not targets and (alarm > END_OF_TIME or not self._has_deadline(node)):
            self._give_up_in_time(node)
            return False
        for goal in () if targets else self._goals:
            goal.jumps += 1
            if goal.jumps > self._max_jumps:
                problem = f"the clock has jumped {self._max_jumps} times (max_jumps) to no end"
                _give_up(node, goal, problem)
                return True
        self.clock.jump_to(min([alarm, *targets]))
        self.holds.keep_beating(self.clock.monotonic())
        return True

    def _has_deadline(self, node: Node) -> bool:
        """Whether any alarm could bring a run on, as housekeeping and cancelled timers cannot."""
        for _, _, alarm in self._scheduler.alarms.heap:
            if alarm is node.timer_alarm.alarm:
                if self._endpoint.store.scan(rows.TIMERS, rows.after_prefix(rows.TIMERS), 1):
                    return True
            elif alarm.callback is not None and alarm is not node.housekeeping_alarm.alarm:
                return True
        return False

    def _give_up_in_time(self, node: Node) -> None:
        now = time.monotonic()
        if self._stuck_since is None or self.holds.any_working(node):
            self._stuck_since = now
        elif now - self._stuck_since >= _GRACE_SECONDS:
            for goal in self._goals:
                if not goal.has_timeout:
                    _give_up(node, goal, "nothing is running and no deadline is left")


def _give_up(node: Node, goal: Goal, problem: str) -> None:
    node.withdraw(goal.reply)
    goal.reply.fail(Stuck(problem))
