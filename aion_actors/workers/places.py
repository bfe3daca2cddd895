"""Attempts that wait for a place in a queue, holding no thread, or that have one."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator

from aion_actors.history.queueing import NO_QUEUEING, queueing_for
from aion_actors.protocol.between import Enqueue
from aion_actors.runtime.clock import Clock
from aion_actors.workers.attempt import RunningAttempt


class Places:
    """The workers' `Claims`. An attempt keeps its place until its body has stopped."""

    def __init__(self, clock: Clock, own_key: bytes, notify: Callable[[], None]) -> None:
        self._clock, self._notify = clock, notify
        self.changed: deque[Enqueue] = deque()
        self.waiting: dict[bytes, RunningAttempt] = {}
        self._admitted: dict[bytes, RunningAttempt] = {}
        self._early: dict[bytes, RunningAttempt] = {}
        """Those given to a worker in a commit that may yet be lost, and their tickets with it."""
        # Another engine's clock may show the same time, and no ticket may be given out twice.
        self._numbers = itertools.count(int.from_bytes(own_key[-6:], "big"))

    def has(self, ticket: bytes) -> bool:
        return ticket in self.waiting or ticket in self._admitted

    def unanswered(self) -> list[Enqueue]:
        attempts = itertools.chain(self._early.values(), self.waiting.values())
        return [each.claim for each in attempts if each.claim]

    def claim(self, attempt: RunningAttempt, queue: str) -> None:
        order, activity = attempt.order, attempt.activity
        own = queueing_for(activity.placement, order.queueing) or NO_QUEUEING
        numbers = (self._clock.wall_microseconds(), next(self._numbers), attempt.ordinal)
        ticket = b"".join(each.to_bytes(8, "big") for each in numbers) + order.key[0].encode()
        holder = (
            order.workflow_id,
            own.group,
            own.priority,
            (order.queueing or own).holder_in(queue),
        )
        attempt.claim = Enqueue(queue, ticket, *holder, activity.own_limits, is_attempt=True)
        attempt.claim.activity = activity.name if attempt.is_leased else None
        self.waiting[ticket] = attempt
        self._tell(attempt.claim)

    def admit(self, ticket: bytes, *, is_durable: bool = True) -> RunningAttempt | None:
        """Return the attempt, if it still waits."""
        if (attempt := self.waiting.pop(ticket, None)) is not None:
            self._admitted[ticket] = attempt
            if not is_durable:
                self._early[ticket] = attempt
        elif is_durable:
            self._early.pop(ticket, None)
        return attempt

    def release(self, attempt: RunningAttempt) -> None:
        """Its body has stopped, or will never begin."""
        if (claim := attempt.claim) is not None:
            attempt.claim = None
            self.waiting.pop(claim.ticket, None)
            self._admitted.pop(claim.ticket, None)
            self._early.pop(claim.ticket, None)
            self._tell(claim)

    def in_the_way(self) -> Iterator[RunningAttempt]:
        """Yield the attempts that are no longer wanted, and have a place that another waits for."""
        unwanted = [each for each in self._admitted.values() if each.cancelled]
        wanted = {each.queue for each in self.unanswered()} if unwanted else ()
        return (each for each in unwanted if each.claim and each.claim.queue in wanted)

    def _tell(self, claim: Enqueue) -> None:
        self.changed.append(claim)
        self._notify()
