"""Which runs have a process. Memory is a cache: any other run is replayed when it is needed."""

from __future__ import annotations

import logging
from collections import OrderedDict
from collections.abc import Iterable
from typing import TYPE_CHECKING

from aion_actors.engine.registry import not_loaded
from aion_actors.engine.resident import Resident
from aion_actors.engine.service import Service
from aion_actors.history.stream import Stream
from aion_actors.model.errors import ProcessExited, StoreDamaged, StoreError
from aion_actors.model.status import Status
from aion_actors.runtime import exits
from aion_actors.runtime.alarms import Alarm
from aion_actors.runtime.coroutines import give_way
from aion_actors.supervision.supervisor import SupervisorServer

if TYPE_CHECKING:
    from aion_actors.engine.node import Node

logger = logging.getLogger("aion_actors")

# A run that waits for an activity is likely to be needed again soon, so others queue this long
# for its place rather than cost it a replay.
_PATIENCE_SECONDS = 0.25

# A long history is dear to replay: it is passed over once for every so many events.
_EVENTS_PER_CREDIT = 64
_PASSES_PER_EVICTION = 8

_ADMISSIONS_PER_SLICE = 200


class Residency(Service):
    """Admits runs up to `max_resident`, and hibernates those that are idle."""

    def __init__(self, node: Node) -> None:
        super().__init__()
        self._node = node
        self.residents: dict[str, Resident] = {}
        self._supervisors: dict[str, SupervisorServer] = {}
        # Runs that were woken while their type's supervisor was down.
        self._unsupervised: dict[str, dict[str, None]] = {}
        # Idle residents, longest idle first: those with attempts under way, and the rest.
        self._working: OrderedDict[Resident, None] = OrderedDict()
        self._parked: OrderedDict[Resident, None] = OrderedDict()
        self._queue: OrderedDict[str, None] = OrderedDict()
        # Since when the queue has stood still for the sake of working residents.
        self._held_since: float | None = None
        self._alarm: Alarm | None = None
        self._alarm_due = 0.0
        self._closed = False

    def wake(self, stream: Stream) -> None:
        """Have the run look at its history and its queries."""
        resident = self.residents.get(stream.workflow_id)
        if resident is not None:
            self._parked.pop(resident, None)
            self._working.pop(resident, None)
            resident.ring()
        elif not self._needs_process(stream):
            pass
        elif not self._queue and len(self.residents) < self._node.settings.max_resident:
            self._admit(stream)
        else:
            self.enqueue([stream.workflow_id])

    def enqueue(self, workflow_ids: Iterable[str]) -> None:
        """Wake these runs, in order, as there is room."""
        for workflow_id in workflow_ids:
            self._queue[workflow_id] = None
        self.ring()

    def idle(self, resident: Resident) -> None:
        """The resident has nothing more to do for now."""
        stream, settings = resident.stream, self._node.settings
        now = resident.idle_since = self._node.scheduler.clock.monotonic()
        resident.credit = (stream.last_seq - stream.run_start) // _EVENTS_PER_CREDIT
        busy = stream.history is not None and stream.history.ledger.busy
        (self._working if busy else self._parked)[resident] = None
        if self._queue:
            self.ring()
        elif self._alarm is None:
            self._ring_at(now + settings.hibernate_after)

    def drop(self, workflow_id: str) -> None:
        """End the run's process, if it has one, to no effect on the run."""
        resident = self.residents.get(workflow_id)
        if resident is not None:
            self._forget(resident)
            if resident.slot.pid is not None:
                exits.end(resident.slot.pid._state, "shutdown")

    def left(self, resident: Resident) -> None:
        """The resident's process is about to return: its run has ended or stalled."""
        stream = resident.stream
        if self.residents.get(stream.workflow_id) is resident:
            self._forget(resident)
            if self._needs_process(stream):
                self.enqueue([stream.workflow_id])

    def gave_up(self, workflow_id: str, reason: object) -> None:
        """The run has crashed more often than its type's policy allows."""
        node, resident = self._node, self.residents[workflow_id]
        stream = resident.stream
        if not isinstance(reason, BaseException):
            reason = ProcessExited(f"its process exited: {exits.brief(reason)}", reason)
        try:
            if node.policy(stream.workflow_type).fails and not stream.status.ended:
                node.lifecycle.fail(stream, reason)
            else:
                node.lifecycle.stall(stream, reason)
        except StoreError as error:
            node.commits.abort(error)
            node.recovery.failed(error, [workflow_id])
        self.left(resident)

    def supervisor_started(self, workflow_type: str, supervisor: SupervisorServer) -> None:
        """A type has a new supervisor. The runs of the one before it went down with it."""
        former = self._supervisors.get(workflow_type)
        self._supervisors[workflow_type] = supervisor
        lost = [id for id, each in self.residents.items() if each.supervisor is former]
        for workflow_id in lost:
            self.drop(workflow_id)
        self.enqueue([*lost, *self._unsupervised.pop(workflow_type, ())])

    def close(self) -> None:
        self._closed = True
        for workflow_id in list(self.residents):
            self.drop(workflow_id)

    async def work(self) -> None:
        while self._admit_queued():
            await give_way()
        while self._hibernate_idle():
            await give_way()

    def _admit_queued(self) -> bool:
        """Admit some, and say whether there may be room for more."""
        node = self._node
        for _ in range(_ADMISSIONS_PER_SLICE):
            if not self._queue:
                return False
            workflow_id = next(iter(self._queue))
            if workflow_id not in self.residents:
                if len(self.residents) >= node.settings.max_resident and not self._evict():
                    return False
                try:
                    stream = node.journal.find(workflow_id)
                except StoreDamaged as error:
                    stream = None
                    logger.error("Workflow %r cannot go on: %s", workflow_id, error)
                except StoreError as error:
                    stream = None
                    node.recovery.failed(error, [workflow_id])
                if stream is not None and self._needs_process(stream):
                    self._admit(stream)
            del self._queue[workflow_id]
            self._held_since = None
        return True

    def _evict(self) -> bool:
        """Hibernate one idle resident, if any will do."""
        if self._parked:
            for _ in range(_PASSES_PER_EVICTION):
                resident = next(iter(self._parked))
                if not resident.credit:
                    break
                resident.credit -= 1
                self._parked.move_to_end(resident)
            # Runs that are working will be done, or fair game, in a moment.
            if not resident.credit or not self._working:
                self.drop(resident.stream.workflow_id)
                return True
        if self._working:
            resident = next(iter(self._working))
            clock = self._node.scheduler.clock
            if self._held_since is None:
                self._held_since = clock.monotonic()
            # A run of short activities is never idle for long, and would keep its place for ever.
            due = min(resident.idle_since, self._held_since) + _PATIENCE_SECONDS
            if clock.real_seconds_until(due):
                self._ring_at(due)
                return False
            self.drop(resident.stream.workflow_id)
            return True
        return False

    def _hibernate_idle(self) -> bool:
        """Hibernate some that have been idle too long, and say whether there may be more."""
        node, dropped = self._node, 0
        now = node.scheduler.clock.monotonic()
        for idle in (self._parked, self._working):
            while idle:
                resident = next(iter(idle))
                due = resident.idle_since + node.settings.hibernate_after
                if due > now + 1e-6:
                    self._ring_at(due)
                    break
                self.drop(resident.stream.workflow_id)
                dropped += 1
                if dropped == _ADMISSIONS_PER_SLICE:
                    return True
        return False

    def _ring_at(self, due: float) -> None:
        alarms = self._node.scheduler.alarms
        if self._alarm is None or due < self._alarm_due:
            alarms.cancel(self._alarm)
            self._alarm, self._alarm_due = alarms.at(due, self._alarm_rang), due

    def _alarm_rang(self) -> None:
        self._alarm = None
        self.ring()

    def _needs_process(self, stream: Stream) -> bool:
        asked = stream.workflow_id in self._node.queries.waiting
        return not self._closed and (stream.has_work or (asked and stream.status != Status.STALLED))

    def _admit(self, stream: Stream) -> None:
        node, workflow_type = self._node, stream.workflow_type
        supervisor = self._supervisors.get(workflow_type)
        if supervisor is not None and supervisor.running:
            node.journal.pin(stream)
            self.residents[stream.workflow_id] = Resident(node, stream, supervisor)
        elif workflow_type in node.registry.names:
            self._unsupervised.setdefault(workflow_type, {})[stream.workflow_id] = None
        else:
            node.lifecycle.stall(stream, not_loaded(workflow_type, stream.version))

    def _forget(self, resident: Resident) -> None:
        del self.residents[resident.stream.workflow_id]
        resident.supervisor.disown(resident.slot)
        self._parked.pop(resident, None)
        self._working.pop(resident, None)
        self._node.journal.unpin(resident.stream)
        if self._queue:
            self.ring()
