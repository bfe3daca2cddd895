"""The workflow cache: which runs have a process. Any other run is replayed when it is needed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable

from aion_actors.core.batch import BatchJournal
from aion_actors.core.shards import Shards
from aion_actors.core.slots import SHORT_HISTORY_EVENTS, CachedRun, SlotGroup
from aion_actors.history.stream import Stream
from aion_actors.model.settings import Settings
from aion_actors.model.status import Status
from aion_actors.runtime import exits
from aion_actors.runtime.clock import Clock
from aion_actors.supervision.specs import Child
from aion_actors.supervision.supervisor import SupervisorServer
from aion_actors.workflow.registry import Registry

_RUNS_PER_STEP = 100


class WorkflowCache:
    """Gives processes to at most `max_resident` runs, and hibernates those that are idle.

    Runs with long histories cannot take every slot. Otherwise each short child of theirs would
    evict a parent, and cost that parent's whole replay.
    """

    template: Child
    """How a run's process is started. Its one argument is the `CachedRun`."""

    def __init__(
        self,
        journal: BatchJournal,
        shards: Shards,
        registry: Registry,
        settings: Settings,
        clock: Clock,
        is_asked: Callable[[Stream], bool],
    ) -> None:
        self._journal, self._shards, self._registry = journal, shards, registry
        self._clock, self._is_asked = clock, is_asked
        self._hibernate_after = settings.hibernate_after
        self.runs: dict[str, CachedRun] = {}
        self.missing_code: dict[str, None] = {}
        """Runs that need a process, and whose workflow is not loaded. The core stalls them."""
        self.on_missing_code: Callable[[str], None] = self.give_up_on
        """Told of each such run. A cluster's host first looks whether another node can run it."""
        self.is_held = False
        """While this is set, no run gets a process."""
        self.due = math.inf
        """When `advance` next has something to do, by the monotonic clock."""
        self.wanted_types: dict[str, None] = {}
        """Those that have had a run to admit, and no supervisor yet."""
        self._supervisors: dict[str, SupervisorServer] = {}
        # Runs that were woken while their type's supervisor was down.
        self._unsupervised: dict[str, dict[str, None]] = {}
        # The third is for runs that wait out a restart's delay. They need no slot meanwhile.
        self._short, self._long, self._delayed = SlotGroup(), SlotGroup(), SlotGroup()
        self._slots = settings.max_resident
        self._long_slots = self._slots - math.ceil(self._slots / 8)

    def wake(self, stream: Stream) -> None:
        """Have the run look at its history, its queries and its checks."""
        run = self.runs.get(stream.workflow_id)
        if run is not None:
            run.notify()
        elif self._needs_process(stream):
            group = self._group_for(stream)
            if group.queue or self.is_held or self._in_the_way(group):
                group.queue[stream.workflow_id] = None
                self.look_again()
            else:
                self._admit(stream, group)

    def enqueue(self, workflow_ids: Iterable[str]) -> None:
        """Wake these runs, in order, as there is room."""
        for workflow_id in workflow_ids:
            self._short.queue[workflow_id] = None
        self.look_again()

    def give_up_on(self, workflow_id: str) -> None:
        """Have the run stalled, unless its code has been loaded by then."""
        self.missing_code[workflow_id] = None
        self._journal.notify()

    def look_again(self) -> None:
        self.due = -math.inf
        self._journal.notify()

    def idle(self, run: CachedRun) -> None:
        """The run has nothing more to do for now."""
        stream, long = run.stream, self._long
        now = run.idle_since = self._clock.monotonic()
        if run.group is not self._short or stream.replay_size >= SHORT_HISTORY_EVENTS:
            group = self._group_for(stream)
            if group is not run.group and (group is not long or long.size < self._long_slots):
                run.move_to(group)
        group, history = run.group, stream.history
        is_working = history is not None and (
            history.pending.busy or (group is long and history.pending.children)
        )
        idle = run.idle_in = group.working if is_working else group.parked
        idle[run] = None
        if self._short.queue or long.queue:
            self.look_again()
        elif self.due == math.inf:
            self.due = now + self._hibernate_after
            self._journal.notify()

    def backing_off(self, workflow_id: str) -> None:
        """The run's process has crashed, and is restarted after a delay."""
        self.runs[workflow_id].move_to(self._delayed)
        self.look_again()

    def restarted(self, run: CachedRun) -> None:
        run.move_to(self._short if run.group is self._delayed else run.group)

    def drop(self, workflow_id: str) -> None:
        """End the run's process, if it has one, to no effect on the run."""
        run = self.runs.get(workflow_id)
        if run is not None:
            self._remove(run)
            if run.child.pid is not None:
                exits.end(run.child.pid._state, "shutdown")

    def left(self, run: CachedRun) -> None:
        """The run's process is about to return, because the run has ended or stalled."""
        stream = run.stream
        if self.runs.get(stream.workflow_id) is run:
            self._remove(run)
            if self._needs_process(stream):
                self.enqueue([stream.workflow_id])

    def supervisor_started(self, workflow_type: str, supervisor: SupervisorServer) -> None:
        """A type has a new supervisor. The runs of the one before it went down with it."""
        former = self._supervisors.get(workflow_type)
        self._supervisors[workflow_type] = supervisor
        lost = [id for id, each in self.runs.items() if each.supervisor is former]
        for workflow_id in lost:
            self.drop(workflow_id)
        self.enqueue([*lost, *self._unsupervised.pop(workflow_type, ())])

    def forget(self, is_lost: Callable[[str], bool]) -> None:
        for workflow_id in list(filter(is_lost, self.runs)):
            self.drop(workflow_id)
        for waiting in (self._short.queue, self._long.queue, self.missing_code):
            for workflow_id in list(filter(is_lost, waiting)):
                del waiting[workflow_id]

    def advance(self) -> None:
        """Give slots to some of the runs that wait, or else hibernate some that are idle."""
        self.due = math.inf
        if self._admit_queued(self._short) | self._admit_queued(self._long):
            self.due = -math.inf
        else:
            self._hibernate_idle()

    def _group_for(self, stream: Stream) -> SlotGroup:
        is_long = stream.replay_size >= SHORT_HISTORY_EVENTS and self._long_slots
        return self._long if is_long else self._short

    def _in_the_way(self, group: SlotGroup) -> SlotGroup | None:
        """Return the group that must give up a run before `group` can take one."""
        if group is self._long and group.size >= self._long_slots:
            return group
        return self._short if self._short.size + self._long.size >= self._slots else None

    def _admit_queued(self, group: SlotGroup) -> bool:
        """Admit some, and return whether there may be room for more."""
        if self.is_held or not group.queue:
            return False
        if self._in_the_way(group) is None:
            self._journal.prefetch(itertools.islice(group.queue, _RUNS_PER_STEP))
        for _ in range(_RUNS_PER_STEP):
            if not group.queue:
                return False
            workflow_id = next(iter(group.queue))
            full = self._in_the_way(group)
            victim = None if full is None else self._victim(full)
            if full is not None and victim is None:
                return False
            stream = self._journal.find_open(workflow_id, or_ended=True)
            if stream is None or workflow_id in self.runs or not self._needs_process(stream):
                pass
            elif group is self._short and self._group_for(stream) is self._long:
                self._long.queue[workflow_id] = None
            else:
                if victim is not None:
                    self.drop(victim.stream.workflow_id)
                self._admit(stream, group)
            del group.queue[workflow_id]
            (full or group).held_since = None
        return True

    def _victim(self, group: SlotGroup) -> CachedRun | None:
        """Return an idle run that may be evicted now. If one soon may be, `due` says when."""
        run, due = group.victim(self._clock.monotonic()) or (None, 0.0)
        if run is not None and self._clock.real_seconds_until(due):
            self.due = min(self.due, due)
            return None
        return run

    def _hibernate_idle(self) -> None:
        now, room = self._clock.monotonic(), _RUNS_PER_STEP
        for group in (self._short, self._long):
            for idle in (group.parked, group.working):
                while idle:
                    run = next(iter(idle))
                    due = run.idle_since + self._hibernate_after
                    if due > now + 1e-6 or not room:
                        self.due = min(self.due, due)
                        break
                    self.drop(run.stream.workflow_id)
                    room -= 1

    def _needs_process(self, stream: Stream) -> bool:
        return (
            stream.has_work or (stream.status is not Status.STALLED and self._is_asked(stream))
        ) and stream.shard in self._shards.epochs

    def _admit(self, stream: Stream, group: SlotGroup) -> None:
        workflow_id, workflow_type = stream.workflow_id, stream.workflow_type
        supervisor = self._supervisors.get(workflow_type)
        if self._registry.find(workflow_type, stream.version) is None:
            self.on_missing_code(workflow_id)
        elif supervisor is not None and supervisor.running:
            self._journal.pin(stream)
            run = self.runs[workflow_id] = CachedRun(stream, supervisor, group)
            run.child = supervisor.adopt(self.template, workflow_id, (run,))
            group.size += 1
        else:
            self._unsupervised.setdefault(workflow_type, {})[workflow_id] = None
            self.wanted_types[workflow_type] = None
            self._journal.notify()

    def _remove(self, run: CachedRun) -> None:
        del self.runs[run.stream.workflow_id]
        run.supervisor.disown(run.child)
        run.leave_group()
        self._journal.unpin(run.stream)
        if self._short.queue or self._long.queue:
            self.look_again()
