"""The activity service. It owns every attempt, so a workflow's crash never repeats one."""

from __future__ import annotations

import functools
import itertools
import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

from aion_actors.engine.attempt import Attempt
from aion_actors.engine.heartbeats import Heartbeats
from aion_actors.engine.policies import ActivityOverrides
from aion_actors.engine.service import Service
from aion_actors.engine.suspects import Suspects
from aion_actors.engine.workers import Workers
from aion_actors.history.ledger import OpenActivity
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.errors import StoreDamaged, StoreError, history_full
from aion_actors.model.status import Status
from aion_actors.nif.activity import ActivityStep
from aion_actors.nif.context import ProcessContext
from aion_actors.runtime.coroutines import give_way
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
        self.workers = Workers(node, self, functools.partial(self.dispatch, waited=True))
        self._adapt = node.config.adapt
        self._overrides = (
            ActivityOverrides(node.config.activities) if node.config.activities else None
        )
        self._suspects = Suspects(node, self)
        self.heartbeats = Heartbeats(node)
        # By run id and ordinal.
        self._attempts: dict[str, dict[int, Attempt]] = {}
        self._finished = self.workers.finished
        # What the open batch says of attempts.
        self._unstarted: dict[Attempt, None] = {}
        self._cancelling: dict[Attempt, None] = {}
        self._recording: list[Attempt] = []
        # Those that a failed commit would have ended. It may have reached the disk even so.
        self.doubtful: dict[Attempt, None] = {}
        self._suspended = False
        self._drained: Reply[None] | None = None

    def schedule(
        self, stream: Stream, command: events.ActivityScheduled, process: ProcessContext
    ) -> None:
        """Record a live turn's step with its first attempt, unless the turn has cancelled it.

        An undo gets none while activities of its saga are open. It is offered again after those.
        """
        step = process.steps.get(command.ordinal)
        if type(step) is not ActivityStep or self._must_wait(stream, step):
            self._node.journal.append(stream, command)
            return
        self._node.journal.append_attempted(stream, command)
        attempt = self._add(stream, command.ordinal, 1)
        self._unstarted[attempt] = None
        self._equip(attempt, step, command, process.seed)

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
            if self._must_wait(stream, step):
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
        self._equip(attempt, step, step.command, process.seed)
        attempt._idle_seconds = wanted.idle_microseconds / 1e6
        if due:
            self.dispatch(attempt)

    def offer_undos(self, stream: Stream, process: ProcessContext) -> None:
        """At the end of a live turn: attempt the undo steps that it has left free to start."""
        ready, process.ready_undos = process.ready_undos, ()
        for ordinal in ready if stream.status is Status.RUNNING and not process.gone else ():
            if ordinal not in process.history.ledger.due:
                self.offer(stream, ordinal, process)

    def held_undos(self, run_id: str, process: ProcessContext) -> dict[int, list[str]]:
        """By ordinal, for each undo that cannot start yet: the activities that it waits for."""
        steps = [each for each in process.steps.values() if isinstance(each, ActivityStep)]
        open_in: defaultdict[object, set[str]] = defaultdict(set)
        for step in steps:
            for block in step.watchers:
                open_in[block].add(step.command.name)
        stopping = self.workers.stopping.held(process.seed)
        held = {undo._ordinal: sorted(names) for undo, names in stopping if not undo.cancelled}
        for step in steps:
            ordinal = step.command.ordinal
            has_begun = self._find(run_id, ordinal) or ordinal in process.history.ledger.due
            if step.undoes in open_in and not has_begun:
                held[ordinal] = sorted(open_in[step.undoes])
        return held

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
        return self.workers.running

    def begin(self, stream: Stream, attempt: Attempt) -> None:
        """Record the attempt's start. It is dispatched once that is durable."""
        self._node.journal.append(stream, events.ActivityStarted(attempt._ordinal, attempt.attempt))
        self._unstarted[attempt] = None

    def dispatch(self, attempt: Attempt, *, waited: bool = False) -> None:
        """Hand over an attempt whose start is durable. An undo first waits, unless it has."""
        activity = attempt._activity
        if self._drained is not None or (self._suspects.holding and self._suspects.hold(attempt)):
            return
        if attempt._is_undo and not waited and self.workers.stopping.hold(attempt):
            return
        if activity.concurrency is None and activity.rate is None:
            self.workers.start(attempt)
        else:
            self.workers.start_in_turn(attempt)

    def cancel(self, stream: Stream, ordinal: int) -> None:
        self.heartbeats.clear(stream, ordinal)
        attempt = self._find(stream.run_id, ordinal)
        if attempt is not None:
            self._cancelling[attempt] = None

    def cancel_all(self, run_id: str) -> None:
        for attempt in self._attempts.get(run_id, {}).values():
            self._cancelling[attempt] = None

    def committed(self) -> None:
        cancelling, self._cancelling = self._cancelling, {}
        starting, self._unstarted = self._unstarted, {}
        if cancelling:
            self._withdraw(cancelling)
        for attempt in starting:
            if hasattr(attempt, "_activity") and not attempt.cancelled:
                self.dispatch(attempt)
        self._recording = []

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
        for attempt in self._each():
            if attempt._details is not None:
                self._node.scheduler.post(self.heartbeats.changed, attempt)
        self.ring()

    def drain(self, reply: Reply[None]) -> None:
        """Start nothing more, and settle `reply` when no attempt is running.

        That includes unwanted ones that may be undone, since the next engine cannot see them.
        """
        self._drained = reply
        self.workers.drain(self._each())
        self.ring()

    def close(self) -> None:
        """Record what has finished. The rest run again at the next start."""
        try:
            self._settle_doubts()
        except StoreError:
            self._finished.clear()
        self._record(len(self._finished))
        self.heartbeats.save_changed()
        self._note_interruptions(self._node.epochs)
        self.workers.close(self._each())

    def open_by_shard(self) -> Counter[int]:
        attempts = itertools.chain(self._each(), self.workers.stopping.in_sagas())
        return Counter(self._node.shards.of(attempt.workflow_id) for attempt in attempts)

    def hand_over(self, shards: Collection[int]) -> None:
        """Record what their next owner should know of these shards' attempts."""
        if not self._suspended:
            self._record(len(self._finished))
            self.heartbeats.save_changed()
            self._note_interruptions(shards)

    def forget(self, shards: Collection[int]) -> None:
        """Cancel these shards' attempts, and record nothing more of them."""
        shard_of = self._node.shards.of
        self._withdraw([each for each in self._each() if shard_of(each.workflow_id) in shards])

    async def work(self) -> None:
        scales = self._node.commits.scales
        while self._finished and not self._suspended:
            if not scales.in_use:
                self._record(_RESULTS_PER_SLICE)
            else:
                self._record_what_fits()
            if self._finished:
                await give_way()
        if self._drained is not None:
            if not self.workers.running and not any(self.workers.stopping.in_sagas()):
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

    def _must_wait(self, stream: Stream, step: ActivityStep) -> bool:
        if step.undoes is not None and step.undoes.open_steps:
            return True
        return self._drained is not None or stream.shard in self._node.shards.leaving

    def _withdraw(self, attempts: Collection[Attempt]) -> None:
        for attempt in attempts:
            self._remove(attempt)
            attempt.cancelled = True
        # Only now, or the place of one would be given to the next, only to be taken away.
        for attempt in attempts:
            self.workers.stop(attempt)
        if self._suspects.active:
            self.ring()

    def _note_interruptions(self, shards: Collection[int]) -> None:
        """Tell a later engine that these attempts were not cut off by the process's death."""
        journal = self._node.journal
        try:
            for attempts in self._attempts.values():
                workflow_id = next(iter(attempts.values())).workflow_id
                if self._node.shards.of(workflow_id) not in shards:
                    continue
                stream = journal.find_open(workflow_id)
                for ordinal, attempt in attempts.items():
                    if stream and stream.run_id == attempt._run_id and self.is_wanted(attempt):
                        journal.append(stream, events.ActivityInterrupted(ordinal))
        except StoreError as error:
            logger.warning("The attempts that this stop cuts off could not be noted: %s", error)

    def _record_what_fits(self) -> None:
        journal, scales = self._node.journal, self._node.commits.scales
        for _ in range(_RESULTS_PER_SLICE):
            if not self._finished or self._suspended or (scales.is_full and journal.dirty):
                return
            if (verdict := self._finished[0]._verdict) is not None:
                scales.add([verdict])
            self._record(1)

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
        self, attempt: Attempt, step: ActivityStep, command: events.ActivityScheduled, seed: bytes
    ) -> None:
        activity: Any = step.job
        if self._adapt is not None:
            activity = self._adapt(activity)
        attempt._activity = activity if self._overrides is None else self._overrides.apply(activity)
        attempt._command, attempt._seed = command, seed
        attempt._in_saga, attempt._is_undo = step.in_saga, step.undoes is not None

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

    def _each(self) -> Iterator[Attempt]:
        for attempts in self._attempts.values():
            yield from attempts.values()
