"""The workers that ask queues for attempts."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from aion_actors.core.batch import BatchJournal
from aion_actors.core.callers import Callers
from aion_actors.core.handlers import Waiting
from aion_actors.core.limiter import Answer, Limiter
from aion_actors.model.errors import InvalidValue
from aion_actors.model.queues import unknown_queue
from aion_actors.protocol import queues, requests
from aion_actors.protocol.attempts import Progress
from aion_actors.protocol.between import Enqueue
from aion_actors.protocol.leases import PRESENT_SECONDS, TAKE_SECONDS, Offer
from aion_actors.runtime.clock import Clock

# Among the callers that wait, workers have this in the place of a workflow id.
_NO_RUN = ""


class _Take(NamedTuple):
    limiters: list[Limiter]
    activities: Collection[str]
    room: int
    until: float


class Takes:
    """A ticket that names an activity gets its place only here, when a worker has room for it."""

    def __init__(
        self, journal: BatchJournal, clock: Clock, callers: Callers, workers: Progress
    ) -> None:
        self._journal, self._clock, self._callers, self._workers = journal, clock, callers, workers
        self.forget()

    @property
    def due(self) -> float:
        """When, by the monotonic clock, `advance` next has something to do by itself."""
        return min(
            [*(each.until for each in self._waiting.values()), *self._checks.values()] or [math.inf]
        )

    def forget(self) -> None:
        self._waiting: dict[str, _Take] = {}
        self._noted: dict[str, float] = {}
        """By worker: when its rows were last written."""
        self._checks: dict[Limiter, float] = {}
        """When to look whether a queue's work has workers."""
        self._unserved: dict[Limiter, tuple[str, ...]] = {}
        self._turns = 0
        self._is_catching_up = True

    def add(self, request: requests.TakeWork, known: Mapping[str, Limiter]) -> Waiting | tuple[()]:
        offer = Offer(*request.offer)
        for name in offer.queues:
            if name not in known:
                raise unknown_queue(name, known)
            if not known[name].record.for_workers:
                raise InvalidValue(f"queue {name!r} is not for workers; give it workers=True")
        self._answer(offer.name, [])
        self._note(offer)
        # One that lay in the inbox may have been given up, and what it took would be lost.
        if not request.room or self._is_catching_up:
            return ()
        until = self._clock.monotonic() + min(request.wait_seconds, TAKE_SECONDS)
        limiters = [known[name] for name in offer.queues]
        self._waiting[offer.name] = _Take(limiters, set(offer.activities), request.room, until)
        # A later owner only tells it to ask again, since by then it may have gone.
        return Waiting(_NO_RUN, offer.name, requests.Ping())

    def advance(self, ready: Collection[Limiter], admit: Callable[[list[Answer]], None]) -> None:
        """Serve the workers of the queues that are `ready`, the longest waiting first."""
        now, self._is_catching_up = self._clock.monotonic() + 1e-6, False
        for name, take in list(self._waiting.items()):
            limiters = [each for each in take.limiters if each in ready and each.lanes.depth]
            if not limiters and now < take.until:
                continue
            answers = self._fill(take, limiters)
            admit(answers)
            entries = [entry for entry, refusal in answers if refusal is None]
            if entries or take.until <= now:
                self._answer(name, entries)
        for limiter in ready:
            if limiter.record.for_workers and limiter.lanes.depth:
                self._checks.setdefault(limiter, now + TAKE_SECONDS)
        for limiter in [each for each, due in self._checks.items() if due <= now]:
            self._warn_if_unserved(limiter, now)

    def _fill(self, take: _Take, limiters: list[Limiter]) -> list[Answer]:
        """A worker's queues take turns."""
        answers: list[Answer] = []
        limiters.sort(key=lambda each: each.last_turn)
        while limiters and len(answers) < take.room:
            limiter = limiters.pop(0)
            if (answer := limiter.take(take.activities)) is not None:
                limiter.last_turn = self._turns = self._turns + 1
                answers.append(answer)
                limiters.append(limiter)
        return answers

    def _answer(self, worker: str, entries: list[Enqueue]) -> None:
        self._waiting.pop(worker, None)
        hand_out = self._workers.hand_out
        taken = [(one.holder_id, one.ticket, hand_out(one.ticket, [one.queue])) for one in entries]
        self._callers.settle(_NO_RUN, worker, taken)

    def _note(self, offer: Offer) -> None:
        """Keep the rows that say who serves a queue, and drop those of workers that have died."""
        journal, now = self._journal, self._clock.monotonic()
        if offer.concurrency and now < self._noted.get(offer.name, -math.inf) + TAKE_SECONDS / 2:
            return
        self._noted = {name: at for name, at in self._noted.items() if at > now - PRESENT_SECONDS}
        row = journal.pack((offer.name, offer.activities, offer.concurrency, journal.now()))
        for name in offer.queues:
            prefix = queues.prefix_of(name, queues.WORKER)
            for key, old in () if offer.name in self._noted else journal.rows_under(prefix):
                if queues.present_worker(old, journal.now()) is None:
                    journal.put(key, None)
            journal.put(prefix + offer.name.encode(), row if offer.concurrency else None)
        self._noted[offer.name] = now if offer.concurrency else -math.inf

    def _warn_if_unserved(self, limiter: Limiter, now: float) -> None:
        journal, name = self._journal, limiter.record.name
        workers = queues.workers_of(journal.store, name, journal.now())
        unserved = queues.unserved(limiter.lanes.activities, workers)
        if set(unserved).difference(self._unserved.get(limiter, ())):
            journal.batch.warn(
                "Work waits in the queue %r, and no worker of it has %s. Start one with `aion "
                "worker --queue` or aion.Worker",
                name,
                " or ".join(map(repr, unserved)),
            )
        self._unserved[limiter], self._checks[limiter] = unserved, now + TAKE_SECONDS
        if not limiter.lanes.depth:
            del self._checks[limiter]
