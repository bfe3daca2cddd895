"""Which runs have a process. Memory is a cache: any other run is replayed when it is needed."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

from aion_actors.engine.pool import SHORT_HISTORY_EVENTS, Pool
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

_ADMISSIONS_PER_SLICE = 100


class Residency(Service):
    """Admits runs up to `max_resident`, and hibernates those that are idle.

    Runs with long histories cannot take every place. Otherwise each short child of theirs would
    evict a parent, and cost that parent's whole replay.
    """

    def __init__(self, node: Node) -> None:
        super().__init__()
        self._node = node
        self.residents: dict[str, Resident] = {}
        self._supervisors: dict[str, SupervisorServer] = {}
        # Runs that were woken while their type's supervisor was down.
        self._unsupervised: dict[str, dict[str, None]] = {}
        # The third is for runs that wait out a restart's delay. They need no place meanwhile.
        self._short, self._long, self._delayed = Pool(), Pool(), Pool()
        self._places = node.settings.max_resident
        self._long_places = self._places - math.ceil(self._places / 8)
        self._alarm: Alarm | None = None
        self._alarm_due = 0.0
        self._closed = False
        node.scheduler.tripwire.limit_seconds = node.settings.max_turn_time

    def wake(self, stream: Stream) -> None:
        """Have the run look at its history and its queries."""
        resident = self.residents.get(stream.workflow_id)
        if resident is not None:
            if resident.pool is self._delayed and resident.slot.pid is not None:
                _move(resident, self._short)
            resident.ring()
        elif self._needs_process(stream):
            pool = self._pool_for(stream)
            if pool.queue or self._in_the_way(pool) or self._node.timers.catching_up:
                pool.queue[stream.workflow_id] = None
                self.ring()
            else:
                self._admit(stream, pool)

    def enqueue(self, workflow_ids: Iterable[str]) -> None:
        """Wake these runs, in order, as there is room."""
        for workflow_id in workflow_ids:
            self._short.queue[workflow_id] = None
        self.ring()

    def idle(self, resident: Resident) -> None:
        """The resident has nothing more to do for now."""
        stream, long = resident.stream, self._long
        now = resident.idle_since = self._node.scheduler.clock.monotonic()
        if resident.pool is not self._short or stream.replay_size >= SHORT_HISTORY_EVENTS:
            pool = self._pool_for(stream)
            if pool is not resident.pool and (pool is not long or long.size < self._long_places):
                _move(resident, pool)
        pool, history = resident.pool, stream.history
        busy = history is not None and (
            history.ledger.busy or (pool is long and history.ledger.children)
        )
        idle = resident.idle_in = pool.working if busy else pool.parked
        idle[resident] = None
        if self._short.queue or long.queue:
            self.ring()
        elif self._alarm is None:
            self._ring_at(now + self._node.settings.hibernate_after)

    def backing_off(self, workflow_id: str) -> None:
        _move(self.residents[workflow_id], self._delayed)
        self.ring()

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
            if node.policy(stream.workflow_type).fails and stream.status is Status.RUNNING:
                node.endings.fail(stream, reason)
            else:
                node.lifecycle.stall(stream, reason, resident.crashed_on)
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
        while self._admit_queued(self._short) | self._admit_queued(self._long):
            await give_way()
        while self._hibernate_idle():
            await give_way()

    def _pool_for(self, stream: Stream) -> Pool:
        is_long = stream.replay_size >= SHORT_HISTORY_EVENTS and self._long_places
        return self._long if is_long else self._short

    def _in_the_way(self, pool: Pool) -> Pool | None:
        """The pool that must give up a resident before `pool` can take one."""
        if pool is self._long and pool.size >= self._long_places:
            return pool
        return self._short if self._short.size + self._long.size >= self._places else None

    def _admit_queued(self, pool: Pool) -> bool:
        """Admit some, and say whether there may be room for more."""
        for _ in range(_ADMISSIONS_PER_SLICE):
            if not pool.queue or self._node.timers.catching_up:
                return False
            workflow_id = next(iter(pool.queue))
            full = self._in_the_way(pool)
            victim = None if full is None else self._victim(full)
            if full is not None and victim is None:
                return False
            stream = None if workflow_id in self.residents else self._find(workflow_id)
            if stream is None or not self._needs_process(stream):
                pass
            elif pool is self._short and self._pool_for(stream) is self._long:
                self._long.queue[workflow_id] = None
            else:
                if victim is not None:
                    self.drop(victim.stream.workflow_id)
                self._admit(stream, pool)
            del pool.queue[workflow_id]
            (full or pool).held_since = None
        return True

    def _find(self, workflow_id: str) -> Stream | None:
        try:
            return self._node.journal.find(workflow_id)
        except StoreDamaged as error:
            logger.error("Workflow %r cannot go on: %s", workflow_id, error)
        except StoreError as error:
            self._node.recovery.failed(error, [workflow_id])
        return None

    def _victim(self, pool: Pool) -> Resident | None:
        """An idle resident that may be evicted now. If one soon may be, we are rung then."""
        clock = self._node.scheduler.clock
        resident, due = pool.victim(clock.monotonic()) or (None, 0.0)
        if resident is not None and clock.real_seconds_until(due):
            self._ring_at(due)
            return None
        return resident

    def _hibernate_idle(self) -> bool:
        """Hibernate some that have been idle too long, and say whether there may be more."""
        node, dropped, pools = self._node, 0, (self._short, self._long)
        now = node.scheduler.clock.monotonic()
        for idle in (each for pool in pools for each in (pool.parked, pool.working)):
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
        wanted = stream.has_work or (asked and stream.status != Status.STALLED)
        return wanted and not self._closed and stream.shard in self._node.epochs

    def _admit(self, stream: Stream, pool: Pool) -> None:
        node, workflow_type = self._node, stream.workflow_type
        supervisor = self._supervisors.get(workflow_type)
        if supervisor is not None and supervisor.running:
            node.journal.pin(stream)
            self.residents[stream.workflow_id] = Resident(node, stream, supervisor, pool)
            pool.size += 1
        elif workflow_type in node.registry.names:
            self._unsupervised.setdefault(workflow_type, {})[stream.workflow_id] = None
        else:
            node.lifecycle.stall(stream, not_loaded(workflow_type, stream.version))

    def _forget(self, resident: Resident) -> None:
        del self.residents[resident.stream.workflow_id]
        resident.supervisor.disown(resident.slot)
        resident.stir()
        resident.pool.size -= 1
        self._node.journal.unpin(resident.stream)
        if self._short.queue or self._long.queue:
            self.ring()


def _move(resident: Resident, pool: Pool) -> None:
    resident.stir()
    resident.pool.size -= 1
    resident.pool = pool
    pool.size += 1
